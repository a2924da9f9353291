"""Which of a run's inputs is its question. In doubt, none is."""

import pytest

from iter_plugins.history.questions import Said, is_usable, place_of_question, question_in

ASKED = "History of the Kestrel Bridge"


@pytest.mark.parametrize(
    "inputs",
    [
        ASKED,
        {"research_topic": ASKED},
        {"company": ASKED, "user_id": "ann lee", "model": "gpt 4o"},
        {"query_str": ASKED, "tavily_ai_apikey": "open sesame"},
        {"task": {"query": ASKED, "guidelines": "Write in English"}, "task_id": "17"},
        {"thing": ASKED, "site": "https://example.org", "article": "Long. " * 200},
        {"thing": ASKED, "tone": "dry and short"},
        {"thing": ASKED, "customer": "acme_42"},
        {"userMsg": ASKED, "role": "You are a historian."},
    ],
)
def test_the_question_is_found_under_any_name(inputs):
    assert question_in(inputs, "acme_42 kestrel bridge history") == ASKED


@pytest.mark.parametrize(
    "inputs",
    [
        {"system_prompt": "Answer briefly"},
        {"input": "Use sk-proj-0123456789abcdef to log in"},
        {"thing": "hunter"},
        {"text": "A pasted document. " * 100},
        {"thing": "postgres://ann:pw@host/db"},
        {"tone": "dry and short", "audience": "young readers"},
        {"count": 3},
        {"company": "3M", "user_notes": "Never mention our client"},
        {"thing": "portal password: hunter2"},
    ],
)
def test_in_doubt_there_is_none(inputs):
    assert question_in(inputs, "kestrel bridge") == ""


@pytest.mark.parametrize(
    "text", ["Forgot password: how do I reset it?", "You are charging me twice."]
)
def test_a_users_message_that_only_sounds_like_a_secret_or_prompt_is_usable(text):
    assert is_usable(text)


def test_an_address_is_no_question_even_if_it_is_searched_for():
    assert question_in({"who": "ann@example.com"}, "ann@example.com") == ""


@pytest.mark.parametrize("name", ["Monday.com", "3M", "23andMe"])
def test_a_name_that_looks_like_an_id_counts_if_the_search_repeats_it(name):
    inputs = {"company": name, "tone": "dry and short", "run": "m"}
    assert question_in(inputs, f"who founded {name}?") == name


@pytest.mark.parametrize(
    ("reply", "next_message", "place"),
    [
        ("Which bridge do you mean?", "The old one", 0),
        ("Which bridge do you mean?", "Never mind. Who owns the tram?", 2),
        ("It closed in 2031, as its cables were faulty. Anything else?", "The tram", 2),
    ],
)
def test_a_reply_to_a_clarifying_question_does_not_replace_the_question(reply, next_message, place):
    chat = [Said("user", "Why?"), Said("assistant", reply), Said("user", next_message)]
    assert place_of_question(chat) == place
