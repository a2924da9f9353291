"""The LangChain retriever."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

from langchain_core.callbacks import BaseRunManager
from langchain_core.documents import Document
from langchain_core.messages import BaseMessage
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableConfig, RunnableSerializable
from langchain_core.runnables.config import ensure_config
from langchain_core.runnables.configurable import RunnableConfigurableFields
from langchain_core.runnables.utils import (
    AnyConfigurableField,
    ConfigurableField,
    ConfigurableFieldSingleOption,
)
from langchain_core.tools import BaseTool
from langchain_core.vectorstores import VectorStore
from pydantic import PrivateAttr

from iter_plugins.core.filters import FilterSpec
from iter_plugins.core.limits import MAX_K, USUAL_K
from iter_plugins.core.passages import checked_query
from iter_plugins.encoders.loading import Model
from iter_plugins.finished import Outcome, ReadsFinishedRuns
from iter_plugins.history.reader import Tracker, VisitTools
from iter_plugins.index.index import Index
from iter_plugins.index.opening import open_or_create
from iter_plugins.langchain.configs import ambient_config
from iter_plugins.langchain.context import NO_RUN, ambient_context, call_context
from iter_plugins.langchain.handler import register
from iter_plugins.langchain.messages import document_of, outcome_of, passage_of
from iter_plugins.langchain.stores import RunnableStore, store_for
from iter_plugins.langchain.tools import make_tool
from iter_plugins.langchain.tracing import add_metadata, retrieval
from iter_plugins.search.access import FilterFunction
from iter_plugins.search.pipeline import Pipeline, SearchResult
from iter_plugins.searcher import Searcher, SearchOptions
from iter_plugins.session import Session
from iter_plugins.sources.base import Source
from iter_plugins.sources.provider import Provider
from iter_plugins.sources.wrapped import Store, StoreSource
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.toolset import ToolList, ToolOptions, Toolset


class RetrieverOptions(SearchOptions, total=False):
    """The options of `IterRetriever`, `wrap` and `from_documents`."""

    filter: FilterSpec | FilterFunction
    """A metadata filter for every search and visit, or a function from a call's config to one."""
    question: Callable[[Sequence[BaseMessage]], str] | None
    """Picks the main question from the messages. By default it is the user's latest."""
    visit_tools: VisitTools
    """Your own tools that open a passage: their names, or each name with its id's argument."""
    auto_attach: bool
    """False attaches nothing; pass `IterCallbackHandler()` in `callbacks` instead."""
    name: str | None
    """The retriever's name in traces."""
    tags: list[str] | None
    """LangChain's tags for each search."""
    metadata: dict[str, Any] | None
    """LangChain's metadata for each search."""


