"""Plan: from a query and its history to what the source is asked for."""

from __future__ import annotations

from collections.abc import Set

from iter_plugins.core.filters import Filter
from iter_plugins.core.passages import PassageKey
from iter_plugins.encoders.profiles import Profile
from iter_plugins.history.context import History
from iter_plugins.ranking.formats import format_query
from iter_plugins.sources.base import Request, Source
from iter_plugins.sources.index import IndexSource

# A sub-query of this many bytes gets the context weight as set; a terser one gets more.
_USUAL_QUERY_BYTES = 40
# Where words count too, a passage further down the source's order can still win.
_EXTRA_CANDIDATES = 40
# Our index gives the hits and so many more, by vector and again by terms.
_EXTRA_OF_INDEX, _FEWEST_OF_INDEX = 10, 23


def plan(
    query: str,
    history: History,
    profile: Profile,
    source: Source,
    k: int,
    wanted: int,
    rule: Filter | None,
    withheld: Set[PassageKey],
    where: Filter | None,
) -> Request:
    question, weight, tokens = history.question, 0.0, source.tokens
    if question and question != query:
        terseness = _USUAL_QUERY_BYTES / len(query.encode())
        weight = min(profile.context_weight * terseness, max(profile.context_weight, 1.0))
    is_index = isinstance(source, IndexSource)
    extra = max(_EXTRA_OF_INDEX, _FEWEST_OF_INDEX - k) if is_index else _EXTRA_CANDIDATES
    extra *= bool(profile.lexical_weight or (weight and not is_index))
    return Request(
        query=query,
        limit=k if source.is_metered else wanted + extra,
        k=k,
        arguments=history.arguments,
        encoded_query=format_query(
            profile, tokens, query, question, history.reasoning, history.turns
        ),
        question=question,
        encoded_question=format_query(profile, tokens, question) if weight else "",
        context_weight=weight,
        lexical_weight=profile.lexical_weight,
        filter=rule,
        where=where,
        withheld=withheld,
        cache=history.cache,
    )
