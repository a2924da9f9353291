"""Passages from files and folders, checked whole before any is stored."""

from __future__ import annotations

import json
import logging
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.lines import json_lines, located
from iter_plugins.core.names import DATABASE
from iter_plugins.core.passages import ID_FIELDS, TEXT_FIELDS, Passage, as_passage
from iter_plugins.ingest import documents, tables
from iter_plugins.ingest.records import Record, metadata_json

_logger = logging.getLogger("iter_plugins")
_DOCUMENTS: dict[str, Callable[[Path], tuple[str, str]]] = {
    **dict.fromkeys([".txt", ".md", ".markdown", ".rst"], documents.text_document),
    **dict.fromkeys([".html", ".htm"], documents.html_document),
    ".pdf": documents.pdf_document,
}
_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


@dataclass(frozen=True)
class Fields:
    """The user's own names for a record's fields."""

    id: str | None = None
    text: str | None = None
    title: str | None = None

    def passage_of(self, record: Any) -> Passage:
        named = {ours: theirs for ours, theirs in vars(self).items() if theirs}
        if not named or not isinstance(record, Mapping):
            return as_passage(record)
        keys = {str(key).strip().lower(): key for key in record}
        taken = {}
        for ours, theirs in named.items():
            if theirs.lower() in keys:
                taken[ours] = keys[theirs.lower()]
            elif ours != "title":
                raise InputError(f"No field {theirs!r}. The record has: {', '.join(record)}.")
        rest = {key: value for key, value in record.items() if key not in taken.values()}
        displaced = {key: rest.pop(key) for key in taken if key in rest}
        passage = as_passage({ours: record[key] for ours, key in taken.items()} | rest)
        return replace(passage, metadata=passage.metadata | displaced)


def read_records(
    paths: Sequence[Path], fields: Fields | None = None, split: bool | None = None
) -> Iterator[tuple[str, Record]]:
    """Each record with its place. A document's id is its path from the folder that was given."""
    fields = fields or Fields()
    for root in paths:
        for path in _files_in(root):
            origin, kind = str(root.resolve() / path.relative_to(root)), _kind(path)
            if kind not in _DOCUMENTS:
                for place, raw in _table(path, kind, fields):
                    with located(place):
                        record = Record.of(fields.passage_of(raw), split, origin)
                    yield place, record
                continue
            title, text = _DOCUMENTS[kind](path)
            if not text.strip():
                _logger.warning("Skipped %s: it has no text. A scan needs OCR first.", path)
                continue
            name = Path(root.resolve().name, path.relative_to(root)).as_posix()
            document = {"id": name, "title": title, "text": text, "source": name}
            with located(str(path)):
                record = Record.of(as_passage(document), split is not False, origin)
            yield str(path), record


class StagedRecords:
    """Records that have all been read without fault. They wait in a temporary database."""

    def __init__(self, records: Iterator[tuple[str, Record]]) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE records (id TEXT, place, record)")
        self._db.execute("CREATE INDEX by_id ON records (id)")
        self.count = 0
        try:
            for place, record in records:
                self._add(place, record)
        except sqlite3.Error as error:
            raise StorageError(
                f"Cannot write temporary files: {error}. Free space there."
            ) from None

    def __iter__(self) -> Iterator[Record]:
        for (stored,) in self._db.execute("SELECT record FROM records ORDER BY rowid"):
            *parts, metadata, split, origin = json.loads(stored)
            passage_id, title, text = parts
            passage = Passage(id=passage_id, title=title, text=text, metadata=json.loads(metadata))
            yield Record(passage, split, origin)

    def __contains__(self, record_id: object) -> bool:
        return bool(self._db.execute("SELECT 1 FROM records WHERE id = ?", [record_id]).fetchone())

    def close(self) -> None:
        self._db.close()

    def _add(self, place: str, record: Record) -> None:
        passage = record.passage
        parts = [passage.id, passage.title, passage.text, metadata_json(passage)]
        query = "SELECT place, record FROM records WHERE id = ? LIMIT 1"
        for first, stored in self._db.execute(query, [passage.id]).fetchall():
            if json.loads(stored)[:4] != parts:
                raise InputError(
                    f"{place}: the id {passage.id!r} is already used by {first}, with other "
                    "content. Give each record its own id, or name another field with --id-field."
                )
        row = [
            passage.id,
            place.encode(errors="replace").decode(),
            json.dumps([*parts, record.split, record.origin]),
        ]
        self._db.execute("INSERT INTO records VALUES (?, ?, ?)", row)
        self.count += 1


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _files_in(root: Path) -> Iterator[Path]:
    known = (*_TABLES, *_DOCUMENTS)
    if not root.exists():
        raise InputError(f"{root} does not exist. Check the path.")
    if not root.is_dir():
        if _kind(root) not in known:
            raise InputError(f"Cannot read {root}. The known kinds are: {', '.join(known)}.")
        yield root
        return
    for path in sorted(root.iterdir()):
        if path.name.startswith((".", "~$")) or (path / DATABASE).exists():
            continue
        if (path.is_dir() and not path.is_symlink()) or (path.is_file() and _kind(path) in known):
            yield from _files_in(path)
        else:
            _logger.warning("Skipped %s: it is not a kind of file that can be read.", path)


def _table(path: Path, kind: str, fields: Fields) -> tables.Records:
    if kind in (".csv", ".tsv"):
        texts = [fields.text.lower()] if fields.text else TEXT_FIELDS
        named = [name.lower() for name in vars(fields).values() if name]
        return tables.csv_records(path, texts, [*ID_FIELDS, *TEXT_FIELDS, "title", *named])
    if kind == ".parquet":
        return tables.parquet_records(path)
    return tables.json_records(path) if kind == ".json" else json_lines(path)
