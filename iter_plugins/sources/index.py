"""Our own index as a source. Beyond any other, it knows its terms, its names and its links."""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from typing import Any, TypeVar

import numpy as np

from iter_plugins.core.errors import FilterError, InputError
from iter_plugins.core.filters import Filter, all_of, fields_named, matches
from iter_plugins.core.passages import Passage
from iter_plugins.encoders.base import Vectors, unit
from iter_plugins.encoders.profiles import CONTEXT_WEIGHT, LEXICAL_WEIGHT, Profile
from iter_plugins.history.run import RunCache
from iter_plugins.index.backend import Backend, Match, Query
from iter_plugins.index.engines import check_can_rank
from iter_plugins.index.index import Index
from iter_plugins.sources.base import Candidate
from iter_plugins.sources.provider import Plan, Provider
from iter_plugins.system.blocking import in_background
from iter_plugins.system.processes import in_forked_child, lazy, usable_cpus
from iter_plugins.text.mentions import TermStatistics
from iter_plugins.text.words import Term

_Result = TypeVar("_Result")
_MOST_AHEAD = 128
"""How many of the texts that were last encoded ahead of a search are kept."""
_MOST_UNUSED = 16
"""Encoding ahead pauses once it was done this many times without a search."""
_FURTHEST_NEIGHBOUR = 2_000
"""How many records are looked through for a thread's messages."""
_LONGEST_THREAD = 32
"""The most messages of a thread that are given in one direction."""
_SIMILARITIES = ("similarity", "question", "conversation")
"""The score names for the rows of `IndexSource._vectors`, from the second on."""
_SURELY_NAMED = 0.3
"""How surely a query must name a file, for that file to be searched by itself too."""
_MOST_FILES_NAMED = 12
"""If more files than this are named equally surely, they are not searched by themselves."""
_LEAST_TRUST = 0.03
"""The square root of the least weight that vectors have while passages are still being encoded."""
_SMALL_CORPUS = 20
"""In a corpus of fewer passages, the mean similarity is shrunk towards 0."""
_FEWEST_FOR_A_TREND = 5
"""From so many candidates with vectors, their words' scores predict those of the others."""


