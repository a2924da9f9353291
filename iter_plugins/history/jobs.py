"""A job in progress: the outermost run, with its sub-agents' runs inside."""

from __future__ import annotations

import asyncio
import threading
import uuid
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import Filter
from iter_plugins.core.limits import MAX_ANSWER_CHARS, MAX_QUESTION_CHARS
from iter_plugins.core.passages import Passage, well_formed
from iter_plugins.history.citations import Citation, Lookup, check, with_footnotes
from iter_plugins.history.given import Given, given_in
from iter_plugins.history.records import Step, Turn
from iter_plugins.history.run import Job, Run, run_lock

_block: ContextVar[Research | None] = ContextVar("iter_plugins_research", default=None)


@dataclass(eq=False)
class Research:
    """All that is searched for one question of a user, by any sub-agent and any retriever.

    Get one from `research()`. Without that, each outermost run of a framework has its own.
    """

    job: Job = field(default_factory=lambda: Job(uuid.uuid4().hex[:16]))
    """The job's id, question and answer, as they are logged."""
    outer: object = None
    """The framework's run in which the block was opened."""
    is_open: bool = True
    """False once the job has ended."""
    runs: dict[Hashable, Run] = field(default_factory=dict, repr=False)
    """The job's runs, by the key under which each joined."""
    readers: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    """The readers for searches that are made in the block itself, outside any framework's run."""
    _lookups: dict[str, Lookup] = field(default_factory=dict, repr=False)
    _filters: dict[str, Filter | None] = field(default_factory=dict, repr=False)
    _branches: dict[Hashable, Job] = field(default_factory=dict, repr=False)
    _shared: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @property
    def id(self) -> str:
        """The job's id in the log, for `add_verdict`."""
        return self.job.id

    def citations(self, answer: str) -> list[Citation]:
        """Return the answer's citations in order, each checked against what the job was given.

        If the job has no answer yet, this one is passed to `finish`, which may log it.
        """
        found = check(answer, self._given(), self._lookup)
        if self.job.answer is None:
            self.finish(answer)
        return found

    def with_footnotes(self, answer: str) -> str:
        """Return the answer as Markdown, with numbered citations and a list of their sources."""
        return with_footnotes(answer, self.citations(answer))

    def finish(self, answer: str) -> None:
        """Record and log the job's answer. Runs that have turns but no answer get it too.

        Does nothing if no run has a log, or if a source was searched under different filters.
        """
        runs = list(self.runs.values())
        # With branches under other filters, the answer would be several jobs' at once.
        if not any(run.on_event for run in runs) or self._branches:
            return
        citations = check(answer[:MAX_ANSWER_CHARS], self._given())
        self.job.answer = answer
        self.job.citations = [{"id": cited.id, "holds": cited.holds} for cited in citations]
        for run in runs:
            if run.turns and run.answer is None:
                run.finish(Turn("answer", run.last_turn_id), answer, self.job.citations)
        if len(runs) > 1 or runs[0].answer != answer:
            for run in {run.log: run for run in runs}.values():
                run.announce_job()

    def join(
        self, key: Hashable, source: str, rule: Filter | None, start: Callable[[], Run]
    ) -> Run:
        """Return the run of this key, calling `start` to make it if it is new.

        A run that searches a source under another filter than the first did is another job.
        """
        with run_lock:
            if key not in self.runs:
                run = start()
                self.runs[key] = run
                run.job = self.job
                if self._filters.setdefault(source, rule) != rule:
                    branch = Job(uuid.uuid4().hex[:16], self.job.question)
                    run.job = self._branches.setdefault((source, rule), branch)
                run.peers = lambda: [peer for peer in self.runs.values() if peer.job is run.job]
                run.job_cache = self._shared.setdefault(run.job.id, {})
            return self.runs[key]

    def add_source(self, source: str, lookup: Lookup) -> None:
        """Let citations see whether a source's passages have changed since."""
        self._lookups[source] = lookup

    def close(self) -> None:
        """End the job, and drop its readers and its runs' caches."""
        self.is_open = False
        self.readers.clear()
        for run in list(self.runs.values()):
            run.cache.clear()
            run.job_cache.clear()

    def _given(self) -> list[Given]:
        """Return all that the job's runs were shown or told of."""
        with run_lock:
            return [
                item for run in self.runs.values() for item in given_in(run.searches, run.visits)
            ]

    def _lookup(self, given: Given, name: str) -> Passage | None:
        """Return what is under the name now, in the source that `given` came from.

        Raises LookupError if the source is unknown, or a source was searched under several filters.
        """
        if self._branches:
            raise LookupError  # no one filter covers them all
        return self._lookups[given.source](given, name)


@contextmanager
def research_block(question: str | None, outer: object) -> Iterator[Research]:
    """Open a job that all searches within the `with` block belong to.

    `outer` is the framework's run in which the block is opened, if there is one.
    """
    if not isinstance(question, str | None):
        raise InputError(f"The question must be text, not {type(question).__name__}.")
    research = Research(outer=outer)
    research.job.question = well_formed((question or "").strip()[:MAX_QUESTION_CHARS])
    token = _block.set(research)
    try:
        yield research
    finally:
        _block.reset(token)
        research.close()


def open_block() -> Research | None:
    """Return the job whose `with` block the caller is in. A task that outlives it gets None."""
    research = _block.get()
    return research if research is not None and research.is_open else None


def step_in_block() -> Step:
    """Return the step for a search outside a framework, where each thread or task is a branch."""
    try:
        return Step(branch=id(asyncio.current_task()))
    except RuntimeError:
        return Step(branch=threading.get_ident())
