"""Whatever worked on the user's retriever works on the wrapped one."""

import asyncio
import json
import threading
import uuid
from collections import Counter

import numpy as np
import pytest
from conftest import CORPUS, QUESTION, ids
from drivers import DOCUMENTS, langchain_store, llama_store
from langchain.agents import create_agent
from langchain_classic.retrievers import EnsembleRetriever
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import ConfigurableField
from langchain_core.tools import create_retriever_tool, tool
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.checkpoint.memory import InMemorySaver
from llama_index.core.postprocessor import SimilarityPostprocessor
from scripted import Scripted, ask, search, shown
from wrapped_shapes import (
    LANGCHAIN,
    LLAMA_FILTER,
    LLAMA_INDEX,
    bm25,
    check_langchain,
    check_llama_index,
    is_of_a,
    parents,
)

from iter_plugins import IterError, Searcher, llama_index
from iter_plugins.langchain import IterRetriever
from iter_plugins.text.urls import canonical_url

wrap = IterRetriever.wrap


@pytest.mark.parametrize("is_filtered", [False, True])
@pytest.mark.parametrize("shape", LANGCHAIN)
async def test_langchains_shapes(shape, is_filtered):
    theirs = LANGCHAIN[shape]({"filter": is_of_a} if is_filtered else {})
    await check_langchain(theirs, is_filtered=is_filtered)


@pytest.mark.parametrize("is_filtered", [False, True])
@pytest.mark.parametrize("shape", LLAMA_INDEX)
async def test_llama_indexs_shapes(shape, is_filtered):
    theirs = LLAMA_INDEX[shape](LLAMA_FILTER if is_filtered else None)
    await check_llama_index(theirs, is_filtered=is_filtered)


@pytest.mark.parametrize("shape", LANGCHAIN)
def test_search_kwargs_reach_the_store_in_every_shape(shape):
    found = wrap(LANGCHAIN[shape]({}), k=8, search_kwargs={"filter": is_of_a}).invoke("bridge")
    assert Counter(document.metadata["tenant"] for document in found) == {"a": 8}


class Listed(BaseRetriever):
    """Gives the corpus in its order, and notes what it was asked for."""

    k: int = 5
    cap: int = 1000
    asked: list[int]

    def _get_relevant_documents(self, query, *, run_manager):
        self.asked.append(self.k)
        if self.k > self.cap:
            raise ValueError("Too many results requested.")
        return [Document(f"Item {n}", id=str(n)) for n in range(self.k)]


def test_a_setting_that_would_be_ignored_is_refused():
    with pytest.raises(IterError, match="would ignore filter"):
        wrap(Listed(asked=[]), search_kwargs={"filter": {"tenant": "a"}})


@pytest.mark.parametrize("method", ["similarity_search", "as_retriever"])
def test_a_subclass_keeps_the_filter_that_it_adds(method):
    def filtered(self, *values, **named):
        added = {"filter": is_of_a}
        added = {"search_kwargs": added} if method == "as_retriever" else added
        return getattr(InMemoryVectorStore, method)(self, *values, **named | added)

    own_class = type("Own", (InMemoryVectorStore,), {method: filtered})
    store = own_class.from_documents(DOCUMENTS, langchain_store().embeddings)
    hits = wrap(store).session(QUESTION).search("bridge").hits
    assert Counter(hit.metadata["tenant"] for hit in hits) == {"a": 10}


def test_bm25s_excluded_nodes_never_come_however_long_the_run():
    retriever = llama_index.IterRetriever.wrap(bm25(LLAMA_FILTER), k=5)
    with retriever.session(QUESTION):
        found = [node for _ in range(6) for node in retriever.retrieve("bridge cables")]
    assert {node.metadata["tenant"] for node in found} == {"a"}


