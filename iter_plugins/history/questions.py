"""Finding the user's question in what a graph, chain or workflow was given.

The question is sent to stores and written to logs. So in doubt there is none.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel

from iter_plugins.core.limits import MAX_QUESTION_CHARS

QUESTION_KEY = "iter_question"
"""The key under which a caller can name the question outright."""

_NEVER = re.compile(
    r"\b(?:\w*keys?|\w*tokens?|secrets?|pass(?:word|wd|phrase|code)?|pwd|pin|credentials?|auth\w*"
    r"|cookies?|dsn|connection|system|prompts?|instructions?|templates?|persona|guidelines?|schema"
    r"|format|models?|ur[il]s?|paths?|files?|ids?|e?mail|tenant|documents?|docs?|context|history"
    r"|notes?)\b"
)
"""Matches the keys whose texts are never the question."""
_ASKING = [
    re.compile(r"\bquestion\b"),
    re.compile(r"\b(?:input|msg|message|request)\b"),
    re.compile(r"\b(?:query|q)\b"),
    re.compile(r"\b(?:task|topic|goal|objective|subject)\b"),
]
"""The patterns of keys that hold a question, best first. They choose among the texts left."""
_SECRET = re.compile(
    r"\b(?:sk|pk|rk|tvly|gh[pousr]|xox\w|hf|lsv2|pplx|gsk|glpat)[-_][\w-]{8,}"
    r"|\b(?:AKIA|AIza|eyJ)[\w-]{12,}"
    r"|(?<![\w/.-])(?=\w*[a-z])(?=\w*[A-Z])(?=(?:\w*?\d){3})[A-Za-z0-9]{24,}|://[^\s/]+:[^\s/]+@"
    r"|(?i:\b(?:key|token|secret)=\S|\b(?:password|passcode|api.?key) ?[:=] ?\S*\d|password=\S"
    r"|\bbearer \S{12,})|PRIVATE KEY-----"
)
_PROMPT = re.compile(r"(?i)\A\W*you are an? |\{[a-z_]+\}")
_INSTRUCTION = re.compile(r"(?i)\W*you are ")
_NAME = re.compile(r"(?=.*[^\W\d])[\w.&-]+")
"""Matches a name such as Monday.com or 3M, which also looks like an identifier."""
_NO_WORDS = re.compile(r"\S*[\d_:/@\\.]\S*")
"""Matches an identifier, a path or an address."""
_SHORT_CHARS = 500
"""A longer text may be a pasted document, unless it is a message or is called a question."""
_OPENING_CHARS = 300
"""How much of a reply is searched for a request to clarify."""
_DEEPEST = 3
"""How many levels of nested inputs are searched."""
_ASKS_BACK = re.compile(r"(?i)\bclarif|\bplease (?:specify|provide|tell|confirm)|\blet me know wh")
"""Matches a reply that asks the user to clarify."""


class Said(NamedTuple):
    """A message of a chat."""

    role: str
    """One of "user", "assistant", or "tool" for a tool call or its result."""
    text: str


def is_usable(text: str) -> bool:
    """Return whether a message may be the question: it holds no secret, and is not too long."""
    return len(text) <= MAX_QUESTION_CHARS and not _SECRET.search(text)


def without_prompt(message: str, inputs: Any, question: str) -> str:
    """Return the question that a message to the model asks, given its graph's inputs and question.

    A message that the graph made itself is a prompt if it holds that question, or says "You are".
    """
    is_given = any(text == message.strip() for _, text in _texts_in(inputs, "", 0))
    is_prompt = _INSTRUCTION.match(message) or (question and question in message)
    return question if is_prompt and not is_given else message


def question_in(inputs: Any, first_query: str, *, must_be_named: bool = False) -> str:
    """Return the one text among the inputs that can be the question, or "" if in doubt.

    A key such as "question" or "input" decides first, and with `must_be_named` nothing else does.
    Otherwise it is the only text that ends in "?", the only one whose words `first_query` repeats,
    a name that it repeats, or a lone phrase.
    """
    given = dict(_texts_in(inputs, "", 0))
    texts = {key: text for key, text in given.items() if _may_be_question(key, text)}
    for name in _ASKING:
        named = [text for key, text in texts.items() if name.search(key.rpartition(".")[2])]
        if named:
            return _only_one(named) or _only_one(_recurring(named, first_query))
    if must_be_named:
        return ""
    others = list(texts.values())
    asking = [text for text in others if text.endswith("?")]
    # One word may be a password, and several texts leave a doubt, unless the search repeats it.
    lone_phrase = others[0] if len(others) == 1 and " " in others[0] else ""
    names = [text for key, text in given.items() if _is_searched_name(key, text, first_query)]
    # Beside a name that is searched for, a single word is more likely its kind or place.
    phrases = [text for text in others if " " in text or not names]
    if question := _only_one(asking) or _only_one(_recurring(phrases, first_query)):
        return question
    if _words_of(lone_phrase) & _words_of(first_query):
        return lone_phrase
    return _only_one(names) or lone_phrase


def place_of_question(chat: Sequence[Said]) -> int | None:
    """Return the position of the user's last message, or None if there is none.

    A reply to a clarifying question is passed over, unless it ends in "?" itself.
    """
    asked = [at for at, said in enumerate(chat) if said.role == "user"]
    while len(asked) > 1:
        between = chat[asked[-2] + 1 : asked[-1]]
        has_only_asked = len(between) == 1 and between[0].role == "assistant"
        is_question = chat[asked[-1]].text.rstrip().endswith("?")
        if is_question or not (has_only_asked and _is_clarifying(between[0].text)):
            break
        asked.pop()
    return asked[-1] if asked else None


def _is_clarifying(reply: str) -> bool:
    """Return whether a reply is at least half questions, or opens by asking to clarify."""
    sentences = re.split(r"(?<=[.!?])\s+|\n+", reply.strip())
    asking = sum(len(sentence) for sentence in sentences if sentence.rstrip("*_ )").endswith("?"))
    is_half_questions = 2 * asking >= len(reply) > 0
    return is_half_questions or bool(_ASKS_BACK.search(reply[:_OPENING_CHARS]))


def _texts_in(value: Any, key: str, depth: int) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and stripped text of each string in nested mappings and models.

    Lists are not searched. Spaces part a key's words, and a bare string has the key "input".
    """
    if isinstance(value, str):
        yield key or "input", value.strip()
        return
    if isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Mapping) and depth < _DEEPEST:
        for name, inner in value.items():
            words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", str(name)).lower()
            yield from _texts_in(inner, f"{key}.{words}" if key else words, depth + 1)


