"""`iter-plugins serve` as a process on loopback, and a client's side of a run."""

import asyncio
import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import asynccontextmanager, contextmanager, suppress

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from iter_plugins.history.guessing import ids_in

SERVE = [sys.executable, "-m", "iter_plugins", "serve"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def process_at(port, command, **options):
    """Yields the process and its URL once its health check passes."""
    process = subprocess.Popen(list(map(str, command)), **options)
    try:
        for _ in range(1200):
            assert process.poll() is None
            with suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                break
            time.sleep(0.1)
        yield process, f"http://127.0.0.1:{port}/mcp"
    finally:
        process.terminate()
        process.wait()


def worker(index, *options):
    return process_at(port := free_port(), [*SERVE, index, "--port", port, *options])


@asynccontextmanager
async def connected(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http)) as client,
    ):
        yield client


async def call(client, name="search", **arguments):
    """The tool's text, and the note on the handle that ends it."""
    [block] = (await client.call_tool(name, arguments)).content
    if not block.text.endswith("\n"):
        return block.text, ""
    text, _, note = block.text.rpartition("\n\n")
    return text, note.strip()


def handle_in(note):
    return re.search(r"handle: (\S+)", note)[1]


async def check_parallel_calls(one, other):
    """Two workers share one history, and calls made at once lose nothing."""
    first, note = await call(one, query="bridge", question="Why?")
    calls = [call(client, query="bridge", handle=handle_in(note)) for client in [one, other] * 3]
    found = [i for text, _ in [(first, ""), *await asyncio.gather(*calls)] for i in ids_in(text)]
    assert len(found) == len(set(found)) == 14
