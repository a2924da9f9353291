"""The plain Python entry point."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from iter_plugins.core.errors import InputError, check_count
from iter_plugins.core.filters import FilterSpec, all_of
from iter_plugins.core.limits import MAX_K
from iter_plugins.core.passages import checked_query
from iter_plugins.core.profile import QueryFormat, Repeats
from iter_plugins.core.ranking import History, Ranker, SearchResult
from iter_plugins.core.session import Session
from iter_plugins.index.index import Index
from iter_plugins.runs.log import LogWriter
from iter_plugins.sources.wrapped import WrappedSource

if TYPE_CHECKING:
    from sentence_transformers import CrossEncoder


class Searcher:
    """Searches an index with the history of each run. One searcher serves many runs at once.

    Options left at None come from the model's profile.

    Args:
        k: Hits per search.
        repeats: "hide" withholds passages that the run was given, "hide-read" only those that it
            opened, "show" none.
        context_weight: How much the main question counts beside the sub-query. 0 is off.
        lexical_weight: How much BM25 counts beside the dense score. 0 is off.
        query_format: How history is written for the encoder; see docs/models.md.
        instruction: Replaces the instruction of a model that takes one.
        use_reasoning: False leaves the reasoning out of formats that hold it.
        query_model: A query encoder trained against this index. By default, the one that
            `iter-plugins learn` adopted; `index.model` is the index's own.
        reranker: A cross-encoder, or its hub id or folder, to reorder the best unseen hits.
        filter: A metadata filter for every search and visit.
        log: A file to which runs are appended.
    """

    def __init__(
        self,
        index: Index | WrappedSource,
        k: int = 10,
        *,
        repeats: Repeats | None = None,
        context_weight: float | None = None,
        lexical_weight: float | None = None,
        query_format: QueryFormat | None = None,
        instruction: str | None = None,
        use_reasoning: bool | None = None,
        query_model: str | os.PathLike[str] | None = None,
        reranker: str | os.PathLike[str] | CrossEncoder | None = None,
        filter: FilterSpec = None,
        log: str | os.PathLike[str] | None = None,
    ) -> None:
        check_count("k", k, MAX_K)
        if not isinstance(index, Index | WrappedSource):
            raise InputError(
                f"Expected an Index, not {type(index).__name__}. Open one with Index.open(path), "
                "or give your own store to IterRetriever.wrap."
            )
        if query_model is not None and not isinstance(index, Index):
            raise InputError("query_model needs an Index. A wrapped store embeds its own queries.")
        self.index = index if isinstance(index, Index) else None
        source = index._as_source(query_model) if isinstance(index, Index) else index
        profile = source.profile.changed(
            repeats=repeats,
            context_weight=context_weight,
            lexical_weight=lexical_weight,
            query_format=query_format,
            instruction=instruction,
            use_reasoning=use_reasoning,
        )
        self._ranker = Ranker(source, profile, k, all_of(filter), LogWriter(log) if log else None)
        if reranker is not None:
            from iter_plugins.encoders.reranker import Reranker

            self._ranker.reranker = Reranker(reranker)

    def session(self, question: str, *, filter: FilterSpec = None) -> Session:
        """Start the run for one main question. Use it in a `with` block."""
        return Session(self._ranker, question, filter)

    def search(
        self, query: str, *, k: int | None = None, filter: FilterSpec = None
    ) -> SearchResult:
        """One search without history. It is not logged."""
        return self._ranker.rank(checked_query(query), History(), k, filter)
