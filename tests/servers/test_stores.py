"""The parity suite on real stores: in their local modes, and on servers."""

import lancedb
import pytest
from conftest import CORPUS
from drivers import DOCUMENTS
from langchain_chroma import Chroma
from langchain_community.retrievers import BM25Retriever
from langchain_community.vectorstores import FAISS, LanceDB
from langchain_core.documents import Document
from langchain_milvus import Milvus
from langchain_postgres import PGVector
from langchain_qdrant import QdrantVectorStore
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.schema import TextNode
from llama_index.vector_stores.chroma import ChromaVectorStore
from qdrant_client import models
from real_servers import opensearch, postgres
from wrapped_shapes import LLAMA_FILTER, check_langchain, check_llama_index

from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.langchain import IterEmbeddings, IterRetriever
from iter_plugins.llama_index import IterEmbedding

PLAIN = [Document(d.page_content, metadata=d.metadata) for d in DOCUMENTS]
IS_A = models.FieldCondition(key="metadata.tenant", match=models.MatchValue(value="a"))
LOCAL = {
    "chroma": (Chroma, lambda p: {"persist_directory": str(p)}, {"filter": {"tenant": "a"}}),
    "faiss": (FAISS, lambda p: {}, {"filter": {"tenant": "a"}}),
    "qdrant": (
        QdrantVectorStore,
        lambda p: {"path": str(p)},
        {"filter": models.Filter(must=[IS_A])},
    ),
    "lancedb": (
        LanceDB,
        lambda p: {"connection": lancedb.connect(p)},
        {"filter": "metadata.tenant = 'a'", "prefilter": True},
    ),
    "milvus": (
        Milvus,
        lambda p: {"connection_args": {"uri": str(p / "m.db")}, "auto_id": True},
        {"expr": "tenant == 'a'"},
    ),
}


async def check_store(store, native, **modes):
    for settings in ({}, native):
        theirs = store.as_retriever(search_kwargs={"k": 2, **settings})
        await check_langchain(theirs, is_filtered=bool(settings), **modes)


@pytest.mark.parametrize("name", LOCAL)
async def test_a_local_store(name, tmp_path):
    store_class, options, native = LOCAL[name]
    store = store_class.from_documents(PLAIN, IterEmbeddings(SMALL_MODEL), **options(tmp_path))
    await check_store(store, native)


def test_chromas_own_arguments_and_a_cutoff(tmp_path):
    store = Chroma.from_documents(
        PLAIN, IterEmbeddings(SMALL_MODEL), persist_directory=str(tmp_path)
    )
    [found] = IterRetriever.wrap(store).invoke("bridge", where_document={"$contains": "falcon"})
    assert found.page_content == CORPUS[14]["text"]
    cut = {"search_type": "similarity_score_threshold", "search_kwargs": {"score_threshold": 0.5}}
    session = IterRetriever.wrap(store.as_retriever(**cut)).session("Kestrel Bridge closure")
    assert session.search("pasta recipes").hits == []


async def test_chroma_in_llama_index(tmp_path):
    store = ChromaVectorStore.from_params("passages", persist_dir=str(tmp_path))
    index = VectorStoreIndex(
        [TextNode(id_=d.id, text=d.page_content, metadata=d.metadata) for d in DOCUMENTS],
        embed_model=IterEmbedding(SMALL_MODEL),
        storage_context=StorageContext.from_defaults(vector_store=store),
    )
    for filters in (None, LLAMA_FILTER):
        await check_llama_index(index.as_retriever(filters=filters), is_filtered=bool(filters))


async def test_pgvector_sync_and_async():
    native, embeddings = {"filter": {"tenant": {"$eq": "a"}}}, IterEmbeddings(SMALL_MODEL)
    with postgres() as url:
        store = PGVector(embeddings, connection=url)
        store.add_documents(DOCUMENTS)
        await check_store(store, native, asynchronous=False)
        await check_store(PGVector(embeddings, connection=url, async_mode=True), native, sync=False)


async def test_bm25():
    await check_langchain(BM25Retriever.from_documents(PLAIN, k=2), is_filtered=False)


async def test_opensearch_and_its_error_once_it_is_down():
    with opensearch(CORPUS) as theirs:
        await check_langchain(theirs, is_filtered=False)
    with pytest.raises(Exception, match="Connection"):
        IterRetriever.wrap(theirs).invoke("bridge")
