"""Jobs of three sub-agents over `remember`, 100 at once, with delays, errors and cancellations."""

import argparse
import asyncio
import gc
import random
from collections import Counter

import psutil
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from workflows import Workflow, step
from workflows.events import StartEvent, StopEvent

from iter_plugins import langchain, llama_index
from iter_plugins.search.pipeline import Pipeline

AT_ONCE = 100
options = argparse.ArgumentParser(description=__doc__)
options.add_argument("framework", choices=["langchain", "llama_index"])
options.add_argument("--jobs", type=int, default=3_000)
arguments = options.parse_args()
adapter = langchain if arguments.framework == "langchain" else llama_index
chance = random.Random(0)
counts = Counter({"foreign history": 0, "foreign passages": 0, "foreign citations": 0})
rank = Pipeline.rank


def page_of(job, number):
    return f"https://example.org/{job}/{number}"


async def checked_rank(pipeline, query, history, *rest, **named):
    """A query starts with its job's name, and so does each of its pages."""
    job = query.split()[0]
    queries = [search.query for turn in history.turns for search in turn.searches]
    pages = history.seen.given | history.seen.consumed | history.seen.elsewhere
    counts["searches"] += 1
    counts["foreign history"] += sum(earlier.split()[0] != job for earlier in queries)
    counts["foreign history"] += sum(f"/{job}/" not in name for name, _ in pages)
    if not history.question:  # a cancelled job's last search
        counts["without history"] += 1
    elif history.question != f"What of {job}?":
        counts["foreign history"] += 1
    return await rank(pipeline, query, history, *rest, **named)


Pipeline.rank = checked_rank


@adapter.remember
async def web_search(query, max_results=4):
    await asyncio.sleep(chance.random() / 20)
    if chance.random() < 0.05:
        raise ConnectionError("an injected fault")
    job = query.split()[0]
    return [{"url": page_of(job, n), "content": f"Page {n}"} for n in range(max_results)]


async def researcher(inputs):
    pages = [page for n in range(2) for page in await web_search(f"{inputs['job_id']} part {n}")]
    return [page["url"] for page in pages]


@tool
async def delegate(job_id: str) -> list:
    """Hand the job to a researcher."""
    return await RunnableLambda(researcher).ainvoke({"job_id": job_id})


class Researcher(Workflow):
    @step
    async def work(self, ev: StartEvent) -> StopEvent:
        return StopEvent(await researcher(ev))


async def supervisor(inputs):
    job = inputs["job_id"]
    if adapter is langchain:
        started = [delegate.ainvoke({"job_id": job}) for _ in range(3)]
    else:
        started = [Researcher().run(job_id=job) for _ in range(3)]
    results = await asyncio.gather(*started, return_exceptions=True)
    return [url for result in results if isinstance(result, list) for url in result]


class Supervisor(Workflow):
    @step
    async def work(self, ev: StartEvent) -> StopEvent:
        return StopEvent(await supervisor(ev))


async def one_job(number):
    name = f"job{number}"
    inputs = {"question": f"What of {name}?", "job_id": name}
    with adapter.research() as job:
        if adapter is langchain:
            run = asyncio.create_task(RunnableLambda(supervisor).ainvoke(inputs))
        else:
            run = Supervisor(timeout=None).run(**inputs)
        if chance.random() < 0.1:
            await asyncio.sleep(chance.random())
            run.cancel() if adapter is langchain else await run.cancel_run()
        [urls] = await asyncio.gather(run, return_exceptions=True)
    if isinstance(urls, list) and urls:
        counts["foreign passages"] += sum(f"/{name}/" not in url for url in urls)
        own, other = job.citations(f"So [{urls[-1]}], and so [{page_of(f'job{number - 1}', 0)}].")
        counts["foreign citations"] += int(other.holds)
        counts["own citations that fail"] += int(not own.holds)


async def main():
    for done in range(AT_ONCE, arguments.jobs + 1, AT_ONCE):
        await asyncio.gather(*(one_job(done - n) for n in range(AT_ONCE)))
        if done in (500, arguments.jobs):
            gc.collect()
            megabytes = psutil.Process().memory_info().rss / 1e6
            print(
                f"{done} jobs: {dict(counts)}, {megabytes:.0f} MB, {len(gc.get_objects())} objects"
            )


asyncio.run(main())
