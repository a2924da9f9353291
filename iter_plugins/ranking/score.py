"""The blend of relevance, the main question and BM25, and on top of it the weighted signals."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.filters import matches
from iter_plugins.core.passages import Hit, Passage
from iter_plugins.history.context import History
from iter_plugins.history.records import Considered
from iter_plugins.ranking.signals import OF_SEARCH, SIGNALS, Situation
from iter_plugins.ranking.terms import Floats, Pool
from iter_plugins.ranking.trail import Finding, Trail, findings_at
from iter_plugins.ranking.weights import Weights
from iter_plugins.sources.base import Candidate
from iter_plugins.sources.provider import Plan, Probe
from iter_plugins.text.mentions import NUMBERED_PART, definition_name, part_name

_LINKED, _BEST, _MOST_MENTIONS, _LOGGED = 10, 2, 100, 40
_SHORT_QUERY_TERMS = 3


@dataclass
class Scored:
    pool: Pool
    parts: dict[str, Floats]
    """What the blend and each signal add to the score."""
    signals: dict[str, Floats] = field(default_factory=dict)
    """The same before their weights, and in units of the spread. Empty if only the blend ranks."""

    @property
    def scores(self) -> Floats:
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
    plan: Plan,
    pool: Pool,
    weights: Weights | None,
    history: History | None,
    probe: Probe | None,
) -> Scored:
    """`history` is None if it is turned off. With a `probe`, links may add to the pool."""
    # A store has no links to follow, and outside a run the other signals are not worth their time.
    is_lone = probe is None and not plan.question
    if weights is None or not plan.lexical_weight or not pool.candidates or is_lone:
        scored = Scored(pool, {"blend": blend(plan, pool)[0]})
        if probe and plan.lexical_weight and pool.candidates:
            _keep_sole_holder_first(scored)
        return scored

    def with_text(passage: Passage) -> Passage | None:
        is_kept = isinstance(passage, Hit) and passage.text
        whole = probe.get(passage.id) if probe and not is_kept else passage
        return whole if whole and whole.text and matches(plan.filter, whole.metadata) else None

    trail = Trail.of(history, pool, with_text) if history else Trail()
    if probe:
        pool = _with_linked(probe, plan, pool, trail)
    scores, spread = blend(plan, pool)
    best = _best(scores, pool, plan)
    behind = (scores.max() - scores) / spread
    situation = Situation(pool, behind, pool.analyzer.terms(plan.query), trail, best)
    signals = {
        name: signal(situation) for name, signal in (SIGNALS if history else OF_SEARCH).items()
    }
    parts = {"blend": scores} | {
        name: spread * weights.relative(name) * values for name, values in signals.items()
    }
    scored = Scored(pool, parts, {"blend": -behind} | signals)
    if probe:
        _keep_sole_holder_first(scored)
    return scored


def _keep_sole_holder_first(scored: Scored) -> None:
    """Vectors must not outvote the one document that holds a short query's rarest word."""
    pool = scored.pool
    terms = pool.terms.query
    if not 0 < len(terms) <= _SHORT_QUERY_TERMS:
        return
    holds = pool.counts.counts(terms).sum(axis=1) > 0
    rarity = np.where(holds.any(0), pool.counts.rarity(terms), -np.inf)
    scores = scored.scores
    for column in np.flatnonzero(rarity == rarity.max()):
        holders = np.flatnonzero(holds[:, column])
        documents = {pool.candidates[at].passage.document_id for at in holders}
        if len(documents) == 1 and len(holders) < len(scores):
            best = holders[scores[holders].argmax()]
            gap = np.delete(scores, holders).max() - scores[best]
            if gap > 0:
                lift = scored.parts.setdefault("sole_holder", np.zeros(len(scores)))
                lift[best] = max(lift[best], gap + 1e-6)


def keep_stores_first(scored: Scored, k: int) -> None:
    """A store may know better than the query's words, as with another text for its embedding.

    So its first result stays among the hits, and ahead of any that it scores half as high.
    """
    candidates = scored.pool.candidates
    first = next((at for at, one in enumerate(candidates) if one.scores.get("rank") == 0), None)
    if first is None or len(candidates) < 2:
        return
    scores, own = scored.scores, np.array([_own_score(one) for one in candidates])
    is_distance = own[first] <= np.nanmin(own, initial=np.inf)
    with np.errstate(invalid="ignore"):
        is_far_behind = own > 2 * own[first] if is_distance else own < own[first] / 2
    rivals = [
        *scores[is_far_behind & (own[first] >= 0)],
        *np.sort(scores)[::-1][k - 1 : k * (k > 1)],
    ]
    if (gap := max(rivals, default=-np.inf) - scores[first]) > 0:
        scored.parts["first_of_store"] = (gap + 1e-6) * (np.arange(len(scores)) == first)


