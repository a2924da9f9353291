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
from iter_plugins.langchain.configs import ambient_config
from iter_plugins.langchain.context import NO_RUN, ambient_context, call_context
from iter_plugins.langchain.handler import register
from iter_plugins.langchain.messages import document_of, outcome_of, passage_of
from iter_plugins.langchain.stores import RunnableStore, store_for
from iter_plugins.langchain.tools import make_tool
from iter_plugins.langchain.tracing import add_metadata, retrieval
from iter_plugins.search.access import FilterFunction
from iter_plugins.search.pipeline import Pipeline, SearchResult
from iter_plugins.searcher import Searcher, SearchOptions, retriever_of_passages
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
    """The number of documents per search."""
    _searcher: Searcher = PrivateAttr()
    _tracker: Tracker = PrivateAttr()
    _store: Store | None = PrivateAttr(None)
    _follows_config: bool = PrivateAttr(False)
    """Whether a run's config may set `k` through the wrapped retriever's configurable fields."""

    def __init__(
        self,
        index: Index | Source | Provider,
        k: int = USUAL_K,
        **options: Unpack[RetrieverOptions],
    ) -> None:
        """Build the searcher, and register with the handlers that follow this process's runs."""
        rest: dict[str, Any] = dict(options)
        inherited = {key: rest.pop(key) for key in BaseRetriever.model_fields if key in rest}
        visit_tools = rest.pop("visit_tools", ())
        choose_question = rest.pop("question", None)
        auto_attach = rest.pop("auto_attach", True)
        rule = rest.pop("filter", None)
        searcher = Searcher(index, k, **rest).narrowed(rule, is_own=True)
        super().__init__(**inherited)
        self.k = k
        self._searcher = searcher
        self._tracker = searcher.tracker(visit_tools, choose_question)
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
            documents: The documents to add. Those without text are left out.
            path: The index's folder, which may hold an index already. By default, a temporary one.
            model: The encoder of a new index: a hub id, a folder or an `EmbeddingServer`.
            split: Whether to split long documents. By default, only those without an id are.
            k: Documents per search.
            **options: See `RetrieverOptions`.
        """
        return retriever_of_passages(
            (passage_of(document) for document in documents if document.page_content.strip()),
            lambda index: cls(index, k, **options),
            path=path,
            model=model,
            language=options.get("language"),
            split=split,
        )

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
        """Return a retriever that adds history to a search of your own.

        Args:
            store: A retriever, a vector store, a search tool or a function.
            search_kwargs: Passed to the store on every search, such as a filter in its own syntax.
            max_fetch: The most results that the store is ever asked for.
            k: Documents per search. By default, the wrapped retriever's number, or 10 for a bare
                vector store.
            metered: Whether each result may cost money, so that few more than k are asked for.
                By default, all but vector stores and search engines may.
            **options: See `RetrieverOptions`.
        """
        adapter = store_for(store, search_kwargs or {})
        source = StoreSource(adapter, max_fetch, metered)
        is_bare = isinstance(store, VectorStore) and "k" not in (search_kwargs or {})
        default_k = USUAL_K if is_bare else source.own_k
        wrapped = cls(source, default_k if k is None else k, **options)
        wrapped._store = adapter
        wrapped._follows_config = k is None
        return wrapped

    @property
    def index(self) -> Index | None:
        """The index that is searched, or None over a wrapped store or a source of your own."""
        return self._searcher.index

    def with_filter(self, filter: FilterSpec | FilterFunction) -> Self:
        """Return a cheap copy that holds a further filter itself, in any chain, thread or task.

        Args:
            filter: A metadata filter, or a function from a call's config to one. It applies
                together with this retriever's own.
        """
        bound: Self = self.model_copy()
        bound._searcher = self._searcher.narrowed(filter)
        return bound

    def session(
        self, question: str, *, filter: FilterSpec = None, conversation: Sequence[Any] | None = None
    ) -> Session:
        """Start a run by hand, for code that no callback can see, and return its session.

        Every search in the session's `with` block is part of that run.

        Args:
            question: The main question, which the session's searches serve.
            filter: A metadata filter for every search and visit of the session.
            conversation: The chat's earlier messages, as `{"role": "user", "content": "..."}`.
        """
        outer = ambient_context(self._searcher.pipeline).within(filter)
        return self._searcher.start_session(question, outer, lambda: self.k, conversation)

    def get_tools(self, **options: Unpack[ToolOptions]) -> list[BaseTool]:
        """Return an agent's tools: `search`, `get_document` and, if asked for, `find`.

        Args:
            **options: The tools' names, limits and wording. See `ToolOptions`.
        """
        tools = Toolset(self._searcher.pipeline, **options)
        return ToolList(
            make_tool(tool, tools, self._tracker, self, lambda: self.k) for tool in tools
        )

    def configurable_fields(
        self, **kwargs: AnyConfigurableField
    ) -> RunnableSerializable[str, list[Document]]:
        """Return a runnable whose `k` a run's config can set, and which keeps the history.

        Args:
            **kwargs: A `ConfigurableField` for each field that a config may set.
        """
        super().configurable_fields(**kwargs)  # checks the names
        return ConfigurableCopies(default=self, fields=kwargs)

    # BaseRetriever keeps the config to itself, and the run's question and filter are in it.
    def invoke(self, input: str, config: RunnableConfig | None = None, **kw: Any) -> list[Document]:
        """Search with the history of the current run, and return the documents.

        If nothing is new, the documents that the run has already seen are returned.

        Args:
            input: The query.
            config: LangChain's config for the call.
            **kw: `k=` and `filter=` apply to this call, and a wrapped store gets the rest.
        """
        return super().invoke(input, config, passed=config or {}, **kw)

    async def ainvoke(
        self, input: str, config: RunnableConfig | None = None, **kw: Any
    ) -> list[Document]:
        """Search as `invoke` does, asynchronously. A cancelled call's hits do not count as given.

        Args:
            input: The query.
            config: LangChain's config for the call.
            **kw: `k=` and `filter=` apply to this call, and a wrapped store gets the rest.
        """
        return await super().ainvoke(input, config, passed=config or {}, **kw)

    @property
    def pipeline(self) -> Pipeline:
        """For `remember`, and no part of the public API."""
        return self._searcher.pipeline

    async def search_in_run(
        self, pipeline: Pipeline, query: str, k: int, arguments: Mapping[str, Any], blocking: bool
    ) -> SearchResult:
        """For `remember`: make one traced search in the run of the function's caller.

        Only where no config is ambient does the function's own `config` argument name the run.
        """
        config = arguments.get("config")
        passed: Any = config if isinstance(config, dict) and "callbacks" in config else {}
        callbacks = (ambient_config() or passed).get("callbacks")
        async with retrieval(self, callbacks, query, blocking) as traced:
            with call_context(
                pipeline, self._tracker, traced.manager, ambient_config() or passed, query
            ) as (context, _):
                if not context.run.id:
                    pipeline.warn_once(NO_RUN)
                result = await pipeline.search(
                    context, query, k, blocking=blocking, may_repeat=True
                )
            add_metadata(traced.manager, context.trace_of([result.as_search(query, 0)]))
            traced.documents = [document_of(hit) for hit in result.hits]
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
        """Search for one call, whose config is `passed`, and return the new documents or repeats.

        Repeats come only if nothing is new. `arguments` go to a wrapped store, and raise
        `TypeError` without one. `verbose` is LangChain's own, and is ignored.
        """
        pipeline = self._searcher.pipeline
        query = checked_query(query)
        store = self._store
        if arguments and store is None:
            raise TypeError(f"A search takes k= and filter=, not {', '.join(arguments)}.")
        if filter is not None and store is not None:
            filter, for_store = store.divided(filter)
            arguments |= for_store
        with call_context(pipeline, self._tracker, manager, passed or {}, query) as (context, _):
            if k is None and self._follows_config and isinstance(store, RunnableStore):
                k = store.size_now()
            context = replace(context.within(filter), arguments=arguments or None)
            result = await pipeline.search(
                context, query, self.k if k is None else k, blocking=blocking, may_repeat=True
            )
        add_metadata(manager, context.trace_of([result.as_search(query, 0)]))
        return [document_of(hit, pipeline.profile.is_off) for hit in result.hits]


class ConfigurableCopies(RunnableConfigurableFields[str, list[Document]]):
    """Configurable fields that copy the retriever for each run, and so keep its history.

    LangChain's own class would call the constructor again.
    """

    def _prepare(
        self, config: RunnableConfig | None = None
    ) -> tuple[Runnable[str, list[Document]], RunnableConfig]:
        """Return a copy of the retriever with the fields that the config sets, and that config."""
        full = ensure_config(config)
        given = full["configurable"]
        changes: dict[str, Any] = {}
        for name, spec in self.fields.items():
            if isinstance(spec, ConfigurableField):
                if spec.id in given:
                    changes[name] = given[spec.id]
            elif isinstance(spec, ConfigurableFieldSingleOption):
                changes[name] = spec.options[given.get(spec.id) or spec.default]
            else:
                changes[name] = [spec.options[key] for key in given.get(spec.id, spec.default)]
        return self.default.model_copy(update=changes), full
