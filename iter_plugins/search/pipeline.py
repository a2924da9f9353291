"""The one search operation, which every session, retriever and tool calls."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from iter_plugins.core.errors import InputError, check_count
from iter_plugins.core.filters import Filter, matches
from iter_plugins.core.limits import MAX_K, MAX_QUERIES_PER_CALL
from iter_plugins.core.passages import Hit, PassageKey, checked_query, digest
from iter_plugins.encoders.profiles import Profile
from iter_plugins.history.context import CallContext, History
from iter_plugins.history.records import Considered, Search, Turn
from iter_plugins.ranking.quality import is_weak, words_lacking
from iter_plugins.ranking.score import Scored, score
from iter_plugins.ranking.terms import Pool, QueryTerms
from iter_plugins.ranking.trail import findings_at
from iter_plugins.ranking.weights import Weights
from iter_plugins.search.access import Access
from iter_plugins.search.copies import CopyFinder
from iter_plugins.search.plan import plan
from iter_plugins.search.select import ByDocument, Selection, mark_withheld, select, withheld_keys
from iter_plugins.sources.base import Candidate, Request, Source
from iter_plugins.system.blocking import off_loop, run_blocking
from iter_plugins.text.words import Analyzer, analyzer_for
from iter_plugins.tools.snippets import SNIPPET_TOKENS, Focus, snippet

_COPIES_RECORDED = 50


@dataclass(frozen=True)
class SearchResult:
    """What one search found."""

    hits: list[Hit]
    """Best first."""
    already_seen: list[Hit]
    """Withheld passages that would have ranked among the hits."""
    encoded_query: str
    """The exact text that the encoder got."""
    copies: list[Hit] = field(default_factory=list)
    """Passages that were passed over, as they repeat a hit or a passage given before."""
    leads: list[Hit] = field(default_factory=list)
    """For the search tool: the next documents."""
    is_weak: bool = False
    """For the search tool: nothing matches the query well."""
    lacking: list[str] = field(default_factory=list)
    """For the search tool: the query's words that no passage within the filter holds."""
    focus: Focus = field(default_factory=Focus, repr=False, compare=False)
    """The words that snippets are chosen by."""
    considered: Considered | None = field(default=None, repr=False, compare=False)

    @property
    def hits_or_repeats(self) -> list[Hit]:
        """For a caller that cannot be told "nothing new": repeats beat an empty list."""
        return self.hits or self.already_seen

    def as_search(self, query: str, call: int, snippet_tokens: int, with_details: bool) -> Search:
        withheld = [hit.id for hit in self.already_seen]
        search = Search(query, list(self.hits), withheld, self.encoded_query, call)
        search.leads, search.copies = self.leads, self.copies[:_COPIES_RECORDED]
        if with_details:
            search.considered, snippet_tokens = self.considered, snippet_tokens or SNIPPET_TOKENS
        if snippet_tokens:
            search.snippets = [snippet(hit, self.focus, snippet_tokens) for hit in self.hits]
        return search


_EXTRA_RERANKED = 11
_MOST_LISTED_PASSED = 24
_MOST_CANDIDATES = 100_000
# How far a source is searched past copies, and past further parts of the same documents.
_DEEPEST_FOR_COPIES, _DEEPEST_FOR_DOCUMENTS = 2_000, 100
_NO_REASONING = (
    "This encoder reads the agent's reasoning, and a search came without any. Use a chat model "
    "class that keeps reasoning, prompt the model to think aloud before each tool call, or pass "
    "reasoning= to session.search. use_reasoning=False silences this."
)


