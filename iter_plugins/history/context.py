"""What one search or visit knows: its run, its history and its filters."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from iter_plugins.core.filters import Filter, FilterSpec, all_of
from iter_plugins.core.passages import PassageKey
from iter_plugins.history.conversation import Conversation
from iter_plugins.history.records import Search, Turn, Visit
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


@dataclass(frozen=True)
class CallContext:
    """One call's place in a run. Without arguments, that of a lone search."""

    run: Run = field(default_factory=lambda: Run("", ""))
    turn: Turn = field(default_factory=lambda: Turn(uuid.uuid4().hex[:12]))
    position: int = 0
    """Of the call within its turn."""
    seen: Seen | None = None
    """From an agent's transcript. None in a session: there, each call is the next turn."""
    filter: Filter | None = None
    from_config: Filter | None = None
    """What the retriever's filter function made of the call's config."""
    doubtful_fields: frozenset[str] = frozenset()
    """Those of a session's filter that may, or may not, be meant for this call."""
    queries_behind: Callable[[str], Sequence[str]] = lambda _: ()
    """The conversation's queries whose results showed an id."""
    arguments: Any = None
    """What the caller passed beside the query, for a wrapped store."""

    def within(self, rule: FilterSpec) -> Self:
        """The same place with a further filter."""
        return replace(self, filter=all_of(self.filter, rule))

    @property
    def run_filter(self) -> Filter | None:
        """The filter that belongs to this run, as opposed to the retriever's fixed one."""
        return all_of(self.filter, self.from_config)

    def history(self) -> History:
        run = self.run
        with run_lock:
            turns = run.turns if self.seen is None else run.before(self.turn)
            seen = self.seen or Seen.everything_in(turns)
        return History(
            run.question,
            self.turn.reasoning,
            turns,
            seen,
            run.cache,
            run.keeps_details,
            self.arguments,
            run.conversation,
        )

    def add_searches(self, searches: Sequence[Search], history: History) -> bool:
        """False, and nothing recorded, if a parallel call of the session gave the same hits."""
        with run_lock:
            if self.seen is None:
                taken = Seen.everything_in(self.run.turns[len(history.turns) :]).given
                if any(hit.key in taken for search in searches for hit in search.hits):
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

    def _placed_turn(self) -> Turn:
        if self.seen is None and self.run.turn(self.turn.id) is None:
            self.turn.after = self.run.last_turn_id
        return self.turn
