"""Reading LangChain's messages, documents and graph states."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ToolMessage,
    convert_to_messages,
)

from iter_plugins.core.passages import EXTRAS_KEY, Hit, Passage, digest
from iter_plugins.finished import Outcome
from iter_plugins.history.answers import answer_among
from iter_plugins.history.given import Given
from iter_plugins.history.questions import Said, is_usable, place_of_question, question_in
from iter_plugins.history.transcript import (
    Call,
    Reply,
    Transcript,
    reasoning_in,
    split_thinking,
)

ARTIFACT_KEY = "iter_plugins"
# By name, as isinstance is slow on pydantic's classes and every search reads every message.
_FROM_USER, _FROM_MODEL = ("human", "HumanMessageChunk"), ("ai", "AIMessageChunk")
_digest_of = lru_cache(maxsize=4096)(digest)
_HISTORY_KEYS, _LATEST_TURNS = ("chat_history", "history", "conversation"), 40
_ROLES = ("human", "user", "ai", "assistant", "system")
_ANSWER_KEYS = ("answer", "final_answer", "generation", "output", "structured_response")


def latest_question(
    messages: Sequence[BaseMessage], watched: Collection[str] = ()
) -> BaseMessage | None:
    """The user's latest message.

    Not theirs are a summary, and a message that the graph added after a tool call of the same
    invocation (one of `watched`), such as a rewritten question.
    """
    question = None
    for message in reversed(messages):
        if message.type in _FROM_USER and "lc_source" not in message.additional_kwargs:
            question = question or message
        elif question is not None and isinstance(message, AIMessage):
            if not (message.tool_calls and reply_id(message) in watched):
                break
            question = None
    return question


def reply_id(reply: AIMessage) -> str:
    return _digest_of(reply.id) if reply.id else digest([reply.text, reply.tool_calls])


def calls_of(reply: AIMessage) -> list[Call]:
    return [Call(call["id"] or "", call["name"], call["args"]) for call in reply.tool_calls]


def answer_of(reply: AIMessage) -> str:
    return split_thinking(reply.text)[1]


def transcript_of(messages: Sequence[BaseMessage], watched: Collection[str]) -> Transcript:
    question = latest_question(messages, watched)
    replies: list[Reply] = []
    earlier: list[Call] = []
    for message in messages:
        if message is question:
            earlier, replies = [call for reply in replies for call in reply.calls], []
        elif message.type in _FROM_MODEL and isinstance(message, AIMessage):
            key = reply_id(message)
            replies.append(
                Reply(key, partial(_reasoning, message), calls_of(message), key in watched)
            )
        elif isinstance(message, ToolMessage) and replies and message.status != "error":
            waiting = [c for c in replies[-1].calls if c.id == message.tool_call_id]
            for call in [c for c in waiting if c.output is None][:1] or waiting[:1]:
                content = message.content
                call.output = content if isinstance(content, str) else message.text or str(content)
                if isinstance(message.artifact, dict):
                    call.record = message.artifact.get(ARTIFACT_KEY)
    return Transcript(replies, question is not None, earlier)


def outcome_of(result: Any) -> Outcome:
    """Of an agent's state or messages, or of a chain's output with its documents."""
    outcome, values = (
        Outcome(answer_in(result) or _first(result, ["result"], text_only=True)),
        state_values(result),
    )
    for message in (messages := messages_in(result)):
        if message.type in _FROM_USER:
            outcome.records = []
        elif isinstance(message, ToolMessage):
            own = message.artifact.get(ARTIFACT_KEY) if isinstance(message.artifact, dict) else None
            outcome.add_call(
                [own] if own else message.response_metadata.get(ARTIFACT_KEY, []), message.text
            )
    if messages and isinstance(last := messages[-1], AIMessage) and not last.tool_calls:
        outcome.answer = answer_of(last)
    lists = [one for one in values.values() if isinstance(one, list)]
    documents = [one for found in lists for one in found if isinstance(one, Document)]
    outcome.given += [Given(passage_of(one), one.page_content) for one in documents]
    return outcome


def our_records(transcript: Transcript) -> list[Mapping[str, Any]]:
    """What our tools have left in the transcript since the question, newest first."""
    records = [call.record for reply in transcript.replies for call in reply.calls]
    return [record for record in reversed(records) if record and "run" in record]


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


def before(question: BaseMessage | None, messages: Sequence[BaseMessage]) -> Sequence[BaseMessage]:
    return next((messages[:at] for at, one in enumerate(messages) if one is question), ())


def chat_history_in(state: Any) -> Sequence[Any]:
    """The earlier turns in a chain's input or a graph's state. Classic chains have pairs."""
    values = state_values(state)
    for history in (one for one in map(values.get, _HISTORY_KEYS) if one and isinstance(one, list)):
        turns = history[-_LATEST_TURNS:]
        if all(
            isinstance(one, tuple | list) and len(one) == 2 and one[0] not in _ROLES
            for one in turns
        ):
            return [
                turn for pair in turns for turn in zip(("user", "assistant"), pair, strict=True)
            ]
        return messages_in(turns)
    messages = messages_in(state)
    if question_in(state_values(state), "", must_be_named=True):
        return messages
    return before(latest_question(messages), messages)


def asked_in(
    latest: BaseMessage, messages: Sequence[BaseMessage]
) -> tuple[str, Sequence[BaseMessage]]:
    """The question that the user's latest message asks or clarifies, and the turns around it."""
    earlier = before(latest, messages)
    chat = [*earlier[-_LATEST_TURNS:], latest]
    place = place_of_question([Said(_role_of(message), message.text) for message in chat])
    question = chat[-1 if place is None else place]
    text = str(question.text) if is_usable(question.text) else ""
    return text, earlier if question is latest else chat


