"""The blend of relevance, the main question and BM25, and on top of it the weighted signals."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence, Set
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

_MOST_LINKED = 10
"""The most candidates that following links adds to a pool."""
_BEST_FOLLOWED = 2
"""How many of a search's best candidates have their links followed."""
_MOST_MENTIONS = 100
"""The most mentioned names that one search looks up."""
_MOST_LOGGED = 40
"""The most candidates whose signals are logged for fitting the ranker."""
_SHORT_QUERY_TERMS = 3
"""A query of at most this many terms is short."""
_MARGIN = 1e-6
"""How far a lifted candidate's score ends up above its rival's."""

_HALF_RANK = 8
"""The rank that is worth half the first. Stores disagree on scores, so only their ranks count."""
_HALF_RANK_WITH_WORDS = 20
"""The same where BM25 counts. A gentler slope leaves it and the signals room to lift a result."""
_CONVERSATION_WEIGHT = 0.8
"""The weight of the earlier turns for a follow-up that depends on them wholly."""
_IF_IT_REFERS_BACK = 2
"""The factor on `Plan.leaning`, for a follow-up whose wording refers back."""
_LEANS_WHOLLY = 0.3
"""A follow-up whose best similarity is at most this depends wholly on the earlier turns."""
_STANDS_ALONE = 0.7
"""A follow-up whose best similarity is at least this needs no earlier turns."""
_UNFOUND_SHARE = 0.7
"""The lexical score of a candidate found by its vector only, as a share of the lowest known."""
_NAMED_FILE_WEIGHT = 2.0
"""In spreads. Look-alike files say much the same, so their names must decide."""
_FILE_NAME = re.compile(r"(?<![\w./-])[\w./-]+\.[A-Za-z]\w{1,4}\b")
"""Matches a file's name or path in a query."""
_EXACT_WEIGHT = 2.0
"""The bonus for holding the query's exact terms, or for being the definition or part it names."""
_EXACT_SHARE = 2.5
"""The bonus is whole once the exact terms have 1 / this of the query's IDF."""


@dataclass
class Scored:
    """A pool of candidates with their scores, kept as the parts that add up to them."""

    pool: Pool
    parts: dict[str, Floats]
    """What the blend and each signal add to the score."""
    signals: dict[str, Floats] = field(default_factory=dict)
    """The same before their weights, and in units of the spread. Empty if only the blend ranks."""

    @property
    def scores(self) -> Floats:
        """The total score of each candidate."""
        return np.asarray(np.sum(list(self.parts.values()), axis=0))

    def hits(self, positions: Sequence[int]) -> list[Hit]:
        """Return the candidates at these positions as hits, each with its score and its parts."""
        if not positions:
            return []
        table = np.array(list(self.parts.values()))[:, positions].T.tolist()
        hits = []
        for at, parts in zip(positions, table, strict=True):
            candidate = self.pool.candidates[at]
            signals = {name: part for name, part in zip(self.parts, parts, strict=True) if part}
            added = {"original": candidate.original, "score": sum(parts), "signals": signals}
            hits.append(Hit(**vars(candidate.passage) | added))
        return hits

    def considered(self, order: Sequence[int], is_withheld: Sequence[bool]) -> Considered | None:
        """Return the signals of the best candidates not withheld, for fitting the ranker.

        Return None if only the blend ranked.
        """
        if not self.signals:
            return None
        best = [at for at in order if not is_withheld[at]][:_MOST_LOGGED]
        passages = [self.pool.candidates[at].passage for at in best]
        ids = [passage.id for passage in passages]
        documents = [passage.document_id if passage.part else "" for passage in passages]
        values = np.array(list(self.signals.values()))[:, best].T
        return Considered(ids, documents, list(self.signals), values)


def score(
    plan: Plan,
    pool: Pool,
    weights: Weights | None,
    history: History | None,
    probe: Probe | None,
) -> Scored:
    """Score the pool's candidates by the blend and, where they apply, the weighted signals.

    Signals need `weights`, a lexical weight, and a `probe` or a main question. `history` is None if
    it is turned off. With a `probe`, links may add candidates, so the result can have a larger pool
    than the one given, and the only holder of a short query's rarest term is lifted.
    """
    # A store has no links to follow, and outside a run the other signals are not worth their time.
    is_lone = probe is None and not plan.question
    if weights is None or not plan.lexical_weight or not pool.candidates or is_lone:
        scores, _ = blend(plan, pool)
        scored = Scored(pool, {"blend": scores})
    else:
        scored = _score_with_signals(plan, pool, weights, history, probe)
    if probe and plan.lexical_weight and pool.candidates:
        _keep_sole_holder_first(scored)
    return scored


