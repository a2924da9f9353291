"""Reading files of records: JSON, JSONL, CSV, TSV and Parquet."""

from __future__ import annotations

import csv
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from iter_plugins.core.errors import InputError, needs_extra
from iter_plugins.core.limits import MAX_JSON_BYTES, MAX_LINE_CHARS
from iter_plugins.core.lines import bounded_lines, open_text

Records = Iterator[tuple[str, Any]]
"""Each record with its place in the file."""
_HEADER_WITHIN = 20
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+([eE][+-][0-9]{1,2})?)?")
_GROUPED_OR_DECIMAL = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")


def json_records(path: Path) -> Records:
    with open_text(path) as file:
        text = file.read(MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes. Use JSONL.")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: not valid JSON ({error}). If it has a record on each line, name it .jsonl."
        ) from None
    if isinstance(value, dict) and len(value) == 1 and isinstance(next(iter(value.values())), list):
        [value] = value.values()
    for number, record in enumerate(value if isinstance(value, list) else [value], 1):
        yield f"{path}, record {number}", record


def csv_records(path: Path, text_fields: Sequence[str], verbatim: Sequence[str]) -> Records:
    """Cells that are plain numbers become numbers, except in the `verbatim` columns."""
    csv.field_size_limit(MAX_LINE_CHARS)
    skipped, delimiter = _header_of(path, text_fields)
    with open_text(path) as file:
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
                    record: dict[str, Any] = {}
                    for n, cell in cells:
                        name = header[n] or f"column {n + 1}"
                        is_text = name.lower() in verbatim
                        record[name] = cell if is_text else _typed(cell, delimiter, path)
                    if record.keys().isdisjoint(text_columns):
                        record[text_columns[0]] = ""
                    yield place, record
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


def _header_of(path: Path, text_fields: Sequence[str]) -> tuple[int, str]:
    """The header is the line that names the text column, and that shows the delimiter too."""
    with open_text(path) as file:
        lines = list(islice(bounded_lines(file, path), _HEADER_WITHIN))
    for number, line in enumerate(lines):
        splits = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in ",;\t|"}
        found = [d for d in splits if any(c.strip().lower() in text_fields for c in splits[d])]
        if found:
            return number, max(found, key=lambda delimiter: len(splits[delimiter]))
    raise InputError(
        f"{path}: no header names a text column ({', '.join(text_fields)}). It starts with "
        f"{''.join(lines)[:80]!r}. Name the column with --text-field."
    )


def _typed(cell: str, delimiter: str, path: Path) -> Any:
    number = cell
    if delimiter == ";":  # spreadsheets use it where the comma is the decimal mark
        if _GROUPED_OR_DECIMAL.fullmatch(cell):
            warnings.warn(
                f"{path}: cells such as 1,234 or 1.234 stay text, as the mark may be for decimals "
                "or for thousands. To filter on them as numbers, save the file comma-separated.",
                stacklevel=1,
            )
            return cell
        number = cell.replace(",", ".")
    return json.loads(number) if _PLAIN_NUMBER.fullmatch(number) else cell
