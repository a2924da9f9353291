"""Score: the blend, and on top of it the ranker's weighted signals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from iter_plugins.core.filters import matches
from iter_plugins.core.passages import Hit, Passage
from iter_plugins.history.considered import Considered
from iter_plugins.history.context import History
from iter_plugins.ranking.blend import blend, rough_blend
from iter_plugins.ranking.pool import Pool
from iter_plugins.ranking.query_terms import QueryTerms
from iter_plugins.ranking.signals import OF_SEARCH, SIGNALS
from iter_plugins.ranking.situation import Situation
from iter_plugins.ranking.term_counts import Scores
from iter_plugins.ranking.trail import Finding, Trail, findings_at
from iter_plugins.ranking.weights import Weights
from iter_plugins.sources.base import Request, Source

_LINKED, _BEST, _MOST_MENTIONS, _LOGGED = 10, 2, 100, 40


@dataclass
class Scored:
    pool: Pool
    parts: dict[str, Scores]
    """What the blend and each signal add to the score."""
    signals: dict[str, Scores] = field(default_factory=dict)
    """The same before their weights, and in units of the spread. Empty if only the blend ranks."""

    @property
    def scores(self) -> Scores:
        return np.asarray(np.sum(list(self.parts.values()), axis=0))

    def hits(self, positions: Sequence[int]) -> list[Hit]:
        if not positions:
            return []
        table = np.array(list(self.parts.values()))[:, positions].T.tolist()
        hits = []
        for at, parts in zip(positions, table, strict=True):
            candidate = self.pool.candidates[at]
            signals = {name: part for name, part in zip(self.parts, parts, strict=True) if part}
            ours = {"original": candidate.original, "score": sum(parts), "signals": signals}
            hits.append(Hit(**vars(candidate.passage) | ours))
        return hits

    def considered(self, order: Sequence[int], is_withheld: Sequence[bool]) -> Considered | None:
        """What fitting needs to know of the best candidates."""
        if not self.signals:
            return None
        best = [at for at in order if not is_withheld[at]][:_LOGGED]
        passages = [self.pool.candidates[at].passage for at in best]
        values = np.array(list(self.signals.values()))[:, best].T
        documents = [p.document_id if p.part else "" for p in passages]
        return Considered([p.id for p in passages], documents, list(self.signals), values)


def score(
    source: Source,
    request: Request,
    terms: QueryTerms,
    pool: Pool,
    weights: Weights | None,
    history: History | None,
) -> Scored:
    """The pool may grow by candidates that links lead to. `history` is None if it is turned off."""
    # A store has no links to follow, and outside a run the other signals are not worth their time.
    is_lone = not source.is_local and not request.question
    if weights is None or not request.lexical_weight or not pool.candidates or is_lone:
        return Scored(pool, {"blend": blend(request, terms, pool)[0]})

    def with_text(passage: Passage) -> Passage | None:
        is_kept = isinstance(passage, Hit) and passage.text
        whole = source.get(passage.id) if source.is_local and not is_kept else passage
        return whole if whole and whole.text and matches(request.filter, whole.metadata) else None

    trail = Trail.of(history, pool, with_text) if history else Trail()
    if source.is_local:
        pool = _with_linked(source, request, pool, trail)
    scores, spread = blend(request, terms, pool)
    best = _best(scores, pool, request)
    behind = (scores.max() - scores) / spread
    situation = Situation(pool, behind, pool.analyzer.terms(request.query), trail, best)
    signals = {
        name: signal(situation) for name, signal in (SIGNALS if history else OF_SEARCH).items()
    }
    parts = {"blend": scores} | {
        name: spread * weights.relative(name) * values for name, values in signals.items()
    }
    return Scored(pool, parts, {"blend": -behind} | signals)


def _best(scores: Scores, pool: Pool, request: Request) -> list[Finding]:
    return findings_at((-scores).argsort(kind="stable")[:_BEST].tolist(), pool, request.cache)


def _with_linked(source: Source, request: Request, pool: Pool, trail: Trail) -> Pool:
    """Adds what this search's best, and the passages given before, point to."""
    best = _best(rough_blend(request, pool), pool, request)
    linking = [*best, *(one for one, _ in sorted(trail.given, key=lambda given: -given[1]))]
    mentions = islice((name for finding in linking for name in finding.mentions), _MOST_MENTIONS)
    linked = source.named(request, dict.fromkeys(mentions), _LINKED)
    linked = [one for one in linked if matches(request.filter, one.passage.metadata)]
    return Pool([*pool.candidates, *linked], pool.analyzer, pool.corpus)