def _score_with_signals(
    plan: Plan, pool: Pool, weights: Weights, history: History | None, probe: Probe | None
) -> Scored:
    """Follow links if there is a probe, then add each weighted signal to the blend."""

    def with_text(passage: Passage) -> Passage | None:
        """Return an earlier passage with its text, or None if it is gone or filtered out."""
        has_text = isinstance(passage, Hit) and passage.text
        whole = probe.get(passage.id) if probe and not has_text else passage
        if whole and whole.text and matches(plan.filter, whole.metadata):
            return whole
        return None

    trail = Trail.of(history, pool, with_text) if history else Trail()
    if probe:
        pool = _with_linked(probe, plan, pool, trail)
    scores, spread = blend(plan, pool)
    best = _best(scores, pool, plan)
    behind = (scores.max() - scores) / spread
    situation = Situation(pool, behind, pool.analyzer.terms(plan.query), trail, best)
    parts = {"blend": scores}
    signals = {"blend": -behind}
    for name, signal in (SIGNALS if history else OF_SEARCH).items():
        signals[name] = signal(situation)
        parts[name] = spread * weights.relative(name) * signals[name]
    return Scored(pool, parts, signals)


def _keep_sole_holder_first(scored: Scored) -> None:
    """Lift the only document that holds a short query's rarest term, lest vectors outvote it.

    The lift is added to `scored.parts`, for that document's best candidate.
    """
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
                lift[best] = max(lift[best], gap + _MARGIN)


def keep_stores_first(scored: Scored, k: int) -> None:
    """Lift a wrapped store's first result into the best k, and above those far behind it.

    Far behind is under half its score in the store, or over twice its distance; with a k of 1, only
    that counts. The lift is added to `scored.parts`. A store may know better than the query's
    words, as with another text for its embedding.
    """
    candidates = scored.pool.candidates
    firsts = (at for at, candidate in enumerate(candidates) if candidate.scores.get("rank") == 0)
    first = next(firsts, None)
    if first is None or len(candidates) < 2:
        return
    scores = scored.scores
    store_scores = np.array([_store_score(candidate) for candidate in candidates])
    firsts_score = store_scores[first]
    rivals: list[float] = []
    if firsts_score >= 0:
        is_distance = firsts_score <= np.nanmin(store_scores)
        with np.errstate(invalid="ignore"):
            if is_distance:
                is_far_behind = store_scores > 2 * firsts_score
            else:
                is_far_behind = store_scores < firsts_score / 2
        rivals.extend(scores[is_far_behind])
    if 1 < k <= len(scores):
        kth_best = np.sort(scores)[-k]
        rivals.append(kth_best)
    gap = max(rivals, default=-np.inf) - scores[first]
    if gap > 0:
        lift = np.zeros(len(scores))
        lift[first] = gap + _MARGIN
        scored.parts["first_of_store"] = lift


def _store_score(candidate: Candidate) -> float:
    """Return the score or distance that the store gave the candidate, or NaN if it gave none."""
    of_original = getattr(candidate.original, "score", None)
    for value in (of_original, candidate.passage.metadata.get("score")):
        if isinstance(value, int | float):
            return float(value)
    return np.nan


def _best(scores: Floats, pool: Pool, plan: Plan) -> list[Finding]:
    """Return the findings of the best-scored candidates, whose links are followed."""
    positions = (-scores).argsort(kind="stable")[:_BEST_FOLLOWED].tolist()
    return findings_at(positions, pool, plan.cache)


def _with_linked(probe: Probe, plan: Plan, pool: Pool, trail: Trail) -> Pool:
    """Return the pool plus the passages named by the query, its best candidates or the trail."""
    best = _best(rough_blend(plan, pool), pool, plan)
    heaviest_first = sorted(trail.given, key=lambda given: -given[1])
    linking = [*best, *(finding for finding, _ in heaviest_first)]
    mentions = islice((name for finding in linking for name in finding.mentions), _MOST_MENTIONS)
    asked = [definition_name(symbol) for symbol in _symbols(plan.query)[-1:]]
    asked += [part_name(label, number) for label, number in NUMBERED_PART.findall(plan.query)]
    linked = probe.named(dict.fromkeys([*asked, *mentions]), _MOST_LINKED)
    allowed = [found for found in linked if matches(plan.filter, found.passage.metadata)]
    return replace(pool, candidates=[*pool.candidates, *allowed])


