"""One retriever's live record of one run, and the place in it where a call is made."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import FilterSpec, all_of, matches
from iter_plugins.core.limits import MAX_QUERIES_PER_CALL, MAX_QUESTION_CHARS
from iter_plugins.core.passages import Hit, Passage, as_id, checked_query, well_formed
from iter_plugins.core.ranking import History, Ranker, SearchResult
from iter_plugins.core.seen import Seen
from iter_plugins.core.source import RunCache
from iter_plugins.history.trajectory import Search, Turn, line_of_turns

_REFIND_DEPTH = 100
_watched: ContextVar[list[Run] | None] = ContextVar("iter_plugins_runs", default=None)


@contextmanager
def runs_started() -> Iterator[list[Run]]:
    """Collects the runs that start within the block, whichever framework starts them."""
    token = _watched.set(runs := list[Run]())
    try:
        yield runs
    finally:
        _watched.reset(token)


class Run:
    """A run without an id is a lone search: it is not logged."""

    def __init__(
        self, ranker: Ranker, run_id: str = "", question: str = "", simulated: bool = False
    ) -> None:
        self.ranker = ranker
        self.id = run_id
        self.question = well_formed(question.strip()[:MAX_QUESTION_CHARS])
        self.simulated = simulated
        self.turns: dict[str, Turn] = {}
        self.logged: set[str] = set()
        self.last: str | None = None
        self.run_cache: RunCache = {}
        self.lock = threading.RLock()
        if (watched := _watched.get()) is not None:
            watched.append(self)

    def before(self, turn: Turn) -> list[Turn]:
        return line_of_turns(self.turns, turn.after)

    def add_search(self, turn: Turn, search: Search) -> None:
        with self.lock:
            self._enter(turn).add_search(search)
            hits = [{"id": h.id, "title": h.title, "score": round(h.score, 5)} for h in search.hits]
            if not self.ranker.source.has_lookup:  # training could not get the text back
                for logged, hit in zip(hits, search.hits, strict=True):
                    logged["text"] = hit.text
            self._write("search", turn=turn.id, **vars(search) | {"hits": hits})

    def add_visit(self, turn: Turn, visit: Passage) -> None:
        with self.lock:
            self._enter(turn).add_visit(visit)
            self._write("visit", turn=turn.id, id=visit.id, title=visit.title, text=visit.text)

    def narrow(self, turn: Turn, call: int, ids: Sequence[str]) -> None:
        with self.lock:
            turn.narrow(call, ids)
            self._write("shown", turn=turn.id, call=call, ids=list(ids))

    def finish(self, turn: Turn, answer: str) -> None:
        with self.lock:
            self._enter(turn)
            self._write("answer", text=answer)

    def _enter(self, turn: Turn) -> Turn:
        """Make the turn part of the run, and log it with the unlogged turns that led to it."""
        turn = self.turns.setdefault(turn.id, turn)
        self.last = turn.id
        for step in line_of_turns(self.turns, turn.id):
            if step.id not in self.logged:
                self.logged.add(step.id)
                self._write(
                    "turn",
                    question=self.question,
                    turn=step.id,
                    after=step.after,
                    reasoning=step.reasoning,
                    **({"simulated": True} if self.simulated else {}),
                )
        return turn

    def _write(self, event: str, **fields: Any) -> None:
        if self.ranker.log and self.id:
            self.ranker.log.write(self.id, event, **fields)


@dataclass
class Place:
    """One call within a turn, with what the model had seen when it made the call."""

    run: Run
    turn: Turn = field(default_factory=lambda: Turn(""))
    call: int = 0
    seen: Seen = field(default_factory=Seen)
    filter: FilterSpec = None
    queries_behind: Callable[[str], Sequence[str]] = lambda _: ()
    """The conversation's queries whose results showed an id."""

    def within(self, rule: FilterSpec) -> Place:
        return replace(self, filter=all_of(self.filter, rule))

    def search(self, queries: Sequence[str], k: int | None = None) -> dict[str, SearchResult]:
        """Run the queries in order, without duplicates. If one fails, none is recorded."""
        if not 0 < len(queries) <= MAX_QUERIES_PER_CALL:
            raise InputError(f"Give 1 to {MAX_QUERIES_PER_CALL} queries, not {len(queries)}.")
        run = self.run
        earlier = run.before(self.turn)
        done = Turn("")
        results = {}
        for query in dict.fromkeys(map(checked_query, queries)):
            turns = [*earlier, done] if done.searches else earlier
            reasoning = well_formed(self.turn.reasoning)
            history = History(run.question, reasoning, turns, self.seen, run.run_cache)
            duplicates = {hit.id for search in done.searches for hit in search.hits}
            result = results[query] = run.ranker.rank(query, history, k, self.filter, duplicates)
            withheld = [hit.id for hit in result.already_seen]
            done.add_search(
                Search(query, list(result.hits), withheld, result.encoded_query, self.call)
            )
        for search in done.searches:
            run.add_search(self.turn, search)
        return results

    def retrieve(self, query: str, k: int | None = None) -> list[Hit]:
        """Hits for a caller that cannot be told "nothing new": repeats beat an empty list."""
        [result] = self.search([query], k).values()
        return result.hits or result.already_seen

    def find(self, passage_id: object) -> Passage:
        """The passage, if this run may read it."""
        wanted = as_id(passage_id)
        ranker = self.run.ranker
        rule = all_of(ranker.filter, self.filter)
        passage = ranker.source.get(wanted) if ranker.source.has_lookup else self._returned(wanted)
        # A filtered passage gets the same answer as a missing one, so ids cannot be probed.
        if passage is None or not matches(rule, passage.metadata):
            raise InputError(f"There is no document with id {wanted!r}. Use an id from a search.")
        return passage

    def visit(self, passage: Passage) -> None:
        self.run.add_visit(self.turn, passage)

    def _returned(self, wanted: str) -> Passage | None:
        for turn in list(self.run.turns.values()):
            for search in turn.searches:
                for hit in search.hits:
                    if hit.id == wanted and hit.text:
                        return hit
        # Returned before a restart or for an earlier question: ask the store the same again.
        for query in self.queries_behind(wanted):
            history = History(self.run.question)
            for hit in self.run.ranker.rank(query, history, _REFIND_DEPTH, self.filter).hits:
                if hit.id == wanted:
                    return hit
        return None
