"""A passage can be searched as soon as it is stored, and its vectors follow."""

import os
import threading
import time
from pathlib import Path

import pytest
from conftest import CORPUS, QUESTION, SMALL_MODEL, ids

from iter_plugins import Index, IterError, Searcher
from iter_plugins.index import importing
from iter_plugins.index.opening import follow
from iter_plugins.ingest import files

BY_MEANING = "predator with feathers"


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs").mkdir()
    for passage in CORPUS:
        text = f"# {passage['title']}\n\n{passage['text']}"
        (tmp_path / "docs" / f"{passage['id']}.md").write_text(text)
    return tmp_path / "docs"


@pytest.fixture
def read(monkeypatch):
    """The names of the documents that have been read in this process."""
    names = []
    original = files.read_document
    monkeypatch.setattr(
        files, "read_document", lambda p, *a: names.append(p.name) or original(p, *a)
    )
    return names


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_an_index_without_a_model_keeps_history_follow_ups_and_finds_order(monkeypatch):
    monkeypatch.setattr("iter_plugins.index.index.load_encoder", None)
    index = Index.create(None, model=None)
    index.add(CORPUS)
    searcher = Searcher(index, 2)
    session = searcher.session(QUESTION)
    first, second = (ids(session.search("Kestrel Bridge").hits) for _ in range(2))
    assert len({*first, *second}) == 4
    assert (
        searcher.session("Which falcon hovers?").tools(find=True)[2]("kestrel").split("\n")[2][:7]
        == "- bird:"
    )
    chat = [
        ("user", "Tell me of the falcon."),
        ("assistant", "The falcon hovers, as a falcon does."),
    ]
    follow_up = searcher.session("What about it?", conversation=chat)
    assert ids(follow_up.search("What about it?").hits)[0] == "bird"


def test_a_model_can_be_given_later(cli, docs, tmp_path):
    cli("index", docs, "--index", tmp_path / "kb", "--model", "none")
    assert "--model auto" in cli("encode", tmp_path / "kb", fails=True)
    cli("encode", tmp_path / "kb", "--model", SMALL_MODEL)
    assert "vectors: 24 of 24" in cli("info", tmp_path / "kb")
    index = Index.open(tmp_path / "kb")
    assert ids(Searcher(index).search(BY_MEANING).hits)[0] == "docs/bird.md"
    with pytest.raises(IterError, match="was built with"):
        index.encode(model="another/model")


def test_encoding_resumes_and_readers_catch_up(empty_index):
    notes = [{"id": f"note{n}", "text": f"Note number {n}."} for n in range(80)]
    assert empty_index.add([*notes, *CORPUS], encode="later").encoded == 0
    searcher = Searcher(Index.open(empty_index.path), 1)
    assert ids(searcher.search("falcon").hits) == ["bird"]

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        empty_index.encode(progress=interrupt)
    assert empty_index.info()["encoded"] == 64
    assert ids(searcher.search("falcon").hits) == ["bird"]
    assert ids(searcher.search(BY_MEANING).hits) != ["bird"]
    empty_index.delete(["note0", "note79"])
    assert empty_index.encode() == 39
    assert ids(searcher.search(BY_MEANING).hits) == ["bird"]


def test_encoding_in_the_background(empty_index):
    empty_index.add(CORPUS[:12], encode="background")
    empty_index.add(CORPUS[12:], encode="background")
    eventually(lambda: empty_index.info()["encoded"] == len(CORPUS))


def test_a_ranking_by_vectors_alone_uses_words_until_they_are_complete(empty_index, index):
    alone = {"lexical_weight": 0, "query_format": "history", "repeats": "show"}
    empty_index.add(CORPUS[:12])
    empty_index.add(CORPUS[12:], encode="later")
    searcher = Searcher(empty_index, 3, **alone)
    assert ids(searcher.search("small falcon").hits)[0] == "bird"
    empty_index.encode()
    hits = searcher.search("cables").hits
    assert ids(hits) == ids(Searcher(index, 3, **alone).search("cables").hits)


def test_each_batch_can_be_searched_while_the_import_goes_on(empty_index, docs, monkeypatch):
    monkeypatch.setattr(importing, "_LARGEST_BATCH", 8)
    other = Searcher(Index.open(empty_index.path))
    checked = []

    def search_the_latest(done, total):
        latest = other.index.ls()[-1]
        search, read, find = other.session("").tools(find=True)
        for reply in (search(latest["title"]), read(latest["id"]), find(latest["title"])):
            assert latest["id"] in reply
        checked.append(done)

    empty_index.add_files(docs, progress=search_the_latest, encode="later")
    assert checked[0] < checked[-1] == len(CORPUS)


