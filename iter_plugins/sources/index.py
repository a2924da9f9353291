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
from iter_plugins.system.processes import in_forked_child, usable_cpus
from iter_plugins.text.mentions import TermStatistics
from iter_plugins.text.words import Term

_Result = TypeVar("_Result")
_MOST_AHEAD, _MOST_UNUSED = 128, 16
_FURTHEST_NEIGHBOUR, _LONGEST_THREAD = 2_000, 32


_SIMILARITIES = ("similarity", "question", "conversation")
_SURELY_NAMED = 0.3
_MOST_FILES_NAMED = 12
"""The best of so few files are searched by themselves too."""
_LEAST_TRUST = 0.03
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

    Without any vectors there is only the last. A passage that still lacks its vector gets the
    scores that others with as good words have, so that it neither gains nor loses by that.
    """

    source: IndexSource
    plan: Plan
    vectors: Vectors | None
    terms: Mapping[Term, float]
    encoded_share: float = 1
    sequences: dict[str, bytes] = field(default_factory=dict)
    """The stored term sequence of each candidate."""
    _best: float = 0
    _files: dict[str, float] = field(default_factory=dict)
    _found: list[Match] = field(default_factory=list)

    def candidates(self, limit: int) -> list[Candidate]:
        backend = self.source.backend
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
        known = {match.row for match in self._found}
        linked = self.source.backend.named(names, self._query, limit, known)
        if all(len(match.vectors) for match in linked):
            return self._candidates(linked)
        return self._candidates([*self._found, *linked])[len(self._found) :]

    def statistics(self) -> TermStatistics | None:
        return self.source.backend.statistics(self.plan.filter)

    def get(self, passage_id: str) -> Passage | None:
        return self.source.get(passage_id)

    @property
    def _query(self) -> Query:
        plan = self.plan
        vectors = []
        if self.vectors is not None:
            steered = [self.vectors[0] + conversation for conversation in self.vectors[3:]]
            vectors = [self.vectors[0], *steered]
        return Query(
            self.terms, vectors, all_of(plan.filter, plan.where), plan.withheld, plan.cache
        )

    def _candidates(self, matches: Sequence[Match]) -> list[Candidate]:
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
        """Each score by its name, for all matches."""
        backend = self.source.backend
        cosines = _cosines(matches, probes).tolist()
        if self.encoded_share < 1:
            # Until half are there, vectors only order what words cannot tell apart.
            trust = max(2 * self.encoded_share - 1, _LEAST_TRUST) ** 2
            self._best = self._best or max(cosines[0])
            cosines[0] = [self._best - trust * (self._best - cosine) for cosine in cosines[0]]
        means = (probes @ backend.mean_vector()).tolist()
        # In a corpus of a few passages the mean is the passage itself.
        shrinking = min(1, self.source.count() / 20) if len(self._found) < 20 else 1
        scores = {"dense": cosines[0], "dense_mean": [means[0]] * len(matches)}
        for name, column, mean in zip(_SIMILARITIES, cosines[1:], means[1:], strict=False):
            centre = mean * shrinking
            scores[name] = [(cosine - centre) / max(1 - centre, 0.01) for cosine in column]
            if name == "conversation":
                scores["conversation_mean"] = [centre] * len(matches)
        return scores


def _cosines(matches: Sequence[Match], probes: Vectors) -> Vectors:
    """By probe and match: that of the best window, or an estimate if the match has no vector."""
    counts = np.array([len(match.vectors) for match in matches])
    is_encoded = counts > 0
    windows = probes @ np.concatenate([m.vectors for m in matches if len(m.vectors)]).T
    known: Vectors = np.maximum.reduceat(windows, (counts.cumsum() - counts)[is_encoded], axis=1)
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
    """The values at x of the line that fits the known points best. It never falls."""
    offsets = known_x - known_x.mean()
    slope = max(offsets @ known_y / max(offsets @ offsets, 1e-9), 0)
    return np.minimum(known_y.mean() + slope * (x - known_x.mean()), 1)


class IndexSource(Provider):
    """The pipeline searches it through `probe`."""

    is_local = True
    has_lookup = True
    _ahead: dict[str, Future[dict[str, Vectors]]]

    def __init__(self, index: Index, query_model: str | os.PathLike[str] | None = None) -> None:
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
        return len(self.index)

    def encoded_share(self) -> float:
        if self.encoder is None:
            return 0
        with self.backend.snapshot() as records:
            unencoded = records.unencoded_count()
            return 1 - unencoded / records.count() if unencoded else 1

    def profile_for_now(self, profile: Profile) -> Profile:
        """A ranking by vectors alone would miss the passages that lack them, so words join in."""
        if profile.lexical_weight or self.encoded_share() == 1:
            return profile
        reads_question = profile.query_format != "subquery"
        context_weight = CONTEXT_WEIGHT if reads_question else None
        return profile.changed(lexical_weight=LEXICAL_WEIGHT, context_weight=context_weight)

    async def whole(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """Done again if the folder is replaced meanwhile, so that nothing mixes two indexes."""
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
        """Waiting searches share the encoder's pass. After it, only a few go on at a time."""
        share = self.encoded_share()
        if not (plan.lexical_weight or self.backend.proposes_by_vector):
            terms = {**dict.fromkeys(self.backend.analyzer.terms(plan.query), 1.0), **terms}
        probe = IndexProbe(self, plan, self._vectors(plan) if share else None, terms, share)
        with self._places:
            yield probe

    def check_filter(self, rule: Filter | None) -> None:
        if rule and "section" in fields_named(rule) and (name := self.backend.mixed_piece(rule)):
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
        """Records that follow each other under one title, as if hidden ones were not there."""
        with self.backend.snapshot() as records:
            beside = records.beside(passage.id, step, _FURTHEST_NEIGHBOUR)
            allowed = (one for one in beside if matches(rule, one.passage.metadata))
            own = next(allowed, None) if passage.title else None
            alike = takewhile(
                lambda one: own and (one.title, one.origin) == (own.title, own.origin), allowed
            )
            return iter([one.passage for one in islice(alike, _LONGEST_THREAD)])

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
            self._ahead = dict(
                [*list(self._ahead.items()), *((text, job) for text in new)][-_MOST_AHEAD:]
            )

    def _prepared(self, texts: Sequence[str], question: str) -> dict[str, Vectors]:
        assert self.encoder is not None
        vectors = self.encoder.encode_queries(texts)
        backend = self.backend
        if statistics := backend.statistics(None):
            statistics.rarities(backend.analyzer.terms(question))  # both keep their results
        return dict(zip(texts, vectors, strict=True))

    def _is_ready(self, text: str, cache: RunCache) -> bool:
        self._unused = 0
        if text not in cache and (job := self._ahead.get(text)) and job.exception() is None:
            cache[text] = job.result()[text]
        return text in cache

    def _vectors(self, plan: Plan) -> Vectors:
        """Rows: the query's with the question's, its own, the question's, the conversation's."""
        assert self.encoder is not None
        cache, query, question = plan.cache, plan.encoded_query, plan.encoded_question
        texts = [question] * bool(plan.context_weight) + [text for text, _ in plan.earlier_turns]
        if new := [text for text in dict.fromkeys(texts) if not self._is_ready(text, cache)]:
            own, *vectors = self.encoder.encode_queries([query, *new])
            cache.update(zip(new, vectors, strict=True))
        elif self._is_ready(query, cache):
            own = cache[query]
        else:
            [own] = self.encoder.encode_queries([query], cache)
        asked = cache[question] if plan.context_weight else own
        rows = [own + plan.context_weight * asked, own, asked]
        if plan.earlier_turns:
            rows.append(unit(sum(share * cache[text] for text, share in plan.earlier_turns)))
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

    def profile_for_now(self, profile: Profile) -> Profile:
        return profile

    @contextmanager
    def probe(self, plan: Plan, terms: Mapping[Term, float]) -> Iterator[IndexProbe]:
        own_terms = self.backend.analyzer.terms(plan.query)
        yield IndexProbe(self, plan, None, dict.fromkeys(own_terms, 1))


class StoredPieces(Sequence[Passage]):
    """The pieces of a split document, read one at a time, so that its length does not matter."""

    def __init__(self, backend: Backend, document: str) -> None:
        self._backend, self._document = backend, document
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
        if number not in self._read:
            with self._backend.snapshot() as records:
                piece = records.passage(f"{self._document}#{number}")
            if piece is None:
                raise InputError(f"{self._document!r} has just changed. Ask for it again.")
            self._read[number] = piece
        return self._read[number]
