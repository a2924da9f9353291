"""Reading JSON, JSONL, CSV, TSV and Parquet: as records, or as a document if they hold none."""

from __future__ import annotations

import csv
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from iter_plugins.core.errors import InputError, needs_extra
from iter_plugins.core.filters import GROUPED_OR_DECIMAL, LOCAL_DATE
from iter_plugins.core.limits import MAX_DOCUMENT_CHARS, MAX_JSON_BYTES, MAX_LINE_CHARS
from iter_plugins.ingest import grids
from iter_plugins.ingest.csv_documents import csv_document
from iter_plugins.ingest.documents import FROM_LINE_1, read_text
from iter_plugins.ingest.records import LeftOut, StructuredText
from iter_plugins.system.files import OnProblem, bounded_lines, json_lines, open_text, refuse

Records = Iterator[tuple[str, Any]]
"""Each record with its place in the file."""
_HEADER_WITHIN_LINES = 20
"""How many lines at the start of a CSV file are searched for its header."""
_TEXT_WITHIN_RECORDS = 1_000
"""How many records at the start of a file are searched for a text field."""
_RECORD_DELIMITERS = ",;\t|"
"""The delimiters of a file of records, in order of preference."""
_ESCAPED_LETTERS = re.compile(r"(\\\\)|(?:\\u(?!00[0-9]|202[89])[0-9a-fA-F]{4})+")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+([eE][+-][0-9]{1,2})?)?")


class Row(dict[str, Any]):
    """The cells of a table's row that are not blank."""

    def __init__(self, cells: dict[str, Any], blank_columns: Sequence[str]) -> None:
        super().__init__(cells)
        self.blank_columns = blank_columns


class _Header(NamedTuple):
    lines_above: int
    delimiter: str


def records(
    path: Path,
    kind: str,
    text_fields: Sequence[str],
    verbatim: Sequence[str],
    on_problem: OnProblem,
    encoding: str | None,
) -> Records:
    """Return the records of a file whose suffix is `kind`, each with its place for messages.

    Only JSONL reports a bad line to `on_problem`; other kinds raise InputError. `text_fields` and
    `verbatim` count only for CSV and TSV.
    """
    if kind in (".csv", ".tsv"):
        return csv_records(path, text_fields, verbatim, encoding)
    if kind == ".parquet":
        return parquet_records(path)
    if kind == ".json":
        return json_records(path, encoding)
    return json_lines(path, on_problem, encoding=encoding)


def has_text(path: Path, kind: str, text_fields: Sequence[str], encoding: str | None) -> bool:
    """Return whether the file is meant as records with a text field, even if some are bad.

    A JSONL or Parquet file that cannot be parsed counts as records.
    """
    if kind in (".csv", ".tsv"):
        return _find_header(path, text_fields, encoding) is not None
    try:
        first_records = islice(records(path, kind, (), (), refuse, encoding), _TEXT_WITHIN_RECORDS)
        return any(
            isinstance(value, str) and key.strip().lower() in text_fields
            for _, record in first_records
            if isinstance(record, dict)
            for key, value in record.items()
        )
    except InputError:
        if kind != ".json":
            return True
    # Invalid JSON may be broken records, or settings with comments.
    names = "|".join(map(re.escape, text_fields))
    with open_text(path, encoding) as file:
        return bool(re.search(rf'(?i)"({names})"\s*:\s*"', file.read(100_000)))


def table_document(path: Path, kind: str, encoding: str | None) -> StructuredText:
    """Read a file that holds no records as one document: a Markdown table, or JSON as it is."""
    if kind == ".parquet":
        return _parquet_document(path)
    text = read_text(path, encoding)
    if kind in (".csv", ".tsv"):
        return csv_document(text)
    text = _ESCAPED_LETTERS.sub(lambda run: run[1] or json.loads(f'"{run[0]}"'), text)
    left_out: list[LeftOut] = []
    if kind != ".json":
        left_out.append(LeftOut("its fields, as none is named text (name one with --text-field)"))
    return StructuredText(text, marks=FROM_LINE_1, left_out=left_out, syntax="json")


def _parquet_document(path: Path) -> StructuredText:
    """Read a Parquet file as one Markdown table, or raise InputError if that is too long."""
    rows: list[list[str]] = []
    size = 0
    for _, record in parquet_records(path):
        row = ["" if value is None else str(value) for value in record.values()]
        rows.append(row)
        size += sum(map(len, row))
        if size > MAX_DOCUMENT_CHARS:
            raise InputError(f"{path} has no text column. Name one with --text-field.")
    if not rows:
        return StructuredText("")
    header = list(record)
    return StructuredText(grids.table([header, *rows]))


