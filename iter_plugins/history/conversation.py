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
_MESSAGES, _CHARACTERS, _OLDER_CHARACTERS = 6, 600, 200
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "ai": "assistant"}
_CITATION = re.compile(r"\[(?:docid:[^\]\n]*|[^\s\]]*)\]")
# The last answer, the last question, and the older turns. docs/results.md has the method.
_WEIGHTS = (0.6, 0.2, 0.2)
_TOPIC_WORDS = 3
_REFERS_BACK = re.compile(r"(?i)^\W*(?:and|what about|how about)\b|\b(?:its?|they|them|th[eo]se)\b")
_CHAT_WORDS = (
    "i me my you your we our he she his her its them what which who when where why how can could "
    "do does did would should may have has had am were been any some so also about from more one "
    "yes please thanks thank ok okay tell want need use get like than here just"
)


def conversation_of(messages: Sequence[Any] | None, question: str = "") -> Conversation:
    """From dicts, pairs of a role and a text, or either framework's messages."""
    if isinstance(messages, str | Mapping) or not isinstance(messages, Sequence | None):
        raise _not_messages(messages)
    latest = list(islice(_spoken(messages or ()), _MESSAGES + 1))
    if latest and latest[0] == {"role": "user", "content": _tidied(question)}:
        del latest[0]
    has_question = any(one["role"] == "user" for one in latest[:_MESSAGES])
    return latest[:_MESSAGES][::-1] if has_question else []


def _spoken(messages: Sequence[Any]) -> Iterator[dict[str, str]]:
    """Newest first, without system prompts, tool calls and their results."""
    for message in reversed(messages):
        if isinstance(message, tuple | list) and len(message) == 2:
            fields: Mapping[str, Any] = {"role": message[0], "content": message[1]}
        else:
            fields = message if isinstance(message, Mapping) else getattr(message, "__dict__", {})
        if not (role := fields.get("role") or fields.get("type")):
            raise _not_messages(message)
        role = _ROLES.get(str(getattr(role, "value", role)).lower().removesuffix("messagechunk"))
        blocks = [block.block_type for block in fields.get("blocks", ())]
        if role and not fields.get("tool_calls") and "tool_call" not in blocks:
            text = _tidied(text_in(fields.get("content") or getattr(message, "content", "")))
            yield from [{"role": role, "content": text}] if text else ()


def _tidied(text: str) -> str:
    text = _CITATION.sub("", plain(split_thinking(text)[1][: 4 * _CHARACTERS]))
    return well_formed(" ".join(text.split())[:_CHARACTERS])


def _not_messages(given: object) -> InputError:
    return InputError(
        'A conversation is a list of messages such as {"role": "user", "content": "..."}, and '
        f"{given!r:.80} does not fit."
    )


def weighted_texts(conversation: Conversation) -> list[tuple[str, float]]:
    asked = max(at for at, one in enumerate(conversation) if one["role"] == "user")
    answer = " ".join(one["content"] for one in conversation[asked + 1 :][-1:])
    older = " ".join(one["content"][:_OLDER_CHARACTERS] for one in conversation[:asked][::-1])
    question = conversation[asked]["content"]
    return list(zip((answer or question, question, older or question), _WEIGHTS, strict=True))


@cache
def chat_terms(analyzer: Analyzer) -> frozenset[Term]:
    """Words that people type and manuals seldom hold, so that BM25 takes them for rare."""
    return frozenset(analyzer.terms(_CHAT_WORDS))


def refers_back(question: str) -> bool:
    """Only in English."""
    return bool(_REFERS_BACK.search(question))


def topic_words(conversation: Conversation, question: str, analyzer: Analyzer) -> list[str]:
    """Those that the turns keep coming back to, and that the question lacks."""
    scores, spelt = Counter[Term](), dict[Term, str]()
    known = chat_terms(analyzer).union(analyzer.terms(question))
    for age, message in enumerate(reversed(conversation)):
        words = re.findall(r"\w[\w-]+", message["content"])
        terms = {found[-1]: word for word in words if (found := analyzer.terms(word))}
        for term in (one for one in terms if one not in known):
            scores[term] += (2 if message["role"] == "user" else 1) / (1 + age // 2)  # type: ignore[assignment]
            spelt.setdefault(term, terms[term])
    return [spelt[term] for term, _ in scores.most_common(_TOPIC_WORDS)]
