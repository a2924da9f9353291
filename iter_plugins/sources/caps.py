"""How many results a store will give, learnt from its errors."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from iter_plugins.core.errors import IterError

_Results = TypeVar("_Results")
_USUAL_CAPS = (1000, 500, 250, 200, 100, 50, 20, 10)
_SIZE_WORDS = re.compile(
    r"(?i)(?:results?|top_?[kn]|\bk|size|limit|count|num\w*)\b.{0,80}"
    r"(?:must|exceed|between|at most|max|less than|too (?:large|many|big)|<=)|too many results"
)
_PASSING_WORDS = re.compile(
    r"(?i)rate.?limit|quota|usage|credit|too many requests|\b429\b|timed? ?out"
)
_TRIES = 3
_KEPT_SECONDS = 600
"""What looked like a cap may have been a passing fault, or a corpus that has grown since."""


class ReturnedError(IterError):
    """The user's object gave an error in place of results."""


class Cap:
    """Learns how many results a store will give, instead of failing on its limit."""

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
            named = [int(number) for number in re.findall(r"\b\d{1,5}\b", str(error))]
            is_about_size = _SIZE_WORDS.search(str(error)) and not _PASSING_WORDS.search(str(error))
            is_other = is_passing(error) or (isinstance(error, ReturnedError) and not is_about_size)
            if size <= (safe := max(usual, self._worked)) or is_other:
                raise
        else:
            self._worked = max(self._worked, size)
            return results
        results, learnt = await ask(safe), safe
        if not is_about_size:  # only one that comes again says something of the size
            with suppress(Exception):
                return await ask(size)
        guesses = [n for n in dict.fromkeys([*named, *_USUAL_CAPS]) if safe < n < size]
        for guess in guesses[:_TRIES]:
            with suppress(Exception):
                results, learnt = await ask(guess), guess
                break
        self._learnt, self._until = learnt, time.monotonic() + _KEPT_SECONDS
        self._worked = learnt
        return results


def is_passing(error: Exception) -> bool:
    status = getattr(getattr(error, "response", error), "status_code", None)
    return isinstance(error, ConnectionError | TimeoutError) or status in (429, 502, 503, 504)
