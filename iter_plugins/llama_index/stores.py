"""A LlamaIndex index, vector store, retriever or tool as a store."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from llama_index.core import QueryBundle, VectorStoreIndex
from llama_index.core.indices.base import BaseIndex
from llama_index.core.retrievers import BaseRetriever, VectorIndexRetriever
from llama_index.core.schema import NodeWithScore
from llama_index.core.tools import FunctionTool
from llama_index.core.vector_stores.types import BasePydanticVectorStore

from iter_plugins.core.errors import InputError
from iter_plugins.llama_index.embedding import IterEmbedding
from iter_plugins.llama_index.store_filters import filtering_of, narrow
from iter_plugins.sources.functions import (
    FunctionStore,
    is_search_engine,
    refuse_undelivered,
    results_in,
    subject_of,
)
from iter_plugins.sources.identity import Found
from iter_plugins.sources.narrowing import Narrowing
from iter_plugins.sources.nested import nested_changes, nested_size
from iter_plugins.sources.provider import Plan
from iter_plugins.sources.wrapped import Filtering, Store, Traits
from iter_plugins.system.blocking import off_loop

_SIZES = ("_similarity_top_k", "similarity_top_k", "_top_k", "top_k", "_k", "k", "max_documents")
"""The attributes in which retrievers keep their number of results, in order of preference."""
_DEPENDENT = ("_sparse_top_k", "_hybrid_top_k")
"""The attributes with further numbers of results, which grow along with the main one."""
_MEMBERS = ("_retrievers", "_vector_retriever", "_retriever", "_retriever_dict")
"""The attributes in which composite retrievers keep their members."""


def store_for(wrapped: object, search_kwargs: Mapping[str, Any]) -> Store:
    """Return the store that asks a LlamaIndex index, vector store, retriever, tool or function.

    Raises `InputError` for anything else, and for any `search_kwargs` beside a retriever.
    """
    if isinstance(wrapped, BasePydanticVectorStore):
        wrapped = VectorStoreIndex.from_vector_store(wrapped, search_kwargs.get("embed_model"))
    if isinstance(wrapped, BaseIndex):
        retriever = wrapped.as_retriever(**search_kwargs)
        # Its constructor takes any name, and drops those that it does not know.
        refuse_undelivered(
            type(retriever).__name__, search_kwargs.keys() & {"filter", "k", "top_k"}
        )
        return RetrieverStore(retriever)
    if isinstance(wrapped, BaseRetriever):
        refuse_undelivered(type(wrapped).__name__, search_kwargs)
        return RetrieverStore(wrapped)
    if isinstance(wrapped, FunctionTool):
        return FunctionStore(wrapped.real_fn, {**wrapped.partial_params, **search_kwargs})
    if callable(wrapped):
        return FunctionStore(wrapped, search_kwargs)
    raise InputError(
        "wrap takes a LlamaIndex index, vector store, retriever or tool, or a function, not "
        f"{type(wrapped).__name__}."
    )


class RetrieverStore(Store):
    """A LlamaIndex retriever, as a store."""

    def __init__(self, retriever: BaseRetriever) -> None:
        self._retriever = retriever
        is_plain = False
        encoder = None
        if isinstance(retriever, VectorIndexRetriever):
            is_plain = retriever._vector_store_query_mode in ("default", "hybrid")
            model = retriever._embed_model
            encoder = model.encoder if isinstance(model, IterEmbedding) else None
        name = type(retriever).__name__
        size = _size_of(retriever)
        is_metered = not all(
            isinstance(leaf, VectorIndexRetriever) or is_search_engine(leaf)
            for leaf in _leaves(retriever)
        )
        self.traits = Traits(
            name,
            size,
            can_widen=bool(size),
            is_metered=is_metered,
            is_plain=is_plain,
            is_engine=is_search_engine(retriever),
            filtering=_filtering(retriever),
            is_composite=len(_members(retriever)) > 1,
            subject=subject_of(name.removesuffix("Retriever"), None) if is_metered else "",
            encoder=encoder,
        )

    async def ask(
        self,
        text: str,
        size: int | None,
        plan: Plan,
        narrowing: Narrowing | None,
        *,
        blocking: bool,
    ) -> Sequence[Found]:
        """Search a copy of the retriever with this size and narrowing, and return its results."""
        is_callers_query = isinstance(plan.arguments, QueryBundle) and plan.encoded_query
        bundle = replace(plan.arguments, query_str=text) if is_callers_query else QueryBundle(text)
        factor = size / (self.traits.size or size) if size else 1
        # Narrowing may read every node's metadata, or connect to a database.
        retriever = await off_loop(
            blocking or not narrowing, _widened, self._retriever, factor, narrowing
        )
        # LlamaIndex's default async method is the sync one, which would block the event loop.
        if blocking or type(self._retriever)._aretrieve is BaseRetriever._aretrieve:
            nodes = await off_loop(blocking, retriever.retrieve, bundle)
        else:
            nodes = await retriever.aretrieve(bundle)
        return results_in(nodes, self.traits.name)


class _WithoutMasked(BaseRetriever):
    """Drops the nodes that a `BM25Retriever`'s filters exclude.

    Those filters only set a score to 0, so a longer list ends in excluded nodes.
    """

    def __init__(self, inner: BaseRetriever) -> None:
        super().__init__(inner.callback_manager)
        self._inner = inner

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return [found for found in self._inner.retrieve(query_bundle) if found.score]


def _widened(retriever: Any, factor: float, narrowing: Narrowing | None) -> Any:
    """Return a copy of the retriever that gives `factor` times the results, with the narrowing.

    It is a copy, as other threads use the user's own. A `BM25Retriever` with filters comes back
    inside a `_WithoutMasked`.
    """
    wider = copy.copy(retriever)
    fields = vars(wider)
    fields |= nested_changes(retriever, factor)
    for name in (*_SIZES, *_DEPENDENT):
        if type(fields.get(name)) is int:
            fields[name] = max(1, math.ceil(fields[name] * factor - 1e-9))
    for name in _MEMBERS:
        held = fields.get(name)
        if isinstance(held, BaseRetriever):
            fields[name] = _widened(held, factor, narrowing)
        elif isinstance(held, list):
            fields[name] = [_widened(member, factor, narrowing) for member in held]
        elif isinstance(held, dict):
            fields[name] = {
                key: _widened(member, factor, narrowing) for key, member in held.items()
            }
    if narrowing:
        narrow(wider, narrowing)
    if "bm25" in fields:  # it refuses to give more nodes than it has
        wider.similarity_top_k = min(wider.similarity_top_k, int(wider.bm25.scores["num_docs"]))
    return _WithoutMasked(wider) if fields.get("corpus_weight_mask") else wider


def _filtering(retriever: Any) -> Filtering:
    """Return how far the retriever takes our filters.

    A composite is at best on trial, as it may return other nodes than its stores hold.
    """
    if not _members(retriever):
        return filtering_of(retriever)
    takes_any = any(filtering_of(leaf) != "none" for leaf in _leaves(retriever))
    return "on trial" if takes_any else "none"


def _size_of(retriever: Any) -> int | None:
    """Return the retriever's number of results, or else a member's, or None if it is unknown."""
    for name in _SIZES:
        size = vars(retriever).get(name)
        if type(size) is int:
            return size
    member_sizes = map(_size_of, _members(retriever))
    return next(filter(None, member_sizes), nested_size(retriever))


def _members(retriever: Any) -> list[Any]:
    """Return the retrievers that a composite retriever holds."""
    held: Any = next(filter(None, map(vars(retriever).get, _MEMBERS)), [])
    if isinstance(held, dict):
        held = list(held.values())
    elif not isinstance(held, list):
        held = [held]
    return [member for member in held if isinstance(member, BaseRetriever)]


def _leaves(retriever: Any) -> Iterator[Any]:
    """Yield the innermost members of a composite, or the retriever itself if it has none."""
    members = _members(retriever)
    for member in members:
        yield from _leaves(member)
    if not members:
        yield retriever
