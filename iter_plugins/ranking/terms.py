"""The terms of one search: the query's, and those that its candidates hold.

BM25 exists here alone, for every source.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.passages import Passage
from iter_plugins.history.conversation import chat_terms
from iter_plugins.sources.base import Candidate
from iter_plugins.sources.provider import Plan
from iter_plugins.system.processes import lazy
from iter_plugins.text.mentions import HEADER, TITLE_WEIGHT, Names, TermStatistics, term_sequence
from iter_plugins.text.words import Analyzer, Term, analyzer_for

_QUESTION_SHARE = 0.75
# A longer question is scaled down to weigh as much as one of this many terms.
_QUESTION_TERMS = 12
_MOST_TERMS = 128
_EXACT_BOOST = 4


@dataclass(frozen=True)
class QueryTerms:
    text: str
    query: list[Term] = field(default_factory=list)
    """Each once, as are the others."""
    exact: list[Term] = field(default_factory=list)
    """The query's codes and identifiers, or all of a query that is one word."""
    question: list[Term] = field(default_factory=list)
    weights: dict[Term, float] = field(default_factory=dict)
    """For BM25."""

    @classmethod
    def of(cls, plan: Plan, analyzer: Analyzer) -> Self:
        query, context_weight = plan.query, plan.context_weight
        idle = chat_terms(analyzer) if plan.earlier_turns or plan.follow_up else frozenset()

        def telling(text: str) -> list[Term]:
            terms = analyzer.terms(text)
            return _distinct([term for term in terms if term not in idle] or terms)

        own = telling(query)
        codes = [term for term in _distinct(analyzer.codes(query)) if term in own]
        exact = codes or (own if len(query.split()) == 1 else [])
        of_question = telling(plan.follow_up or plan.question) if context_weight else []
        share = min(1, _QUESTION_TERMS / max(len(of_question), 1))
        weights = dict.fromkeys(own, 1.0)
        for term in of_question:
            weights[term] = weights.get(term, 0) + context_weight * _QUESTION_SHARE * share
        return cls(query, own, exact, of_question, weights)

    def fetched_for(self, plan: Plan) -> dict[Term, float]:
        """Holders of an exact term must be among the candidates, whatever the question says."""
        if not plan.lexical_weight:
            return dict.fromkeys(self.exact, 1.0) if plan.finds_identifiers else {}
        return self.weights | {term: _EXACT_BOOST * self.weights[term] for term in self.exact}


def _distinct(terms: list[Term]) -> list[Term]:
    return list(dict.fromkeys(terms))[:_MOST_TERMS]


Floats = NDArray[np.float64]
_SATURATION, _LENGTH = 1.2, 0.75
_USUAL_TITLE = 3
_SEQUENCES_KEPT, _LONGEST_KEPT = 4_096, 4_096
_sequences: dict[object, bytes] = {}
_TITLE, _HEADING, _BODY = range(3)


