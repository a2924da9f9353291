"""`find` and `where`, against plain Python and against an index that holds one tenant alone."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import CORPUS, ids
from drivers import langchain_store
from hypothesis import given, settings
from hypothesis import strategies as st

from iter_plugins import Index, IterError, Searcher
from iter_plugins.core.filters import all_of
from iter_plugins.core.where import Where, passes
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.history.guessing import ids_in
from iter_plugins.index.local import rows, segments
from iter_plugins.langchain import IterRetriever
from iter_plugins.tools.hints import rule_of

FIELDS = ["channel", "author", "date", "size"]
CHAT = [
    {
        "id": f"m{n}",
        "title": f"#{(channel := ['bug-web', 'bug-app', 'Größe'][n // 40])}",
        "text": f"Bug B-{n % 7} was {'reopened' if n % 10 == 3 else 'closed'}. "
        + CORPUS[n % 12]["text"],
        "channel": channel,
        "author": "Ada" if n % 4 else "Émile",
        "date": f"2030-{1 + n // 30:02}-{1 + n % 28:02}T10:00",
        "size": n if n % 2 else str(n),
        "tenant": "a",
    }
    for n in range(120)
]
MANUAL = "## Fees\n\nA walrus costs 5.\nA seal costs 3.\n\n" + "".join(
    f"## {p['title']}\n\n{p['text']}\n\n" for p in CORPUS[12:]
)


def filled(records):
    index = Index.create(None, SMALL_MODEL)
    index.add(records)
    index.add([{"id": "zoo", "title": "Zoo guide", "text": MANUAL, "tenant": "a"}], split=True)
    return index


@pytest.fixture(scope="module")
def kb():
    return filled(CHAT)


@pytest.fixture(scope="module")
def shared():
    """The same, with another tenant's messages among them."""
    theirs = {
        "text": "Bug SECRET-1 was reopened.",
        "channel": "bug-secret",
        "author": "Adam",
        "date": "01/02/2031",
        "size": 999,
        "tenant": "b",
    }
    return filled(
        [
            m
            for n, one in enumerate(CHAT)
            for m in (
                one,
                theirs | {"id": f"secret{n}", "title": one["title"] if n % 2 else "#secret"},
            )
        ]
    )


def tools(index, question="", **options):
    session = Searcher(index, filter={"tenant": "a"}).session(question)
    return session.tools(find=True, metadata=FIELDS, **options)


