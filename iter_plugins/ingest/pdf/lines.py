"""A PDF page as lines in reading order, each with its place and its type."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import groupby
from typing import Any

from pypdfium2 import raw

LONGEST_HEADING = 120
"""The most characters in a line that may be a heading."""
_LINE = re.compile(r"\S(?:[^\r\n]*\S)?")
_RIGHT_TO_LEFT = re.compile(r"[\u05d0-\u05ea\u0621-\u064a\u066e-\u06d3]{2,}")
_FIGURES = re.compile(r"\d[-\u2212.,\d]*\d")
_LEADER = re.compile(r"(?:\. ?){8,}")
# FPDFText_GetFontWeight gives 0 for many fonts. The last names are TeX's and Ghostscript's.
_BOLD_FONT = re.compile(rb"(?i)bold|black|heavy|demi|-bd|cmbx|sfbx|-medi(?:ital)?$")
_ITALIC_FONT = re.compile(rb"(?i)ital|oblique|-it$|cmti")
_MANY_WORDS = re.compile(r"(?:\b[^\W\d_]++\W++){7}")
_SPACE = re.compile(r"(?<=\S) ++(?=\S)")
_WIDEST_SPACE = 1.7
"""The widest space within a column, in multiples of the type's size, with the letter before it."""
_SHORTEST_OF_TWO_COLUMNS = 45
"""The fewest characters in a line that may run across two columns."""
_LARGEST_INDENT = 15
"""By how many points the starts of one column's lines may differ."""
_LINES_SAMPLED = 3
"""How many of a page's lines are tested for a gap between two columns."""


class Emphasis(IntEnum):
    NONE = 0
    ITALIC = 1
    BOLD = 2


@dataclass
class Line:
    """A line of text. Its size and place are in points, with `bottom` growing up the page."""

    text: str
    size: float
    bottom: float
    left: float
    right: float
    emphasis: Emphasis = Emphasis.NONE
    """Known only for a line that is short enough to be a heading."""


def lines_of(page: Any) -> list[Line]:
    """Return the lines of a PDFium page in reading order."""
    with closing(page.get_textpage()) as text_page:
        characters = _Characters(text_page)
        spans = [found.span() for found in _LINE.finditer(characters.text)]
        if gutter := characters.gutter(spans):
            spans = list(characters.by_column(spans, gutter))
        return [characters.line(*span) for span in spans]


