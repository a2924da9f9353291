"""What release 0.1 stored still opens whole. `write_files.py` shows how it was made."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import CORPUS, ids
from langchain.agents import create_agent
from langchain_core.tools import create_retriever_tool
from langgraph.checkpoint.sqlite import SqliteSaver
from scripted import Scripted, outputs
from sentence_transformers import SentenceTransformer

from iter_plugins import Index, Searcher, evaluate, read_log
from iter_plugins.langchain import IterRetriever

QUESTION = "Who made the faulty cables?"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("files"), tmp_path / "files"))


def test_the_index():
    index = Index.open("kb")
    assert len(index) == 17
    assert [index.get(p["id"]).text for p in CORPUS[:12]] == [p["text"] for p in CORPUS[:12]]
    whole, piece = index.get("docs/archive.md"), index.get("docs/archive.md#2")
    assert whole.text == Path("docs/archive.md").read_text()
    assert (whole.title, whole.metadata) == ("Archive", {"source": "docs/archive.md"})
    assert piece.text == whole.text[piece.metadata["start_index"] :]
    searcher = Searcher(index, 1)
    assert ids(searcher.search("KLM-4312").hits) == ["docs/note.txt"]
    assert ids(searcher.search("x", filter={"floor": {"$gt": 41}}).hits) == ["ada"]
    assert index.delete("docs/archive.md") == 2


def test_indexing_its_folder_again_leaves_one_copy():
    index = Index.open("kb")
    index.add_files("docs", "staff.csv")
    hits = Searcher(index, 100).search("archive").hits
    assert [sum(p["text"] in hit.text for hit in hits) for p in CORPUS] == [1] * len(CORPUS)
    assert sum("KLM-4312" in hit.text or "Ada keeps" in hit.text for hit in hits) == 2


def test_the_log():
    [run] = read_log("runs.jsonl")
    assert (run.question, run.answer) == (QUESTION, "Tessmark Wire")
    assert ids(run.searches[0].hits) == ["closure", "Q3 [draft] v2.md"]
    assert ids(run.visits) == ["closure", "brantley"]
    assert run.turns[0].reasoning == "Why did it close?"


def test_the_run_file(cli):
    def never(question):
        raise AssertionError("the finished run should have been kept")

    scores = evaluate("questions.tsv", {"ours": never}, "results")["ours"]
    assert (scores.success.value, scores.searches.value) == (1, 2)
    assert cli("mine", "results", "--out", "mined.jsonl", "--json")["positives"] == 2


def test_the_training_groups(cli):
    trained = cli("train", "groups.jsonl", "--index", "kb", "--out", "m", "--epochs", 1, "--json")
    assert trained["groups"] == 2


def test_a_query_models_profile():
    index = Index.open("kb")
    SentenceTransformer(index.model).save("model")
    shutil.copy("iter_profile.json", "model")
    with Searcher(index, query_model="model").session(QUESTION) as session:
        assert session.search("cables").encoded_query.startswith(f"Main Question: {QUESTION}\n")


@pytest.mark.parametrize("thread", ["ours", "theirs"])
def test_a_checkpoint_stopped_mid_run(thread):
    retriever = IterRetriever(Index.open("kb"), 2, log="stopped.jsonl")
    theirs = [create_retriever_tool(retriever, "search", "Search.")]
    with SqliteSaver.from_conn_string("checkpoints.sqlite") as saver:
        tools = retriever.get_tools() if thread == "ours" else theirs
        agent = create_agent(Scripted(script=iter(())), tools, checkpointer=saver)
        assert outputs(agent.invoke(None, {"configurable": {"thread_id": thread}}))
    events = map(json.loads, Path("stopped.jsonl").read_text().splitlines())
    assert len({event["run"] for event in events}) == 2
    [run] = [run for run in read_log("stopped.jsonl") if len(run.searches) == 2]
    first, second = run.searches
    assert run.question == QUESTION
    assert "closure" in second.already_seen
    assert not set(ids(first.hits)) & set(ids(second.hits))
