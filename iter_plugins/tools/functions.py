"""The two tools as plain typed functions, which agent SDKs turn into tools themselves."""

# No postponed annotations here: the SDKs read the functions' signatures.

from collections.abc import Callable
from typing import Any

from iter_plugins.history.context import CallContext
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.arguments import Docid, JumpQuery, Page, Query
from iter_plugins.tools.toolset import Toolset


def plain_functions(
    tools: Toolset,
    pipeline: Pipeline,
    next_call: Callable[[], CallContext],
    k: Callable[[], int],
    *,
    asynchronous: bool,
) -> list[Callable[..., Any]]:
    async def asearch(query: Query) -> str:
        arguments = {"query": query}
        call = tools.search(pipeline, next_call(), arguments, k(), blocking=not asynchronous)
        return (await call).text

    async def aread(docid: Docid, page: Page = None, query: JumpQuery = None) -> str:
        arguments = {"docid": docid, "page": page, "query": query}
        return (await tools.read(pipeline, next_call(), arguments, blocking=not asynchronous)).text

    def search(query: Query) -> str:
        return run_blocking(asearch(query))

    def read(docid: Docid, page: Page = None, query: JumpQuery = None) -> str:
        return run_blocking(aread(docid, page, query))

    functions: list[Callable[..., Any]] = [asearch, aread] if asynchronous else [search, read]
    labels = [
        (tools.search_name, tools.search_description),
        (tools.document_name, tools.document_description),
    ]
    for function, (name, description) in zip(functions, labels, strict=True):
        function.__name__, function.__qualname__, function.__doc__ = name, name, description
    return functions
