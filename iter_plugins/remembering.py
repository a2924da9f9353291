"""`remember`: a search function with its own signature and shape, and new results for repeats."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from iter_plugins.core.errors import InputError, IterError
from iter_plugins.core.limits import MAX_K, MAX_QUERY_CHARS
from iter_plugins.search.pipeline import Pipeline, SearchResult
from iter_plugins.sources.caps import ReturnedError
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


class _IsAsyncError(IterError):
    """A plain function has returned something to await."""


class _UnchangedError(IterError):
    """The function answered with an error or a message, which its caller knows how to read."""

    def __init__(self, output: Any) -> None:
        self.output = output


def source_for(name: str, max_fetch: int, metered: bool) -> StoreSource:
    """Stands for the function in a retriever. Each call then brings its own arguments."""
    store = Store()
    store.traits = Traits(name)
    return StoreSource(store, max_fetch, metered)


@dataclass
class Remembered:
    function: Callable[..., Any]
    pipeline: Pipeline
    search: SearchInRun
    k: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for every call."""
    resized: tuple[int | None, Callable[[int], Callable[..., Any]]] | None = None
    """For a tool that keeps its size in a field: that size, and the function for another."""

    has_artifact: bool = False
    """It is a tool's function, which returns its content together with an artifact."""

    def __post_init__(self) -> None:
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

    def as_function(self) -> Callable[..., Any]:
        """A real function, so that it can be a method, a tool or another decorator's argument."""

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
        bound = self.signature.bind(*values, **{**self.settings, **named})
        asked = bound.arguments.get(self.query_name)
        if self.signature.parameters[self.query_name].kind is inspect.Parameter.VAR_POSITIONAL:
            asked = asked[0] if asked else None
        queries: list[Any] = list(asked) if isinstance(asked, list | tuple) else [asked]
        if asked is not None and not all(isinstance(query, str) for query in queries):
            raise InputError(
                f"{self.name} was given no text as {self.query_name!r}. Give remember the function "
                "that takes the query, or a list of queries."
            )
        if not queries or not all(
            query and query.strip() and len(query) <= MAX_QUERY_CHARS for query in queries
        ):
            return await _result_of(self.function(*bound.args, **bound.kwargs), blocking)
        calls = [_Call(self, bound, query, isinstance(asked, list | tuple)) for query in queries]
        outputs = await side_by_side([call.output(blocking) for call in calls], blocking=blocking)
        return functools.reduce(_joined, outputs)


