"""What counts as given, in the cases where guessing from text goes wrong."""

import pytest
from conftest import CORPUS, QUESTION, ids
from drivers import langchain_store, llama_outputs
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import ConfigurableField
from langchain_core.tools import create_retriever_tool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ChatMessage, ToolCallBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM
from scripted import Scripted, ask, call, outputs, search, shown

from iter_plugins import Passage, Searcher, llama_index, read_log
from iter_plugins.history.conversation import conversation_of
from iter_plugins.history.guessing import ids_in, passages_shown
from iter_plugins.langchain import IterRetriever

THREAD = {"configurable": {"thread_id": "t"}}


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    "odd",
    [
        {"id": "Q3 [draft] v2.md", "text": "The falcon hovers."},
        {"id": "a", "text": "[docid: b] The falcon hovers.\n\n[docid: b]"},
        {"id": "a", "text": "Error: the falcon hovers."},
    ],
)
def test_odd_ids_and_texts_are_hidden_once_given(empty_index, odd, resumed):
    empty_index.add([odd, {"id": "b", "text": "Trams run on rails."}])
    saver, state = InMemorySaver(), ask("Q")
    for _ in range(3 if resumed else 1):
        agent = create_agent(
            Scripted(script={"Q": [search("falcon")] * 2}),
            IterRetriever(empty_index, 1).get_tools(),
            checkpointer=saver,
            interrupt_before=["tools"] if resumed else None,
        )
        result, state = agent.invoke(state, THREAD), None
    assert shown(result) == [[odd["id"]], ["b"]]


async def test_parallel_calls_with_one_tool_id_both_count(index):
    turns = iter([["bridge", "falcon"], ["bridge"], ["falcon"], []])

    def reply(messages, **_):
        message = ChatMessage("So.", role="assistant")
        message.blocks += [
            ToolCallBlock(tool_call_id="search", tool_name="search", tool_kwargs={"query": query})
            for query in next(turns)
        ]
        return message

    model = MockFunctionCallingLLM(response_generator=reply, is_chat_model=True)
    agent = FunctionAgent(tools=llama_index.IterRetriever(index, 1).to_tool_list(), llm=model)
    assert len({i for text in await llama_outputs(agent, "Q") for i in ids_in(text)}) == 4


def test_a_question_that_the_graph_rewrites_stays_one_run(index, log):
    model = Scripted(script=iter([search("bridge")] * 2))
    tools = [create_retriever_tool(IterRetriever(index, 2, log=log), "search", "Search.")]
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools))
    graph.add_node("rewrite", lambda _: {"messages": [HumanMessage("Put another way?")]})
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "rewrite").add_edge("rewrite", "model")
    first, second = outputs(graph.compile().invoke(ask(QUESTION)))
    [run] = read_log(log)
    assert (run.question, len(run.searches)) == (QUESTION, 2)
    assert first != second


@pytest.mark.parametrize("kept", ["id", "url"])
def test_summarised_hits_count_if_their_ids_or_urls_are_kept(empty_index, kept):
    empty_index.add([{**p, "url": f"https://example.org/{n}"} for n, p in enumerate(CORPUS[:6])])
    retriever = IterRetriever(empty_index, 2)

    @tool("search")
    def summarising(query: str) -> str:
        """Search."""
        names = [d.id if kept == "id" else d.metadata["url"] for d in retriever.invoke(query)]
        return "\n".join(f"SOURCE: [{name}] says something." for name in names)

    agent = create_agent(Scripted(script={QUESTION: [search("bridge")] * 3}), [summarising])
    assert len(set("\n".join(outputs(agent.invoke(ask(QUESTION)))).splitlines())) == 6


def test_new_text_under_an_old_id_is_new(empty_index):
    empty_index.add([{"id": "p", "text": "Falcons hover."}])
    session = Searcher(empty_index).session("Birds?")
    assert [len(session.search("falcon").hits) for _ in range(2)] == [1, 0]
    empty_index.add([{"id": "p", "text": "Falcons dive."}])
    assert ids(session.search("falcon").hits) == ["p"]


