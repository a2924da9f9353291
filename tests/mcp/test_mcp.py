"""The MCP server, through the official client and LangChain's adapter."""

import asyncio
import json
import socket
import sqlite3
import threading
import time
from contextlib import closing

import httpx2
import pytest
from conftest import CORPUS, QUESTION, SMALL_MODEL
from huggingface_hub.constants import HF_HUB_CACHE
from langchain.agents import create_agent
from mcp import Client, StdioServerParameters
from mcp_servers import SERVE, call, check_parallel_calls, connected, handle_in, worker
from scripted import Scripted, ask, outputs, search

from iter_plugins import Index, IterError, Searcher, read_log
from iter_plugins.encoders.loading import cache_folder
from iter_plugins.history import stores
from iter_plugins.history.guessing import ids_in
from iter_plugins.mcp import create_app, handles, server
from iter_plugins.mcp.server import Service
from iter_plugins.search.pipeline import Pipeline

QUERIES = ["bridge closure", "faulty cables", "who owns Tessmark", "bridge"]
A, B = "a" * 20, "b" * 20


def in_process(index):
    search_tool, read = Searcher(index, 2).session(QUESTION).tools()
    return [*map(search_tool, QUERIES), read("bird")]


@pytest.fixture
def local(index, tmp_path):
    def client(**options):
        options.setdefault("history", tmp_path / "history.sqlite")
        return Client(Service(Searcher(index, 2), **options))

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


async def test_the_handle_is_sent_once(local):
    async with local() as client:
        first = await client.call_tool("search", {"query": "bridge", "question": QUESTION})
    assert "".join(block.text for block in first.content).count("handle: ") == 1


@pytest.mark.slow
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
    options = ("--tokens", tmp_path / "t.json", "--allow-origin", "https://app.example")
    with worker(index.path, *options, "--history", tmp_path / "h") as (_, url):
        async with connected(url, A) as a, connected(f"{url}/", B) as b:
            of_a, note = await call(a, query="falcon", question="Birds?")
            of_b, refusal = await call(b, query="falcon", handle=handle_in(note))
            hidden, _ = await call(b, "get_document", docid="bird")
        assert httpx2.post(url, json={}, headers={"Authorization": "Bearer no"}).status_code == 401
        large = httpx2.post(
            url, json={"a": "x" * 300_000}, headers={"Authorization": f"Bearer {A}"}
        )
        origins = [
            "https://evil.example",
            "http://localhost.evil.example",
            "null",
            "https://app.example",
        ]
        statuses = [
            httpx2.post(url, json={}, headers={"Origin": one}).status_code for one in origins
        ]
    assert (large.status_code, statuses) == (413, [403, 403, 403, 401])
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


@pytest.mark.parametrize("blank", ["", None, "null"])
async def test_blank_arguments_are_ignored_and_mistakes_are_answered_in_words(local, blank):
    optional = dict.fromkeys(["handle", "question", "reasoning", "where", "page"], blank)
    async with local() as client:
        for query in ("falcon", '{"bird": "falcon"}', '["falcon"]'):
            assert ids_in((await call(client, query=query, **optional))[0])[0] == "bird"
        assert "falcon" in (await call(client, "get_document", docid="bird", **optional))[0]
        for name, arguments, words in [
            ("search", {}, '"query": Field required'),
            ("get_document", {"docid": "bird", "page": "two"}, '"page": Input should be'),
            ("look", {}, "Use search, get_document, find"),
            ("search", {"query": "a", "reasoning": "x" * 300_000}, "over the limit"),
        ]:
            assert words in (await call(client, name, **arguments))[0]


async def test_what_a_long_reply_loses_is_not_given(local, monkeypatch):
    monkeypatch.setattr(server, "MAX_REPLY_CHARS", 300)
    async with local() as client:
        cut, note = await call(client, query="bridge", question="Why?")
        monkeypatch.undo()
        later, _ = await call(client, query="bridge", handle=handle_in(note))
        whole, _ = await call(client, query="bridge", question="Why?")
    assert "Cut at the limit" in cut
    assert [*ids_in(cut), ids_in(later)[0]] == ids_in(whole)


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [("get_document", {"docid": ["bridge", "bird"]}), ("find", {"pattern": "^bridge$|^bird$"})],
)
async def test_what_is_cut_from_a_page_or_a_list_cannot_be_cited(
    local, monkeypatch, tool, arguments
):
    async with local(citations=True) as client:
        _, note = await call(client, "find", pattern="nothing at all", question="Kestrel Bridge?")
        monkeypatch.setattr(server, "MAX_REPLY_CHARS", 250)
        await call(client, tool, handle=handle_in(note), **arguments)
        monkeypatch.undo()
        answer = {"answer": "[docid: bridge] and [docid: bird]", "handle": handle_in(note)}
        checked, _ = await call(client, "check_citations", **answer)
    assert checked.startswith("1 of 2")
    assert checked.endswith("bird (not among what was read)")


