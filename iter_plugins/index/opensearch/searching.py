"""Proposing passages on a cluster by words, vectors and names, and the statistics of ranking."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any

import numpy as np

from iter_plugins.core.filters import Filter
from iter_plugins.encoders.base import Vectors
from iter_plugins.index.backend import Match, Query
from iter_plugins.index.opensearch.client import PAGE, Json
from iter_plugins.index.opensearch.documents import ENTRY_FIELDS, entry_of, key_of
from iter_plugins.index.opensearch.fields import among, every
from iter_plugins.index.opensearch.records import ClusterRecords
from iter_plugins.index.writer import batches
from iter_plugins.system.processes import lazy
from iter_plugins.text.mentions import MOST_BEARERS, TITLE_WEIGHT, Names, Sample, idf
from iter_plugins.text.words import Term

_MATCH_FIELDS = [*ENTRY_FIELDS, "vectors"]
_MOST_TERMS = 250
"""Each takes up to two clauses, and OpenSearch allows 1,024 in all."""
_SAMPLED = 200
_MOST_KEPT = 100_000
"""Of the counts of terms, and of those of names."""


def search(records: ClusterRecords, query: Query, limit: int) -> list[Match]:
    """Return the best `limit` matches by each vector and by the terms, as `Backend.search` does.

    Without k-NN, only the terms are searched. A withheld passage does not count towards the limit.
    """
    allowed = records.allowed(query.rule)
    has_knn = records.settings()["has_knn"] and records.settings()["dimension"]
    found: dict[int, Match] = {}
    for vector in query.vectors if has_knn else ():
        for hit in _with_enough_new(partial(_by_vector, records, vector), query, allowed, limit):
            found[hit["_source"]["row"]] = _match_of(records, hit["_source"])
    for hit in _with_enough_new(partial(by_words, records, query.terms), query, allowed, limit):
        found[hit["_source"]["row"]] = _match_of(records, hit["_source"], hit["_score"])
    return list(found.values())


def named(
    records: ClusterRecords, names: Sequence[int], query: Query, limit: int, known: Set[int]
) -> list[Match]:
    """Return what `Backend.named` does, in the order of the names.

    It fetches all their bearers, so the names should be ones that few passages share.
    """
    wanted = every(records.allowed(query.rule), among("names", names), _new(query))
    places = {name: place for place, name in enumerate(names)}
    sources = records.sources(wanted, [*_MATCH_FIELDS, "names"]) if names else []
    sources.sort(key=lambda source: min(places.get(name, len(names)) for name in source["names"]))
    return [_match_of(records, source) for source in sources if source["row"] not in known][:limit]


def by_words(
    records: ClusterRecords,
    terms: Mapping[Term, float],
    allowed: Json,
    limit: int,
    fields: Sequence[str] = tuple(_MATCH_FIELDS),
) -> list[Json]:
    """Return the best hits by BM25 within `allowed`, for the `_MOST_TERMS` heaviest terms."""
    clauses = []
    for term in sorted(terms, key=terms.__getitem__, reverse=True)[:_MOST_TERMS]:
        weight = float(terms[term])
        clauses.append({"term": {"words": {"value": str(term), "boost": weight}}})
        if weight >= 1:  # titles count for the sub-query's terms only
            boost = weight * TITLE_WEIGHT
            clauses.append({"term": {"title_words": {"value": str(term), "boost": boost}}})
    if not clauses:
        return []
    query = {"bool": {"should": clauses, "minimum_should_match": 1, "filter": allowed}}
    # Without this, each shard would weigh the terms by its own passages.
    return _best(records, query, limit, fields, search_type="dfs_query_then_fetch")


def _by_vector(records: ClusterRecords, vector: Vectors, allowed: Json, limit: int) -> list[Json]:
    """Return the hits within `allowed` whose first window is nearest to the vector."""
    nearest = {"vector": vector.tolist(), "k": min(limit, PAGE), "filter": allowed}
    return _best(records, {"knn": {"knn": nearest}}, limit, _MATCH_FIELDS)


def _best(
    records: ClusterRecords, query: Json, limit: int, fields: Sequence[str], **parameters: Any
) -> list[Json]:
    """Return the query's best `limit` hits, but at most `PAGE`, by score and then by row."""
    body = {"query": query, "size": min(limit, PAGE), "_source": list(fields)}
    hits = records.client.search(records.client.passages, body, **parameters)["hits"]["hits"]
    return sorted(hits, key=lambda hit: (-hit["_score"], hit["_source"]["row"]))


