"""The one search operation, which every session, retriever and tool calls."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache

from iter_plugins.core.blocking import off_loop
from iter_plugins.core.errors import InputError, check_count
from iter_plugins.core.filters import Filter, matches
from iter_plugins.core.limits import MAX_K, MAX_QUERIES_PER_CALL
from iter_plugins.core.passages import Hit, PassageKey, checked_query, digest
from iter_plugins.core.profile import Profile
from iter_plugins.core.words import Analyzer, analyzer_for
from iter_plugins.history.context import CallContext, History
from iter_plugins.history.records import Search, Turn
from iter_plugins.ranking.access import Access
from iter_plugins.ranking.plan import plan
from iter_plugins.ranking.score import score
from iter_plugins.ranking.select import SearchResult, mark_withheld, select, withheld_keys
from iter_plugins.ranking.term_counts import TermCounts
from iter_plugins.sources.base import Candidate, Request, Source

_EXTRA_RERANKED = 11
_MOST_CANDIDATES = 100_000
_NO_REASONING = (
    "This encoder reads the agent's reasoning, and a search came without any. Use a chat model "
    "class that keeps reasoning, prompt the model to think aloud before each tool call, or pass "
    "reasoning= to session.search. use_reasoning=False silences this."
)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A source with the settings that all its runs share. `blocking` is in core/blocking.py."""

    source: Source
    profile: Profile
    access: Access = field(default_factory=Access)
    analyzer: Analyzer = field(default_factory=analyzer_for)
    reranker: Callable[[str, Sequence[str]], Sequence[float]] | None = None
    warned: set[str] = field(default_factory=set)
    family: object = field(default_factory=object)
    """Shared with the copies that `with_filter` makes, which take part in the same sessions."""

    async def search(
        self, context: CallContext, queries: Sequence[str], k: int, *, blocking: bool
    ) -> list[tuple[SearchResult, Search]]:
        """Run one call's queries in order, and add them to its run: each result with its `Search`.

        If a query fails or the caller is cancelled, nothing is added.
        """
        check_count("k", k, MAX_K)
        if not 0 < len(queries) <= MAX_QUERIES_PER_CALL:
            raise InputError(f"Give 1 to {MAX_QUERIES_PER_CALL} queries, not {len(queries)}.")
        queries = list(dict.fromkeys(map(checked_query, queries)))
        while True:
            rule, history = self.access.filter_for(context), context.history()
            results, searches = [], list[Search]()
            for query in queries:
                # A later query of the call has the earlier ones as history, and never their hits.
                turns = [*history.turns, Turn("", searches=searches)] if searches else history.turns
                taken = {hit.key for search in searches for hit in search.hits}
                result = await self.rank(
                    query, replace(history, turns=turns), rule, k, taken, blocking=blocking
                )
                results.append(result)
                searches.append(result.as_search(query, context.position))
            # Meanwhile the filter may have come into doubt, or a parallel call given these hits.
            if self.access.filter_for(context) == rule and context.add_searches(searches, history):
                return list(zip(results, searches, strict=True))

    async def rank(
        self,
        query: str,
        history: History,
        rule: Filter | None,
        k: int,
        taken: Set[PassageKey] = frozenset(),
        *,
        blocking: bool,
    ) -> SearchResult:
        """One query: plan, fetch, score, select. `taken` is withheld whatever the repeat policy."""
        profile = self.profile
        if profile.reads_reasoning and history.turns and not history.reasoning.strip():
            self.warn_once(_NO_REASONING)
        wanted = k + _EXTRA_RERANKED if self.reranker else k
        withheld = withheld_keys(history.seen, profile.repeats) | taken
        unrecorded = history.seen.unrecorded if profile.repeats == "hide" else []
        request, terms = plan(
            query, history, profile, self.source.tokens, self.analyzer, wanted, rule, withheld
        )
        while True:
            candidates, has_more = await self._fetch(request, blocking)
            is_withheld = mark_withheld(candidates, withheld, unrecorded)
            if is_withheld.count(False) >= wanted or not has_more:
                break
            request = replace(request, limit=max(4 * request.limit, len(withheld) + wanted))
        counts = cache(lambda: TermCounts(candidates, self.analyzer, self.source.term_statistics))
        scores = score(request, terms, candidates, counts)
        hits, already_seen = select(candidates, scores, is_withheld, wanted, k)
        if self.reranker and hits:
            hits = await off_loop(blocking, self._reranked, query, hits)
        return SearchResult(hits[:k], already_seen, request.encoded_query)

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)

    async def _fetch(self, request: Request, blocking: bool) -> tuple[list[Candidate], bool]:
        """The distinct candidates that pass the filter, and whether the source may have more."""
        found = self.source.search(request) if blocking else await self.source.asearch(request)
        kept: dict[PassageKey, Candidate] = {}
        for candidate in map(self._identified, found):
            if matches(request.filter, candidate.passage.metadata):
                kept.setdefault(candidate.passage.key, candidate)
        return list(kept.values()), request.limit <= min(len(found), _MOST_CANDIDATES)

    def _identified(self, candidate: Candidate) -> Candidate:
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

    def _reranked(self, query: str, hits: Sequence[Hit]) -> list[Hit]:
        assert self.reranker is not None
        logits = self.reranker(query, [hit.titled_text for hit in hits])
        rescored = [replace(h, score=h.score + x) for h, x in zip(hits, logits, strict=True)]
        return sorted(rescored, key=lambda hit: -hit.score)
