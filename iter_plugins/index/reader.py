"""Searching an index folder: dense and lexical candidates from one state of the store."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from iter_plugins.core.errors import StorageError
from iter_plugins.core.filters import Filter
from iter_plugins.core.names import DATABASE
from iter_plugins.core.passages import Passage, PassageKey
from iter_plugins.core.term_sequences import TermStatistics
from iter_plugins.core.vectors import Vectors
from iter_plugins.core.words import Term
from iter_plugins.history.run import RunCache
from iter_plugins.index.filtering import rows_matching
from iter_plugins.index.store import Rows, Store, Version, among, best_rows

if TYPE_CHECKING:
    from tantivy import Query

    from iter_plugins.index.dense import DenseIndex
    from iter_plugins.index.lexical import LexicalIndex

WRITE_LOCK = "write.lock"
_FEW_ROWS = 2_000


class Match(NamedTuple):
    passage: Passage
    scores: dict[str, float]
    terms: bytes | None


class Reader:
    """Safe across threads. FAISS and Tantivy are imported at the first search."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._store = Store(folder / DATABASE)
        self._lock = threading.RLock()
        self._version: Version | None = None
        self._rows_matching = lru_cache(maxsize=64)(partial(rows_matching, self._store))
        with self.snapshot() as store:
            self.settings: dict[str, Any] = store.settings()
            self.analyzer = store.analyzer()
        self.statistics: TermStatistics | None = None
        """As of the latest search by terms."""
        self._statistics_of: Version | None = None

    @contextmanager
    def snapshot(self) -> Iterator[Store]:
        with self._lock, self._store.transaction():
            yield self._store

    def close(self) -> None:
        with self._lock:
            self._store.close()
            vars(self).pop("_dense", None)
            vars(self).pop("_lexical", None)

    def pieces(self, document: str) -> list[Passage]:
        with self.snapshot() as store:
            return store.pieces(document)

    def search(
        self,
        vectors: Vectors | None,
        terms: Mapping[Term, float],
        limit: int,
        rule: Filter | None = None,
        withheld: Set[PassageKey] = frozenset(),
        cache: RunCache | None = None,
    ) -> list[Match]:
        """The best passages by vector and the best by terms.

        Of two `vectors`, the first is searched by, and the second gives "similarity".
        Either kind has `limit` that are not withheld. Withheld ones are read only if they are
        among the best `limit` of all, so the work does not grow with a run.
        """
        probes = None if vectors is None else np.atleast_2d(vectors)
        vector = None if probes is None else probes[0]
        with self._lock:
            if terms:
                self._refresh_lexical()
            with self.snapshot() as store:
                self._refresh_dense(store)
                allowed = None if rule is None else self._rows_matching(rule)
                skipped = _rows_of(store, withheld, {} if cache is None else cache)
                scores: dict[int, dict[str, float]] = {}
                if vector is not None:
                    rows = self._dense.search(store, vector, limit, allowed, skipped)
                    scores = {row: {} for row in rows.tolist()}
                if terms:
                    for row, bm25 in self._by_terms(terms, limit, allowed, skipped).items():
                        scores.setdefault(row, {"bm25": bm25} if vector is None else {})
                if probes is not None and scores:
                    scores = self._dense_scores(store, list(scores), probes)
                passages = store.passages(list(scores))
                sequences = store.terms(list(scores))
        return [
            Match(passages[row], named, sequences.get(row))
            for row, named in scores.items()
            if row in passages
        ]

    def lacking(self, terms: Sequence[Term], rule: Filter | None) -> set[Term]:
        """Those that no passage within the filter holds."""
        from iter_plugins.index.lexical import lexical_query

        with self._lock:
            self._refresh_lexical()
            with self.snapshot():
                allowed = None if rule is None else self._rows_matching(rule)
            return {t for t in terms if not self._best_lexical(lexical_query({t: 0.5}), 1, allowed)}

    def _dense_scores(
        self, store: Store, wanted: Sequence[int], probes: Vectors
    ) -> dict[int, dict[str, float]]:
        rows, vectors = store.vectors(wanted)
        mean, own_mean = (probes[[0, -1]] @ self._mean).tolist()
        dense, own = probes[[0, -1]] @ vectors.T
        # In a corpus of a few passages the mean is the passage itself.
        own_mean *= min(1, store.count() / 20)
        similarity = (own - own_mean) / max(1 - own_mean, 0.01)
        found = zip(rows.tolist(), dense.tolist(), similarity.tolist(), strict=True)
        scores = {row: {"dense": d, "dense_mean": mean, "similarity": s} for row, d, s in found}
        return {row: scores[row] for row in wanted if row in scores}

    def _by_terms(
        self, terms: Mapping[Term, float], limit: int, allowed: Rows | None, skipped: Rows
    ) -> dict[int, float]:
        from iter_plugins.index.lexical import lexical_query

        query = lexical_query(terms)
        # Most of what a run has seen is far from this query, so a narrow search comes first.
        for depth in dict.fromkeys([limit + min(len(skipped), 2 * limit), limit + len(skipped)]):
            found = self._best_lexical(query, depth, allowed)
            rows = best_rows(np.fromiter(found, np.int64, len(found)), limit, skipped)
            if len(found) < depth or np.count_nonzero(~among(rows, skipped)) >= limit:
                break
        return {row: found[row] for row in rows.tolist()}

    def _best_lexical(self, query: Query, depth: int, allowed: Rows | None) -> dict[int, float]:
        if allowed is None:
            return self._lexical.search(query, depth)
        if len(allowed) > _FEW_ROWS:
            # Handing Tantivy a long list of rows is slow, and a wide search usually has enough.
            width = 3 * depth * len(self._lexical) // len(allowed) + depth
            found = self._lexical.search(query, width)
            rows = np.fromiter(found, np.int64, len(found))
            kept = rows[among(rows, allowed)]
            if len(kept) >= depth or len(found) < width:
                return {row: found[row] for row in kept[:depth].tolist()}
        return self._lexical.search(query, depth, allowed.tolist())

    def _refresh_dense(self, store: Store) -> None:
        if (version := store.version()) != self._version:
            if self._dense.update(store):
                # Only spares the next reader the work, so a busy or read-only folder is no error.
                with (
                    suppress(OSError, RuntimeError),
                    FileLock(self._folder / WRITE_LOCK, timeout=0),
                ):
                    self._dense.save()
            self._mean = store.mean_vector()
            self._rows_matching.cache_clear()
            self._version = version

    def _refresh_lexical(self) -> None:
        with self.snapshot() as store:
            version = store.version()
        if self._lexical.version != version:
            self._lexical.load()
        if self._lexical.version != version:
            # A writer at work will update the files itself; until then they lag a little.
            with (
                suppress(Timeout),
                FileLock(self._folder / WRITE_LOCK, timeout=0),
                self.snapshot() as store,
                updating(self._folder),
            ):
                self._lexical.update(store)
        if self._statistics_of != self._lexical.version:
            frequency = lru_cache(maxsize=2**16)(self._lexical.frequency)
            with self.snapshot() as store:
                self.statistics = TermStatistics(len(self._lexical), store.mean_length(), frequency)
            self._statistics_of = self._lexical.version

    @cached_property
    def _dense(self) -> DenseIndex:
        from iter_plugins.index.dense import DenseIndex

        return DenseIndex(self._folder, self.settings)

    @cached_property
    def _lexical(self) -> LexicalIndex:
        from iter_plugins.index.lexical import LexicalIndex

        return LexicalIndex(self._folder / "lexical", self.settings["id"])


def _rows_of(store: Store, keys: Set[PassageKey], cache: RunCache) -> Rows:
    """In ascending order. Each is looked up once for each run and state of the store."""
    version, known = cache.get(store.path, (None, {}))
    if version != store.version():
        cache[store.path] = (store.version(), known := {})
    if missing := keys - known.keys():
        known |= store.rows_of(missing)
    rows = np.sort(np.fromiter(map(known.__getitem__, keys), np.int64, len(keys)))
    return rows[rows > 0]


@contextmanager
def updating(folder: Path) -> Iterator[None]:
    """Around writes of derived files. Tantivy reports I/O as ValueError, FAISS as RuntimeError."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise StorageError(
            f"Cannot update the search files in {folder}: {error}. Check the free space and the "
            "folder's permissions. The passages are safe, and the files will be rebuilt from them."
        ) from error
