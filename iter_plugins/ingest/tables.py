"""Reading JSON, JSONL, CSV, TSV and Parquet: as records, or as a document if they hold none."""

from __future__ import annotations

import csv
import io
import json
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from iter_plugins.core.errors import InputError, needs_extra
from iter_plugins.core.filters import GROUPED_OR_DECIMAL, LOCAL_DATE
from iter_plugins.core.limits import MAX_DOCUMENT_CHARS, MAX_JSON_BYTES, MAX_LINE_CHARS
from iter_plugins.ingest import grids
from iter_plugins.ingest.documents import FROM_LINE_1, read_text
from iter_plugins.ingest.records import LeftOut, Mark, StructuredText
from iter_plugins.system.files import OnProblem, bounded_lines, json_lines, open_text, refuse

Records = Iterator[tuple[str, Any]]
"""Each record with its place in the file."""
_HEADER_WITHIN, _TEXT_WITHIN = 20, 1_000
_ESCAPED_LETTERS = re.compile(r"(\\\\)|(?:\\u(?!00[0-9]|202[89])[0-9a-fA-F]{4})+")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+([eE][+-][0-9]{1,2})?)?")


class Row(dict[str, Any]):
    """The cells of a table's row that are not blank."""

    def __init__(self, cells: dict[str, Any], blank_columns: Sequence[str]) -> None:
        super().__init__(cells)
        self.blank_columns = blank_columns


def records(
    path: Path,
    kind: str,
    text_fields: Sequence[str],
    verbatim: Sequence[str],
    on_problem: OnProblem,
    encoding: str | None,
) -> Records:
    if kind in (".csv", ".tsv"):
        return csv_records(path, text_fields, verbatim, encoding)
    if kind == ".parquet":
        return parquet_records(path)
    if kind == ".json":
        return json_records(path, encoding)
    return json_lines(path, on_problem, encoding=encoding)


def has_text(path: Path, kind: str, text_fields: Sequence[str], encoding: str | None) -> bool:
    """Whether it is meant as records, however many of them are bad."""
    if kind in (".csv", ".tsv"):
        return _header_of(path, text_fields, encoding) is not None
    try:
        return any(
            isinstance(value, str) and key.strip().lower() in text_fields
            for _, record in islice(records(path, kind, (), (), refuse, encoding), _TEXT_WITHIN)
            if isinstance(record, dict)
            for key, value in record.items()
        )
    except InputError:
        if kind != ".json":
            return True
    with open_text(path, encoding) as file:  # broken records, or settings with comments?
        return bool(
            re.search(
                rf'(?i)"({"|".join(map(re.escape, text_fields))})"\s*:\s*"', file.read(100_000)
            )
        )


def table_document(path: Path, kind: str, encoding: str | None) -> StructuredText:
    if kind == ".parquet":
        lines, size = [], 0
        for _, record in parquet_records(path):
            lines.append(["" if value is None else str(value) for value in record.values()])
            if (size := size + sum(map(len, lines[-1]))) > MAX_DOCUMENT_CHARS:
                raise InputError(f"{path} has no text column. Name one with --text-field.")
        return StructuredText(grids.table([list(record), *lines]) if lines else "")
    text = read_text(path, encoding)
    if kind not in (".csv", ".tsv"):
        text = _ESCAPED_LETTERS.sub(lambda run: run[1] or json.loads(f'"{run[0]}"'), text)
        hint = [LeftOut("its fields, as none is named text (name one with --text-field)")]
        return StructuredText(
            text, marks=FROM_LINE_1, left_out=hint * (kind != ".json"), syntax="json"
        )
    csv.field_size_limit(MAX_LINE_CHARS)

    def evenness(delimiter: str) -> int:
        widths = Counter(map(len, islice(csv.reader(io.StringIO(text), delimiter=delimiter), 200)))
        return max((count for width, count in widths.items() if width > 1), default=0)

    reader, line = csv.reader(io.StringIO(text), delimiter=max("\t;,|", key=evenness)), 1
    rows: dict[int, list[str]] = {}
    for row in reader:
        rows |= (
            {line: row} if "".join(row).strip() and not (line == 1 and row[0][:4] == "sep=") else {}
        )
        line = reader.line_num + 1
    # A title may stand above the header.
    top = next((n for n, row in enumerate(rows.values()) if sum(map(bool, row)) > 1), 0)
    cells, numbers = list(rows.values()), list(rows)
    written = [" ".join(" ".join(row).split()) + "\n" for row in cells[:top]] + grids.table(
        cells[top:]
    ).split("\n")
    numbers.insert(top, numbers[top] if rows else 1)  # the rule under the header
    offsets = accumulate((len(one) + 1 for one in written), initial=0)
    return StructuredText(
        "\n".join(written),
        marks=[Mark(at, "line", n) for at, n in zip(offsets, numbers, strict=False)],
    )


