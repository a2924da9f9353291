"""Our own index as a source."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import Filter
from iter_plugins.core.passages import Passage
from iter_plugins.encoders.base import Encoder, Vectors
from iter_plugins.encoders.profiles import Profile
from iter_plugins.index.index import Index
from iter_plugins.index.reader import Match, Reader
from iter_plugins.sources.base import Candidate, Request, Source
from iter_plugins.system.processes import in_forked_child, usable_cpus
from iter_plugins.text.mentions import TermStatistics
from iter_plugins.text.words import Term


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
        with self.index.reader.snapshot() as database:
            return database.neighbour(passage_id, -1), database.neighbour(passage_id, +1)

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


def query_vectors(request: Request, encoder: Encoder) -> Vectors:
    """Rows: the blend, the query's own vector, and the question's if that counts."""
    if "vectors" not in request.scratch:
        cache, texts = request.cache, [request.encoded_query]
        if request.context_weight and request.encoded_question not in cache:
            query, cache[request.encoded_question] = encoder.encode_queries(
                [*texts, request.encoded_question]
            )
        else:
            [query] = encoder.encode_queries(texts, cache)
        rows = [query, query]
        if request.context_weight:
            question = cache[request.encoded_question]
            rows = [query + request.context_weight * question, query, question]
        request.scratch["vectors"] = np.array(rows, np.float32)
    vectors: Vectors = request.scratch["vectors"]
    return vectors


class StoredPieces(Sequence[Passage]):
    def __init__(self, reader: Reader, document: str) -> None:
        self._reader, self._document = reader, document
        self._read: dict[int, Passage] = {}
        with reader.snapshot() as database:
            self._numbers = range(1, database.piece_count(document) + 1)

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Passage]:
        return iter(self._reader.pieces(self._document))

    def __getitem__(self, at: Any) -> Any:
        numbers = self._numbers[at]
        return list(map(self._piece, numbers)) if isinstance(at, slice) else self._piece(numbers)

    def _piece(self, number: Any) -> Passage:
        if number not in self._read:
            with self._reader.snapshot() as database:
                piece = database.passage(f"{self._document}#{number}")
            if piece is None:
                raise InputError(f"{self._document!r} has just changed. Ask for it again.")
            self._read[number] = piece
        return self._read[number]
