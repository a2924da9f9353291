"""The LangChain retriever."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from langchain_core.callbacks import (
    AsyncCallbackManagerForRetrieverRun,
    BaseCallbackManager,
    BaseRunManager,
    CallbackManagerForRetrieverRun,
)
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever, RetrieverLike
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langchain_core.tools import BaseTool
from langchain_core.vectorstores import VectorStore
from pydantic import PrivateAttr

from iter_plugins.core.agents import AgentRun, Follower, VisitTools
from iter_plugins.core.filters import FilterSpec, all_of
from iter_plugins.core.limits import MAX_K
from iter_plugins.core.passages import checked_query
from iter_plugins.core.run import Place
from iter_plugins.core.session import Session, session_place
from iter_plugins.core.tools import Tools
from iter_plugins.encoders.loading import Model
from iter_plugins.history.transcript import FILTER_KEY
from iter_plugins.index.index import Index, open_or_create
from iter_plugins.langchain.documents import document_of, passage_of
from iter_plugins.langchain.handler import register, was_passed
from iter_plugins.langchain.locate import Locator, QuestionOf
from iter_plugins.langchain.stores import wrapped_source
from iter_plugins.langchain.tools import make_tools
from iter_plugins.langchain.tree import tree
from iter_plugins.searcher import Searcher
from iter_plugins.sources.wrapped import WrappedSource

_NO_RUN = (
    "A tool searched, but no agent run could be found for it, so the search used no history. "
    "Pass the tool's config on to the retriever when it runs in another thread, pass "
    "IterCallbackHandler() if auto_attach is off, or use `with retriever.session(question):`."
)


class IterRetriever(BaseRetriever):
    """A retriever that learns the history of the agent run it is called in.

    Args:
        index: The index to search.
        k: Documents per search. `invoke(query, k=...)` sets it for one call.
        question: Picks the main question from the messages. By default it is the user's latest.
        visit_tools: The names of your own tools that open a passage, or a mapping from each name
            to the argument that holds the passage's id.
        auto_attach: False attaches nothing; pass `IterCallbackHandler()` in `callbacks` instead.
        **options: Those of `Searcher`, and LangChain's `name`, `tags` and `metadata`.
    """

    k: int = 10
    _searcher: Searcher = PrivateAttr()
    _locator: Locator = PrivateAttr()

    def __init__(
        self,
        index: Index | WrappedSource,
        k: int = 10,
        *,
        question: QuestionOf | None = None,
        visit_tools: VisitTools = (),
        auto_attach: bool = True,
        **options: Any,
    ) -> None:
        inherited = {key: options.pop(key) for key in BaseRetriever.model_fields if key in options}
        searcher = Searcher(index, k, **options)
        super().__init__(**inherited)
        self.k, self._searcher = k, searcher
        self._locator = Locator(Follower.of(searcher._ranker, visit_tools), question, auto_attach)
        register(self._locator)

    @classmethod
    def from_documents(
        cls,
        documents: Iterable[Document],
        *,
        path: str | os.PathLike[str] | None = None,
        model: Model = "auto",
        split: bool | None = None,
        **options: Any,
    ) -> Self:
        """Index documents: in a temporary folder, or in `path`, which may hold an index already."""
        with open_or_create(path, model) as index:
            retriever = cls(index, **options)
            index.add([passage_of(d) for d in documents if d.page_content.strip()], split=split)
        return retriever

    @classmethod
    def wrap(
        cls,
        store: VectorStore | RetrieverLike,
        *,
        search_kwargs: Mapping[str, Any] | None = None,
        max_fetch: int = MAX_K,
        **options: Any,
    ) -> Self:
        """Add history to a vector store or any retriever. Nothing is indexed again.

        Args:
            search_kwargs: Passed to the store on every search, such as a filter in its own syntax.
            max_fetch: The most results that the store is ever asked for.
            **options: As for the constructor. `k` defaults to the wrapped retriever's.
        """
        source, k = wrapped_source(store, dict(search_kwargs or {}), max_fetch)
        return cls(source, options.pop("k", k or 10), **options)

    @property
    def index(self) -> Index | None:
        """None over a wrapped store."""
        return self._searcher.index

    def session(self, question: str, *, filter: FilterSpec = None) -> Session:
        """For code that no hook can see: every search in the `with` block is part of one run."""
        return self._searcher.session(question, filter=filter)

    def get_tools(self, **settings: Any) -> list[BaseTool]:
        """The tools `search` and `get_document`.

        Args:
            **settings: `search_name`, `search_description`, `document_name`,
                `document_description`, `snippet_tokens` (64) and `page_tokens` (512).
        """
        tools = Tools(**settings)
        self._locator.follower.offers(tools)
        return make_tools(self, tools)

    # BaseRetriever keeps the config to itself, and the run's question and filter are in it.
    def invoke(self, input: str, config: RunnableConfig | None = None, **kw: Any) -> list[Document]:
        return super().invoke(input, config, run_config=config, **kw)

    async def ainvoke(
        self, input: str, config: RunnableConfig | None = None, **kw: Any
    ) -> list[Document]:
        return await super().ainvoke(input, config, run_config=config, **kw)

    def _get_relevant_documents(
        self,
        query: str,
        *,
        run_manager: CallbackManagerForRetrieverRun | AsyncCallbackManagerForRetrieverRun,
        run_config: RunnableConfig | None = None,
        k: int | None = None,
        filter: FilterSpec = None,
        verbose: bool = False,
    ) -> list[Document]:
        query = checked_query(query)
        with self._place(run_manager, run_config, query) as (_, place):
            hits = place.within(filter).retrieve(query, self.k if k is None else k)
        return [document_of(hit) for hit in hits]

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        return await asyncio.to_thread(
            self._get_relevant_documents, query, run_manager=run_manager, **kwargs
        )

    @contextmanager
    def _place(
        self,
        manager: BaseRunManager | BaseCallbackManager,
        config: RunnableConfig | None,
        query: str | None = None,
    ) -> Iterator[tuple[AgentRun | None, Place]]:
        # A config passed by hand replaces the run's, and must not shed the run's filter.
        ambient = ensure_config().get("configurable", {})
        passed = (config or {}).get("configurable", {})
        rule = all_of(ambient.get(FILTER_KEY), passed.get(FILTER_KEY))
        locator = self._locator
        with session_place(locator.follower.ranker) as place:
            run, caller = None, tree.get(manager.parent_run_id)
            if place is None and caller and (locator.auto_attach or was_passed(manager.handlers)):
                run, place = locator.locate(caller, ambient | passed, query) or (None, None)
            if place is None:
                place = locator.follower.lone_place()
                if "lc_tool_call_id" in manager.metadata or (
                    caller and caller.call and caller.call.id
                ):
                    locator.follower.ranker.warn_once(_NO_RUN)
            # A wrapped retriever may read its own settings from the config.
            outer = var_child_runnable_config.set({"configurable": ambient | passed})
            try:
                yield run, place.within(rule)
            finally:
                var_child_runnable_config.reset(outer)
