"""The ranker's signals. Each gives every candidate a number, mostly from 0 to 1."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain, pairwise

import numpy as np

from iter_plugins.ranking.terms import Floats, Pool
from iter_plugins.ranking.trail import Finding, Trail
from iter_plugins.system.processes import lazy
from iter_plugins.text.mentions import MOST_BEARERS
from iter_plugins.text.words import Term

_TELLING_TITLE = 0.8
"""A title counts fully if its words together are this rare, beside the rarest word there can be."""


@dataclass
class Situation:
    pool: Pool
    behind: Floats
    """How far each candidate's blend is behind the best, in units of the spread."""
    query: Sequence[Term]
    """In the order of its words."""
    trail: Trail = field(default_factory=Trail)
    best: Sequence[Finding] = ()
    """This search's best two by the blend."""
    _meant: dict[int, list[tuple[int, float]]] = field(default_factory=dict)

    @lazy
    def brevity(self) -> Floats:
        """Below 1 for a long passage, which holds many words by chance."""
        return np.asarray(np.minimum(1, self.pool.counts.relative_lengths**-0.5))

    def named_by(self, mentions: Iterable[tuple[Set[int], float]]) -> Floats:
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
                rarity = (
                    sum(counts.rarities(title := counts.title_terms(owner))) / counts.highest_rarity
                )
                if rarity < _TELLING_TITLE and self.pool.corpus:
                    rarity = max(rarity, self.pool.corpus.own_rarity(title))
                certainty = min(1.0, rarity / _TELLING_TITLE)
            meant.append((owner, certainty / bearers))
        return meant

    @lazy
    def _names(self) -> set[int]:
        return set(self.pool.counts.names.ravel().tolist()) - {0}


Signal = Callable[[Situation], Floats]
_MOST_PAIRS = 16


def coverage(now: Situation) -> Floats:
    """The share of the sub-query's words that the candidate holds, rare ones counting more."""
    counts, terms = now.pool.counts, now.pool.terms.query
    rarity = counts.rarity(terms)
    share = counts.counts(terms).any(1) @ rarity / max(rarity.sum(), 1e-9)
    return np.asarray(share * np.minimum(1, 1.5 * now.brevity))


def phrase(now: Situation) -> Floats:
    """The share of the sub-query's word pairs that the candidate holds."""
    pairs = list(dict.fromkeys(pairwise(now.query)))[:_MOST_PAIRS]
    return np.asarray(now.pool.counts.pairs_held(pairs) / max(len(pairs), 1) * now.brevity)


def heading(now: Situation) -> Floats:
    """The share of the candidate's title or heading that the sub-query asks for, squared."""
    counts = now.pool.counts
    title, own, _ = counts.counts(now.pool.terms.query).sum(2).T
    shares = (
        title / np.maximum(counts.title_lengths, 1),
        own / np.maximum(counts.heading_lengths, 1),
    )
    return np.asarray(np.maximum(*shares) ** 2)


def length(now: Situation) -> Floats:
    """BM25 and encoders both favour stubs. The narrow range keeps long documents from winning."""
    return np.asarray(np.clip(np.log(now.pool.counts.relative_lengths), -0.7, 0.4))


def link_from_best(now: Situation) -> Floats:
    """One of this search's best two mentions or links to it, which makes up lost ground."""
    links = now.named_by((one.mentions, 1 / rank) for rank, one in enumerate(now.best, 1))
    return np.asarray(_shared_out(links) * np.minimum(now.behind, 1.5))


def named_in_question(now: Situation) -> Floats:
    """The main question mentions the candidate's title or identifier."""
    return now.named_by([(now.trail.question_mentions, 1)])


def link_from_given(now: Situation) -> Floats:
    """A passage that was given or opened earlier mentions it or links to it."""
    return _shared_out(now.named_by((one.mentions, weight) for one, weight in now.trail.given))


def link_back(now: Situation) -> Floats:
    """The candidate mentions an earlier first hit or an opened passage, other than by its title."""
    counts = now.pool.counts
    found = np.zeros(counts.size)
    for title in {tuple(one.title) for one in now.trail.leading if one.title}:
        found = np.maximum(found, counts.holding(title))
    return np.asarray(found * np.minimum(1, 1.5 * now.brevity))


def _shared_out(links: Floats) -> Floats:
    """A page that links to everything says little about each."""
    return np.asarray(links / max(1.0, links.sum()) ** 0.5)


def _by_name(*signals: Signal) -> dict[str, Signal]:
    return {signal.__name__: signal for signal in signals}


OF_SEARCH = _by_name(coverage, phrase, heading, length, link_from_best)
SIGNALS = OF_SEARCH | _by_name(named_in_question, link_from_given, link_back)
