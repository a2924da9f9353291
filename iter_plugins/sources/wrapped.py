"""The user's own store, retriever or function as a source. Nothing here imports torch or FAISS.

It is always asked by text and through the user's own object, so their filters and scores hold.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

from iter_plugins.core.errors import FilterError, InputError, IterError, check_count
from iter_plugins.core.filters import FilterSpec, all_of, fields_named, matches
from iter_plugins.core.limits import MAX_K, USUAL_K
from iter_plugins.core.where import passes
from iter_plugins.encoders.base import Encoder, Vectors
from iter_plugins.encoders.profiles import Profile
from iter_plugins.sources.base import Candidate
from iter_plugins.sources.caps import Cap, is_passing
from iter_plugins.sources.identity import Found, Identifier
from iter_plugins.sources.narrowing import Narrowing, portable
from iter_plugins.sources.provider import Fetched, Plan, Provider
from iter_plugins.system.blocking import off_loop, side_by_side

_QUESTION_RESULTS = 30
"""How many results are fetched for the main question."""
_QUESTION_RESULTS_IF_PLAIN = 100
"""The same for a plain similarity search."""
_MOST_PAID_FOR = 4
"""A metered store is never asked for more than this multiple of k."""
_MOST_PAID_REQUESTS = 2
"""A search asks a metered store at most so often, however parallel searches take its results."""
_WORDS_OF_ENGINE = 0.01
"""The lexical weight for an engine, which has weighed the words itself.

Ours only break near ties. At 0 the ranker would be off.
"""
_NOTHING_NEW = (
    "{} cannot be asked for more results, so later searches give less, or nothing new. Wrap "
    "something that has a setting such as k, top_k or max_results."
)


Filtering = Literal["whole", "equalities", "on trial", "none"]
"""What a store can be trusted with: all of a filter, as it runs our own check; the equalities; or
nothing for sure, so that a filtered search which finds nothing is made again without the filter."""


@dataclass(frozen=True)
class Traits:
    """What is known of the user's object."""

    name: str
    size: int | None = None
    """How many results it gives as the user has set it up."""
    can_widen: bool = False
    """It can be asked for another number of results."""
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
    filtering: Filtering = "none"
    is_composite: bool = False
    """It merges other searches, so that a longer list may start with other results."""
    subject: str = ""
    """As `Provider.subject`."""
    encoder: Encoder | None = None
    """Ours, if that is what the store embeds with."""


class Store:
    """An adapter to the user's object."""

    traits: Traits

    def divided(self, rule: Any) -> tuple[FilterSpec, dict[str, Any]]:
        """Split one call's `filter=` into the filter that we check and the store's arguments.

        It goes whole to the store if it is not in our syntax, or if the store has a `filter` of its
        own. Otherwise it is all ours.
        """
        if callable(rule):
            return None, {"filter": _as_predicate(rule)}
        try:
            all_of(rule)
        except InputError:
            return None, {"filter": rule}
        return (None, {"filter": rule}) if self.traits.names_filter else (rule, {})

    async def ask(
        self,
        text: str,
        size: int | None,
        plan: Plan,
        narrowing: Narrowing | None,
        *,
        blocking: bool,
    ) -> Sequence[Found]:
        """Return `size` results for the text, or with None as many as the user has set."""
        raise NotImplementedError


