"""The candidates of one search."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iter_plugins.core.lazy import lazy
from iter_plugins.core.term_sequences import TermStatistics
from iter_plugins.core.words import Analyzer, Term
from iter_plugins.ranking.query_terms import QueryTerms
from iter_plugins.ranking.term_counts import Scores, TermCounts
from iter_plugins.sources.base import Candidate

_QUESTION_IN_SNIPPETS = 0.3


@dataclass
class Pool:
    candidates: Sequence[Candidate]
    analyzer: Analyzer
    corpus: TermStatistics | None

    @lazy
    def counts(self) -> TermCounts:
        return TermCounts(self.candidates, self.analyzer, self.corpus)

    def sequence(self, at: int) -> bytes:
        return self.candidates[at].terms or self.counts.sequence(at)

    def named(self, name: str, default: float = 0) -> Scores:
        """Each candidate's score of this name."""
        return np.array([one.scores.get(name, default) for one in self.candidates], float)

    def telling_weights(self, terms: QueryTerms) -> dict[Term, float]:
        """For snippets: rare words count most, and the query's more than the question's."""
        share = _QUESTION_IN_SNIPPETS * min(1, 12 / max(len(terms.question), 1))
        weights = dict.fromkeys(terms.question, share) | dict.fromkeys(terms.query, 1.0)
        weights |= dict.fromkeys(terms.exact, 2.0)
        rarity = self.counts.rarity(weights).tolist()
        return {term: weights[term] * rare for term, rare in zip(weights, rarity, strict=True)}
