"""What is measured of a run, and intervals for the averages over runs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from iter_plugins.core.passages import Passage
from iter_plugins.history.run import Run

Results = Sequence[Sequence[str]]
"""The ids that each search of one run returned."""

_RESAMPLES = 2_000


def results_of(run: Run) -> Results:
    """Return the ids of the hits of each of the run's searches."""
    return [[hit.id for hit in search.hits] for search in run.searches]


def labels_of(passages: Iterable[Passage]) -> list[str]:
    """Return the ids by which evidence may name the passages: their own and their documents'."""
    return [
        name for passage in passages for name in dict.fromkeys([passage.id, passage.document_id])
    ]


def evidence_recall(evidence: Sequence[Collection[str]], returned: Iterable[str]) -> float:
    """Return the share of the facts of which at least one id was returned."""
    found = set(returned)
    return sum(not found.isdisjoint(fact) for fact in evidence) / len(evidence)


def mark_repeats(results: Results) -> list[list[bool]]:
    """Return, for each result of each search, whether an earlier search had returned it."""
    given: set[str] = set()
    marks = []
    for ids in results:
        marks.append([passage_id in given for passage_id in ids])
        given.update(ids)
    return marks


def count_repeats(results: Results) -> tuple[int, int]:
    """Return the number of repeats, and the number of results after the first search."""
    return sum(map(sum, mark_repeats(results))), sum(map(len, results[1:]))


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% confidence interval, from a bootstrap over groups of questions.

    A format applies to all three numbers: `f"{estimate:.2f}"` gives "0.50 (0.40 to 0.60)".
    """

    value: float
    """The figure itself: a mean or a share."""
    low: float | None = None
    """The lower end of the interval, or None if there was only one group."""
    high: float | None = None
    """The upper end of the interval, or None if there was only one group."""

    def __format__(self, spec: str) -> str:
        interval = "" if self.low is None else f" ({self.low:{spec}} to {self.high:{spec}})"
        return f"{self.value:{spec}}{interval}"


def mean_by_group(
    values: ArrayLike, groups: Sequence[str], counts: ArrayLike | None = None
) -> Estimate:
    """Return sum(values) / sum(counts) with its interval. Without `counts`, that is the mean.

    The bootstrap resamples whole groups, as the runs of a group are not independent. A single group
    gives no interval, and counts that sum to 0 divide as 1.
    """
    _, members = np.unique(groups, return_inverse=True)
    sums = np.bincount(members, np.asarray(values, float))
    sizes = np.bincount(members, None if counts is None else np.asarray(counts, float))

    def ratio(chosen: Any) -> float:
        return float(sums[chosen].sum() / max(sizes[chosen].sum(), 1))

    count = len(sums)
    if count < 2:
        return Estimate(ratio(slice(None)))
    rng = np.random.default_rng(0)
    resampled = [ratio(rng.integers(0, count, count)) for _ in range(_RESAMPLES)]
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return Estimate(ratio(slice(None)), low, high)


def mcnemar(first: Sequence[bool], second: Sequence[bool]) -> float:
    """Return the p value of McNemar's exact test: a binomial test on the pairs that disagree."""
    wins = [ours for theirs, ours in zip(first, second, strict=True) if ours != theirs]
    fewer = min(wins.count(True), wins.count(False))
    as_uneven: int = sum(math.comb(len(wins), count) for count in range(fewer + 1))
    return min(1.0, 2 * as_uneven / (1 << len(wins)))
