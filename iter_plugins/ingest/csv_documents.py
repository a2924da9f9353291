"""Reading CSV or TSV that holds no records as Markdown tables, each under its own header."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise

from iter_plugins.core.limits import MAX_LINE_CHARS
from iter_plugins.ingest import grids
from iter_plugins.ingest.records import Mark, StructuredText

_LONGEST_PREAMBLE = 20
"""So many rows above a header are a table, and no preamble."""
_SAMPLED_ROWS = 200
"""How many rows are looked at to guess a delimiter."""
_DOCUMENT_DELIMITERS = "\t;,|"
"""The delimiters of a table that is read as a document, in order of preference."""


def csv_document(text: str) -> StructuredText:
    """Turn delimited text into Markdown tables whose rows are marked with their file lines."""
    rows = _rows_by_line(text)
    lines: list[tuple[str, int]] = []
    for numbers in _tables_among(rows):
        header_at = _header_among([rows[number] for number in numbers])
        for number in numbers[:header_at]:
            title = " ".join(" ".join(rows[number]).split())
            lines += [(f"\\{title}" if title.startswith("#") else title, number), ("", number)]
        body = numbers[header_at:]
        for table in grids.table(rows[number] for number in body).split("\n\n"):
            with_rule = [body[0], *body]
            lines += [*zip(table.split("\n"), with_rule, strict=True), ("", body[-1])]
    offsets = accumulate((len(line) + 1 for line, _ in lines), initial=0)
    marks = [
        Mark(offset, "line", number) for offset, (_, number) in zip(offsets, lines, strict=False)
    ]
    return StructuredText("\n".join(line for line, _ in lines[:-1]), marks=marks)


def _tables_among(rows: dict[int, list[str]]) -> Iterator[list[int]]:
    """Yield the line numbers of each table's rows. A preamble counts as a table.

    A new one starts after a blank line, at a row that is clearly a header.
    """
    table: list[int] = []
    next_line = 1
    gap_before = 0
    for number, row in rows.items():
        gap = number - next_line
        above = [rows[at] for at in table[-_LONGEST_PREAMBLE:]] if gap else []
        if above and (
            _ends_preamble(above, row) or (gap > gap_before and _renames(above[-1], row))
        ):
            yield table
            table = []
        table.append(number)
        next_line = number + 1 + "".join(row).count("\n")
        gap_before = gap
    if table:
        yield table


def _ends_preamble(above: Sequence[list[str]], row: list[str]) -> bool:
    """Return whether the row is a header that has at least two more cells than any row above it."""
    widest = max(map(_width_of, above))
    is_wider = 1 < widest <= _width_of(row) - 2  # lone cells are titles, and stay text
    return is_wider and len(above) < _LONGEST_PREAMBLE and not any(map(grids.is_amount, row))


def _renames(above: list[str], row: list[str]) -> bool:
    """Return whether the row has no figures, and several different names where `above` has some."""
    pairs = zip(above, row, strict=False)
    names = {cell.strip() for figure, cell in pairs if grids.is_amount(figure) and cell.strip()}
    return len(names) > 1 and not any(map(grids.is_amount, row))


def _header_among(rows: Sequence[list[str]]) -> int:
    """Return the position of the header: the first row that is neither a title nor a comment."""
    for at, (row, below) in enumerate(pairwise([*rows, [""]])):
        is_title = len(list(filter(None, row))) < 2
        # "# of units" may name a column, so it takes another comment or a wider row below.
        is_comment = row[0].startswith("# ") and (
            below[0].startswith("# ") or len(row) < _width_of(below)
        )
        if not (is_title or is_comment):
            return at
    return 0


def _width_of(row: Sequence[str]) -> int:
    """Return the number of cells up to the last that has a value."""
    return max((at for at, cell in enumerate(row, 1) if cell.strip()), default=0)


def _rows_by_line(text: str) -> dict[int, list[str]]:
    """Return the rows that are not blank, by the number of the line on which each starts.

    The delimiter is guessed, and Excel's "sep=" line is dropped. It sets the `csv` module's field
    size limit for the whole process.
    """
    csv.field_size_limit(MAX_LINE_CHARS)
    reader = csv.reader(io.StringIO(text), delimiter=_guess_delimiter(text))
    rows: dict[int, list[str]] = {}
    line = 1
    for row in reader:
        if "".join(row).strip():
            is_excel_hint = line == 1 and row[0].startswith("sep=")
            if not is_excel_hint:
                rows[line] = row
        line = reader.line_num + 1
    return rows


def _guess_delimiter(text: str) -> str:
    """Return the delimiter that splits the most rows into the same number of cells, two or more.

    This is for a table without a known column name, so only the rows can tell.
    """

    def rows_of_equal_width(delimiter: str) -> int:
        rows = islice(csv.reader(io.StringIO(text), delimiter=delimiter), _SAMPLED_ROWS)
        widths = Counter(map(len, rows))
        return max((count for width, count in widths.items() if width > 1), default=0)

    return max(_DOCUMENT_DELIMITERS, key=rows_of_equal_width)