async def test_an_allowed_origin_gets_cors_headers_and_a_large_request_its_limit(index, tmp_path):
    page = "https://app.example"
    app = create_app(Searcher(index), origins=[page], tokens={A: {}}, history=tmp_path / "h")
    async with httpx2.AsyncClient(
        transport=httpx2.ASGITransport(app), base_url="http://kb"
    ) as http:
        asking = {"Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization, mcp-protocol-version"
        allowed = await http.options("/mcp", headers=asking | {"Origin": page})
        other = await http.options("/mcp", headers=asking | {"Origin": "https://other.example"})
        headers = {"Origin": page, "Authorization": f"Bearer {A}"}
        large = await http.post("/mcp", headers=headers, content="x" * 300_000)
    assert (allowed.status_code, other.status_code) == (200, 400)
    assert large.headers["access-control-allow-origin"] == page
    assert "limit of 256,000 bytes" in large.json()["error"]["message"]


async def test_a_follow_up_and_its_citations(local, tmp_path):
    async with local(citations=True) as client:
        _, note = await call(client, query="small falcon", question="What is a kestrel bird?")
        question = "What does it hunt?"
        text, later = await call(client, query=question, question=question, handle=handle_in(note))
    assert (ids_in(text)[0], "anew" in later) == ("bird", False)
    async with local(citations=True) as other:
        arguments = {"answer": "Mice [bird] [tolls].", "handle": handle_in(later)}
        checked = await other.call_tool("check_citations", arguments)
    assert checked.content[0].text.startswith("1 of 2 citations hold.\n\nMice [1][2].")
    assert [one["status"] for one in checked.meta["iter_plugins"]["citations"]] == [
        "given",
        "not given",
    ]


async def test_the_shape_for_deep_research(local, index):
    async with local(deep_research=True) as client:
        tools = {
            one.name: list(one.input_schema["properties"])
            for one in (await client.list_tools()).tools
        }
        [block] = (await client.call_tool("search", {"query": "falcon"})).content
        first = json.loads(block.text)["results"][0]
        fetched = await client.call_tool("fetch", {"id": first["id"]})
    assert tools == {"search": ["query"], "fetch": ["id"]}
    assert (first["id"], first["url"], first["title"]) == ("bird", "bird", index.get("bird").title)
    assert json.loads(fetched.content[0].text) == fetched.structured_content
    assert index.get("bird").text in fetched.structured_content["text"]


async def test_the_tools_are_listed_while_the_model_loads(index, tmp_path):
    may_load, attempts = threading.Event(), iter([False, True])

    def make():
        assert may_load.wait(60)
        return Searcher(index, 2 * next(attempts))

    service = Service(make, history=tmp_path / "h")
    service.start_loading()
    async with Client(service) as client:
        assert len((await client.list_tools()).tools) == 3
        may_load.set()
        assert "not ready. k must be" in (await call(client, query="falcon"))[0]
        assert ids_in((await call(client, query="falcon"))[0])[0] == "bird"


async def test_a_plain_folder_is_served_from_the_printed_configuration(cli, tmp_path, monkeypatch):
    (docs := tmp_path / "my docs").mkdir()
    (docs / "a.md").write_text("Ferries leave at noon.")
    (docs / "b.md").write_text("Ferries never leave.")
    (cache := tmp_path / "cache/iter_plugins").mkdir(parents=True)
    for export in cache_folder().glob("*/export.json"):
        (cache / export.parent.name).symlink_to(export.parent)
    monkeypatch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache.parent))
    monkeypatch.chdir(tmp_path)
    printed = cli("serve", "my docs", "--print-config", "--no-find", "--log", "runs.jsonl")
    [pasted] = json.loads(printed)["mcpServers"].values()
    pasted["env"] |= {"PATH": "", "HF_HUB_OFFLINE": "1"}
    for expected in (2, 1):
        async with Client(StdioServerParameters(**pasted, cwd="/")) as client:
            assert len((await client.list_tools()).tools) == 2
            assert (
                len(ids_in((await call(client, query="ferries", question="When?"))[0])) == expected
            )
        (docs / "b.md").unlink(missing_ok=True)
    assert (len(list(read_log("runs.jsonl"))), list(docs.iterdir())) == (2, [docs / "a.md"])