def _role_of(message: BaseMessage) -> str:
    if message.type in _FROM_USER:
        return "user"
    is_reply = message.type in _FROM_MODEL and not getattr(message, "tool_calls", None)
    return "assistant" if is_reply else "tool"


def answer_in(state: Any) -> str | None:
    return _first(state, _ANSWER_KEYS, text_only=False)


def final_answer_in(outputs: Any) -> str | None:
    """The answer in a graph's or chain's output, whatever it is called."""
    if isinstance(outputs, str | AIMessage):
        return answer_of(outputs) if isinstance(outputs, AIMessage) else outputs
    replies = [
        m for m in messages_in(outputs)[-1:] if isinstance(m, AIMessage) and not m.tool_calls
    ]
    values = state_values(outputs)
    named = answer_in(outputs) or answer_among(
        {k: v for k, v in values.items() if "final" in str(k)}
    )
    return named or next(map(answer_of, replies), None) or answer_among(values)


def _first(state: Any, keys: Sequence[str], *, text_only: bool) -> str | None:
    values = state_values(state)
    for value in map(values.get, keys):
        if isinstance(value, BaseMessage):
            return str(value.text)
        if value and (isinstance(value, str) or not text_only):
            return str(value)
    return None


def has_lost_reasoning(reply: AIMessage) -> bool:
    """By the tokens that the server counted. vLLM does not say how many were for reasoning."""
    usage: Mapping[str, Any] = reply.usage_metadata or {}
    if not usage or _reasoning(reply):
        return False
    unseen = usage["output_tokens"] - len(str([call["args"] for call in reply.tool_calls])) / 2
    return bool(
        usage.get("output_token_details", {}).get("reasoning")
        or unseen > 40 * len(reply.tool_calls)
    )


def _reasoning(reply: AIMessage) -> str:
    return reasoning_in(reply.content, reply.additional_kwargs, calls_tools=bool(reply.tool_calls))


def message_lists(configurable: Mapping[str, Any]) -> list[list[BaseMessage]]:
    """Every list of messages in the running graph's state, whatever its key."""
    read: Any = configurable.get("__pregel_read")
    try:
        state = read(list(read.args[1]), False) if "checkpoint_ns" in configurable else {}
    except (AttributeError, IndexError, TypeError):
        _warn_once()
        return []
    return [
        value
        for value in state.values()
        if isinstance(value, list) and value and all(isinstance(m, BaseMessage) for m in value)
    ]


@cache
def _warn_once() -> None:
    warnings.warn(
        "This release of LangGraph does not show us a graph's state, so the first search after a "
        "resume has no history. Upgrade iter-plugins, or go back to an earlier LangGraph.",
        stacklevel=2,
    )


def passage_of(document: Document) -> Passage:
    title = document.metadata.get("title")
    return Passage(
        id=document.id or "",
        title=title if isinstance(title, str) else "",
        text=document.page_content,
        metadata=document.metadata,
    )


def document_of(hit: Hit, untouched: bool = False) -> Document:
    """A wrapped store's own object, which gets our id if it has none."""
    if isinstance(theirs := hit.original, Document):
        return theirs if theirs.id or untouched else theirs.model_copy(update={"id": hit.id})
    ours = {"score": hit.score} | ({"title": hit.title} if hit.title else {})
    own = {key: value for key, value in hit.metadata.items() if key != EXTRAS_KEY}
    page = {"raw_content": hit.full_text} if hit.full_text else {}
    return Document(hit.text, id=hit.id, metadata=ours | own | page)
