"""Retrievers as people really build them, for the parity suite."""

from conftest import CORPUS
from drivers import DOCUMENTS, langchain_store, llama_store
from langchain_classic.retrievers import (
    ContextualCompressionRetriever,
    EnsembleRetriever,
    MergerRetriever,
    ParentDocumentRetriever,
)
from langchain_core.documents import BaseDocumentCompressor
from langchain_core.runnables import ConfigurableField
from langchain_core.stores import InMemoryStore
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_text_splitters import RecursiveCharacterTextSplitter
from llama_index.core import QueryBundle
from llama_index.core.llms import MockLLM
from llama_index.core.retrievers import AutoMergingRetriever, QueryFusionRetriever
from llama_index.core.vector_stores import ExactMatchFilter, MetadataFilters
from llama_index.retrievers.bm25 import BM25Retriever

from iter_plugins import langchain, llama_index

OFF = {"repeats": "show", "context_weight": 0, "lexical_weight": 0}
QUERIES = ["Kestrel Bridge cables", "a small falcon"]
LLAMA_FILTER = MetadataFilters(filters=[ExactMatchFilter(key="tenant", value="a")])
TENANT_OF = {p["text"]: "ab"[n % 2] for n, p in enumerate(CORPUS)}


def is_of_a(document):
    return document.metadata["tenant"] == "a"


class Shortest(BaseDocumentCompressor):
    top_n: int = 2

    def compress_documents(self, documents, query, callbacks=None):
        return sorted(documents, key=lambda document: len(document.page_content))[: self.top_n]


def plain(settings, **options):
    return langchain_store().as_retriever(search_kwargs={"k": 2, **settings}, **options)


def parents(settings):
    retriever = ParentDocumentRetriever(
        vectorstore=InMemoryVectorStore(langchain_store().embeddings),
        docstore=InMemoryStore(),
        child_splitter=RecursiveCharacterTextSplitter(chunk_size=70, chunk_overlap=0),
        search_kwargs={"k": 3, **settings},
    )
    retriever.add_documents([d.model_copy(update={"id": None}) for d in DOCUMENTS])
    return retriever


LANGCHAIN = {
    "similarity": plain,
    "mmr": lambda s: plain(s | {"fetch_k": 6}, search_type="mmr"),
    "with_config": lambda s: plain(s).with_config(tags=["x"]).with_retry(),
    "bind": lambda s: plain(s).bind(k=3),
    "configurable": lambda s: (
        plain({})
        .configurable_fields(search_kwargs=ConfigurableField("settings"))
        .with_config(configurable={"settings": {"k": 3, **s}})
    ),
    "piped": lambda s: plain(s) | (lambda documents: documents[::-1]),
    "ensemble": lambda s: EnsembleRetriever(retrievers=[plain(s), plain(s, search_type="mmr")]),
    "merger": lambda s: MergerRetriever(retrievers=[plain(s), plain(s)]),
    "parent document": parents,
    "compression": lambda s: ContextualCompressionRetriever(
        base_retriever=plain(s | {"k": 3}), base_compressor=Shortest()
    ),
}


def vector(filters):
    return llama_store().as_retriever(similarity_top_k=2, filters=filters)


def bm25(filters):
    return BM25Retriever.from_defaults(llama_store(), similarity_top_k=1, filters=filters)


LLAMA_INDEX = {
    "vector": vector,
    "bm25": bm25,
    "fusion": lambda f: QueryFusionRetriever(
        [vector(f), bm25(f)], MockLLM(), num_queries=1, use_async=False, mode="reciprocal_rerank"
    ),
    "auto-merging": lambda f: AutoMergingRetriever(vector(f), llama_store().storage_context),
}


async def check_langchain(theirs, *, is_filtered, sync=True, asynchronous=True):
    """With everything off it is their retriever. With history on it keeps finding new passages."""
    off, on = langchain.IterRetriever.wrap(theirs, **OFF), langchain.IterRetriever.wrap(theirs)
    for query in QUERIES:
        if sync:
            assert off.invoke(query) == theirs.invoke(query) != []
        if asynchronous:
            assert await off.ainvoke(query) == await theirs.ainvoke(query) != []
    with on.session("Why did the bridge close?"):
        found = [await on.ainvoke("bridge") if asynchronous else on.invoke("bridge") for _ in "123"]
    check_run([[d.page_content for d in documents] for documents in found], is_filtered)


async def check_llama_index(theirs, *, is_filtered, asynchronous=True):
    def listed(nodes):
        return [(node.node_id, node.text, round(node.score, 4)) for node in nodes]

    off, on = llama_index.IterRetriever.wrap(theirs, **OFF), llama_index.IterRetriever.wrap(theirs)
    for query in [*QUERIES, QueryBundle("bridge", custom_embedding_strs=["falcon"])]:
        assert listed(off.retrieve(query)) == listed(theirs.retrieve(query)) != []
        if asynchronous:
            assert listed(await off.aretrieve(query)) == listed(await theirs.aretrieve(query))
    with on.session("Why did the bridge close?"):
        check_run([[node.text for node in on.retrieve("bridge")] for _ in "123"], is_filtered)


def check_run(searches, is_filtered):
    assert all(searches)
    assert len({text for texts in searches for text in texts}) == sum(len(set(s)) for s in searches)
    if is_filtered:
        assert {TENANT_OF[text] for texts in searches for text in texts} == {"a"}
