"""Which lines of a PDF are headings, and how far each holds. A wrong label is worse than none."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

from iter_plugins.ingest.pdf.lines import LONGEST_HEADING, Emphasis, Line
from iter_plugins.ingest.pdf.tables import is_prose

_LARGER = 1.15
_SMALLEST = 0.92
"""As a multiple of the body's size, as is the one above."""
_MOST_LINES = 3
_PAGES_HELD = 3
"""Type alone does not say where a chapter ends, so a heading holds for only so many more pages."""
_NO_HEADING = re.compile(
    r"^[a-z(\u2022]|[,;]$|^(?:\S+ ){6,}\S+\.$|^(?:\S+ ){2,}\S+:$|^[\W\d]*\w?[\W\d]*$"
)
_NUMBERING = re.compile(r"\d{1,2}((?:\.\d{1,2})*)\.? ")


class Bookmark(NamedTuple):
    page: int
    """From 0."""
    level: int
    title: str


@dataclass(frozen=True)
class Heading:
    text: str
    rank: tuple[float, ...]
    """A heading ends those whose rank is not lower."""
    last_page: float
    lines: int


class Outline:
    """Is shown a document's pages in order, and knows the headings in force."""

    def __init__(self, pages: Sequence[Sequence[Line]], bookmarks: Sequence[Bookmark]) -> None:
        lines = [line for page in pages for line in page]
        # Tables and notes are often in smaller type, and may be most of the text.
        prose = [line for line in lines[:: len(lines) // 2_000 + 1] if is_prose(line)] or lines
        sizes = Counter[float]()
        for line in prose:
            sizes[line.size] += len(line.text)
        self._body = max(sizes, key=sizes.__getitem__, default=0)
        self._body_emphasis = median_low([line.emphasis for line in prose] or [Emphasis.NONE])
        self._has_cover = len(pages) > 2 * _PAGES_HELD
        self._bookmarks = defaultdict[int, list[Bookmark]](list)
        for bookmark in bookmarks:
            self._bookmarks[bookmark.page].append(bookmark)
        self._open: list[Heading] = []
        self._page = 0
        self._marked: dict[int, Heading] = {}
        self._margins = (0.0, 0.0)

    @property
    def path(self) -> list[str]:
        return [heading.text for heading in self._open]

    def turn_to(self, number: int, lines: Sequence[Line]) -> None:
        self._page = number
        self._open = [heading for heading in self._open if heading.last_page >= number]
        self._marked = {}
        if lines:
            self._margins = (min(line.left for line in lines), max(line.right for line in lines))
        for bookmark in self._bookmarks.get(number, ()):
            rank = (0, bookmark.level)
            places = (
                place for place in _places_of(bookmark.title, lines) if place[0] not in self._marked
            )
            if place := max(places, key=lambda place: _weight_of(lines[place[0]]), default=None):
                text = " ".join(line.text for line in lines[place[0] :][: place[1]])
                self._marked[place[0]] = Heading(text, rank, float("inf"), place[1])
            else:  # its section starts somewhere here
                self._end_from(rank)

    def heading_at(self, at: int, lines: Sequence[Line], end: int) -> Heading | None:
        """The heading that starts in this line. It may take the lines up to `end`."""
        if at in self._marked:
            return self._marked[at]
        line = lines[at]
        is_stressed = line.emphasis > self._body_emphasis and line.size >= _SMALLEST * self._body
        is_centred = self._is_centred(line)
        is_plain_title = is_centred and line.size >= self._body and _is_capitalised(line.text)
        if not (is_stressed or is_plain_title or line.size >= _LARGER * self._body):
            return None
        if at and _is_run_on(lines[at - 1], line) and at - 1 not in self._marked:
            return None
        stop = at + 1
        while (
            stop < end
            and _is_run_on(lines[stop - 1], lines[stop])
            and not lines[stop].text.startswith("(")
        ):
            stop += 1
        text = " ".join(own.text for own in lines[at:stop])
        is_too_long = stop - at > _MOST_LINES or len(text) > 1.5 * LONGEST_HEADING
        goes_on = (
            stop < len(lines)
            and lines[stop].text[0].islower()
            and follows(lines[stop - 1], lines[stop])
        )
        if is_too_long or goes_on or len(line.text) > LONGEST_HEADING or _NO_HEADING.search(text):
            return None
        numbering = _NUMBERING.match(text)
        rank = (
            1,
            -round(line.size),
            0 if is_centred else 1,
            -line.emphasis,
            numbering[1].count(".") if numbering else 0,
            0 if text.isupper() else 1,
        )
        is_on_cover = self._has_cover and self._page == 0
        return Heading(
            text, rank, self._page if is_on_cover else self._page + _PAGES_HELD, stop - at
        )

    def enter(self, heading: Heading, *, is_under_another: bool) -> None:
        """One that stands right under another heading is a part of that."""
        if not is_under_another or heading.rank[0] == 0:
            self._end_from(heading.rank)
        self._open.append(heading)

    def _is_centred(self, line: Line) -> bool:
        before = line.left - self._margins[0]
        after = self._margins[1] - line.right
        return abs(before - after) < 2 * line.size < before

    def _end_from(self, rank: tuple[float, ...]) -> None:
        ended = (at for at, heading in enumerate(self._open) if heading.rank >= rank)
        del self._open[next(ended, len(self._open)) :]


def follows(above: Line, line: Line) -> bool:
    """Whether the line is the next of the same paragraph."""
    return 0 <= above.bottom - line.bottom < 1.45 * line.size


def _is_run_on(above: Line, line: Line) -> bool:
    return (above.size, above.emphasis) == (line.size, line.emphasis) and follows(above, line)


def _is_capitalised(text: str) -> bool:
    long_words = [word for word in text.split() if len(word) > 3]
    return len(long_words) > 1 and all(word[0].isupper() for word in long_words)


def _weight_of(line: Line) -> tuple[float, int]:
    return line.size, line.emphasis


def _places_of(title: str, lines: Sequence[Line]) -> Iterator[tuple[int, int]]:
    """Where lines say the title, with or without a number before it: the first, and how many."""
    wanted = _letters(title)
    texts = [_letters(line.text) for line in lines]
    for at, text in enumerate(texts):
        for count in range(1, _MOST_LINES + 1) if text and wanted else ():
            said = "".join(texts[at : at + count])
            if said.endswith(wanted) and len(said) - len(wanted) < min(
                len(text), len("appendix") + 2
            ):
                yield at, count
                break


def _letters(text: str) -> str:
    return re.sub(r"[\W\d_]", "", unicodedata.normalize("NFKC", text)).lower()
