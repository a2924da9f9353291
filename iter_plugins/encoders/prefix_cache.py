"""For decoder encoders: keep a run's keys and values, and encode only what has changed."""

from __future__ import annotations

import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from iter_plugins.history.run import RunCache

MAX_CACHE_BYTES = 2**30
"""The most bytes of keys and values that are kept for all runs together."""


@dataclass(eq=False)
class _Prefix:
    """The token ids of a run's last query, with their keys and values and the bytes those take.

    Only the run's cache holds it, so it is freed when the run ends.
    """

    ids: list[int] = field(default_factory=list)
    cache: Any = None
    size: int = 0


class PrefixCache:
    """Runs a decoder on only what differs from a run's last query. Not safe across threads."""

    def __init__(self, decoder: Any, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._decoder = decoder
        self._max_bytes = max_bytes
        # transformers has renamed the argument, and a model ignores names that it does not know.
        is_renamed = "cache" in inspect.signature(decoder.forward).parameters
        self._argument = "cache" if is_renamed else "past_key_values"
        self._by_last_use: weakref.WeakKeyDictionary[_Prefix, None] = weakref.WeakKeyDictionary()

    @property
    def size(self) -> int:
        """The bytes of keys and values that are kept."""
        return sum(prefix.size for prefix in self._by_last_use)

    @torch.inference_mode()
    def last_state(self, ids: list[int], run_cache: RunCache) -> Tensor:
        """Return the last token's hidden state, and keep the keys and values for the next call."""
        prefix: _Prefix = run_cache.setdefault(self, _Prefix())
        # By token ids: the same characters can be cut differently once more text follows.
        shared = _shared_length(prefix.ids, ids[:-1])
        stale = len(prefix.ids) - shared
        cache = prefix.cache if shared else DynamicCache()
        self._empty(prefix)  # a pass that fails must not leave a half-written cache
        if shared and stale:
            cache.crop(-stale)
        rest = torch.tensor([ids[shared:]], device=self._decoder.device)
        output = self._decoder(input_ids=rest, use_cache=True, **{self._argument: cache})
        self._keep(prefix, ids, cache)
        state: Tensor = output.last_hidden_state[0, -1].float().cpu()
        return state

    def _keep(self, prefix: _Prefix, ids: list[int], cache: Any) -> None:
        """Fill the prefix, and empty the least recently used ones until all fit the limit."""
        prefix.ids = ids
        prefix.cache = cache
        prefix.size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        self._by_last_use[prefix] = None
        if prefix.size > self._max_bytes:
            self._empty(prefix)
            return
        for oldest in list(self._by_last_use):
            if self.size > self._max_bytes:
                self._empty(oldest)

    def _empty(self, prefix: _Prefix) -> None:
        prefix.ids = []
        prefix.cache = None
        prefix.size = 0
        self._by_last_use.pop(prefix, None)


def _shared_length(old: list[int], new: list[int]) -> int:
    """Return how many ids at the start of the two lists are the same."""
    for position, (old_id, new_id) in enumerate(zip(old, new, strict=False)):
        if old_id != new_id:
            return position
    return min(len(old), len(new))
