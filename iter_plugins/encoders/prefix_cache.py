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


@dataclass(eq=False)
class _Prefix:
    """Only the run's run_cache holds it, so it is freed when the run ends."""

    ids: list[int] = field(default_factory=list)
    cache: Any = None
    size: int = 0


class PrefixCache:
    """The caller keeps threads apart."""

    def __init__(self, decoder: Any, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._decoder, self._max_bytes = decoder, max_bytes
        # transformers has renamed the argument, and a model ignores names that it does not know.
        is_renamed = "cache" in inspect.signature(decoder.forward).parameters
        self._argument = "cache" if is_renamed else "past_key_values"
        self._by_last_use: weakref.WeakKeyDictionary[_Prefix, None] = weakref.WeakKeyDictionary()

    @property
    def size(self) -> int:
        return sum(prefix.size for prefix in self._by_last_use)

    @torch.inference_mode()
    def last_state(self, ids: list[int], run_cache: RunCache) -> Tensor:
        prefix: _Prefix = run_cache.setdefault(self, _Prefix())
        # By token ids: the same characters can be cut differently once more text follows.
        pairs = list(zip(prefix.ids, ids[:-1], strict=False))
        shared = next((n for n, (old, new) in enumerate(pairs) if old != new), len(pairs))
        cache, stale = prefix.cache if shared else DynamicCache(), len(prefix.ids) - shared
        self._empty(prefix)  # a pass that fails must not leave a half-written cache
        if shared and stale:
            cache.crop(-stale)
        rest = torch.tensor([ids[shared:]], device=self._decoder.device)
        output = self._decoder(input_ids=rest, use_cache=True, **{self._argument: cache})
        prefix.ids, prefix.cache = ids, cache
        prefix.size = sum(layer.keys.nbytes + layer.values.nbytes for layer in prefix.cache.layers)
        self._by_last_use[prefix] = None
        for oldest in [prefix] if prefix.size > self._max_bytes else list(self._by_last_use):
            if self.size > self._max_bytes:
                self._empty(oldest)
        state: Tensor = output.last_hidden_state[0, -1].float().cpu()
        return state

    def _empty(self, prefix: _Prefix) -> None:
        prefix.ids, prefix.cache, prefix.size = [], None, 0
        self._by_last_use.pop(prefix, None)
