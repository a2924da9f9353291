"""The contract of `index/backend.py`. `make test-servers` runs it on a cluster too."""

import numpy as np
import pytest
from conftest import SMALL_MODEL

from iter_plugins import Index, Passage
from iter_plugins.core.filters import all_of
from iter_plugins.core.where import Where, passes
from iter_plugins.encoders.base import unit
from iter_plugins.index.backend import Query
from iter_plugins.index.entries import Entry
from iter_plugins.index.patterns import Pattern
from iter_plugins.ingest.records import Note, StoredFile
from iter_plugins.text.mentions import names_of

VECTORS = unit(np.random.default_rng(0).standard_normal((4, 384)))
RECORDS = [
    {"id": "a", "title": "Osprey", "text": "A bird dives.", "team": "x", "day": "2031-01-02"},
    {"id": "b", "title": "Osprey", "text": "A bird, a bird.", "team": "y", "day": "2031-01-03"},
    {"id": "c", "title": "Tram", "text": "It runs.\nIt stops.", "team": "x", "note": "soon"},
]
X = all_of({"team": "x"})


@pytest.fixture
def backend(empty_index):
    empty_index.add(RECORDS, vectors=VECTORS[:3])
    return empty_index.backend


def words(backend, text):
    return dict.fromkeys(backend.analyzer.terms(text), 1.0)


def ids_of(matches):
    return [match.passage.id for match in matches]


def entry(backend, name, origin=None):
    return Entry.of(Passage(id=name, text=f"Text of {name}"), backend.analyzer, origin)


def test_by_id(backend, empty_index):
    empty_index.add(
        [{"id": "doc", "text": "One two. " * 9}], split=True, section_words=2, encode="later"
    )
    with backend.snapshot() as records:
        assert (records.count(), records.unencoded_count()) == (12, 9)
        assert records.passage("a").metadata == {"team": "x", "day": "2031-01-02"}
        assert records.passage("doc") is None
        assert [piece.id for piece in records.pieces("doc")] == [f"doc#{n}" for n in range(1, 10)]
        assert (records.piece_count("doc"), records.first_entry("doc").owner) == (9, "doc")
        entries = records.entries_of(["doc", "b", "missing"])
        assert len(entries) == 10
        assert all(stored.terms for stored in entries.values())
        assert records.passages_at(list(entries)) == {row: e.passage for row, e in entries.items()}
        assert [stored.id for stored in records.beside("b", 1, 2)] == ["b", "c"]
        assert [stored.id for stored in records.beside("b", -1, 9)] == ["b", "a"]
    empty_index.add([{"id": "c#2", "text": "No piece"}], encode="later")
    with backend.snapshot() as records:
        assert (records.ids_like_pieces_of("c"), records.ids_like_pieces_of("doc")) == (["c#2"], [])


def test_by_words(backend):
    bird = words(backend, "bird")
    assert ids_of(backend.search(Query(bird), 5)) == ["b", "a"]
    assert ids_of(backend.search(Query(bird, rule=X), 5)) == ["a"]
    [best] = backend.search(Query(bird), 1)
    assert ids_of(backend.search(Query(bird, withheld={best.passage.key}), 1)) == ["b", "a"]
    statistics = backend.statistics(None)
    common, rare, absent = backend.analyzer.terms("bird dives gone")
    assert statistics.passages == 3
    low, middle, high = statistics.rarities([common, rare, absent])
    assert low < middle < high
    assert backend.lacking([common, rare, absent], all_of({"team": "y"})) == {rare, absent}


def test_by_name(backend):
    backend.search(Query(words(backend, "bird")), 1)
    name = names_of(Passage(title="Osprey", text=""), backend.analyzer)[0]
    assert sorted(ids_of(backend.named([name], Query(), 5, set()))) == ["a", "b"]
    assert ids_of(backend.named([name], Query(rule=X), 5, set())) == ["a"]
    assert (backend.statistics(None).bearers([name]), backend.statistics(X).bearers([name])) == (
        [2],
        [1],
    )


def test_by_vector(backend):
    if not backend.proposes_by_vector:
        pytest.skip("It only rescores.")
    assert ids_of(backend.search(Query(vectors=[VECTORS[1]]), 1)) == ["b"]
    assert "b" not in ids_of(backend.search(Query(vectors=[VECTORS[1]], rule=X), 3))


