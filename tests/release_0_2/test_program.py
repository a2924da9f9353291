"""A program that follows what the docs of release 0.2 added to those of 0.1."""

import json
from importlib.metadata import metadata
from itertools import chain

import pytest
from conftest import CORPUS, DEMO, QUESTION, ids
from drivers import llama_store
from mcp_servers import call, connected, handle_in, worker
from typer.main import get_command

import iter_plugins
from iter_plugins import (
    Candidate,
    FilterError,
    Hit,
    Index,
    Passage,
    Searcher,
    Source,
    langchain,
    llama_index,
    read_log,
)
from iter_plugins.cli.main import app
from iter_plugins.mcp import create_app

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EXPORTS = """Candidate Changes EmbeddingServer Estimate FilterError Hit Index IterError Passage
Request Run Scores Search SearchResult Searcher Session Skipped Source Turn evaluate read_log"""
FLAGS = {
    "index": "--metadata --on-error --section-words --language --threads",
    "search": "--ranker --model",
    "replay": "--sections --ranker --judge-model --base-url --judge-cache",
    "learn": "--ranker --out",
    "evaluate": "--interface",
    "serve": "--http --host --port --tokens --history --expiry --rate -k --leads --description "
    "--filter --require-filter --log --ranker --reranker --device --model --threads",
}
TOOLS = {"leads": 2, "metadata": ["tenant"], "interface": "snippets", "snippet_tokens": 20}


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    parameters = get_command(app).commands[command].params
    known = set(chain.from_iterable([*p.opts, *p.secondary_opts] for p in parameters))
    assert set(FLAGS[command].split()) <= known


def test_exports_and_extras():
    assert all(hasattr(iter_plugins, name) for name in EXPORTS.split())
    assert {"mcp", "redis"} <= set(metadata("iter-plugins").get_all("Provides-Extra"))


def test_an_index(tmp_path):
    (docs := tmp_path / "docs").mkdir()
    (docs / "a.md").write_text("\n\n".join(f"## {p['title']}\n\n{p['text']}" for p in CORPUS[:3]))
    (docs / "b.jsonl").write_text("{broken\n")
    with Index.create(tmp_path / "kb", MODEL, language="german", threads=1) as index:
        changes = index.add_files(docs, metadata={"t": 1}, on_error="skip", section_words=40)
        assert changes.added >= 3
        assert "JSON" in changes.skipped[0].cause
        assert "b.jsonl" in changes.skipped[0].path
        index.add([{"id": "x", "text": "a|b"}], split=True, splitter=lambda text: text.split("|"))
    index = Index.open(tmp_path / "kb", model=None, threads=1, server=None)
    assert (index.get("x#2").text, index.get("x#2").document_id) == ("b", "x")
    assert Searcher(index, language="german").search("Kestrel", filter={"t": 1}).hits


async def test_sessions_filters_and_dumps(index, log):
    searcher = Searcher(index, 2, require_filter="tenant", ranker="blend", log=log)
    with pytest.raises(FilterError):
        await searcher.asearch("falcon")
    session = searcher.with_filter({"tenant": "a"}).session(QUESTION)
    result = await session.asearch("falcon", reasoning="Birds.", k=1, filter=None)
    assert (ids(result.hits), result.copies, result.leads) == (["bird"], [], [])
    assert result.hits[0].signals == {"blend": pytest.approx(result.hits[0].score)}
    assert isinstance(result.hits[0], Hit)
    assert (await session.avisit("bird", reasoning="This.")).text == CORPUS[14]["text"]
    resumed = searcher.resume(session.dump())
    assert ids(resumed.search("falcon").already_seen) == ["bird"]
    assert json.loads(session.dump()).keys() >= {"version", "run", "question", "filter", "events"}
    [run] = read_log(log)
    assert [len(turn.searches) for turn in run.turns] == [1, 0, 1]