@dataclass(frozen=True)
class Listing:
    """What the search tool wants beyond passages: documents, leads, snippets and notes."""

    leads: int
    snippet_tokens: int


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A source with the settings that all its runs share. `blocking` is in core/blocking.py."""

    source: Source
    profile: Profile
    access: Access = field(default_factory=Access)
    analyzer: Analyzer = field(default_factory=analyzer_for)
    weights: Weights | None = None
    """The ranker's. Without them, the blend alone ranks."""
    reranker: Callable[[str, Sequence[str]], Sequence[float]] | None = None
    warned: set[str] = field(default_factory=set)
    family: object = field(default_factory=object)
    """Shared with the copies that `with_filter` makes, which take part in the same sessions."""

    async def search(
        self,
        context: CallContext,
        queries: Sequence[str],
        k: int,
        listing: Listing | None = None,
        *,
        blocking: bool,
    ) -> list[tuple[SearchResult, Search]]:
        """Run one call's queries in order, and add them to its run: each result with its `Search`.

        If a query fails or the caller is cancelled, nothing is added.
        """
        check_count("k", k, MAX_K)
        if not 0 < len(queries) <= MAX_QUERIES_PER_CALL:
            raise InputError(f"Give 1 to {MAX_QUERIES_PER_CALL} queries, not {len(queries)}.")
        queries = list(dict.fromkeys(map(checked_query, queries)))
        shown = (listing.snippet_tokens if listing else 0, context.run.keeps_details)
        while True:
            rule, history = self.access.filter_for(context), context.history()
            results, searches = [], list[Search]()
            for query in queries:
                # A later query of the call has the earlier ones as history, and never their hits.
                turns = [*history.turns, Turn("", searches=searches)] if searches else history.turns
                taken = {hit.key for search in searches for hit in search.hits}
                result = await self.rank(
                    query, replace(history, turns=turns), rule, k, taken, listing, blocking=blocking
                )
                results.append(result)
                searches.append(result.as_search(query, context.position, *shown))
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
        listing: Listing | None = None,
        *,
        blocking: bool,
    ) -> SearchResult:
        """One query: plan, fetch, score, select. `taken` is withheld whatever the repeat policy."""
        ranking = partial(self._rank, query, history, rule, k, taken, listing)
        if self.source.is_local and not blocking:  # one hop to a thread instead of several
            return await asyncio.to_thread(lambda: run_blocking(ranking(True)))
        return await ranking(blocking)

    async def _rank(
        self,
        query: str,
        history: History,
        rule: Filter | None,
        k: int,
        taken: Set[PassageKey],
        listing: Listing | None,
        blocking: bool,
    ) -> SearchResult:
        profile = self.profile
        if profile.reads_reasoning and history.turns and not history.reasoning.strip():
            self.warn_once(_NO_REASONING)
        wanted = k + max(_EXTRA_RERANKED if self.reranker else 0, listing.leads if listing else 0)
        withheld = withheld_keys(history.seen, profile.repeats) | taken
        unrecorded = history.seen.unrecorded if profile.repeats == "hide" else []
        by_document = _by_document(history, withheld, listing) if listing else None
        if by_document and by_document.leads and self.source.is_local:
            # Earlier leads come up again, and fill no place.
            wanted += min(len(by_document.listed), _MOST_LISTED_PASSED)
        request, terms = plan(
            query, history, profile, self.source, self.analyzer, k, wanted, rule, withheld
        )
        with self.source.turn_for(request):
            while True:
                candidates, has_more = await self._fetch(request, blocking)
                pool = Pool(candidates, self.analyzer, self.source.term_statistics)
                read = history if profile.context_weight else None
                scored = score(self.source, request, terms, pool, self.weights, read)
                is_withheld = mark_withheld(scored.pool.candidates, withheld, unrecorded)
                order = np.argsort(-scored.scores, kind="stable").tolist()
                choose = partial(self._select, scored.pool, terms, is_withheld, k, by_document)
                chosen = choose(order)
                if not (has_more and self._needs_more(request, chosen, is_withheld, listing)):
                    break
                request = replace(request, limit=max(4 * request.limit, len(withheld) + wanted))
        if self.reranker and chosen.hits:
            await off_loop(blocking, self._rerank, query, scored, order, is_withheld, k)
            chosen = choose(order)
        if scored.signals:
            findings_at(chosen.hits, scored.pool, request.cache)
        weights = scored.pool.telling_weights(terms) if listing or history.keeps_details else {}
        result = SearchResult(
            scored.hits(chosen.hits),
            scored.hits(chosen.already_seen),
            request.encoded_query,
            scored.hits(chosen.copies),
            scored.hits(chosen.leads),
            focus=Focus(weights, query, self.analyzer),
            considered=scored.considered(order, is_withheld) if history.keeps_details else None,
        )
        return self._assessed(result, scored.pool, terms, rule) if listing else result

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

    def _needs_more(
        self, request: Request, chosen: Selection, is_withheld: list[bool], listing: Listing | None
    ) -> bool:
        if self.source.is_metered:
            return all(is_withheld)
        deepest = _DEEPEST_FOR_COPIES if chosen.copies or not listing else _DEEPEST_FOR_DOCUMENTS
        is_crowded = chosen.missing > 0 and request.limit < deepest
        return is_crowded or is_withheld.count(False) < request.k

    def _rerank(
        self, query: str, scored: Scored, order: list[int], is_withheld: Sequence[bool], k: int
    ) -> None:
        """Adds the model's logits to the best new candidates, and reorders those in place."""
        assert self.reranker is not None
        places = [n for n, at in enumerate(order) if not is_withheld[at]][: k + _EXTRA_RERANKED]
        best = [order[n] for n in places]
        texts = [scored.pool.candidates[at].passage.titled_text for at in best]
        scored.parts["reranker"] = np.zeros(len(order))
        scored.parts["reranker"][best] = self.reranker(query, texts)
        for place, n in zip(places, np.argsort(-scored.scores[best], kind="stable"), strict=True):
            order[place] = best[n]

    def _select(
        self,
        pool: Pool,
        terms: QueryTerms,
        is_withheld: Sequence[bool],
        k: int,
        by_document: ByDocument | None,
        order: Sequence[int],
    ) -> Selection:
        finder = None
        if self.profile.repeats != "show":
            finder = CopyFinder(pool.candidates, pool.counts, self.analyzer, terms.weights)
        return select(pool.candidates, order, is_withheld, k, finder, by_document)

    def _assessed(
        self, result: SearchResult, pool: Pool, terms: QueryTerms, rule: Filter | None
    ) -> SearchResult:
        is_held = pool.counts.counts(terms.query).sum((0, 1))
        unheld = [term for term, held in zip(terms.query, is_held, strict=True) if not held]
        lacking = self.source.lacking(unheld, rule) if unheld else ()
        return replace(
            result,
            is_weak=is_weak(terms.query, lacking, pool.candidates, pool.counts),
            lacking=words_lacking(result.focus.query, lacking, self.analyzer),
        )


def _by_document(history: History, withheld: Set[PassageKey], listing: Listing) -> ByDocument:
    searches = [search for turn in history.turns for search in turn.searches]
    shown = {hit.document_id for s in searches for hit in s.hits if hit.key in withheld}
    # The unnamed turn holds the earlier queries of this very call.
    own = [s for turn in history.turns[-1:] if not turn.id for s in turn.searches]
    listed = history.seen.listed | {lead.document_id for search in own for lead in search.leads}
    return ByDocument(listing.leads, shown, listed)
