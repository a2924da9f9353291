"""A replay set through real agent loops, 16 at a time on one retriever, against plain sessions."""

import asyncio

from common import index_for, mean_recall, parser
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from llama_index.core.agent.workflow import FunctionAgent

from iter_plugins import Searcher, llama_index
from iter_plugins.demo.scripted import ScriptedChatModel
from iter_plugins.demo.scripted_llm import scripted_llm
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.evaluation.replay import play
from iter_plugins.history.guessing import ids_in
from iter_plugins.langchain import IterRetriever

arguments = parser(__doc__).parse_args()
index, runs = index_for(arguments), read_runs(arguments.data / "test.jsonl")
searcher = Searcher(index, 3)
expected = [play(searcher, run) for run in runs]
# Runs may share a question, so each has its own user message and `question=` reads it back.
script = {run.id: run for run in runs}


def report(name, results):
    same = sum(found == wanted for found, wanted in zip(results, expected, strict=True))
    print(f"{name}: recall {mean_recall(runs, results):.3f}, {same} of {len(runs)} runs identical")


def retriever_with(k):
    return IterRetriever(index, k, question=lambda messages: script[messages[0].text].question)


def through_langchain(tools, read):
    agent = create_agent(ScriptedChatModel(runs=script), tools)
    states = agent.batch([{"messages": [run.id]} for run in runs], {"max_concurrency": 16})
    return [[read(m) for m in s["messages"] if isinstance(m, ToolMessage)] for s in states]


async def through_llama_index():
    retriever = llama_index.IterRetriever(
        index, 3, question=lambda m: script[m[0].content].question
    )
    agent = FunctionAgent(tools=retriever.to_tool_list(), llm=scripted_llm(script))
    slots = asyncio.Semaphore(16)

    async def one(run):
        async with slots:
            return [
                ids_in(call.tool_output.content) for call in (await agent.run(run.id)).tool_calls
            ]

    return await asyncio.gather(*map(one, runs))


wide = retriever_with(20)


@tool(response_format="content_and_artifact")
def search(query: str):
    """Fetch 20 and show the model the first 3."""
    documents = wide.invoke(query)[:3]
    return "\n\n".join(d.page_content for d in documents), [d.id for d in documents]


report("sessions", expected)
report("create_agent", through_langchain(retriever_with(3).get_tools(), lambda m: ids_in(m.text)))
report("create_agent, fetch 20 and show 3", through_langchain([search], lambda m: m.artifact))
report("FunctionAgent", asyncio.run(through_llama_index()))
