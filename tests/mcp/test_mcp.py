"""The MCP server, through the official client and LangChain's adapter."""

import json
import time

import httpx2
import pytest
from conftest import QUESTION
from langchain.agents import create_agent
from mcp import Client, StdioServerParameters
from mcp_servers import SERVE, call, check_parallel_calls, connected, handle_in, worker
from scripted import Scripted, ask, outputs, search

from iter_plugins import IterError, Searcher, read_log
from iter_plugins.history.guessing import ids_in
from iter_plugins.mcp import create_app, handles
from iter_plugins.mcp.server import build_service

QUERIES = ["bridge closure", "faulty cables", "who owns Tessmark", "bridge"]
A, B = "a" * 20, "b" * 20


def in_process(index):
    search_tool, read = Searcher(index, 2).session(QUESTION).tools()
    return [*map(search_tool, QUERIES), read("bird")]


@pytest.fixture
def local(index, tmp_path):
    def client(**options):
        options.setdefault("history", tmp_path / "history.sqlite")
        return Client(build_service(Searcher(index, 2), **options).server)

    return client


async def test_over_stdio_it_says_what_the_tools_say_in_process(index, tmp_path, log):
    options = [index.path, "-k", 2, "--history", tmp_path / "h", "--log", log]
    command = StdioServerParameters(command=SERVE[0], args=list(map(str, SERVE[1:] + options)))
    async with Client(command) as client:
        first, note = await call(client, query=QUERIES[0], question=QUESTION)
        rest = [await call(client, query=query, handle=handle_in(note)) for query in QUERIES[1:]]
        rest.append(await call(client, "get_document", docid="bird", handle=handle_in(note)))
    assert [first, *(text for text, _ in rest)] == in_process(index)
    [run] = read_log(log)
    assert ([s.query for s in run.searches], len(run.visits)) == (QUERIES, 1)


async def test_two_workers_take_turns_and_one_is_killed(index, tmp_path):
    adapters = pytest.importorskip("langchain.mcp")
    options = (index.path, "-k", 2, "--history", tmp_path / "h")
    with worker(*options) as (doomed, first_url), worker(*options) as (_, second_url):
        async with connected(first_url) as one, connected(second_url) as other:
            await check_parallel_calls(one, other)
            text, note = await call(one, query=QUERIES[0], question=QUESTION)
            texts, handle = [text], handle_in(note)
            for client, query in [(other, QUERIES[1]), (one, QUERIES[2])]:
                texts.append((await call(client, query=query, handle=handle))[0])
        doomed.kill()
        async with adapters.MCPAdapter(second_url) as adapter:
            step = {"content": "", "calls": [("search", {"query": QUERIES[3], "handle": handle})]}
            agent = create_agent(
                Scripted(script=iter([step, search("a")])), await adapter.list_tools()
            )
            last, lone = outputs(await agent.ainvoke(ask(QUESTION)))
        rebound = httpx2.post(second_url, json={}, headers={"Host": "other.example"})
    assert [*texts, last] == in_process(index)[:4]
    assert "had no history" in lone
    assert rebound.status_code == 421


async def test_each_token_has_its_filter_and_its_handles(index, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({A: {"tenant": "a"}, B: {"tenant": "b"}}))
    with worker(index.path, "--tokens", tmp_path / "t.json", "--history", tmp_path / "h") as (
        _,
        url,
    ):
        async with connected(url, A) as a, connected(url, B) as b:
            of_a, note = await call(a, query="falcon", question="Birds?")
            of_b, refusal = await call(b, query="falcon", handle=handle_in(note))
            hidden, _ = await call(b, "get_document", docid="bird")
        assert httpx2.post(url, json={}, headers={"Authorization": "Bearer no"}).status_code == 401
        large = httpx2.post(
            url, json={"a": "x" * 300_000}, headers={"Authorization": f"Bearer {A}"}
        )
    assert large.status_code == 413
    assert [{index.get(i).metadata["tenant"] for i in ids_in(t)} for t in (of_a, of_b)] == [
        {"a"},
        {"b"},
    ]
    assert "unknown" in refusal
    assert "no document" in hidden


async def test_an_expired_handle_gives_a_plain_search_and_says_so(local, monkeypatch):
    async with local(expiry=60) as client:
        _, note = await call(client, query="falcon", question="Birds?")
        later = time.time() + 61
        monkeypatch.setattr(time, "time", lambda: later)
        text, note = await call(client, query="falcon", handle=handle_in(note))
    assert ids_in(text)[0] == "bird"
    assert "expired" in note


async def test_the_limits_on_rate_and_open_handles(local, monkeypatch):
    monkeypatch.setattr(handles, "MAX_OPEN_HANDLES", 1)
    async with local(rate=2) as client:
        first, second, third = [await call(client, query="a", question="Q") for _ in range(3)]
    assert handle_in(first[1])
    assert "Too many handles" in second[1]
    assert "2 calls a minute" in third[0]


def test_unsafe_settings_are_refused(cli, index, tmp_path):
    assert "--tokens" in cli("serve", index.path, "--host", "0.0.0.0", fails=True)
    with pytest.raises(IterError, match="16 or more"):
        create_app(Searcher(index), tokens={"short": None}, history=tmp_path / "h")
    with pytest.raises(IterError, match="require_filter"):
        create_app(Searcher(index, require_filter="tenant"), tokens={A: {}}, history=tmp_path / "h")
