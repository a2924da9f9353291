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

# A sub-query of this many bytes gets the context weight as set; a terser one gets more.
_USUAL_QUERY_BYTES = 40
# Where words count too, a passage further down the source's order can still win.
_EXTRA_CANDIDATES = 40
# Our index gives the hits and so many more, by vector and again by terms.
_EXTRA_OF_INDEX, _FEWEST_OF_INDEX = 10, 23
_WHOLE_QUESTION_TERMS = 10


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
    question, weight, tokens = history.question, 0.0, source.tokens
    if question and question != query:
        terseness = _USUAL_QUERY_BYTES / len(query.encode())
        weight = min(profile.context_weight * terseness, max(profile.context_weight, 1.0))
    steers = _is_steered(history.conversation, profile)
    follow_up, turns = "", []
    if steers and source.encoded_share() == 1:
        turns = _earlier_turns(history.conversation, profile, tokens)
    elif steers and (need := _need_of(question or query, analyzer, source.is_metered)):
        follow_up = " ".join(
            [question or query, *topic_words(history.conversation, question, analyzer)]
        )
        weight = weight or need
    if source.backend is not None:
        extra = max(_EXTRA_OF_INDEX, _FEWEST_OF_INDEX - k) if profile.lexical_weight else 0
    else:
        extra = _EXTRA_CANDIDATES if profile.lexical_weight or weight else 0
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
        leaning=_need_of(query, analyzer, True) if turns else 0,
        follow_up=follow_up,
        filter=rule,
        where=where,
        withheld=withheld,
        cache=history.cache,
        job_cache=history.job_cache,
        responses=history.responses,
    )


def prepare(question: str, conversation: Conversation, profile: Profile, source: Provider) -> None:
    """Start encoding the main question, so that the first search need not wait for it."""
    if question:
        texts = [format_query(profile, source.tokens, question)] * bool(profile.context_weight)
        if _is_steered(conversation, profile):
            texts += [text for text, _ in _earlier_turns(conversation, profile, source.tokens)]
        source.prepare(texts, question)


def _is_steered(conversation: Conversation, profile: Profile) -> bool:
    """A format that holds the question has no weight for it, and no slot for earlier turns."""
    return bool(conversation and (profile.context_weight or profile.query_format != "subquery"))


def _earlier_turns(
    conversation: Conversation, profile: Profile, tokens: Tokens
) -> list[tuple[str, float]]:
    return [
        (format_query(profile, tokens, text), share) for text, share in weighted_texts(conversation)
    ]


def _need_of(question: str, analyzer: Analyzer, must_refer_back: bool) -> float:
    """As far as its words say that a question cannot stand alone."""
    if must_refer_back and not refers_back(question):
        return 0
    return max(
        1 - len(set(analyzer.terms(question)) - chat_terms(analyzer)) / _WHOLE_QUESTION_TERMS, 0
    )
