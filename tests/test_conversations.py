"""Follow-ups, citations and verdicts: the same in plain Python and both frameworks."""

import json
import pickle
import subprocess

import pytest
from conftest import CORPUS, SMALL_MODEL, as_a_script, ids
from drivers import llama_model
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from langchain_core.tools import create_retriever_tool, tool
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.chat_engine import ContextChatEngine
from llama_index.core.llms.mock import MockLLM
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.workflow import Context
from scripted import Scripted, ask, call, search

from iter_plugins import Index, IterError, Searcher, add_verdict, langchain, llama_index, read_log

NOTES = {
    "cache.md#1": "The cache keeps rendered pages in memory, so that repeat visits are fast.",
    "cache-2": "Set cache_size to 0 to turn off the page cache. Pages are then rendered each time.",
    "alarm-1": "To turn off the smoke alarm, hold its button. It stays off for an hour.",
    "tram-1": "A tram ticket costs 2.50 euros, and children travel free.",
    **{p["id"]: p["text"] for p in CORPUS[:12]},
}
FIRST, SECOND = "How does the page cache work?", "How do I turn it off?"
ANSWER = "The cache keeps rendered pages in memory [docid: cache.md#1]."
EARLIER = [{"role": "user", "content": FIRST}, {"role": "assistant", "content": ANSWER}]
CITING = '"Set cache_size to 0" [cache-2], or "set cache_size to 1" [cache-2]; see [tram-1].'
VERDICTS = [("cache-2", "given", True), ("cache-2", "given", False), ("tram-1", "not given", None)]


@pytest.fixture
def kb(empty_index):
    empty_index.add([{"id": name, "text": text, "page": 4} for name, text in NOTES.items()])
    return empty_index


def verdicts(citations):
    return [(one.id, one.status, one.quote_holds) for one in citations]


def script(*steps):
    return {
        FIRST: [search("pages kept in memory"), ANSWER],
        SECOND: [*(steps or [search(SECOND)]), CITING],
    }


async def plain(index, log):
    with Searcher(index, 1, log=log).session(SECOND, conversation=EARLIER) as session:
        session.tools()[0](SECOND)
        session.finish(CITING)
    resumed = Searcher(index).resume(session.dump())
    return lambda: resumed.citations(CITING), [session.id]


async def in_langchain(index, log, own_tool=False):
    retriever = langchain.IterRetriever(index, 1, log=log)
    tools = (
        [create_retriever_tool(retriever, "search", "Search.")]
        if own_tool
        else retriever.get_tools()
    )
    agent = create_agent(Scripted(script=script()), tools, checkpointer=InMemorySaver())
    for question in (FIRST, SECOND):
        await agent.ainvoke(ask(question), config := {"configurable": {"thread_id": "1"}})
    messages = agent.get_state(config).values["messages"]
    return lambda: retriever.citations(messages), retriever.run_ids(messages)


async def in_langchain_with_own_tool(index, log):
    return await in_langchain(index, log, own_tool=True)


async def in_llama_index(index, log, from_memory=False):
    retriever = llama_index.IterRetriever(index, 1, log=log)
    agent = FunctionAgent(tools=retriever.to_tool_list(), llm=llama_model(script()))
    context, memory = Context(agent), ChatMemoryBuffer.from_defaults()
    for question in (FIRST, SECOND):
        result = await agent.run(question, ctx=context, memory=memory)
    return lambda: retriever.citations(
        memory.get_all() if from_memory else result
    ), retriever.run_ids(result)


async def in_llama_index_from_its_memory(index, log):
    return await in_llama_index(index, log, from_memory=True)


@pytest.mark.parametrize(
    "play",
    [
        plain,
        in_langchain,
        in_langchain_with_own_tool,
        in_llama_index,
        in_llama_index_from_its_memory,
    ],
)
async def test_a_follow_up_is_steered_cited_and_judged(kb, log, play):
    assert ids(Searcher(kb, 1).session(SECOND).search(SECOND).hits) == ["alarm-1"]
    citations, run_ids = await play(kb, log)
    add_verdict(log, run_ids, good=True)
    *earlier, run = read_log(log)
    assert (run.question, ids(run.searches[0].hits), run.verdict) == (SECOND, ["cache-2"], True)
    assert [one["role"] for one in run.conversation] == ["user", "assistant"]
    assert all(one.verdict is None for one in earlier)
    assert verdicts(citations()) == VERDICTS
    assert (citations()[0].page, citations()[0].text) == (4, NOTES["cache-2"])
    kb.add([{"id": "cache-2", "text": NOTES["cache-2"].replace("0", "-1"), "page": 9}])
    first, *_ = citations()
    assert (first.status, first.quote_holds, first.page) == ("changed", True, 4)


def test_a_follow_up_withholds_nothing_and_a_new_subject_is_not_dragged_back(kb):
    def first_hit(question):
        return ids(
            Searcher(kb, 1).session(question, conversation=EARLIER * 5_000).search(question).hits
        )

    assert first_hit("Where does it keep them?") == ["cache.md#1"]
    assert first_hit("What is a tram ticket?") == ["tram-1"]
    with pytest.raises(IterError, match="list of messages"):
        Searcher(kb).session(SECOND, conversation=["Hello"])


