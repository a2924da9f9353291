"""What release 0.3 stored still opens whole. `write_files.py` shows how it was made."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import CORPUS, ids
from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver
from mcp_servers import call, connected, worker
from scripted import Scripted, outputs

from iter_plugins import Index, Searcher, evaluate, read_log
from iter_plugins.langchain import IterRetriever

QUESTION = "Who made the faulty cables?"
A = {"tenant": "a"}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("files"), tmp_path / "files"))


def test_the_index():
    index = Index.open("kb")
    assert (len(index), index.tenant_field) == (32, "tenant")
    assert [index.get(p["id"]).text for p in CORPUS[:12]] == [p["text"] for p in CORPUS[:12]]
    for name in ("docs/archive.md", "docs/hr.md", "docs/tolls.py"):
        assert index.get(name).text == Path(name).read_text()
    assert [one["path"] for one in index.info()["skipped"]] == ["docs/logo.png"]
    searcher = Searcher(index, 1)
    assert ids(searcher.search("canteen", filter={"tenant": "b"}).hits) == ["1~b"]
    assert "2:" in searcher.session("").tools(find=True)[2]("return 2")
    assert index.add([{**CORPUS[0], **A}]).unchanged == 1


def test_the_index_knows_its_tenants_ids_and_follows_its_folder():
    index = Index.open("kb")
    assert [one["id"] for one in index.ls(["1"], filter={"tenant": "b"})] == ["1~b"]
    before = [one["id"] for one in index.ls()]
    index.add_files("docs", metadata=A, section_words=40, code=True, prune=True)
    assert index.add_files("theirs.csv", metadata={"tenant": "b"}).unchanged == 1
    assert [one["id"] for one in index.ls()] == before
    assert index.delete(["1"], filter={"tenant": "b"}) == 1


def test_the_log():
    [run] = read_log("runs.jsonl")
    assert (run.question, run.verdict, len(run.conversation)) == (QUESTION, True, 2)
    assert [one["holds"] for one in run.cited()] == [True, True, False]
    search, find = run.searches
    assert [hit.key for hit in search.hits[:1]] == [Index.open("kb").get("closure").key]
    assert "corroded" in search.snippets[0].text
    assert search.hits[0].signals["blend"] > 0
    assert search.considered.ids[0] == "closure"
    [lead] = find.leads
    assert (lead.document_id, lead.metadata["section"]) == ("docs/archive.md", "Common kestrel")
    assert "small falcon" in find.excerpts[lead.id]
    assert ids(run.visits) == ["closure", "m0", "docs/archive.md"]


def test_the_session_dump():
    session = Searcher(Index.open("kb"), 2).resume(Path("session.json").read_text())
    assert [one.holds for one in session.citations("[closure] [m0] [tessmark]")] == [1, 1, 0]
    assert ids(session.search("Kestrel Bridge closure").already_seen) == ["closure", "bridge"]
    assert "1~b" not in ids(session.search("canteen").hits)


def test_the_run_file_and_the_training_groups(cli):
    def never(question):
        raise AssertionError("the finished run should have been kept")

    scores = evaluate("questions.tsv", {"ours": never}, "results")["ours"]
    assert (scores.success.value, scores.searches.value) == (1, 2)
    cli("mine", "runs.jsonl", "--index", "kb", "--out", "again.jsonl")
    stored, again = (
        [json.loads(line)["positive"]["id"] for line in Path(name).read_text().splitlines()]
        for name in ("groups.jsonl", "again.jsonl")
    )
    assert stored == again
    trained = cli("train", "groups.jsonl", "--index", "kb", "--out", "m", "--epochs", 1, "--json")
    assert trained["groups"] == len(stored)


async def test_the_served_history():
    handle = Path("handle.txt").read_text()
    with worker("kb", "-k", 2, "--history", "history.sqlite") as (_, url):
        async with connected(url) as client:
            text, note = await call(client, query="Kestrel Bridge closure", handle=handle)
    assert "closure" in text.partition("Already seen")[2]
    assert not note


def test_a_checkpoint_stopped_mid_run_keeps_its_history_and_its_filter():
    retriever = IterRetriever(Index.open("kb"), 2, log="stopped.jsonl")
    with SqliteSaver.from_conn_string("checkpoints.sqlite") as saver:
        agent = create_agent(Scripted(script=iter(())), retriever.get_tools(), checkpointer=saver)
        state = agent.invoke(None, {"configurable": {"thread_id": "t"}})
    assert "Already seen: closure" in outputs(state)[-1]
    assert "1~b" not in outputs(state)[-1]
    assert retriever.citations(state, "[closure]")[0].holds
    [run] = read_log("stopped.jsonl")
    assert (run.question, len(run.searches)) == (QUESTION, 3)
