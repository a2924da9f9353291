"""Putting our filter into the query of a LangChain vector store, beside the user's own."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.vectorstores import VectorStoreRetriever

from iter_plugins.core.filters import Filter
from iter_plugins.sources import narrowing as forms
from iter_plugins.sources.narrowing import FilteredFaiss, Narrowing
from iter_plugins.sources.wrapped import Filtering

Settings = Mapping[str, Any]


def _pgvector(rule: Filter, store: Any, settings: Settings) -> Settings:
    return {"filter": forms.with_dollars(rule, settings.get("filter"))}


def _chroma(rule: Filter, store: Any, settings: Settings) -> Settings:
    return {"filter": forms.for_chroma(rule, settings.get("filter"))}


def _qdrant(rule: Filter, store: Any, settings: Settings) -> Settings:
    prefix = f"{store.metadata_payload_key}."
    return {"filter": forms.for_qdrant(rule, settings.get("filter"), prefix)}


def _milvus(rule: Filter, store: Any, settings: Settings) -> Settings:
    return {"expr": forms.for_milvus(rule, settings.get("expr"))}


def _elasticsearch(rule: Filter, store: Any, settings: Settings) -> Settings:
    theirs = settings.get("filter") or []
    clauses = theirs if isinstance(theirs, list) else [theirs]
    return {"filter": [*clauses, forms.for_search_engine(rule)]}


def _opensearch(rule: Filter, store: Any, settings: Settings) -> Settings:
    names = ("efficient_filter", "boolean_filter", "lucene_filter", "pre_filter", "filter")
    is_script = "script" in settings.get("search_type", "")
    name = next(filter(settings.get, names), "pre_filter" if is_script else "filter")
    theirs = [settings[name]] if settings.get(name) else []
    return {name: {"bool": {"filter": [*theirs, forms.for_search_engine(rule)]}}}


# By name, as each lives in an optional package.
_STORES: dict[str, tuple[Filtering, Callable[[Filter, Any, Settings], Settings] | None]] = {
    "FAISS": ("whole", None),
    "InMemoryVectorStore": ("whole", None),
    "Chroma": ("equalities", _chroma),
    "PGVector": ("equalities", _pgvector),
    "QdrantVectorStore": ("equalities", _qdrant),
    "PineconeVectorStore": ("on trial", _pgvector),
    "Milvus": ("on trial", _milvus),
    "ElasticsearchStore": ("on trial", _elasticsearch),
    "OpenSearchVectorSearch": ("on trial", _opensearch),
}


def filtering_of(retriever: Any) -> Filtering:
    """How far this retriever's store takes our filters."""
    name = _known_class(retriever)
    return _STORES[name][0] if name else "none"


def narrowed(retriever: Any, narrowing: Narrowing) -> Any:
    """A copy of the retriever that asks its store for less. Any other is returned as it is."""
    if not (name := _known_class(retriever)):
        return retriever
    store = retriever.vectorstore
    settings = retriever.search_kwargs
    if name == "FAISS":
        return retriever.model_copy(update={"vectorstore": _filtered_faiss(store, narrowing)})
    if name == "InMemoryVectorStore":
        theirs = settings.get("filter") or (lambda document: True)
        changes: Settings = {
            "filter": lambda found: theirs(found) and narrowing.accepts(found.id, found.metadata)
        }
    elif (translate := _STORES[name][1]) and narrowing.portable is not None:
        changes = translate(narrowing.portable, store, settings)
    else:
        return retriever
    return retriever.model_copy(update={"search_kwargs": settings | changes})


def _known_class(retriever: Any) -> str | None:
    if not isinstance(retriever, VectorStoreRetriever):
        return None
    names = [kind.__name__ for kind in type(retriever.vectorstore).__mro__]
    return next((name for name in names if name in _STORES), None)


def _filtered_faiss(store: Any, narrowing: Narrowing) -> Any:
    """The store's own `filter=` looks at only the best 20."""

    def accepts(position: int) -> bool:
        document = store.docstore.search(store.index_to_docstore_id[position])
        return narrowing.accepts(document.id, document.metadata)

    filtered = copy.copy(store)
    filtered.index = FilteredFaiss(store.index, accepts)
    return filtered
