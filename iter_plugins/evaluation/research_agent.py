"""A small research agent with our tools, on any OpenAI-compatible endpoint."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import openai

from iter_plugins.core.errors import ModelError, check_choice, check_count
from iter_plugins.core.passages import well_formed
from iter_plugins.evaluation.experiment import Attempt
from iter_plugins.evaluation.responses import REASONING_ITEMS, Message, respond
from iter_plugins.history.context import CallContext
from iter_plugins.history.guessing import ERROR_PREFIX, ids_in
from iter_plugins.history.reader import TranscriptReader
from iter_plugins.history.transcript import (
    REASONING_FIELDS,
    Call,
    Reply,
    Transcript,
    reasoning_in,
    split_thinking,
    text_in,
)
from iter_plugins.searcher import Searcher
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.base import Tool
from iter_plugins.tools.toolset import TOOLS, ToolOptions, Toolset

_SYSTEM = (
    "You answer questions from a knowledge base. Search it as often as you need, and read the "
    "passages that look useful with get_document. Before each tool call, say briefly what you "
    "have learnt and what is missing. When you know the answer, give it in as few words as "
    "possible between <answer> and </answer>."
)
_ANSWER_NOW = "You cannot search any more. Give your best answer between <answer> and </answer>."
_GO_ON = "That was neither a valid tool call nor an answer. Call a tool, or give the answer."
_SHORTENED = "Shortened to save space. These can still be read with get_document: "
_OVERFLOW = re.compile(
    r"context.(length|window|size)|maximum context|(prompt|input) is too long|maximum model length"
    r"|input token count|too many (input|prompt) tokens|max_(completion_)?tokens.{0,40}too large",
    re.IGNORECASE,
)
# OpenRouter and Gemini want these back, as they want a tool call's own `extra_content`.
_SENT_BACK = ("reasoning_details", "extra_content", REASONING_ITEMS)
_CALL_IN_TEXT = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FATAL = (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError)
_FEWEST_TOKENS_OF_A_WINDOW = 200
"""A prompt that counts fewer tokens is not suspected of having been cut."""
_TELLING_GROWTH = 400
"""In characters. A prompt that has grown by this much must count more tokens on the server."""
_MOST_CHARACTERS_A_TOKEN = 16
"""A prompt that gains more characters than this for each new token is taken to have been cut."""
_LONG_OUTPUT_CHARS = 500
"""A tool's output that is longer than this may be shortened even if it names no passage."""


class Prompt(NamedTuple):
    """The size of a request that the server has answered."""

    characters: int = 0
    tokens: int = 0


def _offer(tool: Tool) -> dict[str, Any]:
    """Return the tool's definition as a chat request lists it."""
    parameters = tool.arguments.model_json_schema()
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


