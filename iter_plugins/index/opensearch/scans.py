"""`find` on a cluster: it gives the sections that may match, and our own matcher reads them."""

from __future__ import annotations

import uuid
from dataclasses import dataclass

import numpy as np

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import Filter, Scalar
from iter_plugins.index.backend import Query
from iter_plugins.index.entries import Rows
from iter_plugins.index.lines import LineSearch, Matchable, Segments
from iter_plugins.index.literals import Needs, needs_of
from iter_plugins.index.opensearch.client import Json
from iter_plugins.index.opensearch.documents import ENTRY_FIELDS, GRAM, as_grams, entry_of
from iter_plugins.index.opensearch.fields import among, any_of, every
from iter_plugins.index.opensearch.records import ClusterRecords
from iter_plugins.index.opensearch.searching import by_words
from iter_plugins.index.patterns import Branch, Pattern

MOST_SCANNED = 20_000
"""In passages. So many are fetched in a few seconds."""
_MOST_RANKED_BY_VECTOR = 1_000


@dataclass(frozen=True)
class ClusterScan:
    """Implements `Scan`."""

    records: ClusterRecords
    lines: LineSearch

    @classmethod
    def of(cls, records: ClusterRecords, pattern: Pattern, rule: Filter | None) -> ClusterScan:
        """Fetch the sections that may match, and return their scan. Too many raise InputError."""
        hits = records.steadily(lambda: _candidates(records, pattern, records.allowed(rule)))
        pieces = []
        for hit in hits:
            source = hit["_source"]
            entry = entry_of(source, records.client.address)
            records.passages_read[source["row"]] = entry.passage
            pieces.append(Matchable.of(entry.piece_text(source["row"]), source["section"]))
        allowed = [hit["_source"]["row"] for hit in hits if hit.get("matched_queries")]
        sizes = {uuid.uuid4().hex: len(pieces)} if pieces else {}
        segments = Segments(None, sizes, lambda _: pieces)
        return cls(records, LineSearch(segments, pattern, np.array(allowed, np.int64)))

    def best(self, rows: Rows, query: Query, limit: int) -> list[int]:
        """Return the best `limit` of the rows: by the query's first vector, or else its terms.

        Very many rows are ranked by terms in any case. Rows that get no score are left out.
        """
        chosen = rows.tolist()
        if query.vectors and len(chosen) <= _MOST_RANKED_BY_VECTOR:
            owners, vectors = self.records.vectors(chosen)
            ranked = owners[np.argsort(-vectors @ query.vectors[0], kind="stable")]
            return list(dict.fromkeys(ranked.tolist()))[:limit]
        hits = by_words(self.records, query.terms, among("row", chosen), limit, ["row"])
        return [hit["_source"]["row"] for hit in hits]

    def tally(self, field: str, rows: Rows) -> list[tuple[Scalar, int]]:
        return self.records.tally(field, among("row", rows.tolist()))


def _candidates(records: ClusterRecords, pattern: Pattern, allowed: Json) -> list[Json]:
    """Return the hits of the whole sections that may match, also of pieces that are hidden.

    Those that are allowed have `matched_queries`. Raises InputError if there are too many.
    """
    client = records.client
    possible = every(allowed, any_of(_narrowed(records, b, allowed) for b in pattern.branches))
    _check_few(client.counts([possible])[0])
    starts = client.hits(client.passages, possible, ["section"])
    sections = records.within(among("section", {hit["_source"]["section"] for hit in starts}))
    _check_few(client.counts([sections])[0])
    marked = {"bool": {"filter": sections, "should": {"bool": {"filter": allowed, "_name": "ok"}}}}
    return list(client.hits(client.passages, marked, [*ENTRY_FIELDS, "section"]))


def _narrowed(records: ClusterRecords, branch: Branch, allowed: Json) -> Json:
    """Return a query that finds a piece of every section which matches the branch.

    Of several expressions, it asks the cluster which is the rarest within `allowed`.
    """
    runs_on = {"term": {"runs_on": True}}
    wanted = [any_of([_holding(needs_of(expression)), runs_on]) for expression in branch.wanted]
    if len(wanted) < 2:
        return every(*wanted)
    # The expressions may match in different pieces of a section, so only one can be asked of each.
    is_piece = {"term": {"is_record": False}}
    counts = records.client.counts(every(allowed, is_piece, query) for query in wanted)
    rarest = wanted[counts.index(min(counts))]
    return any_of([every(*wanted), every(is_piece, rarest)])


def _holding(needs: Needs) -> Json:
    """Return a query for at least the passages that hold the needed texts, in any case."""
    queries: list[Json] = []
    for need in needs:
        if not isinstance(need, str):
            queries.append(any_of(map(_holding, need.alternatives)))
        elif len(text := as_grams(need)) >= GRAM:
            queries.append({"match": {"grams": {"query": text[:40], "operator": "and"}}})
        elif len(text) == GRAM - 1:
            queries.append({"prefix": {"grams": text}})
    return every(*queries)


def _check_few(count: int) -> None:
    """Raise InputError if so many passages are more than one scan may read."""
    if count > MOST_SCANNED:
        raise InputError(
            f"{count:,} passages would have to be read for this, and the limit is "
            f"{MOST_SCANNED:,}. Give the pattern a rarer plain word, or narrow it with where."
        )
