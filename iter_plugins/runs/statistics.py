"""Intervals for figures that are averages over runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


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