def blend(plan: Plan, pool: Pool) -> tuple[Floats, float]:
    """Return each candidate's score before the signals, and the spread.

    The spread is the scores' unit: how far the best relevance lies above an average one.
    """
    candidates = pool.candidates
    half_rank = _HALF_RANK_WITH_WORDS if plan.lexical_weight else _HALF_RANK
    known: set[str] = set()
    known.update(*(candidate.scores for candidate in candidates))
    scores = _relevance(plan, pool, known, half_rank)
    spread = _spread(scores, pool)
    if plan.lexical_weight and candidates:
        lexical = pool.named("bm25") if "bm25" in known else pool.counts.bm25(pool.terms.weights)
        bonus = _exact_bonus(scores, spread, pool)
        scores = scores + plan.lexical_weight * (spread * lexical / (lexical.max() or 1) + bonus)
    elif plan.finds_identifiers and candidates:
        scores = scores + _exact_bonus(scores, spread, pool)
    if "named_file" in known:
        scores = scores + _NAMED_FILE_WEIGHT * spread * pool.named("named_file")
    if "conversation" in known:
        scores = scores + _steering(pool, plan.leaning)
    if "question_rank" in known:
        scores += plan.context_weight * _by_rank(pool.named("question_rank", math.inf), half_rank)
    return scores, spread


def _relevance(plan: Plan, pool: Pool, known: Set[str], half_rank: int) -> Floats:
    """Return the source's own measure of each candidate, chosen among the `known` score names.

    For our index without vectors it is all zeros if BM25 counts, as `blend` adds that. Without a
    known score, the candidates' order counts.
    """
    if "dense" in known:
        return pool.named("dense")
    if "found_by_terms" in known:  # our index, without vectors
        if plan.lexical_weight:
            return np.zeros(len(pool.candidates))
        return pool.named("found_by_terms")
    if "bm25" in known and not plan.lexical_weight:
        return pool.named("bm25")
    if "rank" in known:
        return _by_rank(pool.named("rank", math.inf), half_rank)
    return _by_rank(np.arange(len(pool.candidates)), half_rank)


def _exact_bonus(relevance: Floats, spread: float, pool: Pool) -> Floats:
    """Return `exact_match` on the scale of the relevance scores."""
    # Among look-alikes the spread is small, and the bonus must still make up any gap.
    return max(spread, float(np.ptp(relevance))) * exact_match(pool)


def _steering(pool: Pool, leaning: float) -> Floats:
    """Return what each candidate gains from its similarity to the conversation's earlier turns.

    The worse a follow-up's own words match anything, the more those turns count.
    """
    best = max(pool.named("similarity").max(), pool.named("question").max())
    need = np.interp(best, [_LEANS_WHOLLY, _STANDS_ALONE], [1, 0])
    weight = _CONVERSATION_WEIGHT * max(need, _IF_IT_REFERS_BACK * leaning)
    scale = 1 - pool.candidates[0].scores["conversation_mean"]
    return np.asarray(weight * scale * pool.named("conversation"))


def rough_blend(plan: Plan, pool: Pool) -> Floats:
    """Return a cheap blend of the index's own scores, enough to tell whose links to follow."""
    dense = pool.named("dense")
    lexical = pool.named("found_by_terms")
    # What only its vector found lies somewhere below the last that its terms found.
    lowest = lexical.min(where=lexical > 0, initial=lexical.max())
    lexical[lexical == 0] = lowest * _UNFOUND_SHARE
    return dense + plan.lexical_weight * _spread(dense, pool) * lexical / (lexical.max() or 1)


def _spread(relevance: Floats, pool: Pool) -> float:
    """Return how far the best relevance lies above that of an average passage.

    Models differ in how far apart their cosines lie, so all else is scaled to this. It is at least
    0.01, and 1 if every relevance is 0.
    """
    if not relevance.any():
        return 1.0
    average = pool.candidates[0].scores.get("dense_mean", 0)
    return max(float(relevance.max()) - average, 0.01)


def _by_rank(ranks: Floats | NDArray[np.int64], half_rank: int) -> Floats:
    """Turn ranks into scores that fall from 1 at rank 0 to 0.5 at `half_rank`."""
    return np.asarray(half_rank / (half_rank + ranks), float)


