import numpy as np
import pytest
from conftest import CORPUS, QUESTION, ids

from iter_plugins import IterError, Searcher
from iter_plugins.core.passages import Passage
from iter_plugins.history.guessing import passages_shown

DENSE = {"lexical_weight": 0, "context_weight": 0}


@pytest.mark.parametrize(("repeats", "withheld"), [("show", 0), ("hide-read", 1), ("hide", 3)])
def test_repeat_policies_refill_to_k(index, repeats, withheld):
    with Searcher(index, 3, repeats=repeats).session(QUESTION) as session:
        first = ids(session.search("bridge").hits)
        session.visit(first[0])
        second = session.search("bridge")
    assert ids(second.already_seen) == first[:withheld]
    assert len(second.hits) == 3
    assert [i for i in ids(second.hits) if i in first] == first[withheld:]


def test_a_run_ends_with_nothing_new_and_withheld_passages_stay_openable(index):
    with Searcher(index, 5).session(QUESTION) as session:
        results = [session.search("bridge") for _ in range(20)]
        assert session.visit(results[-1].already_seen[0].id).text
    assert sorted(i for r in results for i in ids(r.hits)) == sorted(p["id"] for p in CORPUS)
    assert results[-1].hits == []


def test_narrowed_hits_come_back(index):
    with Searcher(index, 5).session(QUESTION) as session:
        first = ids(session.search("bridge").hits)
        session.narrow(first[:2])
        assert set(first) & set(ids(session.search("bridge").hits)) == set(first[2:])


def test_with_both_weights_off_scores_are_cosines(index, encoder):
    vectors = encoder.encode_passages([f"{p['title']}\n{p['text']}" for p in CORPUS])
    cosines = np.sort(vectors @ encoder.encode_queries(["falcon"])[0])[::-1]
    with Searcher(index, 4, **DENSE).session(QUESTION) as session:
        assert [h.score for h in session.search("falcon").hits] == pytest.approx(cosines[:4], 1e-4)


@pytest.mark.parametrize(
    ("question", "expected"),
    [("Why was the Skarn Tunnel shut?", "tunnel"), ("Why was the Heron Viaduct shut?", "heron")],
)
def test_the_main_question_settles_a_terse_query(index, question, expected):
    with Searcher(index, 1).session(question) as session:
        assert ids(session.search("closed").hits) == [expected]


def test_a_long_question_does_not_drown_the_subquery(index):
    question = " ".join(p["text"] for p in CORPUS[:6])
    with Searcher(index, 1).session(question) as session:
        assert ids(session.search("when was Luftwerk Ost founded").hits) == ["luftwerk"]


def test_the_lexical_score_finds_an_exact_code(empty_index):
    empty_index.add(
        [{"id": n, "text": f"Spare part ZX{n}7Q is in stock."} for n in range(100, 160)]
    )
    found = [Searcher(empty_index, 1).search(f"ZX{n}7Q").hits[0].id for n in range(100, 160)]
    assert found == [str(n) for n in range(100, 160)]


@pytest.mark.parametrize("query", ['title:"x AND (', "'; DROP TABLE passages;--", "the", "\ud83d?"])
def test_a_query_is_only_text(index, query):
    assert len(Searcher(index, 2).search(query).hits) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"k": 10**9}, "limit is 1,000"),
        ({"repeats": "never"}, "'hide-read'"),
        ({"query_format": "i7"}, "'history'"),
        ({"context_weight": -1}, "context_weight"),
        ({"lexical_weight": float("nan")}, "lexical_weight"),
        ({"filter": {"n": {"$like": 1}}}, r"\$like"),
    ],
)
def test_bad_options_are_named(index, options, message):
    with pytest.raises(IterError, match=message):
        Searcher(index, **options)


@pytest.mark.parametrize(
    ("query", "message"), [(" ", "empty"), ("x" * 20_001, "limit"), (7, "text")]
)
def test_a_bad_query_leaves_no_history(index, query, message):
    with Searcher(index).session(QUESTION) as session, pytest.raises(IterError, match=message):
        session.search(query)
    assert session.trajectory.turns == []


def test_missing_reasoning_is_mentioned_once(index):
    with Searcher(index, query_format="history+reasoning").session(QUESTION) as session:
        session.search("one")
        with pytest.warns(UserWarning, match="reasoning=") as caught:
            results = [session.search(query) for query in ("two", "three")]
    assert len(caught) == 1
    assert "Current Reasoning: <empty>" in results[0].encoded_query


def test_shown_passages_are_recognised_through_escapes_and_shared_headers():
    header = "Confidential. For internal use only, not to be passed on.\n"
    passages = [Passage(id=str(n), text=f'{header}Café "{n}" <b> opens.') for n in range(3)]
    escaped = ascii([passages[2].text]).replace("\\xe9", "\\u00e9")
    assert ids(passages_shown(escaped, passages)) == ["2"]
    assert ids(passages_shown(header * 2, passages)) == ["0", "1"]
    assert passages_shown("Nothing of the kind.", passages) == []
