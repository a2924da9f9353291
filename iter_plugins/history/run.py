"""A run: one agent's work on one question. Sessions, agents, logs and training all use this."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from iter_plugins.core.limits import MAX_ANSWER_CHARS
from iter_plugins.history.citations import check
from iter_plugins.history.conversation import Conversation
from iter_plugins.history.given import given_in
from iter_plugins.history.records import Json, Search, Turn, Visit

RunCache = dict[Any, Any]
"""Work that later searches of one run can reuse. It is dropped with the run, and never stored."""
run_lock = threading.RLock()
"""Held while a run changes. One for all runs, so that a run stays plain data."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=run_lock.acquire, after_in_parent=run_lock.release, after_in_child=run_lock.release
    )


@dataclass
class Job:
    """What the runs of a supervisor, its sub-agents and their retrievers have in common."""

    id: str
    question: str = ""
    """The user's. A sub-agent's run has its own task as its question."""
    answer: str | None = None
    citations: Sequence[Json] = ()
    """Each citation of the answer, with its id and whether it held."""


@dataclass
class Run:
    """The question, the turns in order, and the answer.

    Every change is also an event of plain JSON, which goes to `on_event`. Applying the same events
    to an empty run gives the run back: that is how logs and dumps are read.
    """

    id: str
    question: str
    turns: list[Turn] = field(default_factory=list)
    """Without the branches that time travel has abandoned."""
    answer: str | None = None
    simulated: bool = False
    gold: str | None = None
    """The right answer, where a run file gives it."""
    conversation: Conversation = ()
    """The latest messages before the question."""
    verdict: bool | None = None
    """Whether the user found the answer good."""
    job: Job | None = None

    def __post_init__(self) -> None:
        self.cache: RunCache = {}
        self.on_event: Callable[[Json], object] | None = None
        self.log: object = None
        """Tells one log from another."""
        self.peers: Callable[[], Sequence[Run]] = tuple
        """The runs of its job, while that is in progress."""
        self.job_cache: RunCache = {}
        self.keeps_details = False
        """Whether searches keep their snippets and candidates, for reports and for fitting."""
        self._cited: list[Json] | None = None
        self._known = {turn.id: turn for turn in self.turns}
        self._announced = set(self._known)

    @property
    def searches(self) -> list[Search]:
        return [search for turn in self.turns for search in turn.searches]

    @property
    def visits(self) -> list[Visit]:
        return [visit for turn in self.turns for visit in turn.visits]

    @property
    def last_turn_id(self) -> str | None:
        return self.turns[-1].id if self.turns else None

    def cited(self) -> list[Json]:
        """Each citation's id and whether it held, as of when the answer was given."""
        if self._cited is not None:
            return self._cited
        with run_lock:  # an agent may cite what its sub-agents were given
            runs = [self, *(run for run in self.peers() if run is not self)]
            given = [one for run in runs for one in given_in(run.searches, run.visits)]
        found = check((self.answer or "")[:MAX_ANSWER_CHARS], given)
        return [{"id": one.id, "holds": one.holds} for one in found]

    def for_the_user(self) -> Run:
        """The run with its job's question and final answer in place of a sub-agent's own."""
        if self.job is None or self.job.answer is None:
            return self
        run = replace(self, question=self.job.question or self.question, answer=self.job.answer)
        run.apply({"event": "answer", "text": run.answer, "citations": list(self.job.citations)})
        return run

    def snapshot(self) -> Run:
        """A copy that later calls leave alone."""
        with run_lock:
            return replace(self, turns=[replace(turn) for turn in self.turns])

    def turn(self, turn_id: str) -> Turn | None:
        return self._known.get(turn_id)

    def know(self, turn: Turn) -> Turn:
        """Note a turn, or give the one of that id. It joins `turns` once something happens."""
        return self._known.setdefault(turn.id, turn)

    def before(self, turn: Turn) -> list[Turn]:
        """The turns that lead up to this one, oldest first."""
        line: dict[str, Turn] = {}
        earlier = turn.after
        while earlier in self._known and earlier not in line and earlier != turn.id:
            line[earlier] = self._known[earlier]
            earlier = line[earlier].after
        return list(reversed(line.values()))

    def restore(self, turn: Turn) -> None:
        """Take in a turn that an earlier process has logged already."""
        self.turns = [*self.before(turn), turn]
        self._announced.update(past.id for past in self.turns)

    def add_search(self, turn: Turn, search: Search) -> None:
        with run_lock:
            self._enter(turn).add_search(search)
            if self.on_event:
                fields = search.record(search.keeps_text, with_details=self.keeps_details)
                self.on_event(_event("search", turn, fields))

    def add_visit(self, turn: Turn, visit: Visit) -> None:
        with run_lock:
            self._enter(turn).add_visit(visit)
            self._emit(_event("visit", turn, visit.record()))

    def narrow(self, turn: Turn, call: int, ids: Sequence[str]) -> None:
        with run_lock:
            turn.narrow(call, ids)
            self._emit(_event("shown", turn, {"call": call, "ids": list(ids)}))

    def finish(self, turn: Turn, answer: str, citations: Sequence[Json] | None = None) -> None:
        with run_lock:
            self._enter(turn)
            self.answer = answer
            self._cited = None if citations is None else list(citations)
        if self.on_event:
            self._emit({"event": "answer", "text": answer, "citations": self.cited()})

    def announce_job(self) -> None:
        """Log the user's question and, if there is one by now, the final answer."""
        if self.job is not None:
            fields = {name: value for name, value in vars(self.job).items() if value}
            self._emit({"event": "job", "run": fields.pop("id"), **fields})

    def events(self) -> Iterator[Json]:
        """The whole run as events."""
        for turn in self.turns:
            yield self._turn_event(turn)
            for search in turn.searches:
                yield _event("search", turn, search.record(search.keeps_text, search.keeps_text))
            for visit in turn.visits:
                yield _event("visit", turn, visit.record())
        if self.answer is not None:
            yield {"event": "answer", "text": self.answer}

    def apply(self, event: Mapping[str, Any]) -> None:
        """A broken event raises KeyError, TypeError or ValueError."""
        match event["event"]:
            case "turn":
                after = event["after"]
                if after is not None and after not in self._known:
                    after = self.last_turn_id  # the writer had lost earlier turns to a summary
                self.question, self.simulated = event["question"], event.get("simulated", False)
                self.answer, self.conversation = None, event.get("conversation", self.conversation)
                if "job" in event:
                    self.job = Job(event["job"], self.question)
                self._enter(Turn(event["turn"], after, event["reasoning"]))
            case "search":
                self._known[event["turn"]].add_search(Search.from_record(event))
            case "shown":
                self._known[event["turn"]].narrow(event["call"], event["ids"])
            case "visit":
                self._known[event["turn"]].add_visit(Visit.from_record(event))
            case "answer":
                self.answer, self._cited = event["text"], event.get("citations")

    def _enter(self, turn: Turn) -> Turn:
        """Make the turn the run's latest, and announce it with any new ones that led to it."""
        turn = self.know(turn)
        if turn.id != self.last_turn_id:
            follows = turn.after == self.last_turn_id
            self.turns = [*(self.turns if follows else self.before(turn)), turn]
            for step in self.turns:
                if step.id not in self._announced:
                    if not self._announced and self.job and self.job.question != self.question:
                        self.announce_job()
                    self._announced.add(step.id)
                    self._emit(self._turn_event(step))
        return turn

    def _turn_event(self, turn: Turn) -> Json:
        fields: Json = {"question": self.question, "after": turn.after, "reasoning": turn.reasoning}
        if self.job is not None:
            fields["job"] = self.job.id
        if self.conversation and turn.after not in self._known:
            fields |= {"conversation": list(self.conversation)}
        return _event("turn", turn, fields | ({"simulated": True} if self.simulated else {}))

    def _emit(self, event: Json) -> None:
        if self.on_event:
            self.on_event(event)


def _event(name: str, turn: Turn, fields: Mapping[str, Any]) -> Json:
    return {"event": name, "turn": turn.id, **fields}


_collected: ContextVar[dict[int, Run] | None] = ContextVar("iter_plugins_runs", default=None)


@contextmanager
def runs_started() -> Iterator[Collection[Run]]:
    """Collects the runs of the block, whichever framework starts them. A lone search is one."""
    token = _collected.set(runs := dict[int, Run]())
    try:
        yield runs.values()
    finally:
        _collected.reset(token)


def collect(run: Run) -> None:
    if (collected := _collected.get()) is not None:
        collected[id(run)] = run
