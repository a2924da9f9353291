"""What is measured of a run, and intervals for the averages over runs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from iter_plugins.core.passages import Passage
from iter_plugins.history.run import Run

Results = Sequence[Sequence[str]]
"""The ids that each search of one run returned."""


def results_of(run: Run) -> Results:
    return [[hit.id for hit in search.hits] for search in run.searches]


def labels_of(passages: Iterable[Passage]) -> list[str]:
    """What labels may call them: a piece counts for its document too."""
    return [name for one in passages for name in dict.fromkeys([one.id, one.document_id])]


def evidence_recall(evidence: Sequence[Collection[str]], returned: Iterable[str]) -> float:
    found = set(returned)
    return sum(not found.isdisjoint(fact) for fact in evidence) / len(evidence)


def mark_repeats(results: Results) -> list[list[bool]]:
    """For each result, whether an earlier search had returned it."""
    given: set[str] = set()
    marks = []
    for ids in results:
        marks.append([passage_id in given for passage_id in ids])
        given.update(ids)
    return marks


def count_repeats(results: Results) -> tuple[int, int]:
    """Of the results after a run's first search: how many it had been given, and how many."""
    return sum(map(sum, mark_repeats(results))), sum(map(len, results[1:]))


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval. One group gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None

    def __format__(self, spec: str) -> str:
        interval = "" if self.low is None else f" ({self.low:{spec}} to {self.high:{spec}})"
        return f"{self.value:{spec}}{interval}"


def mean_by_group(
    values: ArrayLike, groups: Sequence[str], counts: ArrayLike | None = None
) -> Estimate:
    """sum(values) / sum(counts), bootstrapped by group: runs of a group are not independent."""
    from scipy.stats import bootstrap

    _, members = np.unique(groups, return_inverse=True)
    sums = np.bincount(members, np.asarray(values, float))
    sizes = np.bincount(members, None if counts is None else np.asarray(counts, float))

    def ratio(sums: Any, sizes: Any, axis: int = -1) -> Any:
        return sums.sum(axis) / np.maximum(sizes.sum(axis), 1)

    if len(sums) < 2:
        return Estimate(float(ratio(sums, sizes)))
    low, high = bootstrap(
        (sums, sizes), ratio, paired=True, n_resamples=2000, batch=100, method="percentile", rng=0
    ).confidence_interval
    return Estimate(float(ratio(sums, sizes)), float(low), float(high))


def mcnemar(first: Sequence[bool], second: Sequence[bool]) -> float:
    """The p value of McNemar's exact test: a binomial test on the pairs that disagree."""
    from scipy.stats import binomtest

    wins = [ours for theirs, ours in zip(first, second, strict=True) if ours != theirs]
    return float(binomtest(sum(wins), len(wins)).pvalue) if wins else 1.0
