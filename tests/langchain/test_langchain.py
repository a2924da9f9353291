import asyncio
import gc
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import CORPUS, QUESTION, ids
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import create_retriever_tool, tool
from langchain_tests.integration_tests import RetrieversIntegrationTests, ToolsIntegrationTests
from langchain_tests.unit_tests import ToolsUnitTests
from scripted import Scripted, ask, call, outputs, search, shown, together

from iter_plugins import Searcher, read_log
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.history.reader import TranscriptReader
from iter_plugins.langchain import IterCallbackHandler, IterRetriever
from iter_plugins.langchain.tree import tree

TWICE = {QUESTION: [search("bridge"), search("bridge")]}


class TestStandardRetriever(RetrieversIntegrationTests):
    retriever_constructor = IterRetriever
    retriever_query_example = "bridge"
    retriever_constructor_params = None

    @pytest.fixture(autouse=True)
    def _with_index(self, index):
        self.retriever_constructor_params = {"index": index}


class StandardTool:
    tool_constructor = tool_invoke_params_example = None

    @pytest.fixture(autouse=True, params=[{"query": "bridge"}, {"docid": "bridge"}])
    def _with_tool(self, index, request):
        self.tool_constructor = IterRetriever(index).get_tools()["docid" in request.param]
        self.tool_invoke_params_example = request.param


class TestStandardToolsUnit(StandardTool, ToolsUnitTests):
    pass


class TestStandardToolsIntegration(StandardTool, ToolsIntegrationTests):
    pass


def run(script, tools, config=None):
    return create_agent(Scripted(script=script), tools).invoke(ask(QUESTION), config)


def in_a_session(index, queries, k=2):
    with Searcher(index, k).session(QUESTION) as session:
        return [ids(session.search(query).hits) for query in queries]


def test_fetching_many_and_showing_few_hides_only_the_few(index, log):
    retriever = IterRetriever(index, k=20, log=log)

    @tool("search")
    def narrow(query: str) -> str:
        """Search."""
        return json.dumps(
            [{"i": d.id, "t": d.page_content[:60]} for d in retriever.invoke(query)[:2]]
        )

    state = run({QUESTION: [search("bridge")] * 3}, [narrow])
    expected = in_a_session(index, ["bridge"] * 3)
    assert [[d["i"] for d in json.loads(output)] for output in outputs(state)] == expected
    assert [ids(s.hits) for s in next(read_log(log)).searches] == expected


def test_a_tool_that_rewrites_the_query_keeps_its_history(index):
    retriever = IterRetriever(index, k=2)

    @tool("search")
    async def rewriting(query: str) -> str:
        """Search."""
        return str(await retriever.ainvoke(f"the {query}"))

    agent = create_agent(Scripted(script=TWICE), [rewriting])
    first, second = outputs(asyncio.run(agent.ainvoke(ask(QUESTION))))
    assert first != second


@pytest.mark.parametrize("argument", ["bridge", "Kestrel Bridge"])
def test_the_users_visit_tool_counts_when_named(index, log, argument):
    retriever = IterRetriever(index, k=4, repeats="hide-read", visit_tools="read", log=log)

    @tool
    def read(name: str) -> str:
        """Read."""
        return CORPUS[0]["text"]

    steps = [search("Kestrel Bridge"), call("read", name=argument), search("Kestrel Bridge")]
    first, _, second = shown(run({QUESTION: steps}, [retriever.get_tools()[0], read]))
    assert "bridge" in first
    assert "bridge" not in second
    assert ids(next(read_log(log)).visits) == ["bridge"]


