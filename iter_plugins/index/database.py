"""The SQLite database: the only source of truth.

A row's text and metadata never change. Replacing a passage removes its row and adds a new one, so
anything derived catches up by reading the rows and removals that are newer than itself.
"""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from iter_plugins.core.errors import StorageError
from iter_plugins.core.filters import Scalar, field_values
from iter_plugins.core.passages import Passage, PassageKey
from iter_plugins.encoders.base import Vectors
from iter_plugins.index.schema import (
    INDEX_VERSION,
    TO_VERSION_2,
    TO_VERSION_3,
    TO_VERSION_4,
    VERSION_1,
    Entry,
    Rows,
    Stored,
    given_id_in_version_3,
    stored_passage,
)
from iter_plugins.ingest.records import Note
from iter_plugins.system.files import identity_of, replacing
from iter_plugins.text.mentions import HEADER, term_sequence
from iter_plugins.text.words import Analyzer, analyzer_for

_BATCH = 8192
_CACHE_KIB = 32_768
_AMONG = "IN (SELECT value FROM json_each(?))"
_COLUMNS = {"$id": "id", "$document": "coalesce(document, id)", "$title": "title"}
ISO_GLOB = "'[0-9][0-9][0-9][0-9]-[0-9][0-9]*'"


class NeedsUpgradeError(StorageError):
    """The database is of an older format, and cannot be written."""


class Version(NamedTuple):
    rows: int = 0
    removals: int = 0


class Listing(NamedTuple):
    """One passage, as far as a list of documents needs it."""

    row: int
    id: str
    document: str
    origin: str | None
    title: str
    characters: int


class PieceText(NamedTuple):
    """A passage with its share of its document's text."""

    row: int
    id: str
    document: str
    title: str
    headings: str
    """As JSON."""
    text: str


