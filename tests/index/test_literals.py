"""What narrows `find` on a cluster never rules out a line that matches."""

import pytest
import regex
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from iter_plugins.index.literals import AnyOf, needs_of

PARTS = [*"abc.|()?*+^$ ", "ab", "{2}", "{0,1}", "[ab]", "(?:", "(?=", "(?!", r"\b", r"\x61", r"\."]


def holds(text, needs):
    return all(
        need in text
        if isinstance(need, str)
        else any(holds(text, way) for way in need.alternatives)
        for need in needs
    )


@settings(derandomize=True, max_examples=1_000, deadline=None)
@given(st.lists(st.sampled_from(PARTS), max_size=7).map("".join), st.lists(st.text("abc. ")))
def test_every_match_holds_what_is_needed(expression, texts):
    try:
        pattern = regex.compile(expression)
    except regex.error:
        assume(False)
    for text in filter(pattern.search, [*texts, "", "a", "b", "ab", "aa", "c"]):
        assert holds(text, needs_of(expression))


@pytest.mark.parametrize(
    ("expression", "needs"),
    [
        (r"(?im)total[ \t]+assets?", ["total", "asset"]),
        (r"\b(cat|dog)s\.", [AnyOf([["cat"], ["dog"]]), "s."]),
        (r"(?<!un)paid \p{L}+", ["paid "]),
        (r"rare|\d+", []),
        (r"\x41bc", []),
    ],
)
def test_what_is_needed(expression, needs):
    assert needs_of(expression) == needs
