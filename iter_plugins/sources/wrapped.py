"""The user's own store, retriever or function as a source. Nothing here imports torch or FAISS.

It is always asked by text and through the user's own object, so their filters and scores hold.
"""

from __future__ import annotations

import asyncio
import math
import re
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from iter_plugins.core.errors import InputError, IterError, check_count
from iter_plugins.core.filters import FilterSpec, all_of, matches
from iter_plugins.core.limits import MAX_K, USUAL_K
from iter_plugins.core.passages import PassageKey
from iter_plugins.core.where import passes
from iter_plugins.encoders.base import Encoder, Vectors
from iter_plugins.encoders.profiles import Profile
from iter_plugins.sources.base import Candidate, Request, Source
from iter_plugins.sources.identity import Found, Identifier
from iter_plugins.system.blocking import off_loop, run_blocking

_QUESTION_RESULTS, _QUESTION_RESULTS_IF_PLAIN = 30, 100
# An engine has weighed the words itself, so ours only break near ties. At 0 the ranker is off.
_WORDS_OF_ENGINE = 0.01
_NOTHING_NEW = (
    "{} cannot be asked for more results, so later searches give less, or nothing new. Wrap "
    "something that has a setting such as k, top_k or max_results."
)


class ReturnedError(IterError):
    """The user's object gave an error in place of results."""


@dataclass(frozen=True)
class Traits:
    """What is known of the user's object."""

    name: str
    size: int | None = None
    """How many results it gives as the user has set it up."""
    can_widen: bool = False
    is_metered: bool = True
    """It may charge for each result."""
    is_plain: bool = False
    """A similarity search, which words and history may reorder."""
    is_engine: bool = False
    """A search engine such as BM25, which only the ranker reorders, and only within a run."""
    takes_additions: bool = False
    """It has no cutoff and shows no scores, so the question's own results may be added."""
    names_filter: bool = False
    """Its search has a `filter` parameter of its own."""
    encoder: Encoder | None = None
    """Ours, if that is what the store embeds with."""


class Store:
    """An adapter to the user's object."""

    traits: Traits

    def divided(self, rule: Any) -> tuple[FilterSpec, dict[str, Any]]:
        """One call's `filter=`: what we check, and what the store gets."""
        try:
            all_of(rule)
        except InputError:
            return None, {"filter": rule}
        return (None, {"filter": rule}) if self.traits.names_filter else (rule, {})

    async def ask(
        self, text: str, size: int | None, request: Request, *, blocking: bool
    ) -> Sequence[Found]:
        """So many results, or with None as many as the user has set."""
        raise NotImplementedError


