"""The LlamaIndex retriever."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

from llama_index.core import Document, QueryBundle
from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.callbacks import CallbackManager
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import BaseNode, NodeWithScore
from llama_index.core.tools import FunctionTool
from llama_index.core.vector_stores.types import MetadataFilters

from iter_plugins.core.filters import FilterSpec
from iter_plugins.core.limits import MAX_K, USUAL_K
from iter_plugins.core.passages import checked_query
from iter_plugins.encoders.loading import Model
from iter_plugins.finished import Outcome, ReadsFinishedRuns
from iter_plugins.history.context import CallContext
from iter_plugins.history.reader import VisitTools
from iter_plugins.index.index import Index
from iter_plugins.llama_index.context import NO_RUN, ambient_context, call_context
from iter_plugins.llama_index.handler import register
from iter_plugins.llama_index.nodes import filter_of, node_of, passage_of
from iter_plugins.llama_index.scopes import outcome_of
from iter_plugins.llama_index.stores import store_for
from iter_plugins.llama_index.tools import make_tool
from iter_plugins.llama_index.tracing import Trace, in_a_span
from iter_plugins.search.access import FilterFunction
from iter_plugins.search.pipeline import Pipeline, SearchResult
from iter_plugins.searcher import Searcher, SearchOptions, retriever_of_passages
from iter_plugins.session import Session
from iter_plugins.sources.base import Source
from iter_plugins.sources.provider import Provider
from iter_plugins.sources.wrapped import StoreSource
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.toolset import ToolList, ToolOptions, Toolset

# RetrieverTool turns the query "foo" into "\ninput is foo\n".
_TOOL_WRAPPING = re.compile(r"\A\n\w+ is (.*)\n\Z", re.DOTALL)


AnyFilter = (
    MetadataFilters | FilterSpec | Callable[[Mapping[str, Any]], MetadataFilters | FilterSpec]
)
"""A filter in LlamaIndex's form or ours, or a function from a call's tags to one."""


class RetrieverOptions(SearchOptions, total=False):
    """The options of `IterRetriever`, `wrap`, `from_nodes` and `from_documents`."""

    filter: AnyFilter
    """A metadata filter for every search and visit, or a function from a call's tags to one."""
    question: Callable[[Sequence[ChatMessage]], str] | None
    """Picks the main question from the messages. By default it is the user's latest."""
    visit_tools: VisitTools
    """Your own tools that open a passage: their names, or each name with its id's argument."""
    auto_attach: bool
    """False attaches nothing; add `IterSpanHandler()` to the dispatcher instead."""
    callback_manager: CallbackManager | None
    """LlamaIndex's callbacks for each search."""


