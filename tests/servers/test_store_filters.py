"""A tenant with 5 of 20,000 passages gets all five from one request to a real store."""

import uuid
from contextlib import ExitStack

import faiss
import pytest
from langchain_chroma import Chroma
from langchain_community.vectorstores import FAISS
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_milvus import Milvus
from langchain_postgres import PGVector
from langchain_qdrant import QdrantVectorStore
from llama_index.core import MockEmbedding, StorageContext, VectorStoreIndex
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.vector_stores.chroma import ChromaVectorStore
from llama_index.vector_stores.faiss import FaissVectorStore
from llama_index.vector_stores.postgres import PGVectorStore
from llama_index.vector_stores.qdrant import QdrantVectorStore as LlamaQdrant
from qdrant_client import QdrantClient, models
from real_servers import postgres

from iter_plugins import langchain, llama_index

SMALL = "o'Neil\" or 1=1 --\\ :x"
COUNT = 20_000
TEXTS = [f"Passage {n}" for n in range(COUNT)]
METADATA = [
    {"tenant": "big", "team": 0, "n": n, "half": "ab"[n % 2], "desk": "None"}
    | ({"tenant": SMALL, "team": 7, "desk": "Ops"} if n % 4_001 == 0 else {})
    for n in range(COUNT)
]
OWN = {text for text, metadata in zip(TEXTS, METADATA, strict=True) if metadata["team"]}
# The stores' filters are under test, so vectors that cost nothing will do.
EMBEDDINGS = DeterministicFakeEmbedding(size=8)
HALF = models.FieldCondition(key="metadata.half", match=models.MatchValue(value="a"))


def filled(store):
    for at in range(0, COUNT, 5_000):
        store.add_texts(TEXTS[at : at + 5_000], METADATA[at : at + 5_000])
    return store


def in_langchain(name, folder, stack):
    """The store, and its own form of the filter half = a."""
    own = {"filter": {"half": "a"}}
    if name == "faiss":
        return FAISS.from_texts(TEXTS, EMBEDDINGS, METADATA), own
    if name == "chroma":
        return filled(Chroma("passages", EMBEDDINGS, str(folder))), own
    if name == "pgvector":
        return filled(PGVector(EMBEDDINGS, connection=stack.enter_context(postgres()))), own
    if name == "milvus":
        store = Milvus(EMBEDDINGS, connection_args={"uri": str(folder / "m.db")}, auto_id=True)
        return filled(store), {"expr": "half == 'a'"}
    store = QdrantVectorStore.from_texts(TEXTS, EMBEDDINGS, METADATA, location=":memory:")
    return store, {"filter": models.Filter(must=[HALF])}


def in_llama_index(name, folder, stack):
    if name == "faiss":
        store = FaissVectorStore(faiss.IndexFlatIP(8))
    elif name == "chroma":
        store = ChromaVectorStore.from_params("passages", persist_dir=str(folder))
    elif name == "pgvector":
        url = stack.enter_context(postgres())
        store = PGVectorStore(url, url, "passages", embed_dim=8)
    else:
        store = LlamaQdrant("passages", QdrantClient(":memory:"))
    nodes = [
        TextNode(id_=str(uuid.UUID(int=n)), text=text, metadata=METADATA[n], embedding=vector)
        for n, (text, vector) in enumerate(
            zip(TEXTS, EMBEDDINGS.embed_documents(TEXTS), strict=True)
        )
    ]
    storage = StorageContext.from_defaults(vector_store=store)
    index = VectorStoreIndex(nodes, embed_model=MockEmbedding(8), storage_context=storage)
    filters = MetadataFilters(filters=[MetadataFilter(key="half", value="a")])
    return index, store, None if name == "faiss" else {"filters": filters}


@pytest.mark.parametrize(
    "name",
    [
        f"{framework} {store}"
        for framework in ("langchain", "llama_index")
        for store in ("faiss", "chroma", "qdrant", "pgvector")
    ]
    + ["langchain milvus"],
)
def test_a_small_tenant_gets_all_its_passages(name, tmp_path, monkeypatch):
    framework, name = name.split()
    with ExitStack() as stack:
        if framework == "langchain":
            wrapped, own = in_langchain(name, tmp_path, stack)
            store, method, module = wrapped, "similarity_search", langchain
        else:
            wrapped, store, own = in_llama_index(name, tmp_path, stack)
            method, module = "query", llama_index
        requests = []
        real = getattr(type(store), method)
        monkeypatch.setattr(
            type(store), method, lambda *args, **named: requests.append(1) or real(*args, **named)
        )

        def found(rule, where=None, **options):
            requests.clear()
            session = module.IterRetriever.wrap(wrapped, k=5, **options).session("", filter=rule)
            session.tools(metadata=["desk"])[0]("Passage", where)
            return {hit.text for hit in session.trajectory.searches[0].hits}

        assert (found({"tenant": SMALL}), len(requests)) == (OWN, 1)
        assert found({"team": 7, "n": {"$ne": 1}}) == OWN
        assert found({"$or": [{"tenant": SMALL}, {"n": {"$lt": 0}}]}) == OWN
        assert found(None, ["desk=ops"]) == OWN
        if name != "milvus":
            assert found({"team": "7"}) == OWN
            assert (found({"tenant": "nobody"}), len(requests)) == (set(), 1)
        if own:
            even = {text for text in OWN if int(text[-1]) % 2 == 0}
            assert found({"tenant": SMALL}, search_kwargs=own) == even
