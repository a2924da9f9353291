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
    """The work on one question of a user, shared by a supervisor's and its sub-agents' runs."""

    id: str
    """Names the job in the log. `add_verdict` takes it."""
    question: str = ""
    """The user's question. A sub-agent's run has its own task as its question."""
    answer: str | None = None
    """The final answer to the user, or None if none was recorded."""
    citations: Sequence[Json] = ()
    """Each citation of the answer, as a dict with its "id" and whether it "holds"."""


@dataclass
class Run:
    """One agent's work on one question: the question, the turns in order, and the answer.

    Every change is also an event of plain JSON, which goes to `on_event`. Applying the same events
    to an empty run gives the run back: that is how logs and dumps are read.
    """

    id: str
    """Names the run in the log. `add_verdict` takes it."""
    question: str
    """The main question, or a sub-agent's task. Empty if it is not known."""
    turns: list[Turn] = field(default_factory=list)
    """The turns, oldest first, without the branches that time travel has abandoned."""
    answer: str | None = None
    """The agent's answer, or None if none was recorded."""
    simulated: bool = False
    """Whether the simulated reader of `replay` made the run, and not an agent."""
    gold: str | None = None
    """The right answer, where a run file gives it."""
    conversation: Conversation = ()
    """The latest messages before the question, each with a "role" and a "content"."""
    verdict: bool | None = None
    """Whether the user found the answer good, as told to `add_verdict`. None if not told."""
    job: Job | None = None
    """The job that the run is a part of, if it has one."""

    def __post_init__(self) -> None:
        """Set up the state that is not a field, which copies made with `replace` start afresh."""
        self.cache: RunCache = {}
        """Work that the run's later searches can reuse. It is never stored."""
        self.on_event: Callable[[Json], object] | None = None
        """The callback that gets each event, such as a log's writer."""
        self.log: object = None
        """Identifies the log that `on_event` writes to."""
        self.peers: Callable[[], Sequence[Run]] = tuple
        """Returns the runs of its job, while that is in progress."""
        self.job_cache: RunCache = {}
        """Work that all the runs of its job can reuse."""
        self.keeps_details = False
        """Whether searches keep their snippets and candidates, for reports and for fitting."""
        self._cited: list[Json] | None = None
        self._known = {turn.id: turn for turn in self.turns}
        self._announced = set(self._known)

    @property
    def searches(self) -> list[Search]:
        """The searches of all turns, in order."""
        return [search for turn in self.turns for search in turn.searches]

    @property
    def visits(self) -> list[Visit]:
        """What all turns opened, in order."""
        return [visit for turn in self.turns for visit in turn.visits]

    @property
    def last_turn_id(self) -> str | None:
        """The id of the latest turn, or None if there is none yet."""
        return self.turns[-1].id if self.turns else None

    def cited(self) -> list[Json]:
        """Return each citation of the answer, as a dict with its "id" and whether it "holds".

        A citation is judged as of when the answer was given, whatever has changed since.
        """
        if self._cited is not None:
            return self._cited
        with run_lock:  # an agent may cite what its sub-agents were given
            runs = [self, *(run for run in self.peers() if run is not self)]
            given = [item for run in runs for item in given_in(run.searches, run.visits)]
        found = check((self.answer or "")[:MAX_ANSWER_CHARS], given)
        return [{"id": cited.id, "holds": cited.holds} for cited in found]

    def for_the_user(self) -> Run:
        """Return a copy with its job's question, answer and citations in place of its own.

        Without a job that has an answer, this is the run itself.
        """
        if self.job is None or self.job.answer is None:
            return self
        run = replace(self, question=self.job.question or self.question, answer=self.job.answer)
        run.apply({"event": "answer", "text": run.answer, "citations": list(self.job.citations)})
        return run

    def snapshot(self) -> Run:
        """Return a copy, without log or caches, that later searches and visits leave alone."""
        with run_lock:
            return replace(self, turns=[replace(turn) for turn in self.turns])

    def turn(self, turn_id: str) -> Turn | None:
        """Return a turn, even one of an abandoned branch, or None if it is not known.

        Args:
            turn_id: The turn's id.
        """
        return self._known.get(turn_id)

    def know(self, turn: Turn) -> Turn:
        """Register a turn, and return it, or return the one that already has its id.

        Args:
            turn: The turn, which joins `turns` only once something happens in it.
        """
        return self._known.setdefault(turn.id, turn)

    def before(self, turn: Turn) -> list[Turn]:
        """Return the turns that lead up to one, oldest first.

        Args:
            turn: The turn whose `after` is followed back.
        """
        line: dict[str, Turn] = {}
        earlier = turn.after
        while earlier in self._known and earlier not in line and earlier != turn.id:
            line[earlier] = self._known[earlier]
            earlier = line[earlier].after
        return list(reversed(line.values()))

    def restore(self, turn: Turn) -> None:
        """Make a turn the latest without emitting events.

        Args:
            turn: A turn that an earlier process has logged already.
        """
        self.turns = [*self.before(turn), turn]
        self._announced.update(past.id for past in self.turns)

    def add_search(self, turn: Turn, search: Search) -> None:
        """Record a search, and emit its event.

        Args:
            turn: The turn that searched, which becomes the latest.
            search: The query and its hits.
        """
        with run_lock:
            self._enter(turn).add_search(search)
            if self.on_event:
                fields = search.record(search.keeps_text, with_details=self.keeps_details)
                self.on_event(_event("search", turn, fields))

    def add_visit(self, turn: Turn, visit: Visit) -> None:
        """Record a visit, and emit its event.

        Args:
            turn: The turn that opened something, which becomes the latest.
            visit: What was opened and shown.
        """
        with run_lock:
            self._enter(turn).add_visit(visit)
            self._emit(_event("visit", turn, visit.record()))

    def narrow(self, turn: Turn, call: int, ids: Sequence[str]) -> None:
        """Record that only some hits of a tool call reached the model, and emit the event.

        Args:
            turn: The turn that made the call.
            call: The call's position within the turn.
            ids: The ids of the hits to keep.
        """
        with run_lock:
            turn.narrow(call, ids)
            self._emit(_event("shown", turn, {"call": call, "ids": list(ids)}))

    def finish(self, turn: Turn, answer: str, citations: Sequence[Json] | None = None) -> None:
        """Record the answer, and emit its event.

        Args:
            turn: The turn that answered, which becomes the latest.
            answer: The answer's text.
            citations: Its checked citations, in the form of `cited`. By default they are checked
                against what the run and its job were given.
        """
        with run_lock:
            self._enter(turn)
            self.answer = answer
            self._cited = None if citations is None else list(citations)
        if self.on_event:
            self._emit({"event": "answer", "text": answer, "citations": self.cited()})

    def announce_job(self) -> None:
        """Emit the job's question, with its answer and citations if it has them by now."""
        if self.job is not None:
            fields = {name: value for name, value in vars(self.job).items() if value}
            self._emit({"event": "job", "run": fields.pop("id"), **fields})

    def events(self) -> Iterator[Json]:
        """Yield the turns, searches, visits and answer as events that `apply` reads back."""
        for turn in self.turns:
            yield self._turn_event(turn)
            for search in turn.searches:
                fields = search.record(with_text=search.keeps_text, with_metadata=search.keeps_text)
                yield _event("search", turn, fields)
            for visit in turn.visits:
                yield _event("visit", turn, visit.record())
        if self.answer is not None:
            yield {"event": "answer", "text": self.answer}

    def apply(self, event: Mapping[str, Any]) -> None:
        """Change the run as an event says. Events of other kinds than a run's own are ignored.

        Args:
            event: An event of a log or a dump. A broken one raises KeyError, TypeError or
                ValueError.
        """
        match event["event"]:
            case "turn":
                self._apply_turn(event)
            case "search":
                self._known[event["turn"]].add_search(Search.from_record(event))
            case "shown":
                self._known[event["turn"]].narrow(event["call"], event["ids"])
            case "visit":
                self._known[event["turn"]].add_visit(Visit.from_record(event))
            case "answer":
                self.answer = event["text"]
                self._cited = event.get("citations")

    def _apply_turn(self, event: Mapping[str, Any]) -> None:
        """Make the event's turn the latest, take its question and job, and clear the answer."""
        after = event["after"]
        if after is not None and after not in self._known:
            after = self.last_turn_id  # the writer had lost earlier turns to a summary
        self.question = event["question"]
        self.simulated = event.get("simulated", False)
        self.answer = None
        self.conversation = event.get("conversation", self.conversation)
        if "job" in event:
            self.job = Job(event["job"], self.question)
        self._enter(Turn(event["turn"], after, event["reasoning"]))

    def _enter(self, turn: Turn) -> Turn:
        """Make the turn the latest, announce it with any new ones before it, and return it.

        A known turn of the same id is used in its place. Turns that do not lead up to it leave
        `turns`.
        """
        turn = self.know(turn)
        if turn.id == self.last_turn_id:
            return turn
        earlier = self.turns if turn.after == self.last_turn_id else self.before(turn)
        self.turns = [*earlier, turn]
        for past in self.turns:
            if past.id in self._announced:
                continue
            if not self._announced and self.job and self.job.question != self.question:
                self.announce_job()
            self._announced.add(past.id)
            self._emit(self._turn_event(past))
        return turn

    def _turn_event(self, turn: Turn) -> Json:
        """Return the turn's event. Only one that follows no known turn has the conversation."""
        fields: Json = {"question": self.question, "after": turn.after, "reasoning": turn.reasoning}
        if self.job is not None:
            fields["job"] = self.job.id
        if self.conversation and turn.after not in self._known:
            fields["conversation"] = list(self.conversation)
        if self.simulated:
            fields["simulated"] = True
        return _event("turn", turn, fields)

    def _emit(self, event: Json) -> None:
        if self.on_event:
            self.on_event(event)


def _event(name: str, turn: Turn, fields: Mapping[str, Any]) -> Json:
    return {"event": name, "turn": turn.id, **fields}


_collected: ContextVar[dict[int, Run] | None] = ContextVar("iter_plugins_runs", default=None)


@contextmanager
def runs_started() -> Iterator[Collection[Run]]:
    """Collect the runs of the block, whichever framework starts them. A lone search is one."""
    runs: dict[int, Run] = {}
    token = _collected.set(runs)
    try:
        yield runs.values()
    finally:
        _collected.reset(token)


def collect(run: Run) -> None:
    """Add the run to the `runs_started` block that the caller is in, if there is one."""
    if (collected := _collected.get()) is not None:
        collected[id(run)] = run
