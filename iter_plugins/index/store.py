"""The SQLite database: the only source of truth.

A row never changes. Replacing a passage removes its row and adds a new one, so anything derived
catches up by reading the rows and the removals that are newer than itself.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.errors import StorageError
from iter_plugins.core.filters import Combination, Filter, field_values
from iter_plugins.core.passages import Passage, PassageKey
from iter_plugins.core.vectors import Vectors

INDEX_VERSION = 1
Rows = NDArray[np.int64]
_BATCH = 8192
_CACHE_KIB = 32_768
_AMONG = "IN (SELECT value FROM json_each(?))"
_COMPARISONS = {"$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
_SCHEMA = f"""
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
BEGIN;
PRAGMA user_version = {INDEX_VERSION};
CREATE TABLE info (key TEXT PRIMARY KEY, value);
CREATE TABLE passages (
    row INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    document TEXT,
    origin TEXT,
    digest TEXT NOT NULL,
    metadata TEXT NOT NULL,
    title TEXT NOT NULL,
    text TEXT NOT NULL
);
CREATE INDEX by_digest ON passages (digest);
CREATE INDEX by_document ON passages (document) WHERE document IS NOT NULL;
CREATE TABLE vectors (row INTEGER PRIMARY KEY, vector BLOB NOT NULL);
CREATE TABLE fields (
    field TEXT, value, row INTEGER, PRIMARY KEY (field, value, row)
) WITHOUT ROWID;
CREATE TABLE removals (number INTEGER PRIMARY KEY, row INTEGER NOT NULL);
"""


class Version(NamedTuple):
    rows: int = 0
    removals: int = 0


@dataclass(frozen=True)
class Entry:
    """A passage as it is stored."""

    id: str
    document: str | None
    """The id of the document that it was split from."""
    origin: str | None
    """The file that it was read from."""
    digest: str
    """Of the text that the encoder reads."""
    metadata: str
    title: str
    text: str


class Store:
    """One connection. The caller keeps threads apart."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _explained(path):
            self._db = sqlite3.connect(
                path, timeout=60, isolation_level=None, check_same_thread=False
            )
            self._db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > INDEX_VERSION:
            raise StorageError(
                f"The index {path.parent} has format version {version}, and this release reads "
                f"up to {INDEX_VERSION}. Upgrade iter-plugins."
            )

    @classmethod
    def create(cls, path: Path, settings: dict[str, Any], dimension: int) -> None:
        """The database appears whole or not at all."""
        unfinished = path.with_suffix(".new")
        store = cls(unfinished)
        with _explained(path):
            store._db.executescript(_SCHEMA)
            store._db.executemany(
                "INSERT INTO info VALUES (?, ?)",
                [
                    ("settings", json.dumps(settings)),
                    ("count", 0),
                    ("vector_sum", np.zeros(dimension).tobytes()),
                ],
            )
            store._db.execute("COMMIT")
            store.close()
            unfinished.replace(path)

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[None]:
        """Everything inside sees one state of the database, and is written whole or not at all."""
        with _explained(self.path), self._db:
            self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield

    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self._info("settings")))

    def save_settings(self, settings: dict[str, Any]) -> None:
        self._set_info("settings", json.dumps(settings))

    def count(self) -> int:
        return int(self._info("count"))

    def mean_vector(self) -> Vectors:
        total = np.frombuffer(self._info("vector_sum"))
        return (total / max(self.count(), 1)).astype(np.float32)

    def version(self) -> Version:
        rows, removals = self._db.execute(
            "SELECT (SELECT seq FROM sqlite_sequence), (SELECT max(number) FROM removals)"
        ).fetchone()
        return Version(rows or 0, removals or 0)

    def passages(self, rows: Sequence[int]) -> dict[int, Passage]:
        return dict(self._passages(f"row {_AMONG}", json.dumps(rows)))

    def passage(self, passage_id: str) -> Passage | None:
        return next((passage for _, passage in self._passages("id = ?", passage_id)), None)

    def pieces(self, document: str) -> list[Passage]:
        return [passage for _, passage in self._passages("document = ?", document)]

    def rows_of(self, keys: Collection[PassageKey]) -> dict[PassageKey, int]:
        """0 for a passage that is gone or has changed."""
        query = f"SELECT row, id, digest FROM passages WHERE id {_AMONG}"
        found = self._db.execute(query, [json.dumps([passage_id for passage_id, _ in keys])])
        rows = {(key, known): row for row, key, digest in found for known in (digest, "")}
        return {key: rows.get(key, 0) for key in keys}

    def entries_of(self, ids: Sequence[str]) -> dict[int, Entry]:
        """The stored passages that have one of these ids, or were split from one."""
        found = self._db.execute(
            f"SELECT * FROM passages WHERE id {_AMONG} OR document {_AMONG}", [json.dumps(ids)] * 2
        )
        return {row: Entry(*columns) for row, *columns in found}

    def origins(self) -> Iterator[tuple[str, str]]:
        """The id of each record that came from a file, with that file."""
        return self._db.execute(
            "SELECT coalesce(document, id), origin FROM passages WHERE origin IS NOT NULL"
        )

    def vectors(self, rows: Sequence[int]) -> tuple[Rows, Vectors]:
        """The vectors of those rows that still exist."""
        query = f"SELECT row, vector FROM vectors WHERE row {_AMONG} ORDER BY row"
        return _arrays(self._db.execute(query, [json.dumps(rows)]).fetchall())

    def vectors_by_digest(self, digests: Sequence[str]) -> dict[str, Vectors]:
        found = self._db.execute(
            f"SELECT digest, vector FROM passages JOIN vectors USING (row) WHERE digest {_AMONG}",
            [json.dumps(digests)],
        )
        return {digest: np.frombuffer(vector, "<f4") for digest, vector in found}

    def vectors_after(self, row: int) -> Iterator[tuple[Rows, Vectors]]:
        cursor = self._db.execute("SELECT row, vector FROM vectors WHERE row > ?", [row])
        while batch := cursor.fetchmany(_BATCH):
            yield _arrays(batch)

    def passages_after(self, row: int) -> Iterator[tuple[int, Passage]]:
        return self._passages("row > ?", row)

    def removed_after(self, removal: int) -> Rows:
        return self._rows("SELECT row FROM removals WHERE number > ?", [removal])

    def rows_matching(self, rule: Filter | None) -> Rows:
        """In ascending order. Agrees with `filters.matches`."""
        if rule is None or rule == Combination("$and", ()):
            return self._rows("SELECT row FROM passages INDEXED BY by_digest", [])
        if isinstance(rule, Combination):
            parts = [self.rows_matching(part) for part in rule.parts]
            rows, counts = np.unique(
                np.concatenate([np.empty(0, np.int64), *parts]), return_counts=True
            )
            if rule.operator == "$nor":
                return np.setdiff1d(self.rows_matching(None), rows, assume_unique=True)
            return rows[counts == len(parts)] if rule.operator == "$and" else rows
        if rule.operator == "$in":
            test = f"value IN ({', '.join('?' * len(rule.values))})"
        else:
            # SQLite sorts every number before every text; a range must stay within its kind.
            kind = ">=" if isinstance(rule.values[0], str) else "<"
            test = f"value {_COMPARISONS[rule.operator]} ? AND value {kind} ''"
        query = f"SELECT row FROM fields WHERE field = ? AND {test}"
        return self._rows(query, [rule.field, *rule.values])

    def insert(self, entries: Sequence[Entry], vectors: Vectors) -> None:
        for entry, vector in zip(entries, vectors.astype("<f4"), strict=True):
            row = self._db.execute(
                "INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
                list(vars(entry).values()),
            ).lastrowid
            self._db.execute("INSERT INTO vectors VALUES (?, ?)", [row, vector.tobytes()])
            self._db.executemany(
                "INSERT OR IGNORE INTO fields VALUES (?, ?, ?)", _fields(entry, row)
            )
        self._adjust_totals(vectors, +1)

    def remove(self, entries: dict[int, Entry]) -> None:
        self._adjust_totals(self.vectors(list(entries))[1], -1)
        for row, entry in entries.items():
            self._db.execute("DELETE FROM passages WHERE row = ?", [row])
            self._db.execute("DELETE FROM vectors WHERE row = ?", [row])
            self._db.execute("INSERT INTO removals VALUES (NULL, ?)", [row])
            self._db.executemany(
                "DELETE FROM fields WHERE field = ? AND value = ? AND row = ?", _fields(entry, row)
            )

    def _adjust_totals(self, vectors: Vectors, sign: int) -> None:
        if len(vectors):
            total = np.frombuffer(self._info("vector_sum")) + sign * vectors.sum(0, np.float64)
            self._set_info("vector_sum", total.tobytes())
            self._set_info("count", self.count() + sign * len(vectors))

    def _passages(self, condition: str, value: object) -> Iterator[tuple[int, Passage]]:
        query = f"SELECT row, id, title, text, metadata, digest FROM passages WHERE {condition}"
        for row, key, title, text, metadata, digest in self._db.execute(query, [value]):
            fields = json.loads(metadata) if metadata != "{}" else {}
            yield row, Passage(id=key, title=title, text=text, metadata=fields, text_digest=digest)

    def _rows(self, query: str, values: Sequence[object]) -> Rows:
        # One string instead of a tuple for each row: several times faster on large results.
        [joined] = self._db.execute(f"SELECT group_concat(row) FROM ({query})", values).fetchone()
        return np.unique(np.fromstring(joined or "", np.int64, sep=","))

    def _info(self, key: str) -> Any:
        return self._db.execute("SELECT value FROM info WHERE key = ?", [key]).fetchone()[0]

    def _set_info(self, key: str, value: object) -> None:
        self._db.execute("UPDATE info SET value = ? WHERE key = ?", [value, key])


