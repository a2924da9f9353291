"""Records wait on disk until every file has been checked."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.passages import Passage, digest, well_formed
from iter_plugins.ingest.records import Record, metadata_json
from iter_plugins.ingest.structure import Mark


class StagedRecords:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE records (id TEXT, digest, place, record)")
        self._db.execute("CREATE INDEX by_id ON records (id)")

    def __len__(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM records").fetchone()[0])

    def __iter__(self) -> Iterator[Record]:
        for (stored,) in self._db.execute("SELECT record FROM records ORDER BY rowid"):
            passage_id, title, text, metadata, split, origin, marks = json.loads(stored)
            passage = Passage(id=passage_id, title=title, text=text, metadata=json.loads(metadata))
            yield Record(passage, split, origin, [Mark(*mark) for mark in marks])

    def __contains__(self, record_id: object) -> bool:
        return bool(self._db.execute("SELECT 1 FROM records WHERE id = ?", [record_id]).fetchone())

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def whole_or_nothing(self) -> Iterator[None]:
        try:
            with self._db:
                yield
        except sqlite3.Error as error:
            raise StorageError(
                f"Cannot write temporary files: {error}. Free space there."
            ) from None

    def add(self, place: str, record: Record) -> None:
        passage = record.passage
        parts = [passage.id, passage.title, passage.text, metadata_json(passage)]
        query, content = "SELECT place FROM records WHERE id = ? AND digest != ?", digest(parts)
        if first := self._db.execute(query, [passage.id, content]).fetchone():
            raise InputError(
                f"the id {passage.id!r} is already used by {first[0]}, with other content. Give "
                "each record its own id, or name another field with --id-field."
            )
        stored = json.dumps([*parts, record.split, record.origin, record.marks])
        row = [passage.id, content, well_formed(place), stored]
        self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?)", row)