def exact_match(pool: Pool) -> Floats:
    """Return each candidate's bonus for holding the query's exact terms, more so in a heading.

    Being the definition, part or file that the query names adds to it. Encoders cannot tell
    KLM-4312 from KLM-4313, so it outweighs the dense score where such terms are most of the query.
    """
    counts = pool.counts
    terms = pool.terms
    passages = [candidate.passage for candidate in pool.candidates]
    # Code tells Request from request, and a definition from its uses.
    named_bonus = _EXACT_WEIGHT * np.array([_defines(passage, terms.text) for passage in passages])
    if parts := NUMBERED_PART.findall(terms.text):
        named_bonus = named_bonus + np.array([_part_bonus(passage, parts) for passage in passages])
    # A longer query more often asks about such a file than for it.
    if len(terms.text.split()) <= 2 and (paths := _FILE_NAME.findall(terms.text)):
        named_bonus = named_bonus + np.array([_file_bonus(passage, paths) for passage in passages])
    if not terms.exact:
        return np.asarray(named_bonus)
    rarity = counts.rarity(terms.exact)
    share = min(1.0, _EXACT_SHARE * rarity.sum() / counts.rarity(terms.query).sum())

    def coverage(holds: NDArray[np.bool_]) -> Floats:
        """Return the squared share of the exact terms' IDF that each candidate holds."""
        return np.asarray((holds @ rarity / rarity.sum()) ** 2)

    def tightness(lengths: NDArray[np.int64]) -> Floats:
        """Return 1 for a heading that is no longer than the query, and less for a longer one."""
        return np.asarray(np.minimum(1, len(terms.query) / np.maximum(lengths, 1)))

    title, heading, body = (counts.counts(terms.exact) > 0).transpose(1, 0, 2)
    held = coverage(title | heading | body)
    in_heading = coverage(heading)
    # Of two headings that hold the term, the one that says little else is about it.
    by_title = coverage(title) * tightness(counts.title_lengths) / 2
    by_heading = in_heading * (1 + tightness(counts.heading_lengths)) / 2
    headed = np.maximum(by_title, by_heading)
    opens_section = np.array([passage.opens_section for passage in passages])
    headed += np.where(opens_section, in_heading / 4, 0)
    return np.asarray(_EXACT_WEIGHT * share * (held + headed) + named_bonus)


def _part_bonus(passage: Passage, named: Sequence[tuple[str, str]]) -> float:
    """Return the bonus for being a part such as "Article 12", as opposed to referring to it.

    `named` holds the label and number of each part that the query names.
    """
    headings = [passage.title, *(passage.part.headings if passage.part else ())]
    for label, number in named:
        own_name = rf"{re.escape(label)}\.?\s*{re.escape(number)}\b(?!\.\d)"
        if any(re.match(own_name, heading, re.IGNORECASE) for heading in headings):
            is_start = passage.opens_section and re.match(own_name, headings[-1], re.IGNORECASE)
            return _EXACT_WEIGHT if is_start or not passage.part else _EXACT_WEIGHT / 2
        if re.search(rf"(?im)^\W{{0,4}}{own_name} *(?:[.:\u2013\u2014-]|$)", passage.text):
            return _EXACT_WEIGHT / 2
    return 0


def _file_bonus(passage: Passage, paths: Sequence[str]) -> float:
    """Return the bonus for being from a file that the query names, as opposed to mentioning it."""
    own = f"/{passage.document_id}"
    # A passage that mentions the name holds it exactly, and must still come second.
    return 3 * _EXACT_WEIGHT if any(own.endswith(f"/{path}") for path in paths) else 0


def _symbols(query: str) -> list[str]:
    """Return the last two identifiers of a query such as `Session.send` or `class Session`.

    A query of more than two words has none.
    """
    if len(query.split()) > 2:
        return []
    return re.findall(r"[\w$]+", query)[-2:]


def _defines(passage: Passage, query: str) -> float:
    """Return 1 if the passage defines the query's symbol, 1.5 if in the named class, else 0."""
    if not (passage.part and passage.part.opens and passage.is_code):
        return 0
    defined = list(passage.part.headings[-2:])
    asked = _symbols(query)
    if len(defined) > 1 and defined == asked:
        return 1.5
    return 1 if defined[-1:] == asked[-1:] else 0
