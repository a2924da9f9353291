"""An index in a folder, as a `Backend`."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from iter_plugins.core.errors import StorageError
from iter_plugins.core.filters import Filter, Scalar
from iter_plugins.core.passages import PassageKey
from iter_plugins.core.places import NODE_KEY, keys_of
from iter_plugins.encoders.base import Vectors
from iter_plugins.history.run import RunCache
from iter_plugins.index.backend import Match, Query, Writes
from iter_plugins.index.entries import Entry, Listing, Rows
from iter_plugins.index.lines import LineSearch, Segments, prepare_in_background
from iter_plugins.index.local.connections import Connections
from iter_plugins.index.local.database import Database, Version
from iter_plugins.index.local.rows import (
    among,
    best_rows,
    count_new,
    has_unusual_text,
    rows_matching,
)
from iter_plugins.index.local.segments import segment_names, segments_of
from iter_plugins.index.local.writes import fill_vectors, writing
from iter_plugins.index.patterns import Pattern
from iter_plugins.system.caches import SharedCache
from iter_plugins.system.files import DATABASE, identity_of
from iter_plugins.text.file_names import MOST_FILE_NAMES, FileNames
from iter_plugins.text.mentions import Sample, TermStatistics
from iter_plugins.text.words import Term

if TYPE_CHECKING:
    import tantivy

    from iter_plugins.index.local.derived import Derived

_FILTERS_KEPT = 64
"""For how many filters the rows, the file names and the samples are cached."""
_FEW_ROWS = 2_000
"""So many rows are handed to Tantivy as a list straight away, or read from SQLite at once."""
_SAMPLED = 200
"""The most passages that are sampled to estimate how rare a term is within a filter."""


class FolderBackend:
    """Implements `Backend`. FAISS and Tantivy's files are opened at the first search."""

    proposes_by_vector = True

    def __init__(self, folder: Path, device: str | None) -> None:
        """Open the database and read its settings. Format 1 is upgraded, as in `Connections`."""
        self._device = device
        self._folder = folder
        self.location: Path | str = folder
        self.folder: Path | None = folder
        self._database_file = folder / DATABASE
        self._connections = Connections(self._database_file)
        self._is_prepared_for_scans = False
        self._file_names = SharedCache[FileNames](_FILTERS_KEPT)
        self._segments: tuple[Version | None, dict[str, int]] = (None, {})
        self._samples = SharedCache[Sample](_FILTERS_KEPT)
        self._allowed_rows = SharedCache[Rows](_FILTERS_KEPT)
        self._unmixed_rows: Rows = np.empty(0, np.int64)
        with self.snapshot() as database:
            self.settings: dict[str, Any] = database.settings()
            self.analyzer = database.analyzer()

    def is_replaced(self) -> bool:
        """Return whether another database file is now in the folder. A missing one gives False."""
        return identity_of(self._database_file) not in (self._connections.identity, None)

    def reopened(self) -> FolderBackend:
        return FolderBackend(self._folder, self._device)

    def discard(self) -> None:
        """Close the index and delete everything in its folder. The empty folder stays."""
        self.close()
        for made in self._folder.iterdir():
            if made.is_dir():
                shutil.rmtree(made)
            else:
                made.unlink()

    def size(self) -> int:
        """Return the size of all files in the folder, in bytes."""
        return sum(path.stat().st_size for path in self._folder.rglob("*") if path.is_file())

    def snapshot(self) -> AbstractContextManager[Database]:
        return self._connections.snapshot()

    def writing(self, wait: float) -> AbstractContextManager[Writes]:
        return writing(self._folder, wait, self._device)

    def fill_vectors(
        self, most: int, encode: Callable[[Sequence[Entry]], Sequence[Vectors]]
    ) -> int:
        return fill_vectors(self._folder, most, encode, self._device)

    def mean_vector(self) -> Vectors:
        """Return the mean vector as of the latest search by vector, which must have come first."""
        return self._derived.mean

    def statistics(self, rule: Filter | None) -> TermStatistics | None:
        """Return the statistics for BM25 as of the latest search by terms, or None before any.

        With a filter, names are counted within it, and `own_rarity` comes from a sample of it.
        """
        whole = self._derived.statistics
        names = self._derived.names
        if rule is None or whole is None:
            return whole
        with self.snapshot() as database:
            version = database.version()
            allowed = self.allowed(database, rule, version)
        return replace(
            whole,
            bearers=partial(names.bearers, allowed=allowed),
            known=partial(names.known, allowed=allowed),
            own_rarity=lambda terms: self._sample(rule, version).rarity(terms),
        )

    def _sample(self, rule: Filter, version: Version) -> Sample:
        """Return the terms of evenly spaced passages within the filter, cached by version."""

        def draw() -> Sample:
            with self.snapshot() as database:
                rows = self.allowed(database, rule, database.version())
                assert rows is not None
                step = len(rows) // _SAMPLED + 1
                return Sample(database.terms(rows[::step].tolist()).values())

        return self._samples.get((rule, version), draw)

    def close(self) -> None:
        self._connections.close()
        vars(self).pop("_derived", None)

    def search(self, query: Query, limit: int) -> list[Match]:
        """Return the best `limit` matches by each query vector, and then as many by the terms.

        Each passage comes once, and withheld ones come on top of the limit. The derived indexes
        first catch up with the database, which may write their files.
        """
        with self.snapshot() as database:
            version = database.version()
            allowed = self.allowed(database, query.rule, version)
            skipped = _rows_of(database, version, query.withheld, query.cache)
            by_terms: dict[int, float] = {}
            if query.terms:
                self._derived.refresh_terms(version)
                by_terms = self._by_terms(query.terms, limit, allowed, skipped)
            rows: list[int] = []
            if query.vectors:
                with self._derived.vectors(database) as dense:
                    for vector in query.vectors:
                        rows += dense.search(database, vector, limit, allowed, skipped)
            return _matches(database, list(dict.fromkeys([*rows, *by_terms])), by_terms)

    def named(self, names: Iterable[int], query: Query, limit: int, known: Set[int]) -> list[Match]:
        """Return up to `limit` passages that go by these names, as of the latest search by terms.

        The query's filter applies. Its withheld passages, the `known` rows and names that many
        passages share are left out.
        """
        with self.snapshot() as database:
            version = database.version()
            allowed = self.allowed(database, query.rule, version)
            named_rows = self._derived.names.rows_named(names, allowed)
            rows = [row for row in named_rows if row not in known]
            if not rows:
                return []
            skipped = _rows_of(database, version, query.withheld, query.cache)
            rows = [row for row in rows if row not in skipped]
            return _matches(database, rows[:limit], {})

    @contextmanager
    def scan(self, pattern: Pattern, rule: Filter | None) -> Iterator[FolderScan]:
        with self.snapshot() as database:
            allowed = self.allowed(database, rule, database.version())
            lines = LineSearch(self._segments_of(database), pattern, allowed)
            yield FolderScan(self, database, lines)

    def prepare_for_scans(self) -> None:
        """Start loading the lines into a helper process in the background, on the first call."""

        def preload() -> None:
            with self.snapshot() as database:
                self._segments_of(database).preload()

        if not self._is_prepared_for_scans:
            self._is_prepared_for_scans = True
            prepare_in_background(preload)

    def _segments_of(self, database: Database) -> Segments:
        """Return the segments of this state of the database. Their names are cached."""
        version = database.version()
        known_at, sizes = self._segments
        if known_at != version:
            sizes = segment_names(database, self.settings["id"])
            self._segments = (version, sizes)
        return segments_of(database, sizes)

    def best(self, database: Database, rows: Rows, query: Query, limit: int) -> list[int]:
        """Return the best `limit` of the rows: by the query's first vector, or else its terms."""
        if not query.vectors:
            self._derived.refresh_terms(database.version())
            return list(self._by_terms(query.terms, limit, rows, frozenset()))
        with self._derived.vectors(database) as dense:
            return dense.search(database, query.vectors[0], limit, rows, frozenset())

    def listing(self, rule: Filter | None) -> list[Listing]:
        with self.snapshot() as database:
            if rule is None:
                return list(database.listing())
            rows = set(rows_matching(database, rule).tolist())
            return [passage for passage in database.listing() if passage.row in rows]

    def file_names(self, rule: Filter | None) -> FileNames:
        """Return the values of the `source` field within the filter, as file names.

        Without a filter, the result is empty if there are more than `MOST_FILE_NAMES`.
        """

        def read() -> FileNames:
            allowed = self.allowed(database, rule, version)
            if allowed is None:
                paths = database.few_values("source", "", MOST_FILE_NAMES, skips_dates=False)
            else:
                paths = database.values_among("source", allowed)
            return FileNames(map(str, paths or ()))

        with self.snapshot() as database:
            version = database.version()
            return self._file_names.get((rule, version), read)

    def has_match(self, rule: Filter | None) -> bool:
        with self.snapshot() as database:
            rows = self.allowed(database, rule, database.version())
            return bool(database.count() if rows is None else len(rows))

    def document_count(self, rule: Filter | None) -> int:
        with self.snapshot() as database:
            rows = self.allowed(database, rule, database.version())
            return database.document_count(database.all_rows() if rows is None else rows)

    def tally(self, field: str, rule: Filter | None) -> list[tuple[Scalar, int]]:
        with self.snapshot() as database:
            rows = self.allowed(database, rule, database.version())
            return _tally(database, field, database.all_rows() if rows is None else rows)

    def has_unusual_text(self, key: str) -> bool:
        with self.snapshot() as database:
            return has_unusual_text(database, key)

    def mixed_piece(self, rule: Filter) -> str | None:
        """Return the id of a piece within the filter that spans several sections, or None."""
        from iter_plugins.ingest.blocks import is_mixed

        with self.snapshot() as database:
            version = database.version()
            rows = self.allowed(database, rule, version)
            assert rows is not None
            unchecked = rows[~among(rows, self._unmixed_rows)]
            for start in range(0, len(unchecked), _FEW_ROWS):
                batch = unchecked[start : start + _FEW_ROWS].tolist()
                for piece in database.passages_at(batch).values():
                    if is_mixed(piece):
                        return piece.id
        if len(unchecked):
            self._unmixed_rows = np.union1d(self._unmixed_rows, unchecked)
        return None

    def lacking(self, terms: Sequence[Term], rule: Filter | None) -> set[Term]:
        """Return those of the terms that no passage within the filter holds."""
        from iter_plugins.index.local.lexical import lexical_query

        with self.snapshot() as database:
            version = database.version()
            self._derived.refresh_terms(version)
            allowed = self.allowed(database, rule, version)
        return {
            term for term in terms if not self._best_lexical(lexical_query({term: 0.5}), 1, allowed)
        }

    def allowed(self, database: Database, rule: Filter | None, version: Version) -> Rows | None:
        """Return the rows within the filter in ascending order, or None if there is no filter."""
        if rule is None:
            return None
        return self._allowed_rows.get((rule, version), lambda: rows_matching(database, rule))

    def _by_terms(
        self, terms: Mapping[Term, float], limit: int, allowed: Rows | None, skipped: Set[int]
    ) -> dict[int, float]:
        """Return the best rows with their BM25 scores. Skipped rows do not count to the limit."""
        from iter_plugins.index.local.lexical import lexical_query

        query = lexical_query(terms)
        # Most of what a run has seen is far from this query, so a narrow search comes first.
        narrow = limit + min(len(skipped), 2 * limit)
        wide = limit + len(skipped)
        for depth in dict.fromkeys([narrow, wide]):
            found = self._best_lexical(query, depth, allowed)
            rows = best_rows(list(found), limit, skipped)
            if len(found) < depth or count_new(rows, skipped) >= limit:
                break
        return {row: found[row] for row in rows}

    def _best_lexical(
        self, query: tantivy.Query, depth: int, allowed: Rows | None
    ) -> dict[int, float]:
        """Return the best `depth` of the allowed rows with their BM25 scores, best first."""
        if allowed is None:
            return self._derived.lexical.search(query, depth)
        if len(allowed) > _FEW_ROWS:
            # Handing Tantivy a long list of rows is slow, and a wide search usually has enough.
            width = 3 * depth * len(self._derived.lexical) // len(allowed) + depth
            found = self._derived.lexical.search(query, width)
            rows = np.fromiter(found, np.int64, len(found))
            kept = rows[among(rows, allowed)]
            if len(kept) >= depth or len(found) < width:
                return {row: found[row] for row in kept[:depth].tolist()}
        return self._derived.lexical.search(query, depth, allowed.tolist())

    @cached_property
    def _derived(self) -> Derived:
        from iter_plugins.index.local.derived import Derived

        return Derived(self._folder, self._connections, self.settings, self._device)