class TermCounts:
    """All candidates' terms in one array, so that a question about them takes microseconds."""

    def __init__(self, sequences: Sequence[bytes], corpus: TermStatistics | None) -> None:
        self.size, self._corpus = len(sequences), corpus if corpus and corpus.passages else None
        size = 4 * HEADER
        headers = np.frombuffer(b"".join([one[:size] for one in sequences]), "<u4")
        headers = headers.reshape(-1, HEADER)
        self.title_lengths, self.heading_lengths = headers[:, :2].astype(np.int64).T
        self.names: Names = headers[:, 2:]
        self.terms = np.frombuffer(b"".join([one[size:] for one in sequences]), "<u4")
        self.lengths = np.array([len(one) // 4 - HEADER for one in sequences], np.int64)
        self.starts = self.lengths.cumsum() - self.lengths
        self.owners = np.arange(self.size).repeat(self.lengths)
        self._low_bits = self.terms.view("<u2")[::2].astype(np.intp)
        mean = self._corpus.mean_length if self._corpus else self.lengths.sum() / max(self.size, 1)
        self._damping = _damping(self.lengths, mean)
        self._title_damping = _damping(self.title_lengths + self.heading_lengths, _USUAL_TITLE)
        self.relative_lengths: Floats = self._damping[:, 0] / _SATURATION
        """1 for a passage of the mean length, and 0.25 for an empty one."""
        self._counted: dict[tuple[Term, ...], NDArray[np.int64]] = {}

    def title_terms(self, at: int) -> set[Term]:
        """Without a title, its first two."""
        start = self.starts[at]
        return set(self.terms[start : start + (self.title_lengths[at] or 2)].tolist())

    def holding(self, phrase: Sequence[Term]) -> NDArray[np.bool_]:
        """Which candidates have these terms next to each other, outside their title."""
        at = np.flatnonzero(self.terms[: max(0, len(self.terms) + 1 - len(phrase))] == phrase[0])
        for step, term in enumerate(phrase[1:], 1):
            at = at[self.terms[at + step] == term]
        owners = self.owners[at]
        is_inside = owners == self.owners[at + len(phrase) - 1]
        is_inside &= at - self.starts[owners] >= self.title_lengths[owners]
        return np.bincount(owners[is_inside], minlength=self.size) > 0

    def pairs_held(self, pairs: Sequence[tuple[Term, Term]]) -> NDArray[np.int64]:
        """How many of the pairs each candidate has."""
        at = self._sieved([first for first, _ in pairs])
        at = at[at < len(self.terms) - 1]
        at = at[self.owners[at] == self.owners[at + 1]]
        firsts, seconds = np.array(pairs, np.uint32).reshape(-1, 2).T
        is_pair = (self.terms[at, None] == firsts) & (self.terms[at + 1, None] == seconds)
        found, which = is_pair.nonzero()
        held = np.zeros((self.size, len(pairs)), np.int64)
        held[self.owners[at[found]], which] = 1
        return np.asarray(held.sum(1))

    def counts(self, terms: Collection[Term]) -> NDArray[np.int64]:
        """By candidate, by place (title, heading, the rest) and by term, which must be distinct."""
        key = tuple(terms)
        for counted, found in self._counted.items():
            if counted[: len(key)] == key:  # BM25's terms start with the query's
                return found[:, :, : len(key)]
        at, columns = self._find(key)
        owners = self.owners[at]
        past_title = at - (self.starts + self.title_lengths)[owners]
        cells = owners * 3 + (past_title >= 0) + (past_title >= self.heading_lengths[owners])
        found = np.bincount(cells * len(key) + columns, minlength=self.size * 3 * len(key))
        self._counted[key] = found.reshape(self.size, 3, len(key))
        return self._counted[key]

    def _find(self, terms: Sequence[Term]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where the terms occur, and which of them each is."""
        wanted, at = np.array(terms, np.uint32), self._sieved(terms)
        order, there = wanted.argsort(), self.terms[at]
        columns = order.take(wanted[order].searchsorted(there), mode="clip")
        is_match = wanted[columns] == there
        return at[is_match], columns[is_match]

    def _sieved(self, terms: Sequence[Term]) -> NDArray[np.int64]:
        """Where the terms may occur."""
        sieve = np.zeros(2**16, bool)
        sieve[[term & 0xFFFF for term in terms]] = True
        return sieve.take(self._low_bits).nonzero()[0]

    def rarity(self, terms: Collection[Term]) -> Floats:
        """BM25's inverse document frequency."""
        return np.array(self.rarities(terms), float)

    def rarities(self, terms: Collection[Term]) -> list[float]:
        if self._corpus is not None:
            return self._corpus.rarities(terms)
        # The candidates all resemble the query, so its words are rarer than they look here.
        holders = np.count_nonzero(self.counts(terms).sum(1), axis=0)
        return list(np.log1p(4 * self.size / (holders + 0.5)).tolist())

    @property
    def highest_rarity(self) -> float:
        """That of a term which no passage holds."""
        return math.log1p(2 * self._corpus.passages + 1 if self._corpus else 8 * self.size)

    def bm25(self, weights: Mapping[Term, float]) -> Floats:
        counts = self.counts(weights)
        on_top = counts[:, _TITLE] + counts[:, _HEADING]
        anywhere = on_top + counts[:, _BODY]
        in_title = TITLE_WEIGHT * on_top / (on_top + self._title_damping)
        by_term = (anywhere / (anywhere + self._damping) + in_title) * self.rarity(weights)
        return np.asarray(by_term @ list(weights.values()))


def _damping(lengths: NDArray[np.int64], mean: float) -> Floats:
    return np.asarray(_SATURATION * (1 + _LENGTH * (lengths[:, None] / max(mean, 1) - 1)))


def _sequence_of(passage: Passage, analyzer: Analyzer) -> bytes:
    """A store returns the same passages again and again."""
    key = (passage.key, hash(passage.text), analyzer)
    if (sequence := _sequences.get(key)) is None:
        if len(_sequences) >= _SEQUENCES_KEPT:
            _sequences.clear()
        sequence = term_sequence(passage, analyzer)
        if len(sequence) < _LONGEST_KEPT:
            _sequences[key] = sequence
    return sequence


_QUESTION_IN_FOCUS = 0.3


@dataclass(frozen=True)
class Focus:
    """The words of a search, by how much each tells."""

    weights: Mapping[Term, float] = field(default_factory=dict)
    query: str = ""
    analyzer: Analyzer = field(default_factory=analyzer_for)

    def held_by(self, text: str) -> set[Term]:
        return self.weights.keys() & self.analyzer.terms(text)


@dataclass
class Pool:
    """The candidates of one search."""

    candidates: list[Candidate]
    terms: QueryTerms
    analyzer: Analyzer
    corpus: TermStatistics | None = None
    """Without it, the candidates stand in for the corpus."""
    stored: Mapping[str, bytes] = field(default_factory=dict)
    """The term sequences that need not be made from the text, by id."""
    ruled_out: list[Candidate] = field(default_factory=list)
    """Those that passed the filter, but not `where`."""

    @lazy
    def counts(self) -> TermCounts:
        return TermCounts(list(map(self.sequence, range(len(self.candidates)))), self.corpus)

    @lazy
    def focus(self) -> Focus:
        """Rare words count most, and the query's more than the question's."""
        terms = self.terms
        share = _QUESTION_IN_FOCUS * min(1, _QUESTION_TERMS / max(len(terms.question), 1))
        weights = dict.fromkeys(terms.question, share) | dict.fromkeys(terms.query, 1.0)
        weights |= dict.fromkeys(terms.exact, 2.0)
        rarities = zip(weights, self.counts.rarities(weights), strict=True)
        return Focus({t: weights[t] * rarity for t, rarity in rarities}, terms.text, self.analyzer)

    def sequence(self, at: int) -> bytes:
        passage = self.candidates[at].passage
        return self.stored.get(passage.id) or _sequence_of(passage, self.analyzer)

    def named(self, name: str, default: float = 0) -> Floats:
        """Each candidate's score of this name."""
        return np.array([one.scores.get(name, default) for one in self.candidates], float)
