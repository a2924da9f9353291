"""The LlamaIndex retriever."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from llama_index.core import Document, QueryBundle
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import BaseNode, NodeWithScore
from llama_index.core.tools import FunctionTool, ToolMetadata
from llama_index.core.vector_stores.types import MetadataFilters
from llama_index_instrumentation.dispatcher import active_instrument_tags
from pydantic import BaseModel, ValidationError

from iter_plugins.core.agents import Follower, VisitTools
from iter_plugins.core.filters import FilterSpec
from iter_plugins.core.limits import MAX_K
from iter_plugins.core.passages import checked_query
from iter_plugins.core.run import Place
from iter_plugins.core.session import Session, session_place
from iter_plugins.core.tools import ERROR_PREFIX, DocumentArguments, SearchArguments, Tools
from iter_plugins.encoders.loading import Model
from iter_plugins.history.transcript import FILTER_KEY
from iter_plugins.index.index import Index, open_or_create
from iter_plugins.llama_index.handler import Locator, attach
from iter_plugins.llama_index.nodes import filter_of, node_of, passage_of
from iter_plugins.llama_index.scopes import QuestionOf
from iter_plugins.llama_index.stores import wrapped_source
from iter_plugins.searcher import Searcher
from iter_plugins.sources.wrapped import WrappedSource

# RetrieverTool turns the query "foo" into "\ninput is foo\n".
_TOOL_WRAPPING = re.compile(r"\A\n\w+ is (.*)\n\Z", re.DOTALL)
_NO_RUN = (
    "A workflow searched, but no agent run could be found for it, so the search used no history. "
    "Start threads with asyncio.to_thread, add IterSpanHandler() if auto_attach is off, or use "
    "`with retriever.session(question):`."
)


class IterRetriever(BaseRetriever):
    """A retriever that learns the history of the agent run it is called in.

    Args:
        index: The index to search.
        k: Nodes per search.
        filter: A mapping or `MetadataFilters`, for every search and visit.
        question: Picks the main question from the messages. By default it is the user's latest.
        visit_tools: The names of your own tools that open a passage, or a mapping from each name
            to the argument that holds the passage's id.
        auto_attach: False attaches nothing; add `IterSpanHandler()` to the dispatcher instead.
        **options: Those of `Searcher`, and LlamaIndex's `callback_manager`.
    """

    def __init__(
        self,
        index: Index | WrappedSource,
        k: int = 10,
        *,
        filter: MetadataFilters | FilterSpec = None,
        question: QuestionOf | None = None,
        visit_tools: VisitTools = (),
        auto_attach: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(callback_manager=options.pop("callback_manager", None))
        self._searcher = Searcher(index, k, filter=filter_of(filter), **options)
        self.k, self.index = k, self._searcher.index
        self._locator = Locator(Follower.of(self._searcher._ranker, visit_tools), question)
        if auto_attach:
            attach()

    @classmethod
    def from_nodes(
        cls,
        nodes: Iterable[BaseNode],
        *,
        path: str | os.PathLike[str] | None = None,
        model: Model = "auto",
        split: bool | None = None,
        **options: Any,
    ) -> Self:
        """Index nodes: in a temporary folder, or in `path`, which may hold an index already."""
        with open_or_create(path, model) as index:
            retriever = cls(index, **options)
            index.add([passage_of(n) for n in nodes if n.get_content().strip()], split=split)
        return retriever

    @classmethod
    def from_documents(cls, documents: Iterable[Document], **options: Any) -> Self:
        """Like `from_nodes`, and long documents are split to fit the encoder."""
        return cls.from_nodes(documents, split=options.pop("split", True), **options)

    @classmethod
    def wrap(
        cls,
        store: object,
        *,
        search_kwargs: Mapping[str, Any] | None = None,
        max_fetch: int = MAX_K,
        **options: Any,
    ) -> Self:
        """Add history to an index, a vector store or any retriever. Nothing is indexed again.

        Args:
            search_kwargs: For `as_retriever`, such as `filters` or `embed_model`.
            max_fetch: The most results that the store is ever asked for.
            **options: As for the constructor. `k` defaults to the wrapped retriever's.
        """
        source, k = wrapped_source(store, search_kwargs or {}, max_fetch)
        return cls(source, options.pop("k", k or 10), **options)

    def session(self, question: str, *, filter: MetadataFilters | FilterSpec = None) -> Session:
        """For code that no hook can see: every search in the `with` block is part of one run."""
        return self._searcher.session(question, filter=filter_of(filter))

    def to_tool_list(self, **settings: Any) -> list[FunctionTool]:
        """The tools `search` and `get_document`.

        Args:
            **settings: `search_name`, `search_description`, `document_name`,
                `document_description`, `snippet_tokens` (64) and `page_tokens` (512).
        """
        tools = Tools(**settings)
        self._locator.follower.offers(tools)

        def search(place: Place, given: SearchArguments) -> str:
            return tools.search(place, given.query, self.k)[0]

        def read(place: Place, given: DocumentArguments) -> str:
            return tools.read(place, given.docid, given.page)

        return [
            self._tool(tools.search_name, tools.search_description, SearchArguments, search),
            self._tool(tools.document_name, tools.document_description, DocumentArguments, read),
        ]

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        query = checked_query(_TOOL_WRAPPING.sub(r"\1", query_bundle.query_str))
        with self._place(query) as place:
            return [node_of(hit) for hit in place.retrieve(query, self.k)]

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await asyncio.to_thread(self._retrieve, query_bundle)

    def _tool(
        self, name: str, description: str, schema: type[BaseModel], act: Callable[[Place, Any], str]
    ) -> FunctionTool:
        def call(*values: Any, **named: Any) -> str:
            try:
                given = schema(**dict(zip(schema.model_fields, values, strict=False)), **named)
            except ValidationError as error:
                problem = error.errors()[0]
                return f'{ERROR_PREFIX}"{problem["loc"][0]}": {problem["msg"]}.'
            with self._place() as place:
                return act(place, given)

        async def call_in_thread(*values: Any, **named: Any) -> str:
            return await asyncio.to_thread(call, *values, **named)

        metadata = ToolMetadata(description, name, schema)
        return FunctionTool(fn=call, async_fn=call_in_thread, metadata=metadata)

    @contextmanager
    def _place(self, query: str | None = None) -> Iterator[Place]:
        follower, tags = self._locator.follower, active_instrument_tags.get()
        with session_place(follower.ranker) as in_session:
            place = in_session or self._locator.locate(query)
            if place is None and "llamaindex.run_id" in tags:
                follower.ranker.warn_once(_NO_RUN)
            yield (place or follower.lone_place()).within(filter_of(tags.get(FILTER_KEY)))