async def test_plain_tools(index):
    session = Searcher(index, 1).session("Birds?")
    search, read = session.tools(**TOOLS, page_tokens=100, search_name="look")
    assert (search.__name__, read.__name__) == ("look", "get_document")
    assert "[docid: bird]" in (text := search(query="falcon"))
    assert "tenant: a" in text
    assert len(session.trajectory.searches[0].leads) == 2
    assert CORPUS[14]["text"] in read("bird", 1, None)
    assert CORPUS[14]["text"] in read(docid="bird", page=None, query="falcon")
    search, read = session.async_tools(interface="paper")
    assert (await search(["tramway", "tolls"])).count("[docid: ") == 2
    assert (await read(7)).startswith("Error: ")


def test_the_frameworks(index):
    retriever = langchain.IterRetriever(index, 1, require_filter=["tenant"], ranker="auto")
    search, read = retriever.with_filter({"tenant": "a"}).get_tools(**TOOLS)
    asked = {"type": "tool_call", "name": "search", "id": "1", "args": {"query": "falcon"}}
    artifact = search.invoke(asked).artifact
    assert artifact["hits"][0].keys() >= {"id", "title", "score", "citation", "metadata", "snippet"}
    assert len(artifact["leads"]) == 2
    assert CORPUS[14]["text"] in read.invoke({"docid": "bird", "query": "falcon"})
    wrapped = llama_index.IterRetriever.wrap(llama_store(), k=1, metered=False, language="english")
    bound = wrapped.with_filter({"tenant": "a"})
    assert bound.retrieve("falcon")[0].iter_score > 0
    assert bound.to_tool_list(**TOOLS)[0].call("falcon").raw_output.artifact["hits"][0]["snippet"]


def test_a_search_function():
    def web(query, max_results=2, language=None):
        pages = [{"url": f"https://a.example/{p['id']}", "content": p["text"]} for p in CORPUS]
        return pages[:max_results]

    options = {"search_kwargs": {"language": "en"}, "max_fetch": 20, "k": None, "metered": True}
    for searcher in (Searcher.wrap(web, **options, filter=None), Searcher(web, 2)):
        session = searcher.session(QUESTION)
        first, second = session.search("bridge").hits, session.search("bridge").hits
        assert len({*ids(first), *ids(second)}) == 4
        assert first[0].original["url"] == first[0].id


class Tickets(Source):
    def search(self, request):
        self.request = request
        return [Candidate(self.get(p["id"])) for p in CORPUS[: request.limit]]

    def get(self, passage_id):
        found = [p for p in CORPUS if p["id"] == passage_id]
        return Passage(**found[0], metadata={"t": 1}) if found else None


async def test_a_source_of_the_users_own():
    session = Searcher(source := Tickets(), 2).session(QUESTION, filter={"t": 1})
    first, second = await session.asearch("bridge"), session.search("cables")
    assert len({*ids(first.hits), *ids(second.hits)}) == 4
    assert (source.request.query, source.request.filter_spec) == ("cables", {"t": {"$in": [1]}})
    assert CORPUS[14]["text"] in session.tools()[1]("bird")


async def test_the_server(index, tmp_path):
    token = "t" * 20
    options = {"tokens": {token: {"tenant": "a"}}, "history": tmp_path / "h", "expiry": 60}
    assert callable(create_app(Searcher(index), **options, rate=10, **TOOLS))
    with worker(index.path, "-k", 1, "--leads", 0, "--history", tmp_path / "h") as (_, url):
        async with connected(url) as client:
            names = {tool.name for tool in (await client.list_tools()).tools}
            first, note = await call(client, query="falcon", question="Birds?", reasoning="So.")
            more = {"handle": handle_in(first + "\n" + note)}
            second, _ = await call(client, query=["falcon"], **more)
            page, _ = await call(client, "get_document", docid="bird", page=1, query=None, **more)
            unknown, _ = await call(client, "get_document", docid=7)
    assert {"search", "get_document"} <= names
    assert ("[docid: bird]" in first, "[docid: bird]" in second) == (True, False)
    assert CORPUS[14]["text"] in page
    assert "no document" in unknown


def test_commands(cli, index, log):
    [found] = cli("search", index.path, "falcon", "--ranker", "blend", "--json")["searches"]
    assert found["hits"][0].keys() >= {"signals", "snippet", "citation"}
    assert found["copies"] == []
    replayed = cli("replay", DEMO, "--model", MODEL, "--sections", "--no-parts", "--json")
    assert replayed["settings"][-1].keys() >= {"earliness", "listed", "characters"}