def small_segments(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_ROWS", 4)
    monkeypatch.setattr(segments, "_FEWEST_SAVED", 2)


def listed(text):
    return re.findall(r"^- (\S+?)(?: \(|: )", text, re.MULTILINE)


@pytest.mark.parametrize("question", ["", "Who supplied the cables?"])
@pytest.mark.parametrize("pattern", ["REOPENED|b-6", r"B-\d was", r"was (?!closed)\w+\. The"])
def test_paging_gives_every_match_once(kb, pattern, question):
    expected = [m["id"] for m in CHAT if re.search(pattern, m["text"], re.IGNORECASE)]
    find, found = tools(kb, question, reply_tokens=500)[2], []
    while len(found) < len(expected):
        text = find(pattern, offset=len(found))
        found += listed(text)
        assert text.startswith(f"{len(expected)} matches")
        assert len(text) <= 2000
        assert (
            (f"({len(expected) - len(found)} more" in text)
            == (f"offset={len(found)}" in text)
            == (len(found) < len(expected))
        )
    assert sorted(found) == sorted(expected)


def test_paging_goes_on_within_one_long_passage(empty_index):
    empty_index.add([{"id": "log", "text": "\n".join(f"entry {n}" for n in range(300))}])
    find, found = Searcher(empty_index).session("").tools(find=True, reply_tokens=200)[2], []
    while len(found) < 300:
        found += map(int, re.findall(r"entry (\d+)", find("^entry", offset=len(found))))
    assert found == list(range(300))


def test_the_most_relevant_match_comes_first(kb):
    assert CORPUS[7]["text"] in tools(kb, CORPUS[7]["text"])[2]("bug").split("\n")[2]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"pattern": "was reopened", "show": "channel"}, "\n4 Größe\n4 bug-app\n4 bug-web"),
        ({"pattern": r"b-[01]", "show": "matches"}, "\n18 B-0\n17 B-1"),
        ({"where": "size<4", "show": "author"}, "\n3 Ada\n1 Émile"),
        ({"where": "id=m3|m31", "show": "date"}, "\n1 2030-01-04\n1 2030-02-04"),
        (
            {"show": "titles"},
            "#bug-web (40)\n- m40: #bug-app (40)\n- m80: #Größe (40)\n- zoo#1: Zoo guide",
        ),
        ({"pattern": "bug-app"}, "1 match:\n#bug-app\n- m40"),
        ({"pattern": "zoo guide"}, "1 match:\nZoo guide\n- zoo#1"),
        ({"pattern": "^m77$"}, "1 match:\n#bug-app\n- m77"),
        (
            {"pattern": "costs"},
            "in 1 record:\nZoo guide\n- zoo#1: Fees: A walrus costs 5. ... A seal costs 3.",
        ),
        ({"pattern": "fees"}, "Fees: A walrus costs 5."),
        ({"pattern": "(?=.*was reopened)(?=.*B-3)(?!.*app)"}, "1 match:\n#bug-web\n- m3 "),
        ({"pattern": r"\bGRÖ\w+\b"}, "#Größe"),
        ({"pattern": "nowhere"}, "No matches."),
        ({"pattern": "(open"}, "Error: The pattern cannot be used: unclosed group"),
        ({"where": "chanel=x"}, "Did you mean channel?"),
        ({"where": "tenant=a"}, "There is no field 'tenant'"),
        ({"show": "tenant"}, "There is no choice 'tenant'"),
        ({"where": "channel=bugs-app"}, "Nearest values of channel: bug-app, bug-web"),
        ({"where": "date>2031"}, "date goes from 2030-01-01 to 2030-04-28"),
        (
            {"where": ["channel=bug-web", "date>=2030-04"]},
            "date there goes from 2030-01-01 to 2030-02-12",
        ),
        ({"where": "date>=03/04/2030"}, "may be 2030-04-03 or 2030-03-04"),
        ({"where": "date<last week"}, "cannot be compared"),
        ({"where": "size>5k"}, "cannot be compared"),
        ({"where": "id=m[12]"}, "Nothing has id=m[12]"),
        ({"where": "id=z*2"}, "Nothing has"),
        ({"where": "id=z*#2", "show": "titles"}, "- zoo#2"),
        ({"pattern": "bug", "offset": 999}, "past the end"),
    ],
)
def test_replies_and_that_another_tenant_changes_none(kb, shared, arguments, expected):
    assert expected in (text := tools(kb)[2](**arguments))
    assert tools(shared)[2](**arguments) == text


CONDITIONS = st.lists(
    st.builds(
        "{}{}{}".format,
        st.sampled_from([*FIELDS, "id", "title", "section"]),
        st.sampled_from(["=", "!=", "<", "<=", ">", ">="]),
        st.sampled_from(
            [
                "BUG-*",
                "*s*",
                "émile|x",
                "#GRÖßE",
                "2030",
                "2030-02",
                "2030-02-04",
                "8",
                "m1?",
                "zoo",
                "b",
                "[",
                "%",
                "fees",
                "02/14/2030",
                "March 2030",
                "2030-02-04 10:00",
                "$1,000",
            ]
        ),
    ),
    max_size=3,
)


@pytest.mark.parametrize("few", [3, 30, 2000])
def test_the_database_and_plain_python_agree_on_where(shared, monkeypatch, few):
    monkeypatch.setattr(rows, "_FEW", few)
    with shared.backend.snapshot() as database:
        passages = dict(database.passages_after(0))

        @settings(deadline=None, derandomize=True, max_examples=300)
        @given(CONDITIONS)
        def agree(conditions):
            rule = all_of(rule_of(Where.parse(conditions, [*FIELDS, "id", "title", "section"])))
            expected = [row for row, passage in passages.items() if passes(rule, passage)]
            assert rows.rows_matching(database, rule).tolist() == expected

        agree()


