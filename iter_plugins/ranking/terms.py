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

Floats = NDArray[np.float64]

_QUESTION_SHARE = 0.75
"""The BM25 weight of a term of the main question, as a share of the context weight."""
_QUESTION_IN_FOCUS = 0.3
"""The weight of a term of the main question in choosing snippets, where the query's have 1."""
_QUESTION_TERMS = 12
"""A longer question is scaled down to weigh as much as one of this many terms."""
_MOST_TERMS = 128
"""The most distinct terms that are taken from a query or a question."""
_EXACT_BOOST = 4
"""The factor on an exact term's weight when candidates are fetched."""

_BM25_K1 = 1.2
"""How slowly the score of a repeated term saturates."""
_BM25_B = 0.75
"""How much a passage's length counts against it, from 0 to 1."""
_USUAL_TITLE = 3
"""The number of terms that BM25 takes as the mean length of a title with its heading."""

_TITLE, _HEADING, _BODY = range(3)
"""The places of a term in a passage."""

_SEQUENCES_KEPT = 4_096
"""The cache of term sequences is emptied once it has this many."""
_LONGEST_KEPT = 4_096
"""A term sequence of this many bytes or more is not cached."""
_sequences: dict[object, bytes] = {}
"""A plain dict, which threads can share without a lock."""


@dataclass(frozen=True)
class QueryTerms:
    """The terms of a search's query and main question. No list holds a term twice."""

    text: str
    query: list[Term] = field(default_factory=list)

    exact: list[Term] = field(default_factory=list)
    """The query's codes and identifiers, or all of a query that is one word."""
    question: list[Term] = field(default_factory=list)
    weights: dict[Term, float] = field(default_factory=dict)
    """Each term's weight in BM25."""

    @classmethod
    def of(cls, plan: Plan, analyzer: Analyzer) -> Self:
        """Return the terms of a plan's query and question, with their weights.

        A follow-up stands in for the question, and without a context weight neither counts.
        """
        query = plan.query
        chatter = chat_terms(analyzer) if plan.earlier_turns or plan.follow_up else frozenset()

        def telling(text: str) -> list[Term]:
            """Return the text's distinct terms without chatter, unless it has no others."""
            terms = analyzer.terms(text)
            return _distinct([term for term in terms if term not in chatter] or terms)

        of_query = telling(query)
        exact = [term for term in _distinct(analyzer.codes(query)) if term in of_query]
        if not exact and len(query.split()) == 1:
            exact = of_query
        of_question = telling(plan.follow_up or plan.question) if plan.context_weight else []
        question_weight = plan.context_weight * _QUESTION_SHARE * _length_discount(of_question)
        weights = dict.fromkeys(of_query, 1.0)
        for term in of_question:
            weights[term] = weights.get(term, 0) + question_weight
        return cls(query, of_query, exact, of_question, weights)

    def fetched_for(self, plan: Plan) -> dict[Term, float]:
        """Return the weighted terms that candidates are fetched by.

        Holders of an exact term must be among the candidates, whatever the question says. Without a
        lexical weight there are only the exact terms, and none unless the plan finds identifiers.
        """
        if not plan.lexical_weight:
            return dict.fromkeys(self.exact, 1.0) if plan.finds_identifiers else {}
        return self.weights | {term: _EXACT_BOOST * self.weights[term] for term in self.exact}


def _distinct(terms: list[Term]) -> list[Term]:
    """Return the first `_MOST_TERMS` distinct terms, in order."""
    return list(dict.fromkeys(terms))[:_MOST_TERMS]


def _length_discount(question: Sequence[Term]) -> float:
    """Return the factor, at most 1, that keeps a long question from outweighing the query."""
    return min(1, _QUESTION_TERMS / max(len(question), 1))


