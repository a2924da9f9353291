"""Searching an index folder: dense and lexical candidates from one state of the database."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from iter_plugins.core.filters import Filter, Scalar
from iter_plugins.core.passages import Passage, PassageKey
from iter_plugins.core.places import NODE_KEY, keys_of
from iter_plugins.encoders.base import Vectors
from iter_plugins.history.run import RunCache
from iter_plugins.index.connections import Connections
from iter_plugins.index.database import Database, Version
from iter_plugins.index.lines import LineSearch
from iter_plugins.index.patterns import Pattern
from iter_plugins.index.rows import among, best_rows, count_new, rows_matching
from iter_plugins.index.schema import Rows
from iter_plugins.index.segments import segment_names
from iter_plugins.system.files import DATABASE
from iter_plugins.text.mentions import Sample, TermStatistics
from iter_plugins.text.words import Term

if TYPE_CHECKING:
    from tantivy import Query

    from iter_plugins.index.derived import Derived

_FILTERS_KEPT = 63
_FEW_ROWS, _SAMPLED = 2_000, 200
_SIMILARITIES = ("similarity", "question", "conversation")


class Match(NamedTuple):
    passage: Passage
    scores: dict[str, float]
    terms: bytes
    row: int


class Reader:
    """Safe across threads. FAISS and Tantivy's files are opened at the first search."""

    def __init__(self, folder: Path, device: str | None) -> None:
        self._device = device
        self._folder, self._connections = folder, Connections(folder / DATABASE)
        self.snapshot, self.identity = self._connections.snapshot, self._connections.identity
        self._segments: tuple[Version | None, dict[str, int]] = (None, {})
        self._samples: dict[tuple[Filter, Version], Sample] = {}
        self._allowed_rows: dict[tuple[Filter, Version], Rows] = {}
        self._unmixed_rows: Rows = np.empty(0, np.int64)
        with self.snapshot() as database:
            self.settings: dict[str, Any] = database.settings()
            self.analyzer = database.analyzer()

    def statistics(self, rule: Filter | None) -> TermStatistics | None:
        """As of the latest search by terms. What the filter hides makes no name ambiguous."""
        whole, names = self._derived.statistics, self._derived.names
        if rule is None or whole is None:
            return whole
        with self.snapshot() as database:
            allowed = self.allowed(database, rule, version := database.version())
        return replace(
            whole,
            bearers=partial(names.bearers, allowed=allowed),
            known=partial(names.known, allowed=allowed),
            own_rarity=lambda terms: self._sample(rule, version).rarity(terms),
        )

    def _sample(self, rule: Filter, version: Version) -> Sample:
        if (sample := self._samples.get((rule, version))) is None:
            with self.snapshot() as database:
                rows = self.allowed(database, rule, database.version())
                assert rows is not None
                sample = Sample(
                    database.terms(rows[:: len(rows) // _SAMPLED + 1].tolist()).values()
                )
            self._samples = dict(
                [*list(self._samples.items())[-_FILTERS_KEPT:], ((rule, version), sample)]
            )
        return sample

    def close(self) -> None:
        self._connections.close()
        vars(self).pop("_derived", None)

    def pieces(self, document: str) -> list[Passage]:
        with self.snapshot() as database:
            return database.pieces(document)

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

        The first of the `vectors` is searched by. Further ones give `_SIMILARITIES`.
        Either kind has `limit` that are not withheld. Withheld ones are read only if they are
        among the best `limit` of all, so the work does not grow with a run.
        """
        with self.snapshot() as database:
            version = database.version()
            allowed = self.allowed(database, rule, version)
            skipped = _rows_of(database, version, withheld, {} if cache is None else cache)
            by_terms: dict[int, float] = {}
            if terms:
                self._derived.refresh_terms(version)
                by_terms = self._by_terms(terms, limit, allowed, skipped)
            if vectors is None:
                found, _ = database.candidates(list(by_terms))
                return [
                    Match(found[row][0], {"bm25": bm25}, found[row][1], row)
                    for row, bm25 in by_terms.items()
                    if row in found
                ]
            probes = np.atleast_2d(vectors)
            with self._derived.vectors(version) as dense:
                rows = dense.search(database, probes[0], limit, allowed, skipped)
                for earlier in probes[3:]:
                    rows += dense.search(database, probes[0] + earlier, limit, allowed, skipped)
            matches = self._matches(database, list(dict.fromkeys([*rows, *by_terms])), probes)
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
        with self.snapshot() as database:
            allowed = self.allowed(database, rule, version := database.version())
            rows = [
                row for row in self._derived.names.rows_named(names, allowed) if row not in known
            ]
            if not rows:
                return []
            skipped = _rows_of(database, version, withheld, cache)
            return self._matches(
                database, [row for row in rows if row not in skipped][:limit], vectors
            )

    def lines(self, database: Database, pattern: Pattern, rule: Filter | None) -> LineSearch:
        version = database.version()
        known_at, segments = self._segments
        if known_at != version:
            segments = segment_names(database, self.settings["id"])
            self._segments = (version, segments)
        return LineSearch(database, segments, pattern, self.allowed(database, rule, version))

    def nearest(self, database: Database, vector: Vectors, rows: Rows, limit: int) -> list[int]:
        """The best of the rows, best first."""
        with self._derived.vectors(database.version()) as dense:
            return dense.search(database, vector, limit, rows, frozenset())

    def tally(self, database: Database, field: str, rows: Rows | None) -> list[tuple[Scalar, int]]:
        """A field's values among the rows, as far as a model may see them, commonest first."""
        counts, left = Counter[Scalar](), database.all_rows() if rows is None else rows
        for key in keys_of(field):
            hiding = database.rows_with(f"{NODE_KEY}.hidden", "value = ?", key)
            is_here = among(left, database.rows_with(key, "1")) & ~among(left, hiding)
            counts.update(dict(database.tally(key, left[is_here])) if is_here.any() else {})
            left = left[~is_here]
        return counts.most_common()

    def mixed_piece(self, rule: Filter) -> str | None:
        """The id of a piece that the filter lets through, and that holds several sections."""
        from iter_plugins.ingest.blocks import holds_two_sections

        with self.snapshot() as database:
            version = database.version()
            rows = self.allowed(database, rule, version)
            assert rows is not None
            unchecked = rows[~among(rows, self._unmixed_rows)]
            for start in range(0, len(unchecked), _FEW_ROWS):
                for piece in database.passages_at(unchecked[start:][:_FEW_ROWS].tolist()).values():
                    if piece.part and not piece.is_code and holds_two_sections(piece.text):
                        return piece.id
        if len(unchecked):
            self._unmixed_rows = np.union1d(self._unmixed_rows, unchecked)
        return None

    def lacking(self, terms: Sequence[Term], rule: Filter | None) -> set[Term]:
        """Those that no passage within the filter holds."""
        from iter_plugins.index.lexical import lexical_query

        with self.snapshot() as database:
            self._derived.refresh_terms(version := database.version())
            allowed = self.allowed(database, rule, version)
        return {t for t in terms if not self._best_lexical(lexical_query({t: 0.5}), 1, allowed)}

    def allowed(self, database: Database, rule: Filter | None, version: Version) -> Rows | None:
        if rule is None:
            return None
        if (rows := self._allowed_rows.get((rule, version))) is None:
            rows = rows_matching(database, rule)
            kept = [item for item in list(self._allowed_rows.items()) if item[0][1] == version]
            self._allowed_rows = dict([*kept[-_FILTERS_KEPT:], ((rule, version), rows)])
        return rows

    def _matches(self, database: Database, rows: Sequence[int], probes: Vectors) -> list[Match]:
        """With their dense scores, in the order of the rows."""
        found, vectors = database.candidates(rows)
        if not found:
            return []
        means = (probes @ self._derived.mean).tolist()
        # In a corpus of a few passages the mean is the passage itself.
        shrinking = min(1, database.count() / 20)
        centres = [mean * shrinking for mean in means[1:]]
        columns = (probes @ vectors.T).tolist()
        named = {"dense": columns[0], "dense_mean": [means[0]] * len(found)}
        for name, column, centre in zip(_SIMILARITIES, columns[1:], centres, strict=False):
            scale = max(1 - centre, 0.01)
            if name == "conversation":
                named["conversation_mean"] = [centre] * len(found)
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

        return Derived(self._folder, self._connections, self.settings, self._device)


def _rows_of(
    database: Database, version: Version, keys: Set[PassageKey], cache: RunCache
) -> set[int]:
    """Each is looked up once for each run and state of the database."""
    known_at, known = cache.get(database.identity, (None, {}))
    if known_at != version:
        cache[database.identity] = (version, known := {})
    if missing := keys - known.keys():
        known |= database.rows_of(missing)
    return set(map(known.__getitem__, keys)) - {0}
