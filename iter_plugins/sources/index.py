"""Our own index as a source."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager

from iter_plugins.core.filters import Filter
from iter_plugins.core.passages import Passage
from iter_plugins.core.processes import in_forked_child, usable_cpus
from iter_plugins.core.profile import Profile
from iter_plugins.core.term_sequences import TermStatistics
from iter_plugins.core.words import Term
from iter_plugins.index.index import Index
from iter_plugins.index.pieces import StoredPieces
from iter_plugins.index.reader import Match
from iter_plugins.sources.base import Candidate, Request, Source
from iter_plugins.sources.vectors import query_vectors


class IndexSource(Source):
    """The best passages by vector and the best by terms, each with its dense score."""

    is_local = True

    def __init__(self, index: Index, query_model: str | os.PathLike[str] | None = None) -> None:
        self.index, self.encoder = index, index.query_encoder(query_model)
        self.profile, self.tokens = self.encoder.profile, self.encoder.tokens
        self._new_places()
        in_forked_child(self, IndexSource._new_places)

    @property
    def name(self) -> str:
        return str(self.index.reader.settings["id"])

    @property
    def term_statistics(self) -> TermStatistics | None:
        return self.index.reader.statistics

    def turn_for(self, request: Request) -> AbstractContextManager[object]:
        """Waiting searches share the encoder's pass. After it, only a few go on at a time."""
        query_vectors(request, self.encoder)
        return self._places

    def _new_places(self) -> None:
        # More threads than this spend their time handing Python's own lock to each other.
        self._places = threading.Semaphore(min(max(usable_cpus(), 2), 4))

    def search(self, request: Request) -> Sequence[Candidate]:
        matches = self._matches(request)
        request.scratch["rows"] = {match.row for match in matches}
        return _candidates(matches)

    def get(self, passage_id: str) -> Passage | None:
        return self.index.get(passage_id)

    def pieces(self, document_id: str) -> Sequence[Passage]:
        return StoredPieces(self.index.reader, document_id)

    def neighbours(self, passage_id: str) -> tuple[Passage | None, Passage | None]:
        with self.index.reader.snapshot() as store:
            return store.neighbour(passage_id, -1), store.neighbour(passage_id, +1)

    def named(self, request: Request, names: Iterable[int], limit: int) -> Sequence[Candidate]:
        vectors, known = query_vectors(request, self.encoder), request.scratch["rows"]
        return _candidates(
            self.index.reader.named(
                names, vectors, limit, request.filter, request.withheld, known, request.cache
            )
        )

    def lacking(self, terms: Sequence[Term], rule: Filter | None) -> Collection[Term]:
        return self.index.reader.lacking(terms, rule)

    def _matches(self, request: Request) -> list[Match]:
        return self.index.reader.search(
            query_vectors(request, self.encoder),
            request.terms,
            request.limit,
            request.filter,
            request.withheld,
            request.cache,
        )


class LexicalSource(IndexSource):
    """BM25 alone and without history: the baseline of an evaluation."""

    def __init__(self, index: Index) -> None:
        super().__init__(index, index.model)
        self.profile = Profile(repeats="show", context_weight=0, lexical_weight=0)

    def turn_for(self, request: Request) -> AbstractContextManager[object]:
        return self._places

    def _matches(self, request: Request) -> list[Match]:
        terms = dict.fromkeys(self.index.reader.analyzer.terms(request.query), 1.0)
        return self.index.reader.search(None, terms, request.limit, request.filter)


def _candidates(matches: Iterable[Match]) -> list[Candidate]:
    return [Candidate(passage, scores, None, terms) for passage, scores, terms, _ in matches]