async def test_parallel_calls_on_one_handle_are_each_made_once(local, monkeypatch):
    async with local() as client:
        _, note = await call(client, query="bridge", question="Why?")
        ranked, rank = [], Pipeline.rank
        monkeypatch.setattr(Pipeline, "rank", lambda *a, **k: ranked.append(1) or rank(*a, **k))
        await asyncio.gather(
            *(call(client, query="bridge", handle=handle_in(note)) for _ in range(12))
        )
    assert len(ranked) == 12


async def until_history_works(client):
    for _ in range(300):
        if "handle: " in (note := (await call(client, query="falcon", question="Birds?"))[1]):
            return handle_in(note)
        await asyncio.sleep(0.05)
    raise AssertionError(note)


@pytest.mark.parametrize("fault", ["BEGIN EXCLUSIVE", "BEGIN IMMEDIATE", "full"])
async def test_searches_go_on_without_the_history_and_it_comes_back(
    local, tmp_path, monkeypatch, caplog, fault
):
    async with local() as client:
        handle = await until_history_works(client)
        with closing(sqlite3.connect(tmp_path / "history.sqlite", isolation_level=None)) as other:
            if fault == "full":
                monkeypatch.setattr(stores, "_TABLES", "PRAGMA query_only = ON")
            else:
                other.execute(fault)
            for _ in range(5):
                text, note = await call(client, query="tram", handle=handle)
                assert (len(ids_in(text)), "cannot reach" in note) == (2, True)
        assert caplog.text.count("Searches go on without it") == 1
        monkeypatch.undo()
        await until_history_works(client)
        assert "bird" not in ids_in((await call(client, query="falcon", handle=handle))[0])


async def test_a_deleted_history_is_made_again_for_its_owner_alone(local, tmp_path):
    (path := tmp_path / "history.sqlite").touch(0o644)
    async with local() as client:
        assert path.stat().st_mode & 0o777 == 0o600
        path.unlink()
        assert "handle: " in (await call(client, query="falcon", question="Birds?"))[1]
    assert path.stat().st_mode & 0o777 == 0o600


async def test_a_redis_that_hangs_is_not_waited_for(local):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        async with local(history=f"redis://127.0.0.1:{mute.getsockname()[1]}") as client:
            text, note = await call(client, query="falcon", question="Birds?")
    assert (ids_in(text)[0], "cannot reach" in note) == ("bird", True)


@pytest.mark.parametrize("is_made", [False, True])
async def test_a_replaced_index_is_picked_up_whole(tmp_path, is_made):
    for name in ("kb", "new"):
        with Index.create(tmp_path / name, SMALL_MODEL) as made:
            made.add(
                [
                    {"id": f"{name}{n}", "text": f"{one['text']} {name}"}
                    for n, one in enumerate(CORPUS)
                ]
            )

    def make():
        return Searcher(Index.open(tmp_path / "kb"), 4)

    async def origins():
        texts = await asyncio.gather(*(call(client, query="bridge") for _ in range(8)))
        return [{name.rstrip("0123456789") for name in ids_in(text)} for text, _ in texts]

    async with Client(Service(make if is_made else make(), history=tmp_path / "h")) as client:
        assert await origins() == [{"kb"}] * 8
        during = asyncio.ensure_future(origins())
        await asyncio.sleep(0.01)
        (tmp_path / "kb").rename(tmp_path / "old")
        (tmp_path / "new").rename(tmp_path / "kb")
        assert all(one in ({"kb"}, {"new"}) for one in await during)
        assert await origins() == [{"new"}] * 8
        assert "new0" in (await call(client, "find", pattern="Kestrel Bridge is"))[0]