def _own_score(candidate: Candidate) -> float:
    found = getattr(candidate.original, "score", None), candidate.passage.metadata.get("score")
    return next((float(one) for one in found if isinstance(one, int | float)), np.nan)


def _best(scores: Floats, pool: Pool, plan: Plan) -> list[Finding]:
    return findings_at((-scores).argsort(kind="stable")[:_BEST].tolist(), pool, plan.cache)


def _with_linked(probe: Probe, plan: Plan, pool: Pool, trail: Trail) -> Pool:
    """Adds what this search's best, and the passages given before, point to."""
    best = _best(rough_blend(plan, pool), pool, plan)
    linking = [*best, *(one for one, _ in sorted(trail.given, key=lambda given: -given[1]))]
    mentions = islice((name for finding in linking for name in finding.mentions), _MOST_MENTIONS)
    asked = [definition_name(symbol) for symbol in _symbols(plan.query)[-1:]]
    asked += [part_name(*found) for found in NUMBERED_PART.findall(plan.query)]
    linked = probe.named(dict.fromkeys([*asked, *mentions]), _LINKED)
    linked = [one for one in linked if matches(plan.filter, one.passage.metadata)]
    return replace(pool, candidates=[*pool.candidates, *linked])


# Stores disagree on what a score means, so only ranks count: this one is worth half the first.
_HALF_RANK = 8
# A gentler slope leaves words and signals room to lift a later result.
_HALF_RANK_WITH_WORDS = 20
_CONVERSATION_WEIGHT, _IF_IT_REFERS_BACK = 0.8, 2
_LEANS_WHOLLY, _STANDS_ALONE = 0.3, 0.7
"""How well a follow-up's own words match their best passage."""
_UNFOUND = 0.7
_NAMED_FILE_WEIGHT = 2.0
"""In spreads. Look-alike files say much the same, so their names must decide."""
_EXACT_WEIGHT, _EXACT_SHARE = 2.0, 2.5


def blend(plan: Plan, pool: Pool) -> tuple[Floats, float]:
    """The scores, and their unit: how far the best relevance lies above an average one."""
    candidates, named = pool.candidates, pool.named
    half = _HALF_RANK_WITH_WORDS if plan.lexical_weight else _HALF_RANK
    known = set[str]().union(*(candidate.scores for candidate in candidates))
    scores: Floats
    if "dense" in known:
        scores = named("dense", 0)
    elif "found_by_terms" in known:  # our index, without vectors
        scores = np.zeros(len(candidates)) if plan.lexical_weight else named("found_by_terms", 0)
    elif "bm25" in known and not plan.lexical_weight:
        scores = named("bm25", 0)
    else:
        scores = _by_rank(
            named("rank", math.inf) if "rank" in known else np.arange(len(candidates)), half
        )
    spread = _spread(scores, pool)
    if plan.lexical_weight and candidates:
        lexical = named("bm25", 0) if "bm25" in known else pool.counts.bm25(pool.terms.weights)
        # Among look-alikes the spread is small, and the bonus must still make up any gap.
        bonus = max(spread, float(np.ptp(scores))) * exact_match(pool)
        scores = scores + plan.lexical_weight * (spread * lexical / (lexical.max() or 1) + bonus)
    elif plan.finds_identifiers and candidates:
        scores = scores + max(spread, float(np.ptp(scores))) * exact_match(pool)
    if "named_file" in known:
        scores = scores + _NAMED_FILE_WEIGHT * spread * named("named_file", 0)
    if "conversation" in known:
        scores = scores + _steering(pool, plan.leaning)
    if "question_rank" in known:
        scores += plan.context_weight * _by_rank(named("question_rank", math.inf), half)
    return scores, spread


