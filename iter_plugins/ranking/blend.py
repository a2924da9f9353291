"""The blend of the source's relevance, the main question and BM25, on which the ranker builds."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from iter_plugins.ranking.pool import Pool
from iter_plugins.ranking.query_terms import QueryTerms
from iter_plugins.ranking.term_counts import Scores
from iter_plugins.sources.base import Request

# Stores disagree on what a score means, so only ranks count: this one is worth half the first.
_HALF_RANK = 8
# A gentler slope leaves words and signals room to lift a later result.
_HALF_RANK_WITH_WORDS = 20
_UNFOUND = 0.7
_EXACT_WEIGHT, _EXACT_SHARE = 2.0, 2.5


def blend(request: Request, terms: QueryTerms, pool: Pool) -> tuple[Scores, float]:
    """The scores, and their unit: how far the best relevance lies above an average one."""
    candidates, named = pool.candidates, pool.named
    half = _HALF_RANK_WITH_WORDS if request.lexical_weight else _HALF_RANK
    known = set[str]().union(*(candidate.scores for candidate in candidates))
    scores: Scores
    if "dense" in known:
        scores = named("dense", 0)
    elif "bm25" in known and not request.lexical_weight:
        scores = named("bm25", 0)
    else:
        scores = _by_rank(
            named("rank", math.inf) if "rank" in known else np.arange(len(candidates)), half
        )
    spread = _spread(scores, pool)
    if request.lexical_weight and candidates:
        lexical = named("bm25", 0) if "bm25" in known else pool.counts.bm25(terms.weights)
        lexical = lexical / (lexical.max() or 1) + exact_match(terms, pool)
        scores = scores + request.lexical_weight * spread * lexical
    if "question_rank" in known:
        scores += request.context_weight * _by_rank(named("question_rank", math.inf), half)
    return scores, spread


def rough_blend(request: Request, pool: Pool) -> Scores:
    """From the index's own scores alone, which is enough to tell whose links to follow."""
    dense, lexical = pool.named("dense"), pool.named("found_by_terms")
    # What only its vector found lies somewhere below the last that its terms found.
    lexical[lexical == 0] = lexical.min(where=lexical > 0, initial=lexical.max()) * _UNFOUND
    return dense + request.lexical_weight * _spread(dense, pool) * lexical / (lexical.max() or 1)


def _spread(relevance: Scores, pool: Pool) -> float:
    """Models differ in how far apart their cosines lie, so all else is scaled to this."""
    if not pool.candidates:
        return 1.0
    return max(float(relevance.max()) - pool.candidates[0].scores.get("dense_mean", 0), 0.01)


def _by_rank(ranks: Scores | NDArray[np.int64], half: int) -> Scores:
    return np.asarray(half / (half + ranks), float)


def exact_match(terms: QueryTerms, pool: Pool) -> Scores:
    """A bonus for holding the query's exact terms, and more for being headed by them.

    Encoders cannot tell KLM-4312 from KLM-4313, so it outweighs the dense score where such terms
    are most of the query.
    """
    counts = pool.counts
    if not terms.exact:
        return np.zeros(counts.size)
    rarity = counts.rarity(terms.exact)
    share = min(1.0, _EXACT_SHARE * rarity.sum() / counts.rarity(terms.query).sum())
    title, heading, body = (counts.counts(terms.exact) > 0).transpose(1, 0, 2)
    held, in_title, in_heading = (
        (found @ rarity / rarity.sum()) ** 2 for found in (title | heading | body, title, heading)
    )
    # Of two headings that hold the term, the one that says little else is about it.
    tightness = [
        np.minimum(1, len(terms.query) / np.maximum(lengths, 1))
        for lengths in (counts.title_lengths, counts.heading_lengths)
    ]
    headed = np.maximum(in_title * tightness[0] / 2, in_heading * (1 + tightness[1]) / 2)
    opens_section = np.array([one.passage.text.startswith("#") for one in pool.candidates])
    headed += in_heading * opens_section / 4
    return np.asarray(_EXACT_WEIGHT * share * (held + headed))