def _may_be_question(key: str, text: str) -> bool:
    """Return False for an empty or long text, a secret, a prompt, an identifier or a barred key.

    Under a key with "question" in it, an identifier and a longer text are allowed.
    """
    is_named = bool(_ASKING[0].search(key))
    if not text or (len(text) > _SHORT_CHARS and not is_named) or _NEVER.search(key):
        return False
    is_identifier = text.isascii() and _NO_WORDS.fullmatch(text) and not is_named
    return is_usable(text) and not is_identifier and not _PROMPT.search(text)


def _is_searched_name(key: str, text: str, query: str) -> bool:
    """Return whether the text is a name that the query holds, and neither barred nor a secret."""
    if len(text) > len(query) or not _NAME.fullmatch(text) or _NEVER.search(key):
        return False
    return is_usable(text) and bool(re.search(rf"(?i)(?<!\w){re.escape(text)}(?!\w)", query))


def _recurring(texts: Sequence[str], query: str) -> list[str]:
    """Return the texts of whose words the query has at least half."""
    asked = _words_of(query)
    words = {text: _words_of(text) for text in texts}
    return [
        text for text in texts if words[text] and 2 * len(words[text] & asked) >= len(words[text])
    ]


def _words_of(text: str) -> set[str]:
    """Return the text's words of three characters or more, in lower case."""
    return set(re.findall(r"\w{3,}", text.lower()))


def _only_one(texts: Sequence[str]) -> str:
    """Return the text if there is just one distinct text, or else ""."""
    return texts[0] if len(set(texts)) == 1 else ""
