"""Letting a job's like searches of a paid source take turns, so that the later asks for enough."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from typing import NamedTuple

from iter_plugins.history.context import CallContext
from iter_plugins.history.run import run_lock
from iter_plugins.sources.provider import Provider

_LONGEST_WAIT_SECONDS = 20


class _Running(NamedTuple):
    """A search that has started and not yet ended."""

    words: set[str]
    thread: int
    done: Future[None]

    def resembles(self, other: _Running) -> bool:
        """Return whether the two searches share at least half of all their words."""
        return 2 * len(self.words & other.words) >= len(self.words | other.words)


@asynccontextmanager
async def one_at_a_time(
    context: CallContext, source: Provider, query: str, *, blocking: bool
) -> AsyncIterator[None]:
    """Wait for the job's similar searches of a metered source. Later ones wait for this one.

    No wait is longer than `_LONGEST_WAIT_SECONDS`, so they may still overlap.
    """
    if not source.is_metered or context.run.job is None:
        yield
        return
    own = _Running(set(query.lower().split()), threading.get_ident(), Future())
    with run_lock:
        running = context.run.job_cache.setdefault(("running", source.name), [])
        alike = [other for other in running if other.resembles(own)]
        running.append(own)
    try:
        if blocking:  # one of this thread's own tasks could not go on meanwhile
            of_other_threads = [other.done for other in alike if other.thread != own.thread]
            wait(of_other_threads, _LONGEST_WAIT_SECONDS)
        elif alike:
            waiting = [asyncio.wrap_future(other.done) for other in alike]
            await asyncio.wait(waiting, timeout=_LONGEST_WAIT_SECONDS)
        yield
    finally:
        with run_lock:
            running.remove(own)
        own.done.set_result(None)