class IterRetriever(BaseRetriever, ReadsFinishedRuns):
    """A retriever that learns the history of the agent run it is called in.

    Args:
        index: The index to search, or a `Source` of your own.
        k: Nodes per search.
        **options: See `RetrieverOptions`.
    """

    def __init__(
        self,
        index: Index | Source | Provider,
        k: int = USUAL_K,
        **options: Unpack[RetrieverOptions],
    ) -> None:
        """Build the searcher, and register with the handlers that follow this process's runs."""
        rest: dict[str, Any] = dict(options)
        super().__init__(callback_manager=rest.pop("callback_manager", None))
        visit_tools = rest.pop("visit_tools", ())
        choose_question = rest.pop("question", None)
        auto_attach = rest.pop("auto_attach", True)
        rule = _translated(rest.pop("filter", None))
        self._searcher = Searcher(index, k, **rest).narrowed(rule, is_own=True)
        self.k = k
        """The number of nodes per search."""
        self.index = self._searcher.index
        """The index that is searched, or None over a wrapped store or a source of your own."""
        self._tracker = self._searcher.tracker(visit_tools, choose_question)
        self._tracker.auto_attach = auto_attach
        register(self._tracker)

    @classmethod
    def from_nodes(
        cls,
        nodes: Iterable[BaseNode],
        *,
        path: str | os.PathLike[str] | None = None,
        model: Model = "auto",
        split: bool | None = None,
        k: int = USUAL_K,
        **options: Unpack[RetrieverOptions],
    ) -> Self:
        """Index nodes, and return a retriever of them.

        Args:
            nodes: The nodes to add. Those without text are left out.
            path: The index's folder, which may hold an index already. By default, a temporary one.
            model: The encoder of a new index: a hub id, a folder or an `EmbeddingServer`.
            split: Whether to split long nodes. By default, only those without an id are.
            k: Nodes per search.
            **options: See `RetrieverOptions`.
        """
        return retriever_of_passages(
            (passage_of(node) for node in nodes if node.get_content().strip()),
            lambda index: cls(index, k, **options),
            path=path,
            model=model,
            language=options.get("language"),
            split=split,
        )

    @classmethod
    def from_documents(
        cls,
        documents: Iterable[Document],
        *,
        path: str | os.PathLike[str] | None = None,
        model: Model = "auto",
        split: bool | None = True,
        k: int = USUAL_K,
        **options: Unpack[RetrieverOptions],
    ) -> Self:
        """Index documents, and return a retriever of them.

        Args:
            documents: The documents to add. Those without text are left out.
            path: The index's folder, which may hold an index already. By default, a temporary one.
            model: The encoder of a new index: a hub id, a folder or an `EmbeddingServer`.
            split: Whether to split long documents. With None, only those without an id are.
            k: Nodes per search.
            **options: See `RetrieverOptions`.
        """
        return cls.from_nodes(documents, path=path, model=model, split=split, k=k, **options)

    @classmethod
    def wrap(
        cls,
        store: object,
        *,
        search_kwargs: Mapping[str, Any] | None = None,
        max_fetch: int = MAX_K,
        k: int | None = None,
        metered: bool | None = None,
        **options: Unpack[RetrieverOptions],
    ) -> Self:
        """Return a retriever that adds history to a search of your own.

        Args:
            store: A retriever, an index, a vector store, a search tool or a function.
            search_kwargs: Arguments for `as_retriever`, such as `filters`, or for the function.
            max_fetch: The most results that the store is ever asked for.
            k: Nodes per search. By default, the wrapped retriever's number, or 10 for a bare index
                or vector store.
            metered: Whether each result may cost money, so that few more than k are asked for.
                By default, all but vector stores and search engines may.
            **options: See `RetrieverOptions`.
        """
        settings = search_kwargs or {}
        source = StoreSource(store_for(store, settings), max_fetch, metered)
        is_bare = not (isinstance(store, BaseRetriever) or callable(store))
        default_k = settings.get("similarity_top_k", USUAL_K) if is_bare else source.own_k
        return cls(source, default_k if k is None else k, **options)

    def with_filter(self, filter: AnyFilter) -> Self:
        """Return a cheap copy that holds a further filter itself, in any engine, thread or task.

        Args:
            filter: A metadata filter, or a function from a call's tags to one. It applies together
                with this retriever's own.
        """
        bound: Self = copy.copy(self)
        bound._searcher = self._searcher.narrowed(_translated(filter))
        return bound

    def session(
        self,
        question: str,
        *,
        filter: MetadataFilters | FilterSpec = None,
        conversation: Sequence[Any] | None = None,
    ) -> Session:
        """Start a run by hand, for code that no span handler can see, and return its session.

        Every search in the session's `with` block is part of that run.

        Args:
            question: The main question, which the session's searches serve.
            filter: A metadata filter for every search and visit of the session.
            conversation: The chat's earlier messages, as `{"role": "user", "content": "..."}`.
        """
        outer = ambient_context(self._searcher.pipeline).within(filter_of(filter))
        return self._searcher.start_session(question, outer, lambda: self.k, conversation)

    def to_tool_list(self, **options: Unpack[ToolOptions]) -> list[FunctionTool]:
        """Return an agent's tools: `search`, `get_document` and, if asked for, `find`.

        Args:
            **options: The tools' names, limits and wording. See `ToolOptions`.
        """
        tools = Toolset(self._searcher.pipeline, **options)
        return ToolList(
            make_tool(tool, tools, self._tracker, self.callback_manager, lambda: self.k)
            for tool in tools
        )

    @property
    def pipeline(self) -> Pipeline:
        """For `remember`, and no part of the public API."""
        return self._searcher.pipeline

    async def search_in_run(
        self, pipeline: Pipeline, query: str, k: int, arguments: Mapping[str, Any], blocking: bool
    ) -> SearchResult:
        """For `remember`: make one search, in the run of the function's caller."""
        context = call_context(pipeline, self._tracker, query)
        if not context.run.id:
            pipeline.warn_once(NO_RUN)
        return await _traced_search(pipeline, context, query, k, blocking)

    def _outcome(self, result: Any) -> Outcome:
        return outcome_of(result)

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return run_blocking(self._search(query_bundle, blocking=True))

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await self._search(query_bundle, blocking=False)

    async def _search(self, bundle: QueryBundle, *, blocking: bool) -> list[NodeWithScore]:
        """Search in the current run, and return the new nodes or, if there are none, the repeats.

        The wording that `RetrieverTool` puts round a query is taken off first.
        """
        pipeline = self._searcher.pipeline
        query = checked_query(_TOOL_WRAPPING.sub(r"\1", bundle.query_str))
        context = replace(call_context(pipeline, self._tracker, query), arguments=bundle)
        result = await _traced_search(pipeline, context, query, self.k, blocking)
        return [node_of(hit, pipeline.profile.is_off) for hit in result.hits]


def _translated(rule: AnyFilter) -> FilterSpec | FilterFunction:
    """Return the filter, or the filter function, with our filters in place of LlamaIndex's."""
    if callable(rule):
        return lambda tags: filter_of(rule(tags))
    return filter_of(rule)


async def _traced_search(
    pipeline: Pipeline, context: CallContext, query: str, k: int, blocking: bool
) -> SearchResult:
    """Search inside a span, which shows tracers the history that was used."""
    results: list[SearchResult] = []

    async def work() -> Trace:
        results.append(await pipeline.search(context, query, k, blocking=blocking, may_repeat=True))
        return context.trace_of([results[0].as_search(query, 0)])

    await in_a_span(query, work, blocking=blocking)
    return results[0]
