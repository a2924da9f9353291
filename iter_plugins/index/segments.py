"""An index's text as whole lines, in segments that `matcher.py` searches and keeps as files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from iter_plugins.core.passages import MESSAGE_CHARS
from iter_plugins.index.database import Database, PieceText
from iter_plugins.index.patterns import folded

SEGMENT_ROWS = 8_192
"""A segment holds the documents whose first row lies in a range of this length."""
_FORMAT = 1


def segment_names(database: Database, index_id: str) -> dict[str, int]:
    """The name of each segment in this state of the database, with its number of rows.

    Rows never change, so a range's count and last row tell all that it holds.
    """
    return {
        f"{index_id}.{_FORMAT}-{number}-{count}-{last}": count
        for number, count, last in database.row_ranges(SEGMENT_ROWS)
    }


def segment_folder(database: Database) -> Path:
    return database.path.parent / "lines"


def segment_columns(database: Database, name: str) -> list[tuple[Any, ...]]:
    """For each passage, the columns of `matcher.COLUMNS`."""
    first_row = int(name.split("-")[1]) * SEGMENT_ROWS
    texts = database.texts_of_range(first_row, first_row + SEGMENT_ROWS)
    return [
        columns
        for _, pieces in groupby(texts, attrgetter("document"))
        for columns in _of_document(list(pieces))
    ]


def _of_document(pieces: Sequence[PieceText]) -> Iterator[tuple[Any, ...]]:
    section = pieces[0].row
    for at, piece in enumerate(pieces):
        goes_on = at > 0 and piece.headings == pieces[at - 1].headings and not _opens_section(piece)
        section = section if goes_on else piece.row
        is_message = piece.id == piece.document and piece.title and len(piece.text) <= MESSAGE_CHARS
        text = folded(piece.text)
        # A line goes on into the next piece, but never into another section.
        text = text if goes_on else f"\n{text}"
        title = folded(piece.title)
        yield piece.row, piece.id, piece.document, title, section, bool(is_message), text


def _opens_section(piece: PieceText) -> bool:
    """Two neighbouring sections may have the same name."""
    name = piece.headings.rpartition(',"')[2].strip('["]')
    opening = piece.text.lstrip().partition("\n")[0]
    return bool(name) and opening.startswith("#") and opening.endswith(name)
