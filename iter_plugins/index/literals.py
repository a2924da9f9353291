"""The plain text that every match of a regular expression holds, by which a search is narrowed."""

from __future__ import annotations

import re
from typing import NamedTuple

from iter_plugins.index.patterns import items_of

_SPECIAL = ".^$*+?{}[]()|\\"
_GROUP = re.compile(r"\((?:\?[ims]*:|\?P?<\w+>|(?!\?))(.*)\)", re.DOTALL)
_REPETITION = re.compile(r"[*+?]|\{[\d, ]+\}")
_AT_LEAST_ONCE = re.compile(r"\+|\{ *0*[1-9].*")
_NOT_UNDERSTOOD = re.compile(
    r"\\[\dxuUNgk]|\\[pP](?!\{)|\(\?[a-z-]*[xV#]|\[[^\]]*\[|\{(?![\d, ]+\})"
)
"""Syntax whose letters do not stand for themselves."""


class AnyOf(NamedTuple):
    alternatives: list[Needs]


Needs = list[str | AnyOf]
"""A match holds all of these. If there are none, it may be anything."""


def needs_of(expression: str) -> Needs:
    if _NOT_UNDERSTOOD.search(re.sub(r"\\[pP]\{[^}]*\}", r"\\w", expression)):
        return []
    return _needs(expression)


def _needs(expression: str) -> Needs:
    alternatives: list[list[str]] = [[]]
    for item in items_of(expression):
        if item == "|":
            alternatives.append([])
        else:
            alternatives[-1].append(item)
    each = list(map(_needs_of_sequence, alternatives))
    if len(each) == 1:
        return each[0]
    return [AnyOf(each)] if all(each) else []


def _needs_of_sequence(items: list[str]) -> Needs:
    needs: Needs = []
    literal = ""
    for at, item in enumerate(items):
        repetitions = []
        for following in items[at + 1 :]:
            if not _REPETITION.fullmatch(following):
                break
            repetitions.append(following)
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
    """The one character that the item stands for. Empty if it is anything else."""
    if len(item) == 1:
        return "" if item in _SPECIAL else item
    is_escaped = len(item) == 2 and item[0] == "\\" and item[1] in f"{_SPECIAL} -/#&~"
    return item[1] if is_escaped else ""
