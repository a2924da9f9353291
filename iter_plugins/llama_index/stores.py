"""Asking a LlamaIndex index, store or retriever for more results than it was set up to give."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from llama_index.core import QueryBundle, VectorStoreIndex
from llama_index.core.indices.base import BaseIndex
from llama_index.core.retrievers import BaseRetriever, VectorIndexRetriever
from llama_index.core.vector_stores.types import BasePydanticVectorStore

from iter_plugins.core.errors import InputError
from iter_plugins.llama_index.embedding import IterEmbedding
from iter_plugins.llama_index.nodes import has_own_id
from iter_plugins.sources.base import Candidate
from iter_plugins.sources.store import StoreSource, store_candidate

_SIZE_FIELDS = ("_similarity_top_k", "similarity_top_k", "_top_k", "top_k", "_k", "k")


def wrapped_source(
    store: object, search_kwargs: Mapping[str, Any], max_fetch: int
) -> tuple[StoreSource, int | None]:
    """The source, and the number of results that the user had set on it, if any."""
    if isinstance(store, BasePydanticVectorStore):
        store = VectorStoreIndex.from_vector_store(store, search_kwargs.get("embed_model"))
    if isinstance(store, BaseIndex):
        retriever = store.as_retriever(**search_kwargs)
    elif isinstance(store, BaseRetriever) and not search_kwargs:
        retriever = store
    else:
        raise InputError(
            "wrap takes a LlamaIndex index or vector store, or a retriever without search_kwargs, "
            f"not this {type(store).__name__}."
        )
    size_field = next((name for name in _SIZE_FIELDS if name in vars(retriever)), None)

    def fetch(text: str, vector: list[float] | None, size: int) -> list[Candidate]:
        wider = copy.copy(retriever)  # other threads use the user's own
        if size_field:
            setattr(wider, size_field, size)
        nodes = [found.node for found in wider.retrieve(QueryBundle(text, embedding=vector))]
        return [
            store_candidate(n.node_id if has_own_id(n) else None, n.get_content(), n.metadata, n)
            for n in nodes
        ]

    name = type(retriever).__name__
    k = getattr(retriever, size_field) if size_field and retriever is store else None
    if (
        not isinstance(retriever, VectorIndexRetriever)
        or retriever._vector_store_query_mode != "default"
        or not retriever._vector_store.is_embedding_query
    ):
        return StoreSource(name, fetch, max_fetch), k
    model = retriever._embed_model
    if isinstance(model, IterEmbedding):
        return StoreSource(name, fetch, max_fetch, encoder=model.encoder), k
    return StoreSource(name, fetch, max_fetch, embed=model.get_query_embedding), k
