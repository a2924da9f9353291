"""A LangChain vector store, retriever, runnable or tool as a store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import Runnable
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.config import ensure_config
from langchain_core.runnables.configurable import DynamicRunnable
from langchain_core.tools import BaseTool, ToolException
from langchain_core.vectorstores import VectorStore, VectorStoreRetriever

from iter_plugins.core.errors import InputError
from iter_plugins.langchain import widening
from iter_plugins.langchain.embeddings import IterEmbeddings
from iter_plugins.langchain.store_filters import filtering_of
from iter_plugins.sources.functions import (
    SIZE_NAMES,
    FunctionStore,
    found_nothing,
    is_search_engine,
    results_in,
    subject_of,
)
from iter_plugins.sources.identity import Found
from iter_plugins.sources.narrowing import Narrowing
from iter_plugins.sources.provider import Plan
from iter_plugins.sources.wrapped import Filtering, Store, Traits, call_settings


def store_for(wrapped: object, search_kwargs: Mapping[str, Any]) -> Store:
    """Return the store that asks a LangChain vector store, a runnable or a function."""
    if isinstance(wrapped, VectorStore):
        return RunnableStore(wrapped.as_retriever(), search_kwargs)
    if isinstance(wrapped, Runnable):
        return RunnableStore(wrapped, search_kwargs)
    if callable(wrapped):
        return FunctionStore(wrapped, search_kwargs)
    raise InputError(
        "wrap takes a LangChain vector store, retriever or tool, or a function, not "
        f"{type(wrapped).__name__}."
    )


class RunnableStore(Store):
    """A LangChain retriever, tool or other runnable, as a store."""

    def __init__(self, runnable: Runnable[Any, Any], search_kwargs: Mapping[str, Any]) -> None:
        """Find the runnable's traits. Raise `InputError` if it would ignore a setting."""
        self._runnable = runnable
        self._settings = {
            name: value for name, value in search_kwargs.items() if name not in SIZE_NAMES
        }
        self._size = widening.size_in(search_kwargs)
        """The number of results that `search_kwargs` sets."""
        widening.adjusted(runnable, 1, self._settings, {})  # refuses what cannot be delivered
        self._own_size = widening.size_of(runnable)
        """The number of results that the runnable gives by itself."""
        self._is_configurable = widening.is_configurable(runnable)
        self.traits = self._find_traits()

    def _find_traits(self) -> Traits:
        """Return what can be told of the runnable without searching it."""
        runnable = self._runnable
        core = _unbound(runnable)
        name = type(runnable).__name__
        search_type = None
        is_plain = False
        encoder = None
        if isinstance(core, VectorStoreRetriever):
            store = core.vectorstore
            name = f"{type(store).__name__}:{getattr(store, 'collection_name', '')}"
            search_type = core.search_type
            is_plain = search_type != "mmr"
            if isinstance(store.embeddings, IterEmbeddings):
                encoder = store.embeddings.encoder
        is_metered = widening.is_metered(runnable)
        has_members = bool(widening.members_of(core))
        subject = ""
        if isinstance(core, BaseTool):
            name = core.name
            subject = subject_of(name, core.description)
        elif is_metered and not has_members:
            subject = subject_of(type(core).__name__.removesuffix("Retriever"), None)
        has_cutoff = "score_threshold" in {**getattr(core, "search_kwargs", {}), **self._settings}
        takes_additions = search_type in (None, "similarity") and not (
            has_cutoff or self._is_configurable or has_members
        )
        return Traits(
            name,
            size=self._size or self._own_size,
            can_widen=widening.can_widen(runnable),
            is_metered=is_metered,
            is_plain=is_plain,
            is_engine=search_type is None and is_search_engine(core),
            takes_additions=takes_additions,
            names_filter=widening.names_filter(runnable),
            filtering=_filtering(runnable),
            is_composite=hasattr(core, "retrievers") or hasattr(core, "base_retriever"),
            subject=subject,
            encoder=encoder,
        )

    def size_now(self) -> int | None:
        """Return the number of results that the run's config sets.

        It is None if that is the runnable's own number, or if `search_kwargs` sets one.
        """
        if self._size or not self._is_configurable:
            return None
        size = widening.size_of(self._runnable, ensure_config())
        return None if size == self._own_size else size

    async def ask(
        self,
        text: str,
        size: int | None,
        plan: Plan,
        narrowing: Narrowing | None,
        *,
        blocking: bool,
    ) -> Sequence[Found]:
        """Invoke the runnable, or a copy with this size and narrowing, and return its results.

        A tool's results are read from its artifact if it gives one.
        """
        runnable = self._runnable
        settings = call_settings(self._settings, plan)
        size = size or self._size or (self._own_size if self._is_configurable else None)
        if size or settings or narrowing or isinstance(_unbound(runnable), BaseTool):
            config = ensure_config()
            factor = 1.0
            if size:
                factor = size / (widening.size_of(runnable, config) or widening.ASSUMED_SIZE)
            runnable = widening.adjusted(runnable, factor, settings, config, narrowing)
        given = widening.tool_call(runnable, text, {}) if isinstance(runnable, BaseTool) else text
        try:
            output = runnable.invoke(given) if blocking else await runnable.ainvoke(given)
        except ToolException as error:  # some raise this when they find nothing
            output = str(error) if found_nothing(str(error)) else error
        if isinstance(output, ToolMessage):
            output = output.content if output.artifact in (None, {}) else output.artifact
        return results_in(output, self.traits.name)


def _unbound(runnable: Any) -> Any:
    """Return the runnable inside `with_config`, `bind`, `with_retry` and `configurable_fields`."""
    while isinstance(runnable, RunnableBindingBase | DynamicRunnable):
        [runnable] = widening.members_of(runnable)
    return runnable


def _filtering(runnable: Any) -> Filtering:
    """Return how far the runnable takes our filters.

    A composite is at best on trial, as it may add metadata to what its stores hold.
    """
    if not widening.is_configurable(runnable) and not widening.members_of(_unbound(runnable)):
        return filtering_of(_unbound(runnable))
    takes_any = any(filtering_of(leaf) != "none" for leaf in widening.leaves_of(runnable))
    return "on trial" if takes_any else "none"