def _steering(pool: Pool, leaning: float) -> Floats:
    """The worse a follow-up's own words match anything, the more the earlier turns count."""
    best = max(pool.named("similarity").max(), pool.named("question").max())
    need = np.interp(best, [_LEANS_WHOLLY, _STANDS_ALONE], [1, 0])
    need = _CONVERSATION_WEIGHT * max(need, _IF_IT_REFERS_BACK * leaning)
    own, scale = pool.named("conversation"), 1 - pool.candidates[0].scores["conversation_mean"]
    return np.asarray(need * scale * own)


def rough_blend(plan: Plan, pool: Pool) -> Floats:
    """From the index's own scores alone, which is enough to tell whose links to follow."""
    dense, lexical = pool.named("dense"), pool.named("found_by_terms")
    # What only its vector found lies somewhere below the last that its terms found.
    lexical[lexical == 0] = lexical.min(where=lexical > 0, initial=lexical.max()) * _UNFOUND
    return dense + plan.lexical_weight * _spread(dense, pool) * lexical / (lexical.max() or 1)


def _spread(relevance: Floats, pool: Pool) -> float:
    """Models differ in how far apart their cosines lie, so all else is scaled to this."""
    if not relevance.any():
        return 1.0
    return max(float(relevance.max()) - pool.candidates[0].scores.get("dense_mean", 0), 0.01)


def _by_rank(ranks: Floats | NDArray[np.int64], half: int) -> Floats:
    return np.asarray(half / (half + ranks), float)


def exact_match(pool: Pool) -> Floats:
    """A bonus for holding the query's exact terms, and more for being headed by them.

    Encoders cannot tell KLM-4312 from KLM-4313, so it outweighs the dense score where such terms
    are most of the query.
    """
    counts, terms = pool.counts, pool.terms
    # Code tells Request from plan, and a definition from its uses.
    defines = _EXACT_WEIGHT * np.array(
        [_defines(one.passage, terms.text) for one in pool.candidates]
    )
    if parts := NUMBERED_PART.findall(terms.text):
        defines = defines + np.array([_is_part(one.passage, parts) for one in pool.candidates])
    if not terms.exact:
        return np.asarray(defines)
    rarity = counts.rarity(terms.exact)
    share = min(1.0, _EXACT_SHARE * rarity.sum() / counts.rarity(terms.query).sum())
    title, heading, body = (counts.counts(terms.exact) > 0).transpose(1, 0, 2)
    held, in_title, in_heading = (
        (found @ rarity / rarity.sum()) ** 2 for found in (title | heading | body, title, heading)
    )
    # Of two headings that hold the term, the one that says little else is about it.
    tightness = [
        np.minimum(1, len(terms.query) / np.maximum(lengths, 1))
        for lengths in (counts.title_lengths, counts.heading_lengths)
    ]
    headed = np.maximum(in_title * tightness[0] / 2, in_heading * (1 + tightness[1]) / 2)
    opens_section = np.array([one.passage.opens_section for one in pool.candidates])
    headed += in_heading * opens_section / 4
    return np.asarray(_EXACT_WEIGHT * share * (held + headed) + defines)


def _is_part(passage: Passage, named: Sequence[tuple[str, str]]) -> float:
    """The bonus for being a part that the query names by label and number, not referring to it."""
    headings = [passage.title, *(passage.part.headings if passage.part else ())]
    for label, number in named:
        own_name = rf"{re.escape(label)}\.?\s+{re.escape(number)}\b(?!\.\d)"
        if any(re.match(own_name, heading, re.IGNORECASE) for heading in headings):
            is_start = passage.opens_section and re.match(own_name, headings[-1], re.IGNORECASE)
            return _EXACT_WEIGHT if is_start or not passage.part else _EXACT_WEIGHT / 2
        if re.search(rf"(?im)^\W{{0,4}}{own_name} *(?:[.:\u2013\u2014-]|$)", passage.text):
            return _EXACT_WEIGHT / 2
    return 0


def _symbols(query: str) -> list[str]:
    """Of a query that is only a name, such as `Session.send` or `class Session`."""
    names = re.findall(r"[\w$]+", query) if len(query.split()) <= 2 else []
    return names[-2:]


def _defines(passage: Passage, query: str) -> float:
    if not (passage.part and passage.part.opens and passage.is_code):
        return 0
    own, asked = list(passage.part.headings[-2:]), _symbols(query)
    return (own[-1:] == asked[-1:]) + (own == asked) * (len(own) > 1) / 2
