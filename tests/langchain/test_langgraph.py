import operator
from typing import Annotated, TypedDict

import pytest
from conftest import QUESTION, ids
from langchain.agents import create_agent
from langchain_classic.agents import AgentExecutor, create_react_agent, create_tool_calling_agent
from langchain_core.language_models import FakeListLLM
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.prompts import ChatPromptTemplate, PromptTemplate
from langchain_core.tools import create_retriever_tool
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.types import Send
from scripted import Scripted, ask, call, search

from iter_plugins import read_log
from iter_plugins.langchain import IterRetriever

TWICE = {QUESTION: [search("bridge"), search("bridge")]}


@pytest.fixture
def retriever(index, log):
    return IterRetriever(index, k=2, log=log)


@pytest.fixture(params=["ours", "create_retriever_tool"])
def tools(request, retriever):
    if request.param == "ours":
        return retriever.get_tools()
    return [create_retriever_tool(retriever, "search", "Search.")]


def assert_remembered(run, question=QUESTION, *, is_alone=True):
    first, second = run.searches
    assert (run.question, run.answer) == (question, "done")
    assert second.already_seen[0] == first.hits[0].id == "bridge"
    assert second.already_seen == ids(first.hits) or not is_alone
    assert set(ids(first.hits)).isdisjoint(ids(second.hits))
    assert not first.already_seen


def test_a_hand_made_graph_with_its_own_state_key(tools, log):
    class State(TypedDict):
        chat: Annotated[list, add_messages]

    model = Scripted(script=TWICE)
    graph = StateGraph(State)
    graph.add_node("model", lambda state: {"chat": [model.invoke(state["chat"])]})
    graph.add_node("tools", ToolNode(tools, messages_key="chat"))
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", lambda s: "tools" if s["chat"][-1].tool_calls else END)
    graph.compile().invoke({"chat": [HumanMessage(QUESTION)]})
    assert_remembered(*read_log(log))


@pytest.mark.parametrize(
    ("prompt", "question"),
    [
        ("Never name our client. Topic: {}", "Kestrel Bridge"),
        ("You are doing research for a client whom you must never name.", "Kestrel Bridge"),
        ("What about the tram?", "What about the tram?"),
        ("Who built the Kestrel Bridge?", "Who built the Kestrel Bridge?"),
    ],
)
def test_a_prompt_that_is_sent_as_the_users_message_is_no_question(tools, log, prompt, question):
    class State(TypedDict):
        topic: str
        prompt: str
        messages: Annotated[list, add_messages]

    def reply(state):
        model = Scripted(script=iter([search("bridge")]))
        return {"messages": [model.invoke([HumanMessage(prompt.format(state["topic"]))])]}

    graph = StateGraph(State).add_sequence([reply, ("tools", ToolNode(tools))])
    inputs = {"topic": "Kestrel Bridge", "prompt": "Who built the Kestrel Bridge?"}
    graph.add_edge(START, "reply").compile().invoke(inputs)
    assert [run.question for run in read_log(log)] == [question]


class Research(TypedDict):
    question: str
    found: Annotated[list, operator.add]
    answer: str


def test_a_loop_that_overwrites_its_documents_keeps_the_clear_best(retriever):
    class State(TypedDict):
        question: str
        documents: list

    steps = [(name, lambda state: {"documents": retriever.invoke("falcon")}) for name in "ab"]
    graph = StateGraph(State).add_sequence(steps).add_edge(START, "a")
    assert graph.compile().invoke({"question": QUESTION})["documents"][0].id == "bird"


@pytest.mark.parametrize(
    ("old_report", "report", "answer"),
    [
        ("", "The report.", "The report."),
        ("The report.", "The report.", "Done."),
        ("", "a.md", "Done."),
    ],
)
def test_a_new_report_is_the_answer_rather_than_a_status(
    retriever, log, old_report, report, answer
):
    class State(TypedDict):
        question: str
        report: str
        messages: list

    def write(state):
        retriever.invoke("bridge")
        return {"report": report, "messages": [AIMessage("Done.")]}

    graph = StateGraph(State).add_node(write).add_edge(START, "write")
    graph.compile().invoke({"question": QUESTION, "report": old_report})
    assert [run.answer for run in read_log(log)] == [answer]


def test_a_node_that_calls_the_retriever_itself(retriever, log):
    graph = StateGraph(Research)
    graph.add_node("search", lambda state: {"found": retriever.invoke("bridge")})
    graph.add_node("write", lambda state: {"answer": "done"})
    graph.add_edge(START, "search")
    graph.add_conditional_edges("search", lambda s: "search" if len(s["found"]) < 4 else "write")
    graph.compile().invoke({"question": QUESTION})
    assert_remembered(*read_log(log))


def test_a_node_that_keeps_nothing_of_its_hits_gets_new_ones(retriever, log):
    graph = StateGraph(Research)
    graph.add_sequence([(n, lambda state: retriever.invoke("bridge") and {}) for n in "ab"])
    graph.add_edge(START, "a").compile().invoke({"question": QUESTION})
    first, second = next(read_log(log)).searches
    assert len({*ids(first.hits), *ids(second.hits)}) == 4


def test_agents_fanned_out_by_send_have_their_own_histories(tools, log):
    agent = create_agent(Scripted(script=TWICE), tools)
    shared = HumanMessage(QUESTION, id="one message for all")
    graph = StateGraph(Research)
    graph.add_node("research", lambda _: {"found": [agent.invoke({"messages": [shared]})]})
    graph.add_conditional_edges(START, lambda _: [Send("research", {}) for _ in range(5)])
    graph.compile().invoke({"question": "Outer"}, {"configurable": {"thread_id": "t"}})
    runs = list(read_log(log))
    assert len(runs) == 5
    for run in runs:
        assert_remembered(run, is_alone=False)


def test_a_sub_agent_keeps_its_own_best_hit(tools, log):
    delegate = call("task", description="Sub", subagent_type="general-purpose")
    script = {QUESTION: [search("bridge"), delegate, search("bridge")], "Sub": TWICE[QUESTION]}
    pytest.importorskip("deepagents").create_deep_agent(Scripted(script=script), tools).invoke(
        ask(QUESTION)
    )
    sub, main = read_log(log)
    assert_remembered(sub, "Sub", is_alone=False)
    assert_remembered(main)


def test_a_tool_calling_agent_executor(tools, log):
    prompt = ChatPromptTemplate([("human", "{input}"), ("placeholder", "{agent_scratchpad}")])
    agent = create_tool_calling_agent(Scripted(script=TWICE), tools, prompt)
    AgentExecutor(agent=agent, tools=tools).invoke({"input": QUESTION})
    assert_remembered(*read_log(log))


def test_a_text_agent_executor(tools, log):
    action = "Look it up.\nAction: search\nAction Input: bridge"
    model = FakeListLLM(responses=[action, action, "Final Answer: done"])
    prompt = PromptTemplate.from_template("{tools}{tool_names}{input}{agent_scratchpad}")
    agent = create_react_agent(model, tools, prompt)
    AgentExecutor(agent=agent, tools=tools).invoke({"input": QUESTION})
    [run] = read_log(log)
    assert_remembered(run)
    assert run.turns[0].reasoning == "Look it up."


async def test_streaming(tools, log):
    agent = create_agent(Scripted(script=TWICE), tools)
    assert list(agent.stream(ask(QUESTION), stream_mode="messages"))
    assert [event async for event in agent.astream_events(ask(QUESTION))]
    streamed, with_events = read_log(log)
    assert_remembered(streamed)
    assert_remembered(with_events)
