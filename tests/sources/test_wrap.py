import subprocess
import sys

import pytest
from conftest import CORPUS, QUESTION, ids
from drivers import langchain_store, llama_model, llama_outputs, llama_store
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langgraph.checkpoint.memory import InMemorySaver
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.retrievers import BaseRetriever as LlamaRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.vector_stores import ExactMatchFilter, MetadataFilters
from scripted import Scripted, ask, call, outputs, search

from iter_plugins import IterError, langchain, llama_index


def by_shared_words(query, k):
    texts = [p["text"] for p in CORPUS]
    return sorted(texts, key=lambda text: -len(set(query.split()) & set(text.split())))[:k]


class Words(BaseRetriever):
    """Gives no ids, and a score that changes with the query."""

    k: int = 2
    down: bool = False

    def _get_relevant_documents(self, query, *, run_manager):
        if self.down:
            raise ConnectionError("the store is down")
        return [Document(t, metadata={"score": len(query)}) for t in by_shared_words(query, self.k)]


class LlamaWords(LlamaRetriever):
    def __init__(self):
        super().__init__()
        self.similarity_top_k = 2

    def _retrieve(self, query_bundle):
        texts = by_shared_words(query_bundle.query_str, self.similarity_top_k)
        return [NodeWithScore(node=TextNode(text=text)) for text in texts]


@pytest.mark.parametrize(("module", "make"), [(langchain, Words), (llama_index, LlamaWords)])
def test_any_retriever_is_refilled_and_gets_stable_ids(module, make):
    with module.IterRetriever.wrap(make()).session("") as session:
        first, second = session.search("small falcon"), session.search("a small falcon hovers")
        assert "falcon" in session.visit(first.hits[0].id).text
    assert len({*ids(first.hits), *ids(second.hits)}) == 4
    assert second.already_seen[0].id == first.hits[0].id


def test_a_store_that_is_down_raises_and_leaves_the_history():
    store = Words()
    retriever = langchain.IterRetriever.wrap(store)
    with retriever.session(QUESTION) as session:
        retriever.invoke("bridge")
        store.down = True
        with pytest.raises(ConnectionError):
            retriever.invoke("cables")
    assert [s.query for s in session.trajectory.searches] == ["bridge"]


def test_the_users_own_filters_and_metadata_are_kept():
    settings = {"k": 3, "filter": lambda document: document.metadata["tenant"] == "b"}
    theirs = langchain.IterRetriever.wrap(langchain_store().as_retriever(search_kwargs=settings))
    filters = MetadataFilters(filters=[ExactMatchFilter(key="tenant", value="b")])
    inner = llama_store().as_retriever(similarity_top_k=3, filters=filters)
    for found in (
        theirs.invoke("falcon"),
        llama_index.IterRetriever.wrap(inner).retrieve("falcon"),
    ):
        assert [sorted(hit.metadata) for hit in found] == [["n", "tenant", "title"]] * 3
        assert {hit.metadata["tenant"] for hit in found} == {"b"}
    assert inner.similarity_top_k == 3


async def test_only_ids_from_this_conversation_can_be_opened():
    opening = [call("get_document", docid="bird"), call("get_document", docid="tram")]
    script = {"Birds?": [search("falcon")], "More?": opening}
    tools = langchain.IterRetriever.wrap(langchain_store(), k=1).get_tools()
    agent = create_agent(Scripted(script=script), tools, checkpointer=InMemorySaver())
    states = [agent.invoke(ask(q), {"configurable": {"thread_id": "t"}}) for q in script]
    tools = llama_index.IterRetriever.wrap(llama_store(), k=1).to_tool_list()
    agent = FunctionAgent(tools=tools, llm=llama_model(script))
    memory = ChatMemoryBuffer.from_defaults(token_limit=9999)
    replies = [await llama_outputs(agent, question, memory=memory) for question in script]
    for returned, never_returned in (outputs(states[1])[1:], replies[1]):
        assert "small falcon" in returned
        assert "no document" in never_returned


@pytest.mark.parametrize(
    ("module", "make"), [(langchain, langchain_store), (llama_index, llama_store)]
)
def test_a_store_filled_by_iter_gets_the_history_query(tiny_qwen, module, make):
    with module.IterRetriever.wrap(make(tiny_qwen)).session(QUESTION) as session:
        session.search("one")
        query = session.search("two", reasoning="So.").encoded_query
    assert query.startswith("Instruct: Given the main question")
    assert query.endswith("Previous SubQuery 1: one")


@pytest.mark.parametrize("module", [langchain, llama_index])
def test_what_cannot_be_wrapped_is_named(module):
    with pytest.raises(IterError, match="dict"):
        module.IterRetriever.wrap({})


@pytest.mark.slow
def test_wrapping_imports_neither_torch_nor_faiss():
    program = """
import sys
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import MockEmbedding, VectorStoreIndex
from llama_index.core.schema import TextNode
import langchain_core.language_models.base  # older releases import torch themselves
before = set(sys.modules)
from iter_plugins import langchain, llama_index
theirs = InMemoryVectorStore.from_texts(["a"], DeterministicFakeEmbedding(size=4))
assert langchain.IterRetriever.wrap(theirs).invoke("a")
theirs = VectorStoreIndex([TextNode(text="a")], embed_model=MockEmbedding(4))
assert llama_index.IterRetriever.wrap(theirs).retrieve("a")
print({"torch", "faiss"} & set(sys.modules) - before)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