@dataclass
class IndexProbe:
    """One search of the index, which may ask again for more, and follow links.

    Its candidates have these scores:

    - "dense": the similarity to the query, and "dense_mean", that of an average passage.
    - "similarity": that to the sub-query alone, from 0 for an average passage to 1.
    - "question": the same for the main question.
    - "conversation": the same for the earlier turns, of which "conversation_mean" is the 0.
    - "found_by_terms": a rough lexical score, 0 if only its vector found it.
    - "named_file": how surely the query names its file among look-alikes, if it names any.

    Without any vectors there are only the last two. A passage that still lacks its vector gets
    the scores that others with as good words have, so that it neither gains nor loses by that.
    """

    source: IndexSource
    plan: Plan
    vectors: Vectors | None
    terms: Mapping[Term, float]
    encoded_share: float = 1
    sequences: dict[str, bytes] = field(default_factory=dict)
    """The stored term sequence of each candidate."""
    _best_cosine: float = 0
    _files: dict[str, float] = field(default_factory=dict)
    """How surely the query names each file, by path."""
    _found: list[Match] = field(default_factory=list)

    def candidates(self, limit: int) -> list[Candidate]:
        """Search, and return the best by vector and by terms, also in files that the query names.

        Each of those searches gives up to `limit`, so there may be more in all.
        """
        backend = self._backend
        plan = self.plan
        self._found = backend.search(self._query, limit)
        if plan.lexical_weight:
            self._files = backend.file_names(plan.filter).named_by(plan.query, plan.question)
        best = max(self._files.values(), default=0)
        files = [path for path, sureness in self._files.items() if sureness == best]
        if best >= _SURELY_NAMED and len(files) <= _MOST_FILES_NAMED:
            within = replace(self._query, rule=all_of(self._query.rule, {"source": {"$in": files}}))
            both = [*self._found, *backend.search(within, limit)]
            self._found = list({match.row: match for match in both}.values())
        return self._candidates(self._found)

    def named(self, names: Iterable[int], limit: int) -> list[Candidate]:
        """Return up to `limit` passages that go by one of the names, and were not found before."""
        known = {match.row for match in self._found}
        linked = self._backend.named(names, self._query, limit, known)
        if all(len(match.vectors) for match in linked):
            return self._candidates(linked)
        return self._candidates([*self._found, *linked])[len(self._found) :]

    def statistics(self) -> TermStatistics | None:
        return self._backend.statistics(self.plan.filter)

    def get(self, passage_id: str) -> Passage | None:
        return self.source.get(passage_id)

    @property
    def _query(self) -> Query:
        """The backend's query. A conversation adds a second vector, steered by its turns."""
        plan = self.plan
        vectors = []
        if self.vectors is not None:
            steered = [self.vectors[0] + conversation for conversation in self.vectors[3:]]
            vectors = [self.vectors[0], *steered]
        rule = all_of(plan.filter, plan.where)
        return Query(self.terms, vectors, rule, plan.withheld, plan.cache)

    def _candidates(self, matches: Sequence[Match]) -> list[Candidate]:
        """Return the matches as candidates with their scores, and keep their term sequences."""
        self.sequences.update((match.passage.id, match.terms) for match in matches)
        scores = {"found_by_terms": [match.word_score for match in matches]}
        if self._files:
            sources = [str(match.passage.metadata.get("source")) for match in matches]
            scores["named_file"] = [self._files.get(source, 0) for source in sources]
        if self.vectors is not None and any(len(match.vectors) for match in matches):
            scores |= self._dense_scores(matches, self.vectors)
        return [
            Candidate(match.passage, dict(zip(scores, own, strict=True)))
            for match, *own in zip(matches, *scores.values(), strict=True)
        ]

    def _dense_scores(self, matches: Sequence[Match], probes: Vectors) -> dict[str, list[float]]:
        """Return the scores that come from vectors: by name, a value for each match."""
        backend = self._backend
        cosines = _cosines(matches, probes).tolist()
        if self.encoded_share < 1:
            # Until half are there, vectors only order what words cannot tell apart.
            trust = max(2 * self.encoded_share - 1, _LEAST_TRUST) ** 2
            self._best_cosine = self._best_cosine or max(cosines[0])
            best = self._best_cosine
            cosines[0] = [best - trust * (best - cosine) for cosine in cosines[0]]
        means = (probes @ backend.mean_vector()).tolist()
        # In a corpus of a few passages the mean is the passage itself.
        may_be_small = len(self._found) < _SMALL_CORPUS
        shrinking = min(1, self.source.count() / _SMALL_CORPUS) if may_be_small else 1
        scores = {"dense": cosines[0], "dense_mean": [means[0]] * len(matches)}
        for name, column, mean in zip(_SIMILARITIES, cosines[1:], means[1:], strict=False):
            centre = mean * shrinking
            scores[name] = [(cosine - centre) / max(1 - centre, 0.01) for cosine in column]
            if name == "conversation":
                scores["conversation_mean"] = [centre] * len(matches)
        return scores

    @lazy
    def _backend(self) -> Backend:
        """Looked up once, since each look-up checks whether the index was replaced."""
        return self.source.backend


def _cosines(matches: Sequence[Match], probes: Vectors) -> Vectors:
    """Return the cosine of each probe vector (rows) with each match's best window (columns).

    A match without vectors gets an estimate from its lexical score.
    """
    counts = np.array([len(match.vectors) for match in matches])
    is_encoded = counts > 0
    windows = np.concatenate([match.vectors for match in matches if len(match.vectors)])
    starts = (counts.cumsum() - counts)[is_encoded]
    known: Vectors = np.maximum.reduceat(probes @ windows.T, starts, axis=1)
    if is_encoded.all():
        return known
    words = np.array([match.word_score for match in matches])
    is_example = words[is_encoded] > 0
    cosines = np.empty((len(probes), len(matches)), np.float32)
    for at, column in enumerate(known):
        cosines[at] = column.mean()
        if is_example.sum() >= _FEWEST_FOR_A_TREND:
            cosines[at] = _trend(words[is_encoded][is_example], column[is_example], words)
        cosines[at, is_encoded] = column
    return cosines


def _trend(known_x: Any, known_y: Any, x: Any) -> Any:
    """Return the values at x, at most 1, of the least-squares line. Its slope is never negative."""
    offsets = known_x - known_x.mean()
    slope = max(offsets @ known_y / max(offsets @ offsets, 1e-9), 0)
    return np.minimum(known_y.mean() + slope * (x - known_x.mean()), 1)


