"""Runs with random delays, errors and cancellations, 200 at once, each with its tenant's filter."""

import argparse
import asyncio
import gc
import random
import re
from collections import Counter

import psutil
from langchain.agents import create_agent
from llama_index.core.agent.workflow import FunctionAgent
from llama_index_instrumentation.dispatcher import instrument_tags

from iter_plugins import Index, langchain, llama_index
from iter_plugins.demo.material import passages
from iter_plugins.demo.scripted import ScriptedChatModel
from iter_plugins.demo.scripted_llm import scripted_llm
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.evaluation.questions import RecordedRun
from iter_plugins.search.pipeline import Pipeline

TENANTS = 3
options = argparse.ArgumentParser(description=__doc__)
options.add_argument("framework", choices=["langchain", "llama_index"])
options.add_argument("--runs", type=int, default=10_000)
arguments = options.parse_args()
is_langchain = arguments.framework == "langchain"
chance, counts, script = random.Random(0), Counter({"foreign history": 0}), {}

index = Index.create(None, SMALL_MODEL)
index.add([{**p, "tenant": n % TENANTS} for n, p in enumerate(passages())])
module = langchain if is_langchain else llama_index
retriever = module.IterRetriever(
    index,
    2,
    lexical_weight=0,
    filter=lambda config: {"tenant": config.get("configurable", config)["tenant"]},
)
make_tools = retriever.get_tools if is_langchain else retriever.to_tool_list
_, read, find = make_tools(find=True, metadata=["tenant"], search_name="unused")
rank, ids = Pipeline.rank, [passage["id"] for passage in passages()[:6]]


def tenant_of(question):
    return int(question.removeprefix("question")) % TENANTS


async def checked_rank(pipeline, query, history, *rest, **named):
    """A query is its run's question and its own number, so the right history is known."""
    question, number = query.split()
    earlier = [s.query for turn in history.turns for s in turn.searches if s.pattern is None]
    result, pool = await rank(pipeline, query, history, *rest, **named)
    counts["searches"] += 1
    counts["foreign passages"] += sum(
        hit.metadata["tenant"] != tenant_of(question) for hit in result.hits + result.already_seen
    )
    if not history.question:  # a cancelled run's last search
        counts["without history"] += 1
    elif history.question != question or any(
        past.split()[0] != question or past.split()[1] >= number for past in earlier
    ):
        counts["foreign history"] += 1
    return result, pool


Pipeline.rank = checked_rank


async def use_our_tools(query):
    """Within the run's filter, whatever `where` asks for."""
    where = ["tenant!=x"]
    for tool, arguments in [
        (find, {"where": where}),
        (find, {"show": "tenant"}),
        (read, {"docid": ids}),
    ]:
        text = (
            await tool.ainvoke(arguments)
            if is_langchain
            else (await tool.acall(**arguments)).content
        )
        tenants = re.findall(r"(?:tenant: |\n\d+ )(\d)", text)
        counts["foreign passages"] += sum(
            int(one) != tenant_of(query.split()[0]) for one in tenants
        )
        counts["tool replies checked"] += bool(tenants)


async def search(query: str) -> str:
    """Search."""
    await asyncio.sleep(chance.random() / 20)
    if chance.random() < 0.05:
        raise RuntimeError("an injected fault")
    if chance.random() < 0.3:
        await use_our_tools(query)
    if is_langchain:
        return str(await retriever.ainvoke(query))
    return "\n".join(node.text for node in await retriever.aretrieve(query))


if is_langchain:
    model = ScriptedChatModel(runs={})
    model.runs = script
    agent = create_agent(model, [search])
else:
    agent = FunctionAgent(tools=[search], llm=scripted_llm(script), streaming=False)


async def one_run(question):
    searches = [{"query": f"{question} {n}"} for n in range(2)]
    script[question] = RecordedRun(id="", question=question, searches=searches, evidence=[[]])
    tags = {"tenant": tenant_of(question)}
    if is_langchain:
        run = asyncio.create_task(agent.ainvoke({"messages": [question]}, {"configurable": tags}))
    else:
        with instrument_tags(tags):
            run = agent.run(question)
    if chance.random() < 0.1:
        await asyncio.sleep(chance.random())
        run.cancel() if is_langchain else await run.cancel_run()
    await asyncio.gather(run, return_exceptions=True)


async def main():
    for done in range(200, arguments.runs + 1, 200):
        await asyncio.gather(*(one_run(f"question{done - n}") for n in range(200)))
        script.clear()
        if done in (1_000, arguments.runs):
            gc.collect()
            megabytes = psutil.Process().memory_info().rss / 1e6
            print(
                f"{done} runs: {dict(counts)}, {megabytes:.0f} MB, {len(gc.get_objects())} objects"
            )


asyncio.run(main())
