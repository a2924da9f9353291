"""Our own index as a source. Beyond any other, it knows its terms, its names and its links."""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any, TypeVar

import numpy as np

from iter_plugins.core.errors import FilterError, InputError
from iter_plugins.core.filters import Filter, all_of, fields_named, matches
from iter_plugins.core.passages import Passage
from iter_plugins.encoders.base import Vectors, unit
from iter_plugins.encoders.profiles import Profile
from iter_plugins.history.run import RunCache
from iter_plugins.index.index import Index
from iter_plugins.index.reader import Match, Reader
from iter_plugins.sources.base import Candidate, Request, Source
from iter_plugins.system.blocking import in_background
from iter_plugins.system.processes import in_forked_child, usable_cpus
from iter_plugins.text.words import Term

_Result = TypeVar("_Result")
_MOST_AHEAD, _MOST_UNUSED = 128, 16
_FURTHEST_NEIGHBOUR, _LONGEST_THREAD = 2_000, 32


@dataclass
class Probe:
    """One search of the index, which may ask again for more, and follow links.

    Its candidates have these scores:

    - "dense": the similarity to the query, and "dense_mean", that of an average passage.
    - "similarity": that to the sub-query alone, from 0 for an average passage to 1.
    - "question": the same for the main question.
    - "conversation": the same for the earlier turns, of which "conversation_mean" is the 0.
    - "found_by_terms": a rough lexical score, 0 if only its vector found it.
    """

    source: IndexSource
    request: Request
    vectors: Vectors | None
    terms: Mapping[Term, float]
    sequences: dict[str, bytes] = field(default_factory=dict)
    """The stored term sequence of each candidate."""
    _rows: set[int] = field(default_factory=set)

    def candidates(self, limit: int) -> list[Candidate]:
        """The best passages by vector, and the best by terms."""
        asked = self.request
        matches = self.source.reader.search(
            self.vectors, self.terms, limit, self._rule, asked.withheld, asked.cache
        )
        self._rows = {match.row for match in matches}
        return self._candidates(matches)

    def named(self, names: Iterable[int], limit: int) -> list[Candidate]:
        """Further candidates, which go by one of the names."""
        assert self.vectors is not None
        asked = self.request
        return self._candidates(
            self.source.reader.named(
                names, self.vectors, limit, self._rule, asked.withheld, self._rows, asked.cache
            )
        )

    @property
    def _rule(self) -> Filter | None:
        return all_of(self.request.filter, self.request.where)

    def _candidates(self, matches: Sequence[Match]) -> list[Candidate]:
        self.sequences.update((match.passage.id, match.terms) for match in matches)
        return [Candidate(match.passage, match.scores) for match in matches]


