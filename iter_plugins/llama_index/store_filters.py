"""Putting our filter into the query of a LlamaIndex vector store, beside the user's own.

`MetadataFilters` is the last resort: stores translate it only in part, and PostgreSQL's writes
its values into SQL as they are.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from llama_index.core import QueryBundle
from llama_index.core.retrievers import VectorIndexRetriever
from llama_index.core.vector_stores.types import MetadataFilter, MetadataFilters

from iter_plugins.core.filters import Condition, all_needed
from iter_plugins.sources import narrowing as forms
from iter_plugins.sources.narrowing import FilteredFaiss, Narrowing
from iter_plugins.sources.wrapped import Filtering

# No query language gives these characters a meaning inside a quoted value.
_HARMLESS = re.compile(r"[\w @.-]+")


def _in_memory(retriever: Any, narrowing: Narrowing) -> None:
    """Restrict the retriever to the ids of the nodes that pass our check."""
    stored = retriever._vector_store.data.metadata_dict
    if stored:  # very old stores keep no metadata
        ids = [key for key in retriever._node_ids or stored if key in stored]
        retriever._node_ids = [key for key in ids if narrowing.accepts(key, stored[key])]


def _faiss(retriever: Any, narrowing: Narrowing) -> None:
    """Give the retriever a FAISS index that returns only the nodes that pass our check."""
    node_ids = retriever._index.index_struct.nodes_dict

    def accepts(position: int) -> bool:
        node = retriever._docstore.get_document(node_ids.get(str(position), ""), raise_error=False)
        return node is not None and narrowing.accepts(node.node_id, node.metadata)

    store = copy.copy(retriever._vector_store)
    retriever._vector_store = store
    store._faiss_index = FilteredFaiss(store._faiss_index, accepts)


def _chroma(retriever: Any, narrowing: Narrowing) -> None:
    """Put our filter and the user's together into Chroma's `where` argument.

    Nothing changes without a portable part, or if the user has set both `filters` and `where`.
    """
    from llama_index.vector_stores.chroma.base import _to_chroma_filter

    if narrowing.portable is None or (retriever._filters and "where" in retriever._kwargs):
        return
    filters = retriever._filters
    theirs = _to_chroma_filter(filters) if filters else retriever._kwargs.get("where")
    retriever._kwargs = retriever._kwargs | {"where": forms.for_chroma(narrowing.portable, theirs)}
    retriever._filters = None


def _qdrant(retriever: Any, narrowing: Narrowing) -> None:
    """Put our filter's portable part, if any, together with the user's into `qdrant_filters`."""
    if narrowing.portable is None:
        return
    theirs = retriever._kwargs.get("qdrant_filters")
    if theirs is None:  # that argument replaces all other conditions
        query = retriever._build_vector_store_query(QueryBundle("any"))
        theirs = retriever._vector_store._build_query_filter(query)
    both = forms.for_qdrant(narrowing.portable, theirs)
    retriever._kwargs = retriever._kwargs | {"qdrant_filters": both}


def _postgres(retriever: Any, narrowing: Narrowing) -> None:
    """Add our filter's portable part, if any, to the SQL statement of a copy of the store.

    It comes after the user's own changes to it. The user's store is first made to connect.
    """
    if (rule := narrowing.portable) is None:
        return
    retriever._vector_store._initialize()  # or every copy would open connections of its own
    store = copy.copy(retriever._vector_store)
    retriever._vector_store = store
    theirs = store._customize_query_fn

    def customized(statement: Any, table: Any, **settings: Any) -> Any:
        statement = theirs(statement, table, **settings) if theirs else statement
        return statement.where(forms.for_postgres(rule, table.metadata_))

    store._customize_query_fn = customized


def _any_other(retriever: Any, narrowing: Narrowing) -> None:
    """Add our plain equalities to the `MetadataFilters`. Only those are read alike by all.

    Nothing changes if the user's filters are joined by anything but "and".
    """
    theirs = retriever._filters or MetadataFilters(filters=[])
    ours = [
        MetadataFilter(key=part.field, value=part.values[0])
        for part in all_needed(narrowing.portable)
        if isinstance(part, Condition) and _is_one_harmless_value(part)
    ]
    if ours and theirs.condition in (None, "and"):
        retriever._filters = MetadataFilters(filters=[*theirs.filters, *ours])


def _is_one_harmless_value(condition: Condition) -> bool:
    """Return whether the condition is an equality with one value that needs no escaping."""
    texts = {str(value).lower() for value in condition.values}
    return condition.operator == "$in" and len(texts) == 1 and all(map(_HARMLESS.fullmatch, texts))


class _StoreKind(NamedTuple):
    """How one class of vector store takes our filters."""

    filtering: Filtering
    narrow: Callable[[Any, Narrowing], None]
    """Changes a copy of the user's retriever, so that it asks its store for less."""


_STORES = {
    "SimpleVectorStore": _StoreKind("whole", _in_memory),
    "FaissVectorStore": _StoreKind("whole", _faiss),
    "ChromaVectorStore": _StoreKind("equalities", _chroma),
    "QdrantVectorStore": _StoreKind("equalities", _qdrant),
    "PGVectorStore": _StoreKind("equalities", _postgres),
}
"""The known stores. They are listed by class name, as each lives in an optional package."""
_OTHER_STORE = _StoreKind("on trial", _any_other)


def filtering_of(retriever: Any) -> Filtering:
    """Return how far this retriever's store takes our filters."""
    return _kind_of(retriever).filtering if isinstance(retriever, VectorIndexRetriever) else "none"


def narrow(copied_retriever: Any, narrowing: Narrowing) -> None:
    """Change `copied_retriever` in place, so that it asks its store for less.

    Any but a `VectorIndexRetriever` is left as it is.
    """
    if isinstance(copied_retriever, VectorIndexRetriever):
        _kind_of(copied_retriever).narrow(copied_retriever, narrowing)


def _kind_of(retriever: Any) -> _StoreKind:
    """Return the entry for the exact class of the retriever's store, or that for all others."""
    return _STORES.get(type(retriever._vector_store).__name__, _OTHER_STORE)
