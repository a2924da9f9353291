"""What the ranker's signals may read, and the measures that several of them share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from iter_plugins.core.lazy import lazy
from iter_plugins.core.mentions import MOST_BEARERS
from iter_plugins.core.words import Term
from iter_plugins.ranking.pool import Pool
from iter_plugins.ranking.term_counts import Scores
from iter_plugins.ranking.trail import Finding, Trail

_NEW_NAMES, _CODES_EACH = 16, 8
_TELLING_TITLE = 0.8
"""A title counts fully if its words together are this rare, beside the rarest word there can be."""


@dataclass
class Situation:
    pool: Pool
    behind: Scores
    """How far each candidate's blend is behind the best, in units of the spread."""
    query: Sequence[Term]
    """In the order of its words."""
    trail: Trail = field(default_factory=Trail)
    best: Sequence[Finding] = ()
    """This search's best two by the blend."""
    _meant: dict[int, list[tuple[int, float]]] = field(default_factory=dict)

    @lazy
    def distinct_query(self) -> list[Term]:
        return list(dict.fromkeys(self.query))[:128]

    @lazy
    def brevity(self) -> Scores:
        """Below 1 for a long passage, which holds many words by chance."""
        return np.asarray(np.minimum(1, self.pool.counts.relative_lengths**-0.5))

    @lazy
    def new_names(self) -> list[Term]:
        """The rarest words of the latest findings that the agent has not asked about."""
        asked = {*self.trail.question, *self.query, *chain(*self.trail.queries)}
        met = dict.fromkeys(chain(*(one.terms for one in self.trail.leading[:2])))
        new = [term for term in met if term not in asked]
        rarest = np.argsort(-self.pool.counts.rarity(new), kind="stable")[:_NEW_NAMES]
        return [new[at] for at in rarest.tolist()]

    @lazy
    def codes(self) -> list[Term]:
        return [code for finding in self.trail.leading for code in finding.codes[:_CODES_EACH]]

    def words(self, terms: Sequence[Term]) -> Scores:
        """BM25, as a share of the best candidate's. Common words alone cannot reach 1."""
        if not terms:
            return np.zeros(self.pool.counts.size)
        columns, matrix = self._term_scores
        scores = matrix[:, [columns[term] for term in dict.fromkeys(terms)]].sum(1)
        return np.asarray(scores / max(scores.max(), self.pool.counts.highest_rarity / 2))

    def named_by(self, mentions: Iterable[tuple[Set[int], float]]) -> Scores:
        """For each candidate, the greatest weight of a text that mentions one of its names."""
        held = [(self._names & mentioned, weight) for mentioned, weight in mentions]
        if new := list(set().union(*(names for names, _ in held)) - self._meant.keys()):
            in_corpus = self.pool.corpus.bearers(new) if self.pool.corpus else [0] * len(new)
            self._meant.update(zip(new, map(self._meant_by, new, in_corpus), strict=True))
        found = [0.0] * self.pool.counts.size
        for names, weight in held:
            for owner, certainty in chain.from_iterable(map(self._meant.__getitem__, names)):
                found[owner] = max(found[owner], weight * certainty)
        return np.array(found)

    def _meant_by(self, name: int, bearers_in_corpus: int) -> list[tuple[int, float]]:
        """The candidates that go by a name, each with how surely a mention means it."""
        if bearers_in_corpus > MOST_BEARERS:
            return []
        counts, meant = self.pool.counts, []
        owners, slots = (found.tolist() for found in (counts.names == name).nonzero())
        bearers = max(bearers_in_corpus, len(set(owners)))
        for owner, slot in zip(owners, slots, strict=True) if bearers <= MOST_BEARERS else ():
            certainty = 1.0
            if slot == 0:  # a title, which may be an everyday word
                rarity = sum(counts.rarities(counts.title_terms(owner)))
                certainty = min(1.0, rarity / (_TELLING_TITLE * counts.highest_rarity))
            meant.append((owner, certainty / bearers))
        return meant

    @lazy
    def _names(self) -> set[int]:
        return set(self.pool.counts.names.ravel().tolist()) - {0}

    @lazy
    def _term_scores(self) -> tuple[dict[Term, int], Scores]:
        """One pass over the candidates for all signals."""
        wanted = dict.fromkeys(chain(self.trail.reasoning, self.new_names, self.codes))
        return {term: n for n, term in enumerate(wanted)}, self.pool.counts.term_scores(wanted)
