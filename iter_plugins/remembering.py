"""`remember`: a search function with its own signature and shape, and new results for repeats."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from iter_plugins.core.errors import InputError, IterError
from iter_plugins.core.limits import MAX_K, MAX_QUERY_CHARS
from iter_plugins.search.pipeline import Pipeline, SearchResult
from iter_plugins.sources.caps import ReturnedError, TextlessResultError
from iter_plugins.sources.functions import (
    SIZE_NAMES,
    found_nothing,
    holds_results,
    results_in,
    with_results,
)
from iter_plugins.sources.identity import Found
from iter_plugins.sources.narrowing import Narrowing
from iter_plugins.sources.provider import Plan
from iter_plugins.sources.wrapped import Store, StoreSource, Traits
from iter_plugins.system.blocking import run_blocking, side_by_side

SearchInRun = Callable[[Pipeline, str, int, Mapping[str, Any], bool], Awaitable[SearchResult]]
"""An adapter's search: with the pipeline, the query, k, the call's arguments and `blocking`."""

_QUERY_NAMES = ("query", "queries", "q", "search_query", "search_queries", "question", "keywords")
"""Parameter names that mark the query. If a function has none of them, its first is the query."""

_usual_sizes: dict[object, int] = {}
"""By a function's `code`, the most results that it has given where its caller named no number."""


class _IsAsyncError(IterError):
    """A plain function has returned something to await."""


class _UnchangedError(IterError):
    """The function returned an error, or found nothing when asked for more than usual."""

    def __init__(self, output: Any) -> None:
        self.output = output


def source_for(name: str, max_fetch: int, metered: bool) -> StoreSource:
    """Return a source that stands for the function in a retriever.

    Its store is only a placeholder: each call brings one of its own, with that call's arguments.
    """
    store = Store()
    store.traits = Traits(name)
    return StoreSource(store, max_fetch, metered)


@dataclass
class Remembered:
    """A search function whose calls go through the pipeline, and so use the run's history."""

    function: Callable[..., Any]
    pipeline: Pipeline
    search: SearchInRun
    k: int | None = None
    """Results per query. None means as many as the function gives."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for every call."""
    resized: tuple[int | None, Callable[[int], Callable[..., Any]]] | None = None
    """For a tool that keeps its size in a field: that size, and the function for another."""
    has_artifact: bool = False
    """Whether it is a tool's function that returns its content together with an artifact."""

    def __post_init__(self) -> None:
        """Find the query's parameter. Raise `InputError` if the function cannot be served."""
        self.name = self.pipeline.source.name
        if inspect.isclass(self.function) or inspect.isasyncgenfunction(self.function):
            raise InputError(
                f"remember cannot serve {self.name}. Give it the function or method that takes a "
                "query and returns a list of results."
            )
        self.signature = inspect.signature(self.function)
        names = [
            name
            for name, parameter in self.signature.parameters.items()
            if name not in ("self", "cls", *SIZE_NAMES)
            and parameter.kind is not parameter.VAR_KEYWORD
        ]
        if not names:
            raise InputError(
                f"{self.name} takes no query. Give remember the function inside it that does."
            )
        self.query_name = next((name for name in names if name in _QUERY_NAMES), names[0])

    @property
    def code(self) -> object:
        """What is the same for this function whenever it is wrapped anew, and for no other."""
        return self.name, getattr(inspect.unwrap(self.function), "__code__", None)

    @property
    def query_is_variadic(self) -> bool:
        """Whether the function takes its query as the first of its `*args`."""
        return self.signature.parameters[self.query_name].kind is inspect.Parameter.VAR_POSITIONAL

    def as_function(self) -> Callable[..., Any]:
        """Return the wrapper, with the function's own signature.

        It is a real function, so that it can be a method, a tool or another decorator's argument.
        If a plain function returns an awaitable, that is dropped, and the wrapper returns a
        coroutine that calls the function again.
        """

        @functools.wraps(self.function)
        async def asynchronous(*values: Any, **named: Any) -> Any:
            return await self._call(values, named, blocking=False)

        @functools.wraps(self.function)
        def synchronous(*values: Any, **named: Any) -> Any:
            try:
                return run_blocking(self._call(values, named, blocking=True))
            except _IsAsyncError:
                return asynchronous(*values, **named)

        return asynchronous if inspect.iscoroutinefunction(self.function) else synchronous

    async def _call(
        self, values: Sequence[Any], named: Mapping[str, Any], *, blocking: bool
    ) -> Any:
        """Search for each query of one call, and return the outputs joined into one.

        A call with a missing, blank or overlong query goes straight to the function.
        """
        bound = self.signature.bind(*values, **{**self.settings, **named})
        asked: Any = bound.arguments.get(self.query_name)
        if self.query_is_variadic:
            asked = asked[0] if asked else None
        is_listed = isinstance(asked, list | tuple)
        queries: list[Any] = list(asked) if is_listed else [asked]
        if asked is not None and not all(isinstance(query, str) for query in queries):
            raise InputError(
                f"{self.name} was given no text as {self.query_name!r}. Give remember the function "
                "that takes the query, or a list of queries."
            )
        if not queries or not all(map(_is_searchable, queries)):
            return await _result_of(self.function(*bound.args, **bound.kwargs), blocking)
        calls = [_Call(self, bound, query, is_listed) for query in queries]
        outputs = await side_by_side([call.output(blocking) for call in calls], blocking=blocking)
        if self.has_artifact:
            return tuple(functools.reduce(_joined, column) for column in zip(*outputs, strict=True))
        return functools.reduce(_joined, outputs)


