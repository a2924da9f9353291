"""Fitting the ranker's weights. It takes seconds, and needs no torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from iter_plugins.evaluation.usefulness import Facts
from iter_plugins.history.records import Search
from iter_plugins.ranking.signals import SIGNALS
from iter_plugins.ranking.term_counts import Scores
from iter_plugins.runs.recorded import RecordedRun
from iter_plugins.searcher import Searcher

NAMES = ("blend", *SIGNALS)
_OTHER = -1
_MOST_CAUGHT_UP = 0.9
_HOPELESS = 0.003
"""A fact with less chance than this stops pulling at the weights: its label may be wrong."""


@dataclass(frozen=True)
class Example:
    """One run: the candidates of those searches that had a fact still to find."""

    signals: list[Scores]
    facts: list[NDArray[np.int64]]
    """For each search and candidate, the number of the fact that it supplies, or -1."""
    fact_count: int
    group: str

    @classmethod
    def of(cls, searches: Iterable[Search], facts: Facts, group: str) -> Self:
        example = cls([], [], len(facts), group)
        missing = {name: number for number, fact in enumerate(facts) for name in fact}
        for search in searches:
            if (pool := search.considered) is None:
                continue
            named = zip(pool.ids, pool.documents, strict=True)
            supplies = np.array(
                [missing.get(one, missing.get(whole, _OTHER)) for one, whole in named]
            )
            if len(supplies) and supplies.min() == _OTHER < supplies.max():
                columns = dict(zip(pool.signals, pool.values.T, strict=True))
                absent = np.zeros(len(supplies))
                example.signals.append(np.array([columns.get(n, absent) for n in NAMES]).T)
                example.facts.append(supplies)
            found = {missing.get(name) for hit in search.hits for name in (hit.id, hit.document_id)}
            missing = {name: number for name, number in missing.items() if number not in found}
        return example

    def reciprocal_rank(self, weights: Mapping[str, float]) -> float:
        """Of each fact in the search that ranks it best, beside the candidates that supply none."""
        best, vector = np.zeros(self.fact_count), _vector(weights)
        for signals, facts in zip(self.signals, self.facts, strict=True):
            scores, is_useful = signals @ vector, facts != _OTHER
            ranks = 1 + (scores[is_useful, None] <= scores[~is_useful]).sum(1)
            np.maximum.at(best, facts[is_useful], 1 / ranks)
        return float(best.mean())


def searches_of(searcher: Searcher, run: RecordedRun) -> list[Search]:
    """Play the run again, to see the candidates."""
    with searcher.session(run.question) as session:
        session.next_call().run.keeps_details = True
        for step in run.searches:
            session.search(step.query, reasoning=step.reasoning or "")
    return session.trajectory.searches


def fit(
    sets: Sequence[Sequence[Example]], start: Mapping[str, float], stiffness: float
) -> dict[str, float]:
    """The weights under which each fact most likely beats the other candidates in some search.

    Each set counts alike. `stiffness` holds the weights near `start`, and none goes below 0.
    """
    from scipy.optimize import minimize

    searches, shares = list[tuple[Scores, NDArray[np.int64]]](), list[float]()
    for examples in sets:
        for one in examples:
            numbered = [np.where(f == _OTHER, _OTHER, f + len(shares)) for f in one.facts]
            searches += zip(one.signals, numbered, strict=True)
            shares += [1 / one.fact_count / len(examples) / len(sets)] * one.fact_count
    if not searches:
        return dict(start)
    signals, facts = (np.concatenate(column) for column in zip(*searches, strict=True))
    search_of = np.repeat(np.arange(len(searches)), [len(facts) for _, facts in searches])
    is_useful, prior, share = facts != _OTHER, _vector(start), np.array(shares)
    useful, others = signals[is_useful], signals[~is_useful]
    fact, of_useful, of_others = facts[is_useful], search_of[is_useful], search_of[~is_useful]
    pull = stiffness * (np.arange(len(NAMES)) > 0)  # the blend sets the scale, and is free

    def loss(weights: Scores) -> tuple[float, Scores]:
        rivals = np.exp(np.clip(others @ weights, -200, 200))
        field = np.bincount(of_others, rivals)
        odds = np.exp(np.clip(useful @ weights, -200, 100)) / field[of_useful]
        total = np.bincount(fact, odds, len(share))
        chance = total / (1 + total) + _HOPELESS
        slope = -(share / chance / (1 + total) / (1 + total))[fact] * odds
        against = (np.bincount(of_useful, slope) / field)[of_others] * rivals
        gradient = slope @ useful - against @ others + 2 * pull * (weights - prior)
        return float(pull @ (weights - prior) ** 2 - share @ np.log(chance)), gradient

    bounds = [(1, 20)] + [(0, 20)] * len(SIGNALS)
    fitted = minimize(loss, prior, jac=True, method="L-BFGS-B", bounds=bounds).x
    # The loss does not mind which of two useful passages is first, but the reader does.
    at = NAMES.index("link_from_best")
    fitted[at] = min(fitted[at], _MOST_CAUGHT_UP * fitted[0])
    return dict(zip(NAMES, fitted.round(3).tolist(), strict=True))


def _vector(weights: Mapping[str, float]) -> Scores:
    return np.array([weights.get(name, 0) for name in NAMES], float)