def test_vectors_follow(backend, empty_index):
    empty_index.add([{"id": "d", "text": "A ferry."}], encode="later")
    ferry = Query(words(backend, "ferry"), [VECTORS[3]])
    assert len(backend.search(ferry, 1)[-1].vectors) == 0
    assert backend.fill_vectors(9, lambda entries: [VECTORS[[3, 0]] for _ in entries]) == 1
    [match] = backend.search(ferry, 1)
    assert np.allclose(match.vectors, VECTORS[[3, 0]])
    assert np.allclose(backend.mean_vector(), VECTORS.mean(0), atol=1e-6)
    with backend.snapshot() as records:
        assert records.unencoded_count() == 0
        assert records.vectors([match.row])[0].tolist() == [match.row] * 2
        assert np.allclose(
            records.vectors_by_digest([match.passage.text_digest]).popitem()[1], match.vectors
        )
        passage, vector = records.first_encoded()
        assert np.allclose(vector, VECTORS["abcd".index(passage.id)])


def test_by_pattern(backend):
    with backend.scan(Pattern.of(r"^it \w+|bird"), X) as scan:
        found = scan.lines.scan()
        assert [scan.records.passages_at([row])[row].id for row in found.rows.tolist()] == [
            "a",
            "c",
        ]
        assert found.lines.tolist() == [1, 2]
        assert [match for *_, match in scan.lines.read(found.rows.tolist(), 1, 9)] == [
            "It runs",
            "It stops",
        ]
        assert scan.best(found.rows, Query(words(backend, "tram")), 1) == [found.rows[1]]
        assert scan.tally("team", found.rows) == [("x", 2)]


def test_by_field(backend):
    assert backend.tally("team", None) == [("x", 2), ("y", 1)]
    assert backend.document_count(X) == 2
    assert backend.tally("day", X) == [("2031-01-02", 1)]
    assert (backend.has_match(X), backend.has_match(all_of({"team": "z"}))) == (True, False)
    assert (backend.has_unusual_text("day"), backend.has_unusual_text("note")) == (False, True)
    assert [listed.id for listed in backend.listing(X)] == ["a", "c"]
    with backend.snapshot() as records:
        assert sorted(records.field_names()) == ["day", "note", "team"]


def test_writes(backend):
    file = StoredFile("/one", "[]", "/one", "stamp", "{}")
    note = Note("/one", "one", "A cause", is_partial=True)
    with backend.writing(1) as writes:
        writes.replace({}, [entry(backend, "d", "/one"), entry(backend, "e", "/one")], [None, None])
        writes.save_files([file], [])
        writes.replace_notes(lambda origin: True, [note], "[]")
        writes.set_origins({"e": "/two"})
        writes.change_settings(tenant_field="team")
        with writes.snapshot() as records:
            assert (records.files(), records.notes()) == ([file], [note])
            assert sorted(records.origins()) == ["/one", "/two"]
            assert records.records_from("/two") == [("e", "e", {}, 1)]
            old = records.entries_of(["d"])
        writes.replace(old, [], [])
        assert ids_of(backend.search(Query(words(backend, "text")), 9)) == ["e"]
    with backend.reopened().snapshot() as records:
        assert records.files() == [file._replace(stamp=None)]
        assert records.settings()["tenant_field"] == "team"
    assert not backend.is_replaced()


VALUES = [7, 7.5, "7", -3, 2**60, 2**60 + 1, True, "no", "A*b\\c", "2031-01-02", "2031-02-03T10:00"]
VALUES += ["2031/01/20", "", "Épée", ["a", 9], "long " * 9_000]


def test_filters_agree_with_the_reference(empty_index):
    records = [{"id": n, "text": "Text", "v": value} for n, value in enumerate([*VALUES, None])]
    empty_index.add(records, encode="later")
    rules = [
        all_of({"v": {operator: value}})
        for value in VALUES
        if not isinstance(value, list)
        for operator in ("$eq", "$ne", "$gt", "$lte")
    ]
    rules += [all_of({"$nor": [rule]}) for rule in rules[2::4]]
    texts = ["v=7*, v!=true, v=a?b\\*, v=épée, v=2031, v>=2031-02, v<8, v=long*, id=1?, v=2.1.2031"]
    rules += [condition.rule for condition in Where.parse(texts, ["v", "id"])]
    passages = [empty_index.get(record["id"]) for record in records]
    for rule in rules:
        expected = [passage.id for passage in passages if passes(rule, passage)]
        assert [listed.id for listed in empty_index.backend.listing(rule)] == expected


def test_a_copy_has_the_passages_vectors_and_files(cli, new_place, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "a.md").write_text("# Birds\n\nAn osprey dives.\n\n# Trams\n\nThey run.")
    source = Index.create(tmp_path / "source", SMALL_MODEL)
    source.add_files(tmp_path / "docs")
    cli("copy", source.path, place := new_place())
    copy = Index.open(place)
    assert (copy.encode(), copy.show("docs/a.md")) == (0, source.show("docs/a.md"))
    assert copy.add_files(tmp_path / "docs").unchanged == len(source)
    assert "already holds" in cli("copy", source.path, place, fails=True)
