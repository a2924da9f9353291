"""The earlier turns of a chat, as far as they can steer a follow-up question."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any

from iter_plugins.core.errors import InputError
from iter_plugins.core.passages import well_formed
from iter_plugins.history.transcript import split_thinking, text_in
from iter_plugins.text.markup import plain
from iter_plugins.text.words import Analyzer, Term

Conversation = Sequence[Mapping[str, str]]
"""The latest messages before the question, each with a "role" and a "content"."""
_MESSAGES = 6
"""How many of the latest messages are kept."""
_CHARACTERS = 600
"""How much of each message is kept."""
_OLDER_CHARACTERS = 200
"""How much of each message before the last question is encoded."""
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "ai": "assistant"}
_CITATION = re.compile(r"\[(?:docid:[^\]\n]*|[^\s\]]*)\]")
_WEIGHTS = (0.6, 0.2, 0.2)
"""The weights of the last answer, the last question and older turns. See docs/results.md."""
_TOPIC_WORDS = 3
"""The most words that `topic_words` returns."""
_REFERS_BACK = re.compile(r"(?i)^\W*(?:and|what about|how about)\b|\b(?:its?|they|them|th[eo]se)\b")
_CHAT_WORDS = (
    "i me my you your we our he she his her its them what which who when where why how can could "
    "do does did would should may have has had am were been any some so also about from more one "
    "yes please thanks thank ok okay tell want need use get like than here just"
)


def conversation_of(messages: Sequence[Any] | None, question: str = "") -> Conversation:
    """Return the latest messages before the question, oldest first. Empty if none is the user's.

    `messages` may be dicts, pairs of a role and a text, or either framework's messages. Only the
    tidied start of each is kept, without system prompts and tool calls. Anything that is not a list
    of messages raises InputError.
    """
    if isinstance(messages, str | Mapping) or not isinstance(messages, Sequence | None):
        raise _not_messages(messages)
    latest = list(islice(_spoken(messages or ()), _MESSAGES + 1))
    if latest and latest[0] == {"role": "user", "content": _tidied(question)}:
        del latest[0]
    latest = latest[:_MESSAGES]
    has_question = any(message["role"] == "user" for message in latest)
    return latest[::-1] if has_question else []


def _spoken(messages: Sequence[Any]) -> Iterator[dict[str, str]]:
    """Yield the user's and assistant's messages, tidied and newest first, without tool calls."""
    for message in reversed(messages):
        fields = _fields_of(message)
        role = fields.get("role") or fields.get("type")
        if not role:
            raise _not_messages(message)
        role_name = str(getattr(role, "value", role)).lower().removesuffix("messagechunk")
        block_types = [block.block_type for block in fields.get("blocks", ())]
        if role_name not in _ROLES or fields.get("tool_calls") or "tool_call" in block_types:
            continue
        content = fields.get("content") or getattr(message, "content", "")
        if text := _tidied(text_in(content)):
            yield {"role": _ROLES[role_name], "content": text}


def _fields_of(message: Any) -> Mapping[str, Any]:
    """Return the fields of a message that is a pair, a mapping or an object."""
    if isinstance(message, tuple | list) and len(message) == 2:
        return {"role": message[0], "content": message[1]}
    if isinstance(message, Mapping):
        return message
    return getattr(message, "__dict__", {})


def _tidied(text: str) -> str:
    """Return the start of a message on one line, without thinking, markup and citations."""
    _, spoken = split_thinking(text)
    text = _CITATION.sub("", plain(spoken[: 4 * _CHARACTERS]))
    return well_formed(" ".join(text.split())[:_CHARACTERS])


def _not_messages(given: object) -> InputError:
    """Return the error for a value that is no conversation or message."""
    return InputError(
        'A conversation is a list of messages such as {"role": "user", "content": "..."}, and '
        f"{given!r:.80} does not fit."
    )


def weighted_texts(conversation: Conversation) -> list[tuple[str, float]]:
    """Return the last answer, the last question and the older turns, each with its weight.

    The question stands in for either of the others if that is missing.
    """
    asked = max(at for at, message in enumerate(conversation) if message["role"] == "user")
    question = conversation[asked]["content"]
    replies = conversation[asked + 1 :]
    answer = replies[-1]["content"] if replies else ""
    earlier = reversed(conversation[:asked])
    older = " ".join(message["content"][:_OLDER_CHARACTERS] for message in earlier)
    return list(zip((answer or question, question, older or question), _WEIGHTS, strict=True))


@cache
def chat_terms(analyzer: Analyzer) -> frozenset[Term]:
    """Return terms that people type and manuals seldom hold, so that BM25 takes them for rare."""
    return frozenset(analyzer.terms(_CHAT_WORDS))


def refers_back(question: str) -> bool:
    """Return whether an English question points to earlier turns, as "what about it?" does."""
    return bool(_REFERS_BACK.search(question))


def topic_words(conversation: Conversation, question: str, analyzer: Analyzer) -> list[str]:
    """Return up to three words that the question lacks, favouring repeated and recent ones.

    The user's words count double, and small talk not at all.
    """
    scores: Counter[Term] = Counter()
    spellings: dict[Term, str] = {}
    known = chat_terms(analyzer).union(analyzer.terms(question))
    for age, message in enumerate(reversed(conversation)):
        role_weight = 2 if message["role"] == "user" else 1
        weight = role_weight / (1 + age // 2)
        words = re.findall(r"\w[\w-]+", message["content"])
        by_term = {terms[-1]: word for word in words if (terms := analyzer.terms(word))}
        for term, word in by_term.items():
            if term not in known:
                scores[term] += weight  # type: ignore[assignment]
                spellings.setdefault(term, word)
    return [spellings[term] for term, _ in scores.most_common(_TOPIC_WORDS)]
