"""Putting our filter into the query of a LangChain vector store, beside the user's own."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from langchain_core.vectorstores import VectorStoreRetriever

from iter_plugins.core.filters import Filter
from iter_plugins.sources import narrowing as forms
from iter_plugins.sources.narrowing import FilteredFaiss, Narrowing
from iter_plugins.sources.wrapped import Filtering

Settings = Mapping[str, Any]
Translate = Callable[[Filter, Any, Settings], Settings]
"""From our filter, a store and the user's search settings, makes the settings that hold both."""


def _pgvector(rule: Filter, store: Any, settings: Settings) -> Settings:
    """Return a `filter` setting with our filter and the user's, in `$` operators."""
    return {"filter": forms.with_dollars(rule, settings.get("filter"))}


def _chroma(rule: Filter, store: Any, settings: Settings) -> Settings:
    """Return a `filter` setting with our filter and the user's, in Chroma's form."""
    return {"filter": forms.for_chroma(rule, settings.get("filter"))}


def _qdrant(rule: Filter, store: Any, settings: Settings) -> Settings:
    """Return a `filter` setting with our filter and the user's, in Qdrant's form."""
    prefix = f"{store.metadata_payload_key}."
    return {"filter": forms.for_qdrant(rule, settings.get("filter"), prefix)}


def _milvus(rule: Filter, store: Any, settings: Settings) -> Settings:
    """Return an `expr` setting with our filter and the user's."""
    return {"expr": forms.for_milvus(rule, settings.get("expr"))}


def _elasticsearch(rule: Filter, store: Any, settings: Settings) -> Settings:
    """Return a `filter` setting with the user's clauses and then ours."""
    theirs = settings.get("filter") or []
    clauses = theirs if isinstance(theirs, list) else [theirs]
    return {"filter": [*clauses, forms.for_search_engine(rule)]}


def _opensearch(rule: Filter, store: Any, settings: Settings) -> Settings:
    """Return the filter setting that the user set, or else the search type's, with ours added."""
    names = ("efficient_filter", "boolean_filter", "lucene_filter", "pre_filter", "filter")
    is_script = "script" in settings.get("search_type", "")
    default_name = "pre_filter" if is_script else "filter"
    name = next(filter(settings.get, names), default_name)
    theirs = [settings[name]] if settings.get(name) else []
    return {name: {"bool": {"filter": [*theirs, forms.for_search_engine(rule)]}}}


def _narrow_by_settings(translate: Translate, retriever: Any, narrowing: Narrowing) -> Any:
    """Return a copy whose search settings hold the portable part of the filter.

    If there is no such part, it returns the retriever itself.
    """
    if narrowing.portable is None:
        return retriever
    settings = retriever.search_kwargs
    changes = translate(narrowing.portable, retriever.vectorstore, settings)
    return retriever.model_copy(update={"search_kwargs": settings | changes})


def _narrow_in_memory(retriever: Any, narrowing: Narrowing) -> Any:
    """Return a copy whose filter function runs our check after the user's own."""
    settings = retriever.search_kwargs
    theirs = settings.get("filter") or (lambda document: True)

    def accepts(document: Any) -> Any:
        return theirs(document) and narrowing.accepts(document.id, document.metadata)

    return retriever.model_copy(update={"search_kwargs": settings | {"filter": accepts}})


def _narrow_faiss(retriever: Any, narrowing: Narrowing) -> Any:
    """Return a copy whose FAISS index gives only the documents that pass our check.

    The store's own `filter=` looks at only the best 20.
    """
    store = retriever.vectorstore

    def accepts(position: int) -> bool:
        document = store.docstore.search(store.index_to_docstore_id[position])
        return narrowing.accepts(document.id, document.metadata)

    filtered = copy.copy(store)
    filtered.index = FilteredFaiss(store.index, accepts)
    return retriever.model_copy(update={"vectorstore": filtered})


class _KnownStore(NamedTuple):
    """How one class of vector store takes our filters."""

    filtering: Filtering
    narrow: Callable[[Any, Narrowing], Any]
    """Returns a retriever that asks its store for less. The user's own is never changed."""


_STORES = {
    "FAISS": _KnownStore("whole", _narrow_faiss),
    "InMemoryVectorStore": _KnownStore("whole", _narrow_in_memory),
    "Chroma": _KnownStore("equalities", partial(_narrow_by_settings, _chroma)),
    "PGVector": _KnownStore("equalities", partial(_narrow_by_settings, _pgvector)),
    "QdrantVectorStore": _KnownStore("equalities", partial(_narrow_by_settings, _qdrant)),
    "PineconeVectorStore": _KnownStore("on trial", partial(_narrow_by_settings, _pgvector)),
    "Milvus": _KnownStore("on trial", partial(_narrow_by_settings, _milvus)),
    "ElasticsearchStore": _KnownStore("on trial", partial(_narrow_by_settings, _elasticsearch)),
    "OpenSearchVectorSearch": _KnownStore("on trial", partial(_narrow_by_settings, _opensearch)),
}
"""The known stores. They are listed by class name, as each lives in an optional package."""


def filtering_of(retriever: Any) -> Filtering:
    """Return how far this retriever's store takes our filters."""
    known = _known_store(retriever)
    return known.filtering if known else "none"


def narrowed(retriever: Any, narrowing: Narrowing) -> Any:
    """Return a copy of the retriever that asks its store for less, or itself if it cannot."""
    known = _known_store(retriever)
    return known.narrow(retriever, narrowing) if known else retriever


def _known_store(retriever: Any) -> _KnownStore | None:
    """Return the entry for the class of the retriever's store, or for its nearest known base."""
    if not isinstance(retriever, VectorStoreRetriever):
        return None
    names = [base.__name__ for base in type(retriever.vectorstore).__mro__]
    return next((_STORES[name] for name in names if name in _STORES), None)