class _Call(Store):
    """One query of one call, as the store that the pipeline asks."""

    def __init__(
        self, owner: Remembered, bound: inspect.BoundArguments, query: str, is_listed: bool
    ) -> None:
        """Work out the number of results that the call asks for, and whether it can be raised."""
        self._owner = owner
        self._bound = bound
        self._query = query
        self._is_listed = is_listed
        """Whether the caller passed a list of queries."""
        self._responses: dict[str, Any] = {}
        """What the function returned, by the text that it was asked for."""
        self._nothing_found: Exception | None = None
        """What the function raised to say that it found nothing."""
        self._items: dict[int, Any] = {}
        """Each result as it stood in its list, by the identity of its `original`."""
        self._artifact_entries: dict[int, Any] = {}
        """What a tool's artifact has for each result, by the result's identity."""
        parameters = owner.signature.parameters
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        self._arguments = defaults | dict(bound.arguments) | bound.kwargs
        self._size_name = next((name for name in SIZE_NAMES if name in self._arguments), None)
        size_of_tool = owner.resized[0] if owner.resized else None
        size = self._arguments.get(self._size_name or "", size_of_tool)
        self._size = size if type(size) is int and size > 0 else None
        self._can_widen = bool(self._size_name or owner.resized)
        self.traits = Traits(
            owner.name, self._size, can_widen=self._can_widen and self._size is not None
        )

    async def output(self, blocking: bool) -> Any:
        """Search in the run, and return the function's response with our choice of results in it.

        If nothing is new, those are the repeats. A response that is an error, or says that nothing
        was found, is returned or raised unchanged. Only the second counts as a search.
        """
        owner = self._owner
        source = owner.pipeline.source
        assert isinstance(source, StoreSource)
        usual_size = _usual_sizes.get(owner.code) if self._size is None else None
        if usual_size and self._can_widen:
            self.traits = replace(self.traits, size=usual_size, can_widen=True)
        elif owner.k and self._can_widen:
            self.traits = replace(self.traits, can_widen=True)
        pipeline = replace(owner.pipeline, source=source.through(self))
        k = min(owner.k or self.traits.size or MAX_K, MAX_K)
        try:
            result = await owner.search(pipeline, self._query.strip(), k, self._arguments, blocking)
        except _UnchangedError as unchanged:
            return unchanged.output
        if self._nothing_found and not self._responses:
            raise self._nothing_found
        first_response = next(iter(self._responses.values()))
        response = self._responses.get(self._query.strip(), first_response)
        items = [self._items[id(hit.original)] for hit in result.hits]
        return self._with_results(response, items)

    async def ask(
        self,
        text: str,
        size: int | None,
        plan: Plan,
        narrowing: Narrowing | None,
        *,
        blocking: bool,
    ) -> Sequence[Found]:
        """Call the function and return its results. Keep the response, to rebuild it later.

        Where no size was named but one can be, their number is noted in `_usual_sizes`.
        """
        # The function gets its caller's query as it was written, with any white space round it.
        query = self._query if text == self._query.strip() else text
        try:
            response = await _result_of(self._invoke(query, size), blocking)
        except Exception as error:
            if size is not None or not found_nothing(str(error)):
                raise
            self._nothing_found = error
            return []
        if inspect.isgenerator(response):
            response = list(response)
        found = self._results_in(response)
        if size is not None and not found and _is_prose(self._own_part(response)):
            raise _UnchangedError(response)  # so that the caller's own size is tried
        if self._owner.has_artifact:
            self._note_artifact(found, response[1], is_filtered=plan.filter is not None)
        if size is None and self._size is None and self._can_widen:
            code = self._owner.code
            _usual_sizes[code] = max(_usual_sizes.get(code, 0), len(found))
        self._responses[text] = response
        self._items |= {id(result.original): result.item for result in found}
        return found

    def _note_artifact(self, found: Sequence[Found], artifact: Any, *, is_filtered: bool) -> None:
        """Pair each result with its entry in a tool's artifact, if that has one for each.

        Raises InputError if it has not, and so could keep what a filter hides.
        """
        entries = []
        with suppress(IterError):
            entries = [result.item for result in results_in(artifact, "")]
        if len(entries) == len(found):
            pairs = zip(found, entries, strict=True)
            self._artifact_entries |= {id(result.item): entry for result, entry in pairs}
        elif is_filtered and artifact:
            raise _cannot_serve(self._owner.name, "an artifact that a filter must hold for")

    def _invoke(self, text: str, size: int | None) -> Any:
        """Call the function with the caller's arguments, but with this query and size.

        A size of None leaves the number of results as the caller set it.
        """
        owner = self._owner
        bound = owner.signature.bind(*self._bound.args, **self._bound.kwargs)
        given = bound.arguments[owner.query_name]
        if owner.query_is_variadic:
            bound.arguments[owner.query_name] = ([text] if self._is_listed else text, *given[1:])
        else:
            bound.arguments[owner.query_name] = type(given)([text]) if self._is_listed else text
        if size is None:
            return owner.function(*bound.args, **bound.kwargs)
        if self._size_name is None:
            assert owner.resized is not None
            _, function_for_size = owner.resized
            return function_for_size(size)(*bound.args, **bound.kwargs)
        if self._size_name in owner.signature.parameters:
            bound.arguments[self._size_name] = size
            return owner.function(*bound.args, **bound.kwargs)
        return owner.function(*bound.args, **bound.kwargs | {self._size_name: size})

    def _results_in(self, response: Any) -> list[Found]:
        """Return the results in a response.

        Raises:
            _UnchangedError: If the response is an error.
            InputError: If its results cannot be told apart.
        """
        name = self._owner.name
        inner = self._own_part(response)
        try:
            found = results_in(inner, name)
        except TextlessResultError as error:
            raise _cannot_serve(name, "results that have no text") from error
        except ReturnedError:
            raise _UnchangedError(response) from None
        except IterError as error:
            raise _cannot_serve(name, "no list of results") from error
        if _is_prose(inner):
            if found_nothing(inner) or not inner.strip():
                return []
            raise _cannot_serve(name, "one formatted string")
        if isinstance(inner, str) and [result.item for result in found] == [inner]:
            raise _cannot_serve(name, "one formatted string")
        return found

    def _own_part(self, response: Any) -> Any:
        """Return the part of the response that holds this query's results.

        A function of several queries may return a response for each, in a list or by query. Of a
        content with an artifact, it is the content.
        """
        if self._owner.has_artifact:
            return response[0]
        if self._is_listed and isinstance(response, list | tuple) and len(response) == 1:
            return response[0] if holds_results(response[0]) else response
        if self._is_listed and isinstance(response, Mapping) and list(response) == [self._query]:
            return response[self._query]
        return response

    def _with_results(self, response: Any, items: Sequence[Any]) -> Any:
        """Return a response of the same shape, with `items` in place of its results.

        So are the entries of a tool's artifact, if it has one for each result.
        """
        inner = self._own_part(response)
        if _is_prose(inner):  # it says in its own words that it found nothing
            return response
        changed = with_results(inner, items)
        if inner is response:
            return changed
        if self._owner.has_artifact:
            if not self._artifact_entries:
                return changed, response[1]
            entries = [self._artifact_entries[id(item)] for item in items]
            return changed, with_results(response[1], entries)
        if isinstance(response, Mapping):
            return {self._query: changed}
        return type(response)([changed])