class IndexSource(Provider):
    """An `Index` as a source, which the pipeline searches through `probe`."""

    is_local = True
    has_lookup = True
    _ahead: dict[str, Future[dict[str, Vectors]]]
    """The background job that encodes each text. Replaced and never changed, so needs no lock."""

    def __init__(self, index: Index, query_model: str | os.PathLike[str] | None = None) -> None:
        """Load the index's query encoder, if it has a model, and check that it can rank there."""
        self.index = index
        self._name = str(index.backend.settings["id"])
        self.analyzer = index.backend.analyzer
        self.encoder = index.query_encoder(query_model)
        self.profile = self.encoder.profile if self.encoder else Profile()
        if self.encoder:
            self.tokens = self.encoder.tokens
            check_can_rank(self.encoder, proposes_by_vector=index.backend.proposes_by_vector)
        self._start_anew()
        in_forked_child(self, IndexSource._start_anew)

    @property
    def name(self) -> str:
        return self._name

    @property
    def cache_key(self) -> object:
        return self._name, self.encoder

    @property
    def backend(self) -> Backend:
        return self.index.backend

    def count(self) -> int:
        """Return the number of passages in the index."""
        return len(self.index)

    def encoded_share(self) -> float:
        if self.encoder is None:
            return 0
        with self.backend.snapshot() as records:
            unencoded = records.unencoded_count()
            return 1 - unencoded / records.count() if unencoded else 1

    def profile_for_now(self, profile: Profile) -> Profile:
        """Return the profile, with BM25 turned on unless every passage has a vector.

        A format that holds more than the sub-query then gets the default context weight too.
        """
        if profile.lexical_weight or self.encoded_share() == 1:
            return profile
        reads_question = profile.query_format != "subquery"
        context_weight = CONTEXT_WEIGHT if reads_question else None
        return profile.changed(lexical_weight=LEXICAL_WEIGHT, context_weight=context_weight)

    async def whole(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """Do the work, and again if the index is replaced meanwhile, lest it mix two indexes."""
        while True:
            backend = self.backend
            try:
                result = await work()
            except Exception:
                if self.backend is backend:
                    raise
            else:
                if self.backend is backend:
                    return result

    @contextmanager
    def probe(self, plan: Plan, terms: Mapping[Term, float]) -> Iterator[IndexProbe]:
        """Encode the plan's texts, and open one search.

        Waiting searches share the encoder's pass. After it, only a few go on at a time.
        """
        share = self.encoded_share()
        if not (plan.lexical_weight or self.backend.proposes_by_vector):
            terms = {**dict.fromkeys(self.backend.analyzer.terms(plan.query), 1.0), **terms}
        vectors = self._vectors(plan) if share else None
        probe = IndexProbe(self, plan, vectors, terms, share)
        with self._places:
            yield probe

    def check_filter(self, rule: Filter | None) -> None:
        """Raise FilterError if the filter names `section` and passes a piece that spans several."""
        if not rule or "section" not in fields_named(rule):
            return
        if name := self.backend.mixed_piece(rule):
            raise FilterError(
                f"The filter on 'section' cannot be kept, as {name!r} holds several sections. An "
                "earlier release or a splitter of yours made it. Index its file again, without "
                "splitter=."
            )

    def get(self, passage_id: str) -> Passage | None:
        return self.index.get(passage_id)

    def pieces(self, document_id: str) -> Sequence[Passage]:
        return StoredPieces(self.backend, document_id)

    def thread(self, passage: Passage, step: int, rule: Filter | None) -> Iterator[Passage]:
        """Return the neighbours with the passage's title and origin, skipping hidden records.

        They end at the first other record, or at `_LONGEST_THREAD`. Without a title there are none.
        """
        with self.backend.snapshot() as records:
            beside = records.beside(passage.id, step, _FURTHEST_NEIGHBOUR)
            allowed = (record for record in beside if matches(rule, record.passage.metadata))
            own = next(allowed, None) if passage.title else None
            alike = takewhile(
                lambda record: own and (record.title, record.origin) == (own.title, own.origin),
                allowed,
            )
            return iter([record.passage for record in islice(alike, _LONGEST_THREAD)])

    def question_vector(self, encoded_question: str, cache: RunCache) -> Vectors | None:
        if self.encoder is None or self.encoded_share() < 1:
            return None
        if not self._is_ready(encoded_question, cache):
            [cache[encoded_question]] = self.encoder.encode_queries([encoded_question])
        vector: Vectors = cache[encoded_question]
        return vector

    def prepare(self, texts: Sequence[str], question: str) -> None:
        """Encode what a run's first search will need, while its model thinks.

        This pauses while runs start and none of them searches.
        """
        new = [text for text in dict.fromkeys(texts) if text not in self._ahead]
        if new and self.encoder and self._unused < _MOST_UNUSED:
            self._unused += 1
            job = in_background(self._prepared, new, question)
            entries = list(self._ahead.items()) + [(text, job) for text in new]
            self._ahead = dict(entries[-_MOST_AHEAD:])

    def _prepared(self, texts: Sequence[str], question: str) -> dict[str, Vectors]:
        """Return each text's vector, and warm the caches of the question's terms and their IDF."""
        assert self.encoder is not None
        vectors = self.encoder.encode_queries(texts)
        backend = self.backend
        if statistics := backend.statistics(None):
            statistics.rarities(backend.analyzer.terms(question))  # both keep their results
        return dict(zip(texts, vectors, strict=True))

    def _is_ready(self, text: str, cache: RunCache) -> bool:
        """Return whether the text's vector is in `cache`, after moving it there from any job.

        It waits for that job, and lets `prepare` resume if that has paused.
        """
        self._unused = 0
        if text in cache:
            return True
        job = self._ahead.get(text)
        if job and job.exception() is None:
            cache[text] = job.result()[text]
        return text in cache

    def _vectors(self, plan: Plan) -> Vectors:
        """Return a search's vectors as rows.

        The first is the query's plus the weighted question's, and the second the query's alone. If
        the plan has a context weight or earlier turns, the question's follows, or the query's in
        its place. The conversation's comes last, if there are earlier turns.
        """
        assert self.encoder is not None
        cache = plan.cache
        query = plan.encoded_query
        question = plan.encoded_question
        context = [question] if plan.context_weight else []
        context += [text for text, _ in plan.earlier_turns]
        if new := [text for text in dict.fromkeys(context) if not self._is_ready(text, cache)]:
            of_query, *vectors = self.encoder.encode_queries([query, *new])
            cache.update(zip(new, vectors, strict=True))
        elif self._is_ready(query, cache):
            of_query = cache[query]
        else:
            [of_query] = self.encoder.encode_queries([query], cache)
        of_question = cache[question] if plan.context_weight else of_query
        rows = [of_query + plan.context_weight * of_question, of_query]
        if context:
            rows.append(of_question)
        if plan.earlier_turns:
            rows.append(unit(sum(share * cache[text] for text, share in plan.earlier_turns)))
        return np.array(rows, np.float32)

    def _start_anew(self) -> None:
        """Reset all that involves threads, which a forked child does not inherit."""
        self._ahead = {}
        self._unused = 0
        # More threads than this spend their time handing Python's own lock to each other.
        self._places = threading.Semaphore(min(max(usable_cpus(), 2), 4))


class LexicalSource(IndexSource):
    """BM25 alone and without history: the baseline of an evaluation."""

    def __init__(self, index: Index) -> None:
        super().__init__(index, index.model)
        self.profile = Profile(repeats="show", context_weight=0, lexical_weight=0)

    def profile_for_now(self, profile: Profile) -> Profile:
        return profile

    @contextmanager
    def probe(self, plan: Plan, terms: Mapping[Term, float]) -> Iterator[IndexProbe]:
        """Open one search by the query's own terms, at equal weights. `terms` is not used."""
        own_terms = self.backend.analyzer.terms(plan.query)
        yield IndexProbe(self, plan, None, dict.fromkeys(own_terms, 1))


class StoredPieces(Sequence[Passage]):
    """The pieces of a split document, read one at a time, so that its length does not matter."""

    def __init__(self, backend: Backend, document: str) -> None:
        """Count the document's pieces in the index. None of them is read yet."""
        self._backend = backend
        self._document = document
        self._read: dict[int, Passage] = {}
        with backend.snapshot() as records:
            self._numbers = range(1, records.piece_count(document) + 1)

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Passage]:
        with self._backend.snapshot() as records:
            return iter(records.pieces(self._document))

    def __getitem__(self, at: Any) -> Any:
        numbers = self._numbers[at]
        return list(map(self._piece, numbers)) if isinstance(at, slice) else self._piece(numbers)

    def _piece(self, number: Any) -> Passage:
        """Return the chunk of this number, from 1, read only once. Raises InputError if gone."""
        if number not in self._read:
            with self._backend.snapshot() as records:
                piece = records.passage(f"{self._document}#{number}")
            if piece is None:
                raise InputError(f"{self._document!r} has just changed. Ask for it again.")
            self._read[number] = piece
        return self._read[number]