def json_records(path: Path, encoding: str | None) -> Records:
    """Yield the records of a JSON list, of an object that wraps one list, or of one value."""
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
    """Yield the rows as records. Plain numbers become numbers, except in `verbatim` columns.

    Ambiguous numbers and dates stay text, with a warning. Without a header that names a text
    column, it raises InputError.
    """
    header = _find_header(path, text_fields, encoding)
    if header is None:
        with open_text(path, encoding) as file:
            raise InputError(
                f"{path}: no header names a text column ({', '.join(text_fields)}). It starts with "
                f"{file.read(80)!r}. Name the column with --text-field."
            )
    columns: defaultdict[str, _Column] = defaultdict(lambda: _Column(header.delimiter))
    for _, record in _rows(path, header.lines_above, header.delimiter, text_fields, encoding):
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
    for place, record in _rows(path, header.lines_above, header.delimiter, text_fields, encoding):
        typed = {
            name: columns[name].typed(cell) if name in columns else cell
            for name, cell in record.items()
        }
        yield place, Row(typed, record.blank_columns)


def _rows(
    path: Path, skipped: int, delimiter: str, text_fields: Sequence[str], encoding: str | None
) -> Records:
    """Yield the place and the text cells of each row, but no blank row or repeated header.

    `skipped` lines stand above the header. A malformed row or header raises InputError.
    """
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
                cells = [(at, cell.strip()) for at, cell in enumerate(row) if cell.strip()]
                if any(at >= len(header) for at, _ in cells):
                    raise InputError(
                        f"{place}: more cells than the header has. Put quotes around text that "
                        f"holds {delimiter!r}."
                    )
                if cells and [cell.strip() for cell in row] != header:
                    record = {header[at] or f"column {at + 1}": cell for at, cell in cells}
                    if record.keys().isdisjoint(text_columns):
                        record[text_columns[0]] = ""
                    blank = [name for name in header if name and name not in record]
                    yield place, Row(record, blank)
        except csv.Error as error:
            raise InputError(
                f"{path}, line {skipped + rows.line_num}: {error}. Check the quotes there."
            ) from None


def parquet_records(path: Path) -> Records:
    """Yield each row's place and its record. An unreadable file raises InputError."""
    with needs_extra("files"):
        import pyarrow
        import pyarrow.parquet
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, record in enumerate(rows, 1):
            yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _find_header(path: Path, text_fields: Sequence[str], encoding: str | None) -> _Header | None:
    """Find the first line that names a text column. Return None if no early line does.

    The delimiter is a tab, or else what splits this line into most cells, one of them that name.
    The rows have no say, as the punctuation of their texts can pass for a delimiter. It sets the
    `csv` module's field size limit for the whole process.
    """
    csv.field_size_limit(MAX_LINE_CHARS)
    with open_text(path, encoding) as file:
        lines = list(islice(bounded_lines(file, path), _HEADER_WITHIN_LINES))
    for number, line in enumerate(lines):
        widths: dict[str, int] = {}
        for delimiter in _RECORD_DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if any(name.strip().lower() in text_fields for name in names):
                widths[delimiter] = len(names)
        if widths.get("\t", 0) > 1:  # names hold commas, but never tabs
            return _Header(number, "\t")
        if widths:
            return _Header(number, max(widths, key=widths.__getitem__))
    return None


@dataclass
class _Column:
    """What the cells of a CSV column show about whether it holds numbers."""

    delimiter: str
    ambiguous: str = ""
    """A cell that can be read in two ways."""
    decimal_places: set[int] = field(default_factory=set)
    has_trailing_zeros: bool = False

    def note(self, cell: str) -> None:
        """Take one cell into account. Every cell is noted before any is `typed`."""
        if number := self._number(cell):
            _, decimals, exponent = number.groups()
            if decimals and not exponent:
                self.decimal_places.add(len(decimals))
                if decimals.endswith("0") and decimals != ".0":
                    self.has_trailing_zeros = True
        elif LOCAL_DATE.fullmatch(cell) or GROUPED_OR_DECIMAL.fullmatch(cell):
            self.ambiguous = cell

    def typed(self, cell: str) -> Any:
        """Return the cell as a number if it is one in this column, and otherwise as text.

        Prices such as 1.10 and 1.25 are numbers. Versions such as 1.10 and 1.9 are text.
        """
        if self.has_trailing_zeros and len(self.decimal_places) > 1:
            return cell
        number = self._number(cell)
        return json.loads(number[0]) if number else cell

    def _number(self, cell: str) -> re.Match[str] | None:
        """Match the cell as a plain number, with a point as its decimal mark.

        With ";" as the delimiter, a comma counts as that point, and an ambiguous cell gives None.
        """
        if self.delimiter != ";":  # spreadsheets use that where the comma is the decimal mark
            return _PLAIN_NUMBER.fullmatch(cell)
        is_ambiguous = GROUPED_OR_DECIMAL.fullmatch(cell)
        return None if is_ambiguous else _PLAIN_NUMBER.fullmatch(cell.replace(",", "."))
