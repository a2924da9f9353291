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
"""How the output of one of our tools starts when the call has failed."""
_START_IF_RETURNED = 32
"""How many of its first letters and digits an output must quote of a passage that was returned."""
_START_IF_UNKNOWN = 80
"""The same for a passage that the call may not have returned, which needs more proof."""
_COMPARED = 2_000
"""How many of a passage's first characters are compared with the output."""
_MOST_PLACES = 64
"""The most places in an output at which one passage is tried."""
_CODE_POINT = re.compile(r"\\+u([0-9a-fA-F]{4})")
_NOT_WORDS = re.compile(r"\\+(?:[nrt]|x[0-9a-f]{2})|[^\w\\]+|[\\_]")
# A heading opens a block. Text that only looks like one comes right under its own heading.
_HEADING = re.compile(r"(?:\A|\n\n)\[docid: (.+)")
_RESULTS_FOR = re.compile(r'^Results for ("(?:[^"\\\x00-\x1f]|\\["\\bfnrt])*"):$', re.MULTILINE)


def passages_shown(output: str, returned: Sequence[_Shown]) -> list[_Shown]:
    """Return those of a call's passages whose text, id or URL is in its output.

    If the output has a `[docid: ...]` heading for any of them, only those with one count.
    """
    if headed := set(ids_in(output)).intersection(passage.id for passage in returned):
        return [passage for passage in returned if passage.id in headed]
    quoted = _quoted_in(output, returned, _START_IF_RETURNED)
    # A URL that stands beside one passage's text says nothing of its other passages.
    explained = {
        name for passage in returned if passage.id in quoted for name in _names_of(passage)
    }
    return [
        passage
        for passage in returned
        if passage.id in quoted
        or any(_is_named(name, output) for name in _names_of(passage) if name not in explained)
    ]


def ids_quoted(output: str, candidates: Sequence[Passage]) -> set[str]:
    """Return the ids that the output clearly quotes, of passages it may never have returned."""
    return _quoted_in(output, candidates, _START_IF_UNKNOWN)


def ids_in(output: str) -> list[str]:
    """Return the ids in the `[docid: ...]` headings of one of our tools' output."""
    return [found for line in _HEADING.findall(output) if (found := _id_opening(line))]


def blocks_in(output: str) -> list[tuple[Hit, str, str]]:
    """Return each `[docid: ...]` block as a hit, the rest of its heading, and its text."""
    parts = _HEADING.split(output)
    blocks = zip(map(_id_opening, parts[1::2]), parts[1::2], parts[2::2], strict=True)
    return [
        (as_hits([name])[0], line[len(name) + 2 :], text.strip())
        for name, line, text in blocks
        if name
    ]


def as_hits(ids: Sequence[str]) -> list[Hit]:
    """Return a hit without text for each distinct id. An id such as "a#3" is taken for a chunk."""
    hits = []
    for passage_id in dict.fromkeys(ids):
        chunk = re.fullmatch(r"(.+)#\d+", passage_id)
        hits.append(Hit(id=passage_id, text="", part=Part(document=chunk[1]) if chunk else None))
    return hits


def lists(output: str, passage_id: str) -> bool:
    """Return whether the output of one of our tools gives the id as a hit or in a list."""
    in_list = rf"(?:\n- |folded: |seen: |, ){re.escape(passage_id)}(?:[:,\n]| \(|$)"
    return passage_id in ids_in(output) or bool(re.search(in_list, output))


def queries_answered_in(output: str) -> list[str]:
    """Return the queries that the output names in its `Results for "...":` lines."""
    return [json.loads(quoted) for quoted in _RESULTS_FOR.findall(output)]


def _id_opening(line: str) -> str:
    """Return the id that opens the rest of a heading, up to its closing bracket, or "".

    An id may hold brackets itself, as `Q3 [draft] v2.md` does.
    """
    ids = [line[: end.start()] for end in re.finditer(r"\](?= |$)", line)]
    balanced = [name for name in ids if name.count("[") <= name.count("]")]
    return next(iter(balanced or ids), "")


def _names_of(passage: Passage) -> list[str]:
    """Return the passage's id, URLs and source."""
    return list(filter(None, [passage.id, *locations_in(passage.metadata)]))


def _is_named(name: str, output: str) -> bool:
    """Return whether the output holds the id or URL as such, and not as part of another."""
    if name not in output:
        return False
    pattern = rf"(?<![\w/#-]){re.escape(name)}(?![\w#-]|[./]\w)"
    if name.isalpha() or (name.isdigit() and len(name) < 6):
        # A plain word or a small number is an id only where it is marked as one.
        pattern = rf"""(?:[\[("']|(?i:id|source)s?[:=]? ?|^(?:- )?(?=\w+(?::|$))){pattern}"""
    return re.search(pattern, output, re.MULTILINE) is not None


def _quoted_in(output: str, passages: Sequence[Passage], least: int) -> set[str]:
    """Return the ids of the passages whose first `least` letters and digits are in the output.

    Passages may share their first words, so each place goes to the one that follows it furthest,
    and to the best ranked of equals. A passage without text is matched by its title.
    """
    output = _letters_and_digits(output)
    claims: dict[int, tuple[int, str]] = {}  # by place: the length matched, and the passage's id
    for passage in passages:
        text = _letters_and_digits(passage.text[:_COMPARED] or passage.title)
        free = {
            at: length
            for at, length in _matches(text, output, least)
            if at not in claims or length > claims[at][0]
        }
        if free:
            best = max(free, key=free.__getitem__)  # the first of the longest
            claims[best] = (free[best], passage.id)
    return {passage_id for _, passage_id in claims.values()}


def _matches(text: str, output: str, least: int) -> Iterator[tuple[int, int]]:
    """Yield each place where the text starts in the output, and how many characters match there."""
    if not text:
        return
    at = 0
    for _ in range(_MOST_PLACES):
        at = output.find(text[:least], at)
        if at < 0:
            return
        length = _common_length(text, output[at : at + len(text)])
        yield at, length
        at += max(1, length - least)


def _common_length(text: str, other: str) -> int:
    """Return the length of the two texts' common prefix."""
    return bisect_left(range(len(text)), True, key=lambda at: not other.startswith(text[: at + 1]))


def _letters_and_digits(text: str) -> str:
    """Return the text in lower case, without spacing, punctuation, and JSON or HTML escapes."""
    text = _CODE_POINT.sub(lambda match: chr(int(match[1], 16)), html.unescape(text))
    return _NOT_WORDS.sub("", text).lower()
