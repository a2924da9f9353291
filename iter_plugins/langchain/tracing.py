"""Showing a search, and the history that it used, to the developer's own tracer."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager, CallbackManager
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever


@dataclass
class Retrieval:
    """A retriever's run that is being traced."""

    manager: Any
    """LangChain's run manager."""
    documents: list[Document] = field(default_factory=list)
    """The documents that tracers are shown at its end."""


@asynccontextmanager
async def retrieval(
    retriever: BaseRetriever, callbacks: Any, query: str, blocking: bool
) -> AsyncIterator[Retrieval]:
    """Report the block to tracers as a run of the retriever, as `retriever.invoke` would."""
    manager_class = CallbackManager if blocking else AsyncCallbackManager
    manager = manager_class.configure(
        callbacks, local_tags=retriever.tags, local_metadata=retriever.metadata
    )
    started = manager.on_retriever_start(None, query, name=retriever.get_name())
    run = Retrieval(await _result(started))
    try:
        yield run
    except Exception as error:
        await _result(run.manager.on_retriever_error(error))
        raise
    await _result(run.manager.on_retriever_end(run.documents))


def add_metadata(manager: Any, metadata: Mapping[str, Any]) -> None:
    """Add to a running retriever's metadata. Tracers keep a copy, which they read at its end."""
    manager.metadata.update(metadata)
    for handler in manager.handlers:
        run = getattr(handler, "run_map", {}).get(str(manager.run_id))
        if run is not None:
            run.extra.setdefault("metadata", {}).update(metadata)


async def _result(value: Any) -> Any:
    """Return the value, awaited if it is awaitable."""
    return await value if inspect.isawaitable(value) else value
