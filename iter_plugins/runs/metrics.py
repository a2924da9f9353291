"""What is measured of a run: the evidence that it found, and the results that it had before."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from iter_plugins.core.passages import Passage
from iter_plugins.history.run import Run

Results = Sequence[Sequence[str]]
"""The ids that each search of one run returned."""


def results_of(run: Run) -> Results:
    return [[hit.id for hit in search.hits] for search in run.searches]


def names_of(passages: Iterable[Passage]) -> list[str]:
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
