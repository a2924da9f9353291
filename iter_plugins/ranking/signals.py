"""The ranker's signals. Each gives every candidate a number, mostly from 0 to 1."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from iter_plugins.ranking.situation import Situation
from iter_plugins.ranking.term_counts import Scores

Signal = Callable[[Situation], Scores]
_MOST_PAIRS = 16


def coverage(now: Situation) -> Scores:
    """The share of the sub-query's words that the candidate holds, rare ones counting more."""
    counts, terms = now.pool.counts, now.distinct_query
    rarity = counts.rarity(terms)
    share = counts.counts(terms).any(1) @ rarity / max(rarity.sum(), 1e-9)
    return np.asarray(share * np.minimum(1, 1.5 * now.brevity))


def phrase(now: Situation) -> Scores:
    """The share of the sub-query's word pairs that the candidate holds."""
    pairs = list(dict.fromkeys(pairwise(now.query)))[:_MOST_PAIRS]
    return np.asarray(now.pool.counts.pairs_held(pairs) / max(len(pairs), 1) * now.brevity)


def heading(now: Situation) -> Scores:
    """The share of the candidate's title or heading that the sub-query asks for, squared."""
    counts = now.pool.counts
    title, own, _ = counts.counts(now.distinct_query).sum(2).T
    shares = (
        title / np.maximum(counts.title_lengths, 1),
        own / np.maximum(counts.heading_lengths, 1),
    )
    return np.asarray(np.maximum(*shares) ** 2)


def length(now: Situation) -> Scores:
    """BM25 and encoders both favour stubs. The narrow range keeps long documents from winning."""
    return np.asarray(np.clip(np.log(now.pool.counts.relative_lengths), -0.7, 0.4))


def link_from_best(now: Situation) -> Scores:
    """One of this search's best two mentions or links to it, which makes up lost ground."""
    links = now.named_by((one.mentions, 1 / rank) for rank, one in enumerate(now.best, 1))
    return np.asarray(_shared_out(links) * np.minimum(now.behind, 1.5))


def named_in_question(now: Situation) -> Scores:
    """The main question mentions the candidate's title or identifier."""
    return now.named_by([(now.trail.question_mentions, 1)])


def link_from_given(now: Situation) -> Scores:
    """A passage that was given or opened earlier mentions it or links to it."""
    return _shared_out(now.named_by((one.mentions, weight) for one, weight in now.trail.given))


def link_back(now: Situation) -> Scores:
    """The candidate mentions an earlier first hit or an opened passage, other than by its title."""
    counts = now.pool.counts
    found = np.zeros(counts.size)
    for title in {tuple(one.title) for one in now.trail.leading if one.title}:
        found = np.maximum(found, counts.holding(title))
    return np.asarray(found * np.minimum(1, 1.5 * now.brevity))


def reasoning(now: Situation) -> Scores:
    """BM25 of the last words that the agent wrote before this search."""
    return now.words(now.trail.reasoning)


def new_names(now: Situation) -> Scores:
    """BM25 of rare words in the latest findings that the agent has not asked about."""
    return now.words(now.new_names)


def identifiers(now: Situation) -> Scores:
    """BM25 of the codes and identifiers in earlier first hits and opened passages."""
    return now.words(now.codes)


def _shared_out(links: Scores) -> Scores:
    """A page that links to everything says little about each."""
    return np.asarray(links / max(1.0, links.sum()) ** 0.5)


def _by_name(*signals: Signal) -> dict[str, Signal]:
    return {signal.__name__: signal for signal in signals}


OF_SEARCH = _by_name(coverage, phrase, heading, length, link_from_best)
SIGNALS = OF_SEARCH | _by_name(
    named_in_question, link_from_given, link_back, reasoning, new_names, identifiers
)
