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
    """Its spans enclose a wrapped store's own. Their output is `CallContext.trace_of`'s."""

    def __init__(self, work: Work) -> None:
        self._work = work

    @_dispatcher.span
    def search(self, query: str) -> Trace:
        return run_blocking(self._work())

    @_dispatcher.span
    async def asearch(self, query: str) -> Trace:
        return await self._work()


async def in_a_span(query: str, work: Work, *, blocking: bool) -> None:
    if blocking:
        History(work).search(query)
    else:
        await History(work).asearch(query)


@contextmanager
def retrieval(callbacks: CallbackManager, query: str) -> Iterator[list[Any]]:
    """Tracers see a retrieval's start and end, as they would under RetrieverTool."""
    _dispatcher.event(RetrievalStartEvent(str_or_query_bundle=query))
    with callbacks.event(CBEventType.RETRIEVE, {EventPayload.QUERY_STR: query}) as event:
        yield (nodes := list[Any]())
        event.on_end({EventPayload.NODES: nodes})
    _dispatcher.event(RetrievalEndEvent(str_or_query_bundle=query, nodes=nodes))
