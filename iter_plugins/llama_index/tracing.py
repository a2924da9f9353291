"""Showing a search, and the history that it used, to the developer's own tracer."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from llama_index.core.callbacks import CallbackManager, CBEventType, EventPayload
from llama_index.core.instrumentation.events.retrieval import RetrievalEndEvent, RetrievalStartEvent
from llama_index_instrumentation import get_dispatcher

from iter_plugins.system.blocking import run_blocking

Trace = dict[str, Any]
Work = Callable[[], Coroutine[Any, Any, Trace]]

_dispatcher = get_dispatcher(__name__)


class History:
    """Runs a search in a span named after this class, which encloses a wrapped store's own spans.

    The span's output is what `CallContext.trace_of` returns.
    """

    def __init__(self, work: Work) -> None:
        self._work = work

    @_dispatcher.span
    def search(self, query: str) -> Trace:
        """Run the work and return its trace. `query` is there only for the span to show."""
        return run_blocking(self._work())

    @_dispatcher.span
    async def asearch(self, query: str) -> Trace:
        """Run the work as `search` does, asynchronously."""
        return await self._work()


async def in_a_span(query: str, work: Work, *, blocking: bool) -> None:
    """Run `work` inside a `History.search` or `History.asearch` span for the query."""
    if blocking:
        History(work).search(query)
    else:
        await History(work).asearch(query)


@contextmanager
def retrieval(callbacks: CallbackManager, query: str) -> Iterator[list[Any]]:
    """Report the block to tracers as a retrieval, as `RetrieverTool` would.

    It yields a list, to which the caller adds the nodes that were found.
    """
    _dispatcher.event(RetrievalStartEvent(str_or_query_bundle=query))
    with callbacks.event(CBEventType.RETRIEVE, {EventPayload.QUERY_STR: query}) as event:
        nodes: list[Any] = []
        yield nodes
        event.on_end({EventPayload.NODES: nodes})
    _dispatcher.event(RetrievalEndEvent(str_or_query_bundle=query, nodes=nodes))
