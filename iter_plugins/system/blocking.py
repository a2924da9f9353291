"""One code path for sync and async callers.

A search is written once, as a coroutine with a `blocking` argument. Where that is true it calls
the sync form of everything and never waits, so `run_blocking` can finish it without an event loop.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def run_blocking(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a coroutine that never waits, without an event loop, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: _Result = finished.value
        return result
    coroutine.close()
    raise RuntimeError("A blocking call waited for an event loop.")


async def off_loop(blocking: bool, work: Callable[..., _Result], *arguments: Any) -> _Result:
    """Do slow sync work: right here for a blocking caller, in a thread for an async one."""
    return work(*arguments) if blocking else await asyncio.to_thread(work, *arguments)


async def side_by_side(
    coroutines: Sequence[Coroutine[Any, Any, _Result]], *, blocking: bool
) -> list[_Result]:
    """Run the coroutines concurrently, and return their results in order.

    For a blocking caller they run one after another. The first failure in that order is raised, and
    stops those after it.
    """
    if blocking or len(coroutines) == 1:
        try:
            return [await coroutine for coroutine in coroutines]
        finally:
            for coroutine in coroutines:
                coroutine.close()
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return [await task for task in tasks]
    finally:
        for task in tasks:
            task.cancel()
            # Fetching a task's exception keeps asyncio from logging it as never retrieved.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())


async def in_a_thread(work: Callable[[bool], Coroutine[Any, Any, _Result]]) -> _Result:
    """Run `work(True)`, its blocking form, in one hop to a thread instead of several."""
    return await asyncio.to_thread(lambda: run_blocking(work(True)))


def in_background(work: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
    """Start the work in a daemon thread, and return the future of its result.

    It gets a thread of its own, as work that hangs must not use up a pool or delay the exit.
    """
    future: Future[_Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work(*arguments))
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