@settings(deadline=None, derandomize=True, max_examples=60)
@given(
    CONDITIONS,
    st.sampled_from(["", "bug", "secret", "reopened"]),
    st.sampled_from(["lines", "titles", "matches", *FIELDS]),
)
def test_nothing_tells_of_another_tenant(kb, shared, where, pattern, show):
    (_, read, find), (search, their_read, their_find) = tools(kb), tools(shared)
    assert their_find(pattern, where, show) == find(pattern, where, show)
    assert their_read(["m0", "m39", "m81"]) == read(["m0", "m39", "m81"])
    assert not re.search("secret|adam|999", search("bug reopened", where), re.IGNORECASE)


@pytest.mark.parametrize(
    ("where", "count"),
    [
        ("date=2030-02", 30),
        ("date<=2030-01-02", 4),
        ("date>2030-04-27", 1),
        ("size>=100", 20),
        ("size>=$100", 20),
        ("date>=04/28/2030", 1),
        ("date<March 2030", 60),
        ("date=Feb 2030", 30),
        ("date!=14 Feb 2030", 119),
        ("date>2030-04-28 09:30", 1),
        ("author=ÉMILE", 30),
        ("channel!=bug-*, size<90", 10),
    ],
)
def test_what_a_condition_means(kb, where, count):
    assert tools(kb)[2]("^Bug", where).startswith(f"{count} match")


def test_a_narrow_where_fills_k_on_our_index_and_on_a_wrapped_store(index):
    for retriever in (IterRetriever(index, 3), IterRetriever.wrap(langchain_store(), k=3)):
        search = retriever.get_tools(metadata=["n"])[0].invoke
        assert set(ids_in(search({"query": "bridge", "where": "n>20"}))) == {
            p["id"] for p in CORPUS[21:]
        }
        assert "n goes from 0 to 23" in search({"query": "bridge", "where": "n>30"})


def test_a_wrapped_store_refuses_find_at_set_up():
    with pytest.raises(IterError, match=r"find=True.*InMemoryVectorStore"):
        IterRetriever.wrap(langchain_store()).get_tools(find=True)


def test_a_costly_pattern_is_stopped_and_others_go_on(empty_index):
    empty_index.add([{"id": "a", "text": "a" * 80 + "!"}])
    search, _, find = Searcher(empty_index).session("").tools(find=True)
    with ThreadPoolExecutor() as pool:
        costly = pool.submit(find, r"^(?<!x)(a|aa|aaa)+\1$")
        assert "[docid: a]" in search("a" * 80)
        assert find("a!").startswith("1 match")
        assert "takes more than 1.5 seconds" in costly.result()
    assert find("a!").startswith("1 match")


def test_find_follows_writes_and_forks(empty_index, monkeypatch):
    small_segments(monkeypatch)
    find, chance, texts = (
        Searcher(empty_index).session("").tools(find=True)[2],
        np.random.default_rng(0),
        {},
    )
    assert find("note") == "No matches."
    for step in range(12):
        texts |= (new := {str(key): f"Note {step}." for key in chance.integers(9, size=3)})
        empty_index.add([{"id": key, "text": text} for key, text in new.items()])
        texts.pop(gone := str(step % 9), None), empty_index.delete([gone])
        assert dict(re.findall(r"- (\d): (.*)", find("note"))) == texts
    if not (child := os.fork()):
        os._exit(len(listed(find("note"))))
    assert (
        os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        == len(listed(find("note")))
        == len(texts)
    )


def test_only_a_passage_that_was_shown_whole_is_given(kb):
    session = Searcher(kb).session("")
    session.tools(find=True)[2]("^m3$|walrus")
    [call] = session.trajectory.searches
    assert (ids(call.hits), ids(call.leads), call.query) == (["m3"], ["zoo#1"], "m3 walrus")
    assert "zoo#1" in ids(session.search("walrus").hits)


