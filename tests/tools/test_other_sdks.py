"""`session.tools()` in other SDKs' real loops, and a LlamaIndex agent restored from its context."""

import json

import openai
import pytest
from conftest import CORPUS, QUESTION
from drivers import llama_model
from llama_index.core.agent.workflow import FunctionAgent, ReActAgent, ToolCallResult
from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent
from loopback import serving
from scripted import call, search

from iter_plugins import Searcher, llama_index
from iter_plugins.history.guessing import ids_in

CALLS = [*[("search", {"query": "bridge"})] * 2, ("get_document", {"docid": "bird"})]


def check(texts):
    assert len({*ids_in(texts[0]), *ids_in(texts[1])}) == 6
    assert CORPUS[14]["text"] in texts[2]


@pytest.mark.parametrize("kind", ["tools", "async_tools"])
async def test_the_openai_agents_sdk(index, kind):
    agents = pytest.importorskip("agents")

    def model(body, _):
        done = sum(message["role"] == "tool" for message in body["messages"])
        calls = [
            {
                "id": str(done),
                "type": "function",
                "function": {"name": n, "arguments": json.dumps(a)},
            }
            for n, a in CALLS[done : done + 1]
        ]
        message = {"role": "assistant", "content": None if calls else "done", "tool_calls": calls}
        return 200, {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}

    tools = getattr(Searcher(index, 3).session(QUESTION), kind)()
    with serving(model) as url:
        chat = agents.OpenAIChatCompletionsModel("m", openai.AsyncOpenAI(base_url=url, api_key="k"))
        agent = agents.Agent("Researcher", model=chat, tools=list(map(agents.function_tool, tools)))
        settings = agents.RunConfig(tracing_disabled=True)
        result = await agents.Runner.run(agent, QUESTION, run_config=settings)
    check([item.output for item in result.new_items if item.type == "tool_call_output_item"])


@pytest.mark.parametrize("kind", ["tools", "async_tools"])
async def test_pydantic_ai(index, kind):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    parts = iter([*(ToolCallPart(*one) for one in CALLS), TextPart("done")])
    model = FunctionModel(lambda messages, info: ModelResponse([next(parts)]))
    tools = getattr(Searcher(index, 3).session(QUESTION), kind)()
    messages = (await pydantic_ai.Agent(model, tools=tools).run(QUESTION)).all_messages()
    check([p.content for m in messages for p in m.parts if p.part_kind == "tool-return"])


@pytest.mark.parametrize("agent_class", [FunctionAgent, ReActAgent])
async def test_a_llama_index_agent_restored_from_its_context_keeps_its_history(index, agent_class):
    def steps(*wanted):
        for step in wanted:
            [(name, arguments)] = step["calls"]
            as_text = f"Thought: So.\nAction: {name}\nAction Input: {json.dumps(arguments)}"
            yield step if agent_class is FunctionAgent else as_text

    async def pause(ctx: Context) -> str:
        """Ask a person."""
        reply = await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(), waiter_id="w")
        return reply.response

    def agent_with(script):
        tools = [*llama_index.IterRetriever(index, 3).to_tool_list(), pause]
        return agent_class(tools=tools, llm=llama_model(script), streaming=False)

    running = agent_with(steps(search("bridge"), call("pause"))).run(QUESTION)
    async for event in running.stream_events():
        if isinstance(event, InputRequiredEvent):
            break
    saved = json.loads(json.dumps(running.ctx.to_dict()))
    await running.cancel_run()
    agent = agent_with(steps(search("bridge")))
    resumed = agent.run(ctx=Context.from_dict(agent, saved))
    # LlamaIndex cannot save this memory, and asks for it to be set again.
    await resumed.ctx.store.set("memory", ChatMemoryBuffer.from_defaults([ChatMessage(QUESTION)]))
    resumed.ctx.send_event(HumanResponseEvent(response="Go on."))
    results = [e async for e in resumed.stream_events() if isinstance(e, ToolCallResult)]
    await resumed
    first = Searcher(index, 3).session(QUESTION).tools()[0]("bridge")
    second = results[-1].tool_output.content
    assert "Already seen" in second
    assert not set(ids_in(first)) & set(ids_in(second))
