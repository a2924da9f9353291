"""Asking a LangChain vector store or retriever for more results than it was set up to give."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable
from langchain_core.vectorstores import VectorStore, VectorStoreRetriever

from iter_plugins.core.errors import InputError
from iter_plugins.langchain.embeddings import IterEmbeddings
from iter_plugins.sources.base import Candidate
from iter_plugins.sources.store import StoreSource, store_candidate

_SIZE_FIELDS = ("k", "top_k", "top_k_results", "similarity_top_k", "num_results", "max_results")


def wrapped_source(
    store: object, search_kwargs: dict[str, Any], max_fetch: int
) -> tuple[StoreSource, int | None]:
    """The source, and the number of results that the user had set on it, if any."""
    if isinstance(store, VectorStore):
        return _over_store(store.as_retriever(), search_kwargs, max_fetch), None
    if isinstance(store, VectorStoreRetriever):
        settings = store.search_kwargs | search_kwargs
        return _over_store(store, settings, max_fetch), settings.get("k", 4)
    if not isinstance(store, Runnable):
        raise InputError(
            f"wrap takes a LangChain vector store or retriever, not {type(store).__name__}."
        )
    size_field = next((f for f in _SIZE_FIELDS if f in _fields_of(store)), None)

    def fetch(text: str, vector: object, size: int) -> list[Candidate]:
        retriever, settings = store, search_kwargs
        if isinstance(store, BaseRetriever):
            if size_field:  # a copy, as other threads use the user's own
                retriever = store.model_copy(update={size_field: size})
            elif "k" in inspect.signature(store._get_relevant_documents).parameters:
                settings = search_kwargs | {"k": size}
        return _hits(retriever.invoke(text, **settings))

    k = getattr(store, size_field) if size_field else None
    return StoreSource(type(store).__name__, fetch, max_fetch), k


def _over_store(
    retriever: VectorStoreRetriever, settings: dict[str, Any], max_fetch: int
) -> StoreSource:
    store = retriever.vectorstore

    def fetch(text: str, vector: list[float] | None, size: int) -> list[Candidate]:
        wider: dict[str, Any] = settings | {"k": size}
        if "fetch_k" in settings or retriever.search_type == "mmr":
            wider["fetch_k"] = max(settings.get("fetch_k", 20), 2 * size)
        if vector is None:
            return _hits(retriever.invoke(text, **wider))
        return _hits(store.similarity_search_by_vector(vector, **wider))

    name = f"{type(store).__name__}:{getattr(store, 'collection_name', '')}"
    mode = getattr(store, "retrieval_mode", "dense")  # by vector, a hybrid store loses its half
    if (
        type(retriever) is not VectorStoreRetriever  # a subclass may add filters of its own
        or retriever.search_type != "similarity"
        or getattr(mode, "value", mode) != "dense"
        or type(store).similarity_search_by_vector is VectorStore.similarity_search_by_vector
        or store.embeddings is None
    ):
        return StoreSource(name, fetch, max_fetch)
    if isinstance(store.embeddings, IterEmbeddings):
        return StoreSource(name, fetch, max_fetch, encoder=store.embeddings.encoder)
    return StoreSource(name, fetch, max_fetch, embed=store.embeddings.embed_query)


def _fields_of(store: object) -> Sequence[str]:
    return list(type(store).model_fields) if isinstance(store, BaseRetriever) else []


def _hits(documents: Sequence[Document]) -> list[Candidate]:
    return [store_candidate(d.id, d.page_content, d.metadata, d) for d in documents]
