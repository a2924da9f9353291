"""Finding a model's reasoning in its reply, wherever its provider and framework have put it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from iter_plugins.core.passages import well_formed

REASONING_FIELDS = ("reasoning_content", "reasoning")
_BLOCK_TYPES = ("reasoning", "reasoning_text", "reasoning_content", "thinking")
# Where a block keeps its text. The full text is preferred to a summary.
_TEXT_KEYS = ("content", "text", "thinking", *REASONING_FIELDS, "summary")
_THINKING = re.compile(r"(?:<think>)?(.*?)</think>", re.DOTALL)


def reasoning_in(content: object, fields: Mapping[str, object], *, calls_tools: bool) -> str:
    """The reply's thinking or, failing that, the plain text beside its tool calls.

    `content` is the reply's text or its list of blocks, and `fields` are its other fields.
    """
    blocks = content if isinstance(content, list) else [content]
    thinking, text = split_thinking(text_in(blocks))
    if text.startswith("Thought:"):  # ReAct
        text = text.removeprefix("Thought:").split("\nAction:")[0].split("\nAnswer:")[0]
    elif not calls_tools:
        text = ""
    marked = [b for b in blocks if isinstance(b, Mapping) and b.get("type") in _BLOCK_TYPES]
    places = [marked, *(fields.get(name) for name in REASONING_FIELDS), thinking, text]
    found = ("\n".join(_texts(place)).strip() for place in places)
    return well_formed(next(filter(None, found), ""))


def text_in(content: object) -> str:
    """The plain text of a reply, without its other blocks."""
    blocks = content if isinstance(content, list) else [content]
    plain = [b for b in blocks if not isinstance(b, Mapping) or b.get("type") == "text"]
    return "".join(_texts(plain))


def split_thinking(text: str) -> tuple[str, str]:
    """A reply's `<think>` part and the rest. Some chat templates omit the opening tag."""
    match = _THINKING.match(text.lstrip())
    if match is None:
        return "", text.replace("<think>", "").strip()
    return match[1].strip(), text.lstrip()[match.end() :].strip()


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, Mapping):
        yield from _texts(next(filter(None, map(value.get, _TEXT_KEYS)), None))
