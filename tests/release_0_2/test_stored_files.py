"""What release 0.2 stored still opens whole. `write_files.py` shows how it was made."""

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
FALCON = CORPUS[14]["text"][:40]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("files"), tmp_path / "files"))


def test_the_index():
    index = Index.open("kb")
    assert [index.get(p["id"]).text for p in CORPUS[:12]] == [p["text"] for p in CORPUS[:12]]
    assert index.get("docs/archive.md").text == Path("docs/archive.md").read_text()
    searcher = Searcher(index, 1)
    [falcon] = searcher.search("small falcon").hits
    assert (falcon.document_id, falcon.metadata["tenant"]) == ("docs/archive.md", "a")
    assert ids(searcher.search("KLM-4312", filter={"date": {"$gt": "2026-03-02"}}).hits) == ["m2"]
    assert index.add([{**CORPUS[0], "tenant": "a"}]).unchanged == 1


def test_the_ranker_and_its_rollback(cli):
    def phrase(**options):
        [hit] = Searcher(Index.open("kb"), 1, **options).search("Kestrel Bridge closure").hits
        return hit.signals["phrase"]

    shutil.copy("kb/ranker.json", "learnt.json")
    learnt = phrase()
    cli("learn", "--index", "kb", "--ranker", "--rollback")
    assert phrase(ranker="learnt.json") == learnt != phrase()


def test_the_log():
    [run] = read_log("runs.jsonl")
    events = list(map(json.loads, Path("runs.jsonl").read_text().splitlines()))
    assert (run.question, run.answer) == (QUESTION, "Tessmark Wire")
    assert [(v.id, v.text) for v in run.visits] == [
        (event["id"], event["text"]) for event in events if event["event"] == "visit"
    ]
    first = run.searches[0]
    assert run.visits[0].id in ids(first.leads)
    assert len(first.snippets) == len(first.hits) == 2
    assert first.hits[0].signals["blend"] > 0


def test_the_session_dump():
    session = Searcher(Index.open("kb"), 2).resume(Path("session.json").read_text())
    before = session.trajectory
    assert (before.question, len(before.searches)) == (QUESTION, 2)
    assert ids(session.search("Kestrel Bridge closure").already_seen) == ids(
        before.searches[0].hits
    )
    assert not set(ids(session.search("archive", k=30).hits)) & set(ids(before.visits))


def test_the_run_file_and_the_training_groups(cli):
    def never(question):
        raise AssertionError("the finished run should have been kept")

    scores = evaluate("questions.tsv", {"ours": never}, "results")["ours"]
    assert (scores.success.value, scores.searches.value) == (1, 2)
    trained = cli("train", "groups.jsonl", "--index", "kb", "--out", "m", "--epochs", 1, "--json")
    assert trained["groups"] == len(Path("groups.jsonl").read_text().splitlines())


async def test_the_served_history():
    handle = Path("handle.txt").read_text()
    with worker("kb", "-k", 2, "--history", "history.sqlite") as (_, url):
        async with connected(url) as client:
            text, note = await call(client, query="Kestrel Bridge closure", handle=handle)
    assert "[docid: closure]" not in text
    assert "closure" in text.partition("Already seen")[2]
    assert "history" not in note


def test_a_checkpoint_stopped_mid_run():
    retriever = IterRetriever(index := Index.open("kb"), 2, log="stopped.jsonl")
    with SqliteSaver.from_conn_string("checkpoints.sqlite") as saver:
        agent = create_agent(Scripted(script=iter(())), retriever.get_tools(), checkpointer=saver)
        _, page, last = outputs(agent.invoke(None, {"configurable": {"thread_id": "t"}}))
    assert FALCON in page
    assert "Already seen" in last
    [run] = read_log("stopped.jsonl")
    first, *later = run.searches
    new = [hit.id for search in later for hit in search.hits]
    assert (run.question, len(later)) == (QUESTION, 2)
    assert new
    assert not set(new) & {*ids(first.hits), *ids(run.visits)}
    assert {index.get(one).metadata["tenant"] for one in new} == {"a"}
