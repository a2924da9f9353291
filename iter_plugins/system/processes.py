"""Living in a server's process: forks, and the CPUs that it may use."""

from __future__ import annotations

import math
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

_Owner = TypeVar("_Owner")
_Callbacks = weakref.WeakKeyDictionary[Any, Callable[[Any], object]]
_before_fork: _Callbacks = weakref.WeakKeyDictionary()
_in_child: _Callbacks = weakref.WeakKeyDictionary()
_QUOTA_FILES = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]
"""The files that hold the CPU quota and its period, in cgroup v2 and in v1."""

if sys.platform == "darwin":
    # The wheels of torch and FAISS each bring an OpenMP, and the second to start would abort.
    # Side by side they are safe only while neither starts threads: see `openmp_threads`.
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")


def openmp_threads() -> int:
    """Return how many threads OpenMP may use: one on macOS, and elsewhere one for each CPU."""
    return 1 if sys.platform == "darwin" else usable_cpus()


def before_fork(owner: _Owner, action: Callable[[_Owner], object]) -> None:
    """Call `action(owner)` before each fork, for as long as the owner lives."""
    _before_fork[owner] = action


def in_forked_child(owner: _Owner, action: Callable[[_Owner], object]) -> None:
    """Call `action(owner)` in each forked child, for as long as the owner lives.

    A child has none of its parent's threads, and the locks that they held stay locked.
    """
    _in_child[owner] = action


def _run_all(actions: _Callbacks) -> None:
    """Call each living owner's action with that owner."""
    for owner, action in list(actions.items()):
        action(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _run_all(_before_fork), after_in_child=lambda: _run_all(_in_child)
    )


def remove_with(owner: object, folder: Path) -> None:
    """Remove the folder when the owner goes, unless that happens in a forked child."""
    weakref.finalize(owner, _remove, folder, os.getpid())


def _remove(folder: Path, maker_pid: int) -> None:
    """Delete the folder, unless this is another process than the one that made it."""
    if os.getpid() == maker_pid:
        shutil.rmtree(folder, ignore_errors=True)


def scratch_folder(owner: object) -> Path:
    """Return a new temporary folder, which is removed when the owner goes."""
    folder = Path(tempfile.mkdtemp(prefix="iter-index-"))
    remove_with(owner, folder)
    return folder


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return how many CPUs this process may use, within its container's quota.

    Libraries count the host's CPUs, whatever the quota.
    """
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    else:
        count = os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):
            text = " ".join((cgroup / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


if TYPE_CHECKING:
    lazy = cached_property
else:

    class lazy(cached_property):
        """A `cached_property` without a lock.

        In Python 3.11 all instances share that lock, and a fork can leave it held.
        """

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