def json_records(path: Path, encoding: str | None) -> Records:
    with open_text(path, encoding) as file:
        text = file.read(MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes. Use JSONL.")
    try:
        value = json.loads(text)
    except MemoryError:
        raise InputError(f"{path} does not fit in memory as one value. Use JSONL.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: not valid JSON ({error}). If it has a record on each line, name it .jsonl."
        ) from None
    if isinstance(value, dict) and len(value) == 1 and isinstance(next(iter(value.values())), list):
        [value] = value.values()
    for number, record in enumerate(value if isinstance(value, list) else [value], 1):
        yield f"{path}, record {number}", record


def csv_records(
    path: Path, text_fields: Sequence[str], verbatim: Sequence[str], encoding: str | None
) -> Records:
    """Cells that are plain numbers become numbers, except in the `verbatim` columns."""
    if (header := _header_of(path, text_fields, encoding)) is None:
        with open_text(path, encoding) as file:
            raise InputError(
                f"{path}: no header names a text column ({', '.join(text_fields)}). It starts with "
                f"{file.read(80)!r}. Name the column with --text-field."
            )
    skipped, delimiter = header
    columns = defaultdict[str, _Column](lambda: _Column(delimiter))
    for _, record in _rows(path, skipped, delimiter, text_fields, encoding):
        for name, cell in record.items():
            if name.lower() not in verbatim:
                columns[name].note(cell)
    for name, column in columns.items():
        if column.ambiguous:
            warnings.warn(
                f"{path}: the column {name!r} has cells such as {column.ambiguous!r}, which stay "
                "text: a mark may be for decimals or for thousands, and a date may start with its "
                "day or its month. For range filters, write 1234.5 and 2024-01-31.",
                stacklevel=1,
            )
    for place, record in _rows(path, skipped, delimiter, text_fields, encoding):
        typed = {n: columns[n].typed(cell) if n in columns else cell for n, cell in record.items()}
        yield place, Row(typed, record.blank_columns)


def _rows(
    path: Path, skipped: int, delimiter: str, text_fields: Sequence[str], encoding: str | None
) -> Records:
    with open_text(path, encoding) as file:
        lines = islice(bounded_lines(file, path), skipped, None)
        rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            header = [name.strip() for name in next(rows)]
            names = [name.lower() for name in header if name]
            if len(set(names)) < len(names):
                raise InputError(f"{path}: two columns have the same name. Rename one.")
            text_columns = [name for name in header if name.lower() in text_fields]
            for row in rows:
                place = f"{path}, line {skipped + rows.line_num}"
                cells = [(n, c.strip()) for n, c in enumerate(row) if c.strip()]
                if any(n >= len(header) for n, _ in cells):
                    raise InputError(
                        f"{place}: more cells than the header has. Put quotes around text that "
                        f"holds {delimiter!r}."
                    )
                if cells and [cell.strip() for cell in row] != header:
                    record = {header[n] or f"column {n + 1}": cell for n, cell in cells}
                    if record.keys().isdisjoint(text_columns):
                        record[text_columns[0]] = ""
                    blank = [name for name in header if name and name not in record]
                    yield place, Row(record, blank)
        except csv.Error as error:
            raise InputError(
                f"{path}, line {skipped + rows.line_num}: {error}. Check the quotes there."
            ) from None


def parquet_records(path: Path) -> Records:
    with needs_extra("files"):
        import pyarrow
        import pyarrow.parquet
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        for number, record in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
            yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _header_of(
    path: Path, text_fields: Sequence[str], encoding: str | None
) -> tuple[int, str] | None:
    """The header is the line that names the text column, and that shows the delimiter too."""
    csv.field_size_limit(MAX_LINE_CHARS)
    with open_text(path, encoding) as file:
        lines = list(islice(bounded_lines(file, path), _HEADER_WITHIN))
    for number, line in enumerate(lines):
        splits = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in ",;\t|"}
        found = [d for d in splits if any(c.strip().lower() in text_fields for c in splits[d])]
        if found:
            return number, max(found, key=lambda delimiter: len(splits[delimiter]))
    return None


@dataclass
class _Column:
    delimiter: str
    ambiguous: str = ""
    """A cell that can be read in two ways."""
    decimal_places: set[int] = field(default_factory=set)
    has_trailing_zeros: bool = False

    def note(self, cell: str) -> None:
        if number := self._number(cell):
            if number[2] and not number[3]:
                self.decimal_places.add(len(number[2]))
                self.has_trailing_zeros |= number[2].endswith("0") and number[2] != ".0"
        elif LOCAL_DATE.fullmatch(cell) or GROUPED_OR_DECIMAL.fullmatch(cell):
            self.ambiguous = cell

    def typed(self, cell: str) -> Any:
        """Prices such as 1.10 and 1.25 are numbers. Versions such as 1.10 and 1.9 are text."""
        is_text = self.has_trailing_zeros and len(self.decimal_places) > 1
        return json.loads(number[0]) if not is_text and (number := self._number(cell)) else cell

    def _number(self, cell: str) -> re.Match[str] | None:
        if self.delimiter != ";":  # spreadsheets use that where the comma is the decimal mark
            return _PLAIN_NUMBER.fullmatch(cell)
        is_ambiguous = GROUPED_OR_DECIMAL.fullmatch(cell)
        return None if is_ambiguous else _PLAIN_NUMBER.fullmatch(cell.replace(",", "."))
