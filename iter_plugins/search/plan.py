"""Plan: from a query and its history to what the source is asked for."""

from __future__ import annotations

from collections.abc import Set

from iter_plugins.core.filters import Filter
from iter_plugins.core.passages import PassageKey
from iter_plugins.encoders.profiles import Profile
from iter_plugins.history.context import History
from iter_plugins.history.conversation import (
    Conversation,
    chat_terms,
    refers_back,
    topic_words,
    weighted_texts,
)
from iter_plugins.ranking.formats import format_query
from iter_plugins.sources.provider import Plan, Provider
from iter_plugins.text.tokens import Tokens
from iter_plugins.text.words import Analyzer

_USUAL_QUERY_BYTES = 40
"""A sub-query of this many bytes gets the context weight as set. A terser one gets more."""
_EXTRA_CANDIDATES = 40
"""Candidates beyond the hits. Where words count, one further down a source's order can win."""
_EXTRA_OF_INDEX = 10
"""Our index gives at least so many candidates beyond the hits, by vector and again by terms."""
_FEWEST_OF_INDEX = 23
"""Our index gives at least so many candidates in all, by vector and again by terms."""
_WHOLE_QUESTION_TERMS = 10
"""A question with this many distinct terms, apart from chatter, stands alone."""


def plan_search(
    query: str,
    history: History,
    profile: Profile,
    source: Provider,
    k: int,
    wanted: int,
    rule: Filter | None,
    withheld: Set[PassageKey],
    where: Filter | None,
    analyzer: Analyzer,
) -> Plan:
    """Return the plan of one search: its texts, its weights and how many candidates it asks for.

    `wanted` is how many candidates the caller needs: the k hits, and any for leads or a reranker.
    """
    question = history.question
    tokens = source.tokens
    weight = _context_weight(query, question, profile)
    follow_up = ""
    turns: list[tuple[str, float]] = []
    if _is_steered(history.conversation, profile):
        if source.encoded_share() == 1:
            turns = _earlier_turns(history.conversation, profile, tokens)
        elif need := _dependence(question or query, analyzer, must_refer_back=source.is_metered):
            topic = topic_words(history.conversation, question, analyzer)
            follow_up = " ".join([question or query, *topic])
            weight = weight or need
    extra = _extra_candidates(source, profile, k, weight)
    return Plan(
        query=query,
        limit=k if source.is_metered else wanted + extra,
        k=k,
        arguments=history.arguments,
        encoded_query=format_query(
            profile, tokens, query, question, history.reasoning, history.turns
        ),
        has_history_format=profile.query_format != "subquery",
        question=question,
        encoded_question=format_query(profile, tokens, question) if weight else "",
        context_weight=weight,
        lexical_weight=profile.lexical_weight,
        finds_identifiers=profile.finds_identifiers and bool(analyzer.codes(query)),
        earlier_turns=turns,
        leaning=_dependence(query, analyzer, must_refer_back=True) if turns else 0,
        follow_up=follow_up,
        filter=rule,
        where=where,
        withheld=withheld,
        cache=history.cache,
        job_cache=history.job_cache,
        responses=history.responses,
    )


def prepare(question: str, conversation: Conversation, profile: Profile, source: Provider) -> None:
    """Start encoding the question and earlier turns, where they count, for the first search."""
    if not question:
        return
    texts: list[str] = []
    if profile.context_weight:
        texts.append(format_query(profile, source.tokens, question))
    if _is_steered(conversation, profile):
        texts += [text for text, _ in _earlier_turns(conversation, profile, source.tokens)]
    source.prepare(texts, question)


def _context_weight(query: str, question: str, profile: Profile) -> float:
    """Return how much the main question counts beside this query: more beside a terse one.

    It is 0 if there is no question, or if the query is the question.
    """
    if not question or question == query:
        return 0.0
    terseness = _USUAL_QUERY_BYTES / len(query.encode())
    return min(profile.context_weight * terseness, max(profile.context_weight, 1.0))


def _extra_candidates(source: Provider, profile: Profile, k: int, context_weight: float) -> int:
    """Return how many further candidates are fetched, so that reordering has a choice."""
    if source.backend is not None:
        return max(_EXTRA_OF_INDEX, _FEWEST_OF_INDEX - k) if profile.lexical_weight else 0
    return _EXTRA_CANDIDATES if profile.lexical_weight or context_weight else 0


def _is_steered(conversation: Conversation, profile: Profile) -> bool:
    """Return whether the conversation's earlier turns count in the search.

    They do if the main question counts: by a context weight, or in any format but "subquery".
    """
    return bool(conversation and (profile.context_weight or profile.query_format != "subquery"))


def _earlier_turns(
    conversation: Conversation, profile: Profile, tokens: Tokens
) -> list[tuple[str, float]]:
    """Return the conversation as texts for the encoder, each with its weight."""
    return [
        (format_query(profile, tokens, text), share) for text, share in weighted_texts(conversation)
    ]


def _dependence(question: str, analyzer: Analyzer, *, must_refer_back: bool) -> float:
    """Return how much the question depends on earlier turns, from 0 to 1, by how few its terms are.

    With `must_refer_back`, it is 0 unless the question's wording refers back.
    """
    if must_refer_back and not refers_back(question):
        return 0
    telling = set(analyzer.terms(question)) - chat_terms(analyzer)
    return max(1 - len(telling) / _WHOLE_QUESTION_TERMS, 0)
