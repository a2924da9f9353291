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
"""From this multiple of the body's size, a line may be a heading by its size alone."""
_SMALLEST = 0.92
"""The smallest size of a bold or italic heading, as a multiple of the body's size."""
_MOST_LINES = 3
"""The most lines that one heading may take."""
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
"""The widest gap between paragraphs, in multiples of their size. More may be a drawn heading."""
_SENTENCE = re.compile(r"^(?:\S+ ){6,}\S+\.$")
_WORD = re.compile(r"[^\W\d_]{3}|[\u2e80-\ud7ff]")
_NUMBERING = re.compile(r"\d{1,2}((?:\.\d{1,2})*)\.? ")
_NUMBERED_PART = re.compile(
    r"((?:[A-Z][A-Za-z]+ +)?)(\d{1,2}(?:\.\d{1,2})*)\b[-.:\u2013\u2014 ]+[A-Z]"
)
"""A label, if any, and a number, as in "Note 14 - Goodwill" and "8.3 Prices"."""


class Bookmark(NamedTuple):
    page: int
    """The index of its page, from 0."""
    level: int
    title: str


@dataclass(frozen=True)
class Heading:
    text: str
    rank: tuple[float, ...]
    """A heading ends those whose rank is not lower."""
    page: int
    last_page: float
    """The index of the last page on which it may hold. Infinite for a bookmarked heading."""
    lines: int
    """How many lines it takes."""
    opens_page: bool = False

    @property
    def is_bookmarked(self) -> bool:
        """Whether one of the file's bookmarks names it, as opposed to its type alone."""
        return self.rank[0] == 0

    @property
    def is_front_matter(self) -> bool:
        """Whether it is on the first page, with neither a number nor a bookmark."""
        return self.page == 0 and not self.is_bookmarked and not _number_of(self.text)

    def surely_holds(self, other: Heading) -> bool:
        """Return whether more than bold, italic and capitals says that `other` is under it."""
        if self.is_bookmarked:
            return True
        own = _number_of(self.text)
        others = _number_of(other.text)
        if own and others and own.label == others.label:
            return others.number[: len(own.number)] == own.number
        is_larger = self.rank[1] < other.rank[1]
        # What opens a page may open another document in the same file.
        return (is_larger and not other.opens_page) or self.page == other.page


class _Number(NamedTuple):
    label: str
    number: tuple[int, ...]


