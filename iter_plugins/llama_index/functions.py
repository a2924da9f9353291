"""`remember`, for a search function, a client's method or a LlamaIndex tool."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, Unpack, overload

from llama_index.core.tools import BaseTool, FunctionTool

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_K
from iter_plugins.llama_index.retriever import IterRetriever, RetrieverOptions
from iter_plugins.remembering import Remembered, source_for
from iter_plugins.sources.functions import name_of

_Search = TypeVar("_Search")


@overload
def remember(
    function: _Search,
    *,
    search_kwargs: Mapping[str, Any] | None = ...,
    max_fetch: int = ...,
    k: int | None = ...,
    metered: bool = ...,
    **options: Unpack[RetrieverOptions],
) -> _Search: ...
@overload
def remember(
    *,
    search_kwargs: Mapping[str, Any] | None = ...,
    max_fetch: int = ...,
    k: int | None = ...,
    metered: bool = ...,
    **options: Unpack[RetrieverOptions],
) -> Callable[[_Search], _Search]: ...
def remember(
    function: Any = None,
    *,
    search_kwargs: Mapping[str, Any] | None = None,
    max_fetch: int = MAX_K,
    k: int | None = None,
    metered: bool = True,
    **options: Unpack[RetrieverOptions],
) -> Any:
    """Return the search function or tool with history, so that a repeated query gets new results.

    The signature and the shape of what it returns stay the same.

    Args:
        function: A function, a client's method or a `FunctionTool`. It takes a query or a list of
            queries, and returns a list of results or a response that holds one.
        search_kwargs: Arguments for every call. A call's own keyword arguments replace them.
        max_fetch: The most results that the function is ever asked for.
        k: Results per query. By default, as many as the function gives.
        metered: False if results cost nothing, so that many more than k may be asked for.
        **options: See `RetrieverOptions`.
    """
    if function is None:  # as in @remember(log="runs.jsonl")
        own: Any = {"search_kwargs": search_kwargs, "max_fetch": max_fetch, "metered": metered}
        return functools.partial(remember, k=k, **own, **options)
    inner = function.real_fn if isinstance(function, FunctionTool) else function
    if isinstance(inner, BaseTool) or not callable(inner):
        raise InputError(
            f"remember takes a search function or a FunctionTool, not {type(function).__name__}. "
            "Give a retriever or an index to IterRetriever.wrap."
        )
    retriever = IterRetriever(source_for(name_of(inner), max_fetch, metered), **options)
    remembered = Remembered(
        inner, retriever.pipeline, retriever.search_in_run, k, search_kwargs or {}
    ).as_function()
    if not isinstance(function, FunctionTool):
        return remembered
    tool = FunctionTool(remembered, function.metadata, partial_params=function.partial_params)
    for name in ("_callback", "_async_callback"):
        setattr(tool, name, getattr(function, name))
    return tool
