"""`remember`, for a search function, a client's method or a LangChain tool."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, Unpack, overload

from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool, StructuredTool, Tool

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_K
from iter_plugins.langchain.retriever import IterRetriever, RetrieverOptions
from iter_plugins.remembering import Remembered, source_for
from iter_plugins.sources.functions import SIZE_NAMES, name_of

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
        function: A function, a client's method or a LangChain tool. It takes a query or a list of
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
    is_tool = isinstance(function, BaseTool)
    if not is_tool and (isinstance(function, Runnable) or not callable(function)):
        raise InputError(
            f"remember takes a search function or tool, not {type(function).__name__}. Give a "
            "retriever or a vector store to IterRetriever.wrap."
        )
    name = function.name if isinstance(function, BaseTool) else name_of(function)
    options.setdefault("name", name)
    retriever = IterRetriever(source_for(name, max_fetch, metered), **options)
    remembered = functools.partial(
        Remembered,
        pipeline=retriever.pipeline,
        search=retriever.search_in_run,
        k=k,
        settings=search_kwargs or {},
    )
    if isinstance(function, BaseTool):
        return _remembering_tool(function, remembered)
    return remembered(function).as_function()


def _remembering_tool(tool: BaseTool, remembered: Callable[..., Remembered]) -> BaseTool:
    """Return a copy of the tool whose sync and async functions go through `remembered`."""
    has_artifact = tool.response_format == "content_and_artifact"
    if isinstance(tool, StructuredTool | Tool):
        functions = {name: getattr(tool, name) for name in ("func", "coroutine")}
        changes = {
            name: remembered(function, has_artifact=has_artifact).as_function()
            for name, function in functions.items()
            if function is not None
        }
        return tool.model_copy(update=changes)
    return _with_remembering_methods(tool, remembered, has_artifact)


def _with_remembering_methods(
    tool: BaseTool, remembered: Callable[..., Remembered], has_artifact: bool
) -> BaseTool:
    """Return a copy of a tool of its own class, with `_run` and `_arun` wrapped."""
    twin = tool.model_copy()
    size_name = next((name for name in SIZE_NAMES if name in vars(tool)), None)
    for method in ("_run", "_arun"):
        if getattr(type(tool), method) is getattr(BaseTool, method):
            continue  # the usual async form calls the sync one

        def with_size(size: int, method: str = method) -> Any:
            return getattr(tool.model_copy(update={str(size_name): size}), method)

        resized = (getattr(tool, size_name), with_size) if size_name else None
        function = remembered(getattr(tool, method), resized=resized, has_artifact=has_artifact)
        object.__setattr__(twin, method, function.as_function())
    return twin
