"""The one search operation, which every session, retriever and tool calls."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Coroutine, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from iter_plugins.core.errors import FilterError, check_count
from iter_plugins.core.filters import Filter, matches
from iter_plugins.core.limits import MAX_K
from iter_plugins.core.passages import Hit, PassageKey, checked_query, digest
from iter_plugins.core.where import passes
from iter_plugins.encoders.profiles import Profile, Repeats
from iter_plugins.history.context import CallContext, History
from iter_plugins.history.records import Considered, Search, Snippet
from iter_plugins.history.run import RunCache
from iter_plugins.ranking.score import Scored, keep_stores_first, score
from iter_plugins.ranking.terms import Focus, Pool, QueryTerms
from iter_plugins.ranking.trail import findings_at
from iter_plugins.ranking.weights import Weights
from iter_plugins.search.access import Access
from iter_plugins.search.demotion import Demotion
from iter_plugins.search.plan import plan_search
from iter_plugins.search.select import Selection, Selector, mark_withheld, withheld_keys
from iter_plugins.search.turns import one_at_a_time
from iter_plugins.sources.base import Candidate
from iter_plugins.sources.provider import Fetched, Plan, Probe, Provider
from iter_plugins.system.blocking import in_a_thread, off_loop
from iter_plugins.text.words import Analyzer, analyzer_for

_Value = TypeVar("_Value")
Work = Callable[[History, Filter | None, bool], Coroutine[Any, Any, tuple[_Value, list[Search]]]]
"""From the history, the filter and `blocking` to a value and the searches to record."""
_COPIES_RECORDED = 50
"""The most copies that the record of a search lists."""
_EXTRA_RERANKED = 11
"""How many candidates a reranker scores beyond the k hits."""
_MOST_CANDIDATES = 100_000
"""A source that was asked for more candidates than this is not asked again."""


@dataclass(frozen=True)
class SearchResult:
    """What one search found."""

    hits: list[Hit]
    """The passages that were found, best first."""
    already_seen: list[Hit]
    """Withheld passages that would have ranked among the hits."""
    encoded_query: str
    """The exact text that the encoder got, or that a source without our encoder was asked."""
    copies: list[Hit] = field(default_factory=list)
    """Passages that were passed over, as they repeat a hit or a passage given before."""
    leads: list[Hit] = field(default_factory=list)
    """Further documents, which the search tool lists after its hits. Empty in other searches."""
    withheld: int = 0
    """How many of the best k gave way to others, as the run or its job has had them."""
    cut_off_at: int = 0
    """Above 0 if hits may be missing, as a filter could be checked on only this many results."""
    focus: Focus = field(default_factory=Focus, repr=False, compare=False)
    """The words that snippets are chosen by."""
    considered: Considered | None = field(default=None, repr=False, compare=False)
    """The best candidates with their signals, which the log keeps for fitting the ranker."""

    def as_search(self, query: str, call: int) -> Search:
        """Return this result as a record for a run's history.

        Args:
            query: The query that was searched for.
            call: The position of the call among those of its turn.
        """
        withheld = [hit.id for hit in self.already_seen]
        search = Search(query, list(self.hits), withheld, self.encoded_query, call)
        search.leads = self.leads
        search.copies = self.copies[:_COPIES_RECORDED]
        search.considered = self.considered
        search.withheld = self.withheld
        return search


_FILTER_IT_YOURSELF = (
    "Set the filter on the store or function that you wrap, or, if results are free, pass "
    "metered=False and a higher max_fetch=."
)
_NOTHING_PASSES = (
    "None of the best {:,} results of {} passes the filter, which cannot be put into its own "
    "query, so others may. " + _FILTER_IT_YOURSELF
)
_FEW_PASS = (
    "A search gave fewer than k results, as the filter cannot be put into the query of {}. "
    + _FILTER_IT_YOURSELF
)
_NO_REASONING = (
    "{}, and a search came without any. Use a chat model class that keeps reasoning (ChatOpenAI "
    "drops that of vLLM and other servers, and ChatDeepSeek keeps it), prompt the model to think "
    "aloud before each tool call, or pass reasoning= to session.search. use_reasoning=False "
    "silences this."
)


@dataclass
class _Exclusions:
    """The passages that one search withholds or demotes."""

    withheld: Set[PassageKey]
    unrecorded: Sequence[str]
    """Tool outputs whose hits are withheld, but known only by their text."""
    demotion: Demotion
    unwanted: Set[PassageKey]
    """The withheld and the demoted passages together."""

    @classmethod
    def of(cls, history: History, repeats: Repeats, k: int, taken: Set[PassageKey]) -> Self:
        """Apply the repeat policy to a history. `taken` is withheld whatever the policy."""
        withheld = withheld_keys(history.seen, repeats) | taken
        unrecorded = history.seen.unrecorded if repeats == "hide" else []
        demotion = Demotion.of(history, k, is_on=repeats == "hide")
        return cls(withheld, unrecorded, demotion, withheld | demotion.keys)


@dataclass
class _Ranking:
    """Scored candidates, their order and the choice among them, all as positions in the pool."""

    scored: Scored
    is_withheld: list[bool]
    by_score: list[int]
    order: list[int]
    """The order after demotion and reranking."""
    chosen: Selection

    @classmethod
    def of(cls, scored: Scored, exclusions: _Exclusions, selector: Selector) -> Self:
        """Order the scored candidates, and select the hits."""
        pool = scored.pool
        is_withheld = mark_withheld(pool.candidates, exclusions.withheld, exclusions.unrecorded)
        by_score = np.argsort(-scored.scores, kind="stable").tolist()
        order = exclusions.demotion.reordered(by_score, pool, is_withheld)
        return cls(scored, is_withheld, by_score, order, selector.select(pool, order, is_withheld))

    def select_again(self, demotion: Demotion, selector: Selector) -> None:
        """Demote and select anew, after a reranker has changed the order."""
        self.order = demotion.reordered(self.order, self.scored.pool, self.is_withheld)
        self.chosen = selector.select(self.scored.pool, self.order, self.is_withheld)

    def result(
        self, fetched: Fetched, k: int, unwanted: Set[PassageKey], *, keeps_details: bool
    ) -> SearchResult:
        """Return the chosen candidates as a result. `keeps_details` adds what a log needs."""
        scored = self.scored
        hits = scored.hits(self.chosen.hits)
        already_seen = scored.hits(self.chosen.already_seen)
        best = {scored.pool.candidates[at].passage.key for at in self.by_score[:k]}
        held_back = best - {hit.key for hit in hits}
        result = SearchResult(
            hits,
            already_seen,
            fetched.sent,
            copies=scored.hits(self.chosen.copies),
            leads=scored.hits(self.chosen.leads),
            withheld=len(held_back & unwanted) or len(already_seen),
            cut_off_at=fetched.cut_off_at if len(hits) < k else 0,
        )
        if not keeps_details:
            return result
        considered = scored.considered(self.order, self.is_withheld)
        return replace(result, focus=scored.pool.focus, considered=considered)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A source with the settings that all its runs share. `blocking` is in system/blocking.py."""

    source: Provider
    profile: Profile
    access: Access = field(default_factory=Access)
    analyzer: Analyzer = field(default_factory=analyzer_for)
    weights: Weights | None = None
    """The ranker's. Without them, the blend alone ranks."""
    reranker: Callable[[str, Sequence[str]], Sequence[float]] | None = None
    snippet_for_log: Callable[[Hit, Focus], Snippet] | None = None
    warned: set[str] = field(default_factory=set)
    family: object = field(default_factory=object)
    """Shared with the copies that `with_filter` makes, which take part in the same sessions."""

    async def search(
        self, context: CallContext, query: str, k: int, *, blocking: bool, may_repeat: bool = False
    ) -> SearchResult:
        """Return the best k new passages, and add the search to the context's run.

        With `may_repeat`, the hits are repeats if nothing is new. For a caller that cannot be told
        "nothing new", those beat an empty list.
        """
        check_count("k", k, MAX_K)
        query = checked_query(query)

        async def work(
            history: History, rule: Filter | None, blocking: bool
        ) -> tuple[SearchResult, list[Search]]:
            result, _ = await self.rank(query, history, rule, Selector(k), blocking=blocking)
            if may_repeat and not result.hits:
                result = replace(result, hits=result.already_seen, already_seen=[], withheld=0)
            search = result.as_search(query, context.position)
            search.is_whole = True
            if result.cut_off_at:
                self.warn_once(_FEW_PASS.format(self.source.name))
            if self.snippet_for_log and history.keeps_details:
                search.snippets = [self.snippet_for_log(hit, result.focus) for hit in result.hits]
            return result, [search]

        async with one_at_a_time(context, self.source, query, blocking=blocking):
            return await self.record(context, work, query, blocking=blocking)

    def filter_for(self, context: CallContext) -> Filter | None:
        """Return all filters of the call together. Raises FilterError if they cannot be kept."""
        rule = self.access.filter_for(context)
        self.source.check_filter(rule)
        return rule

    async def record(
        self, context: CallContext, work: Work[_Value], query: str | None = None, *, blocking: bool
    ) -> _Value:
        """Do one call's work within its filter and history, and add its searches to the run.

        The work is done again if a parallel call was given some of its hits meanwhile. If it fails
        or the caller is cancelled, nothing is added.
        """
        source = self.source
        rule = self.filter_for(context)
        history_now = partial(context.history, source.name, source.cache_key, query)
        responses: RunCache = {}
        while True:
            history = replace(history_now(), responses=responses)
            passed_over = set(history.cache.get("passed over", ()))
            job = partial(work, history, rule)
            if source.is_local and not blocking:
                value, searches = await source.whole(partial(in_a_thread, job))
            else:
                value, searches = await source.whole(partial(job, blocking))
            for search in searches:
                search.source = source.name
                search.keeps_text = not source.has_lookup
            is_outdated = partial(_is_outdated, searches, history, history_now)
            if context.add_searches(searches, is_outdated):
                return value
            history.cache["passed over"] = passed_over

    async def rank(
        self,
        query: str,
        history: History,
        rule: Filter | None,
        selector: Selector,
        taken: Set[PassageKey] = frozenset(),
        *,
        blocking: bool,
        where: Filter | None = None,
    ) -> tuple[SearchResult, Pool]:
        """Plan, fetch, score and select for one query. Return the result and all its candidates.

        The search is not recorded. `taken` is withheld whatever the repeat policy. Raises
        FilterError if the source's results were cut off before any passed the filter.
        """
        profile = self.source.profile_for_now(self.profile)
        k = selector.k
        if profile.reads_reasoning and history.turns and not history.reasoning.strip():
            self.warn_of_lost_reasoning()
        if profile.repeats == "show":
            selector = replace(selector, folds_copies=False)
        wanted = k + max(_EXTRA_RERANKED if self.reranker else 0, selector.further)
        exclusions = _Exclusions.of(history, profile.repeats, k, taken)
        unwanted = exclusions.unwanted
        plan = plan_search(
            query, history, profile, self.source, k, wanted, rule, unwanted, where, self.analyzer
        )
        terms = QueryTerms.of(plan, self.analyzer)
        history_for_signals = history if profile.context_weight else None
        with self.source.probe(plan, terms.fetched_for(plan)) as probe:
            while True:
                pool, fetched = await self._fetch(plan, terms, probe, blocking)
                scored = score(plan, pool, self.weights, history_for_signals, probe)
                if not probe:
                    keep_stores_first(scored, k)
                ranking = _Ranking.of(scored, exclusions, selector)
                is_short = self._is_short(ranking, exclusions, selector, plan.limit)
                has_more = plan.limit <= min(len(fetched.candidates), _MOST_CANDIDATES)
                if fetched.cut_off_at or not (has_more and is_short):
                    break
                plan = replace(plan, limit=max(4 * plan.limit, len(unwanted) + wanted))
        if fetched.cut_off_at and not (pool.candidates or pool.ruled_out):
            raise FilterError(_NOTHING_PASSES.format(fetched.cut_off_at, self.source.name))
        demotion = exclusions.demotion
        if self.reranker and ranking.chosen.hits:
            await off_loop(blocking, self._rerank, query, ranking, k)
            ranking.select_again(demotion, selector)
        if history.seen.elsewhere or demotion.passed_over:
            demotion.note(ranking.by_score, scored.pool, ranking.is_withheld)
        if scored.signals:
            findings_at(ranking.chosen.hits, scored.pool, plan.cache)  # cached for later searches
        result = ranking.result(fetched, k, unwanted, keeps_details=history.keeps_details)
        return result, scored.pool

    def _is_short(
        self, ranking: _Ranking, exclusions: _Exclusions, selector: Selector, limit: int
    ) -> bool:
        """Return whether so few candidates are new that more than `limit` should be fetched.

        For a metered source, that is only if there are candidates and all are withheld.
        """
        is_withheld = ranking.is_withheld
        if self.source.is_metered:
            return bool(is_withheld) and all(is_withheld)
        if ranking.chosen.missing > 0 and limit < selector.deepest(ranking.chosen):
            return True
        new_count = is_withheld.count(False)
        if exclusions.demotion.keys:
            is_unwanted = mark_withheld(ranking.scored.pool.candidates, exclusions.unwanted, ())
            new_count = min(new_count, is_unwanted.count(False))
        return new_count < selector.k

    def warn_of_lost_reasoning(self) -> None:
        """Warn that a search came without reasoning, if the encoder or the log needs it."""
        if self.profile.reads_reasoning:
            self.warn_once(_NO_REASONING.format("This encoder reads the agent's reasoning"))
        elif self.snippet_for_log and self.profile.use_reasoning:
            self.warn_once(
                _NO_REASONING.format("Training from the log needs the agent's reasoning")
            )

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)

    async def _fetch(
        self, plan: Plan, terms: QueryTerms, probe: Probe | None, blocking: bool
    ) -> tuple[Pool, Fetched]:
        """Return the distinct candidates that pass the filter, and the source's own answer.

        Those that fail only `where` are in the pool's `ruled_out`. The answer is marked as cut off
        if some were dropped and no more can be asked for.
        """
        if probe:
            fetched = Fetched(probe.candidates(plan.limit), plan.encoded_query)
        else:
            fetched = await self.source.fetch(plan, blocking=blocking)
        found = fetched.candidates
        kept: dict[PassageKey, Candidate] = {}
        for candidate in map(self._identified, found):
            if matches(plan.filter, candidate.passage.metadata):
                kept.setdefault(candidate.passage.key, candidate)
        pool = Pool([], terms, self.analyzer)
        for candidate in kept.values():
            if passes(plan.where, candidate.passage):
                pool.candidates.append(candidate)
            else:
                pool.ruled_out.append(candidate)
        if probe:
            pool.corpus = probe.statistics()
            pool.stored = probe.sequences
        is_last = self.source.is_metered or len(found) >= _MOST_CANDIDATES
        has_dropped = len(pool.candidates) < len(found) and bool(plan.filter or plan.where)
        if is_last and has_dropped and len(found) >= plan.limit and not fetched.cut_off_at:
            fetched = fetched._replace(cut_off_at=len(found))
        return pool, fetched

    def _identified(self, candidate: Candidate) -> Candidate:
        """Return the candidate with a text digest. Raises TypeError if it is no `Candidate`.

        A digest that is made here also serves as the id, if there is none.
        """
        if not isinstance(candidate, Candidate):
            raise TypeError(
                f"{self.source.name} returned a {type(candidate).__name__}. A source returns "
                "a list of Candidate(Passage(...))."
            )
        passage = candidate.passage
        if passage.text_digest:
            return candidate
        text_digest = digest(passage.titled_text)
        passage = replace(passage, id=str(passage.id or text_digest), text_digest=text_digest)
        return replace(candidate, passage=passage)

    def _rerank(self, query: str, ranking: _Ranking, k: int) -> None:
        """Add the reranker's logits to the best new candidates, and reorder those in place."""
        assert self.reranker is not None
        scored = ranking.scored
        order = ranking.order
        new_ranks = [rank for rank, at in enumerate(order) if not ranking.is_withheld[at]]
        ranks = new_ranks[: k + _EXTRA_RERANKED]
        best = [order[rank] for rank in ranks]
        texts = [scored.pool.candidates[at].passage.titled_text for at in best]
        scored.parts["reranker"] = np.zeros(len(order))
        scored.parts["reranker"][best] = self.reranker(query, texts)
        reranked = np.argsort(-scored.scores[best], kind="stable")
        for rank, index in zip(ranks, reranked, strict=True):
            order[rank] = best[index]


def _is_outdated(searches: Sequence[Search], then: History, now: Callable[[], History]) -> bool:
    """Return whether a parallel call was given some of these hits since the history was read."""
    before = then.seen
    after = now().seen
    had_before = before.given | before.consumed | before.elsewhere
    had_after = after.given | after.consumed | after.elsewhere
    taken = had_after - had_before
    return any(hit.key in taken for search in searches for hit in search.hits)
