"""Searching an index folder: dense and lexical candidates from one state of the store."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from iter_plugins.core.filters import Filter
from iter_plugins.core.names import DATABASE
from iter_plugins.core.passages import Passage, PassageKey
from iter_plugins.core.term_sequences import TermStatistics
from iter_plugins.core.vectors import Vectors
from iter_plugins.core.words import Term
from iter_plugins.history.run import RunCache
from iter_plugins.index.connections import Connections
from iter_plugins.index.filtering import rows_matching
from iter_plugins.index.rows import Rows, among, best_rows, count_new
from iter_plugins.index.store import Store, Version

if TYPE_CHECKING:
    from tantivy import Query

    from iter_plugins.index.derived import Derived

_FILTERS_KEPT = 63
_FEW_ROWS = 2_000
_SIMILARITIES = ("similarity", "question")


class Match(NamedTuple):
    passage: Passage
    scores: dict[str, float]
    terms: bytes
    row: int


class Reader:
    """Safe across threads. FAISS and Tantivy's files are opened at the first search."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._connections = folder, Connections(folder / DATABASE)
        self.snapshot = self._connections.snapshot
        self._allowed_rows: dict[tuple[Filter, Version], Rows] = {}
        with self.snapshot() as store:
            self.settings: dict[str, Any] = store.settings()
            self.analyzer = store.analyzer()

    @property
    def statistics(self) -> TermStatistics | None:
        """As of the latest search by terms."""
        return self._derived.statistics

    def close(self) -> None:
        self._connections.close()
        vars(self).pop("_derived", None)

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

        The first of the `vectors` is searched by. Further ones give "similarity" and "question".
        Either kind has `limit` that are not withheld. Withheld ones are read only if they are
        among the best `limit` of all, so the work does not grow with a run.
        """
        with self.snapshot() as store:
            version = store.version()
            allowed = self._allowed(store, rule, version)
            skipped = _rows_of(store, version, withheld, {} if cache is None else cache)
            by_terms: dict[int, float] = {}
            if terms:
                self._derived.refresh_terms(version)
                by_terms = self._by_terms(terms, limit, allowed, skipped)
            if vectors is None:
                found, _ = store.candidates(list(by_terms))
                return [
                    Match(found[row][0], {"bm25": bm25}, found[row][1], row)
                    for row, bm25 in by_terms.items()
                    if row in found
                ]
            probes = np.atleast_2d(vectors)
            with self._derived.vectors(version) as dense:
                rows = dense.search(store, probes[0], limit, allowed, skipped)
            matches = self._matches(store, list(dict.fromkeys([*rows, *by_terms])), probes)
        for match in matches:
            match.scores["found_by_terms"] = by_terms.get(match.row, 0.0)
        return matches

    def named(
        self,
        names: Iterable[int],
        vectors: Vectors,
        limit: int,
        rule: Filter | None,
        withheld: Set[PassageKey],
        known: Set[int],
        cache: RunCache,
    ) -> list[Match]:
        """The first passages that go by the names, apart from withheld ones and known rows."""
        if not (rows := [row for row in self._derived.names.rows_named(names) if row not in known]):
            return []
        with self.snapshot() as store:
            version = store.version()
            if (allowed := self._allowed(store, rule, version)) is not None:
                rows = list(compress(rows, among(np.array(rows), allowed)))
            skipped = _rows_of(store, version, withheld, cache)
            return self._matches(
                store, [row for row in rows if row not in skipped][:limit], vectors
            )

    def lacking(self, terms: Sequence[Term], rule: Filter | None) -> set[Term]:
        """Those that no passage within the filter holds."""
        from iter_plugins.index.lexical import lexical_query

        with self.snapshot() as store:
            self._derived.refresh_terms(version := store.version())
            allowed = self._allowed(store, rule, version)
        return {t for t in terms if not self._best_lexical(lexical_query({t: 0.5}), 1, allowed)}

    def _allowed(self, store: Store, rule: Filter | None, version: Version) -> Rows | None:
        if rule is None:
            return None
        if (rows := self._allowed_rows.get((rule, version))) is None:
            rows = rows_matching(store, rule)
            kept = [item for item in list(self._allowed_rows.items()) if item[0][1] == version]
            self._allowed_rows = dict([*kept[-_FILTERS_KEPT:], ((rule, version), rows)])
        return rows

    def _matches(self, store: Store, rows: Sequence[int], probes: Vectors) -> list[Match]:
        """With their dense scores, in the order of the rows."""
        found, vectors = store.candidates(rows)
        if not found:
            return []
        means = (probes @ self._derived.mean).tolist()
        # In a corpus of a few passages the mean is the passage itself.
        shrinking = min(1, store.count() / 20)
        centres = [mean * shrinking for mean in means[1:]]
        columns = (probes @ vectors.T).tolist()
        named = {"dense": columns[0], "dense_mean": [means[0]] * len(found)}
        for name, column, centre in zip(_SIMILARITIES, columns[1:], centres, strict=False):
            scale = max(1 - centre, 0.01)
            named[name] = [(cosine - centre) / scale for cosine in column]
        matches = {
            row: Match(passage, dict(zip(named, scores, strict=True)), terms, row)
            for (row, (passage, terms)), *scores in zip(found.items(), *named.values(), strict=True)
        }
        return [matches[row] for row in rows if row in matches]

    def _by_terms(
        self, terms: Mapping[Term, float], limit: int, allowed: Rows | None, skipped: Set[int]
    ) -> dict[int, float]:
        from iter_plugins.index.lexical import lexical_query

        query = lexical_query(terms)
        # Most of what a run has seen is far from this query, so a narrow search comes first.
        for depth in dict.fromkeys([limit + min(len(skipped), 2 * limit), limit + len(skipped)]):
            found = self._best_lexical(query, depth, allowed)
            rows = best_rows(list(found), limit, skipped)
            if len(found) < depth or count_new(rows, skipped) >= limit:
                break
        return {row: found[row] for row in rows}

    def _best_lexical(self, query: Query, depth: int, allowed: Rows | None) -> dict[int, float]:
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
        from iter_plugins.index.derived import Derived

        return Derived(self._folder, self._connections, self.settings)


def _rows_of(store: Store, version: Version, keys: Set[PassageKey], cache: RunCache) -> set[int]:
    """Each is looked up once for each run and state of the store."""
    known_at, known = cache.get(store.path, (None, {}))
    if known_at != version:
        cache[store.path] = (version, known := {})
    if missing := keys - known.keys():
        known |= store.rows_of(missing)
    return set(map(known.__getitem__, keys)) - {0}