def _is_prose(output: Any) -> bool:
    """Return whether the output is text that is not JSON."""
    return isinstance(output, str) and not output.lstrip().startswith(("[", "{"))


def _is_searchable(query: str | None) -> bool:
    """Return whether the query is neither missing, blank nor too long."""
    return bool(query and query.strip() and len(query) <= MAX_QUERY_CHARS)


async def _result_of(output: Any, blocking: bool) -> Any:
    """Return the output, awaited if it is awaitable.

    A blocking call closes an awaitable instead, and raises `_IsAsyncError`.
    """
    if not inspect.isawaitable(output):
        return output
    if blocking:
        getattr(output, "close", lambda: None)()
        raise _IsAsyncError
    return await output


def _joined(first: Any, second: Any) -> Any:
    """Return the outputs for two queries as the function would have returned them together.

    Of two values that cannot be joined, such as plain texts, only the first is kept.
    """
    if isinstance(second, str) and found_nothing(second):
        return first
    if isinstance(first, str) and found_nothing(first):
        return second
    if isinstance(first, str) and isinstance(second, str) and not _is_prose(first):
        return json.dumps(_joined(json.loads(first), json.loads(second)), ensure_ascii=False)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return type(first)([*first, *second])
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        both = {key: _joined(first[key], second[key]) for key in first if key in second}
        return {**first, **second, **both}
    if holds_results(first) and holds_results(second):
        items = [result.item for output in (first, second) for result in results_in(output, "")]
        return with_results(first, items)
    return first


def _cannot_serve(name: str, what: str) -> InputError:
    """Return the error for a function that returned `what` in place of separate results."""
    return InputError(
        f"{name} returned {what}, in which remember cannot tell the results apart. Give remember "
        "the search that it calls inside, such as client.search, which returns a list of "
        "documents, or of dicts with text or content. Give a retriever to IterRetriever.wrap."
    )
