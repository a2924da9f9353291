import asyncio
import itertools
import json

import pytest
from conftest import CORPUS, QUESTION, ids
from drivers import llama_model, llama_outputs
from llama_index.core import Document, get_response_synthesizer
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent, ReActAgent
from llama_index.core.chat_engine import CondensePlusContextChatEngine, ContextChatEngine
from llama_index.core.llms import CompletionResponse, MockLLM
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.postprocessor import PrevNextNodePostprocessor
from llama_index.core.query_engine import RetrieverQueryEngine, SubQuestionQueryEngine
from llama_index.core.question_gen import LLMQuestionGenerator
from llama_index.core.schema import NodeRelationship, TextNode
from llama_index.core.storage.docstore import SimpleDocumentStore
from llama_index.core.tools import FunctionTool, QueryEngineTool, RetrieverTool
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from scripted import call, search, together

from iter_plugins import Index, IterError, langchain, read_log
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.llama_index import IterRetriever
from iter_plugins.llama_index.handler import spans


@pytest.fixture
def retriever(index, log):
    return IterRetriever(index, k=2, log=log)


def assert_remembered(run, hidden=True):
    first, second = run.searches
    assert (run.question, first.query) == (QUESTION, "bridge")
    assert second.already_seen == (ids(first.hits) if hidden else [])
    assert run.answer
    assert not spans


def engine_tool(retriever):
    engine = RetrieverQueryEngine.from_args(retriever, llm=MockLLM())
    return QueryEngineTool.from_defaults(engine, "search", "Search.")


@pytest.mark.parametrize("kind", ["RetrieverTool", "QueryEngineTool"])
async def test_the_frameworks_own_tools(retriever, log, kind):
    hides = kind == "RetrieverTool"
    tool = (
        RetrieverTool.from_defaults(retriever, name="search") if hides else engine_tool(retriever)
    )
    model = llama_model({QUESTION: [call("search", input="bridge")] * 2})
    await FunctionAgent(tools=[tool], llm=model).run(QUESTION)
    assert_remembered(*read_log(log), hidden=hides)


async def test_react_agent(retriever, log):
    action = 'Thought: Look it up.\nAction: search\nAction Input: {"query": "bridge"}'
    model = llama_model(iter([action, action, "Thought: Found.\nAnswer: Halvard"]))
    await ReActAgent(tools=retriever.to_tool_list(), llm=model).run(QUESTION)
    [run] = read_log(log)
    assert_remembered(run)
    assert (run.turns[0].reasoning, run.answer) == ("Look it up.", "Halvard")


async def test_a_handoff_keeps_the_history(retriever, log):
    steps = [search("bridge"), call("handoff", to_agent="b", reason="Yours."), search("bridge")]
    model, tools = llama_model(iter(steps)), retriever.to_tool_list()
    agents = [FunctionAgent(name=n, description=n, tools=tools, llm=model) for n in "ab"]
    await AgentWorkflow(agents, root_agent="a").run(QUESTION)
    assert_remembered(*read_log(log))


async def test_parallel_calls_and_a_follow_up(retriever, log):
    script = {
        QUESTION: [together(search("bridge"), search("bridge"))],
        "Again?": [search("bridge")],
    }
    agent = FunctionAgent(tools=retriever.to_tool_list(), llm=llama_model(script))
    memory = ChatMemoryBuffer.from_defaults(token_limit=9999)
    first, second = await llama_outputs(agent, QUESTION, memory=memory)
    [again] = await llama_outputs(agent, "Again?", memory=memory)
    assert first == second
    assert "Already seen" not in again
    assert [run.question for run in read_log(log)] == list(script)


async def test_the_users_visit_tool(index, log):
    retriever = IterRetriever(index, log=log, visit_tools={"read": "key"})
    read = FunctionTool.from_defaults(lambda note, key: index.get(key).text, "read", "Read.")
    model = llama_model({QUESTION: [search("falcon"), call("read", note="x", key="bird")]})
    await FunctionAgent(tools=[retriever.to_tool_list()[0], read], llm=model).run(QUESTION)
    assert ids(next(read_log(log)).visits) == ["bird"]