class IndexSource(Source):
    """The pipeline searches it through `probe`."""

    is_local = True
    _ahead: dict[str, Future[dict[str, Vectors]]]

    def __init__(self, index: Index, query_model: str | os.PathLike[str] | None = None) -> None:
        self.index, self._name = index, str(index.reader.settings["id"])
        self.encoder = index.query_encoder(query_model)
        self.profile, self.tokens = self.encoder.profile, self.encoder.tokens
        self._start_anew()
        in_forked_child(self, IndexSource._start_anew)

    @property
    def name(self) -> str:
        return self._name

    @property
    def cache_key(self) -> object:
        return self._name, self.encoder

    @property
    def reader(self) -> Reader:
        return self.index.reader

    async def whole(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """Done again if the folder is replaced meanwhile, so that nothing mixes two indexes."""
        while True:
            reader = self.reader
            try:
                result = await work()
            except Exception:
                if self.reader is reader:
                    raise
            else:
                if self.reader is reader:
                    return result

    @contextmanager
    def probe(self, request: Request, terms: Mapping[Term, float]) -> Iterator[Probe]:
        """Waiting searches share the encoder's pass. After it, only a few go on at a time."""
        probe = Probe(self, request, self._vectors(request), terms)
        with self._places:
            yield probe

    def check_filter(self, rule: Filter | None) -> None:
        if rule and "section" in fields_named(rule) and (name := self.reader.mixed_piece(rule)):
            raise FilterError(
                f"The filter on 'section' cannot be kept, as {name!r} holds several sections. An "
                "earlier release or a splitter of yours made it. Index its file again, without "
                "splitter=."
            )

    def get(self, passage_id: str) -> Passage | None:
        return self.index.get(passage_id)

    def pieces(self, document_id: str) -> Sequence[Passage]:
        return StoredPieces(self.reader, document_id)

    def thread(self, passage: Passage, step: int, rule: Filter | None) -> Iterator[Passage]:
        """Records that follow each other under one title, as if hidden ones were not there."""
        with self.reader.snapshot() as database:
            beside = database.beside(passage.id, step, _FURTHEST_NEIGHBOUR)
            allowed = (one for one in beside if matches(rule, one.passage.metadata))
            own = next(allowed, None) if passage.title else None
            alike = takewhile(
                lambda one: own and (one.title, one.origin) == (own.title, own.origin), allowed
            )
            return iter([one.passage for one in islice(alike, _LONGEST_THREAD)])

    def question_vector(self, encoded_question: str, cache: RunCache) -> Vectors:
        if not self._is_ready(encoded_question, cache):
            [cache[encoded_question]] = self.encoder.encode_queries([encoded_question])
        vector: Vectors = cache[encoded_question]
        return vector

    def prepare(self, texts: Sequence[str], question: str) -> None:
        """Encode what a run's first search will need, while its model thinks.

        This pauses while runs start and none of them searches.
        """
        new = [text for text in dict.fromkeys(texts) if text not in self._ahead]
        if new and self._unused < _MOST_UNUSED:
            self._unused += 1
            job = in_background(self._prepared, new, question)
            self._ahead = dict(
                [*list(self._ahead.items()), *((text, job) for text in new)][-_MOST_AHEAD:]
            )

    def _prepared(self, texts: Sequence[str], question: str) -> dict[str, Vectors]:
        vectors = self.encoder.encode_queries(texts)
        reader = self.reader
        if statistics := reader.statistics(None):
            for term in reader.analyzer.terms(question):
                statistics.rarity(term)  # both keep what they have worked out
        return dict(zip(texts, vectors, strict=True))

    def _is_ready(self, text: str, cache: RunCache) -> bool:
        self._unused = 0
        if text not in cache and (job := self._ahead.get(text)) and job.exception() is None:
            cache[text] = job.result()[text]
        return text in cache

    def _vectors(self, request: Request) -> Vectors:
        """Rows: the query's with the question's, its own, the question's, the conversation's."""
        cache, query, question = request.cache, request.encoded_query, request.encoded_question
        texts = [question] * bool(request.context_weight) + [
            text for text, _ in request.earlier_turns
        ]
        if new := [text for text in dict.fromkeys(texts) if not self._is_ready(text, cache)]:
            own, *vectors = self.encoder.encode_queries([query, *new])
            cache.update(zip(new, vectors, strict=True))
        elif self._is_ready(query, cache):
            own = cache[query]
        else:
            [own] = self.encoder.encode_queries([query], cache)
        asked = cache[question] if request.context_weight else own
        rows = [own + request.context_weight * asked, own, asked]
        if request.earlier_turns:
            rows.append(unit(sum(share * cache[text] for text, share in request.earlier_turns)))
        return np.array(rows if texts else rows[:2], np.float32)

    def _start_anew(self) -> None:
        self._ahead = {}
        self._unused = 0
        # More threads than this spend their time handing Python's own lock to each other.
        self._places = threading.Semaphore(min(max(usable_cpus(), 2), 4))


class LexicalSource(IndexSource):
    """BM25 alone and without history: the baseline of an evaluation."""

    def __init__(self, index: Index) -> None:
        super().__init__(index, index.model)
        self.profile = Profile(repeats="show", context_weight=0, lexical_weight=0)

    @contextmanager
    def probe(self, request: Request, terms: Mapping[Term, float]) -> Iterator[Probe]:
        yield Probe(
            self, request, None, dict.fromkeys(self.reader.analyzer.terms(request.query), 1)
        )


class StoredPieces(Sequence[Passage]):
    """The pieces of a split document, read one at a time, so that its length does not matter."""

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
