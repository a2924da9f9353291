"""MCP workers against the tools in process, and gunicorn while the index is updated."""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
from common import index_for, parser
from langchain.agents import create_agent
from langchain.mcp import MCPAdapter
from mcp_servers import call, connected, free_port, handle_in, process_at, worker
from scripted import Scripted, ask, outputs

from iter_plugins import Index, Searcher
from iter_plugins.evaluation.questions import read_runs

APP = """
from iter_plugins import Index, Searcher
from iter_plugins.mcp import create_app
searcher = Searcher(Index.open("kb"), 5)
searcher.search("a search before the fork")
app = create_app(searcher, history="history.sqlite", rate=10**6)
"""
arguments = parser(__doc__).parse_args()
index, runs = index_for(arguments), read_runs(arguments.data / "test.jsonl")
expected = [
    list(map(Searcher(index, 5).session(r.question).tools()[0], [s.query for s in r.searches]))
    for r in runs
]


async def play(clients, run):
    first, note = await call(clients[0], query=run.searches[0].query, question=run.question)
    rest = [
        await call(clients[n % len(clients)], query=step.query, handle=handle_in(note))
        for n, step in enumerate(run.searches[1:], 1)
    ]
    return [first, *(text for text, _ in rest)]


class PassesTheHandle(Scripted):
    def _generate(self, messages, *rest, **named):
        result = super()._generate(messages, *rest, **named)
        for asked in result.generations[0].message.tool_calls:
            is_first = len(messages) == 1
            given = (
                {"question": messages[0].text}
                if is_first
                else {"handle": handle_in(messages[2].text)}
            )
            asked["args"] = asked["args"] | given
        return result


async def in_an_agent(tools, run):
    steps = [{"content": "", "calls": [("search", {"query": s.query})]} for s in run.searches]
    agent = create_agent(PassesTheHandle(script=iter(steps)), tools)
    return [
        text.partition("\n\nPass this to")[0]
        for text in outputs(await agent.ainvoke(ask(run.question)))
    ]


def report(name, played):
    same = sum(ours == theirs for ours, theirs in zip(played, expected, strict=True))
    print(f"{name}: the same text in {same} of {len(runs)} runs", flush=True)


async def main(folder):
    options = (index.path, "-k", 5, "--history", folder / "h", "--rate", 10**6)
    with worker(*options) as (doomed, first), worker(*options) as (_, second):
        async with connected(first) as one, connected(second) as other:
            played = [await play([one, other], run) for run in runs[: len(runs) // 2]]
        doomed.kill()
        async with connected(second) as other:
            report(
                "The official client",
                played + [await play([other], r) for r in runs[len(played) :]],
            )
        async with MCPAdapter(second) as adapter:
            tools = await adapter.list_tools()
            report("A LangChain agent", [await in_an_agent(tools, run) for run in runs])

    shutil.copytree(index.path, folder / "kb")
    (folder / "app.py").write_text(APP)
    port, found = free_port(), 0
    command = [
        sys.executable,
        "-m",
        "gunicorn",
        "app:app",
        "--preload",
        "-w",
        2,
        "-b",
        f"127.0.0.1:{port}",
    ]
    with process_at(
        port,
        [*command, "--log-level", "warning", "-k", "uvicorn.workers.UvicornWorker"],
        cwd=folder,
    ) as (
        main,
        url,
    ):
        for number in range(40):
            Index.open(folder / "kb").add(
                [{"id": f"new{number}", "text": f"Ticket ZQ-{number}77."}]
            )
            if number == 20:
                (victim := psutil.Process(main.pid).children()[0]).kill()
                victim.wait()
            async with connected(url) as client:
                found += f"[docid: new{number}]" in (await call(client, query=f"ZQ-{number}77"))[0]
    print(f"gunicorn --preload: {found} of 40 new passages were found at once")


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(Path(scratch)))
