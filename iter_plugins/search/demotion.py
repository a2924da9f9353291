"""Preferring what a job still lacks to what it has had, but no model can see any more."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass

from iter_plugins.core.passages import PassageKey
from iter_plugins.history.context import History
from iter_plugins.ranking.terms import Pool

_HITS_FOR_EACH_KEPT = 4
"""Of so many hits, one is a sub-agent's own best, whoever else has had it."""
_CLEARLY_BETTER = 3.0
"""How many times the BM25 score of any new passage a consumed one needs, to come back first."""


@dataclass(frozen=True)
class Demotion:
    """Moves passages that the run or its job has already had to the end of a ranking."""

    k: int
    consumed: Set[PassageKey]
    """What this run has had, and of which at most a summary is left."""
    elsewhere: Set[PassageKey]
    """What the job's other sub-agents, and parallel branches of this one, have had."""
    passed_over: set[PassageKey]
    """The passages that would have been this run's hits earlier, had the job not had them."""

    @classmethod
    def of(cls, history: History, k: int, *, is_on: bool) -> Demotion:
        """Return the demotion for a search of k hits. Unless `is_on`, it demotes nothing."""
        if not is_on:
            return cls(k, set(), set(), set())
        passed_over = history.cache.setdefault("passed over", set())
        return cls(k, history.seen.consumed, history.seen.elsewhere, passed_over)

    @property
    def keys(self) -> Set[PassageKey]:
        """All passages that may be demoted."""
        return self.consumed | self.elsewhere

    def reordered(self, order: list[int], pool: Pool, is_withheld: Sequence[bool]) -> list[int]:
        """Return the order with what the job has had at its end, bar this search's own best."""
        if not (self.consumed or self.elsewhere):
            return order
        keys = [candidate.passage.key for candidate in pool.candidates]
        offered = [at for at in order if not is_withheld[at]]
        exempt = self._exempt(offered, keys, pool)
        had = self.keys
        last = [at for at in offered if keys[at] in had and at not in exempt]
        last.sort(key=lambda at: keys[at] in self.consumed)
        moved = set(last)
        return [at for at in order if at not in moved] + last

    def _exempt(self, offered: list[int], keys: Sequence[PassageKey], pool: Pool) -> set[int]:
        """Return the positions of the best candidates, which stay in place whoever has had them.

        One that this run has consumed stays only if it is first, and clearly the best by BM25.
        """
        unread = [at for at in offered if keys[at] not in self.consumed]
        count = max(1, self.k // _HITS_FOR_EACH_KEPT)
        exempt = set(unread[:count])
        # Alone, the run would have had those passed over, and this would be its first hit now.
        not_passed_over = [at for at in unread if keys[at] not in self.passed_over]
        exempt.update(not_passed_over[:1])
        if self.k > 1 and unread and offered[0] != unread[0]:
            scores = pool.counts.bm25(dict.fromkeys(pool.terms.query, 1.0))
            if scores[offered[0]] > _CLEARLY_BETTER * scores[unread].max():
                exempt.add(offered[0])
        return exempt

    def note(self, order: Sequence[int], pool: Pool, is_withheld: Sequence[bool]) -> None:
        """Remember which hits the run would have got alone. `order` is that of the scores."""
        keys = (pool.candidates[at].passage.key for at in order if not is_withheld[at])
        alone = [key for key in keys if key not in self.consumed and key not in self.passed_over]
        self.passed_over.update(alone[: self.k])
