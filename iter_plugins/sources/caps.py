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
"""Numbers of results to try, largest first, after any that an error's message names."""
_SIZE_WORDS = re.compile(
    r"(?i)(?:results?|top_?[kn]|\bk|size|limit|count|num\w*)\b.{0,80}"
    r"(?:must|exceed|between|at most|max|less than|too (?:large|many|big)|<=)|too many results"
)
"""Matches an error message about asking for too many results."""
_PASSING_WORDS = re.compile(
    r"(?i)rate.?limit|quota|usage|credit|too many requests|\b429\b|timed? ?out"
)
"""Matches an error message about a fault that will pass."""
_TRIES = 3
"""The most guesses at a cap that are tried after one error."""
_KEPT_SECONDS = 600
"""How long a learnt cap holds. It may have been a passing fault, or the corpus may have grown."""


class ReturnedError(IterError):
    """The user's object gave an error in place of results."""


class TextlessResultError(ReturnedError):
    """The user's object gave a result in which no text can be found."""


class Cap:
    """Learns how many results a store will give, instead of failing on its limit."""

    def __init__(self, max_fetch: int) -> None:
        self.max_fetch = max_fetch
        self._learnt = max_fetch
        self._learnt_until = -math.inf
        self._worked = 0
        """The largest size that has worked since a cap was last learnt."""

    @property
    def most(self) -> int:
        """The most results to ask for now: a recently learnt cap, or else `max_fetch`."""
        return self._learnt if time.monotonic() < self._learnt_until else self.max_fetch

    async def ask_within(
        self, size: int, usual: int, ask: Callable[[int], Awaitable[_Results]]
    ) -> _Results:
        """Return `ask(size)` within the cap, or the results for a smaller size if that is refused.

        The size that works is then the cap for a while. `usual` is the user's own number. If that
        fails too, or the fault is a passing one, the error is theirs to see.
        """
        # The cap may be another function's, and never takes from what the user asks for.
        size = min(size, max(self.most, usual), self.max_fetch)
        try:
            results = await ask(size)
        except Exception as error:
            message = str(error)
            is_about_size = _SIZE_WORDS.search(message) and not _PASSING_WORDS.search(message)
            is_other = is_passing(error) or (isinstance(error, ReturnedError) and not is_about_size)
            safe = max(usual, self._worked)
            if size <= safe or is_other:
                raise
        else:
            self._worked = max(self._worked, size)
            return results
        results = await ask(safe)
        if not is_about_size:  # only an error that comes again says something of the size
            with suppress(Exception):
                return await ask(size)
        learnt = safe
        for guess in _guesses(message, safe, size):
            with suppress(Exception):
                results = await ask(guess)
                learnt = guess
                break
        self._learnt = learnt
        self._learnt_until = time.monotonic() + _KEPT_SECONDS
        self._worked = learnt
        return results


def _guesses(message: str, safe: int, refused: int) -> list[int]:
    """Return the likely caps between a safe and a refused size, those in the message first."""
    named = [int(number) for number in re.findall(r"\b\d{1,5}\b", message)]
    sizes = dict.fromkeys([*named, *_USUAL_CAPS])
    return [size for size in sizes if safe < size < refused][:_TRIES]


def is_passing(error: Exception) -> bool:
    """Return whether the error is a transient one: a lost connection, a timeout or an overload."""
    status = getattr(getattr(error, "response", error), "status_code", None)
    return isinstance(error, ConnectionError | TimeoutError) or status in (429, 502, 503, 504)
