"""The whole product on OpenSearch. `make test-servers` also runs the contract of backends on it."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import CORPUS, QUESTION, SMALL_MODEL
from mcp import Client, StdioServerParameters

from iter_plugins import Index, IterError, Searcher
from iter_plugins.index.opensearch import scans, state
from iter_plugins.index.opensearch.records import ClusterRecords
from iter_plugins.index.opensearch.state import Turn

PROSE = " ".join(passage["text"] for passage in CORPUS)


@pytest.fixture(autouse=True)
def _on_a_cluster(cluster_address):
    assert cluster_address, "Give --cluster new."


def document(word):
    return [{"id": "doc", "text": " ".join(f"Part {n} says {word}." for n in range(40))}]


@pytest.mark.parametrize(
    "call",
    [
        {"pattern": "cables?"},
        {"pattern": "(?=.*kestrel)(?=.*halvard)"},
        {"pattern": "(?=.*bridge)(?!.*cable)", "show": "titles"},
        {"pattern": r"(?<=the )\w+ bridge", "show": "matches"},
        {"pattern": "kestrel.*halvard", "where": ["id=long"]},
        {"pattern": 'a" OR *:* {{x}}\\('},
        {"pattern": "bridge", "show": "title"},
        {"show": "title"},
    ],
)
def test_find_answers_as_it_does_on_a_folder(new_place, call):
    replies = []
    for place in (None, new_place()):
        index = Index.create(place, None)
        index.add(CORPUS)
        index.add([{"id": "long", "text": f"# One\n\n{PROSE}\n\n# Two\n\nA bridge."}], split=True)
        replies.append(Searcher(index).session("").tools(find=True)[2](**call))
    assert replies[0] == replies[1]


def test_a_pattern_that_is_too_broad_is_answered_in_words(empty_index, monkeypatch):
    monkeypatch.setattr(scans, "MOST_SCANNED", 10)
    empty_index.add(CORPUS, encode="later")
    find = Searcher(empty_index).session(QUESTION).tools(find=True)[2]
    assert "rarer plain word" in find(r"\w+\d")
    assert "match" in find("halvard").splitlines()[0]


def test_the_commands_take_an_address(cli, new_place, tmp_path):
    (tmp_path / "a.md").write_text(PROSE)
    place = new_place()
    cli("index", tmp_path / "a.md", "--index", place, "--model", SMALL_MODEL)
    facts = cli("info", place, "--json")
    assert facts["encoded"] == facts["passages"] == cli("ls", place, "--json")[0]["passages"]
    assert "stay cables" in cli("search", place, "who made the cables")
    assert "cannot keep" in cli("learn", "--index", place, "--ranker", "--rollback", fails=True)
    assert cli("delete", place, "a.md", "--json")["removed"] == facts["passages"]


async def test_it_is_served(empty_index):
    empty_index.add(CORPUS)
    arguments = ["-m", "iter_plugins", "serve", empty_index.path]
    async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:
        reply = await client.call_tool("search", {"query": ["who made the cables"]})
    assert "stay cables" in reply.content[0].text


def test_machines_with_the_same_path_do_not_prune_each_other(new_place, tmp_path):
    place = new_place()
    Index.create(place, None)
    (docs := tmp_path / "docs").mkdir()
    for machine in ("one", "two"):
        (docs / "readme.md").write_text(f"Of {machine}")
        Index.open(f"{place}&origin={machine}").add_files(docs, prune=True)
    index = Index.open(f"{place}&origin=two")
    assert index.delete(path=docs) == 1
    assert [index.get(listed["id"]).text for listed in index.ls()] == ["Of one"]


def test_no_reader_sees_half_of_a_document_while_writers_replace_it(new_place):
    place = new_place()
    Index.create(place, None).add(document("first"), split=True, section_words=4)

    def write(word):
        index = Index.open(place)
        for number in range(5):
            index.add(document(f"{word}{number}"), split=True, section_words=4)

    reader = Index.open(place)
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, word) for word in ("left", "right")]
        while not all(writer.done() for writer in writers):
            words = [piece.text.split()[-1] for piece in reader.show("doc")]
            assert (len(words), len(set(words))) == (40, 1)
    assert [writer.result() for writer in writers] == [None, None]
    assert len(reader) == 40


def test_a_writer_that_has_lost_its_turn_changes_nothing(new_place, monkeypatch):
    place = new_place()
    index = Index.create(place, None)
    index.add(document("first"), split=True, section_words=4)
    monkeypatch.setattr(state, "LEASE_SECONDS", 1)
    monkeypatch.setattr(Turn, "_renew", lambda _: None)
    change = Turn.change
    is_paused = threading.Event()

    def pausing_before_its_commit(turn, **changes):
        if "committed" in changes and not is_paused.is_set():
            is_paused.set()
            assert "first" in index.get("doc").text
            Index.open(place).add([{"id": "other", "text": "Meanwhile"}])
        change(turn, **changes)

    monkeypatch.setattr(Turn, "change", pausing_before_its_commit)
    with pytest.raises(IterError, match="taken over"):
        index.add(document("lost"), split=True, section_words=4)
    assert index.get("doc").text == document("first")[0]["text"]
    assert len(index) == len(index.backend.listing(None)) == 41


def test_an_encoder_that_ranks_alone_is_refused_by_name(new_place, tiny_qwen):
    with pytest.raises(IterError, match=r"ITER-Qwen3.*k-NN plugin"):
        Index.create(new_place(), tiny_qwen)


def test_a_listing_is_whole_though_a_writer_purges_meanwhile(new_place, monkeypatch):
    place = new_place()
    index = Index.create(place, None)
    index.add([{"id": "a", "text": "Old"}])
    allowed = ClusterRecords.allowed

    def then_replaced(records, rule):
        monkeypatch.undo()
        query = allowed(records, rule)
        Index.open(place).add([{"id": "a", "text": "New"}])
        return query

    monkeypatch.setattr(ClusterRecords, "allowed", then_replaced)
    assert [listed.id for listed in index.backend.listing(None)] == ["a"]


def test_failed_writes_are_forgotten_and_stay_undone(new_place, monkeypatch):
    index = Index.create(new_place(), None)
    index.add([{"id": "a", "text": "Kept"}])
    change = Turn.change

    def failing_to_commit(turn, **changes):
        if "committed" in changes:
            raise TimeoutError
        change(turn, **changes)

    with monkeypatch.context() as patch:
        patch.setattr(Turn, "change", failing_to_commit)
        for _ in range(25):
            with pytest.raises(TimeoutError):
                index.add([{"id": "a", "text": "Lost"}])
    index.add([{"id": "b", "text": "Other"}])
    with index.backend.snapshot() as records:
        assert len(records.state.abandoned) == 20
    assert [index.get(listed["id"]).text for listed in index.ls()] == ["Kept", "Other"]
