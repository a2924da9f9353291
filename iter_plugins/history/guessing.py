"""Guessing from a tool's text which passages it showed.

Only for results without a record: those of the user's own tools, ours in a checkpoint of release
0.1, and ours after something has cut the text or dropped the record.
"""

from __future__ import annotations

import html
import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import TypeVar

from iter_plugins.core.passages import Hit, Part, Passage, locations_in

_Shown = TypeVar("_Shown", bound=Passage)
ERROR_PREFIX = "Error: "
# In letters and digits. A passage that the call is known to have returned needs less proof.
_START_IF_RETURNED = 32
_START_IF_UNKNOWN = 80
_COMPARED = 2_000
_MOST_PLACES = 64
_CODE_POINT = re.compile(r"\\+u([0-9a-fA-F]{4})")
_NOT_WORDS = re.compile(r"\\+(?:[nrt]|x[0-9a-f]{2})|[^\w\\]+|[\\_]")
# A heading opens a block. Text that only looks like one comes right under its own heading.
_HEADING = re.compile(r"(?:\A|\n\n)\[docid: (.+)")
_RESULTS_FOR = re.compile(r'^Results for ("(?:[^"\\\x00-\x1f]|\\["\\bfnrt])*"):$', re.MULTILINE)


def passages_shown(output: str, returned: Sequence[_Shown]) -> list[_Shown]:
    """Of the passages that a call returned, those whose text, id or URL is in its output."""
    if headed := set(ids_in(output)).intersection(passage.id for passage in returned):
        return [passage for passage in returned if passage.id in headed]
    quoted = _quoted_in(output, returned, _START_IF_RETURNED)
    # A URL that stands beside one passage's text says nothing of its other passages.
    explained = {name for p in returned if p.id in quoted for name in _names_of(p)}
    return [
        passage
        for passage in returned
        if passage.id in quoted
        or any(_is_named(name, output) for name in _names_of(passage) if name not in explained)
    ]


def ids_quoted(output: str, candidates: Sequence[Passage]) -> set[str]:
    """Of passages that a call may never have returned, those that its output clearly quotes."""
    return _quoted_in(output, candidates, _START_IF_UNKNOWN)


def ids_in(output: str) -> list[str]:
    """The ids in the headings of one of our tools."""
    return [found for line in _HEADING.findall(output) if (found := _id_opening(line))]


def blocks_in(output: str) -> list[tuple[Hit, str, str]]:
    """The same as hits, each with the rest of its heading and the text under that."""
    parts = _HEADING.split(output)
    blocks = zip(map(_id_opening, parts[1::2]), parts[1::2], parts[2::2], strict=True)
    return [
        (as_hits([name])[0], line[len(name) + 2 :], text.strip())
        for name, line, text in blocks
        if name
    ]


def as_hits(ids: Sequence[str]) -> list[Hit]:
    """One that is numbered like a piece is taken for one."""
    pieces = {found: re.fullmatch(r"(.+)#\d+", found) for found in ids}
    return [
        Hit(id=key, text="", part=Part(document=m[1]) if m else None) for key, m in pieces.items()
    ]


def lists(output: str, passage_id: str) -> bool:
    """Whether one of our tools gave the id as a hit or in a list."""
    in_list = rf"(?:\n- |folded: |seen: |, ){re.escape(passage_id)}(?:[:,\n]| \(|$)"
    return passage_id in ids_in(output) or bool(re.search(in_list, output))


def queries_answered_in(output: str) -> list[str]:
    return [json.loads(quoted) for quoted in _RESULTS_FOR.findall(output)]


def _id_opening(line: str) -> str:
    """An id may hold brackets itself, as `Q3 [draft] v2.md` does."""
    ids = [line[: end.start()] for end in re.finditer(r"\](?= |$)", line)]
    balanced = [one for one in ids if one.count("[") <= one.count("]")]
    return next(iter(balanced or ids), "")


def _names_of(passage: Passage) -> list[str]:
    return list(filter(None, [passage.id, *locations_in(passage.metadata)]))


def _is_named(name: str, output: str) -> bool:
    if name not in output:
        return False
    pattern = rf"(?<![\w/#-]){re.escape(name)}(?![\w#-]|[./]\w)"
    if name.isalpha() or (name.isdigit() and len(name) < 6):
        # A plain word or a small number is an id only where it is marked as one.
        pattern = rf"""(?:[\[("']|(?i:id|source)s?[:=]? ?|^(?:- )?(?=\w+(?::|$))){pattern}"""
    return re.search(pattern, output, re.MULTILINE) is not None


def _quoted_in(output: str, passages: Sequence[Passage], least: int) -> set[str]:
    """The ids of the passages whose text starts somewhere in the output.

    Passages may share their first words, so each place goes to the one that follows it furthest,
    and to the best ranked of equals.
    """
    output = _letters_and_digits(output)
    claims: dict[int, tuple[int, str]] = {}
    for passage in passages:
        text = _letters_and_digits(passage.text[:_COMPARED] or passage.title)
        free = [
            (length, -at)
            for at, length in _matches(text, output, least)
            if length > claims.get(at, (0, ""))[0]
        ]
        if free:
            length, at = max(free)
            claims[-at] = (length, passage.id)
    return {passage_id for _, passage_id in claims.values()}


def _matches(text: str, output: str, least: int) -> Iterator[tuple[int, int]]:
    """Where the text starts in the output, and for how long it is followed."""
    at = 0
    for _ in range(_MOST_PLACES if text else 0):
        if (at := output.find(text[:least], at)) < 0:
            return
        length = _common_length(text, output[at : at + len(text)])
        yield at, length
        at += max(1, length - least)


def _common_length(one: str, other: str) -> int:
    return bisect_left(range(len(one)), True, key=lambda n: not other.startswith(one[: n + 1]))


def _letters_and_digits(text: str) -> str:
    """Text without what a tool's formatting changes: spacing, quotes, JSON and HTML escapes."""
    text = _CODE_POINT.sub(lambda match: chr(int(match[1], 16)), html.unescape(text))
    return _NOT_WORDS.sub("", text).lower()
