"""The outline of a long document: its headings, and how to get to each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from iter_plugins.text.markup import HEADING
from iter_plugins.tools.pages import Pages
from iter_plugins.tools.text import entry, one_line

_OUTLINE_CHARACTERS = 1_000
"""The most characters in an outline's lines."""
_MOST_OUTLINED = 2_000
"""The most pieces, or headings of an unsplit document, that are read for one outline."""


class _Heading(NamedTuple):
    depth: int
    key: str
    """The id of the piece that it opens, or its offset in an unsplit document."""
    line: str


def outline(pages: Pages, start: int, end: int) -> dict[str, str]:
    """Return a line for each heading outside the shown text, which is from `start` to `end`.

    The keys are the ids of the pieces to jump to, or offsets in an unsplit document. Where the
    outline would be too long, the deepest headings are left out, or else every second one.
    """
    find_headings = _headings_of_pieces if pages.is_split else _headings_in_text
    headings = list(find_headings(pages, start, end))
    while sum(len(heading.line) for heading in headings) > _OUTLINE_CHARACTERS:
        deepest = max(heading.depth for heading in headings)
        higher = [heading for heading in headings if heading.depth < deepest]
        if len(higher) > 2:
            headings = higher
        elif len(headings) > 1:
            headings = headings[::2]
        else:
            headings = []
    return {heading.key: heading.line for heading in headings}


def _headings_of_pieces(pages: Pages, start: int, end: int) -> Iterator[_Heading]:
    """Yield a heading for each piece outside `start` to `end` at which the section changes.

    Of a very long document, only evenly spaced pieces are looked at.
    """
    pieces = pages.pieces
    if len(pieces) > _MOST_OUTLINED:
        pieces = pieces[:: len(pieces) // _MOST_OUTLINED + 1]
    above: Sequence[str] = ()
    for piece in pieces:
        path = piece.part.headings if piece.part and pages.allows(piece) else above
        if path != above and not start <= pages.start_of(piece) < end:
            changed = (n for n, name in enumerate(path) if name not in above[n : n + 1])
            depth = next(changed, 0)
            yield _Heading(depth, piece.id, entry(piece, *path[depth : depth + 2]))
        above = path


def _headings_in_text(pages: Pages, start: int, end: int) -> Iterator[_Heading]:
    """Yield an unsplit document's Markdown headings outside `start` to `end`, with their pages."""
    for match in islice(HEADING.finditer(pages.pieces[0].text), _MOST_OUTLINED):
        if not start <= match.start() < end:
            line = f"- page {pages.page_at(match.start())}: {one_line(match[1], 100)}"
            yield _Heading(match[0].index("# "), str(match.start()), line)