@pytest.mark.parametrize("use_async", [False, True])
def test_sub_questions_use_the_main_question_and_hide_nothing(retriever, log, use_async):
    items = [{"sub_question": query, "tool_name": "search"} for query in ("bridge", "the bridge")]

    class Planner(MockLLM):
        def complete(self, prompt, **_):
            return CompletionResponse(text=f"```json\n{json.dumps(items)}\n```")

    SubQuestionQueryEngine(
        LLMQuestionGenerator.from_defaults(Planner()),
        get_response_synthesizer(llm=MockLLM()),
        [engine_tool(retriever)],
        verbose=False,
        use_async=use_async,
    ).query(QUESTION)
    [run] = read_log(log)
    assert (run.question, [s.already_seen for s in run.searches]) == (QUESTION, [[], []])


@pytest.mark.parametrize("engine", [ContextChatEngine, CondensePlusContextChatEngine])
async def test_each_chat_message_is_a_run(retriever, log, engine):
    chat = engine.from_defaults(retriever, llm=MockLLM(max_tokens=3))
    await chat.achat(QUESTION)
    await chat.achat(QUESTION)
    runs = list(read_log(log))
    assert [(run.question, run.searches[0].already_seen) for run in runs] == [(QUESTION, [])] * 2


async def test_failed_and_cancelled_runs_leave_nothing_behind(retriever, log):
    def fail():
        raise RuntimeError("the model is down")

    waiting = asyncio.Event()

    async def wait():
        """Wait."""
        waiting.set()
        await asyncio.Event().wait()

    script = {"Fails": [search("bridge"), fail], "Waits": [search("bridge"), call("wait")]}
    agent = FunctionAgent(tools=[*retriever.to_tool_list(), wait], llm=llama_model(script))
    with pytest.raises(RuntimeError, match="down"):
        await agent.run("Fails")
    handler = agent.run("Waits")
    await waiting.wait()
    await handler.cancel_run()
    await asyncio.gather(handler, return_exceptions=True)
    assert [run.answer for run in read_log(log)] == [None, None]
    assert not spans


def test_a_session_covers_code_without_hooks(retriever):
    with retriever.session(QUESTION):
        found = [n.node_id for _ in range(2) for n in retriever.retrieve("bridge")]
    assert len(set(found)) == 4


def test_metadata_filters(index):
    def rule(operator, value):
        return MetadataFilter(key="n", operator=operator, value=value)

    inner = MetadataFilters(filters=[rule(">=", 20), rule("!=", 21)])
    either = MetadataFilters(filters=[inner, rule("in", [1])], condition="or")
    found = IterRetriever(index, filter=either).retrieve("bridge")
    assert sorted(node.metadata["n"] for node in found) == [1, 20, 22, 23]
    with pytest.raises(IterError, match="text_match"):
        IterRetriever(index, filter=MetadataFilters(filters=[rule("text_match", "1")]))


def test_an_index_built_here_twice_opens_in_langchain(tmp_path):
    for _ in range(2):
        documents = [Document(text=p["text"], metadata={"name": p["id"]}) for p in CORPUS[13:16]]
        retriever = IterRetriever.from_documents(documents, path=tmp_path / "kb", model=SMALL_MODEL)
    theirs = langchain.IterRetriever(Index.open(tmp_path / "kb")).invoke("falcon")
    nodes = retriever.retrieve("falcon")
    assert ids(theirs) == [node.node_id for node in nodes]
    assert (len(nodes), nodes[0].metadata) == (3, {"name": "bird"})
    assert nodes[0].node.ref_doc_id


def test_nodes_keep_their_neighbours_and_are_found_by_their_metadata(index):
    nodes = [
        TextNode(text="The office opens at nine.", metadata={"town": town, "code": f"X{n}"})
        for n, town in enumerate(["Lyon", "Porto", "Graz"])
    ]
    for node, following in itertools.pairwise(nodes):
        node.relationships[NodeRelationship.NEXT] = following.as_related_node_info()
        following.relationships[NodeRelationship.PREVIOUS] = node.as_related_node_info()
    nodes[1].excluded_embed_metadata_keys = nodes[1].excluded_llm_metadata_keys = ["code"]
    store = SimpleDocumentStore()
    store.add_documents(nodes)
    found = IterRetriever.from_nodes(nodes, model=index.model, k=1).retrieve("Porto")
    assert found[0].node.excluded_embed_metadata_keys == ["code"]
    widened = PrevNextNodePostprocessor(docstore=store, mode="next").postprocess_nodes(found)
    assert [node.metadata["town"] for node in widened] == ["Porto", "Graz"]
