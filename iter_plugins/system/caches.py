"""A bounded cache that threads and forked processes can share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from iter_plugins.system.processes import in_forked_child

_Value = TypeVar("_Value")


class SharedCache(Generic[_Value]):
    """A thread-safe LRU cache of `size` values, which starts empty in a forked child."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.clear()
        in_forked_child(self, SharedCache.clear)

    def get(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Return the key's value, calling `make` if it is missing. Two threads may both do so."""
        with self._lock:
            if key in self._values:
                return self._values[key]
        value = make()
        with self._lock:
            self._values[key] = value
        return value

    def clear(self) -> None:
        """Drop all values, and replace the lock, which a fork may have left held."""
        self._lock = threading.Lock()
        self._values = LRUCache[Hashable, _Value](self._size)
