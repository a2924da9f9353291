"""The list of sources at the end of a report, to which its `[1]` and `[2]` refer."""

from __future__ import annotations

import re
from dataclasses import dataclass

HEADING = re.compile(
    r"(?im)^[^\w\n]*(?:sources?|references?|citations?|bibliography|works cited)"
    r"(?: (?:list|used|cited|consulted))?[^\w\n]*(?::|$)"
)
"""Matches a heading such as "Sources:" or "## References"."""
_ENTRY = re.compile(
    r"[ \t]*(?:[-*] +)?\**(?:\\?\[\^?(?P<bracketed>\d{1,3})\\?\]:?|(?P<plain>\d{1,3})[.)])\**[ \t]+"
)
"""Matches the number that opens an entry, such as "[1] " or "1. "."""
_BULLET_WITH_URL = re.compile(r"[-*\u2022] +(?=.*https?://)")
# A long entry goes on in an indented line, or has its address on a line of its own.
_CONTINUATION = re.compile(r"[ \t]+\S|\W*(?:URL: *)?<?https?://")
_NUMBERS = re.compile(r"\^?(\d{1,3})(?: *[-\u2013] *(\d{1,3}))?")


@dataclass(frozen=True)
class SourceList:
    """Where an answer's list of sources and its entries are, in characters."""

    start: int
    """Where its heading starts."""
    end: int
    entries: dict[str, tuple[int, int]]
    """The span of each entry's text, by its number."""
    is_bracketed: bool
    """Whether its numbers are written as the text cites them, and so cannot be documents' ids."""


def source_list_in(answer: str) -> SourceList | None:
    """Return the list under the last heading for sources, or else closing lines with "[1]".

    Returns None if there is neither, or if the answer is nothing but such lines.
    """
    if headings := list(HEADING.finditer(answer)):
        heading = headings[-1]
        if found := _list_at(answer, heading.start(), heading.end()):
            return found
    start = len(answer)
    for line in reversed(answer.splitlines(keepends=True)):
        entry = _ENTRY.match(line)
        if line.strip() and not (entry and entry["bracketed"]):
            break
        start -= len(line)
    return _list_at(answer, start, start) if answer[:start].strip() else None


def numbers_in(cited: str) -> list[str]:
    """Return the numbers of "1", "1, 2" or "1-3" (all three), or none for any other text."""
    numbers: list[str] = []
    for part in re.split(r" *[,;] *", cited.strip()):
        found = _NUMBERS.fullmatch(part)
        if found is None:
            return []
        first = int(found[1])
        last = int(found[2] or first)
        numbers += map(str, range(first, last + 1))
    return numbers


def _list_at(answer: str, start: int, first_line: int) -> SourceList | None:
    """Return the list whose heading is at `start` and entries from `first_line`, or None."""
    entries: dict[str, tuple[int, int]] = {}
    number = ""
    is_bracketed = False
    at = first_line
    end = first_line
    for line in answer[first_line:].splitlines(keepends=True):
        line_end = at + len(line.rstrip())
        if entry := _ENTRY.match(line):
            number = str(int(entry["bracketed"] or entry["plain"]))
            if number in entries:
                break
            entries[number] = (at + entry.end(), line_end)
            is_bracketed = bool(entry["bracketed"])
            end = line_end
        elif not is_bracketed and (entry := _BULLET_WITH_URL.match(line)):
            number = f"unnumbered {len(entries)}"
            entries[number] = (at + entry.end(), line_end)
            end = line_end
        elif number and _CONTINUATION.match(line):
            entries[number] = (entries[number][0], line_end)
            end = line_end
        elif re.search(r"\w", line):
            break
        at += len(line)
    return SourceList(start, end, entries, is_bracketed) if entries else None
