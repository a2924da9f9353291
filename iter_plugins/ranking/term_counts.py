"""Which terms the candidates hold. BM25 exists here alone, for every source."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.term_sequences import HEADER, TITLE_WEIGHT, TermStatistics, term_sequence
from iter_plugins.core.words import Analyzer, Term
from iter_plugins.sources.base import Candidate

Scores = NDArray[np.float64]
_SATURATION, _LENGTH = 1.2, 0.75
_USUAL_TITLE = 3
_TITLE, _HEADING, _BODY = range(3)


class TermCounts:
    """All candidates' terms in one array, so that a question about them takes microseconds."""

    def __init__(
        self, candidates: Sequence[Candidate], analyzer: Analyzer, corpus: TermStatistics | None
    ) -> None:
        self.sequences = [c.terms or term_sequence(c.passage, analyzer) for c in candidates]
        self.size, self._corpus = len(candidates), corpus if corpus and corpus.passages else None
        numbers = np.frombuffer(b"".join(self.sequences), "<u4")
        self.lengths = np.array([len(one) // 4 - HEADER for one in self.sequences], np.int64)
        starts = np.cumsum(self.lengths + HEADER) - self.lengths - HEADER
        self.title_lengths = numbers[starts].astype(np.int64)
        self.heading_lengths = numbers[starts + 1].astype(np.int64)
        self.terms = np.delete(numbers, np.concatenate([starts, starts + 1]))
        self.owners = np.repeat(np.arange(self.size), self.lengths)
        self.starts = starts - HEADER * np.arange(self.size)
        self._low_bits = (self.terms & 0xFFFF).astype(np.intp)
        mean = self._corpus.mean_length if self._corpus else self.lengths.sum() / max(self.size, 1)
        self._damping = _damping(self.lengths, mean)

    def counts(self, terms: Collection[Term]) -> NDArray[np.int64]:
        """By candidate, by place (title, heading, the rest) and by term, which must be distinct."""
        wanted = np.fromiter(terms, np.uint32, len(terms))
        order, sieve = np.argsort(wanted), np.zeros(2**16, bool)
        sieve[wanted & 0xFFFF] = True
        at = np.flatnonzero(sieve[self._low_bits])
        columns = order[np.searchsorted(wanted[order], self.terms[at]) % max(len(terms), 1)]
        is_match = wanted[columns] == self.terms[at]
        at, columns = at[is_match], columns[is_match]
        owners = self.owners[at]
        past_title = at - self.starts[owners] - self.title_lengths[owners]
        places = (past_title >= 0).astype(int) + (past_title >= self.heading_lengths[owners])
        cells = (owners * 3 + places) * len(terms) + columns
        return np.bincount(cells, minlength=self.size * 3 * len(terms)).reshape(
            self.size, 3, len(terms)
        )

    def rarity(self, terms: Collection[Term]) -> Scores:
        """BM25's inverse document frequency."""
        if self._corpus is None:
            # The candidates all resemble the query, so its words are rarer than they look here.
            holders = np.count_nonzero(self.counts(terms).sum(1), axis=0)
            return np.asarray(np.log1p(4 * self.size / (holders + 0.5)))
        holders = np.fromiter(map(self._corpus.frequency, terms), float, len(terms))
        return np.asarray(
            np.log1p(np.maximum(self._corpus.passages - holders + 0.5, 0.5) / (holders + 0.5))
        )

    @property
    def highest_rarity(self) -> float:
        """That of a term which no passage holds."""
        return float(np.log1p(2 * self._corpus.passages + 1 if self._corpus else 8 * self.size))

    def bm25(self, weights: Mapping[Term, float]) -> Scores:
        counts = self.counts(weights)
        on_top = counts[:, _TITLE] + counts[:, _HEADING]
        anywhere = on_top + counts[:, _BODY]
        of_title = _damping(self.title_lengths + self.heading_lengths, _USUAL_TITLE)
        matches = anywhere / (anywhere + self._damping) + TITLE_WEIGHT * on_top / (
            on_top + of_title
        )
        return np.asarray(matches @ (self.rarity(weights) * list(weights.values())))


def _damping(lengths: NDArray[np.int64], mean: float) -> Scores:
    return np.asarray(_SATURATION * (1 + _LENGTH * (lengths[:, None] / max(mean, 1) - 1)))
