"""The terms of a search, and how much each counts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Self

from iter_plugins.core.words import Analyzer, Term

_QUESTION_SHARE = 0.75
# A longer question is scaled down to weigh as much as one of this many terms.
_QUESTION_TERMS = 12
_MOST_TERMS = 128
_EXACT_BOOST = 4


@dataclass(frozen=True)
class QueryTerms:
    query: list[Term] = field(default_factory=list)
    """Each once, as are the others."""
    exact: list[Term] = field(default_factory=list)
    """The query's codes and identifiers, or all of a query that is one word."""
    question: list[Term] = field(default_factory=list)
    weights: dict[Term, float] = field(default_factory=dict)
    """For BM25."""

    @classmethod
    def of(cls, query: str, question: str, context_weight: float, analyzer: Analyzer) -> Self:
        own = _distinct(analyzer.terms(query))
        codes = [term for term in _distinct(analyzer.codes(query)) if term in own]
        exact = codes or (own if len(query.split()) == 1 else [])
        of_question = _distinct(analyzer.terms(question)) if context_weight else []
        share = min(1, _QUESTION_TERMS / max(len(of_question), 1))
        weights = dict.fromkeys(own, 1.0)
        for term in of_question:
            weights[term] = weights.get(term, 0) + context_weight * _QUESTION_SHARE * share
        return cls(own, exact, of_question, weights)

    @property
    def fetched_by(self) -> dict[Term, float]:
        """Holders of an exact term must be among the candidates, whatever the question says."""
        return self.weights | {term: _EXACT_BOOST * self.weights[term] for term in self.exact}


def _distinct(terms: list[Term]) -> list[Term]:
    return list(dict.fromkeys(terms))[:_MOST_TERMS]
