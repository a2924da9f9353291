"""The database's text in segments for `find`, and the files that the writer keeps of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from iter_plugins.index.lines import Matchable, Segments, matchables
from iter_plugins.index.local.database import Database

SEGMENT_ROWS = 8_192
"""A segment holds the documents whose first row lies in a range of this length."""
_FORMAT = 1
"""The version of the segments' files. It is part of their names."""
_FEWEST_SAVED = 1_000
"""Fewer rows than this are read from the database about as fast as from a file."""


def segment_names(database: Database, index_id: str) -> dict[str, int]:
    """Return the number of rows of each segment in this state of the database, by its name.

    Rows never change, so a range's count and last row tell all that it holds.
    """
    return {
        f"{index_id}.{_FORMAT}-{number}-{count}-{last}": count
        for number, count, last in database.row_ranges(SEGMENT_ROWS)
    }


def segments_of(database: Database, sizes: dict[str, int]) -> Segments:
    """Return the segments that `segment_names` gave as `sizes`, to be read from the database."""

    def passages_of(name: str) -> Iterator[Matchable]:
        first_row = int(name.split("-")[1]) * SEGMENT_ROWS
        return matchables(database.texts_of_range(first_row, first_row + SEGMENT_ROWS))

    return Segments(str(database.path.parent / "lines"), sizes, passages_of)


def save_lines(database: Database, index_id: str, changed_rows: int) -> None:
    """Delete the files of outdated segments, so that no deleted text stays, and save new ones.

    Small segments are not saved, nor is the last one if `changed_rows` is small. It needs the write
    lock.
    """
    segments = segments_of(database, segment_names(database, index_id))
    folder = database.path.parent / "lines"
    saved = []
    for file in folder.glob("*"):
        name = file.name.rsplit(".", 2)[0]
        if name in segments.sizes:
            saved.append(name)
        else:
            with suppress(PermissionError):  # on Windows, a reader may still have it open
                file.unlink()
    growing = str(database.version().rows // SEGMENT_ROWS)
    for name, count in segments.sizes.items():
        # Small writes would otherwise write the last segment again and again.
        is_due = changed_rows >= _FEWEST_SAVED or name.split("-")[1] != growing
        if is_due and count >= _FEWEST_SAVED and saved.count(name) < 2:
            folder.mkdir(exist_ok=True)
            segments.save(name)
