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
_MOST_PAGES_A_BOOKMARK = 4
"""With bookmarks as close as this, they are all the headings that there are."""
_NO_HEADING = re.compile(
    r"""
      ^[a-z(\u2022] | [,;]$ | ^(?:\S+\ ){2,}\S+:$  # a part of a sentence
    | [=<>\u2200-\u22ff]                          # a formula
    | ___ | ^\w+:\                                # a field of a form
    | ^(?:Fig(?:ure|\.)|Table)\ \d                # a caption
    """,
    re.VERBOSE,
)
_WIDEST_GAP = 6
"""Between two paragraphs, as a multiple of their size. A wider one may hold a drawn heading."""
_SENTENCE = re.compile(r"^(?:\S+ ){6,}\S+\.$")
_WORD = re.compile(r"[^\W\d_]{3}|[\u2e80-\ud7ff]")
_NUMBERING = re.compile(r"\d{1,2}((?:\.\d{1,2})*)\.? ")
_NUMBERED_PART = re.compile(
    r"((?:[A-Z][A-Za-z]+ +)?)(\d{1,2}(?:\.\d{1,2})*)\b[-.:\u2013\u2014 ]+[A-Z]"
)
"""A label, if any, and a number, as in "Note 14 - Goodwill" and "8.3 Prices"."""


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
    page: int
    last_page: float
    lines: int
    opens_page: bool = False

    @property
    def is_bookmarked(self) -> bool:
        return self.rank[0] == 0

    def surely_holds(self, other: Heading) -> bool:
        """Whether more than the order of bold, italic and capitals says that `other` is inside."""
        if self.is_bookmarked:
            return True
        own, others = _number_of(self.text), _number_of(other.text)
        if own and others and own.label == others.label:
            return others.number[: len(own.number)] == own.number
        is_larger = self.rank[1] < other.rank[1]
        # What opens a page may open another document in the same file.
        return (is_larger and not other.opens_page) or self.page == other.page


class _Number(NamedTuple):
    label: str
    number: tuple[int, ...]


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
        self._has_all_bookmarks = len(pages) < _MOST_PAGES_A_BOOKMARK * (len(bookmarks) - 1)
        self._bookmarks = defaultdict[int, list[Bookmark]](list)
        for bookmark in bookmarks:
            self._bookmarks[bookmark.page].append(bookmark)
        self._open: list[Heading] = []
        self._page = 0
        self._marked: dict[int, Heading] = {}
        self._margins = (0.0, 0.0)
        self._column_edges: set[float] = set()

    @property
    def path(self) -> list[str]:
        """The nearest heading, after those that surely hold it."""
        path = self._open[-1:]
        for heading in reversed(self._open[:-1]):
            if heading.surely_holds(path[0]):
                path.insert(0, heading)
        return [heading.text for heading in path]

    def turn_to(self, number: int, lines: Sequence[Line]) -> None:
        self._page = number
        self._open = [heading for heading in self._open if heading.last_page >= number]
        self._marked = {}
        if lines:
            self._margins = (min(line.left for line in lines), max(line.right for line in lines))
        long_lines = (line for line in lines if line.text.count(" ") > 4)
        self._column_edges = {self._margins[0], *(line.left for line in long_lines)}
        for bookmark in self._bookmarks.get(number, ()):
            rank = (0, bookmark.level)
            places = (
                place for place in _places_of(bookmark.title, lines) if place[0] not in self._marked
            )
            if place := max(places, key=lambda place: _weight_of(lines[place[0]]), default=None):
                text = " ".join(line.text for line in lines[place[0] :][: place[1]])
                self._marked[place[0]] = Heading(text, rank, number, float("inf"), place[1])
            else:  # its section starts somewhere here
                self._end_from(rank)

    def heading_at(self, at: int, lines: Sequence[Line], end: int) -> Heading | None:
        """The heading that starts in this line. It may take the lines up to `end`."""
        if at in self._marked:
            return self._marked[at]
        if self._has_all_bookmarks:
            return None
        line = lines[at]
        is_stressed = line.emphasis > self._body_emphasis and line.size >= _SMALLEST * self._body
        is_centred = self._is_centred(line)
        is_plain_title = is_centred and line.size >= self._body and _is_capitalised(line.text)
        if not (is_stressed or is_plain_title or line.size >= _LARGER * self._body):
            return None
        is_on_cover = self._has_cover and self._page == 0
        starts_column = any(abs(line.left - edge) < 3 * line.size for edge in self._column_edges)
        if at and _is_in_a_sentence(lines[at - 1], line):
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
        goes_on = (
            stop < len(lines)
            and lines[stop].text[0].islower()
            and follows(lines[stop - 1], lines[stop])
        )
        if goes_on or _NO_HEADING.search(text) or not _WORD.search(text):
            return None
        is_too_long = (
            stop - at > _MOST_LINES
            or len(text) > 1.5 * LONGEST_HEADING
            or len(line.text) > LONGEST_HEADING
        )
        is_placed = not is_on_cover if is_centred else starts_column
        if not is_placed and stop == end < len(lines):
            return None  # it names a column of the table below
        if is_too_long or not is_placed or _SENTENCE.search(text):
            self.end_like(line)
            return None
        numbering = _NUMBERING.match(text)
        # A cover's lines, and a table's caption, say nothing of the pages that follow.
        is_caption = is_centred and stop == end < len(lines)
        is_passing = (is_on_cover or is_caption) and not numbering
        last_page = self._page if is_passing else self._page + _PAGES_HELD
        return Heading(
            text, self._rank_of(line), self._page, last_page, stop - at, opens_page=at < _MOST_LINES
        )

    def end_like(self, line: Line) -> None:
        """A line that may or may not be a heading ends those that are set in the same way."""
        rank = self._rank_of(line)
        if any(heading.rank[:4] == rank[:4] for heading in self._open):
            self._end_from(rank[:4])

    def end_at_gap(self, above: Line, line: Line) -> None:
        is_wide = above.bottom - line.bottom > _WIDEST_GAP * line.size
        if is_wide and above.text.endswith(".") and self._open and not self._open[-1].is_bookmarked:
            self._open.pop()

    def _rank_of(self, line: Line) -> tuple[float, ...]:
        numbering = _NUMBERING.match(line.text)
        return (
            1,
            -round(line.size),
            0 if self._is_centred(line) else 1,
            -line.emphasis,
            numbering[1].count(".") if numbering else 0,
            0 if line.text.isupper() else 1,
        )

    def end_parts_before(self, opening: str) -> None:
        """A paragraph that opens with "8.3" ends "8.1", even if it is not set as a heading."""
        if (started := _number_of(opening)) is None:
            return
        for at, heading in enumerate(self._open):
            own = None if heading.is_bookmarked else _number_of(heading.text)
            if (
                own
                and own.label == started.label
                and started.number[: len(own.number)] > own.number
            ):
                del self._open[at:]
                return

    def enter(self, heading: Heading, *, is_under_another: bool) -> None:
        """One that stands right under another heading is a part of that."""
        if not is_under_another or heading.is_bookmarked:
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


def _is_in_a_sentence(above: Line, line: Line) -> bool:
    is_unfinished = above.text[-1] not in ".:!?)\u201d" and is_prose(above)
    return is_unfinished and follows(above, line) and line.size <= above.size


def _number_of(text: str) -> _Number | None:
    found = _NUMBERED_PART.match(" ".join(text.split()))
    if found is None:
        return None
    return _Number(found[1].strip().lower(), tuple(map(int, found[2].split("."))))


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
