"""The list of sources at the end of a report, to which its `[1]` and `[2]` refer."""

from __future__ import annotations

import re
from dataclasses import dataclass

HEADING = re.compile(
    r"(?im)^[^\w\n]*(?:sources?|references?|citations?|bibliography|works cited)"
    r"(?: (?:list|used|cited|consulted))?[^\w\n]*(?::|$)"
)
_ENTRY = re.compile(
    r"[ \t]*(?:[-*] +)?\**(?:\\?\[\^?(?P<bracketed>\d{1,3})\\?\]:?|(?P<plain>\d{1,3})[.)])\**[ \t]+"
)
_BULLET_WITH_URL = re.compile(r"[-*\u2022] +(?=.*https?://)")
# A long entry goes on in an indented line, or has its address on a line of its own.
_CONTINUATION = re.compile(r"[ \t]+\S|\W*(?:URL: *)?<?https?://")
_NUMBERS = re.compile(r"\^?(\d{1,3})(?: *[-\u2013] *(\d{1,3}))?")


@dataclass(frozen=True)
class SourceList:
    start: int
    """Where its heading starts."""
    end: int
    entries: dict[str, tuple[int, int]]
    """The span of each entry's text, by its number."""
    is_bracketed: bool
    """Its numbers are written as the text cites them, so they cannot be the ids of documents."""


def source_list_in(answer: str) -> SourceList | None:
    """The list under the last heading for sources, or else bracketed lines that end the answer."""
    for heading in list(HEADING.finditer(answer))[-1:]:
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
    """The numbers of "1", "1, 2" or "1-3". None, if the text is anything else."""
    numbers: list[str] = []
    for part in re.split(r" *[,;] *", cited.strip()):
        found = _NUMBERS.fullmatch(part)
        if found is None:
            return []
        numbers += map(str, range(int(found[1]), int(found[2] or found[1]) + 1))
    return numbers


def _list_at(answer: str, start: int, first_line: int) -> SourceList | None:
    entries: dict[str, tuple[int, int]] = {}
    number = ""
    is_bracketed = False
    at = end = first_line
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