class _Characters:
    """The characters of a page. Each question about one is a call into PDFium, so few are asked."""

    def __init__(self, text_page: Any) -> None:
        self._text_page = text_page
        self._page = text_page.raw
        self._x = ctypes.c_double()
        self._y = ctypes.c_double()
        self._matrix = raw.FS_MATRIX()
        self._font = ctypes.create_string_buffer(128)
        text = text_page.get_text_range()
        self._is_aligned = len(text) == text_page.count_chars()
        self.text: str = re.sub("\ufffe", self._told_apart, text)

    def line(self, start: int, end: int) -> Line:
        """Return the line for a span of `text`, judged by its first, middle and last character.

        Raised figures get a ^, and a row of dots is shortened to "...".
        """
        text = self.text[start:end]
        middle = start + len(text[: len(text) // 2 + 1].rstrip()) - 1
        places = (start, middle, end - 1)
        origins = [self._origin(at) for at in places]
        # The middle one of three is not a bullet's or a power's.
        bottom = sorted(y for _, y in origins)[1]
        is_short = len(text) <= LONGEST_HEADING
        size = self._size(middle)
        if is_short:
            first_size = self._size(start)
            if first_size != size:
                size = sorted([first_size, size, self._size(end - 1)])[1]
        emphasis = self._emphasis(middle) if is_short else Emphasis.NONE
        if emphasis:
            emphasis = min(emphasis, self._emphasis(start), self._emphasis(end - 1))
        if not text.isascii():
            text = _RIGHT_TO_LEFT.sub(partial(self._with_ligatures, start), text)
        text = _FIGURES.sub(partial(self._with_raised, start, bottom), text)
        if ".." in text or ". ." in text:
            text = _LEADER.sub(" ... ", text).strip()
        left, right = sorted([origins[0][0], origins[2][0]])
        return Line(text, size, bottom, left, right + size / 2, emphasis)

    def gutter(self, spans: list[tuple[int, int]]) -> float | None:
        """Return the x at which two columns part if the file draws them row by row, or None."""
        long_lines = [
            (start, end) for start, end in spans if end - start >= _SHORTEST_OF_TWO_COLUMNS
        ]
        step = max(len(long_lines) // _LINES_SAMPLED, 1)
        sampled = long_lines[step // 2 :: step][:_LINES_SAMPLED]
        wordy = [span for span in sampled if _MANY_WORDS.search(self.text, *span)]
        starts = [start for span in wordy if (start := self._right_column_start(*span))]
        if len(starts) < 2 or max(starts) - min(starts) > _LARGEST_INDENT:
            return None
        return min(starts) - _LARGEST_INDENT

    def by_column(self, spans: list[tuple[int, int]], gutter: float) -> Iterator[tuple[int, int]]:
        """Yield the left column's spans and then the right's, between lines that cross both."""
        right_column: list[tuple[int, int]] = []
        for start, end in spans:
            words = [word.span() for word in re.compile(r"\S+").finditer(self.text, start, end)]
            on_left = [word for word in words if self._origin(word[0])[0] < gutter]
            on_right = words[len(on_left) :]
            if on_left and on_right and not self._is_gap(on_left[-1][1] - 1, on_right[0][0]):
                yield from right_column
                right_column.clear()
                yield start, end
                continue
            if on_left:
                yield start, on_left[-1][1]
            if on_right:
                right_column.append((on_right[0][0], end))
        yield from right_column

    def _right_column_start(self, start: int, end: int) -> float | None:
        """Return the x at which the text goes on, if a wide gap roughly halves the line."""
        third = (end - start) // 3
        widest_space = _WIDEST_SPACE * self._size(start)
        for space in _SPACE.finditer(self.text, start + third, end - third):
            before = self._origin(space.start() - 1)[0]
            after = self._origin(space.end())[0]
            if after - before > widest_space:
                left_width = before - self._origin(start)[0]
                right_width = self._origin(end - 1)[0] - after
                return after if 0.6 < left_width / max(right_width, 1) < 1.7 else None
        return None

    def _is_gap(self, before: int, after: int) -> bool:
        """Return whether the characters at these offsets are further apart than two words are."""
        return self._origin(after)[0] - self._origin(before)[0] > _WIDEST_SPACE * self._size(after)

    def _index(self, at: int) -> int:
        """Return PDFium's index of the character at this offset in `text`."""
        if self._is_aligned:
            return at
        return int(raw.FPDFText_GetCharIndexFromTextIndex(self._page, at))

    def _origin(self, at: int) -> tuple[float, float]:
        """Return the x and y of the character at this offset, on its baseline."""
        raw.FPDFText_GetCharOrigin(self._page, self._index(at), self._x, self._y)
        return self._x.value, self._y.value

    def _size(self, at: int) -> float:
        """Return the size in points at which the character at this offset is drawn."""
        character = self._index(at)
        raw.FPDFText_GetMatrix(self._page, character, self._matrix)
        scale = abs(complex(self._matrix.c, self._matrix.d))
        return round(float(raw.FPDFText_GetFontSize(self._page, character)) * scale, 1)

    def _emphasis(self, at: int) -> Emphasis:
        """Return the emphasis that the name of the character's font shows."""
        self._font.value = b""
        raw.FPDFText_GetFontInfo(self._page, self._index(at), self._font, len(self._font), None)
        if _BOLD_FONT.search(self._font.value):
            return Emphasis.BOLD
        return Emphasis.ITALIC if _ITALIC_FONT.search(self._font.value) else Emphasis.NONE

    def _told_apart(self, mark: re.Match[str]) -> str:
        """Return the mark if it is a hyphen at a line's end, and otherwise U+FFFD.

        PDFium has one mark for such a hyphen and for a character without a name.
        """
        is_named = raw.FPDFText_GetUnicode(self._page, self._index(mark.start()))
        return mark[0] if is_named else "\ufffd"

    def _with_raised(self, offset: int, baseline: float, figures: re.Match[str]) -> str:
        """Return the figures with a ^ before those that are raised.

        A power or a footnote's mark must not become part of the number before it.
        """
        text = figures[0]
        start = offset + figures.start()
        if self._origin(start + len(text) - 1)[1] == baseline:
            return text
        size = self._size(start)
        bottom = self._origin(start)[1]

        def is_raised(at: int) -> bool:
            return self._size(start + at) < 0.9 * size and self._origin(start + at)[1] > bottom

        if not is_raised(len(text) - 1):
            return text
        at = next(filter(is_raised, range(len(text))))
        return f"{text[:at]}^{text[at:]}"

    def _with_ligatures(self, offset: int, word: re.Match[str]) -> str:
        """Return a right-to-left word with the letters of each ligature back in order.

        PDFium turns such a word round, and with it the letters that share one glyph.
        """

        def box(at: int) -> Any:
            return self._text_page.get_charbox(self._index(offset + at), loose=True)

        glyphs = groupby(range(*word.span()), box)
        return "".join(word.string[at] for _, letters in glyphs for at in reversed(list(letters)))