@dataclass(frozen=True)
class FolderScan:
    """Implements `Scan`."""

    backend: FolderBackend
    records: Database
    lines: LineSearch

    def best(self, rows: Rows, query: Query, limit: int) -> list[int]:
        return self.backend.best(self.records, rows, query, limit)

    def tally(self, field: str, rows: Rows) -> list[tuple[Scalar, int]]:
        return _tally(self.records, field, rows)


def create_folder(folder: Path, settings: dict[str, Any]) -> None:
    """Make a folder, if there is none, and an empty database with these settings in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot make {folder}: {error}. Choose another path.") from None
    Database.create(folder / DATABASE, settings)


def _matches(database: Database, rows: Sequence[int], scores: Mapping[int, float]) -> list[Match]:
    """Return a match for each row that still exists, in order. `scores` has the BM25 scores."""
    found = database.matches(rows)
    matches = []
    for row in rows:
        if row in found:
            passage, terms, vectors = found[row]
            matches.append(Match(passage, row, terms, vectors, scores.get(row, 0.0)))
    return matches


def _tally(database: Database, field: str, rows: Rows) -> list[tuple[Scalar, int]]:
    """Return a field's values in these rows with their document counts, highest first.

    Each row counts under the first of the field's keys that it has and does not hide. Times are
    counted by their day, and the empty text is left out.
    """
    counts: Counter[Scalar] = Counter()
    for key in keys_of(field):
        hiding = database.rows_with(f"{NODE_KEY}.hidden", "value = ?", key)
        is_here = among(rows, database.rows_with(key, "1")) & ~among(rows, hiding)
        if is_here.any():
            counts.update(dict(database.tally(key, rows[is_here])))
        rows = rows[~is_here]
    return counts.most_common()


def _rows_of(
    database: Database, version: Version, keys: Set[PassageKey], cache: RunCache
) -> set[int]:
    """Return the rows of those passages that are still stored unchanged.

    Each key is looked up once for each run and state of the database.
    """
    known_at, known = cache.get(database.identity, (None, {}))
    if known_at != version:
        known = {}
        cache[database.identity] = (version, known)
    if missing := keys - known.keys():
        known |= database.rows_of(missing)
    return set(map(known.__getitem__, keys)) - {0}
