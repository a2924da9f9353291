import gc
import sqlite3
from datetime import date

import pytest
from conftest import CORPUS, ids

from iter_plugins import Index, IterError, Passage, Searcher
from iter_plugins.encoders.profiles import SMALL_MODEL


def test_passages_survive_reopening(empty_index):
    metadata = {"year": 2024, "tags": ["a"], "day": date(2024, 1, 2)}
    empty_index.add([Passage(id="a", title="T", text="Falcons\r\nhover.", metadata=metadata)])
    assert Index.open(empty_index.path).get("a") == Passage(
        id="a", title="T", text="Falcons\r\nhover.", metadata=metadata | {"day": "2024-01-02"}
    )


@pytest.mark.parametrize("with_ids", [True, False])
def test_adding_twice_encodes_nothing_again(empty_index, with_ids):
    corpus = CORPUS[:5] if with_ids else [{"text": p["text"]} for p in CORPUS[:5]]
    assert empty_index.add(corpus).encoded == 5
    again = empty_index.add(corpus)
    assert (again.encoded, again.unchanged, len(empty_index)) == (0, 5, 5)
    assert len(set(ids(Searcher(empty_index).search("bridge").hits))) == 5


def test_replacing_and_deleting_reach_an_open_searcher(empty_index):
    searcher = Searcher(Index.open(empty_index.path), 5)
    assert searcher.search("falcon").hits == []
    empty_index.add([{"id": "a", "text": "falcon"}, {"id": "b", "text": "tram"}])
    assert ids(searcher.search("falcon").hits) == ["a", "b"]
    changes = empty_index.add([{"id": "a", "text": "tram"}, {"id": "b", "text": "falcon", "x": 1}])
    assert (changes.replaced, changes.encoded) == (2, 0)
    assert ids(searcher.search("falcon").hits) == ["b", "a"]
    assert empty_index.delete(["b", "unknown"]) == 1
    assert ids(searcher.search("falcon").hits) == ["a"]
    assert empty_index.get("b") is None


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"body": "x"}, "fields are: body"),
        ({"text": " "}, "empty"),
        ({"text": 5}, "string"),
        ("text", "mapping"),
        ({"text": "x", "metadata": {"a": object()}}, "JSON"),
        ({"id": "big", "text": "x" * 1_000_001}, "limit"),
    ],
)
def test_a_bad_passage_leaves_the_index_as_it_was(empty_index, bad, message):
    with pytest.raises(IterError, match=f"Passage 601: .*{message}"):
        empty_index.add([*({"text": f"n{n}"} for n in range(600)), bad])
    assert len(empty_index) == 0


def test_folders_are_checked(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(IterError, match="not an index"):
        Index.open(tmp_path)
    with pytest.raises(IterError, match="not an empty folder"):
        Index.create(tmp_path, SMALL_MODEL)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_newer_index_is_refused(empty_index):
    sqlite3.connect(empty_index.path / "passages.sqlite").execute("PRAGMA user_version = 99")
    with pytest.raises(IterError, match="Upgrade"):
        Index.open(empty_index.path)


def test_a_temporary_index_goes_with_its_last_user():
    index = Index.create(None, SMALL_MODEL)
    path, searcher = index.path, Searcher(index)
    del index
    gc.collect()
    assert path.exists()
    del searcher
    gc.collect()
    assert not path.exists()
