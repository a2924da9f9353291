"""Rows of cells as Markdown tables, each under its own header."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, zip_longest

Row = Sequence[str]
_LONGEST_HEADER = 800
"""The most characters of column names that stand over a row. A wider table is cut into several."""
_KEY_COLUMNS = 3
"""How many of the first columns each part of a wide table has, as they say whose row it is."""
_FIGURE = re.compile(r"\W{0,3}\d[\d\W]*\w{0,3}\W*")


def table(rows: Iterable[Iterable[str]]) -> str:
    """Return a Markdown table with the first row as its header, without empty rows or columns.

    A wide one becomes several, each with all the rows, the first columns and some of the others.
    """
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows)
    filled = [row for row in cells if any(row)]
    if not filled:
        return ""
    bands = _bands(sorted(_filled_columns(filled)), filled[0])
    return "\n\n".join(_of_columns(filled, columns) for columns in bands)


def _bands(columns: Sequence[int], header: Row) -> Iterator[list[int]]:
    """Yield the columns in groups whose names are short enough, each led by the first few."""
    keys = columns[:_KEY_COLUMNS]
    band = list(keys)
    length = 0
    for at in columns[_KEY_COLUMNS:]:
        name_length = len(header[at] if at < len(header) else "") + len(" | ")
        if length and length + name_length > _LONGEST_HEADER:
            yield band
            band = list(keys)
            length = 0
        band.append(at)
        length += name_length
    yield band


def _of_columns(rows: Sequence[Row], columns: Sequence[int]) -> str:
    """Return these columns of the rows as one Markdown table."""
    lines = [[row[at] if at < len(row) else "" for at in columns] for row in rows]
    lines.insert(1, ["---"] * len(columns))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def joined_header(rows: Sequence[Row]) -> list[Row]:
    """Return the rows with a header of several rows joined into one, as in "2031 Q1".

    That takes a merged cell, seen as equal neighbours in the first row, and no amount in the
    second. Otherwise the rows stay as they are.
    """
    if len(rows) < 3 or any(is_amount(cell) for cell in rows[1]):
        return list(rows)
    pairs = list(zip_longest(rows[0], rows[1], fillvalue=""))
    has_merged_cell = any(
        top and top == next_top and below != next_below
        for (top, below), (next_top, next_below) in pairwise(pairs)
    )
    if not has_merged_cell:
        return list(rows)
    header = [" ".join(dict.fromkeys(filter(None, pair))) for pair in pairs]
    return joined_header([header, *rows[2:]])


def sheet(rows: Iterable[Row]) -> str:
    """Return a sheet as Markdown. It may hold several tables, with titles and notes between."""
    return "\n\n".join(_parts([[cell.strip() for cell in row] for row in rows]))


def _parts(rows: Sequence[Row]) -> Iterator[str]:
    """Yield a sheet's tables, and the titles and notes between them, as Markdown."""
    body: list[Row] = []
    lone_cells: list[str] = []  # from rows with a single value, whose role is not yet known
    is_after_gap = False
    for row in rows:
        values = list(filter(None, row))
        if not values:
            is_after_gap = True
            continue
        if len(values) == 1:
            if body and not is_after_gap and not lone_cells and is_amount(values[0]):
                body.append(row)
            else:
                lone_cells.append(values[0])
            continue
        if not body or _is_header(row, body, is_after_gap, bool(lone_cells)):
            yield from _table_and_notes(body, lone_cells[:-1])
            if lone_cells:
                yield _as_title(lone_cells[-1])
            body = []
        elif lone_cells:
            indent = [""] * min(_filled_columns([row]))
            body += [[*indent, label] for label in lone_cells]
        lone_cells = []
        is_after_gap = False
        body.append(row)
    yield from _table_and_notes(body, lone_cells)


def _table_and_notes(rows: Sequence[Row], notes: Sequence[str]) -> Iterator[str]:
    """Return the table and then the notes under it, each only if it is not empty."""
    return filter(None, [table(joined_header(rows)), "\n".join(notes)])


def _as_title(text: str) -> str:
    """Return the text as a Markdown heading if it is one short line, and otherwise unchanged."""
    return f"### {text}" if len(text) < 120 and "\n" not in text else text


def _filled_columns(rows: Iterable[Row]) -> set[int]:
    """Return the positions of the columns in which any of the rows has a value."""
    return {at for row in rows for at, cell in enumerate(row) if cell}


def _is_header(row: Row, body: Sequence[Row], is_after_gap: bool, has_title: bool) -> bool:
    """Return whether the row starts a new table after the one in `body`.

    In doubt it does: figures under a wrong header do more harm than figures without one.
    """
    if not (is_after_gap or has_title):
        return False
    if next(filter(None, row)) == next(filter(None, body[0])):
        return True
    if not any(map(is_amount, row)):
        return is_after_gap or any(map(is_amount, body[-1]))
    columns = _filled_columns([*body[:3], body[-1]])
    return is_after_gap and not columns.issuperset(_filled_columns([row]))


def is_amount(cell: str) -> bool:
    """Return whether the cell is a figure. Years and dates are not, as they also head columns."""
    return bool(_FIGURE.fullmatch(cell)) and not re.match(r"(?:19|20)\d\d(?:$|[-/])", cell)
