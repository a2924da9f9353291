"""Learning how many results a store will give, instead of failing on its limit."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

_Results = TypeVar("_Results")
_USUAL_CAPS = (1000, 500, 250, 200, 100, 50, 20, 10)
_TRIES = 3
_KEPT_SECONDS = 600
"""What looked like a cap may have been a passing fault, or a corpus that has grown since."""


class Cap:
    def __init__(self, max_fetch: int) -> None:
        self._max_fetch, self._learnt, self._until = max_fetch, max_fetch, -math.inf
        self._worked = 0

    @property
    def most(self) -> int:
        return self._learnt if time.monotonic() < self._until else self._max_fetch

    async def ask_within(
        self, size: int, usual: int, ask: Callable[[int], Awaitable[_Results]]
    ) -> _Results:
        """`usual` is the user's own number. If that fails too, the error is theirs to see."""
        size = min(size, self.most)
        try:
            results = await ask(size)
        except Exception as error:
            if size <= (safe := max(usual, self._worked)) or _is_passing(error):
                raise
            named = [int(number) for number in re.findall(r"\b\d{1,5}\b", str(error))]
        else:
            self._worked = max(self._worked, size)
            return results
        results, learnt = await ask(safe), safe
        guesses = [n for n in dict.fromkeys([*named, *_USUAL_CAPS]) if safe < n < size]
        for guess in guesses[:_TRIES]:
            with suppress(Exception):
                results, learnt = await ask(guess), guess
                break
        self._learnt, self._until = learnt, time.monotonic() + _KEPT_SECONDS
        self._worked = learnt
        return results


def _is_passing(error: Exception) -> bool:
    status = getattr(getattr(error, "response", error), "status_code", None)
    return isinstance(error, ConnectionError | TimeoutError) or status in (429, 502, 503, 504)
