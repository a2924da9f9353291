"""Whether anything matches a query well, and which of its words the corpus lacks."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from iter_plugins.ranking.terms import TermCounts
from iter_plugins.sources.base import Candidate
from iter_plugins.text.words import Analyzer, Term

_MOST_NAMED = 8
# Fitted on the train splits with two encoders; docs/results.md has the method.
_ENOUGH_TOGETHER, _ENOUGH_BY_MEANING, _ENOUGH_BY_WORDS = 0.8, 0.5, 0.3


def coverage(terms: Sequence[Term], lacking: Collection[Term], counts: TermCounts) -> float:
    """The largest share of the query that one candidate holds, rare words counting more."""
    # A word that only another tenant holds must weigh as one that nobody holds.
    rarity = np.where([t in lacking for t in terms], counts.highest_rarity, counts.rarity(terms))
    return float((counts.counts(terms).any(1) @ rarity).max() / rarity.sum())


def is_weak(
    terms: Sequence[Term],
    lacking: Collection[Term],
    candidates: Sequence[Candidate],
    counts: TermCounts,
) -> bool:
    if not terms or not candidates:
        return False
    covered = coverage(terms, lacking, counts)
    if "similarity" not in candidates[0].scores:
        return covered < _ENOUGH_BY_WORDS
    similarity = max(candidate.scores.get("similarity", 0) for candidate in candidates)
    return similarity < _ENOUGH_BY_MEANING and covered + similarity < _ENOUGH_TOGETHER


def words_lacking(query: str, lacking: Collection[Term], analyzer: Analyzer) -> list[str]:
    """As the query spells them. A code is lacking if it is as a whole, whatever its parts."""
    found = []
    for word in query.split() if lacking else ():
        terms = analyzer.codes(word) or analyzer.terms(word)
        if terms and all(term in lacking for term in terms):
            found.append(word.strip("\"'?!,.;:()[]")[:80])
    return list(dict.fromkeys(found))[:_MOST_NAMED]