class Database:
    """One connection. The caller keeps threads apart."""

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.path, self.identity = path, identity_of(path)
        # Without its log beside it, SQLite can open a read-only folder's database only as frozen.
        mode = "?mode=ro" if Path(f"{path}-wal").exists() else "?immutable=1"
        with _explained(path):
            self._db = sqlite3.connect(
                path.absolute().as_uri() + mode if read_only else path,
                timeout=60,
                isolation_level=None,
                check_same_thread=False,
                uri=read_only,
            )
            self._db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            version = self._format()
        if version > INDEX_VERSION:
            raise StorageError(
                f"The index {path.parent} has format version {version}, and this release reads "
                f"up to {INDEX_VERSION}. Upgrade iter-plugins."
            )
        if version == 1 and read_only:
            raise NeedsUpgradeError(f"The index {path.parent} must be writable to be upgraded.")
        if version == 1:
            self._upgrade()

    @classmethod
    def create(cls, path: Path, settings: dict[str, Any], dimension: int) -> None:
        """The database appears whole or not at all."""
        with _explained(path), replacing(path) as unfinished:
            database = cls(unfinished)
            database._db.executescript(VERSION_1)
            database._db.executemany(
                "INSERT INTO info VALUES (?, ?)",
                [
                    ("settings", json.dumps(settings)),
                    ("count", 0),
                    ("vector_sum", np.zeros(dimension).tobytes()),
                ],
            )
            database._db.execute("COMMIT")
            database._upgrade()
            database.close()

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

    def analyzer(self) -> Analyzer:
        return analyzer_for(self.settings().get("language", "english"))

    def mean_length(self) -> float:
        """Of a passage, in terms."""
        return float(self._info("term_count") / max(self.count(), 1))

    def terms(self, rows: Sequence[int]) -> dict[int, bytes]:
        return dict(self._db.execute(f"SELECT * FROM terms WHERE row {_AMONG}", [json.dumps(rows)]))

    def terms_after(self, row: int) -> Iterator[tuple[int, bytes]]:
        return self._db.execute("SELECT * FROM terms WHERE row > ?", [row])

    def names_after(self, row: int) -> list[tuple[int, bytes]]:
        return self._db.execute("SELECT * FROM names WHERE row > ?", [row]).fetchall()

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

    def candidates(self, rows: Sequence[int]) -> tuple[dict[int, tuple[Passage, bytes]], Vectors]:
        """Those rows that still exist, each with its passage and terms, and their vectors."""
        columns = "row, length(terms), id, document, NULL, digest, metadata, title, text, part"
        listed, terms, vectors = self._in_one_step(
            f"SELECT json_group_array(json_array({columns})), {_joined('terms')}, "
            f"{_joined('vector')} FROM passages JOIN terms USING (row) JOIN vectors USING (row) "
            f"WHERE row {_AMONG}",
            rows,
        )
        found, start = {}, 0
        for row, size, *fields in listed:
            found[row] = stored_passage(*fields), terms[start : start + size]
            start += size
        return found, _matrix(vectors, len(found))

    def passage(self, passage_id: str) -> Passage | None:
        return next((passage for _, passage in self._passages("id = ?", passage_id)), None)

    def pieces(self, document: str) -> list[Passage]:
        """In the order of the document."""
        found = [passage for _, passage in self._passages("document = ?", document)]
        return sorted(found, key=lambda piece: int(piece.id.rpartition("#")[2]))

    def piece_count(self, document: str) -> int:
        query = "SELECT count(*) FROM passages WHERE document = ?"
        return int(self._db.execute(query, [document]).fetchone()[0])

    def beside(self, passage_id: str, step: int, most: int) -> Iterator[Entry]:
        """The passage, and those that were added after it or, with a step of -1, before it."""
        sign, order = (">=", "ASC") if step > 0 else ("<=", "DESC")
        own = "SELECT row FROM passages WHERE id = ?"
        query = f"SELECT * FROM passages WHERE row {sign} ({own}) ORDER BY row {order} LIMIT ?"
        return (Entry(*columns) for _, *columns in self._db.execute(query, [passage_id, most]))

    def passages_at(self, rows: Sequence[int]) -> dict[int, Passage]:
        return dict(self._passages(f"row {_AMONG}", json.dumps(rows)))

    def outlines_at(self, rows: Sequence[int]) -> Iterator[tuple[int, Passage]]:
        """Without their text: what a filter can see."""
        listed = "json_group_array(json_array(row, id, document, title, metadata))"
        [found] = self._in_one_step(f"SELECT {listed} FROM passages WHERE row {_AMONG}", rows)
        for row, key, document, title, metadata in found:
            yield (
                row,
                stored_passage(key, document, None, "", metadata, title, "", document and "{}"),
            )

    def row_ranges(self, length: int) -> list[tuple[int, int, int]]:
        """For each range of so many rows that has any: its number, its count and its last row."""
        query = "SELECT count(*), max(row) FROM names WHERE row >= ? AND row < ?"
        found = [
            (number, *self._db.execute(query, [number * length, (number + 1) * length]).fetchone())
            for number in range(self.version().rows // length + 1)
        ]
        return [(number, count, last) for number, count, last in found if count]

    def texts_of_range(self, start: int, stop: int) -> Iterator[PieceText]:
        """The documents whose first row is in a range, each as its pieces in order."""
        own_text = (
            "iif(part IS NULL, text, coalesce(json_extract(part, '$.before'), '') || "
            "substr(text, 1 + coalesce(json_extract(part, '$.repeated'), 0)) || "
            "coalesce(json_extract(part, '$.after'), ''))"
        )
        headings = "coalesce(json_extract(part, '$.headings'), '')"
        query = f"""
            WITH firsts AS (
                SELECT min(row) AS first, document FROM passages
                WHERE row >= ?1 AND row < ?2 AND document IS NOT NULL GROUP BY document
                HAVING first = (
                    SELECT min(row) FROM passages AS own WHERE own.document = passages.document
                )
            ), chosen AS (
                SELECT first, row FROM firsts JOIN passages USING (document) UNION ALL
                SELECT row, row FROM passages WHERE row >= ?1 AND row < ?2 AND document IS NULL
            )
            SELECT row, id, coalesce(document, id), title, {headings}, {own_text}
            FROM chosen JOIN passages USING (row) ORDER BY first, length(id), id
        """
        return map(PieceText._make, self._db.execute(query, [start, stop]))

    def first_entry(self, record_id: str) -> Entry | None:
        """The passage of this id, or a piece of the document of this id."""
        query = "SELECT * FROM passages WHERE id = ?1 OR document = ?1 LIMIT 1"
        found = self._db.execute(query, [record_id]).fetchone()
        return Entry(*found[1:]) if found else None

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

    def origins(self) -> list[str]:
        """The files that passages came from."""
        query = "SELECT DISTINCT origin FROM passages WHERE origin IS NOT NULL"
        return [origin for (origin,) in self._db.execute(query)]

    def records_from(self, origin: str) -> list[Stored]:
        query = (
            "SELECT coalesce(document, id), given_id, metadata FROM passages "
            "INDEXED BY by_origin WHERE origin = ? GROUP BY 1"
        )
        found = self._db.execute(query, [origin])
        return [Stored(key, given or key, json.loads(metadata)) for key, given, metadata in found]

    def ids_like_pieces_of(self, document: str) -> list[str]:
        """The records that are named as a piece of this document would be, but are none."""
        query = (
            "SELECT coalesce(document, id) FROM passages WHERE id > ?1 || '#' AND id < ?1 || '$' "
            "AND document IS NOT ?1"
        )
        return [key for (key,) in self._db.execute(query, [document])]

    def given_ids(self) -> dict[str, str]:
        """For each stored id that is not its record's own, that one."""
        if self._format() >= 4:
            query = "SELECT coalesce(document, id), given_id FROM passages WHERE given_id NOT NULL"
            return dict(self._db.execute(query))
        field = self.settings().get("tenant_field")
        query = "SELECT coalesce(document, id), metadata FROM passages WHERE instr(id, '~')"
        found = {
            key: given_id_in_version_3(key, data, field) for key, data in self._db.execute(query)
        }
        return {key: given for key, given in found.items() if given}

    def set_origin(self, record_id: str, origin: str) -> None:
        """The one change that a row may undergo. Nothing is derived from it."""
        query = "UPDATE passages SET origin = ?2 WHERE id = ?1 OR document = ?1"
        self._db.execute(query, [record_id, origin])

    def listing(self) -> Iterator[Listing]:
        columns = "row, id, coalesce(document, id), origin, title, length(text)"
        return map(Listing._make, self._db.execute(f"SELECT {columns} FROM passages"))

    def field_names(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT DISTINCT field FROM fields")]

    def notes(self) -> list[Note]:
        found = self._db.execute("SELECT * FROM notes") if self._format() > 2 else ()
        return [Note(*row[:4]) for row in found]

    def replace_notes(
        self, is_old: Callable[[str], bool], new: Iterable[Note], tenant: str | None
    ) -> None:
        """Those of one tenant, or of all. `is_old` is asked about each one's file."""
        stored = self._db.execute(
            "SELECT rowid, origin FROM notes WHERE tenant = coalesce(?, tenant)", [tenant]
        )
        old = [[key] for key, origin in stored.fetchall() if is_old(origin)]
        self._db.executemany("DELETE FROM notes WHERE rowid = ?", old)
        self._db.executemany(
            "INSERT INTO notes VALUES (?, ?, ?, ?, ?)", ([*one, tenant] for one in new)
        )

    def vectors(self, rows: Sequence[int]) -> tuple[Rows, Vectors]:
        """The vectors of those rows that still exist."""
        query = f"SELECT json_group_array(row), {_joined('vector')} FROM vectors WHERE row {_AMONG}"
        parts = [
            self._in_one_step(query, rows[n : n + _BATCH]) for n in range(0, len(rows), _BATCH)
        ]
        found = np.array([row for some, _ in parts for row in some], np.int64)
        return found, _matrix(b"".join(joined for _, joined in parts), len(found))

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

    def all_rows(self) -> Rows:
        return self._rows("SELECT row FROM passages INDEXED BY by_digest", [])

    def rows_with(self, field: str, test: str, *values: object) -> Rows:
        """The rows that have a value of the field which passes an SQL test, in ascending order."""
        query = f"SELECT row FROM {_values(field)} WHERE {test}"
        return self._rows(query, [field, *values])

    def count_with(self, field: str, test: str, *values: object, most: int) -> int:
        query = f"SELECT count(*) FROM (SELECT 1 FROM {_values(field)} WHERE {test} LIMIT {most})"
        return int(self._db.execute(query, [field, *values]).fetchone()[0])

    def values_of(self, field: str, test: str, *values: object) -> list[Scalar]:
        query = f"SELECT DISTINCT value FROM {_values(field)} WHERE {test}"
        return [value for (value,) in self._db.execute(query, [field, *values])]

    def few_values(
        self, field: str, start: Scalar, most: int, *, skips_dates: bool
    ) -> list[Scalar] | None:
        """The field's values from `start` on, by one look-up each. None if there are more."""
        if field in _COLUMNS:
            return None
        first = "SELECT min(value) FROM fields WHERE field = ?1 AND value"
        past = (
            f"iif(v GLOB {ISO_GLOB}, substr(v, 1, 7) || char(1114111), v)" if skips_dates else "v"
        )
        steps = (
            f"{first} >= ?2 UNION ALL SELECT ({first} > {past}) FROM s WHERE v NOT NULL LIMIT ?3"
        )
        query = f"WITH RECURSIVE s(v) AS ({steps}) SELECT v FROM s WHERE v NOT NULL"
        found = self._db.execute(query, [field, start, most + 1]).fetchall()
        return [value for (value,) in found] if len(found) <= most else None

    def tally(self, field: str, rows: Rows) -> list[tuple[Scalar, int]]:
        """The field's values with their numbers of documents, most first. Times count by day."""
        day = "iif(value GLOB '[0-9][0-9][0-9][0-9]-??-??[T ]*', substr(value, 1, 10), value)"
        query = (
            f"SELECT {day}, count(DISTINCT coalesce(document, id)) FROM {_values(field)} "
            f"CROSS JOIN passages USING (row) WHERE value != '' AND +row {_AMONG} "
            "GROUP BY 1 ORDER BY 2 DESC, 1"
        )
        return self._db.execute(query, [field, json.dumps(rows.tolist())]).fetchall()

    def has_one_value(self, field: str) -> bool:
        """Whether no passage is known to hold a list in the field."""
        row, listed = self._listed_fields()
        return row == self.version().rows and field not in listed

    def prepare_for_filters(self) -> None:
        """This only makes them faster, so it is no part of the format."""
        self._db.execute("CREATE INDEX IF NOT EXISTS by_title ON passages (title)")
        row, listed = self._listed_fields()
        query = "SELECT metadata FROM passages WHERE row > ? AND instr(metadata, '[')"
        for (metadata,) in self._db.execute(query, [row]):
            counts = Counter(field for field, _ in field_values(json.loads(metadata)))
            listed += [
                field for field, count in counts.items() if count > 1 and field not in listed
            ]
        state = json.dumps([self.version().rows, listed])
        self._db.execute("INSERT OR REPLACE INTO info VALUES ('listed_fields', ?)", [state])

    def _listed_fields(self) -> tuple[int, list[str]]:
        found = self._db.execute("SELECT value FROM info WHERE key = 'listed_fields'").fetchone()
        row, listed = json.loads(found[0]) if found else (0, [])
        return row, listed

    def insert(self, entries: Sequence[Entry], vectors: Vectors) -> None:
        rows = {}
        for entry, vector in zip(entries, vectors.astype("<f4"), strict=True):
            row = self._db.execute(
                "INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                list(vars(entry).values()),
            ).lastrowid
            assert row is not None
            rows[row] = entry.passage
            self._db.execute("INSERT INTO vectors VALUES (?, ?)", [row, vector.tobytes()])
            self._db.executemany(
                "INSERT OR IGNORE INTO fields VALUES (?, ?, ?)", _fields(entry, row)
            )
        self._insert_terms(rows.items())
        self._adjust_totals(vectors, +1)

    def remove(self, entries: dict[int, Entry]) -> None:
        self._adjust_totals(self.vectors(list(entries))[1], -1)
        lengths = (len(terms) // 4 - HEADER for terms in self.terms(list(entries)).values())
        self._set_info("term_count", self._info("term_count") - sum(lengths))
        for row, entry in entries.items():
            self._db.execute("DELETE FROM terms WHERE row = ?", [row])
            self._db.execute("DELETE FROM names WHERE row = ?", [row])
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

    def _insert_terms(self, passages: Iterable[tuple[int, Passage]]) -> None:
        analyzer, total = self.analyzer(), self._info("term_count")
        for row, passage in passages:
            terms = term_sequence(passage, analyzer)
            self._db.execute("INSERT INTO terms VALUES (?, ?)", [row, terms])
            self._db.execute("INSERT INTO names VALUES (?, ?)", [row, terms[8 : 4 * HEADER]])
            total += len(terms) // 4 - HEADER
        self._set_info("term_count", total)

    def _format(self) -> int:
        return int(self._db.execute("PRAGMA user_version").fetchone()[0])

    def prepare_for_writing(self) -> None:
        for statement in TO_VERSION_3 if self._format() == 2 else ():
            self._db.execute(statement)
        if self._format() == 3:
            given_ids = self.given_ids()
            for statement in TO_VERSION_4:
                self._db.execute(statement)
            query = "UPDATE passages SET given_id = ?2 WHERE id = ?1 OR document = ?1"
            self._db.executemany(query, given_ids.items())

    def _upgrade(self) -> None:
        with self.transaction(write=True):
            if self._format() == 1:
                for statement in TO_VERSION_2:
                    self._db.execute(statement)
                self._insert_terms(self.passages_after(0))

    def _passages(self, condition: str, *values: object) -> Iterator[tuple[int, Passage]]:
        for row, *columns in self._db.execute(f"SELECT * FROM passages WHERE {condition}", values):
            yield row, stored_passage(*columns)

    def _in_one_step(self, query: str, rows: Sequence[int]) -> list[Any]:
        """Python gives up its lock for every row that it fetches, which stalls other searches."""
        listed, *joined = self._db.execute(query, [str(list(rows))]).fetchone()
        return [json.loads(listed), *(blob or b"" for blob in joined)]

    def _rows(self, query: str, values: Sequence[object]) -> Rows:
        # One string instead of a tuple for each row: several times faster on large results.
        [joined] = self._db.execute(f"SELECT group_concat(row) FROM ({query})", values).fetchone()
        return ascending(np.fromstring(joined or "", np.int64, sep=","))

    def _info(self, key: str) -> Any:
        return self._db.execute("SELECT value FROM info WHERE key = ?", [key]).fetchone()[0]

    def _set_info(self, key: str, value: object) -> None:
        self._db.execute("UPDATE info SET value = ? WHERE key = ?", [value, key])


def _values(field: str) -> str:
    """A table of rows and their values. Its one parameter is the field."""
    if column := _COLUMNS.get(field):
        return f"(SELECT row, {column} AS value FROM passages WHERE ? NOT NULL AND value NOT NULL)"
    return "(SELECT row, value FROM fields WHERE field = ?)"


def ascending(rows: Rows) -> Rows:
    """Each once. Marking them is several times faster than sorting many."""
    marks = np.zeros(rows.max(initial=0) + 1, bool)
    marks[rows] = True
    return marks.nonzero()[0]


def _joined(column: str) -> str:
    return f"CAST(group_concat({column}, '') AS BLOB)"


def _fields(entry: Entry, row: int) -> Iterable[tuple[object, ...]]:
    return ((field, value, row) for field, value in field_values(json.loads(entry.metadata)))


def _arrays(found: list[tuple[int, bytes]]) -> tuple[Rows, Vectors]:
    rows = np.fromiter((row for row, _ in found), np.int64, len(found))
    return rows, _matrix(b"".join(vector for _, vector in found), len(rows))


def _matrix(joined: bytes, count: int) -> Vectors:
    return np.frombuffer(joined, "<f4").reshape(count, -1 if count else 0)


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
