"""The SQLite database: the only source of truth.

A row's text and metadata never change. Replacing a passage removes its row and adds a new one, so
anything derived catches up by reading the rows and removals that are newer than itself. Vectors
come later, in the order of the rows, and what is derived from them catches up to `encoded_row`.
"""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from iter_plugins.core.errors import StorageError
from iter_plugins.core.filters import Scalar, field_values
from iter_plugins.core.passages import Passage, PassageKey
from iter_plugins.encoders.base import Vectors
from iter_plugins.index.entries import Entry, Listing, PieceText, Rows, Stored, stored_passage
from iter_plugins.index.local.schema import (
    INDEX_VERSION,
    TO_VERSION_2,
    TO_VERSION_3,
    TO_VERSION_4,
    VERSION_1,
    given_id_in_version_3,
)
from iter_plugins.ingest.records import Note, StoredFile
from iter_plugins.system.files import identity_of, replacing
from iter_plugins.text.mentions import HEADER, term_sequence
from iter_plugins.text.words import Analyzer, analyzer_for

_BATCH = 8192
"""How many rows' vectors are read at once."""
_CACHE_KIB = 32_768
"""The size of each connection's page cache, in KiB."""
_AMONG = "IN (SELECT value FROM json_each(?))"
"""SQL that tests for membership in a list, which is given as one JSON parameter."""
_COLUMNS = {"$id": "id", "$document": "coalesce(document, id)", "$title": "title"}
"""The SQL for the filter fields that are columns of `passages` and not metadata."""
ISO_GLOB = "'[0-9][0-9][0-9][0-9]-[0-9][0-9]*'"
"""An SQL GLOB pattern for text that starts like an ISO date."""


class NeedsUpgradeError(StorageError):
    """The database is of an older format, and cannot be written."""


class Version(NamedTuple):
    """A state of the database. Both numbers only grow."""

    rows: int = 0
    """The highest row that was ever added."""
    removals: int = 0
    """The number of the latest removal."""


