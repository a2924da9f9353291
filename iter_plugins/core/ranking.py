"""One search: history becomes a request, and the repeat policy picks from its candidates."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from iter_plugins.core.errors import check_count
from iter_plugins.core.filters import Filter, FilterSpec, all_of
from iter_plugins.core.limits import MAX_K
from iter_plugins.core.passages import Hit
from iter_plugins.core.profile import Profile
from iter_plugins.core.seen import Seen
from iter_plugins.core.source import Request, RunCache, Source
from iter_plugins.history.trajectory import Turn
from iter_plugins.ranking.formats import format_query
from iter_plugins.runs.log import LogWriter

# A sub-query of this many bytes gets the context weight as set; a terser one gets more.
_USUAL_QUERY_BYTES = 40
_EXTRA_RERANKED = 11


@dataclass(frozen=True)
class SearchResult:
    hits: list[Hit]
    already_seen: list[Hit]
    """Withheld passages that would have ranked among the hits."""
    encoded_query: str
    """The exact text that the encoder got."""


@dataclass(frozen=True)
class History:
    question: str = ""
    reasoning: str = ""
    turns: Sequence[Turn] = ()
    seen: Seen = field(default_factory=Seen)
    run_cache: RunCache = field(default_factory=dict)


@dataclass(eq=False)
class Ranker:
    """A source with the settings that all its runs share."""

    source: Source
    profile: Profile
    k: int
    filter: Filter | None = None
    log: LogWriter | None = None
    reranker: Callable[[str, Sequence[str]], Sequence[float]] | None = None
    _warned: set[str] = field(default_factory=set, init=False)

    def rank(
        self,
        query: str,
        history: History,
        k: int | None = None,
        rule: FilterSpec = None,
        duplicates: Collection[str] = (),
    ) -> SearchResult:
        """Search. `duplicates` are left out whatever the repeat policy."""
        k = self.k if k is None else k
        check_count("k", k, MAX_K)
        request = self._request(query, history, rule)
        seen, repeats = history.seen, self.profile.repeats
        wanted = k + _EXTRA_RERANKED if self.reranker else k
        limit = wanted + len(seen.withheld(repeats)) + len(duplicates)
        while True:
            candidates = self.source.search(request, limit)
            withheld = seen.withheld(repeats, candidates).union(duplicates)
            fresh = [hit for hit in candidates if hit.id not in withheld]
            if len(fresh) >= wanted or len(candidates) < limit:
                break
            limit *= 4
        already_seen = [hit for hit in candidates[:k] if hit.id in withheld]
        if self.reranker and (fresh := fresh[:wanted]):
            logits = self.reranker(query, [hit.titled_text for hit in fresh])
            fresh = [replace(h, score=h.score + x) for h, x in zip(fresh, logits, strict=True)]
            fresh.sort(key=lambda hit: -hit.score)
        return SearchResult(fresh[:k], already_seen, request.encoded_query)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _request(self, query: str, history: History, rule: FilterSpec) -> Request:
        profile, tokens, question = self.profile, self.source.tokens, history.question
        wants_reasoning = "reasoning" in profile.query_format and profile.use_reasoning
        if wants_reasoning and history.turns and not history.reasoning.strip():
            self.warn_once(
                "This encoder reads the agent's reasoning, and a search came without any. Use a "
                "chat model class that keeps reasoning, prompt the model to think aloud before "
                "each tool call, or pass reasoning= to session.search. use_reasoning=False "
                "silences this."
            )
        weight = 0.0
        if question and question != query:
            terseness = _USUAL_QUERY_BYTES / len(query.encode())
            weight = min(profile.context_weight * terseness, max(profile.context_weight, 1.0))
        return Request(
            subquery=query,
            encoded_query=format_query(
                profile, tokens, query, question, history.reasoning, history.turns
            ),
            question=question,
            encoded_question=format_query(profile, tokens, question) if weight else "",
            context_weight=weight,
            lexical_weight=profile.lexical_weight,
            filter=all_of(self.filter, rule),
            run_cache=history.run_cache,
        )
