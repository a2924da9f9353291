"""`remember`, for a search function, a client's method or a LlamaIndex tool."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar, Unpack, cast

from llama_index.core.tools import BaseTool, FunctionTool

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_K
from iter_plugins.llama_index.retriever import IterRetriever, RetrieverOptions
from iter_plugins.remembering import Remembered, source_for
from iter_plugins.sources.functions import name_of

_Search = TypeVar("_Search")


def remember(
    function: _Search,
    *,
    search_kwargs: Mapping[str, Any] | None = None,
    max_fetch: int = MAX_K,
    k: int | None = None,
    metered: bool = True,
    **options: Unpack[RetrieverOptions],
) -> _Search:
    """The function or tool, with the same signature and return shape, and new results for repeats.

    It takes a query or a list of queries, and returns a list of results or a response that holds
    one. The options are those of `IterRetriever.wrap`.
    """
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
        return cast(_Search, remembered)
    tool = FunctionTool(remembered, function.metadata, partial_params=function.partial_params)
    for name in ("_callback", "_async_callback"):
        setattr(tool, name, getattr(function, name))
    return cast(_Search, tool)