class IterRetriever(BaseRetriever, ReadsFinishedRuns):
    """A retriever that learns the history of the agent run it is called in.

    Args:
        index: The index to search, or a `Source` of your own.
        k: Documents per search. `invoke(query, k=...)` sets it for one call.
        **options: See `RetrieverOptions`.
    """

    k: int = USUAL_K
    _searcher: Searcher = PrivateAttr()
    _tracker: Tracker = PrivateAttr()
    _store: Store | None = PrivateAttr(None)
    _follows_config: bool = PrivateAttr(False)

    def __init__(
        self,
        index: Index | Source | Provider,
        k: int = USUAL_K,
        **options: Unpack[RetrieverOptions],
    ) -> None:
        rest: dict[str, Any] = dict(options)
        inherited = {key: rest.pop(key) for key in BaseRetriever.model_fields if key in rest}
        tracking = [rest.pop("visit_tools", ()), rest.pop("question", None)]
        auto_attach = rest.pop("auto_attach", True)
        rule = rest.pop("filter", None)
        searcher = Searcher(index, k, **rest).narrowed(rule, is_own=True)
        super().__init__(**inherited)
        self.k, self._searcher = k, searcher
        self._tracker = searcher.tracker(*tracking)
        self._tracker.auto_attach = auto_attach
        register(self._tracker)

    @classmethod
    def from_documents(
        cls,
        documents: Iterable[Document],
        *,
        path: str | os.PathLike[str] | None = None,
        model: Model = "auto",
        split: bool | None = None,
        k: int = USUAL_K,
        **options: Unpack[RetrieverOptions],
    ) -> Self:
        """Index documents, and return a retriever of them.

        Args:
            path: The index's folder, which may hold an index already. By default, a temporary one.
            model: The encoder of a new index: a hub id, a folder or an `EmbeddingServer`.
            split: Whether to split long documents. By default, only those without an id are.
        """
        with open_or_create(path, model, language=options.get("language")) as index:
            retriever = cls(index, k, **options)
            index.add([passage_of(d) for d in documents if d.page_content.strip()], split=split)
        return retriever

    @classmethod
    def wrap(
        cls,
        store: VectorStore | Runnable[Any, Any] | Callable[..., Any],
        *,
        search_kwargs: Mapping[str, Any] | None = None,
        max_fetch: int = MAX_K,
        k: int | None = None,
        metered: bool | None = None,
        **options: Unpack[RetrieverOptions],
    ) -> Self:
        """Add history to a retriever, a vector store, a search tool or a function.

        Args:
            search_kwargs: Passed to the store on every search, such as a filter in its own syntax.
            max_fetch: The most results that the store is ever asked for.
            k: By default, the wrapped retriever's, or 10 for a bare vector store.
            metered: Whether each result may cost money, so that few more than k are asked for.
                By default, all but vector stores and search engines may.
        """
        adapter = store_for(store, search_kwargs or {})
        source = StoreSource(adapter, max_fetch, metered)
        is_bare = isinstance(store, VectorStore) and "k" not in (search_kwargs or {})
        wrapped = cls(source, (USUAL_K if is_bare else source.own_k) if k is None else k, **options)
        wrapped._store, wrapped._follows_config = adapter, k is None
        return wrapped

    @property
    def index(self) -> Index | None:
        """None over a wrapped store."""
        return self._searcher.index

    def with_filter(self, filter: FilterSpec | FilterFunction) -> Self:
        """A cheap copy that holds a further filter itself, in any chain, thread or task."""
        bound: Self = self.model_copy()
        bound._searcher = self._searcher.narrowed(filter)
        return bound

    def session(
        self, question: str, *, filter: FilterSpec = None, conversation: Sequence[Any] | None = None
    ) -> Session:
        """For code that no hook can see: every search in the `with` block is part of one run."""
        outer = ambient_context(self._searcher.pipeline).within(filter)
        return self._searcher.start_session(question, outer, lambda: self.k, conversation)

    def get_tools(self, **options: Unpack[ToolOptions]) -> list[BaseTool]:
        """`search`, `get_document` and, if asked for, `find`. See `ToolOptions`."""
        tools = Toolset(self._searcher.pipeline, **options)
        return ToolList(make_tool(one, tools, self._tracker, self, lambda: self.k) for one in tools)

    def configurable_fields(
        self, **kwargs: AnyConfigurableField
    ) -> RunnableSerializable[str, list[Document]]:
        """Let a run's config set `k`."""
        super().configurable_fields(**kwargs)  # checks the names
        return ConfigurableCopies(default=self, fields=kwargs)

    # BaseRetriever keeps the config to itself, and the run's question and filter are in it.
    def invoke(self, input: str, config: RunnableConfig | None = None, **kw: Any) -> list[Document]:
        """Search. `k=` and `filter=` apply to this call, and a wrapped store gets the rest."""
        return super().invoke(input, config, passed=config or {}, **kw)

    async def ainvoke(
        self, input: str, config: RunnableConfig | None = None, **kw: Any
    ) -> list[Document]:
        """As `invoke`. If it is cancelled, its hits do not count as given."""
        return await super().ainvoke(input, config, passed=config or {}, **kw)

    @property
    def pipeline(self) -> Pipeline:
        """For `remember`, and no part of the public API."""
        return self._searcher.pipeline

    async def search_in_run(
        self, pipeline: Pipeline, query: str, k: int, arguments: Mapping[str, Any], blocking: bool
    ) -> SearchResult:
        """For `remember`: one search, in the run of the function's config or of its caller."""
        config = arguments.get("config")
        passed: Any = config if isinstance(config, dict) and "callbacks" in config else {}
        callbacks = (ambient_config() or passed).get("callbacks")
        async with retrieval(self, callbacks, query, blocking) as traced:
            with call_context(
                pipeline, self._tracker, traced.manager, ambient_config() or passed, query
            ) as (context, _):
                if not context.run.id:
                    pipeline.warn_once(NO_RUN)
                result = await pipeline.search(context, query, k, blocking=blocking)
            add_metadata(traced.manager, context.trace_of([result.as_search(query, 0)]))
            traced.documents = [document_of(hit) for hit in result.hits_or_repeats]
        return result

    def _outcome(self, result: Any) -> Outcome:
        return outcome_of(result)

    def _get_relevant_documents(
        self, query: str, *, run_manager: BaseRunManager, **kwargs: Any
    ) -> list[Document]:
        return run_blocking(self._search(query, run_manager, blocking=True, **kwargs))

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: BaseRunManager, **kwargs: Any
    ) -> list[Document]:
        return await self._search(query, run_manager, blocking=False, **kwargs)

    async def _search(
        self,
        query: str,
        manager: BaseRunManager,
        *,
        blocking: bool,
        passed: RunnableConfig | None = None,
        k: int | None = None,
        filter: Any = None,
        verbose: bool = False,
        **arguments: Any,
    ) -> list[Document]:
        pipeline, query, store = self._searcher.pipeline, checked_query(query), self._store
        if arguments and store is None:
            raise TypeError(f"A search takes k= and filter=, not {', '.join(arguments)}.")
        if filter is not None and store is not None:
            filter, theirs = store.divided(filter)
            arguments |= theirs
        with call_context(pipeline, self._tracker, manager, passed or {}, query) as (context, _):
            if k is None and self._follows_config and isinstance(store, RunnableStore):
                k = store.size_now()
            context = replace(context.within(filter), arguments=arguments or None)
            result = await pipeline.search(
                context, query, self.k if k is None else k, blocking=blocking
            )
        add_metadata(manager, context.trace_of([result.as_search(query, 0)]))
        return [document_of(hit, pipeline.profile.is_off) for hit in result.hits_or_repeats]


class ConfigurableCopies(RunnableConfigurableFields[str, list[Document]]):
    """LangChain calls the constructor again for each run; this copies, and so keeps the history."""

    def _prepare(
        self, config: RunnableConfig | None = None
    ) -> tuple[Runnable[str, list[Document]], RunnableConfig]:
        full = ensure_config(config)
        given, changes = full["configurable"], dict[str, Any]()
        for name, spec in self.fields.items():
            if isinstance(spec, ConfigurableField):
                changes |= {name: given[spec.id]} if spec.id in given else {}
            elif isinstance(spec, ConfigurableFieldSingleOption):
                changes[name] = spec.options[given.get(spec.id) or spec.default]
            else:
                changes[name] = [spec.options[one] for one in given.get(spec.id, spec.default)]
        return self.default.model_copy(update=changes), full
