from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iter_plugins.core.passages import Hit
from iter_plugins.encoders.profiles import Profile, QueryFormat, built_in_profile
from iter_plugins.history.records import Search, Turn, Visit
from iter_plugins.ranking.formats import format_query
from iter_plugins.text.tokens import EstimatedTokens

TOKENS = EstimatedTokens()
TURNS = [
    Turn("1", searches=[Search("one", [Hit(id="a", text=""), Hit(id="b", text="")])]),
    Turn("2", searches=[Search("two", [Hit(id="c", text="")])]),
    Turn("3", visits=[Visit(id="a", text="Text\nA"), Visit(id="b", text="Text B")]),
]
REASONING = "It says\n  1998. Let me search again."
HEAD = "Main Question: Q\nCurrent Subquery: q\nPrevious Interactions:\nPrevious SubQuery 1: one\n"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("subquery", "q"),
        ("question", "Main Question: Q\nCurrent Subquery: q"),
        ("history", HEAD + "Previous SubQuery 2: two"),
        (
            "history+documents",
            HEAD + "Visited Documents: Text A ; Text B\n"
            "Previous SubQuery 2: two\nVisited Documents: <empty>",
        ),
        (
            "history+notes",
            HEAD + "Visited Document Notes: [docs_id:a] It says 1998. ; [docs_id:b] It says 1998.\n"
            "Previous SubQuery 2: two\nVisited Document Notes: <empty>",
        ),
        (
            "history+documents+notes",
            HEAD + "Visited Documents: Text A ; Text B\n"
            "Visited Document Notes: It says 1998. ; It says 1998.\n"
            "Previous SubQuery 2: two\nVisited Documents: <empty>\nVisited Document Notes: <empty>",
        ),
        (
            "history-first",
            "Main Question: Q\nPrevious Interactions:\nPrevious SubQuery 1: one\n"
            "Previous SubQuery 2: two\nCurrent Subquery: q",
        ),
        ("reasoning", f"Reasoning: {REASONING}\n\nQuery: q"),
        (
            "history+reasoning",
            "Main Question: Q\nCurrent Reasoning: It says 1998. Let me search again.\n"
            "Current Subquery: q\nPrevious Interactions:\n"
            "Previous SubQuery 1: one\nPrevious SubQuery 2: two",
        ),
    ],
)
def test_format_is_exact(name, expected):
    assert format_query(Profile(query_format=name), TOKENS, "q", "Q", REASONING, TURNS) == expected


WEB = "Instruct: Given a web search query, retrieve relevant passages that answer the query\nQuery:"


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (
            "ielabgroup/ITER-Qwen3-Embedding-4B",
            "Instruct: Given the main question, the agent's reasoning and the current sub-query it "
            "led to, and the sub-queries already tried in previous interactions, retrieve documents"
            " relevant to the current sub-query that provide NEW information not yet found.\n"
            "Query: Main Question: Q\nCurrent Reasoning: <empty>\nCurrent Subquery: q\n"
            "Previous Interactions: <empty>",
        ),
        (
            "Tevatron/AgentIR-4B",
            "Instruct: Given a user's reasoning followed by a web search query, retrieve relevant "
            "passages that answer the query while incorporating the user's reasoning\n"
            "Query:Reasoning: Empty\n\nQuery: q",
        ),
        ("Yuqi-Zhou/LRAT-Qwen3-Embedding-0.6B", WEB + "q"),
        ("Qwen/Qwen3-Embedding-8B", WEB + "q"),
        ("intfloat/multilingual-e5-large-instruct", WEB + " q"),
        ("intfloat/e5-small-v2", "query: q"),
    ],
)
def test_released_models_get_their_own_input(model, expected):
    assert format_query(built_in_profile(model), TOKENS, "q", "Q") == expected


def test_the_instruction_follows_an_overridden_format():
    profile = built_in_profile("ITER-Qwen3-Embedding-0.6B").changed(query_format="history")
    assert format_query(profile, TOKENS, "q", "Q").startswith(
        "Instruct: Given the main question, the current sub-query, and the sub-queries already "
        "tried in previous interactions, retrieve documents relevant to the current sub-query that "
        "provide NEW information not yet found.\nQuery: Main Question: Q\nCurrent Subquery: q\n"
    )


def test_truncation_takes_old_history_then_reasoning_then_question():
    turns = [Turn(str(n), searches=[Search(f"earlier-{n}", [])]) for n in range(9)]
    question, reasoning = "first " + "q " * 40 + "last", "old " + "r " * 40 + "new"

    def within(limit):
        profile = Profile(query_format="history+reasoning", query_tokens=limit)
        return format_query(profile, TOKENS, "sub", question, reasoning, turns)

    assert all(part in within(85) for part in (question, reasoning, "earlier-8"))
    assert "earlier-0" not in within(85)
    assert question in within(55)
    assert "new" in within(55)
    assert "old" not in within(55)
    assert "first" in within(30)
    assert "last" not in within(30)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(get_args(QueryFormat)), st.text(), st.text(), st.integers(30, 200))
def test_any_query_fits_and_keeps_its_subquery(name, question, reasoning, limit):
    profile = Profile(query_format=name, query_tokens=limit)
    text = format_query(profile, TOKENS, "needle", question * 9, reasoning * 9, TURNS * 5)
    assert "needle" in text
    assert TOKENS.count(text) <= limit