class Outline:
    """Keeps track of the headings in force, as it is shown a document's pages in order."""

    def __init__(self, pages: Sequence[Sequence[Line]], bookmarks: Sequence[Bookmark]) -> None:
        """Work out the body's size and emphasis from the pages. No heading is open yet."""
        lines = [line for page in pages for line in page]
        # Tables and notes are often in smaller type, and may be most of the text.
        prose = [line for line in lines[:: len(lines) // 2_000 + 1] if is_prose(line)] or lines
        sizes: Counter[float] = Counter()
        for line in prose:
            sizes[line.size] += len(line.text)
        self._body_size = max(sizes, key=sizes.__getitem__, default=0)
        self._body_emphasis = median_low([line.emphasis for line in prose] or [Emphasis.NONE])
        self._has_cover = len(pages) > 2 * _PAGES_HELD
        self._has_all_bookmarks = len(pages) < _MOST_PAGES_A_BOOKMARK * (len(bookmarks) - 1)
        self._bookmarks: defaultdict[int, list[Bookmark]] = defaultdict(list)
        for bookmark in bookmarks:
            self._bookmarks[bookmark.page].append(bookmark)
        self._open: list[Heading] = []
        self._page = 0
        self._marked: dict[int, Heading] = {}
        self._margins = (0.0, 0.0)
        self._column_edges: set[float] = set()

    @property
    def path(self) -> list[str]:
        """The texts of the headings that surely hold the nearest one, and then of that one."""
        path = self._open[-1:]
        for heading in reversed(self._open[:-1]):
            if heading.surely_holds(path[0]):
                path.insert(0, heading)
        return [heading.text for heading in path]

    def turn_to(self, number: int, lines: Sequence[Line]) -> None:
        """Start the page with this index: end expired headings, and find its bookmarks' lines.

        A bookmark whose title is not on the page ends the open headings of its level and below.
        """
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
            if best := max(places, key=lambda place: _weight_of(lines[place[0]]), default=None):
                start, count = best
                text = " ".join(line.text for line in lines[start : start + count])
                self._marked[start] = Heading(text, rank, number, float("inf"), count)
            else:  # its section starts somewhere here
                self._end_from(rank)

    def heading_at(self, at: int, lines: Sequence[Line], end: int) -> Heading | None:
        """Return the heading that starts in line `at` and ends before line `end`, or None.

        Where bookmarks are close together, only they count, and a bookmarked heading may run past
        `end`. A line that only looks like a heading may end open headings that are set in the same
        way.
        """
        if at in self._marked:
            return self._marked[at]
        line = lines[at]
        if self._has_all_bookmarks or not self._stands_out(line) or self._continues(at, lines):
            return None
        stop = _end_of_run(at, lines, end)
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
        is_centred = self._is_centred(line)
        is_on_cover = self._has_cover and self._page == 0
        is_above_table = stop == end < len(lines)
        is_placed = not is_on_cover if is_centred else self._starts_column(line)
        if not is_placed and is_above_table:
            return None  # it names a column of that table
        if is_too_long or not is_placed or _SENTENCE.search(text):
            self.end_like(line)
            return None
        # A cover's lines, and a table's caption, say nothing of the pages that follow.
        is_caption = is_centred and is_above_table
        is_passing = (is_on_cover or is_caption) and not _NUMBERING.match(text)
        last_page = self._page if is_passing else self._page + _PAGES_HELD
        return Heading(
            text, self._rank_of(line), self._page, last_page, stop - at, opens_page=at < _MOST_LINES
        )

    def _stands_out(self, line: Line) -> bool:
        """Return whether the line is emphasised, larger than the body, or a centred title."""
        if line.emphasis > self._body_emphasis and line.size >= _SMALLEST * self._body_size:
            return True
        if line.size >= _LARGER * self._body_size:
            return True
        return (
            self._is_centred(line) and line.size >= self._body_size and _is_capitalised(line.text)
        )

    def _continues(self, at: int, lines: Sequence[Line]) -> bool:
        """Return whether the line continues the sentence or the run of like lines above it."""
        if at == 0:
            return False
        above = lines[at - 1]
        if _is_in_a_sentence(above, lines[at]):
            return True
        return _is_run_on(above, lines[at]) and at - 1 not in self._marked

    def _starts_column(self, line: Line) -> bool:
        """Return whether the line starts near the left margin or a column's left edge."""
        return any(abs(line.left - edge) < 3 * line.size for edge in self._column_edges)

    def end_like(self, line: Line) -> None:
        """End the headings that are set like this line, and those under them.

        The line itself may or may not be a heading.
        """
        rank = self._rank_of(line)
        if any(heading.rank[:4] == rank[:4] for heading in self._open):
            self._end_from(rank[:4])

    def end_at_gap(self, above: Line, line: Line) -> None:
        """End the nearest heading, unless it is bookmarked, at a wide gap after a sentence."""
        is_wide = above.bottom - line.bottom > _WIDEST_GAP * line.size
        if is_wide and above.text.endswith(".") and self._open and not self._open[-1].is_bookmarked:
            self._open.pop()

    def _rank_of(self, line: Line) -> tuple[float, ...]:
        """Return the rank of a heading that is set like this line. A lower rank is further out."""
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
        """End the numbered headings that a paragraph's opening supersedes, as "8.3" does "8.1"."""
        started = _number_of(opening)
        if started is None:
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
        """Open a heading, ending the open ones that are not further out.

        One that stands right under another heading is a part of that and ends none, unless it is
        bookmarked. A numbered one ends the first page's unnumbered ones, such as the authors.
        """
        if _NUMBERING.match(heading.text):
            self._open = [above for above in self._open if not above.is_front_matter]
        if not is_under_another or heading.is_bookmarked:
            self._end_from(heading.rank)
        self._open.append(heading)

    def _is_centred(self, line: Line) -> bool:
        """Return whether the line is clearly and about equally far from both margins."""
        before = line.left - self._margins[0]
        after = self._margins[1] - line.right
        return abs(before - after) < 2 * line.size < before

    def _end_from(self, rank: tuple[float, ...]) -> None:
        """End the first open heading whose rank is not lower, and all headings after it."""
        ended = (at for at, heading in enumerate(self._open) if heading.rank >= rank)
        del self._open[next(ended, len(self._open)) :]


def follows(above: Line, line: Line) -> bool:
    """Return whether the line is close enough below `above` to be in the same paragraph."""
    return 0 <= above.bottom - line.bottom < 1.45 * line.size


def _end_of_run(at: int, lines: Sequence[Line], end: int) -> int:
    """Return the index after the lines that run on from line `at`, which is at most `end`."""
    stop = at + 1
    while (
        stop < end
        and _is_run_on(lines[stop - 1], lines[stop])
        and not lines[stop].text.startswith("(")
    ):
        stop += 1
    return stop


def _is_run_on(above: Line, line: Line) -> bool:
    """Return whether the line follows `above` in the same size and emphasis."""
    return (above.size, above.emphasis) == (line.size, line.emphasis) and follows(above, line)


def _is_in_a_sentence(above: Line, line: Line) -> bool:
    """Return whether the line continues a sentence that `above` leaves unfinished."""
    is_unfinished = above.text[-1] not in ".:!?)\u201d" and is_prose(above)
    return is_unfinished and follows(above, line) and line.size <= above.size


def _number_of(text: str) -> _Number | None:
    """Return the label and number that the text opens with, as in "Note 14 - Goodwill", if any."""
    found = _NUMBERED_PART.match(" ".join(text.split()))
    if found is None:
        return None
    return _Number(found[1].strip().lower(), tuple(map(int, found[2].split("."))))


def _is_capitalised(text: str) -> bool:
    """Return whether the text has several long words, and each starts with a capital."""
    long_words = [word for word in text.split() if len(word) > 3]
    return len(long_words) > 1 and all(word[0].isupper() for word in long_words)


def _weight_of(line: Line) -> tuple[float, int]:
    """Return a key that is greater for a line in more prominent type."""
    return line.size, line.emphasis


def _places_of(title: str, lines: Sequence[Line]) -> Iterator[tuple[int, int]]:
    """Yield the first index and the length of each run of lines that spells the title.

    A number or a short label may stand before it.
    """
    wanted = _letters(title)
    texts = [_letters(line.text) for line in lines]
    for at, text in enumerate(texts):
        if not text or not wanted:
            continue
        longest_prefix = min(len(text), len("appendix") + 2) - 1
        for count in range(1, _MOST_LINES + 1):
            said = "".join(texts[at : at + count])
            if said.endswith(wanted) and len(said) - len(wanted) <= longest_prefix:
                yield at, count
                break


def _letters(text: str) -> str:
    """Return only the text's letters, normalised and in lower case."""
    return re.sub(r"[\W\d_]", "", unicodedata.normalize("NFKC", text)).lower()
