"""An agent's transcript, free of any framework's types, and the reasoning in its replies."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from iter_plugins.core.passages import well_formed

_THINKING_TOOL = re.compile(r"(?i)think|reflect|scratchpad|^reason")


@dataclass(eq=False)
class Call:
    """A tool call."""

    id: str
    name: str
    arguments: Mapping[str, Any]
    output: str | None = None
    """What the model sees as its result. None while it runs, and if it failed."""
    record: Mapping[str, Any] | None = None
    """What a tool of ours put beside its output."""
    inner: list[Mapping[str, Any]] = field(default_factory=list)
    """The records of what it searched and read, through a sub-agent or through the retriever."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """While it runs: LangChain's config of its run, or LlamaIndex's tags."""

    def argument(self, name: str | None) -> Any:
        """Return the named argument, or else the first text or list, or else the first, or None."""
        if name is not None and name in self.arguments:
            return self.arguments[name]
        values = list(self.arguments.values())
        texts = [value for value in values if isinstance(value, str | list)]
        return next(iter(texts or values), None)

    def argument_holding(self, query: str) -> str | None:
        """Return the name of the argument that is the query or lists it, or None."""
        for name, value in self.arguments.items():
            values = value if isinstance(value, list) else [value]
            if any(isinstance(item, str) and item.strip() == query.strip() for item in values):
                return name
        return None


@dataclass
class Reply:
    """One reply of the model. It becomes a turn of the run."""

    id: str
    reasoning: Callable[[], str]
    """Returns the reply's reasoning. It is called once for each reply, not for each search."""
    calls: Sequence[Call] = ()
    watched: bool = True
    """False if it was made before this process or invocation took the run over."""


@dataclass
class Transcript:
    """An agent's replies since the question, with their tool calls and outputs."""

    replies: Sequence[Reply]
    """What the model sees since the question, ending with the reply that it has just made."""
    shows_question: bool = True
    """False once trimming or a summary has removed the question."""
    earlier_calls: Sequence[Call] = ()
    """The calls that were made for earlier questions of the same conversation."""


def thoughts_in(calls: Sequence[Call]) -> list[str]:
    """Return the argument of each call whose name suggests thinking, such as `think_tool`."""
    thinking = [call for call in calls if _THINKING_TOOL.search(call.name)]
    return [text for call in thinking if isinstance(text := call.argument(None), str)]


def queries_in(argument: object) -> Sequence[str]:
    """Return the queries in a search call's argument. Some models send a list as a JSON string.

    Anything else that is no list is returned as one item, which need not be text.
    """
    if isinstance(argument, str) and argument.startswith('["'):
        with suppress(ValueError):
            argument = json.loads(argument)
    return argument if isinstance(argument, list) else [argument]  # type: ignore[list-item]


def rival_calls(query: str, own: Sequence[Call], running: Sequence[Call]) -> list[Call]:
    """Return other runs' calls that have the query as an argument, or none if an own call has it.

    A long-lived worker keeps the context of the run that started it, whoever it serves. It gives
    itself away by searching for another call's argument.
    """
    if any(call.argument_holding(query) for call in own):
        return []
    return [call for call in running if call not in own and call.argument_holding(query)]


REASONING_FIELDS = ("reasoning_content", "reasoning")
"""The fields in which providers return a reply's reasoning."""
_BLOCK_TYPES = ("reasoning", "reasoning_text", "reasoning_content", "thinking")
"""The types of the content blocks that hold reasoning."""
_TEXT_KEYS = ("content", "text", "thinking", *REASONING_FIELDS, "summary")
"""Where a block keeps its text. The full text is preferred to a summary."""
_THINKING = re.compile(r"(?:<think>)?(.*?)</think>", re.DOTALL)


def reasoning_in(content: object, fields: Mapping[str, object], *, calls_tools: bool) -> str:
    """Return the reply's thinking or, failing that, the plain text beside its tool calls.

    `content` is the reply's text or its list of blocks, and `fields` are its other fields. Without
    tool calls, plain text counts only if it is a ReAct "Thought:".
    """
    blocks = content if isinstance(content, list) else [content]
    thinking, text = split_thinking(text_in(blocks))
    if text.startswith("Thought:"):  # ReAct
        text = text.removeprefix("Thought:").split("\nAction:")[0].split("\nAnswer:")[0]
    elif not calls_tools:
        text = ""
    marked = [
        block
        for block in blocks
        if isinstance(block, Mapping) and block.get("type") in _BLOCK_TYPES
    ]
    places = [marked, *(fields.get(name) for name in REASONING_FIELDS), thinking, text]
    found = ("\n".join(_texts(place)).strip() for place in places)
    return well_formed(next(filter(None, found), ""))


def text_in(content: object) -> str:
    """Return the plain text of a reply, without its other blocks."""
    blocks = content if isinstance(content, list) else [content]
    plain = [
        block for block in blocks if not isinstance(block, Mapping) or block.get("type") == "text"
    ]
    return "".join(_texts(plain))


def split_thinking(text: str) -> tuple[str, str]:
    """Return a reply's `<think>` part and the rest. Some chat templates omit the opening tag."""
    match = _THINKING.match(text.lstrip())
    if match is None:
        return "", text.replace("<think>", "").strip()
    return match[1].strip(), text.lstrip()[match.end() :].strip()


def _texts(value: object) -> Iterator[str]:
    """Yield the texts in a string, a content block, or a list of those."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, Mapping):
        yield from _texts(next(filter(None, map(value.get, _TEXT_KEYS)), None))
