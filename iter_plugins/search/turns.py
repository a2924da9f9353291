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
    words: set[str]
    thread: int
    done: Future[None]


@asynccontextmanager
async def one_at_a_time(
    context: CallContext, source: Provider, query: str, *, blocking: bool
) -> AsyncIterator[None]:
    """Waits for the job's running searches that share half of this one's words."""
    if not source.is_metered or context.run.job is None:
        yield
        return
    own = _Running(set(query.lower().split()), threading.get_ident(), Future())
    with run_lock:
        running = context.run.job_cache.setdefault(("running", source.name), [])
        alike = [
            one for one in running if 2 * len(one.words & own.words) >= len(one.words | own.words)
        ]
        running.append(own)
    try:
        if blocking:  # one of this thread's own tasks could not go on meanwhile
            wait([one.done for one in alike if one.thread != own.thread], _LONGEST_WAIT_SECONDS)
        elif alike:
            waiting = [asyncio.wrap_future(one.done) for one in alike]
            await asyncio.wait(waiting, timeout=_LONGEST_WAIT_SECONDS)
        yield
    finally:
        with run_lock:
            running.remove(own)
        own.done.set_result(None)