def _with_enough_new(
    best: Callable[[Json, int], list[Json]], query: Query, allowed: Json, limit: int
) -> list[Json]:
    """Return the best hits, and further ones for the places that withheld passages have taken."""
    hits = best(allowed, limit)
    keys = ((hit["_source"]["id"], hit["_source"]["digest"]) for hit in hits)
    taken = sum(key in query.withheld or (key[0], "") in query.withheld for key in keys)
    if taken and len(hits) == limit:
        found = among("row", (hit["_source"]["row"] for hit in hits))
        hits += best(every(allowed, _new(query), {"bool": {"must_not": found}}), taken)
    return hits


def _new(query: Query) -> Json:
    """Return the query for the passages that are not withheld."""
    return {"bool": {"must_not": among("keys", (key_of(*key) for key in query.withheld))}}


def _match_of(records: ClusterRecords, source: Json, word_score: float = 0.0) -> Match:
    entry = entry_of(source, records.client.address)
    return Match(entry.passage, source["row"], entry.terms, records.vectors_in(source), word_score)


class Counts:
    """How many passages hold a term, or go by a name. Each is asked of the cluster once."""

    def __init__(self, records: ClusterRecords, rule: Filter | None) -> None:
        self._records = records
        self._rule = rule
        self._holders: dict[Term, int] = {}
        self._bearers: dict[int, int] = {}

    def rarities(self, terms: Collection[Term]) -> list[float]:
        """Return each term's IDF in the whole index. Removed passages count until purged."""
        holders = self._holders
        missing = [term for term in set(terms) if term not in holders]
        counts = self._records.client.counts({"term": {"words": str(term)}} for term in missing)
        holders.update(zip(missing, counts, strict=True))
        if len(holders) > _MOST_KEPT:
            self._holders = {}
        return [idf(holders[term], self._records.count()) for term in terms]

    def bearers(self, names: Iterable[int]) -> list[int]:
        """Return how many passages within the filter go by each of the names."""
        wanted = list(map(int, names))
        bearers = self._bearers
        client = self._records.client
        for batch in batches({name for name in wanted if name not in bearers}, PAGE):
            counting = {"terms": {"field": "names", "include": batch, "size": len(batch)}}
            query = every(self._allowed, among("names", batch))
            reply = client.search(
                client.passages, {"query": query, "size": 0, "aggs": {"n": counting}}
            )
            counts = {b["key"]: b["doc_count"] for b in reply["aggregations"]["n"]["buckets"]}
            bearers.update(dict.fromkeys(batch, 0) | counts)
        if len(bearers) > _MOST_KEPT:
            self._bearers = {}
        return [bearers[name] for name in wanted]

    def known(self, names: Names) -> Names:
        """Return those of the names that some passage within the filter goes by."""
        return np.compress(np.array(self.bearers(names), bool), names)

    def telling(self, names: Iterable[int]) -> list[int]:
        """Return those of the names that some passages within the filter go by, but not many."""
        wanted = list(names)
        counts = zip(wanted, self.bearers(wanted), strict=True)
        return [int(name) for name, count in counts if 0 < count <= MOST_BEARERS]

    def own_rarity(self, terms: Iterable[Term]) -> float:
        """Return `Sample.rarity` of the terms within the filter, or 0 without a filter."""
        return 0.0 if self._rule is None else self._sample.rarity(terms)

    @lazy
    def _allowed(self) -> Json:
        return self._records.allowed(self._rule)

    @lazy
    def _sample(self) -> Sample:
        """A sample of the passages within the filter, fetched on first use."""
        # The order of digests is as good as chance.
        sources = self._records.first(self._allowed, ENTRY_FIELDS, _SAMPLED, "digest")
        return Sample([entry_of(source, self._records.client.address).terms for source in sources])
