"""The user's own store or retriever as a source. Nothing here imports torch or FAISS."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from iter_plugins.core.errors import check_count
from iter_plugins.core.filters import matches
from iter_plugins.core.passages import Hit, Passage, digest, well_formed
from iter_plugins.core.profile import Profile
from iter_plugins.core.source import Encoder, Request
from iter_plugins.core.tokens import EstimatedTokens, Tokens

_EXTRA_CANDIDATES = 30
# Stores disagree on what a score means, so only ranks count: this one is worth half the first.
_HALF_RANK = 8
_BM25_SATURATION, _BM25_LENGTH = 1.2, 0.75


@dataclass(frozen=True, kw_only=True)
class StoreHit(Hit):
    original: Any = field(default=None, repr=False, compare=False)
    """The framework's own object."""


def store_hit(hit_id: str | None, text: str, metadata: dict[str, Any], original: Any) -> StoreHit:
    """A hit without an id gets one from its text and source; other metadata may hold scores."""
    title = metadata.get("title")
    return StoreHit(
        id=str(hit_id or digest(text, metadata.get("source"))),
        title=title if isinstance(title, str) else "",
        text=well_formed(text),
        metadata=metadata,
        original=original,
    )


Fetch = Callable[[str, list[float] | None, int], Sequence[StoreHit]]
"""Asks the store for so many results: by the vector if there is one, else by the text."""


class WrappedSource:
    """Give `encoder` or `embed` only if the store can search by vector."""

    has_lookup = False

    def __init__(
        self,
        name: str,
        fetch: Fetch,
        max_fetch: int,
        encoder: Encoder | None = None,
        embed: Callable[[str], list[float]] | None = None,
    ) -> None:
        check_count("max_fetch", max_fetch)
        self.name = name
        self._fetch, self._max_fetch, self._encoder, self._embed = fetch, max_fetch, encoder, embed
        self.tokens: Tokens = encoder.tokens if encoder else EstimatedTokens()
        # An unknown retriever may be lexical or reranked already: its order is left alone.
        by_default = Profile() if embed else Profile(lexical_weight=0)
        self.profile = encoder.profile if encoder else by_default

    def get(self, passage_id: str) -> Passage | None:
        """A lookup by id would go round the filters that the user set on the store."""
        return None

    def search(self, request: Request, limit: int) -> list[Hit]:
        vector = self._vector(request)
        by_question = request.context_weight and vector is None
        depth = limit + (_EXTRA_CANDIDATES if request.lexical_weight or by_question else 0)
        hits = self._ranked(request.encoded_query, vector, depth, request)
        scores: dict[str, float] = defaultdict(float)
        _add_by_rank(scores, hits, 1.0)
        if by_question:
            key = ("hits", request.question, request.filter)
            if key not in request.run_cache:
                request.run_cache[key] = self._ranked(
                    request.question, None, _EXTRA_CANDIDATES, request
                )
            _add_by_rank(scores, request.run_cache[key], request.context_weight)
            hits = request.run_cache[key] | hits
        if request.lexical_weight and hits:
            for hit_id, share in zip(hits, _bm25(request, list(hits.values())), strict=True):
                scores[hit_id] += request.lexical_weight * share
        best = sorted(scores, key=scores.__getitem__, reverse=True)[:limit]
        return [replace(hits[hit_id], score=scores[hit_id]) for hit_id in best]

    def _ranked(
        self, text: str, vector: list[float] | None, depth: int, request: Request
    ) -> dict[str, StoreHit]:
        """Ask for more until `depth` distinct hits pass the filter, or the store runs out."""
        size = depth
        while True:
            size = min(size, self._max_fetch)
            found = self._fetch(text, vector, size)
            hits: dict[str, StoreHit] = {}
            for hit in found:
                if matches(request.filter, hit.metadata):
                    hits.setdefault(hit.id, hit)
            if len(hits) >= depth or len(found) < size or size == self._max_fetch:
                return hits
            size *= 4

    def _vector(self, request: Request) -> list[float] | None:
        if self._encoder is not None:
            blend, length = request.vector(self._encoder), 1.0
        elif self._embed is not None:
            blend = np.array(self._embed(request.encoded_query), np.float32)
            length = float(np.linalg.norm(blend))
            if request.context_weight:
                if request.question not in request.run_cache:
                    request.run_cache[request.question] = np.array(self._embed(request.question))
                blend = blend + request.context_weight * request.run_cache[request.question]
        else:
            return None
        # A store that ranks by distance needs the length that its model gives.
        return list((blend * length / (np.linalg.norm(blend) or 1)).tolist())


def _add_by_rank(scores: dict[str, float], hits: dict[str, StoreHit], weight: float) -> None:
    for rank, hit_id in enumerate(hits):
        scores[hit_id] += weight * _HALF_RANK / (_HALF_RANK + rank)


def _bm25(request: Request, hits: Sequence[StoreHit]) -> list[float]:
    """Each hit's share of the best score, with the candidates standing in for the corpus."""
    from iter_plugins.index.terms import ANALYZER, weighted_terms

    counts = [Counter(ANALYZER.analyze(hit.titled_text)) for hit in hits]
    lengths = np.array([count.total() for count in counts])
    damping = _BM25_SATURATION * (1 + _BM25_LENGTH * (lengths / max(lengths.mean(), 1) - 1))
    scores = np.zeros(len(hits))
    for term, weight in weighted_terms(request).items():
        frequencies = np.array([count[term] for count in counts])
        # The candidates all resemble the query, so its words are rarer than they look here.
        rarity = math.log(1 + 4 * len(hits) / (np.count_nonzero(frequencies) + 0.5))
        scores += weight * rarity * frequencies / (frequencies + damping)
    return list((scores / (scores.max() or 1)).tolist())
