"""The ranker's signals. Each gives every candidate a number, mostly from 0 to 1."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from iter_plugins.ranking.terms import Floats, Pool
from iter_plugins.ranking.trail import Finding, Trail
from iter_plugins.system.processes import lazy
from iter_plugins.text.mentions import MOST_BEARERS
from iter_plugins.text.words import Term

_TELLING_TITLE = 0.8
"""A title counts fully if its words together are this rare, beside the rarest word there can be."""
_MOST_PAIRS = 16
"""How many of the sub-query's word pairs `phrase` looks for."""
_TITLE_SLOT = 0
"""The title's place among a passage's names."""


@dataclass
class Situation:
    """What the signals read: one search's candidates, and what its run has found so far."""

    pool: Pool
    behind: Floats
    """How far each candidate's blend is behind the best, in units of the spread."""
    query: Sequence[Term]
    """The sub-query's terms, in the order of its words."""
    trail: Trail = field(default_factory=Trail)
    best: Sequence[Finding] = ()
    """This search's best two by the blend."""
    _meant: dict[int, list[tuple[int, float]]] = field(default_factory=dict)
    """The results of `_meant_by` so far, by name."""

    @lazy
    def brevity(self) -> Floats:
        """A factor for each candidate, below 1 for a long one, which holds many words by chance."""
        return np.asarray(np.minimum(1, self.pool.counts.relative_lengths**-0.5))

    def named_by(self, mentions: Iterable[tuple[Set[int], float]]) -> Floats:
        """Return for each candidate the greatest weight of a text that mentions one of its names.

        `mentions` has the mentioned names and the weight of each text. An ambiguous name counts
        less.
        """
        held = [(self._names & mentioned, weight) for mentioned, weight in mentions]
        all_held: set[int] = set().union(*(names for names, _ in held))
        if new := list(all_held - self._meant.keys()):
            in_corpus = self.pool.corpus.bearers(new) if self.pool.corpus else [0] * len(new)
            for name, bearers in zip(new, in_corpus, strict=True):
                self._meant[name] = self._meant_by(name, bearers)
        found = [0.0] * self.pool.counts.size
        for names, weight in held:
            for name in names:
                for owner, certainty in self._meant[name]:
                    found[owner] = max(found[owner], weight * certainty)
        return np.array(found)

    def _meant_by(self, name: int, bearers_in_corpus: int) -> list[tuple[int, float]]:
        """Return the candidates that go by a name, each with how surely a mention means it.

        A name that too many passages go by gives none.
        """
        if bearers_in_corpus > MOST_BEARERS:
            return []
        owners, slots = (found.tolist() for found in (self.pool.counts.names == name).nonzero())
        bearers = max(bearers_in_corpus, len(set(owners)))
        if bearers > MOST_BEARERS:
            return []
        meant = []
        for owner, slot in zip(owners, slots, strict=True):
            certainty = self._title_certainty(owner) if slot == _TITLE_SLOT else 1.0
            meant.append((owner, certainty / bearers))
        return meant

    def _title_certainty(self, owner: int) -> float:
        """Return how surely a mention of the candidate's title is no everyday word, from 0 to 1."""
        counts = self.pool.counts
        title = counts.title_terms(owner)
        rarity = sum(counts.rarities(title)) / counts.highest_rarity
        if rarity < _TELLING_TITLE and self.pool.corpus:
            rarity = max(rarity, self.pool.corpus.own_rarity(title))
        return min(1.0, rarity / _TELLING_TITLE)

    @lazy
    def _names(self) -> set[int]:
        """All names that the candidates go by."""
        return set(self.pool.counts.names.ravel().tolist()) - {0}


Signal = Callable[[Situation], Floats]


def coverage(situation: Situation) -> Floats:
    """Score the share of the sub-query's terms that a candidate holds, weighted by IDF.

    A long candidate scores less.
    """
    counts = situation.pool.counts
    terms = situation.pool.terms.query
    rarity = counts.rarity(terms)
    share = counts.counts(terms).any(1) @ rarity / max(rarity.sum(), 1e-9)
    return np.asarray(share * np.minimum(1, 1.5 * situation.brevity))


def phrase(situation: Situation) -> Floats:
    """Score the share of the sub-query's neighbouring word pairs that a candidate holds.

    A long candidate scores less.
    """
    pairs = list(dict.fromkeys(pairwise(situation.query)))[:_MOST_PAIRS]
    return np.asarray(
        situation.pool.counts.pairs_held(pairs) / max(len(pairs), 1) * situation.brevity
    )


def heading(situation: Situation) -> Floats:
    """Score the share of a candidate's title or heading that the sub-query asks for, squared."""
    counts = situation.pool.counts
    in_title, in_heading, _ = counts.counts(situation.pool.terms.query).sum(2).T
    title_share = in_title / np.maximum(counts.title_lengths, 1)
    heading_share = in_heading / np.maximum(counts.heading_lengths, 1)
    return np.asarray(np.maximum(title_share, heading_share) ** 2)


def length(situation: Situation) -> Floats:
    """Score the logarithm of a candidate's relative length, as BM25 and encoders favour stubs.

    The narrow range keeps long documents from winning.
    """
    return np.asarray(np.clip(np.log(situation.pool.counts.relative_lengths), -0.7, 0.4))


def link_from_best(situation: Situation) -> Floats:
    """Score a candidate that this search's best two mention or link to, by how far it is behind.

    The further behind, the higher the score, so the best candidate gets 0.
    """
    mentions = [(finding.mentions, 1 / rank) for rank, finding in enumerate(situation.best, 1)]
    return np.asarray(_shared_out(situation.named_by(mentions)) * np.minimum(situation.behind, 1.5))


def named_in_question(situation: Situation) -> Floats:
    """Score a candidate whose title or identifier the main question mentions."""
    return situation.named_by([(situation.trail.question_mentions, 1)])


def link_from_given(situation: Situation) -> Floats:
    """Score a candidate that a passage given or opened earlier mentions or links to."""
    mentions = [(finding.mentions, weight) for finding, weight in situation.trail.given]
    return _shared_out(situation.named_by(mentions))


def link_back(situation: Situation) -> Floats:
    """Score a candidate that names an earlier first hit or opened passage outside its title."""
    counts = situation.pool.counts
    found = np.zeros(counts.size)
    for title in {tuple(finding.title) for finding in situation.trail.leading if finding.title}:
        found = np.maximum(found, counts.holding(title))
    return np.asarray(found * np.minimum(1, 1.5 * situation.brevity))


def _shared_out(links: Floats) -> Floats:
    """Scale link weights down by the root of their sum: a page that links to all says little.

    Weights that add up to at most 1 stay as they are.
    """
    return np.asarray(links / max(1.0, links.sum()) ** 0.5)


def _by_name(*signals: Signal) -> dict[str, Signal]:
    return {signal.__name__: signal for signal in signals}


OF_SEARCH = _by_name(coverage, phrase, heading, length, link_from_best)
"""The signals that need no history."""
SIGNALS = OF_SEARCH | _by_name(named_in_question, link_from_given, link_back)
"""All signals, by their names in a weights file."""