def test_each_bound_of_a_window_may_be_met_by_another_member_of_a_list(empty_index, monkeypatch):
    monkeypatch.setattr(rows, "_FEW", 3)
    empty_index.add([{"id": n, "text": "A note.", "size": n} for n in range(9)])
    searcher = Searcher(empty_index, filter={"size": {"$gt": 3, "$lt": 5}})
    assert ids(searcher.search("note").hits) == ["4"]
    empty_index.add([{"id": "both", "text": "A list.", "size": [0, 8]}])
    assert sorted(ids(searcher.search("note").hits)) == ["4", "both"]


@pytest.mark.parametrize(
    ("values", "where", "expected"),
    [
        (["05/03/2024", "17/03/2024", "02/04/2024"], "v>=16/03/2024", "1 2"),
        (["03/05/2024", "03/17/2024", "04/02/2024"], "v<2024-03-16", "0"),
        (["05/03/2024", "02/04/2024"], "v>=2024-03-16", "cannot be compared"),
        (["5 May 2023", "Jan 2, 2024", "n/a"], "v>=2024", "1"),
        (["20/03/2026", "21/03/2026"], "v!=2026-03-20", "1"),
        (["2026-03-31", "2026-04-01"], "v>=2026-04-01T00:00:00", "1"),
        (["$900", "$1,200", "$12.50"], "v>=$1,000", "1"),
        (["1.200", "900,5"], "v>1000", "0"),
        (["1,200", "900"], "v>1000", "cannot be compared"),
        ([20240101, 20260301], "v>=2026", "cannot be compared"),
        (["20240101", "20260301"], "v>=202603", "cannot be compared"),
        ([20240101, 20260301], "v>=20260101", "1"),
        ([1500, 20260301], "v>=2026", "1"),
        (["9 kg", "10 kg"], "v>9 kg", "1"),
        (["9 kg", "10 g"], "v>8 kg", "cannot be compared"),
        (["2024-03-01T23:00-05:00", "2024-03-02T01:00Z"], "v>2024-03-02T02:00Z", "0"),
    ],
)
def test_where_reads_dates_and_numbers_as_they_were_meant(empty_index, values, where, expected):
    records = [{"id": str(n), "text": f"Note {n}.", "v": value} for n, value in enumerate(values)]
    empty_index.add(records)
    for searcher in (Searcher(empty_index), Searcher.wrap(lambda query: records)):
        text = searcher.session("").tools(metadata=["v"])[0]("note", [where])
        assert (
            expected in text if "cannot" in expected else sorted(ids_in(text)) == expected.split()
        )


def test_where_counts_pages_as_replies_do(empty_index):
    loaded = [{"id": f"l{n}", "page": n, "total_pages": 3} for n in range(3)]
    own = [{"id": f"o{n}", "page": n} for n in (1, 2, 3)]
    empty_index.add([{"text": "Note.", **one} for one in loaded + own])
    find = Searcher(empty_index).session("").tools(find=True, metadata=["page"])[2]
    assert listed(find("note", ["page=2"])) == ["l1", "o2"]


def test_the_ids_line_keeps_to_the_filter_and_gives_nothing(empty_index):
    empty_index.add(
        [
            {"id": "note", "text": "See CUST-1 and CUST-2.", "tenant": "a"},
            {"id": "CUST-1", "title": "Halvard", "text": "A firm.", "tenant": "a"},
            {"id": "CUST-2", "title": "Theirs", "text": "A firm.", "tenant": "b"},
        ]
    )
    session = Searcher(empty_index, filter={"tenant": "a"}).session("")
    find = session.tools(find=True)[2]
    assert find("(?<=See )CUST-1").endswith("Ids: CUST-1 is Halvard")
    assert "Theirs" not in find("(?<=and )CUST-2")
    assert session.citations("[CUST-1]")[0].status == "not given"
