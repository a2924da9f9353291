"""Score: from a candidate's named scores to the one by which it is ranked."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.words import ANALYZER, weighted_terms
from iter_plugins.sources.base import Candidate, Request

Scores = NDArray[np.float64]
# Stores disagree on what a score means, so only ranks count: this one is worth half the first.
_HALF_RANK = 8
_BM25_SATURATION, _BM25_LENGTH = 1.2, 0.75


def score(request: Request, candidates: Sequence[Candidate]) -> Scores:
    """The source's own relevance, with the main question and BM25 blended in."""

    def named(name: str, default: float) -> Scores:
        return np.array([candidate.scores.get(name, default) for candidate in candidates], float)

    known = {name for candidate in candidates for name in candidate.scores}
    scores: Scores
    if "dense" in known:
        scores = named("dense", 0)
    elif "bm25" in known and not request.lexical_weight:
        scores = named("bm25", 0)
    else:
        scores = _by_rank(
            named("rank", math.inf) if "rank" in known else np.arange(len(candidates))
        )
    if request.lexical_weight and candidates:
        lexical = named("bm25", 0) if "bm25" in known else _bm25(request, candidates)
        # Models differ in how far apart their cosines lie, so BM25 is scaled to that spread.
        spread = max(scores.max() - candidates[0].scores.get("dense_mean", 0), 0.01)
        scores = scores + request.lexical_weight * spread * lexical / (lexical.max() or 1)
    scores += request.context_weight * _by_rank(named("question_rank", math.inf))
    return scores


def _by_rank(ranks: Scores | NDArray[np.int64]) -> Scores:
    return np.asarray(_HALF_RANK / (_HALF_RANK + ranks), float)


def _bm25(request: Request, candidates: Sequence[Candidate]) -> Scores:
    """For a source without BM25 of its own. The candidates stand in for the corpus."""
    counts = [Counter(ANALYZER.analyze(one.passage.titled_text)) for one in candidates]
    lengths = np.array([count.total() for count in counts])
    damping = _BM25_SATURATION * (1 + _BM25_LENGTH * (lengths / max(lengths.mean(), 1) - 1))
    scores = np.zeros(len(candidates))
    terms = weighted_terms(request.query, request.question, request.context_weight)
    for term, weight in terms.items():
        frequencies = np.array([count[term] for count in counts])
        # The candidates all resemble the query, so its words are rarer than they look here.
        rarity = math.log(1 + 4 * len(candidates) / (np.count_nonzero(frequencies) + 0.5))
        scores += weight * rarity * frequencies / (frequencies + damping)
    return scores