class _Call(Store):
    """One query of one call, as the store that the pipeline asks."""

    def __init__(
        self, owner: Remembered, bound: inspect.BoundArguments, query: str, is_listed: bool
    ) -> None:
        self._owner = owner
        self._bound = bound
        self._query = query
        self._is_listed = is_listed
        self._responses: dict[str, Any] = {}
        self._items: dict[int, Any] = {}
        """Each result as it stood in its list, by the identity of its `original`."""
        defaults = {name: one.default for name, one in owner.signature.parameters.items()}
        self._arguments = defaults | dict(bound.arguments) | bound.kwargs
        self._size_name = next((name for name in SIZE_NAMES if name in self._arguments), None)
        size = self._arguments.get(self._size_name or "", owner.resized and owner.resized[0])
        self._size = size if type(size) is int and size > 0 else None
        self._can_widen = bool(self._size_name or owner.resized)
        self.traits = Traits(owner.name, self._size, self._can_widen and self._size is not None)

    async def output(self, blocking: bool) -> Any:
        """What the function returns for the query, with our choice of results."""
        owner = self._owner
        source = owner.pipeline.source
        assert isinstance(source, StoreSource)
        usual_size = _usual_sizes.get(owner.name) if self._size is None else None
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
        response = self._responses.get(self._query.strip(), next(iter(self._responses.values())))
        items = [self._items[id(hit.original)] for hit in result.hits_or_repeats]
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
        response = await _result_of(
            self._invoke(self._query if text == self._query.strip() else text, size), blocking
        )
        response = list(response) if inspect.isgenerator(response) else response
        found = self._results_in(response)
        if size is None and self._size is None and self._can_widen:
            name = self._owner.name
            _usual_sizes[name] = max(_usual_sizes.get(name, 0), len(found))
        self._responses[text] = response
        self._items |= {id(one.original): one.item for one in found}
        return found

    def _invoke(self, text: str, size: int | None) -> Any:
        owner = self._owner
        bound = owner.signature.bind(*self._bound.args, **self._bound.kwargs)
        given = bound.arguments[owner.query_name]
        if owner.signature.parameters[owner.query_name].kind is inspect.Parameter.VAR_POSITIONAL:
            bound.arguments[owner.query_name] = ([text] if self._is_listed else text, *given[1:])
        else:
            bound.arguments[owner.query_name] = type(given)([text]) if self._is_listed else text
        if size is None:
            return owner.function(*bound.args, **bound.kwargs)
        if self._size_name is None:
            assert owner.resized is not None
            return owner.resized[1](size)(*bound.args, **bound.kwargs)
        if self._size_name in owner.signature.parameters:
            bound.arguments[self._size_name] = size
            return owner.function(*bound.args, **bound.kwargs)
        return owner.function(*bound.args, **bound.kwargs | {self._size_name: size})

    def _results_in(self, response: Any) -> list[Found]:
        name = self._owner.name
        inner = self._own_part(response)
        try:
            found = results_in(inner, name)
        except ReturnedError as error:
            if "failed: " in str(error):
                raise _UnchangedError(response) from None
            raise _cannot_serve(name, "results that have no text") from error
        except IterError as error:
            raise _cannot_serve(name, "no list of results") from error
        if isinstance(inner, str) and not inner.lstrip().startswith(("[", "{")):
            if found_nothing(inner) or not inner.strip():
                raise _UnchangedError(response)
            raise _cannot_serve(name, "one formatted string")
        if isinstance(inner, str) and [one.item for one in found] == [inner]:
            raise _cannot_serve(name, "one formatted string")
        return found

    def _own_part(self, response: Any) -> Any:
        """A function of several queries may return a response for each, in a list or by query."""
        if self._owner.has_artifact:
            return response[0]
        if self._is_listed and isinstance(response, list | tuple) and len(response) == 1:
            return response[0] if holds_results(response[0]) else response
        if self._is_listed and isinstance(response, Mapping) and list(response) == [self._query]:
            return response[self._query]
        return response

    def _with_results(self, response: Any, items: Sequence[Any]) -> Any:
        inner = self._own_part(response)
        changed = with_results(inner, items)
        if inner is response:
            return changed
        if self._owner.has_artifact:
            return changed, response[1]
        return (
            {self._query: changed} if isinstance(response, Mapping) else type(response)([changed])
        )


_usual_sizes: dict[str, int] = {}
"""How many results each function gives where its caller names no number."""


async def _result_of(output: Any, blocking: bool) -> Any:
    if not inspect.isawaitable(output):
        return output
    if blocking:
        getattr(output, "close", lambda: None)()
        raise _IsAsyncError
    return await output


def _joined(first: Any, second: Any) -> Any:
    """The outputs for two queries, as the function would have returned them together."""
    if isinstance(first, str) and isinstance(second, str) and first.lstrip()[:1] in ("[", "{"):
        return json.dumps(_joined(json.loads(first), json.loads(second)), ensure_ascii=False)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return type(first)([*first, *second])
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        both = {key: _joined(first[key], second[key]) for key in first if key in second}
        return {**first, **second, **both}
    if holds_results(first) and holds_results(second):
        items = [one.item for output in (first, second) for one in results_in(output, "")]
        return with_results(first, items)
    return first


def _cannot_serve(name: str, what: str) -> InputError:
    return InputError(
        f"{name} returned {what}, in which remember cannot tell the results apart. Give remember "
        "the search that it calls inside, such as client.search, which returns a list of "
        "documents, or of dicts with a URL and content. Give a retriever to IterRetriever.wrap."
    )