def call_settings(fixed: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """One call may add to the settings given to `wrap`. Replacing one could widen a filter."""
    given = request.arguments if isinstance(request.arguments, dict) else {}
    if both := sorted(given.keys() & fixed.keys()):
        raise InputError(f"{', '.join(both)} is set in search_kwargs, so a call cannot set it too.")
    return {**fixed, **given}


class StoreSource(Source):
    """It has no `get`: a lookup by id would go round the filters that the user set on the store.

    A candidate's scores are its "rank" for the query and its "question_rank", both from 0.
    """

    def __init__(self, store: Store, max_fetch: int = MAX_K, metered: bool | None = None) -> None:
        check_count("max_fetch", max_fetch)
        self._store, self._traits = store, store.traits
        self._cap, self._identifier = Cap(max_fetch), Identifier()
        self._has_warned = False
        self.is_metered = store.traits.is_metered if metered is None else metered
        words = _WORDS_OF_ENGINE if store.traits.is_engine else 0
        profile = Profile()
        if encoder := store.traits.encoder:
            profile, self.tokens = encoder.profile, encoder.tokens
        self.profile = profile if store.traits.is_plain else profile.changed(lexical_weight=words)

    @property
    def name(self) -> str:
        return self._traits.name

    @property
    def own_k(self) -> int:
        """Where the user's number is unknown, all that their object returns is passed on."""
        return min(self._traits.size or (USUAL_K if self._traits.can_widen else MAX_K), MAX_K)

    def search(self, request: Request) -> Sequence[Candidate]:
        return run_blocking(self._search(request, blocking=True))

    async def asearch(self, request: Request) -> Sequence[Candidate]:
        return await self._search(request, blocking=False)

    async def _search(self, request: Request, *, blocking: bool) -> list[Candidate]:
        # One call's own settings may hold a filter, which the question's results have not passed.
        has_settings = isinstance(request.arguments, dict)
        slot = ("question results", request.filter, has_settings)
        takes_additions = self._traits.takes_additions and not has_settings
        asks_question = bool(request.context_weight and not self.is_metered)
        if asks_question and slot not in request.cache:
            jobs = (self._for_query(request, blocking), self._for_question(request, blocking))
            found, request.cache[slot] = await _both(*jobs, blocking=blocking)
        else:
            found = await self._for_query(request, blocking)
        scores = {one.passage.key: {"rank": float(rank)} for rank, one in enumerate(found)}
        for rank, one in enumerate(request.cache[slot] if asks_question else ()):
            if one.passage.key not in scores and takes_additions and found:
                found.append(one)
                scores[one.passage.key] = {}
            scores.get(one.passage.key, {})["question_rank"] = rank
        return [replace(one, scores=scores[one.passage.key]) for one in found]

    async def _for_question(self, request: Request, blocking: bool) -> list[Candidate]:
        size = _QUESTION_RESULTS_IF_PLAIN if self._traits.is_plain else _QUESTION_RESULTS
        # What a call passes beside its query may belong to that query, such as its embedding.
        found, _ = await self._ask(
            request.follow_up or request.question,
            size,
            replace(request, encoded_query=""),
            blocking,
        )
        return [one for one in found if matches(request.filter, one.passage.metadata)]

    async def _for_query(self, request: Request, blocking: bool) -> list[Candidate]:
        """Ask for more until enough new passages pass the filter, or the store runs out."""
        size, before, vector = self._first_size(request), -1, None
        text = request.query
        if self.is_metered and request.follow_up and text == request.question:
            text = request.follow_up  # a second search would cost money
        elif encoder := self._traits.encoder:
            texts = [request.encoded_query]
            [vector] = await off_loop(blocking, encoder.encode_queries, texts, request.cache)
        while True:
            with prepared_query(request.query, vector):
                found, is_capped = await self._ask(text, size, request, blocking)
            kept = [one for one in found if matches(request.filter, one.passage.metadata)]
            wanted = [one for one in kept if passes(request.where, one.passage)]
            new = [one for one in wanted if not _is_withheld(one.passage.key, request)]
            if len(new) == len(found) and size == self._traits.size:
                break  # exactly what the user's own search gives
            if self.is_metered:
                is_enough = len(new) >= (1 if len(wanted) == len(found) else request.limit)
            else:
                is_enough = len(new) >= (request.limit if len(wanted) < len(found) else request.k)
            # A composite may give fewer than it was asked for, and more when asked again.
            is_spent = len(found) < size if self._traits.is_plain else len(found) <= max(before, 0)
            if is_enough or is_capped or is_spent:
                break
            size, before = size * (2 if self.is_metered else 4), len(found)
        if self.is_metered:
            request.cache.setdefault("responses", []).append({one.passage.key for one in found})
        if len(new) < len(wanted) and not self._traits.can_widen and not self._has_warned:
            self._has_warned = True
            warnings.warn(_NOTHING_NEW.format(self.name), stacklevel=2)
        return kept

    def _first_size(self, request: Request) -> int:
        seen, k = len(request.withheld), request.limit
        if not self.is_metered:
            return k + seen
        # Room for the usual share of repeats, or to get past the most that one response has had.
        known = max(
            (len(keys & request.withheld) for keys in request.cache.get("responses", ())), default=0
        )
        return min(max(k + min(seen, -(-3 * k // 5)), known + max(1, round(0.4 * k))), 4 * k)

    async def _ask(
        self, text: str, size: int, request: Request, blocking: bool
    ) -> tuple[list[Candidate], bool]:
        """The candidates, and whether asking for more is impossible."""
        traits = self._traits

        async def ask(count: int) -> Sequence[Found]:
            wanted = count if traits.can_widen and count != traits.size else None
            return await self._store.ask(text, wanted, request, blocking=blocking)

        if traits.can_widen:
            found = await self._cap.ask_within(size, traits.size or request.k, ask)
        else:
            found = await ask(size)
        candidates = self._identifier.candidates(found, by_url=traits.is_metered)
        return candidates, not traits.can_widen or size >= self._cap.most


def _is_withheld(key: PassageKey, request: Request) -> bool:
    return key in request.withheld or (key[0], "") in request.withheld


async def _both(first: Any, second: Any, *, blocking: bool) -> tuple[Any, Any]:
    """Side by side for an async caller. If one fails or is cancelled, so is the other."""
    if blocking:
        try:
            return await first, await second
        finally:
            second.close()
    other = asyncio.ensure_future(second)
    try:
        return await first, await other
    finally:
        other.cancel()
        other.add_done_callback(lambda done: done.cancelled() or done.exception())


_prepared: ContextVar[tuple[str, Vectors | None]] = ContextVar("iter_query", default=("", None))


@contextmanager
def prepared_query(text: str, vector: Vectors | None) -> Iterator[None]:
    """Hands a query's vector, which holds its history, to our embeddings inside the store."""
    token = _prepared.set((text, vector))
    try:
        yield
    finally:
        _prepared.reset(token)


def prepared_vector(text: str) -> list[float] | None:
    query, vector = _prepared.get()
    return None if vector is None or query != text else list(vector.tolist())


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
            is_other = _is_passing(error) or (
                isinstance(error, ReturnedError) and not is_about_size
            )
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


def _is_passing(error: Exception) -> bool:
    status = getattr(getattr(error, "response", error), "status_code", None)
    return isinstance(error, ConnectionError | TimeoutError) or status in (429, 502, 503, 504)
