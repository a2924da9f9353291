"""How soon a server answers `initialize`, and what a failing history costs sixteen clients."""

import asyncio
import signal
import sqlite3
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from common import index_for, parser
from mcp import Client, StdioServerParameters
from mcp_servers import SERVE, call, connected, free_port, handle_in, worker

from iter_plugins.evaluation.questions import read_runs
from iter_plugins.history.guessing import ids_in

CLIENTS, RUNS_EACH = 16, 3
options = parser(__doc__)
options.add_argument("--valkey", type=Path, help="The valkey-server program, to make it hang.")
arguments = options.parse_args()
index, runs = index_for(arguments), read_runs(arguments.data / "test.jsonl")


async def start_up(folder):
    options = [*SERVE[1:], str(index.path), "--history", str(folder / "first")]
    start = time.perf_counter()
    async with Client(StdioServerParameters(command=SERVE[0], args=options)) as client:
        await client.list_tools()
        listed = time.perf_counter() - start
        await call(client, query=runs[0].question)
        searched = time.perf_counter() - start
    print(f"Tools listed after {listed:.2f} s, first search after {searched:.2f} s")


async def play(url, own_runs, under_way):
    """Each call's seconds, whether it had hits, and whether it had to do without history."""
    calls = []
    async with connected(url) as client:
        for run in own_runs:
            given = {"question": run.question}
            for step in run.searches:
                start = time.perf_counter()
                text, note = await call(client, query=step.query, **given)
                seconds = time.perf_counter() - start
                calls.append((seconds, bool(ids_in(text)), "cannot reach" in note))
                if "handle: " in note:
                    given = {"handle": handle_in(note)}
                under_way.set()
    return calls


async def measure(name, url, fault=lambda: None):
    """The fault begins when the first call has been answered."""
    under_way = asyncio.Event()
    clients = asyncio.gather(
        *(play(url, runs[n::CLIENTS][:RUNS_EACH], under_way) for n in range(CLIENTS))
    )
    await under_way.wait()
    fault()
    seconds, had_hits, lacked_history = zip(*(c for own in await clients for c in own), strict=True)
    print(
        f"{name}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s, "
        f"{sum(lacked_history)} of {len(seconds)} calls without history, "
        f"{had_hits.count(False)} without hits",
        flush=True,
    )


async def main(folder):
    await start_up(folder)
    history, options = folder / "history", (index.path, "-k", 5, "--rate", 10**6)
    with worker(*options, "--history", history) as (_, url):
        await measure("Warming up", url)
        await measure("As usual", url)
        with closing(sqlite3.connect(history, isolation_level=None)) as other:
            await measure("Locked", url, lambda: other.execute("BEGIN EXCLUSIVE"))
        await asyncio.sleep(1)
        await measure("Deleted", url, history.unlink)
        await measure("As usual again", url)
    if not arguments.valkey:
        return
    command = [
        arguments.valkey.absolute(),
        "--bind",
        "127.0.0.1",
        "--port",
        str(port := free_port()),
    ]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as valkey:
        try:
            with worker(*options, "--history", f"valkey://127.0.0.1:{port}") as (_, url):
                await measure("Warming up with Valkey", url)
                await measure("Hung", url, lambda: valkey.send_signal(signal.SIGSTOP))
                valkey.send_signal(signal.SIGCONT)
                await asyncio.sleep(1)
                await measure("As usual with Valkey", url)
        finally:
            valkey.kill()


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(Path(scratch)))
