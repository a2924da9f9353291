"""Reading LangChain's messages and graph states."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolMessage,
    convert_to_messages,
)

from iter_plugins.core.passages import digest
from iter_plugins.history.reasoning import reasoning_in, split_thinking
from iter_plugins.history.transcript import QUESTION_FIELDS, Call, Step, Transcript

ARTIFACT_KEY = "iter_plugins"
_ANSWER_KEYS = ("answer", "final_answer", "generation", "output", "structured_response")


def latest_question(messages: Sequence[BaseMessage]) -> BaseMessage | None:
    """Summaries and other messages that middleware injects are not the user's."""
    for message in reversed(messages):
        if isinstance(message, HumanMessage) and "lc_source" not in message.additional_kwargs:
            return message
    return None


def step_id(reply: AIMessage) -> str:
    return digest(reply.id or [reply.text, reply.tool_calls])


def calls_of(reply: AIMessage) -> list[Call]:
    return [Call(call["id"] or "", call["name"], call["args"]) for call in reply.tool_calls]


def answer_of(reply: AIMessage) -> str:
    return split_thinking(reply.text)[1]


def transcript_of(messages: Sequence[BaseMessage], watched: Collection[str]) -> Transcript:
    question = latest_question(messages)
    steps: list[Step] = []
    earlier: list[str] = []
    for message in messages:
        if message is question:
            earlier, steps = [call.output or "" for step in steps for call in step.calls], []
        elif isinstance(message, AIMessage):
            key = step_id(message)
            steps.append(Step(key, _reasoning(message), calls_of(message), key in watched))
        elif isinstance(message, ToolMessage) and steps and message.status != "error":
            for call in steps[-1].calls:
                if call.id == message.tool_call_id:
                    call.output = message.text or str(message.content)
    return Transcript(steps, question is not None, earlier)


def our_artifacts(messages: Sequence[BaseMessage]) -> list[Mapping[str, Any]]:
    """What our search tool left in the transcript since the question, newest first."""
    question = latest_question(messages)
    found = []
    for message in reversed(messages):
        if message is question:
            break
        artifact = getattr(message, "artifact", None)
        if isinstance(artifact, Mapping) and ARTIFACT_KEY in artifact:
            found.append(artifact[ARTIFACT_KEY])
    return found


def state_values(state: Any) -> Mapping[str, Any]:
    """A graph's state may be a dict, a dataclass, a pydantic model or a list of messages."""
    if isinstance(state, Mapping):
        return state
    return {"messages": state} if isinstance(state, list) else getattr(state, "__dict__", {})


def messages_in(state: Any) -> list[BaseMessage]:
    messages = state_values(state).get("messages") or []
    with suppress(ValueError, NotImplementedError, TypeError):
        return convert_to_messages(messages if isinstance(messages, list) else [messages])
    return []


def question_in(state: Any) -> str | None:
    return _first(state, QUESTION_FIELDS, text_only=True)


def answer_in(state: Any) -> str | None:
    return _first(state, _ANSWER_KEYS, text_only=False)


def _first(state: Any, keys: Sequence[str], *, text_only: bool) -> str | None:
    values = state_values(state)
    for value in map(values.get, keys):
        if isinstance(value, BaseMessage):
            return str(value.text)
        if value and (isinstance(value, str) or not text_only):
            return str(value)
    return None


def _reasoning(reply: AIMessage) -> str:
    return reasoning_in(reply.content, reply.additional_kwargs, calls_tools=bool(reply.tool_calls))
