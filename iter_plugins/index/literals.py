"""The plain text that every match of a regular expression holds, by which a search is narrowed."""

from __future__ import annotations

import re
from itertools import takewhile
from typing import NamedTuple

from iter_plugins.index.patterns import alternatives_of

_SPECIAL = ".^$*+?{}[]()|\\"
"""The characters that do not stand for themselves in a regular expression."""
_GROUP = re.compile(r"\((?:\?[ims]*:|\?P?<\w+>|(?!\?))(.*)\)", re.DOTALL)
"""Matches a group that is no look-around, and captures its contents."""
_REPETITION = re.compile(r"[*+?]|\{[\d, ]+\}")
_AT_LEAST_ONCE = re.compile(r"\+|\{ *0*[1-9].*")
_NOT_UNDERSTOOD = re.compile(
    r"\\[\dxuUNgk]|\\[pP](?!\{)|\(\?[a-z-]*[xV#]|\[[^\]]*\[|\{(?![\d, ]+\})"
)
"""Syntax whose letters do not stand for themselves."""


class AnyOf(NamedTuple):
    """A need that is met if any one of its alternatives is."""

    alternatives: list[Needs]


Needs = list[str | AnyOf]
"""A match holds all of these. If there are none, it may be anything."""


def needs_of(expression: str) -> Needs:
    """Return the literal texts that every match of the expression must hold.

    The list is empty if there are none, or if the expression has syntax that is not understood.
    """
    if _NOT_UNDERSTOOD.search(re.sub(r"\\[pP]\{[^}]*\}", r"\\w", expression)):
        return []
    return _needs(expression)


def _needs(expression: str) -> Needs:
    """Return the needs of an expression whose syntax is understood."""
    needs = [_needs_of_sequence(items) for items in alternatives_of(expression)]
    if len(needs) == 1:
        return needs[0]
    return [AnyOf(needs)] if all(needs) else []


def _needs_of_sequence(items: list[str]) -> Needs:
    """Return the needs of one alternative, which is given as its tokens and groups."""
    needs: Needs = []
    literal = ""
    for at, item in enumerate(items):
        repetitions = list(takewhile(_REPETITION.fullmatch, items[at + 1 :]))
        is_needed = all(map(_AT_LEAST_ONCE.fullmatch, repetitions))
        character = _character_of(item) if is_needed else ""
        literal += character
        if literal and (repetitions or not character):
            needs.append(literal)
            literal = ""
        if is_needed and (group := _GROUP.fullmatch(item)):
            needs += _needs(group[1])
    return [*needs, literal] if literal else needs


def _character_of(item: str) -> str:
    """Return the one character that the item stands for, or "" if it is anything else."""
    if len(item) == 1:
        return "" if item in _SPECIAL else item
    is_escaped = len(item) == 2 and item[0] == "\\" and item[1] in f"{_SPECIAL} -/#&~"
    return item[1] if is_escaped else ""
