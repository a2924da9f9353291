"""`find` matches a document's unsplit lines, whatever else happens to the index meanwhile."""

import re
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import SMALL_MODEL
from hypothesis import given, settings
from hypothesis import strategies as st

from iter_plugins import Index, Searcher
from iter_plugins.index import lines
from iter_plugins.index.local import segments

WORDS = ["acme", "ended", "Größe", "of", "the", "deal.", "Witch", "god", "7"]
LINES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=30).map(" ".join)
SECTIONS = st.lists(st.lists(LINES, min_size=1, max_size=3), min_size=1, max_size=3)
EXPRESSIONS = st.sampled_from(
    [
        "acme.*ended",
        "^the",
        "god$",
        r"\bgrö\w+ of",
        r"deal\. witch",
        "acme(?!.*ended)",
        r"(?<=of )\d",
    ]
)
BRANCHES = st.tuples(
    st.lists(EXPRESSIONS, min_size=1, max_size=2), st.lists(EXPRESSIONS, max_size=1)
)


@pytest.fixture(autouse=True)
def _small_segments(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_ROWS", 16)
    monkeypatch.setattr(segments, "_FEWEST_SAVED", 4)


def find_in(index, **options):
    return Searcher(index, **options).session("").tools(find=True, reply_tokens=20_000)[2]


def count(reply):
    return 0 if reply == "No matches." else int(reply.split()[0])


@pytest.mark.slow
def test_find_agrees_with_a_regular_expression_on_the_unsplit_text():
    index = Index.create(None, SMALL_MODEL)

    def holds(expression, line):
        return bool(re.search(expression, line, re.IGNORECASE))

    @settings(derandomize=True, max_examples=40, deadline=None)
    @given(st.lists(SECTIONS, min_size=2, max_size=2), st.lists(BRANCHES, min_size=1, max_size=2))
    def agree(documents, branches):
        texts = [
            "\n\n".join(f"## {'XYZ'[n]}\n\n" + "\n\n".join(one) for n, one in enumerate(sections))
            for sections in documents
        ]
        records = [{"id": key, "text": text} for key, text in zip("PQ", texts, strict=True)]
        index.add(records, split=True, section_words=6)
        sections = [section for document in documents for section in document]
        expression = branches[0][0][0]
        expected = [line for section in sections for line in section if holds(expression, line)]
        assert count(find_in(index)(expression)) == len(expected)
        within = [line for document in documents for line in document[0] if holds(expression, line)]
        assert count(find_in(index, filter={"section": "X"})(expression)) == len(within)
        pattern = "|".join(
            "".join([*(f"(?=.*{one})" for one in wanted), *(f"(?!.*{one})" for one in unwanted)])
            for wanted, unwanted in branches
        )
        expected = [
            line
            for section in sections
            for line in section
            if any(
                all(any(holds(one, other) for other in section) for one in wanted)
                and not any(holds(one, other) for one in unwanted for other in section)
                and any(holds(one, line) for one in wanted)
                for wanted, unwanted in branches
            )
        ]
        assert count(find_in(index)(pattern)) == len(expected)

    agree()


def test_a_long_line_is_one_match_in_the_piece_that_holds_it(empty_index):
    line = " ".join(f"Acme sentence {n} has some words." for n in range(60)) + " It terminated."
    empty_index.add([{"id": "d", "text": f"# Acme\n\n{line}", "title": "Acme"}], split=True)
    find, last = find_in(empty_index), empty_index.show("d")[-1].id
    assert count(find("acme.*terminated")) == count(find("sentence")) == 1
    assert find("(?=.*acme)(?!.*terminated)") == "No matches."
    assert f"- {last}: " in find("terminated")
    assert "\n61 Acme" in find("acme", show="matches")
    only_last = find("sentence \\d+", [f"id={last}"], "matches")
    assert "sentence 59" in only_last
    assert "sentence 0" not in only_last


@pytest.mark.parametrize(
    ("saved", "typed"),
    [
        ("Capital\u00a0expenditures,\u202fnet", "Capital expenditures, net"),
        ("Capital  expenditures,\tnet", "capital expenditures, net"),
        ("\ufb01nal o\ufb03ce", "final office"),
        ("con\u00adtract", r"\bcontract\b"),
        ("It\u2019s \u201cso\u201d", 'it\'s "[^"]+"$'),
        ("2019\u20132020: \u22125%", "2019-2020: -5%"),
        ("It's so", "it\u2019s\u00a0so"),
    ],
)
def test_typography_makes_no_difference(empty_index, saved, typed):
    empty_index.add([{"id": "a", "text": saved}, {"id": "b", "text": "Other"}])
    assert find_in(empty_index)(typed).startswith("1 match:\n- a: ")


@pytest.mark.parametrize(
    "pattern",
    [
        "(?=.*approved)|(?=.*denied)",
        "(?:(?=.*was)(?=.*approved))|denied",
        "^((?=.*approved)(?!.*denied)|(?=.*denied)).*",
        "(?i)(?=.*was)(?!.*open)",
        ".*(?=.*was)(?!.+open)",
    ],
)
def test_look_aheads_inside_alternations(empty_index, pattern):
    texts = ["It was\napproved", "It was denied", "It was open"]
    empty_index.add([{"id": n, "text": text} for n, text in enumerate(texts)])
    assert re.findall(r"(?m)^- (\d)", find_in(empty_index)(pattern)) == ["0", "1"]


def test_the_lines_live_in_the_folder_and_survive_what_happens_to_them(
    empty_index, tmp_path, monkeypatch
):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    empty_index.add([{"id": n, "text": f"Note number {n}."} for n in range(40)])
    empty_index.delete(["3"])
    files = list((empty_index.path / "lines").iterdir())
    stored = b"".join(file.read_bytes() for file in files)
    assert (b"Note number 4." in stored, b"Note number 3." in stored) == (True, False)
    find = find_in(empty_index)
    for file in files:
        file.write_bytes(file.read_bytes().replace(b"Note", b"Nope"))
    assert count(find("note")) == 39
    for matcher in lines._pool.idle:
        matcher._process.kill()
    assert count(find("note")) == 39
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_find_beside_a_writer(empty_index):
    def write():
        for number in range(25):
            empty_index.add([{"id": n, "text": f"Note {number % 2}"} for n in range(20)])
        done.set()

    def read(_):
        while not done.is_set():
            assert re.search(r":\n20 Note \d$", find(r"note \d", show="matches"))

    empty_index.add([{"id": n, "text": "Note 1"} for n in range(20)])
    find, done = find_in(empty_index), threading.Event()
    threading.Thread(target=write).start()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read, range(8)))
