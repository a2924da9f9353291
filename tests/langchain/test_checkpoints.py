import json
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import QUESTION, as_a_script, ids
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    SummarizationMiddleware,
    wrap_model_call,
)
from langchain_core.tools import create_retriever_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from scripted import Scripted, ask, call, outputs, search

from iter_plugins import Index, read_log
from iter_plugins.langchain import IterRetriever

THREAD = {"configurable": {"thread_id": "thread"}}
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})
SCRIPT = {QUESTION: [search("bridge"), search("the bridge")], "Again?": [search("bridge")]}
both_tools = pytest.mark.parametrize("kind", ["ours", "theirs"])


def make_agent(index, log, kind, saver, script=SCRIPT, middleware=(), **options):
    retriever = IterRetriever(index, k=2, log=log, **options)
    tools = (
        retriever.get_tools()
        if kind == "ours"
        else [create_retriever_tool(retriever, "search", "S")]
    )
    return create_agent(Scripted(script=script), tools, middleware=middleware, checkpointer=saver)


def pausing_agent(index, log, kind, saver):
    pause = HumanInTheLoopMiddleware({"search": True})
    return make_agent(index, log, kind, saver, middleware=[pause], query_format="history")


@both_tools
def test_a_follow_up_question_starts_afresh(index, log, kind):
    agent = make_agent(index, log, kind, InMemorySaver())
    agent.invoke(ask(QUESTION), THREAD)
    agent.invoke(ask("Again?"), THREAD)
    first, second = read_log(log)
    assert (len(first.searches), second.question) == (2, "Again?")
    assert not second.searches[0].already_seen


@both_tools
def test_a_run_resumed_in_a_new_process_goes_on_and_is_logged_once(index, log, kind, tmp_path):
    with SqliteSaver.from_conn_string(str(tmp_path / "db")) as saver:
        agent = pausing_agent(index, log, kind, saver)
        agent.invoke(ask(QUESTION), THREAD)
        assert "__interrupt__" in agent.invoke(APPROVE, THREAD)
    assert next(read_log(log)).answer is None
    subprocess.run([*as_a_script(__file__), index.path, log, kind, tmp_path / "db"], check=True)
    [run] = read_log(log)
    first, second = run.searches
    assert second.encoded_query.endswith("Previous SubQuery 1: bridge")
    assert second.already_seen
    assert not set(ids(first.hits)) & set(ids(second.hits))
    events = [json.loads(line)["event"] for line in log.read_text().splitlines()]
    assert events == ["turn", "search", "turn", "search", "turn", "answer"]


@both_tools
def test_time_travel_forgets_the_abandoned_branch(index, log, kind):
    steps = iter([search("falcon"), search("tram"), "first", search("Nyrsund tramway"), "second"])
    agent = make_agent(index, log, kind, InMemorySaver(), steps)
    agent.invoke(ask(QUESTION), THREAD)
    [fork] = [
        state
        for state in agent.get_state_history(THREAD)
        if len(state.values["messages"]) == 3 and state.next == ("model",)
    ]
    assert "four lines" in outputs(agent.invoke(None, fork.config))[-1]
    [run] = read_log(log)
    assert ([s.query for s in run.searches], run.answer) == (
        ["falcon", "Nyrsund tramway"],
        "second",
    )


@wrap_model_call
def keep_last_exchange(request, handler):
    return handler(request.override(messages=request.messages[-2:]))


@both_tools
@pytest.mark.parametrize("shortening", ["summary", "trim"])
def test_a_shortened_transcript_keeps_the_question_and_frees_lost_hits(
    index, log, kind, shortening
):
    summariser = Scripted(script=iter(lambda: "A summary.", None))
    middleware = {
        "summary": SummarizationMiddleware(
            summariser, trigger=("messages", 4), keep=("messages", 2)
        ),
        "trim": keep_last_exchange,
    }[shortening]
    steps = iter([search("bridge")] * 3)
    make_agent(index, log, kind, InMemorySaver(), steps, [middleware]).invoke(ask(QUESTION), THREAD)
    [run] = read_log(log)
    first, second, third = (ids(s.hits) for s in run.searches)
    assert (run.question, run.answer) == (QUESTION, "done")
    assert first != second
    assert third == first


def test_what_find_showed_survives_a_checkpoint(index):
    saver, script = (
        InMemorySaver(),
        {QUESTION: [call("find", pattern="small falcon"), search("falcon")]},
    )

    def agent(**options):
        tools = IterRetriever(index, 1).get_tools(find=True)
        return create_agent(Scripted(script=script), tools, checkpointer=saver, **options)

    agent(interrupt_after=["tools"]).invoke(ask(QUESTION), THREAD)
    assert "Already seen: bird" in agent().invoke(None, THREAD)["messages"][-2].text


if __name__ == "__main__":
    folder, log_path, tool_kind, database = sys.argv[1:]
    with SqliteSaver.from_conn_string(database) as resumed:
        pausing_agent(Index.open(folder), Path(log_path), tool_kind, resumed).invoke(
            APPROVE, THREAD
        )