def test_a_search_engine_keeps_its_order_alone_and_is_ranked_within_a_run():
    class OpenSearchRetriever(Listed):
        def _get_relevant_documents(self, query, *, run_manager):
            return [Document(text, id=str(n)) for n, text in enumerate(texts[: self.k])]

    texts = ["Cables of a bridge, boosted.", "Bridge cables are spun from wire.", "Opening hours."]
    retriever = wrap(OpenSearchRetriever(asked=[], k=2))
    assert ids(retriever.invoke("bridge cables spun from wire")) == ["0", "1"]
    with retriever.session(QUESTION) as session:
        assert ids(session.search("bridge cables spun from wire").hits) == ["1", "0"]


def test_a_cutoff_sees_the_stores_own_score():
    theirs = llama_store().as_retriever(similarity_top_k=24)
    scores = {node.node_id: node.score for node in theirs.retrieve("pasta recipes")}
    retriever = llama_index.IterRetriever.wrap(theirs, k=5)
    with retriever.session(QUESTION):
        nodes = retriever.retrieve("pasta recipes")
    assert [node.score for node in nodes] == pytest.approx([scores[n.node_id] for n in nodes])
    assert SimilarityPostprocessor(similarity_cutoff=0.5).postprocess_nodes(nodes) == []
    assert nodes[0].iter_score >= nodes[-1].iter_score


def test_k_and_the_arguments_of_one_call_are_kept():
    assert len(wrap(langchain_store(), search_kwargs={"k": 2}).invoke("bridge")) == 2
    assert len(wrap(parents({}), k=8).invoke("bridge")) == 8
    found = wrap(langchain_store().as_retriever()).invoke("bridge", filter=is_of_a)
    assert [document.metadata["tenant"] for document in found] == ["a"] * 4


def test_numpy_numbers_and_uuids_in_metadata():
    key = uuid.uuid4()
    metadata = [{"n": np.float32(n), "owner": key if n else "x"} for n in range(2)]
    store = InMemoryVectorStore.from_texts(["a", "b"], langchain_store().embeddings, metadata)
    tools = wrap(store, filter={"owner": {"$ne": str(key)}}).get_tools()
    agent = create_agent(Scripted(script=iter([search("a")])), tools, checkpointer=InMemorySaver())
    assert len(shown(agent.invoke(ask("Q"), {"configurable": {"thread_id": "1"}}))[0]) == 1


def test_fetch_k_stays_above_k():
    class Strict(InMemoryVectorStore):
        def similarity_search(self, query, k=4, fetch_k=50):
            assert fetch_k >= k  # as Elasticsearch demands
            return [Document(f"Item {n}", id=str(n)) for n in range(k)]

    session = wrap(Strict(langchain_store().embeddings)).session(QUESTION)
    assert len({hit.id for _ in range(8) for hit in session.search("item").hits}) == 80


def test_a_cap_is_learnt():
    theirs = Listed(asked=[], cap=100, k=10)
    session = wrap(theirs, metered=False).session("")
    assert [len(session.search("item").hits) for _ in range(12)] == [10] * 10 + [0, 0]
    assert sum(size > 100 for size in theirs.asked) == 1


def test_a_metered_source_is_asked_for_little_more_than_k():
    theirs = Listed(asked=[])
    session = wrap(theirs).session(QUESTION)
    assert all(session.search("the same again").hits for _ in range(5))
    assert sum(theirs.asked) <= 50


