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
    read: set[PassageKey] = field(default_factory=set)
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
        given = {hit.key for turn in turns for search in turn.searches for hit in search.hits}
        listed = {lead.document_id for t in turns for s in t.searches for lead in s.leads}
        return cls(
            given,
            {key for turn in turns for visit in turn.visits for key in visit.keys},
            listed=listed,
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
    """Of the call within its turn."""
    seen: Seen | None = None
    """From an agent's transcript. None where each call is the next turn, as in a session."""
    visible: str = ""
    """For a turn that is a step: the state that it was given, as text."""
    stands_alone: bool = False
    """Its hits go to a model call of their own, as in a query engine, so it must get the best."""
    filter: Filter | None = None
    from_config: Filter | None = None
    """What the retriever's filter function made of the call's config."""
    doubtful_fields: frozenset[str] = frozenset()
    """Those of a session's filter that may, or may not, be meant for this call."""
    queries_behind: Callable[[str], Sequence[str]] = lambda _: ()
    """The conversation's queries whose results showed an id."""
    arguments: Any = None
    """What the caller passed beside the query, for a wrapped store."""

    def trace_of(self, searches: Sequence[Search]) -> dict[str, Any]:
        """What a tracer shows of a call's searches."""
        return {
            "iter_run": self.run.id or None,
            "iter_job": self.run.job and self.run.job.id,
            "iter_question": self.run.question,
            "iter_encoded_query": "\n".join(search.encoded_query for search in searches),
            "iter_withheld": sum(search.withheld for search in searches),
        }

    def within(self, rule: FilterSpec) -> Self:
        """The same place with a further filter."""
        return replace(self, filter=all_of(self.filter, rule))

    @property
    def run_filter(self) -> Filter | None:
        """The filter that belongs to this run, as opposed to the retriever's fixed one."""
        return all_of(self.filter, self.from_config)

    def history(
        self, source: str = "", cache_key: object = None, query: str | None = None
    ) -> History:
        """The run as it is now, for a search of this source."""
        run = self.run
        with run_lock:
            turns = run.turns if self.seen is None else run.before(self.turn)
            seen = self._seen_in(turns, query)
            seen = replace(seen, elsewhere=seen.elsewhere | self._had_elsewhere(source, query))
        return History(
            run.question,
            self.turn.reasoning,
            turns,
            Seen() if self.stands_alone else seen,
            run.cache.setdefault(cache_key, {}),
            run.keeps_details,
            self.arguments,
            run.conversation,
            run.job_cache.setdefault(source, {}),
        )

    def add_searches(self, searches: Sequence[Search], is_outdated: Callable[[], bool]) -> bool:
        """Record the searches, unless a parallel call has outdated them. Returns whether it did."""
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
        with run_lock:
            turn = self._placed_turn()
            for visit in visits:
                self.run.add_visit(turn, visit)

    def add_answer(self, answer: str) -> None:
        with run_lock:
            turn = self._placed_turn()
        self.run.finish(turn, answer)

    def _seen_in(self, turns: Sequence[Turn], query: str | None) -> Seen:
        step = self.turn.step
        if self.seen is not None or step is None:
            return self.seen or Seen.everything_in(turns)
        seen = Seen(read=Seen.everything_in(turns).read)
        own: dict[PassageKey, Hit] = {}
        for turn in turns:
            earlier = turn.step or Step()
            for search in () if earlier.has_failed() else turn.searches:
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
        """The hits of the job's other runs, and of this tool call's other queries."""
        peers = [run for run in self.run.peers() if run is not self.run]
        turns = [turn for run in peers for turn in run.turns]
        searches = [s for t in turns if not (t.step and t.step.has_failed()) for s in t.searches]
        if self.seen is not None and query is not None:
            searches += [
                s for s in self.turn.searches if s.call == self.position and s.query != query
            ]
        return {hit.key for search in searches if search.source == source for hit in search.hits}

    def _placed_turn(self) -> Turn:
        if self.seen is None and self.run.turn(self.turn.id) is None:
            self.turn.after = self.run.last_turn_id
        return self.turn