def test_trained_formats_have_no_slot_for_earlier_turns(kb):
    searcher = Searcher(kb, 1, query_format="history")
    alone, later = (searcher.session(SECOND, conversation=c).search("off") for c in ([], EARLIER))
    assert alone.encoded_query == later.encoded_query


@pytest.mark.parametrize("metered", [False, True])
def test_a_wrapped_store_follows_up(metered):
    documents = [Document(text, id=name) for name, text in NOTES.items()]
    store = InMemoryVectorStore.from_documents(documents, langchain.IterEmbeddings(SMALL_MODEL))
    retriever = langchain.IterRetriever.wrap(store, k=1, metered=metered)
    found = [retriever.session(SECOND, conversation=c).search(SECOND).hits for c in ([], EARLIER)]
    assert list(map(ids, found)) == [["alarm-1"], ["cache-2"]]


@pytest.mark.parametrize("history", [EARLIER, [(FIRST, ANSWER)]])
@pytest.mark.parametrize("streams", [False, True])
def test_a_chain_with_a_chat_history(kb, history, streams):
    retriever = langchain.IterRetriever(kb, 1)
    chain = RunnablePassthrough.assign(context=RunnableLambda(lambda x: x["input"]) | retriever)
    given = {"input": SECOND, "chat_history": history}
    result = sum(chain.stream(given), {}) if streams else chain.invoke(given)
    assert verdicts(retriever.citations(result, CITING)) == VERDICTS


async def test_a_chat_engine(kb):
    retriever = llama_index.IterRetriever(kb, 1)
    history = [ChatMessage(**one) for one in EARLIER]
    engine = ContextChatEngine.from_defaults(
        retriever, chat_history=history, llm=MockLLM(max_tokens=3)
    )
    for result in (engine.chat(SECOND), await engine.achat(SECOND, chat_history=history)):
        assert verdicts(retriever.citations(result, CITING)) == VERDICTS


def agent_on(path, saver):
    retriever = langchain.IterRetriever(Index.open(path), 1)
    return retriever, create_agent(
        Scripted(script=script()), retriever.get_tools(), checkpointer=saver
    )


@pytest.mark.slow
def test_after_a_checkpoint_in_another_process(kb, tmp_path):
    subprocess.run([*as_a_script(__file__), kb.path, tmp_path / "saved"], check=True)
    with SqliteSaver.from_conn_string(str(tmp_path / "saved")) as saver:
        retriever, agent = agent_on(kb.path, saver)
        state = agent.invoke(ask(SECOND), {"configurable": {"thread_id": "1"}})
    assert verdicts(retriever.citations(state)) == VERDICTS
    assert verdicts(retriever.citations(state, ANSWER)) == [("cache.md#1", "given", None)]


@pytest.mark.parametrize("kind", ["tool", "deepagents", "llama_index"])
async def test_what_a_sub_agent_was_given_counts_for_its_parent(kb, kind):
    scripts = {
        "Find out": [search("cache_size"), "Done."],
        SECOND: [call("task", description="Find out", subagent_type="reader"), CITING],
    }
    if kind == "llama_index":
        retriever = llama_index.IterRetriever(kb, 1)

        async def task(description: str, subagent_type: str):
            inner = FunctionAgent(tools=retriever.to_tool_list(), llm=llama_model(scripts))
            return str(await inner.run(description))

        result = await FunctionAgent(tools=[task], llm=llama_model(scripts)).run(SECOND)
    else:
        retriever, model = langchain.IterRetriever(kb, 1), Scripted(script=scripts)

        @tool
        def task(description: str, subagent_type: str):
            """Delegate."""
            return (
                create_agent(model, retriever.get_tools())
                .invoke(ask(description))["messages"][-1]
                .text
            )

        agent = create_agent(model, [task])
        if kind == "deepagents":
            reader = {
                "name": "reader",
                "description": "Reads.",
                "system_prompt": "Read.",
                "tools": retriever.get_tools(),
            }
            agent = pytest.importorskip("deepagents").create_deep_agent(model, subagents=[reader])
        result = pickle.loads(pickle.dumps(await agent.ainvoke(ask(SECOND))))
    assert verdicts(retriever.citations(result)) == VERDICTS


def test_citations_and_verdicts_teach_without_visits(cli, kb, log, tmp_path):
    runs = []
    for answer in (CITING, "See [cache.md#1].", 'It says "never in memory" [cache.md#1].'):
        with Searcher(kb, 3, log=log).session(FIRST) as session:
            session.search("page cache")
            session.finish(answer)
        runs.append(session.id)
    cli("verdict", log, runs[1], "--bad")
    summary = cli("mine", log, "--index", kb.path, "--out", out := tmp_path / "groups", "--json")
    [group] = map(json.loads, out.read_text().splitlines())
    assert (group["positive"]["id"], len(group["negatives"]["weak"])) == ("cache-2", 2)
    assert summary["dropped"] == {"run that the user found bad": 1}
    assert cli("report", log, "--out", tmp_path / "a.html", "--json")["citations_hold"] == 0.4
    assert "has no run" in cli("verdict", log, "unknown", "--good", fails=True)


if __name__ == "__main__":
    import sys

    with SqliteSaver.from_conn_string(sys.argv[2]) as saver:
        agent_on(sys.argv[1], saver)[1].invoke(ask(FIRST), {"configurable": {"thread_id": "1"}})