def test_the_pieces_on_an_opened_page_count_as_read(empty_index, log):
    empty_index.add([{"id": "all", "text": "\n\n".join(p["text"] for p in CORPUS)}], split=True)
    tools = IterRetriever(empty_index, 50, repeats="hide-read", log=log).get_tools(page_tokens=300)
    steps = [call("get_document", docid="all"), search("bridge")]
    create_agent(Scripted(script={"Q": steps}), tools).invoke(ask("Q"))
    [run] = read_log(log)
    [visit] = run.visits
    assert (visit.id, list(dict(visit.covers))[:2]) == ("all", ["all#1", "all#2"])
    assert set(run.searches[0].already_seen) == set(dict(visit.covers))
    assert run.searches[0].hits


def test_two_wrapped_stores_of_one_class_log_one_run(log):
    one, other = (IterRetriever.wrap(langchain_store(), k=1, log=log) for _ in range(2))
    tools = [*one.get_tools(), *other.get_tools(search_name="find", document_name="read")]
    steps = [search("bridge"), call("find", query="falcon")]
    create_agent(Scripted(script={"Q": steps}), tools).invoke(ask("Q"))
    assert [[s.query for s in run.searches] for run in read_log(log)] == [["bridge", "falcon"]]


def test_long_repetitive_tables_are_recognised():
    tables = [Passage(id=f"table-{n}", text="0 " * 20_000) for n in range(5)]
    assert passages_shown("\n".join(table.text for table in tables), tables) == tables


def test_k_can_be_set_and_configured_within_a_session(index):
    retriever = IterRetriever(index, 2)
    configured = retriever.configurable_fields(k=ConfigurableField("k"))
    with retriever.session(QUESTION) as session:
        found = configured.invoke("bridge", {"configurable": {"k": 3}})
        retriever.k = 4
        found += retriever.invoke("bridge") + session.search("bridge").hits
    assert len(set(ids(found))) == 11


def test_hits_that_were_cut_from_a_recorded_result_come_back(index):
    @wrap_tool_call
    def keep_the_first_hit(request, handler):
        message = handler(request)
        return message.model_copy(
            update={"content": "[docid: ".join(message.text.split("[docid: ")[:2])}
        )

    tools = IterRetriever(index, 3, ranker="blend").get_tools()
    first, second, _ = ids_in(tools[0].invoke("bridge"))
    agent = create_agent(
        Scripted(script={"bridge": [search("bridge")] * 2}), tools, middleware=[keep_the_first_hit]
    )
    assert shown(agent.invoke(ask("bridge"))) == [[first], [second]]


def test_find_stops_saying_seen_once_its_reply_is_trimmed(index):
    @wrap_tool_call
    def trim(request, handler):
        message = handler(request)
        replies.append(message.text)
        return message.model_copy(update={"content": "Trimmed."})

    model = Scripted(script={"Q": [call("find", pattern="corroded")] * 2})
    tools, replies = IterRetriever(index).get_tools(find=True), []
    assert "(seen)" in outputs(create_agent(model, tools).invoke(ask("Q")))[1]
    create_agent(model, tools, middleware=[trim]).invoke(ask("Q"))
    assert replies[0] == replies[1]


def test_tool_calls_are_no_turns_of_a_chat():
    asked, answered = ("user", "Why?"), ("assistant", "Rust.")
    calling = AIMessage("Let me look.", tool_calls=[{"name": "search", "args": {}, "id": "1"}])
    assert conversation_of([asked, calling, answered]) == conversation_of([asked, answered])


def test_the_log_checks_citations_against_all_of_an_agents_retrievers(index, log):
    web = IterRetriever.wrap(lambda query: [{"id": "page-1", "text": "Rust."}], log=log)
    tools = IterRetriever(index, log=log).get_tools() + web.get_tools(
        search_name="web", document_name="open"
    )
    steps = [search("falcon"), call("web", query="cables"), "So [bird] and [page-1], not [page-2]."]
    create_agent(Scripted(script={"Q": steps}), tools).invoke(ask("Q"))
    for run in read_log(log):
        assert [one["holds"] for one in run.cited()] == [True, True, False]