def among(rows: Rows, ascending: Rows) -> NDArray[np.bool_]:
    """Which rows are in a sorted array. Unlike np.isin, it does not read all of it."""
    if not len(ascending):
        return np.zeros(len(rows), bool)
    found: NDArray[np.bool_] = ascending[np.searchsorted(ascending, rows) % len(ascending)] == rows
    return found


def best_rows(ranked: Rows, limit: int, skipped: Rows) -> Rows:
    """The first `limit` rows, and as many more as it takes to have `limit` that are not skipped."""
    is_new = ~among(ranked, skipped)
    best: Rows = ranked[(is_new & (is_new.cumsum() <= limit)) | (np.arange(len(ranked)) < limit)]
    return best


def _fields(entry: Entry, row: int | None) -> Iterable[tuple[object, ...]]:
    return ((field, value, row) for field, value in field_values(json.loads(entry.metadata)))


def _arrays(found: list[tuple[int, bytes]]) -> tuple[Rows, Vectors]:
    rows = np.fromiter((row for row, _ in found), np.int64, len(found))
    vectors = np.frombuffer(b"".join(vector for _, vector in found), "<f4")
    return rows, vectors.reshape(len(rows), -1 if found else 0)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.ProgrammingError as error:
        raise StorageError(f"Cannot use the index {path.parent}: {error} Open it again.") from None
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise StorageError(
                f"The database {path} is damaged ({error}). Restore it from a backup, or index "
                "the corpus again into a new folder."
            ) from error
        raise StorageError(
            f"Cannot use {path}: {error}. Check the free space and the folder's permissions. "
            "Every finished batch is kept."
        ) from error