async def test_an_async_store_holds_no_thread_and_is_cancelled():
    waiting, cancelled = [], []

    class OnlyAsync(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            raise NotImplementedError

        async def _aget_relevant_documents(self, query, *, run_manager):
            waiting.append(threading.current_thread())
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.append(query)

    search_tool = wrap(OnlyAsync()).get_tools()[0]
    tasks = [asyncio.create_task(search_tool.ainvoke(f"q{n}")) for n in range(100)]
    async with asyncio.timeout(60):
        while len(waiting) < 100:
            await asyncio.sleep(0.01)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert (set(waiting), len(cancelled)) == ({threading.current_thread()}, 100)


def web_search(query: str, max_results: int = 2):
    """Search the web."""
    spelling = (
        "http://www.{}.example/a/?utm_source=x" if "again" in query else "https://{}.example/a"
    )
    pages = [{"url": spelling.format(p["id"]), "content": f"{query} {p['text']}"} for p in CORPUS]
    return {"results": pages[:max_results]}


async def async_web_search(query, max_results=2):
    return json.dumps(web_search(query, max_results)["results"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Searcher.wrap(web_search),
        lambda: Searcher.wrap(async_web_search),
        lambda: wrap(web_search),
        lambda: wrap(tool(web_search)),
        lambda: llama_index.IterRetriever.wrap(async_web_search),
    ],
)
async def test_a_web_search_knows_a_page_under_another_spelling(make):
    session = make().session(QUESTION)
    first, second = [await session.asearch(query) for query in ("bridge", "bridge again")]
    assert ids(second.already_seen) == ids(first.hits)
    assert first.hits[0].id == "https://bridge.example/a"
    assert second.hits[0].text.endswith(CORPUS[2]["text"])


def test_other_pages_stay_apart():
    urls = ["https://a.example/x?id=1", "https://a.example/x?id=2", "https://a.example/X?id=1"]
    assert len(set(map(canonical_url, urls))) == 3


def test_a_source_that_can_give_nothing_new_says_so_once():
    session = Searcher.wrap(lambda query: ["One.", "Two."]).session(QUESTION)
    assert len(session.search("a").hits) == 2
    with pytest.warns(UserWarning, match="nothing new") as caught:
        assert [session.search("a").hits for _ in range(2)] == [[], []]
    assert len(caught) == 1


def tenants(documents):
    return {document.metadata["tenant"] for document in documents}


def test_one_calls_filter_never_gets_anothers_results():
    configurable = LANGCHAIN["similarity"]({}).configurable_fields(
        search_kwargs=ConfigurableField("s")
    )
    by_config, by_call = wrap(configurable), wrap(langchain_store())
    with by_config.session(QUESTION), by_call.session(QUESTION):
        for tenant in "ab":
            settings = {"filter": lambda document, t=tenant: document.metadata["tenant"] == t}
            assert tenants(by_config.invoke("a", {"configurable": {"s": settings}})) == {tenant}
            assert tenants(by_call.invoke("a", **settings)) == {tenant}
    with pytest.raises(IterError, match="a call cannot set it"):
        wrap(langchain_store(), search_kwargs={"filter": is_of_a}).invoke("a", filter=bool)


def test_a_filter_bound_above_a_configurable_member_holds():
    member = LANGCHAIN["similarity"]({}).configurable_fields(search_kwargs=ConfigurableField("s"))
    ensemble = EnsembleRetriever(retrievers=[member]).configurable_fields(
        weights=ConfigurableField("w")
    )
    theirs = ensemble.with_config(configurable={"s": {"filter": is_of_a, "k": 3}})
    assert tenants(wrap(theirs, k=8).invoke("bridge")) == {"a"}


def test_a_functions_own_filter_and_a_tools_artifact():
    def find(query, filter=None):
        return iter([(Document(str(filter)), 0.5), {"id": "2", "text": ""}])

    assert wrap(find).invoke("a", filter={"x": 1})[0].page_content == "{'x': 1}"
    theirs = create_retriever_tool(
        LANGCHAIN["similarity"]({}), "s", "S.", response_format="content_and_artifact"
    )
    assert ids(wrap(theirs).invoke("falcon"))[0] == "bird"


def test_records_with_ids_of_their_own_may_share_a_page():
    rows = [{"id": n, "url": f"https://a.example/#{n}", "text": f"Part {n}"} for n in "12"]
    assert len(Searcher.wrap(lambda _: rows).search("part").hits) == 2