@pytest.mark.parametrize(
    "step",
    [
        {"content": "Why."},
        {"content": [{"type": "reasoning_text", "text": "Why."}]},
        {
            "content": [
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Why."}]}
            ]
        },
        {"content": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Why."}]}]},
        {"content": [{"type": "thinking", "thinking": "Why.", "signature": "x"}, "Now."]},
        {"content": "<think>Why.</think>Searching now."},
        {"content": "Searching now.", "extra": {"reasoning_content": "Why."}},
        {"content": [{"type": "reasoning", "reasoning": "Why."}, {"type": "text", "text": "Now."}]},
    ],
)
def test_reasoning_is_found_wherever_the_model_puts_it(index, log, step):
    run({QUESTION: [search("bridge") | step]}, IterRetriever(index, log=log).get_tools())
    assert next(read_log(log)).turns[0].reasoning == "Why."


def test_bad_calls_are_answered_in_words(index):
    steps = [
        search(""),
        call("search", text="bridge"),
        call("get_document", docid=404),
        call("get_document", docid="bridge", page=9),
        search(["x"] * 21),
    ]
    state = run({QUESTION: steps}, IterRetriever(index).get_tools())
    assert [output[:6] for output in outputs(state)] == ["Error:"] * 5
    assert state["messages"][-1].text == "done"


def test_when_nothing_is_new_a_retriever_returns_what_it_withheld(index):
    tools = [create_retriever_tool(IterRetriever(index, k=24), "search", "Search.")]
    first, second = outputs(run(TWICE, tools))
    assert sorted(first.split("\n\n")) == sorted(second.split("\n\n")) != [""]


def test_parallel_searches_share_the_history_before_them(index):
    steps = [search("bridge"), together(search("bridge"), search("bridge")), search("bridge")]
    found = shown(run({QUESTION: steps}, IterRetriever(index, k=2).get_tools()))
    first, second, third = in_a_session(index, ["bridge"] * 3)
    assert found == [first, second, second, third]


def test_two_retrievers_of_one_index_share_what_was_given(index):
    one, other = IterRetriever(index, k=2), IterRetriever(index, k=2)
    tools = [*one.get_tools(), *other.get_tools(search_name="find", document_name="read")]
    steps = [search("bridge"), call("find", query="bridge")] * 2
    assert shown(run({QUESTION: steps}, tools)) == in_a_session(index, ["bridge"] * 4)


def test_the_question_can_be_chosen(index, log):
    tools = IterRetriever(
        index, log=log, question=lambda messages: messages[0].text[:3]
    ).get_tools()
    run(TWICE, tools)
    run(TWICE, tools, {"configurable": {"iter_question": "Set outright"}})
    assert [trajectory.question for trajectory in read_log(log)] == ["Who", "Set outright"]


def test_without_auto_attach_the_handler_must_be_passed(index):
    tools = IterRetriever(index, k=2, auto_attach=False).get_tools()
    with pytest.warns(UserWarning, match="No agent run") as caught:
        first, second = shown(run(TWICE, tools))
    assert first == second
    assert len(caught) == 1
    state = run(TWICE, tools, {"callbacks": [IterCallbackHandler()]})
    assert shown(state) == in_a_session(index, ["bridge"] * 2)


@pytest.mark.parametrize("ours", [False, True])
def test_a_users_handler_gets_one_start_and_one_end(index, ours):
    events = []

    class Theirs(BaseCallbackHandler):
        def on_retriever_start(self, serialized, query, **kwargs):
            events.append(query)

        def on_retriever_end(self, documents, **kwargs):
            events.append(ids(documents))

    retriever = IterRetriever(index, k=2)
    tools = retriever.get_tools() if ours else [create_retriever_tool(retriever, "search", "Go.")]
    run(TWICE, tools, {"callbacks": [Theirs()]})
    first, second = in_a_session(index, ["bridge"] * 2)
    assert events == ["bridge", first, "bridge", second]


def test_a_thread_pool_keeps_the_run_if_the_tool_passes_its_config(index):
    retriever = IterRetriever(index, k=2)

    @tool("search")
    def pooled(query: str, config: RunnableConfig) -> str:
        """Search."""
        with ThreadPoolExecutor() as pool:
            return str(pool.submit(retriever.invoke, query, config).result())

    first, second = outputs(run(TWICE, [pooled]))
    assert first != second


async def test_a_shared_worker_never_lends_its_first_runs_history(index, log):
    retriever = IterRetriever(index, k=2, log=log)
    queue, workers, both_asked = asyncio.Queue(), [], asyncio.Barrier(2)

    async def work():
        while True:
            query, result = await queue.get()
            result.set_result(await retriever.ainvoke(query))

    @tool("search")
    async def queued(query: str) -> str:
        """Search."""
        workers[:] = workers or [asyncio.create_task(work())]
        queue.put_nowait((query, result := asyncio.Future()))
        documents = await result
        await both_asked.wait()
        return str(documents)

    script = {name: [search(f"{name} one"), search(f"{name} two")] for name in ("tram", "dam")}
    await create_agent(Scripted(script=script), [queued]).abatch([ask(name) for name in script])
    workers[0].cancel()
    searches = [(r.question, s.query) for r in read_log(log) for s in r.searches]
    assert searches
    assert all(query.startswith(question) for question, query in searches)


def test_concurrent_runs_never_mix_and_leave_nothing_behind(index, log):
    retriever = IterRetriever(index, k=2, query_format="history", log=log)
    script = {f"Q{n}": [search(f"Q{n} step {s}") for s in range(3)] for n in range(32)}
    agent = create_agent(Scripted(script=script), retriever.get_tools())
    open_before = len(tree)  # other tests abandon streams
    agent.batch([ask(question) for question in script], {"max_concurrency": 16})
    runs = list(read_log(log))
    assert sorted(r.question for r in runs) == sorted(script)
    for r in runs:
        assert r.searches[2].encoded_query.count(r.question) == 4
        assert len({i for s in r.searches for i in ids(s.hits)}) == 6
    gc.collect()
    assert len(tree) == open_before
    assert not any(type(kept) is TranscriptReader for kept in gc.get_objects())


async def test_a_slow_search_does_not_block_the_loop(index, monkeypatch):
    retriever = IterRetriever(index, k=2)
    ticks = []
    real = index.backend.search

    def once_the_loop_has_turned(query, limit):
        deadline = time.monotonic() + 10
        while not ticks and time.monotonic() < deadline:
            time.sleep(0.01)
        assert ticks
        return real(query, limit)

    monkeypatch.setattr(index.backend, "search", once_the_loop_has_turned)
    asyncio.get_running_loop().call_later(0.1, ticks.append, 1)
    assert len(await retriever.ainvoke("bridge", k=1)) == 1


def test_outside_a_run_every_search_is_plain(index, log, recwarn):
    first, second = IterRetriever(index, k=2, log=log).batch(["bridge", "bridge"])
    assert ids(first) == ids(second)
    assert not log.read_text()
    assert not recwarn


def test_from_documents_can_be_run_again_on_its_folder(tmp_path):
    documents = [Document(p["text"], metadata={"source": p["id"]}) for p in CORPUS[12:16]]
    for _ in range(2):
        retriever = IterRetriever.from_documents(documents, path=tmp_path / "kb", model=SMALL_MODEL)
    found = retriever.invoke("falcon")
    assert len(found) == 4
    assert found[0].metadata["source"] == "bird"
    assert "small falcon" in retriever.get_tools()[1].invoke({"docid": found[0].id})
