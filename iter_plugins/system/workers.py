"""Doing jobs on all cores.

loky starts its processes afresh and without running the user's script again, so this is safe in a
server's threads, and in a script without a `__main__` guard.
"""

from __future__ import annotations

import multiprocessing
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from iter_plugins.core.errors import StorageError
from iter_plugins.system.processes import usable_cpus

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_MOST_WORKERS = 16
"""One process stores what the workers make, and keeps up with about this many."""
_JOBS_AHEAD = 4
"""The jobs queued for each worker, so that one long job leaves none idle."""
_IDLE_SECONDS = 10
"""A worker ends after being idle this long, even if its parent has been killed."""
_function: Any = None
"""In a worker: the function that it applies to each job."""


def mapped(function: Callable[[_Job], _Result], jobs: Iterable[_Job]) -> Generator[_Result]:
    """Yield `function(job)` for each job in order, from other processes if there are cores.

    A daemon process does the jobs itself. If a worker dies, StorageError is raised.
    """
    count = min(usable_cpus(), _MOST_WORKERS)
    if count < 2 or multiprocessing.current_process().daemon:  # which may have no children
        yield from map(function, jobs)
        return
    from loky import BrokenProcessPool, ProcessPoolExecutor

    pool = ProcessPoolExecutor(count, timeout=_IDLE_SECONDS, initializer=_keep, initargs=[function])
    running: deque[Any] = deque()
    try:
        for job in jobs:
            running.append(pool.submit(_call, job))
            if len(running) >= count * _JOBS_AHEAD:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenProcessPool as error:
        raise StorageError(
            "A process that reads files has died. What was stored is kept. Check the free memory, "
            "and run the import again."
        ) from error
    finally:
        pool.shutdown(kill_workers=bool(running))


def _keep(function: Callable[[Any], Any]) -> None:
    """Store the function in a new worker, so that it is not sent again with each job."""
    global _function
    _function = function


def _call(job: Any) -> Any:
    """In a worker: return the result of the function that `_keep` stored, for one job."""
    return _function(job)