class TermCounts:
    """All candidates' terms in one array, so that a question about them takes microseconds."""

    def __init__(self, sequences: Sequence[bytes], corpus: TermStatistics | None) -> None:
        """Join the candidates' term sequences. An empty corpus counts as none."""
        self.size = len(sequences)
        """The number of candidates."""
        self._corpus = corpus if corpus and corpus.passages else None
        header_bytes = 4 * HEADER
        joined_headers = b"".join([sequence[:header_bytes] for sequence in sequences])
        headers = np.frombuffer(joined_headers, "<u4").reshape(-1, HEADER)
        self.title_lengths, self.heading_lengths = headers[:, :2].astype(np.int64).T
        self.names: Names = headers[:, 2:]
        """The names that each candidate goes by."""
        joined_terms = b"".join([sequence[header_bytes:] for sequence in sequences])
        self.terms = np.frombuffer(joined_terms, "<u4")
        self.lengths = np.array([len(sequence) // 4 - HEADER for sequence in sequences], np.int64)
        self.starts = self.lengths.cumsum() - self.lengths
        """Where each candidate starts in `terms`."""
        self.owners = np.arange(self.size).repeat(self.lengths)
        """The candidate that each entry of `terms` belongs to."""
        self._low_bits = self.terms.view("<u2")[::2].astype(np.intp)
        mean = self._corpus.mean_length if self._corpus else self.lengths.sum() / max(self.size, 1)
        self._damping = _damping(self.lengths, mean)
        self._title_damping = _damping(self.title_lengths + self.heading_lengths, _USUAL_TITLE)
        self.relative_lengths: Floats = self._damping[:, 0] / _BM25_K1
        """1 for a passage of the mean length, and 0.25 for an empty one."""
        self._counted: dict[tuple[Term, ...], NDArray[np.int64]] = {}

    def title_terms(self, at: int) -> set[Term]:
        """Return the terms of a candidate's title, or its first two terms if it has no title."""
        start = self.starts[at]
        return set(self.terms[start : start + (self.title_lengths[at] or 2)].tolist())

    def holding(self, phrase: Sequence[Term]) -> NDArray[np.bool_]:
        """Return which candidates have these terms next to each other, outside their title."""
        at = np.flatnonzero(self.terms[: max(0, len(self.terms) + 1 - len(phrase))] == phrase[0])
        for step, term in enumerate(phrase[1:], 1):
            at = at[self.terms[at + step] == term]
        owners = self.owners[at]
        is_inside = owners == self.owners[at + len(phrase) - 1]
        is_inside &= at - self.starts[owners] >= self.title_lengths[owners]
        return np.bincount(owners[is_inside], minlength=self.size) > 0

    def pairs_held(self, pairs: Sequence[tuple[Term, Term]]) -> NDArray[np.int64]:
        """Return how many of the pairs of neighbouring terms each candidate holds."""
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
        """Return term frequencies by candidate, place (title, heading, body) and term.

        The terms must be distinct.
        """
        key = tuple(terms)
        for counted, found in self._counted.items():
            if counted[: len(key)] == key:  # BM25's terms start with the query's
                return found[:, :, : len(key)]
        at, columns = self._find(key)
        owners = self.owners[at]
        past_title = at - (self.starts + self.title_lengths)[owners]
        after_title = past_title >= 0
        after_heading = past_title >= self.heading_lengths[owners]
        # Each mask moves an occurrence on by one place: from _TITLE to _HEADING to _BODY.
        cells = owners * 3 + after_title + after_heading
        found = np.bincount(cells * len(key) + columns, minlength=self.size * 3 * len(key))
        self._counted[key] = found.reshape(self.size, 3, len(key))
        return self._counted[key]

    def _find(self, terms: Sequence[Term]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the positions where the terms occur, and the index of the term at each."""
        wanted = np.array(terms, np.uint32)
        at = self._sieved(terms)
        present = self.terms[at]
        order = wanted.argsort()
        columns = order.take(wanted[order].searchsorted(present), mode="clip")
        is_match = wanted[columns] == present
        return at[is_match], columns[is_match]

    def _sieved(self, terms: Sequence[Term]) -> NDArray[np.int64]:
        """Return the positions where the terms may occur, judged by their low 16 bits."""
        sieve = np.zeros(2**16, bool)
        sieve[[term & 0xFFFF for term in terms]] = True
        return sieve.take(self._low_bits).nonzero()[0]

    def rarity(self, terms: Collection[Term]) -> Floats:
        """Return the IDF of each term, as an array."""
        return np.array(self.rarities(terms), float)

    def rarities(self, terms: Collection[Term]) -> list[float]:
        """Return the IDF of each term: the corpus's, or else an estimate from the candidates."""
        if self._corpus is not None:
            return self._corpus.rarities(terms)
        # The candidates all resemble the query, so its words are rarer than they look here.
        holders = np.count_nonzero(self.counts(terms).sum(1), axis=0)
        return list(np.log1p(4 * self.size / (holders + 0.5)).tolist())

    @property
    def highest_rarity(self) -> float:
        """The IDF of a term that no passage holds."""
        return math.log1p(2 * self._corpus.passages + 1 if self._corpus else 8 * self.size)

    def bm25(self, weights: Mapping[Term, float]) -> Floats:
        """Return each candidate's BM25 score for the weighted terms, with a bonus for headings."""
        counts = self.counts(weights)
        in_headings = counts[:, _TITLE] + counts[:, _HEADING]
        anywhere = in_headings + counts[:, _BODY]
        title_bonus = TITLE_WEIGHT * in_headings / (in_headings + self._title_damping)
        by_term = (anywhere / (anywhere + self._damping) + title_bonus) * self.rarity(weights)
        return np.asarray(by_term @ list(weights.values()))


def _damping(lengths: NDArray[np.int64], mean: float) -> Floats:
    """Return BM25's length normalisation, k1 * (1 - b + b * length / mean), as a column."""
    return np.asarray(_BM25_K1 * (1 + _BM25_B * (lengths[:, None] / max(mean, 1) - 1)))


def _sequence_of(passage: Passage, analyzer: Analyzer) -> bytes:
    """Return the passage's term sequence, cached because a store returns the same ones often."""
    key = (passage.key, hash(passage.text), analyzer)
    if (sequence := _sequences.get(key)) is None:
        if len(_sequences) >= _SEQUENCES_KEPT:
            _sequences.clear()
        sequence = term_sequence(passage, analyzer)
        if len(sequence) < _LONGEST_KEPT:
            _sequences[key] = sequence
    return sequence


@dataclass(frozen=True)
class Focus:
    """The terms of a search, weighted by how much each tells. Snippets are chosen by them."""

    weights: Mapping[Term, float] = field(default_factory=dict)
    query: str = ""
    analyzer: Analyzer = field(default_factory=analyzer_for)

    def held_by(self, text: str) -> set[Term]:
        """Return those of the search's terms that occur in the text."""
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
        """The terms of all candidates, gathered on first use."""
        sequences = [self.sequence(at) for at in range(len(self.candidates))]
        return TermCounts(sequences, self.corpus)

    @lazy
    def focus(self) -> Focus:
        """The search's terms weighted by IDF, the query's more than the question's."""
        terms = self.terms
        question_weight = _QUESTION_IN_FOCUS * _length_discount(terms.question)
        weights = dict.fromkeys(terms.question, question_weight)
        weights |= dict.fromkeys(terms.query, 1.0)
        weights |= dict.fromkeys(terms.exact, 2.0)
        rarities = zip(weights, self.counts.rarities(weights), strict=True)
        weighted = {term: weights[term] * rarity for term, rarity in rarities}
        return Focus(weighted, terms.text, self.analyzer)

    def sequence(self, at: int) -> bytes:
        """Return the term sequence of the candidate at this position."""
        passage = self.candidates[at].passage
        return self.stored.get(passage.id) or _sequence_of(passage, self.analyzer)

    def named(self, name: str, default: float = 0) -> Floats:
        """Return each candidate's score of this name, or `default` where it has none."""
        scores = [candidate.scores.get(name, default) for candidate in self.candidates]
        return np.array(scores, float)