class Database:
    """One connection, which implements `Records`. The caller keeps threads apart."""

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        """Connect to the file, and upgrade it in place if it is of format 1.

        With `read_only`, that format raises NeedsUpgradeError. One that is too new raises
        StorageError.
        """
        self.path = path
        self.identity = identity_of(path)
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
    def create(cls, path: Path, settings: dict[str, Any]) -> None:
        """Make an empty database with these settings. It appears whole or not at all."""
        with _explained(path), replacing(path) as unfinished:
            database = cls(unfinished)
            database._db.executescript(VERSION_1)
            database._db.executemany(
                "INSERT INTO info VALUES (?, ?)",
                [
                    ("settings", json.dumps(settings)),
                    ("count", 0),
                    ("vector_sum", np.zeros(settings["dimension"]).tobytes()),
                ],
            )
            database._db.execute("COMMIT")
            database._upgrade()
            with database.transaction(write=True):
                database.prepare_for_writing()
            database.close()

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[None]:
        """Run the block on one state of the database, and write all of it or nothing.

        SQLite's errors become StorageError.
        """
        with _explained(self.path), self._db:
            self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield

    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self._info("settings")))

    def save_settings(self, settings: dict[str, Any]) -> None:
        """Replace all the settings. A changed dimension also resets the sum of the vectors."""
        self._set_info("settings", json.dumps(settings))
        if settings["dimension"] != self._dimension():  # it has just been given a model
            self._set_info("vector_sum", np.zeros(settings["dimension"]).tobytes())

    def analyzer(self) -> Analyzer:
        return analyzer_for(self.settings().get("language", "english"))

    def mean_length(self) -> float:
        """Return the mean length of a passage, in terms."""
        return float(self._info("term_count") / max(self.count(), 1))

    def terms(self, rows: Sequence[int]) -> dict[int, bytes]:
        """Return the term sequences of these rows, by row."""
        return dict(self._db.execute(f"SELECT * FROM terms WHERE row {_AMONG}", [json.dumps(rows)]))

    def terms_after(self, row: int) -> Iterator[tuple[int, bytes]]:
        """Yield each row after this one with its term sequence."""
        return self._db.execute("SELECT * FROM terms WHERE row > ?", [row])

    def names_after(self, row: int) -> list[tuple[int, bytes]]:
        """Return each row after this one with its hashed names, as 32-bit numbers."""
        return self._db.execute("SELECT * FROM names WHERE row > ?", [row]).fetchall()

    def count(self) -> int:
        return int(self._info("count"))

    def unencoded_count(self) -> int:
        found = self._db.execute("SELECT value FROM info WHERE key = 'unencoded'").fetchone()
        return int(found[0]) if found else 0

    def encoded_count(self) -> int:
        return self.count() - self.unencoded_count()

    def encoded_row(self) -> int:
        """Return the row up to which every passage has its vectors."""
        if not self.unencoded_count():
            return self.version().rows
        return int(self._db.execute("SELECT min(row) - 1 FROM unencoded").fetchone()[0])

    def only_encoded(self, rows: Rows) -> Rows:
        """Return those of the rows that have their vectors."""
        if not self.unencoded_count():
            return rows
        return np.setdiff1d(rows, self._rows("SELECT row FROM unencoded", []), assume_unique=True)

    def unencoded(self, most: int) -> dict[int, Entry]:
        """Return, by row, the first `most` entries that have no vector, without their terms."""
        rows = "SELECT row FROM unencoded ORDER BY row LIMIT ?"
        found = self._db.execute(f"SELECT * FROM passages WHERE row IN ({rows})", [most])
        return {row: Entry(*columns) for row, *columns in found}

    def mean_vector(self) -> Vectors:
        """Return the mean of the encoded passages' first vectors."""
        total = np.frombuffer(self._info("vector_sum"))
        return (total / max(self.encoded_count(), 1)).astype(np.float32)

    def version(self) -> Version:
        rows, removals = self._db.execute(
            "SELECT (SELECT seq FROM sqlite_sequence), (SELECT max(number) FROM removals)"
        ).fetchone()
        return Version(rows or 0, removals or 0)

    def matches(self, rows: Sequence[int]) -> dict[int, tuple[Passage, bytes, Vectors]]:
        """Return the passage, the terms and the vectors of each row that still exists, by row."""
        sizes = "length(terms), coalesce(length(vector), 0)"
        columns = f"row, {sizes}, id, document, NULL, digest, metadata, title, text, part"
        listed, terms, joined = self._in_one_step(
            f"SELECT json_group_array(json_array({columns})), {_joined('terms')}, "
            f"{_joined('vector')} FROM passages JOIN terms USING (row) "
            f"LEFT JOIN vectors USING (row) WHERE row {_AMONG}",
            rows,
        )
        vectors = self._matrix(joined)
        vector_bytes = max(4 * vectors.shape[1], 1)
        found = {}
        terms_start = 0
        vectors_start = 0
        for row, terms_size, vectors_size, *fields in listed:
            terms_end = terms_start + terms_size
            vectors_end = vectors_start + vectors_size // vector_bytes
            own_terms = terms[terms_start:terms_end]
            found[row] = stored_passage(*fields), own_terms, vectors[vectors_start:vectors_end]
            terms_start = terms_end
            vectors_start = vectors_end
        return found

    def passage(self, passage_id: str) -> Passage | None:
        return next((passage for _, passage in self._passages("id = ?", passage_id)), None)

    def pieces(self, document: str) -> list[Passage]:
        """Return a split document's passages in order."""
        found = [passage for _, passage in self._passages("document = ?", document)]
        return sorted(found, key=lambda piece: int(piece.id.rpartition("#")[2]))

    def piece_count(self, document: str) -> int:
        query = "SELECT count(*) FROM passages WHERE document = ?"
        return int(self._db.execute(query, [document]).fetchone()[0])

    def beside(self, passage_id: str, step: int, most: int) -> Iterator[Entry]:
        """Yield a passage's entry, and then those after it or, with a step of -1, before it.

        At most `most` are yielded in all, without their terms.
        """
        sign, order = (">=", "ASC") if step > 0 else ("<=", "DESC")
        own = "SELECT row FROM passages WHERE id = ?"
        query = f"SELECT * FROM passages WHERE row {sign} ({own}) ORDER BY row {order} LIMIT ?"
        return (Entry(*columns) for _, *columns in self._db.execute(query, [passage_id, most]))

    def passages_at(self, rows: Sequence[int]) -> dict[int, Passage]:
        return dict(self._passages(f"row {_AMONG}", json.dumps(rows)))

    def outlines_at(self, rows: Sequence[int]) -> Iterator[tuple[int, Passage]]:
        """Yield each row with its passage without the text, which is all that a filter sees."""
        listed = "json_group_array(json_array(row, id, document, title, metadata))"
        [found] = self._in_one_step(f"SELECT {listed} FROM passages WHERE row {_AMONG}", rows)
        for row, key, document, title, metadata in found:
            part = "{}" if document else None
            yield row, stored_passage(key, document, None, "", metadata, title, "", part)

    def row_ranges(self, length: int) -> list[tuple[int, int, int]]:
        """Return each non-empty range of `length` rows as its number, row count and last row."""
        query = "SELECT count(*), max(row) FROM names WHERE row >= ? AND row < ?"
        ranges = []
        for number in range(self.version().rows // length + 1):
            start = number * length
            count, last = self._db.execute(query, [start, start + length]).fetchone()
            if count:
                ranges.append((number, count, last))
        return ranges

    def texts_of_range(self, start: int, stop: int) -> Iterator[PieceText]:
        """Yield the pieces, in order, of each document or record whose first row is in the range.

        A piece's text is its own share of the document, without what it repeats.
        """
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

    def expect(self, ids: Iterable[str]) -> None:
        """Do nothing, as single look-ups are fast here."""

    def document_count(self, rows: Rows) -> int:
        """Return how many documents and records these rows belong to."""
        query = f"SELECT count(DISTINCT coalesce(document, id)) FROM passages WHERE row {_AMONG}"
        return int(self._db.execute(query, [json.dumps(rows.tolist())]).fetchone()[0])

    def first_entry(self, record_id: str) -> Entry | None:
        """Return the entry with this id, or a piece of the document with this id, or None.

        Its `terms` are empty.
        """
        query = "SELECT * FROM passages WHERE id = ?1 OR document = ?1 LIMIT 1"
        found = self._db.execute(query, [record_id]).fetchone()
        return Entry(*found[1:]) if found else None

    def rows_of(self, keys: Collection[PassageKey]) -> dict[PassageKey, int]:
        """Return the row of each passage key, or 0 for a passage that is gone or has changed.

        A key with an empty digest goes by the id alone.
        """
        query = f"SELECT row, id, digest FROM passages WHERE id {_AMONG}"
        found = self._db.execute(query, [json.dumps([passage_id for passage_id, _ in keys])])
        rows = {(key, known): row for row, key, digest in found for known in (digest, "")}
        return {key: rows.get(key, 0) for key in keys}

    def entries_of(self, ids: Sequence[str]) -> dict[int, Entry]:
        """Return, by row, the entries that have one of these ids or were split from one."""
        ids_json = json.dumps(ids)
        found = self._db.execute(
            "SELECT terms, passages.* FROM passages JOIN terms USING (row) "
            f"WHERE id {_AMONG} OR document {_AMONG}",
            [ids_json, ids_json],
        )
        return {row: replace(Entry(*columns), terms=terms) for terms, row, *columns in found}

    def origins(self) -> list[str]:
        """Return the paths of the files that passages came from."""
        query = "SELECT DISTINCT origin FROM passages WHERE origin IS NOT NULL"
        return [origin for (origin,) in self._db.execute(query)]

    def records_from(self, origin: str) -> list[Stored]:
        """Return the records and documents that came from this file, for all tenants."""
        query = (
            "SELECT coalesce(document, id), given_id, metadata, count(*) FROM passages "
            "INDEXED BY by_origin WHERE origin = ? GROUP BY 1"
        )
        return [
            Stored(key, given or key, json.loads(metadata), count)
            for key, given, metadata, count in self._db.execute(query, [origin])
        ]

    def files(self) -> list[StoredFile]:
        return list(map(StoredFile._make, self._db.execute("SELECT * FROM files")))

    def save_files(self, files: Sequence[StoredFile], dropped: Sequence[StoredFile]) -> None:
        """Remember `files` as imported, and forget the `dropped` ones."""
        keys = [(file.origin, file.tenant) for file in dropped]
        self._db.executemany("DELETE FROM files WHERE origin = ? AND tenant = ?", keys)
        self._db.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?)", files)

    def ids_like_pieces_of(self, document: str) -> list[str]:
        """Return the ids of other records that start like this document's pieces: `document#`."""
        query = (
            "SELECT coalesce(document, id) FROM passages WHERE id > ?1 || '#' AND id < ?1 || '$' "
            "AND document IS NOT ?1"
        )
        return [key for (key,) in self._db.execute(query, [document])]

    def given_ids(self) -> dict[str, str]:
        """Return the original id of each record that was renamed, by its stored id."""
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
        """Give a record another origin. It is the one change to a row, as nothing depends on it."""
        query = "UPDATE passages SET origin = ?2 WHERE id = ?1 OR document = ?1"
        self._db.execute(query, [record_id, origin])

    def listing(self) -> Iterator[Listing]:
        columns = "row, id, coalesce(document, id), origin, title, length(text)"
        return map(Listing._make, self._db.execute(f"SELECT {columns} FROM passages"))

    def field_names(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT DISTINCT field FROM fields")]

    def notes(self) -> list[Note]:
        """Return the notes on what imports skipped or left out. Formats before 3 have none."""
        if self._format() < 3:
            return []
        return [Note(*row[:4]) for row in self._db.execute("SELECT * FROM notes")]

    def replace_notes(
        self, is_old: Callable[[str], bool], new: Iterable[Note], tenant: str | None
    ) -> None:
        """Remove the notes on the files for which `is_old` is true, and add the `new` ones.

        Only the notes of `tenant` are removed, or those of all tenants if it is None.
        """
        stored = self._db.execute(
            "SELECT rowid, origin FROM notes WHERE tenant = coalesce(?, tenant)", [tenant]
        )
        old = [[key] for key, origin in stored.fetchall() if is_old(origin)]
        self._db.executemany("DELETE FROM notes WHERE rowid = ?", old)
        self._db.executemany(
            "INSERT INTO notes VALUES (?, ?, ?, ?, ?)", ([*note, tenant] for note in new)
        )

    def vectors(self, rows: Sequence[int]) -> tuple[Rows, Vectors]:
        """Return two aligned arrays: the row of each vector, and the vectors of these rows."""
        query = (
            f"SELECT json_group_array(json_array(row, length(vector))), {_joined('vector')} "
            f"FROM vectors WHERE row {_AMONG}"
        )
        parts = [
            self._in_one_step(query, rows[start : start + _BATCH])
            for start in range(0, len(rows), _BATCH)
        ]
        sizes = [pair for listed, _ in parts for pair in listed]
        return self._by_row(sizes, b"".join(joined for _, joined in parts))

    def first_encoded(self) -> tuple[Passage, Vectors] | None:
        """Return any encoded passage with the vector of its first window, or None."""
        found = self._db.execute("SELECT * FROM vectors LIMIT 1").fetchall()
        if not found:
            return None
        [(row, vector)] = found
        return self.passages_at([row])[row], self._matrix(vector)[0]

    def vectors_by_digest(self, digests: Sequence[str]) -> dict[str, Vectors]:
        found = self._db.execute(
            f"SELECT digest, vector FROM passages JOIN vectors USING (row) WHERE digest {_AMONG}",
            [json.dumps(digests)],
        )
        return {digest: self._matrix(vector) for digest, vector in found}

    def vectors_after(self, row: int) -> Iterator[tuple[Rows, Vectors]]:
        """Yield the vectors after this row up to `encoded_row`, in batches like `vectors`."""
        query = "SELECT row, vector FROM vectors WHERE row > ? AND row <= ?"
        cursor = self._db.execute(query, [row, self.encoded_row()])
        while batch := cursor.fetchmany(_BATCH):
            sizes = [(row, len(vector)) for row, vector in batch]
            yield self._by_row(sizes, b"".join(vector for _, vector in batch))

    def passages_after(self, row: int) -> Iterator[tuple[int, Passage]]:
        return self._passages("row > ?", row)

    def removed_after(self, removal: int) -> Rows:
        """Return the rows that were removed after the removal of this number."""
        return self._rows("SELECT row FROM removals WHERE number > ?", [removal])

    def all_rows(self) -> Rows:
        """Return the rows of all passages, in ascending order."""
        return self._rows("SELECT row FROM passages INDEXED BY by_digest", [])

    def rows_with(self, field: str, test: str, *values: object) -> Rows:
        """Return, in ascending order, the rows with a value of the field that passes the test.

        `test` is an SQL condition on `value`, and `values` are its parameters.
        """
        query = f"SELECT row FROM {_values(field)} WHERE {test}"
        return self._rows(query, [field, *values])

    def count_with(self, field: str, test: str, *values: object, most: int) -> int:
        """Return how many of the field's stored values pass an SQL test, up to `most`."""
        query = f"SELECT count(*) FROM (SELECT 1 FROM {_values(field)} WHERE {test} LIMIT {most})"
        return int(self._db.execute(query, [field, *values]).fetchone()[0])

    def values_of(self, field: str, test: str, *values: object) -> list[Scalar]:
        """Return the distinct values of a field that pass an SQL test."""
        query = f"SELECT DISTINCT value FROM {_values(field)} WHERE {test}"
        return [value for (value,) in self._db.execute(query, [field, *values])]

    def values_among(self, field: str, rows: Rows) -> list[Scalar]:
        """Return the distinct values that a field has in these rows."""
        return self.values_of(field, f"+row {_AMONG}", json.dumps(rows.tolist()))

    def few_values(
        self, field: str, start: Scalar, most: int, *, skips_dates: bool
    ) -> list[Scalar] | None:
        """Return a field's distinct values from `start` on, by one look-up each.

        Return None if there are more than `most`, or the field is not metadata. With `skips_dates`,
        only the first ISO date of each month is returned.
        """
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
        """Return a field's values in these rows with their document counts, highest first.

        Times are counted by their day, and the empty text is left out.
        """
        day = "iif(value GLOB '[0-9][0-9][0-9][0-9]-??-??[T ]*', substr(value, 1, 10), value)"
        query = (
            f"SELECT {day}, count(DISTINCT coalesce(document, id)) FROM {_values(field)} "
            f"CROSS JOIN passages USING (row) WHERE value != '' AND +row {_AMONG} "
            "GROUP BY 1 ORDER BY 2 DESC, 1"
        )
        return self._db.execute(query, [field, json.dumps(rows.tolist())]).fetchall()

    def has_one_value(self, field: str) -> bool:
        """Return whether it is certain that no passage has several values in the field."""
        row, listed = self._listed_fields()
        return row == self.version().rows and field not in listed

    def prepare_for_filters(self) -> None:
        """Index the titles, and record which fields hold lists.

        This only makes filters faster, so it is no part of the format.
        """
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
        """Return the last row that was checked for lists, and the fields that held one."""
        found = self._db.execute("SELECT value FROM info WHERE key = 'listed_fields'").fetchone()
        row, listed = json.loads(found[0]) if found else (0, [])
        return row, listed

    def insert(self, entries: Sequence[Entry]) -> range:
        """Store entries without their vectors, and return their rows. Their ids must be free."""
        first = self.version().rows + 1
        rows = range(first, first + len(entries))
        by_row = list(zip(rows, entries, strict=True))
        self._db.executemany(
            "INSERT INTO passages VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            ([row, *entry.columns] for row, entry in by_row),
        )
        self._db.executemany(
            "INSERT OR IGNORE INTO fields VALUES (?, ?, ?)",
            (field for row, entry in by_row for field in _fields(entry, row)),
        )
        self._db.executemany("INSERT INTO unencoded VALUES (?)", ([row] for row in rows))
        self._insert_terms({row: entry.terms for row, entry in by_row})
        self._add_to_info("count", len(entries))
        self._add_to_info("unencoded", len(entries))
        return rows

    def add_vectors(self, vectors: Mapping[int, Vectors]) -> None:
        """Store a matrix of vectors for each row, unless the row has gone or has them by now."""
        added = []
        for row, matrix in vectors.items():
            if self._db.execute("DELETE FROM unencoded WHERE row = ?", [row]).rowcount:
                blob = matrix.astype("<f4").tobytes()
                self._db.execute("INSERT INTO vectors VALUES (?, ?)", [row, blob])
                added.append(matrix[0])
        self._add_to_info("unencoded", -len(added))
        self._add_to_vector_sum(np.array(added))

    def remove(self, entries: Mapping[int, Entry]) -> None:
        """Delete these entries, given by row, and clear the stamps of their files."""
        rows, vectors = self.vectors(list(entries))
        encoded, firsts = np.unique(rows, return_index=True)
        self._add_to_vector_sum(-vectors[firsts])
        self._add_to_info("unencoded", len(encoded) - len(entries))
        self._add_to_info("count", -len(entries))
        self._add_to_info("term_count", -_term_count(self.terms(list(entries)).values()))
        keys = [[row] for row in entries]
        for table in ("terms", "names", "passages", "vectors", "unencoded"):
            self._db.executemany(f"DELETE FROM {table} WHERE row = ?", keys)
        self._db.executemany("INSERT INTO removals VALUES (NULL, ?)", keys)
        self._db.executemany(
            "DELETE FROM fields WHERE field = ? AND value = ? AND row = ?",
            (field for row, entry in entries.items() for field in _fields(entry, row)),
        )
        origins = {(entry.origin,) for entry in entries.values()}
        self._db.executemany("UPDATE files SET stamp = NULL WHERE origin = ?", origins)

    def _add_to_vector_sum(self, vectors: Vectors) -> None:
        if len(vectors):
            total = np.frombuffer(self._info("vector_sum")) + vectors.sum(0, np.float64)
            self._set_info("vector_sum", total.tobytes())

    def _add_to_info(self, key: str, amount: int) -> None:
        self._db.execute("UPDATE info SET value = value + ? WHERE key = ?", [amount, key])

    def _insert_terms(self, sequences: Mapping[int, bytes]) -> None:
        """Store each row's term sequence and a copy of its names, and add to the count of terms."""
        self._db.executemany("INSERT INTO terms VALUES (?, ?)", sequences.items())
        names = ((row, terms[8 : 4 * HEADER]) for row, terms in sequences.items())
        self._db.executemany("INSERT INTO names VALUES (?, ?)", names)
        self._add_to_info("term_count", _term_count(sequences.values()))

    def _dimension(self) -> int:
        """Return the vectors' dimension, which is the length of their float64 sum."""
        return len(self._info("vector_sum")) // 8

    def _matrix(self, joined: bytes) -> Vectors:
        """Return concatenated float32 vectors as a matrix."""
        if not joined:
            return np.empty((0, 0), np.float32)
        return np.frombuffer(joined, "<f4").reshape(-1, self._dimension())

    def _by_row(self, sizes: Sequence[Sequence[int]], joined: bytes) -> tuple[Rows, Vectors]:
        """Return each vector's row, and the vectors. `sizes` has each row with its byte count."""
        vectors = self._matrix(joined)
        rows, lengths = np.array(sizes, np.int64).reshape(-1, 2).T
        return rows.repeat(lengths // max(4 * vectors.shape[1], 1)), vectors

    def _format(self) -> int:
        """Return the version of the database's format."""
        return int(self._db.execute("PRAGMA user_version").fetchone()[0])

    def prepare_for_writing(self) -> None:
        """Upgrade a database of format 2 or 3 to the current one, inside a write transaction."""
        if self._format() == 2:
            for statement in TO_VERSION_3:
                self._db.execute(statement)
        if self._format() == 3:
            given_ids = self.given_ids()
            for statement in TO_VERSION_4:
                self._db.execute(statement)
            query = "UPDATE passages SET given_id = ?2 WHERE id = ?1 OR document = ?1"
            self._db.executemany(query, given_ids.items())

    def _upgrade(self) -> None:
        """Upgrade format 1 to format 2, the oldest that can be read."""
        with self.transaction(write=True):
            if self._format() == 1:
                for statement in TO_VERSION_2:
                    self._db.execute(statement)
                analyzer = self.analyzer()
                for row, passage in self.passages_after(0):
                    self._insert_terms({row: term_sequence(passage, analyzer)})

    def _passages(self, condition: str, *values: object) -> Iterator[tuple[int, Passage]]:
        """Yield the row and the passage of each row that meets an SQL condition."""
        for row, *columns in self._db.execute(f"SELECT * FROM passages WHERE {condition}", values):
            yield row, stored_passage(*columns)

    def _in_one_step(self, query: str, rows: Sequence[int]) -> list[Any]:
        """Run a query that aggregates these rows into one, and return its parsed JSON and blobs.

        Python gives up its lock for every row that it fetches, which stalls other searches.
        """
        listed, *joined = self._db.execute(query, [str(list(rows))]).fetchone()
        return [json.loads(listed), *(blob or b"" for blob in joined)]

    def _rows(self, query: str, values: Sequence[object]) -> Rows:
        """Return the distinct rows that a query selects, in ascending order."""
        # One string instead of a tuple for each row: several times faster on large results.
        [joined] = self._db.execute(f"SELECT group_concat(row) FROM ({query})", values).fetchone()
        return ascending(np.fromstring(joined or "", np.int64, sep=","))

    def _info(self, key: str) -> Any:
        return self._db.execute("SELECT value FROM info WHERE key = ?", [key]).fetchone()[0]

    def _set_info(self, key: str, value: object) -> None:
        """Change the value of an existing key. An unknown key is ignored."""
        self._db.execute("UPDATE info SET value = ? WHERE key = ?", [value, key])


def _values(field: str) -> str:
    """Return SQL for a table of rows and their values of a field, which is its one parameter."""
    if column := _COLUMNS.get(field):
        return f"(SELECT row, {column} AS value FROM passages WHERE ? NOT NULL AND value NOT NULL)"
    return "(SELECT row, value FROM fields WHERE field = ?)"


def ascending(rows: Rows) -> Rows:
    """Return the rows sorted and each once. Marking is several times faster than sorting many."""
    marks = np.zeros(rows.max(initial=0) + 1, bool)
    marks[rows] = True
    return marks.nonzero()[0]


def _joined(column: str) -> str:
    """Return SQL that concatenates a column's blobs into one."""
    return f"CAST(group_concat({column}, '') AS BLOB)"


def _fields(entry: Entry, row: int) -> Iterable[tuple[object, ...]]:
    """Return an entry's rows for the `fields` table: the field, the value and the passage's row."""
    return ((field, value, row) for field, value in field_values(json.loads(entry.metadata)))


def _term_count(sequences: Iterable[bytes]) -> int:
    """Return the number of terms in these sequences, without their headers."""
    return sum(len(terms) // 4 - HEADER for terms in sequences)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turn SQLite's errors in the block into a StorageError that says what to do."""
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
