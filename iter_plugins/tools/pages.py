"""A document as pages. Only the text around a page is read, so its length does not matter."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence

from iter_plugins.core.filters import Filter, matches
from iter_plugins.core.passages import Passage
from iter_plugins.ingest.splitting import own_text
from iter_plugins.text.markup import HEADING
from iter_plugins.text.tokens import Tokens

_SLACK = 0.4
"""The share of a page by which its end may move back to a boundary.

A last page that is shorter than half of this joins the one before it.
"""
_ONE_PAGE = 1.5
"""A text of up to this many times a page's size is one page."""
_PAGE_CHARACTERS = 5_000
"""The size of a page by default."""
_MOST_TOKENS = 2_000
"""A page of the default size is made smaller where it would hold more tokens than this."""
_BOUNDARIES = [
    re.compile(pattern)
    for pattern in (
        r"\n\s*\n",
        r"[.!?]\s+(?=[^\sa-z])|[\u3002\uff01\uff1f]",
        r"\n",
        r"[.!?;] ",
        r"\s",
    )
]
"""The places at which a page may end, best first."""


class Pages:
    """The pages of a split document's pieces, or of one passage.

    Pages count from 1, and offsets are in characters of the whole document. Pieces that the filter
    rules out read as blank.
    """

    def __init__(
        self,
        pieces: Sequence[Passage],
        rule: Filter | None,
        tokens: Tokens,
        page_tokens: int | None,
    ) -> None:
        self.pieces = pieces
        self._rule = rule
        self.length = self.start_of(pieces[-1]) + len(self._own(pieces[-1]))
        per_token = _characters_per_token(self._own(pieces[0]), tokens)
        usual = min(_PAGE_CHARACTERS, _MOST_TOKENS * per_token)
        self._size = max(1, int(page_tokens * per_token if page_tokens else usual))

    def resize(self, characters: int) -> None:
        """Make the pages smaller, if they are larger than so many characters."""
        self._size = min(self._size, characters)

    def count(self, origin: int = 0) -> int:
        """Return the number of pages from the offset `origin` on.

        A text of up to one and a half pages is one, and a short last page joins the one before.
        """
        if self.length - origin <= _ONE_PAGE * self._size:
            return 1
        return max(1, int((self.length - origin) / self._size + 1 - _SLACK / 2))

    def span(self, page: int, origin: int = 0) -> tuple[int, int]:
        """Return the offsets at which a page starts and ends, where page 1 starts at `origin`."""
        start = self._boundary(origin + (page - 1) * self._size) if page > 1 else origin
        if page == self.count(origin):
            return start, self.length
        return start, self._boundary(origin + page * self._size)

    def page_at(self, offset: int) -> int:
        """Return the number of the page that holds this offset."""
        page = min(offset // self._size + 1, self.count())
        if offset >= self.span(page)[1] and page < self.count():
            return page + 1
        return page

    def origin_for(self, piece: Passage) -> int:
        """Return the offset at which page 1 starts when this piece is opened.

        That is its own start, or an earlier piece's if the rest of the document fills no page. It
        is 0 in a document of one page.
        """
        start = self.start_of(piece)
        earliest = self.length - self._size
        if self.count() == 1:
            return 0
        return min([start, *(at for at in self._starts(earliest, start) if at >= earliest)])

    def text(self, start: int, end: int) -> str:
        """Return the text between two offsets, with line breaks in place of filtered pieces."""
        shares = []
        for piece in self.overlapping(start, end):
            at = self.start_of(piece)
            share = self._own(piece)[max(start - at, 0) : end - at]
            shares.append(share if self.allows(piece) else "\n" * len(share))
        return "".join(shares)

    def read(self, start: int, end: int) -> list[Passage]:
        """Return the allowed pieces whose middle is between two offsets, or else the first there.

        These count as read. The list is empty for an unsplit document.
        """
        if not self.is_split:
            return []
        touched = list(filter(self.allows, self.overlapping(start, end)))
        read = [
            piece for piece in touched if start <= self.start_of(piece) + len(piece.text) / 2 < end
        ]
        return read or touched[:1]

    def overlapping(self, start: int, end: int) -> Sequence[Passage]:
        """Return the pieces that have text between two offsets, whatever the filter says."""
        return self.pieces[self.position(start) : self.position(max(start, end - 1)) + 1]

    def position(self, offset: int) -> int:
        """Return the index of the piece that holds this offset."""
        return max(bisect_right(self.pieces, offset, key=self.start_of) - 1, 0)

    def allows(self, piece: Passage) -> bool:
        """Return whether the run's filter lets the piece through."""
        return matches(self._rule, piece.metadata)

    def start_of(self, piece: Passage) -> int:
        """Return the offset at which the piece's share of the document starts."""
        return piece.part.start - len(piece.part.before) if piece.part and self.is_split else 0

    @property
    def is_split(self) -> bool:
        """Whether there are several pieces. A document's only piece counts as unsplit."""
        return len(self.pieces) > 1

    def _own(self, piece: Passage) -> str:
        """Return the piece's share of the document."""
        return own_text(piece) if self.is_split else piece.text

    def _starts(self, start: int, end: int) -> list[int]:
        """Return the start of each piece that has text between two offsets, both included."""
        return [self.start_of(piece) for piece in self.overlapping(max(start, 0), end + 1)]

    def _boundary(self, offset: int) -> int:
        """Return the best place to break at or before an offset, but never just after a heading."""
        earliest = offset - int(_SLACK * self._size)
        if starts := [at for at in self._starts(earliest, offset) if earliest < at <= offset]:
            return starts[-1]
        text_start = max(0, earliest - 300)  # far enough to see how a heading's line starts
        text = self.text(text_start, offset)
        for boundary in _BOUNDARIES:
            for found in reversed(list(boundary.finditer(text, earliest - text_start))):
                if not HEADING.match(text, text.rfind("\n", 0, found.start()) + 1):
                    return text_start + found.end()
        return offset


def _characters_per_token(text: str, tokens: Tokens) -> float:
    """Estimate the length of a token from the text's start: at most 6, and 4 for a short text."""
    sample = text[:2_000].ljust(1)
    measured = len(sample) / max(tokens.count(sample) - tokens.count(""), 1)
    return min(measured, 6) if len(sample) > 50 else 4
