"""The papers' diagnostics of how an agent and its retriever get along."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from iter_plugins.evaluation.metrics import mark_repeats, results_of
from iter_plugins.history.records import Search, origin_of
from iter_plugins.history.run import Run

OVERLAP_BINS = 10
"""The number of equal bins into which word overlaps, from 0 to 1, are counted."""


@dataclass
class Diagnostics:
    """Counts that grow run by run, so that the runs need not stay in memory."""

    totals: Counter[str] = field(default_factory=Counter)
    results_by_search: Counter[int] = field(default_factory=Counter)
    """Hits, by the number of their search in its run, from 1."""
    new_by_search: Counter[int] = field(default_factory=Counter)
    """The same, of the hits that were no repeats."""
    comeback_ranks: Counter[int] = field(default_factory=Counter)
    """Hits that the agent had already opened, by their rank."""
    visited_ranks: Counter[int] = field(default_factory=Counter)
    """First visits, by the passage's rank in the search that led to them."""
    overlaps: Counter[int] = field(default_factory=Counter)
    """Pairs of consecutive queries, by the bin of their word overlap."""
    delays: Counter[int] = field(default_factory=Counter)
    """First visits, by the turns with a search that came between the hit and the visit."""
    visits_per_search: Counter[int] = field(default_factory=Counter)
    """Searches, by the number of first visits that they led to."""
    overlap_sum: float = 0.0
    _jobs: set[str] = field(default_factory=set)

    def add(self, run: Run) -> None:
        """Add the run's searches, hits, visits, citations and query overlaps to the counts."""
        self.totals.update(runs=1, searches=len(run.searches), visits=len(run.visits))
        self.totals["simulated_runs"] += 1 if run.simulated else 0
        self._add_citations(run)
        self._add_results(run)
        self._add_visits(run)
        for earlier, later in zip(run.searches, run.searches[1:], strict=False):
            overlap = _overlap(earlier, later)
            self.overlap_sum += overlap
            self.overlaps[min(int(overlap * OVERLAP_BINS), OVERLAP_BINS - 1)] += 1

    def figures(self) -> dict[str, Any]:
        """Return the totals and the rates. A rate is None if there is nothing to divide by."""
        totals = self.totals
        later = self.results_by_search.total() - self.results_by_search[1]
        return {
            **{name: totals[name] for name in ("runs", "simulated_runs", "searches", "visits")},
            "repeat_rate": _share(totals["repeats"], later),
            "visited_came_back": _share(totals["came_back"], totals["visited"]),
            "query_overlap": _share(self.overlap_sum, self.overlaps.total()),
            "delayed_visits": _share(self.delays.total() - self.delays[0], self.delays.total()),
            "citations_hold": _share(totals["holding"], totals["citations"]),
            "visits_per_search": _share(totals["visits"], totals["searches"]),
        }

    def _add_citations(self, run: Run) -> None:
        """Count the final answer's citations, once for all the runs of a job."""
        job_id = run.job.id if run.job and run.job.answer is not None else None
        cited = [] if job_id in self._jobs else run.for_the_user().cited()
        if job_id:
            self._jobs.add(job_id)
        holding = [citation["holds"] for citation in cited]
        self.totals.update(citations=len(holding), holding=sum(holding))

    def _add_results(self, run: Run) -> None:
        """Count the run's hits: the new ones, the repeats, and those that had been opened."""
        visited: set[str] = set()
        came_back: set[str] = set()
        marks = enumerate(mark_repeats(results_of(run)), 1)
        for turn in run.turns:
            for search in turn.searches:
                number, repeated = next(marks)
                self.results_by_search.update([number] * len(repeated))
                self.new_by_search.update([number] * repeated.count(False))
                self.totals["repeats"] += sum(repeated)
                for rank, hit in enumerate(search.hits, 1):
                    if hit.id in visited:
                        self.comeback_ranks[rank] += 1
                        came_back.add(hit.id)
            visited.update(name for visit in turn.visits for name, _ in visit.keys)
        self.totals.update(visited=len(visited), came_back=len(came_back))

    def _add_visits(self, run: Run) -> None:
        """Count the run's first visits: their delays, their ranks, and the searches behind them.

        A visit that no search of an earlier turn led to is left out.
        """
        opened: set[str] = set()
        led_to: Counter[int] = Counter()
        for at, turn in enumerate(run.turns):
            searched = [list(map(id, past.searches)) for past in run.turns[:at] if past.searches]
            for visit in turn.visits:
                search, passage = origin_of(run.turns[:at], visit) or (None, visit)
                if search is None or passage.id in opened:
                    continue
                opened.add(passage.id)
                led_to[id(search)] += 1
                delay = [id(search) in past for past in reversed(searched)].index(True)
                self.delays[delay] += 1
                listed = [hit.id for hit in search.openable]
                if passage.id in listed:
                    self.visited_ranks[listed.index(passage.id) + 1] += 1
        self.visits_per_search.update(led_to[id(search)] for search in run.searches)


def _overlap(earlier: Search, later: Search) -> float:
    """Return Jaccard's index of the two queries' words, which needs no model."""
    first = set(re.findall(r"\w+", earlier.query.casefold()))
    second = set(re.findall(r"\w+", later.query.casefold()))
    return len(first & second) / (len(first | second) or 1)


def _share(part: float, whole: float) -> float | None:
    """Return `part / whole` to four decimals, or None if `whole` is 0."""
    return round(part / whole, 4) if whole else None
