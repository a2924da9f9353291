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
_before_fork = weakref.WeakKeyDictionary[Any, Callable[[Any], object]]()
_in_child = weakref.WeakKeyDictionary[Any, Callable[[Any], object]]()
_QUOTA_FILES = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]

if sys.platform == "darwin":
    # The wheels of torch and FAISS each bring an OpenMP, and the second to start would abort.
    # Side by side they are safe only while neither starts threads: see `openmp_threads`.
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")


def openmp_threads() -> int:
    return 1 if sys.platform == "darwin" else usable_cpus()


def before_fork(owner: _Owner, action: Callable[[_Owner], object]) -> None:
    """For as long as the owner lives."""
    _before_fork[owner] = action


def in_forked_child(owner: _Owner, action: Callable[[_Owner], object]) -> None:
    """A child has none of its parent's threads, and the locks that they held stay locked."""
    _in_child[owner] = action


def _run_all(actions: weakref.WeakKeyDictionary[Any, Callable[[Any], object]]) -> None:
    for owner, action in list(actions.items()):
        action(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _run_all(_before_fork), after_in_child=lambda: _run_all(_in_child)
    )


def remove_with(owner: object, folder: Path) -> None:
    """Remove the folder when the owner goes, unless that happens in a forked child."""
    weakref.finalize(owner, _remove, folder, os.getpid())


def _remove(folder: Path, maker: int) -> None:
    if os.getpid() == maker:
        shutil.rmtree(folder, ignore_errors=True)


def scratch_folder(owner: object) -> Path:
    remove_with(owner, folder := Path(tempfile.mkdtemp(prefix="iter-index-")))
    return folder


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Libraries count the host's CPUs, whatever a container's quota."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


if TYPE_CHECKING:
    lazy = cached_property
else:

    class lazy(cached_property):
        """Without Python 3.11's lock, which all instances share and a fork can leave held."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
