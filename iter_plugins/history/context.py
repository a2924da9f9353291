"""What one search or visit knows: its run, its history and its filters."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from iter_plugins.core.filters import Filter, FilterSpec, all_of
from iter_plugins.core.passages import Hit, PassageKey
from iter_plugins.history.conversation import Conversation
from iter_plugins.history.guessing import passages_shown
from iter_plugins.history.records import Search, Step, Turn, Visit
from iter_plugins.history.run import Run, RunCache, collect, run_lock


@dataclass
class Seen:
    """The passages that the model can still see. One with an unknown digest has an empty one."""

    given: set[PassageKey] = field(default_factory=set)
    """The hits of searches."""
    read: set[PassageKey] = field(default_factory=set)
    """The passages that were opened."""
    unrecorded: list[str] = field(default_factory=list)
    """Outputs of the user's search tool from before a restart. Their hits are only text."""

    listed: set[str] = field(default_factory=set)
    """The documents that it can see as leads."""
    consumed: set[PassageKey] = field(default_factory=set)
    """What the run has had, and of which at most a summary is left."""
    elsewhere: set[PassageKey] = field(default_factory=set)
    """What the job's other sub-agents, and parallel branches of this one, have had."""

    @classmethod
    def everything_in(cls, turns: Sequence[Turn]) -> Self:
        """Return what a model has seen if nothing of these turns has left its context."""
        searches = [search for turn in turns for search in turn.searches]
        return cls(
            given={hit.key for search in searches for hit in search.hits},
            read={key for turn in turns for visit in turn.visits for key in visit.keys},
            listed={lead.document_id for search in searches for lead in search.leads},
        )


@dataclass(frozen=True)
class History:
    """The run as one search sees it."""

    question: str = ""
    reasoning: str = ""
    """What the model thought just before this search."""
    turns: Sequence[Turn] = ()
    seen: Seen = field(default_factory=Seen)
    cache: RunCache = field(default_factory=dict)
    keeps_details: bool = False
    arguments: Any = None
    conversation: Conversation = ()
    job_cache: RunCache = field(default_factory=dict)
    responses: RunCache = field(default_factory=dict)
    """What a store has answered in this call, so that a second attempt need not ask again."""