@dataclass
class ResearchAgent:
    """Lets a chat model call the searcher's tools until it answers or runs out of turns."""

    searcher: Searcher
    client: openai.OpenAI
    model: str
    max_turns: int = 50
    request: Mapping[str, Any] = field(default_factory=dict)
    """Further fields for each request, such as the temperature."""
    options: ToolOptions = field(default_factory=ToolOptions)
    table: Sequence[Tool] = TOOLS
    api: str = "auto"
    """The API to call: "chat", "responses", or "auto" for chat unless the server refuses it."""
    _was_reached: bool = False

    def __post_init__(self) -> None:
        """Check the options, build the tools, and register them with a new tracker."""
        check_count("max_turns", self.max_turns)
        check_choice("api", self.api, ("auto", "chat", "responses"))
        self._tracker = self.searcher.tracker()
        self._tools = Toolset(self.searcher.pipeline, self.table, **self.options)
        for tool in self._tools:
            self._tracker.add_tool(tool.name, tool.query_argument)

    def research(self, question: str, attempt: Attempt) -> None:
        """Research the question, and put the answer, if any, and the usage in `attempt`."""
        reader = TranscriptReader(self._tracker, uuid.uuid4().hex, question)
        messages: list[Message] = [
            {"role": "system", "content": _SYSTEM},
            {"role": "user", "content": question},
        ]
        replies: list[Reply] = []
        transcript = Transcript(replies)
        prompt = Prompt()
        for turn in range(1, self.max_turns + 1):
            reply, is_last = self._reply(messages, attempt, is_last=turn == self.max_turns)
            # A chat template may drop earlier reasoning once the user speaks again.
            earlier = prompt if messages[-1]["role"] == "tool" and not is_last else Prompt()
            prompt = _checked_prompt(messages, reply.get("prompt_tokens") or 0, earlier)
            thinking, text = split_thinking(text_in(reply.get("content")))
            calls = [] if is_last else _calls_in(reply, text)
            text = _CALL_IN_TEXT.sub("", text).strip()
            reasoning = reasoning_in(reply.get("content"), reply, calls_tools=bool(calls))
            reasoning = _CALL_IN_TEXT.sub("", reasoning)
            replies.append(Reply(str(turn), reasoning.strip, calls))
            is_cut_off = reply.get("finish_reason") in ("length", "content_filter")
            is_complete = not is_cut_off or "</answer>" in text
            if text and not calls and is_complete:
                attempt.answer = well_formed(text)
                reader.finish(attempt.answer, transcript)
                return
            if is_last:
                return
            messages.append(_assistant(text, calls, reply) | _reasoning_fields(reply, thinking))
            for position, call in enumerate(calls):
                _answer(call, self._tools, self.searcher.k, reader.context(transcript, position))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": call.output})
                attempt.count_read(call.output or "")
            if not calls:
                messages.append({"role": "user", "content": _GO_ON})

    def _reply(
        self, messages: list[Message], attempt: Attempt, *, is_last: bool
    ) -> tuple[Message, bool]:
        """Return the model's next message, and whether it was told to answer now.

        While the conversation overflows the model's context, `messages` is shortened in place. If
        that is not enough, its older turns are deleted and the model is told to answer now.
        """
        while True:
            try:
                return self._complete(messages, attempt, is_last), is_last
            except openai.APIStatusError as error:
                is_overflow = error.status_code == 413 or _OVERFLOW.search(f"{error} {error.body}")
                if not is_overflow or error.status_code == 429:
                    raise
                if _shorten(messages):
                    continue
                if len(messages) == 2:
                    raise
                # Even the outline is too long: keep the newest turns, and ask for the answer.
                turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
                first_kept = turns[len(turns) // 2] if len(turns) > 1 else len(messages)
                del messages[2:first_kept]
                is_last = True

    def _complete(self, messages: list[Message], attempt: Attempt, is_last: bool) -> Message:
        """Make one request, count its tokens, and return the reply with its `prompt_tokens`.

        The last offers no tools and asks for the answer. A refused key, an unknown model or a
        server that was never reached raises `ModelError`.
        """
        if is_last:
            sent = [*messages, {"role": "user", "content": _ANSWER_NOW}]
            body = dict(self.request)
        else:
            sent = messages
            body = {"tools": list(map(_offer, self._tools)), **self.request}
        try:
            reply, usage = self._ask(sent, body)
        except (*_FATAL, openai.APIConnectionError) as error:
            if self._was_reached and not isinstance(error, _FATAL):
                raise
            raise ModelError(
                f"Cannot use {self.model} at {self.client.base_url}: {error} Check the address, "
                "the model's name and OPENAI_API_KEY. Finished runs are kept."
            ) from error
        self._was_reached = True
        if usage:
            attempt.count_tokens(usage["total_tokens"])
        return reply | {"prompt_tokens": usage.get("prompt_tokens")}

    def _ask(self, messages: Any, body: Mapping[str, Any]) -> tuple[Message, Mapping[str, Any]]:
        """Call the server's API, and return the reply and the server's counts of tokens.

        With "auto", a server that demands the Responses API switches `api` to it for good.
        """
        if self.api == "responses":
            return respond(self.client, self.model, messages, body)
        try:
            completion = self.client.chat.completions.create(
                model=self.model, messages=messages, extra_body=body
            )
        except (openai.BadRequestError, openai.NotFoundError) as error:
            # Only the message tells this refusal from others.
            if self.api == "chat" or not re.search(r"(?i)v1/responses|responses api", str(error)):
                raise
            self.api = "responses"
            return self._ask(messages, body)
        usage = completion.usage.model_dump(warnings=False) if completion.usage else {}
        if not completion.choices:
            return {}, usage
        choice = completion.choices[0]
        reply = choice.message.model_dump(warnings=False)
        return reply | {"finish_reason": choice.finish_reason}, usage


def _checked_prompt(messages: list[Message], tokens: int, earlier: Prompt) -> Prompt:
    """Return the size of the prompt, or raise if the server has silently cut it, as Ollama does.

    A cut shows in a count of tokens that has grown too little since the `earlier` prompt.
    """
    characters = sum(len(message["content"]) for message in messages)
    growth = characters - earlier.characters
    is_shortened = any(message["content"].startswith(_SHORTENED) for message in messages)
    is_comparable = min(tokens, earlier.tokens) >= _FEWEST_TOKENS_OF_A_WINDOW and not is_shortened
    has_stalled = (tokens - earlier.tokens) * _MOST_CHARACTERS_A_TOKEN < growth
    if is_comparable and growth >= _TELLING_GROWTH and has_stalled:
        raise ModelError(
            f"The server has silently cut a chat to {tokens:,} tokens, so that run is not scored. "
            "Raise its context length (in Ollama, OLLAMA_CONTEXT_LENGTH). Finished runs are kept."
        )
    return Prompt(characters, tokens)


def _calls_in(reply: Message, text: str) -> list[Call]:
    """Return the reply's tool calls. A server without a tool parser leaves them in the text."""
    listed = reply.get("tool_calls") or [
        {"function": _as_object(call)} for call in _CALL_IN_TEXT.findall(text)
    ]
    calls = []
    for call in listed:
        function = call.get("function") or {}
        name = str(function.get("name") or "unknown")
        arguments = _as_object(function.get("arguments"))
        calls.append(Call(call.get("id") or uuid.uuid4().hex[:9], name, arguments))
    return calls


def _as_object(value: object) -> dict[str, Any]:
    """Return the value as a dict, parsing it if it is JSON text. Anything else gives {}."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _assistant(text: str, calls: list[Call], reply: Message) -> Message:
    """Return the assistant's message to send back in later requests.

    It is written anew, as servers refuse a conversation that holds malformed arguments.
    """
    extra_content = {
        original.get("id"): original["extra_content"]
        for original in reply.get("tool_calls") or ()
        if original.get("extra_content")
    }
    tool_calls: list[dict[str, Any]] = []
    for call in calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        tool_call = {"id": call.id, "type": "function", "function": function}
        if call.id in extra_content:
            tool_call["extra_content"] = extra_content[call.id]
        tool_calls.append(tool_call)
    message: Message = {"role": "assistant", "content": text}
    if tool_calls:
        message["tool_calls"] = tool_calls
    return message


def _reasoning_fields(reply: Message, thinking: str) -> Message:
    """Return the fields that send the reply's reasoning back: its own, or else `thinking`."""
    fields = {key: reply[key] for key in REASONING_FIELDS if isinstance(reply.get(key), str)}
    fields |= {key: reply[key] for key in _SENT_BACK if reply.get(key)}
    if thinking and not fields:
        return {"reasoning_content": thinking}
    return fields


def _answer(call: Call, tools: Toolset, k: int, context: CallContext) -> None:
    """Run the tool call, and store its output and its record in `call`.

    The output for an unknown tool is an error message.
    """
    named = {tool.name: tool for tool in tools}
    # Models trained on the papers' agents call it "visit".
    if tool := named.get("get_document" if call.name == "visit" else call.name):
        result = run_blocking(tools.run(tool, context, call.arguments, k, blocking=True))
        call.output = result.text
        call.record = result.record
    else:
        names = " and ".join(named)
        call.output = f"{ERROR_PREFIX}There is no tool {call.name!r}. The tools are {names}."


def _can_be_cut(output: str) -> bool:
    """Return whether a tool's output is worth replacing with the ids that it names."""
    if ids_in(output):
        return True
    return len(output) > _LONG_OUTPUT_CHARS and not output.startswith(_SHORTENED)


def _shorten(messages: list[Message]) -> bool:
    """Cut the older half of the tool outputs and reasoning, and return whether there was any.

    Ids stay, so that withheld passages can be reopened.
    """
    long = [
        message
        for message in messages
        if (message["role"] == "tool" and _can_be_cut(message["content"]))
        or any(key in message for key in REASONING_FIELDS)
    ]
    for message in long[: (len(long) + 1) // 2]:
        if message["role"] == "tool":
            message["content"] = _SHORTENED + ", ".join(ids_in(message["content"]))
        for key in REASONING_FIELDS:
            message.pop(key, None)
    return bool(long)