def _as_predicate(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a store's filter function so that it raises FilterError if it returns a filter.

    A function that makes one of our filters would otherwise be true for every result.
    """

    def predicate(result: Any) -> Any:
        verdict = function(result)
        if isinstance(verdict, Mapping):
            raise FilterError(
                "A function that makes a filter cannot be one call's filter=. Give it to wrap, or "
                "to with_filter."
            )
        return verdict

    return predicate


def call_settings(fixed: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    """Return the settings given to `wrap` together with the call's own.

    Raises InputError if both have the same one, as replacing it could widen a filter.
    """
    given = plan.arguments if isinstance(plan.arguments, dict) else {}
    if both := sorted(given.keys() & fixed.keys()):
        raise InputError(f"{', '.join(both)} is set in search_kwargs, so a call cannot set it too.")
    return {**fixed, **given}


class StoreSource(Provider):
    """A wrapped store as a source.

    It has no `get`: a lookup by id would go round the filters that the user set on the store.
    A candidate's scores are its "rank" for the query and its "question_rank", both from 0.
    """

    def __init__(self, store: Store, max_fetch: int = MAX_K, metered: bool | None = None) -> None:
        check_count("max_fetch", max_fetch)
        self._store = store
        self._traits = store.traits
        self._identity = object()
        """Shared with its twins, which may use each other's results for the main question."""
        self._cap = Cap(max_fetch)
        self._identifier = Identifier()
        self._has_warned = False
        self.subject = store.traits.subject
        self.is_metered = store.traits.is_metered if metered is None else metered
        self.profile = Profile()
        if encoder := store.traits.encoder:
            self.profile = encoder.profile
            self.tokens = encoder.tokens
        if not store.traits.is_plain:
            lexical_weight = _WORDS_OF_ENGINE if store.traits.is_engine else 0
            self.profile = self.profile.changed(lexical_weight=lexical_weight)

    @property
    def name(self) -> str:
        return self._traits.name

    @property
    def cache_key(self) -> object:
        return self._traits.name, self._traits.encoder

    def through(self, store: Store) -> StoreSource:
        """Return a twin that asks another store for one call, and shares all that was learnt."""
        twin = copy.copy(self)
        twin._store = store  # noqa: SLF001
        twin._traits = store.traits  # noqa: SLF001
        return twin

    @property
    def own_k(self) -> int:
        """The default number of hits: as many as the user's object is set to give.

        If that is unknown and cannot be set, all that the object returns is passed on.
        """
        if self._traits.size:
            return min(self._traits.size, MAX_K)
        return USUAL_K if self._traits.can_widen else MAX_K

    async def fetch(self, plan: Plan, *, blocking: bool) -> Fetched:
        """Return the query's results within the filter, with their ranks as scores.

        With a context weight, a store that is not metered is also asked for the main question, once
        in a run. If it takes additions, those results follow.
        """
        # One call's own settings may hold a filter, which the question's results have not passed.
        has_settings = isinstance(plan.arguments, dict)
        slot = ("question results", self._identity, plan.filter, has_settings)
        takes_additions = self._traits.takes_additions and not has_settings
        asks_question = bool(plan.context_weight and not self.is_metered)
        fetched: Fetched
        if asks_question and slot not in plan.cache:
            jobs: Any = (self._for_query(plan, blocking), self._for_question(plan, blocking))
            fetched, plan.cache[slot] = await side_by_side(jobs, blocking=blocking)
        else:
            fetched = await self._for_query(plan, blocking)
        for_question = plan.cache[slot] if asks_question else ()
        ranked = _with_ranks(fetched.candidates, for_question, takes_additions=takes_additions)
        return fetched._replace(candidates=ranked)

    async def _for_question(self, plan: Plan, blocking: bool) -> list[Candidate]:
        """Return the results for the main question that pass the filter."""
        size = _QUESTION_RESULTS_IF_PLAIN if self._traits.is_plain else _QUESTION_RESULTS
        # What a call passes beside its query may belong to that query, such as its embedding.
        plain = replace(plan, encoded_query="", where=None)
        text = plan.follow_up or plan.question
        found = await self._narrowest(
            plain, lambda narrowing: self._ask(text, size, plain, narrowing, blocking)
        )
        return _within_filter(found, plan)

    async def _for_query(self, plan: Plan, blocking: bool) -> Fetched:
        """Return the results for the query that pass the filter, though not yet `where`.

        A metered store's response is noted in the job's cache, to size later requests.
        """
        text = sent = plan.encoded_query if plan.has_history_format else plan.query
        vector = None
        if self.is_metered and plan.follow_up and plan.query == plan.question:
            text = sent = plan.follow_up  # a second search would cost money
        elif encoder := self._traits.encoder:
            text = plan.query
            sent = plan.encoded_query
            [vector] = await off_loop(blocking, encoder.encode_queries, [sent], plan.cache)
        is_cut_off = False

        async def enough(narrowing: Narrowing | None) -> list[Candidate]:
            nonlocal is_cut_off
            found, is_cut_off = await self._until_enough(text, plan, narrowing, blocking)
            return found

        with prepared_query(text, vector):
            found = await self._narrowest(plan, enough)
        if self.is_metered:
            keys = {candidate.passage.key for candidate in found}
            plan.job_cache.setdefault("responses", []).append(keys)
        return Fetched(_within_filter(found, plan), sent, len(found) if is_cut_off else 0)

    async def _narrowest(
        self, plan: Plan, search: Callable[[Narrowing | None], Awaitable[list[Candidate]]]
    ) -> list[Candidate]:
        """Return the results of a search with as much of the filter in it as the store takes.

        It searches again with less if the store refuses or a guess finds too few. The results may
        still fail the filter.
        """
        whole = all_of(plan.filter, plan.where)
        guessed: list[Candidate] = []
        for narrowing, is_sure in [*self._narrowings(plan), (None, True)]:
            try:
                found = await search(narrowing)
            except Exception as error:
                if narrowing is None or is_passing(error) or isinstance(error, IterError):
                    raise
                continue  # such as a store that filters only on indexed fields
            passing = [candidate for candidate in found if passes(whole, candidate.passage)]
            passed_on = narrowing.portable if narrowing else None
            may_miss = passed_on is not None and passed_on != portable(whole, guesses=False)
            needed = plan.k if may_miss and not self.is_metered else 1
            if is_sure or len(passing) >= needed:
                break
            guessed += passing
        found_keys = {candidate.passage.key for candidate in found}
        others = [candidate for candidate in guessed if candidate.passage.key not in found_keys]
        return [*found, *others]

    def _narrowings(self, plan: Plan) -> Iterator[tuple[Narrowing, bool]]:
        """Yield the filters to try in turn, each with whether it is sure to miss nothing."""
        whole = all_of(plan.filter, plan.where)
        filtering = self._traits.filtering
        if whole is None or filtering == "none":
            return
        if filtering == "whole":
            # Stores without ids get ours only afterwards.
            if plan.where and not fields_named(whole) & {"$id", "$document"}:
                yield Narrowing(whole, None), False  # if nothing is found, the model needs a hint
            if plan.filter:
                yield Narrowing(plan.filter, None), True
            return
        likely = portable(whole, guesses=True)
        sure = portable(whole, guesses=False) if filtering == "equalities" else None
        if likely != sure:
            yield Narrowing(whole, likely), False
        if sure is not None:
            yield Narrowing(whole, sure), True

    async def _until_enough(
        self, text: str, plan: Plan, narrowing: Narrowing | None, blocking: bool
    ) -> tuple[list[Candidate], bool]:
        """Ask for more until enough new results pass the filter, or no more can be had.

        Returns the last response, unfiltered, and whether the filter left too few of it. For a
        composite that is not metered, its results at the user's own size come first.
        """
        traits = self._traits
        whole = all_of(plan.filter, plan.where)
        size = self._first_size(plan)
        if self.is_metered:
            if whole is not None and narrowing is None:
                size = max(size, 2 * plan.limit)  # all of its budget at once
            size = min(size, _MOST_PAID_FOR * plan.k)
        earlier_count = 0
        is_cut_off = False
        while True:
            found = await self._ask(text, size, plan, narrowing, blocking)
            most = self._cap_for(plan).most
            if self.is_metered:
                most = min(most, _MOST_PAID_FOR * plan.k)
            wanted = [candidate for candidate in found if passes(whole, candidate.passage)]
            new = [candidate for candidate in wanted if _is_new(candidate, plan)]
            has_dropped = len(wanted) < len(found)
            is_enough = len(new) >= self._needed(plan, has_dropped=has_dropped)
            is_users_own = len(new) == len(found) and size == traits.size
            if is_enough or is_users_own or not found:
                break
            if not traits.can_widen or size >= most or (self.is_metered and has_dropped):
                asked = min(size, most) if traits.can_widen else traits.size or 0
                is_cut_off = has_dropped and (len(found) >= asked or traits.is_composite)
                break
            # A composite may give fewer than it was asked for, and more when asked again.
            is_spent = len(found) < size if traits.is_plain else len(found) <= earlier_count
            if is_spent:
                break
            size = most if self.is_metered else 4 * size
            earlier_count = len(found)
        if len(new) < len(wanted) and not traits.can_widen and not self._has_warned:
            self._has_warned = True
            warnings.warn(_NOTHING_NEW.format(self.name), stacklevel=2)
        if traits.is_composite and not self.is_metered and traits.size and size != traits.size:
            # A longer list may start with other results, so the user's own list goes first.
            own = await self._ask(text, traits.size, plan, narrowing, blocking)
            by_key = {candidate.passage.key: candidate for candidate in [*own, *found]}
            found = list(by_key.values())
        return found, is_cut_off

    def _cap_for(self, plan: Plan) -> Cap:
        """Return the cap that the job learns, as a wrapper may be built anew for each search."""
        cap: Cap = plan.job_cache.setdefault(("cap", self._cap.max_fetch), self._cap)
        return cap

    def _needed(self, plan: Plan, *, has_dropped: bool) -> int:
        """Return how many new results are enough. `has_dropped` is whether the filter took any."""
        if has_dropped:
            return plan.limit
        return 1 if self.is_metered else plan.k

    def _first_size(self, plan: Plan) -> int:
        """Return how many results to ask for at first, with room for those that are withheld."""
        seen = len(plan.withheld)
        limit = plan.limit
        if not self.is_metered:
            return limit + seen
        # Room for the usual share of repeats, or to get past the most that one response has had.
        usual_repeats = min(seen, math.ceil(3 * limit / 5))
        responses = plan.job_cache.get("responses", ())
        most_repeats = max((len(keys & plan.withheld) for keys in responses), default=0)
        past_the_most = most_repeats + max(1, round(0.4 * limit))
        return max(limit + usual_repeats, past_the_most)

    async def _ask(
        self, text: str, size: int, plan: Plan, narrowing: Narrowing | None, blocking: bool
    ) -> list[Candidate]:
        """Return the store's results as candidates, or this call's earlier ones if those serve."""
        traits = self._traits

        async def ask(count: int) -> Sequence[Found]:
            wanted = count if traits.can_widen and count != traits.size else None
            return await self._store.ask(text, wanted, plan, narrowing, blocking=blocking)

        slot = (text, narrowing)
        known_size, known, requests = plan.responses.get(slot, (0, None, 0))
        # A paid response is used again for as long as anything in it is new.
        is_fresh = known and any(_is_new(candidate, plan) for candidate in known)
        spares_money = self.is_metered and (is_fresh or requests >= _MOST_PAID_REQUESTS)
        if known is not None and (known_size == size or spares_money):
            return list(known)
        if traits.can_widen:
            found = await self._cap_for(plan).ask_within(size, traits.size or plan.k, ask)
        else:
            found = await ask(size)
        candidates = self._identifier.candidates(found, by_url=traits.is_metered)
        plan.responses[slot] = (size, candidates, requests + 1)
        return list(candidates)


def _with_ranks(
    for_query: Sequence[Candidate], for_question: Sequence[Candidate], *, takes_additions: bool
) -> list[Candidate]:
    """Return the query's results, each with its rank for the query and for the question.

    With `takes_additions`, the question's other results follow, unless the query found nothing.
    """
    found = list(for_query)
    scores = {candidate.passage.key: {"rank": float(rank)} for rank, candidate in enumerate(found)}
    for rank, candidate in enumerate(for_question):
        key = candidate.passage.key
        if key in scores:
            scores[key]["question_rank"] = rank
        elif takes_additions and found:
            found.append(candidate)
            scores[key] = {"question_rank": rank}
    return [replace(candidate, scores=scores[candidate.passage.key]) for candidate in found]


def _within_filter(found: Sequence[Candidate], plan: Plan) -> list[Candidate]:
    """Return the candidates that pass the plan's filter. Its `where` is not checked."""
    return [candidate for candidate in found if matches(plan.filter, candidate.passage.metadata)]


def _is_new(candidate: Candidate, plan: Plan) -> bool:
    """Return whether the plan withholds neither this text nor any text of the candidate's id."""
    key = candidate.passage.key
    return key not in plan.withheld and (key[0], "") not in plan.withheld


_prepared: ContextVar[tuple[str, Vectors | None]] = ContextVar("iter_query", default=("", None))


@contextmanager
def prepared_query(text: str, vector: Vectors | None) -> Iterator[None]:
    """Hand a query's vector, which holds its history, to our embeddings inside the store."""
    token = _prepared.set((text, vector))
    try:
        yield
    finally:
        _prepared.reset(token)


def prepared_vector(text: str) -> list[float] | None:
    """Return the vector that `prepared_query` holds for this text, or None if it holds none."""
    query, vector = _prepared.get()
    return None if vector is None or query != text else list(vector.tolist())