@dataclass(frozen=True)
class CallContext:
    """One call's place in a run. Without arguments, that of a lone search."""

    run: Run = field(default_factory=lambda: Run("", ""))
    turn: Turn = field(default_factory=lambda: Turn(uuid.uuid4().hex[:12]))
    position: int = 0
    """The call's position within its turn."""
    seen: Seen | None = None
    """What an agent's transcript shows. None where each call is the next turn, as in a session."""
    visible: str = ""
    """For a turn that is a step: the state that it was given, as text."""
    stands_alone: bool = False
    """The hits go to a model call of their own, as in a query engine, so it must get the best."""
    filter: Filter | None = None
    from_config: Filter | None = None
    """What the retriever's filter function made of the call's config."""
    doubtful_fields: frozenset[str] = frozenset()
    """The fields of a session's filter that may, or may not, be meant for this call."""
    queries_behind: Callable[[str], Sequence[str]] = lambda _: ()
    """Returns the conversation's queries whose results showed an id."""
    arguments: Any = None
    """What the caller passed beside the query, for a wrapped store."""

    def trace_of(self, searches: Sequence[Search]) -> dict[str, Any]:
        """Return the metadata that tracing shows of a call's searches."""
        return {
            "iter_run": self.run.id or None,
            "iter_job": self.run.job and self.run.job.id,
            "iter_question": self.run.question,
            "iter_encoded_query": "\n".join(search.encoded_query for search in searches),
            "iter_withheld": sum(search.withheld for search in searches),
        }

    def within(self, rule: FilterSpec) -> Self:
        """Return this context with a further filter."""
        return replace(self, filter=all_of(self.filter, rule))

    @property
    def run_filter(self) -> Filter | None:
        """The filter that belongs to this run, as opposed to the retriever's fixed one."""
        return all_of(self.filter, self.from_config)

    def history(
        self, source: str = "", cache_key: object = None, query: str | None = None
    ) -> History:
        """Return the run as it is now, for a search of this source.

        `cache_key` chooses the part of the run's cache that the search may use. What counts as seen
        depends on `query`, as the call's other queries count as had elsewhere. A call that stands
        alone has seen nothing.
        """
        run = self.run
        with run_lock:
            turns = run.turns if self.seen is None else run.before(self.turn)
            seen = self._seen_in(turns, query)
            seen = replace(seen, elsewhere=seen.elsewhere | self._had_elsewhere(source, query))
        return History(
            question=run.question,
            reasoning=self.turn.reasoning,
            turns=turns,
            seen=Seen() if self.stands_alone else seen,
            cache=run.cache.setdefault(cache_key, {}),
            keeps_details=run.keeps_details,
            arguments=self.arguments,
            conversation=run.conversation,
            job_cache=run.job_cache.setdefault(source, {}),
        )

    def add_searches(self, searches: Sequence[Search], is_outdated: Callable[[], bool]) -> bool:
        """Record the searches and return True, unless a parallel call has outdated them.

        A lone search's run is also added to an open `runs_started` block.
        """
        with run_lock:
            if is_outdated():
                return False
            turn = self._placed_turn()
            for search in searches:
                self.run.add_search(turn, search)
        if not self.run.id:
            collect(self.run)
        return True

    def add_visits(self, visits: Sequence[Visit]) -> None:
        """Record the visits in the call's turn, and emit their events."""
        with run_lock:
            turn = self._placed_turn()
            for visit in visits:
                self.run.add_visit(turn, visit)

    def add_answer(self, answer: str) -> None:
        """Finish the run with this answer in the call's turn, and emit its event."""
        with run_lock:
            turn = self._placed_turn()
        self.run.finish(turn, answer)

    def _seen_in(self, turns: Sequence[Turn], query: str | None) -> Seen:
        """Return what the transcript shows or, without one, everything in the turns.

        A step is given only the hits that its state still shows. The others are consumed, or had
        elsewhere if a parallel branch found them. Failed steps and allowed repeats do not count.
        """
        step = self.turn.step
        if self.seen is not None or step is None:
            return self.seen or Seen.everything_in(turns)
        seen = Seen(read=Seen.everything_in(turns).read)
        own: dict[PassageKey, Hit] = {}
        for turn in turns:
            earlier = turn.step or Step()
            if earlier.has_failed():
                continue
            for search in turn.searches:
                if step.may_repeat and earlier.may_repeat and search.query == query:
                    continue
                if step.runs_beside(earlier):
                    seen.elsewhere.update(hit.key for hit in search.hits)
                else:
                    own |= {hit.key: hit for hit in search.hits}
        if self.visible and own:
            seen.given = {hit.key for hit in passages_shown(self.visible, list(own.values()))}
        seen.consumed = own.keys() - seen.given
        return seen

    def _had_elsewhere(self, source: str, query: str | None) -> set[PassageKey]:
        """Return this source's hit keys in the job's other runs and the call's other queries."""
        peers = [run for run in self.run.peers() if run is not self.run]
        turns = [turn for run in peers for turn in run.turns]
        searches: list[Search] = []
        for turn in turns:
            if not (turn.step and turn.step.has_failed()):
                searches += turn.searches
        if self.seen is not None and query is not None:
            searches += [
                search
                for search in self.turn.searches
                if search.call == self.position and search.query != query
            ]
        return {hit.key for search in searches if search.source == source for hit in search.hits}

    def _placed_turn(self) -> Turn:
        """Return the call's turn. Without a transcript, a new one is put after the run's last."""
        if self.seen is None and self.run.turn(self.turn.id) is None:
            self.turn.after = self.run.last_turn_id
        return self.turn
