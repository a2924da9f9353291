from contextlib import contextmanager

import pytest
from conftest import CORPUS, QUESTION
from drivers import DOCUMENTS
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_postgres import PGVector
from langchain_qdrant import QdrantVectorStore
from qdrant_client import models
from real_servers import opensearch, postgres
from scripted import Scripted, ask, search, shown

from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.langchain import IterEmbeddings, IterRetriever


@contextmanager
def pgvector():
    with postgres() as url:
        store = PGVector(IterEmbeddings(SMALL_MODEL), connection=url)
        store.add_documents(DOCUMENTS)
        yield store, {"tenant": {"$eq": "a"}}


@contextmanager
def qdrant():
    documents = [Document(d.page_content, metadata=d.metadata) for d in DOCUMENTS]
    embeddings = IterEmbeddings(SMALL_MODEL)
    tenant = models.FieldCondition(key="metadata.tenant", match=models.MatchValue(value="a"))
    store = QdrantVectorStore.from_documents(documents, embeddings, location=":memory:")
    yield store, models.Filter(must=[tenant])


def three_searches(retriever):
    agent = create_agent(Scripted(script={QUESTION: [search("bridge")] * 3}), retriever.get_tools())
    return {i for found in shown(agent.invoke(ask(QUESTION))) for i in found}


@pytest.mark.parametrize("make", [pgvector, qdrant])
def test_a_vector_store_with_a_filter_of_its_own(make):
    with make() as (store, native):
        retriever = IterRetriever.wrap(store, k=3, search_kwargs={"filter": native})
        assert len(three_searches(retriever)) == 9
        assert {d.metadata["tenant"] for d in retriever.invoke("bridge", k=20)} == {"a"}


def test_opensearch_and_its_error_once_it_is_down():
    with opensearch(CORPUS) as theirs:
        retriever = IterRetriever.wrap(theirs, k=2)
        assert len(three_searches(retriever)) == 6
    with pytest.raises(Exception, match="Connection"):
        retriever.invoke("bridge")