def test_workers_give_what_one_process_does(docs, monkeypatch):
    (docs / "broken.pdf").write_text("No PDF")
    (docs / "rows.csv").write_text("id,text\n1,One\n2,Two")
    results = []
    for least in (10**9, 0):
        monkeypatch.setattr(importing, "_BYTES_FOR_WORKERS", least)
        index = Index.create(None, SMALL_MODEL)
        changes = index.add_files(docs, section_words=20, encode="later")
        results.append((changes, [index.show(one["id"]) for one in index.ls()]))
    assert results[0] == results[1]
    assert len(results[0][0].skipped) == 1


def test_only_a_changed_file_is_read_again(docs, read):
    index = Index.create(None, model=None)
    (docs / "blank.md").write_text(" ")
    first = index.add_files(docs)

    def read_by(**options):
        read.clear()
        changes = index.add_files(docs, prune=True, **options)
        assert changes.skipped == first.skipped
        assert len(index.ls()) == len(CORPUS)
        return list(read)

    assert read_by() == []
    assert index.add_files(docs).unchanged == len(CORPUS)
    before = (docs / "bird.md").stat()
    (docs / "bird.md").write_text((docs / "bird.md").read_text().replace("falcon", "FALCON"))
    os.utime(docs / "bird.md", ns=(before.st_atime_ns, before.st_mtime_ns))
    index.delete(["docs/tolls.md"])
    assert read_by() == ["bird.md", "tolls.md"]
    assert len(read_by(section_words=30)) == len(CORPUS) + 1


def test_what_an_unreadable_document_gave_stays(docs):
    index = Index.create(None, model=None)
    index.add_files(docs)
    (docs / "bird.md").write_text("---\ntitle: [\n---\nNew")
    for _ in range(2):
        assert len(index.add_files(docs, prune=True).skipped) == 1
        assert "falcon" in index.get("docs/bird.md").text


@pytest.mark.parametrize("tenant_field", [None, "team"])
def test_a_file_does_not_lose_its_tags_unasked(docs, tenant_field):
    index = Index.create(None, model=None, tenant_field=tenant_field)
    index.add_files(docs, metadata={"team": "a"})
    with pytest.raises(IterError, match="'team' in metadata="):
        index.add_files(docs / "bird.md")
    assert index.ls(filter={"team": {"$ne": "a"}}) == []


def test_a_link_that_leads_to_a_new_version_replaces_the_old(tmp_path):
    index = Index.create(None, model=None)
    for name in ("v1", "v2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.md").write_text(f"Of {name}")
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(name)
        index.add_files(tmp_path / "current")
    assert [index.get(one["id"]).text for one in index.ls()] == ["Of v2"]


def test_a_followed_folder_is_kept_up_to_date(docs):
    index = Index.create(None, model=None)
    stop = threading.Event()
    thread = threading.Thread(target=follow, args=[index, docs, {}, stop])
    thread.start()
    try:
        eventually(lambda: len(index) == len(CORPUS))
        (docs / "bird.md").write_text("An osprey.")
        Path(docs / "tolls.md").unlink()
        eventually(lambda: index.get("docs/tolls.md") is None)
        eventually(lambda: index.get("docs/bird.md").text == "An osprey.")
    finally:
        stop.set()
        thread.join()


def test_the_only_holder_of_a_rare_word_comes_first(empty_index, tmp_path):
    lines = {
        "Osprey": "The report is late.",
        "Tundra": "Report sent.",
        "Zephyr": "Lunch is at noon.",
    }
    (tmp_path / "docs").mkdir()
    for name, line in lines.items():
        (tmp_path / "docs" / f"{name}-report.md").write_text(f"# Status\n\n{line}")
    empty_index.add_files(tmp_path / "docs")
    for ranker in ("auto", "blend"):
        hits = Searcher(empty_index, ranker=ranker).search("Zephyr report").hits
        assert hits[0].id == "docs/Zephyr-report.md"


def test_a_long_record_is_found_by_the_meaning_of_its_end(empty_index):
    others = [passage for passage in CORPUS if passage["id"] != "bird"]
    filler = " ".join(passage["text"] for passage in others[:12])
    empty_index.add(
        [*others, {"id": "long", "text": f"{filler} Knead the dough, and bake the loaf."}]
    )
    [hit] = Searcher(empty_index, 1, lexical_weight=0).search("making bread").hits
    assert hit.id == "long"
