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
"""How far back a page's end may move to a boundary. A last page shorter than that is none."""
_ONE_PAGE = 1.5
_PAGE_CHARACTERS, _MOST_TOKENS = 5_000, 2_000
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


class Pages:
    """Of the pieces of a split document, or of one passage. Filtered pieces read as blank."""

    def __init__(
        self,
        pieces: Sequence[Passage],
        rule: Filter | None,
        tokens: Tokens,
        page_tokens: int | None,
    ) -> None:
        self.pieces, self._rule = pieces, rule
        self.length = self.start_of(pieces[-1]) + len(self._own(pieces[-1]))
        sample = self._own(pieces[0])[:2_000].ljust(1)
        per_token = len(sample) / max(tokens.count(sample) - tokens.count(""), 1)
        per_token = min(per_token if len(sample) > 50 else 4, 6)
        usual = min(_PAGE_CHARACTERS, _MOST_TOKENS * per_token)
        self._size = max(1, int(page_tokens * per_token if page_tokens else usual))

    def resize(self, characters: int) -> None:
        self._size = min(self._size, characters)

    def count(self, origin: int = 0) -> int:
        """The pages from an offset on."""
        if self.length - origin <= _ONE_PAGE * self._size:
            return 1
        return max(1, int((self.length - origin) / self._size + 1 - _SLACK / 2))

    def span(self, page: int, origin: int = 0) -> tuple[int, int]:
        start = self._boundary(origin + (page - 1) * self._size) if page > 1 else origin
        is_last = page == self.count(origin)
        return start, self.length if is_last else self._boundary(origin + page * self._size)

    def page_at(self, offset: int) -> int:
        page = min(offset // self._size + 1, self.count())
        return page + (offset >= self.span(page)[1] and page < self.count())

    def origin_for(self, piece: Passage) -> int:
        """Its start, or an earlier piece's where the rest of the document fills no page."""
        start = self.start_of(piece)
        earliest = self.length - self._size
        if self.count() == 1:
            return 0
        return min([start, *(at for at in self._starts(earliest, start) if at >= earliest)])

    def text(self, start: int, end: int) -> str:
        shares = []
        for piece in self.overlapping(start, end):
            at = self.start_of(piece)
            share = self._own(piece)[max(start - at, 0) : end - at]
            shares.append(share if self.allows(piece) else "\n" * len(share))
        return "".join(shares)

    def read(self, start: int, end: int) -> list[Passage]:
        """The pieces that count as read on a page: those whose middle is on it, or else one."""
        touched = list(filter(self.allows, self.overlapping(start, end))) * self.is_split
        read = [p for p in touched if start <= self.start_of(p) + len(p.text) / 2 < end]
        return read or touched[:1]

    def overlapping(self, start: int, end: int) -> Sequence[Passage]:
        return self.pieces[self.position(start) : self.position(max(start, end - 1)) + 1]

    def position(self, offset: int) -> int:
        return max(bisect_right(self.pieces, offset, key=self.start_of) - 1, 0)

    def allows(self, piece: Passage) -> bool:
        return matches(self._rule, piece.metadata)

    def start_of(self, piece: Passage) -> int:
        return piece.part.start - len(piece.part.before) if piece.part and self.is_split else 0

    @property
    def is_split(self) -> bool:
        return len(self.pieces) > 1

    def _own(self, piece: Passage) -> str:
        return own_text(piece) if self.is_split else piece.text

    def _starts(self, start: int, end: int) -> list[int]:
        return [self.start_of(piece) for piece in self.overlapping(max(start, 0), end + 1)]

    def _boundary(self, offset: int) -> int:
        """The best place to break at or before an offset. A heading is never left behind."""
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
