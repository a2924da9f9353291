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
"""The key of our records in a tool message's artifact or response metadata."""

# By name, as isinstance is slow on pydantic's classes and every search reads every message.
_FROM_USER = ("human", "HumanMessageChunk")
_FROM_MODEL = ("ai", "AIMessageChunk")

_STATE_READER = "__pregel_read"
"""LangGraph's private key for the function that reads the running graph's state."""
_HISTORY_KEYS = ("chat_history", "history", "conversation")
"""The keys under which a chain's input or a graph's state may hold the earlier turns."""
_LATEST_TURNS = 40
"""How many of a chat's latest turns are read."""
_ROLES = ("human", "user", "ai", "assistant", "system")
"""A pair that starts with one of these is a message, and not a question with its answer."""
_ANSWER_KEYS = ("answer", "final_answer", "generation", "output", "structured_response")
"""The keys under which an output may hold the answer, in order of preference."""
_CHARS_PER_ARGUMENT_TOKEN = 2
"""The characters per token by which the tokens of tool calls' arguments are estimated."""
_OVERHEAD_TOKENS_PER_CALL = 40
"""The output tokens allowed for a tool call beside its arguments. More count as reasoning."""

_digest_of = lru_cache(maxsize=4096)(digest)


def latest_question(
    messages: Sequence[BaseMessage], watched: Collection[str] = ()
) -> BaseMessage | None:
    """Return the user's latest message.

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
    """Return a digest of the reply's id or, if it has none, of its text and tool calls."""
    return _digest_of(reply.id) if reply.id else digest([reply.text, reply.tool_calls])


def calls_of(reply: AIMessage) -> list[Call]:
    """Return the reply's tool calls, without outputs."""
    return [Call(call["id"] or "", call["name"], call["args"]) for call in reply.tool_calls]


def answer_of(reply: AIMessage) -> str:
    """Return the reply's text without its thinking."""
    return split_thinking(reply.text)[1]


def transcript_of(messages: Sequence[BaseMessage], watched: Collection[str]) -> Transcript:
    """Return the replies since the user's latest question, with their tool calls and outputs.

    The calls from before it are kept apart, and a failed call has no output. `watched` holds the
    ids of the replies that the handler saw being made.
    """
    question = latest_question(messages, watched)
    replies: list[Reply] = []
    earlier: list[Call] = []
    for message in messages:
        if message is question:
            earlier = [call for reply in replies for call in reply.calls]
            replies = []
        elif message.type in _FROM_MODEL and isinstance(message, AIMessage):
            key = reply_id(message)
            replies.append(
                Reply(key, partial(_reasoning, message), calls_of(message), key in watched)
            )
        elif isinstance(message, ToolMessage) and replies and message.status != "error":
            _add_output(replies[-1].calls, message)
    return Transcript(replies, question is not None, earlier)


def _add_output(calls: Sequence[Call], message: ToolMessage) -> None:
    """Give a tool message's text and record to its call: the first of that id without an output."""
    same_id = [call for call in calls if call.id == message.tool_call_id]
    if not same_id:
        return
    waiting = [call for call in same_id if call.output is None]
    answered = (waiting or same_id)[0]
    content = message.content
    answered.output = content if isinstance(content, str) else message.text or str(content)
    if isinstance(message.artifact, dict):
        answered.record = message.artifact.get(ARTIFACT_KEY)


def outcome_of(result: Any) -> Outcome:
    """Return the outcome in an agent's state or messages, or in a chain's output and documents."""
    outcome = Outcome(answer_in(result) or _first_text(result, ["result"], text_only=True))
    messages = messages_in(result)
    for message in messages:
        if message.type in _FROM_USER:
            outcome.records = []
        elif isinstance(message, ToolMessage):
            outcome.add_call(_records_in(message), message.text)
    if (reply := _final_reply(messages)) is not None:
        outcome.answer = answer_of(reply)
    for value in state_values(result).values():
        if isinstance(value, list):
            documents = [item for item in value if isinstance(item, Document)]
            outcome.given += [Given(passage_of(found), found.page_content) for found in documents]
    return outcome


def _records_in(message: ToolMessage) -> Sequence[Mapping[str, Any]]:
    """Return our own tool's record, or else those of the searches made inside another tool."""
    own = message.artifact.get(ARTIFACT_KEY) if isinstance(message.artifact, dict) else None
    return [own] if own else message.response_metadata.get(ARTIFACT_KEY, [])


def _final_reply(messages: Sequence[BaseMessage]) -> AIMessage | None:
    """Return the last message if it is a reply of the model that calls no tools."""
    last = messages[-1] if messages else None
    return last if isinstance(last, AIMessage) and not last.tool_calls else None


def our_records(transcript: Transcript) -> list[Mapping[str, Any]]:
    """Return the records that our tools left in the transcript since the question, newest first."""
    records = [call.record for reply in transcript.replies for call in reply.calls]
    return [record for record in reversed(records) if record and "run" in record]


def state_values(state: Any) -> Mapping[str, Any]:
    """Return a graph's state as a mapping.

    The state may be a dict, a dataclass, a pydantic model or a list of messages.
    """
    if isinstance(state, Mapping):
        return state
    return {"messages": state} if isinstance(state, list) else getattr(state, "__dict__", {})


def messages_in(state: Any) -> list[BaseMessage]:
    """Return the state's `messages` as message objects, or none if they cannot be converted."""
    messages = state_values(state).get("messages") or []
    with suppress(ValueError, NotImplementedError, TypeError):
        return convert_to_messages(messages if isinstance(messages, list) else [messages])
    return []


def before(question: BaseMessage | None, messages: Sequence[BaseMessage]) -> Sequence[BaseMessage]:
    """Return the messages before the question, or none if it is not among them."""
    for place, message in enumerate(messages):
        if message is question:
            return messages[:place]
    return ()


def chat_history_in(state: Any) -> Sequence[Any]:
    """Return the chat's earlier turns in a chain's input or a graph's state.

    Without a history key, they are the messages before the user's latest, or all of them if the
    state names its question in a field of its own.
    """
    values = state_values(state)
    for history in map(values.get, _HISTORY_KEYS):
        if history and isinstance(history, list):
            return _turns_in(history[-_LATEST_TURNS:])
    messages = messages_in(state)
    if question_in(values, "", must_be_named=True):
        return messages
    return before(latest_question(messages), messages)


def _turns_in(history: list[Any]) -> Sequence[Any]:
    """Return a history as turns with roles. Classic chains keep pairs of question and answer."""
    if not all(map(_is_question_and_answer, history)):
        return messages_in(history)
    turns: list[tuple[str, Any]] = []
    for question, answer in history:
        turns += [("user", question), ("assistant", answer)]
    return turns


def _is_question_and_answer(turn: Any) -> bool:
    return isinstance(turn, tuple | list) and len(turn) == 2 and turn[0] not in _ROLES


def asked_in(
    latest: BaseMessage, messages: Sequence[BaseMessage]
) -> tuple[str, Sequence[BaseMessage]]:
    """Return the question that the user's latest message asks or clarifies, and its chat.

    The chat is the messages before `latest` or, if that only clarifies, the latest turns up to and
    including it. A question that is of no use comes back empty.
    """
    earlier = before(latest, messages)
    chat = [*earlier[-_LATEST_TURNS:], latest]
    place = place_of_question([Said(_role_of(message), message.text) for message in chat])
    question = chat[-1 if place is None else place]
    text = str(question.text) if is_usable(question.text) else ""
    return text, earlier if question is latest else chat


def _role_of(message: BaseMessage) -> str:
    """Return "user", "assistant" for a reply without tool calls, or "tool" for all the rest."""
    if message.type in _FROM_USER:
        return "user"
    is_reply = message.type in _FROM_MODEL and not getattr(message, "tool_calls", None)
    return "assistant" if is_reply else "tool"


def answer_in(state: Any) -> str | None:
    """Return the text under one of the usual keys for an answer, or None."""
    return _first_text(state, _ANSWER_KEYS, text_only=False)


def final_answer_in(outputs: Any, inputs: Any) -> str | None:
    """Return the answer in a graph's or chain's output, or None if nothing looks like one.

    The usual keys for an answer, and a longer report that is new since `inputs`, come before the
    model's last reply, which may only be a status. Other likely keys come after it.
    """
    if isinstance(outputs, str):
        return outputs
    if isinstance(outputs, AIMessage):
        return answer_of(outputs)
    reply = _final_reply(messages_in(outputs))
    values = state_values(outputs)
    if answer := answer_in(outputs):
        return answer
    final_values = {key: value for key, value in values.items() if "final" in str(key)}
    if answer := answer_among(final_values):
        return answer
    said = answer_of(reply) if reply is not None else ""
    report = values.get("report")
    is_new = isinstance(report, str) and report != state_values(inputs).get("report")
    if said and is_new and len(str(report)) > len(said):
        return report
    return said or answer_among(values)


def _first_text(state: Any, keys: Sequence[str], *, text_only: bool) -> str | None:
    """Return the first of the state's values under `keys` as text.

    Empty values are skipped, and with `text_only` all but strings and messages.
    """
    values = state_values(state)
    for value in map(values.get, keys):
        if isinstance(value, BaseMessage):
            return str(value.text)
        if value and (isinstance(value, str) or not text_only):
            return str(value)
    return None


def has_lost_reasoning(reply: AIMessage) -> bool:
    """Return whether the model seems to have reasoned, but its reply holds no reasoning.

    It goes by the tokens that the server counted, and is False without a count. vLLM does not say
    how many were for reasoning, so far more tokens than the tool calls need count too.
    """
    usage: Mapping[str, Any] = reply.usage_metadata or {}
    if not usage or _reasoning(reply):
        return False
    arguments = str([call["args"] for call in reply.tool_calls])
    unseen_tokens = usage["output_tokens"] - len(arguments) / _CHARS_PER_ARGUMENT_TOKEN
    if usage.get("output_token_details", {}).get("reasoning"):
        return True
    return bool(unseen_tokens > _OVERHEAD_TOKENS_PER_CALL * len(reply.tool_calls))


def _reasoning(reply: AIMessage) -> str:
    """Return the reply's thinking or, failing that, the plain text beside its tool calls."""
    return reasoning_in(reply.content, reply.additional_kwargs, calls_tools=bool(reply.tool_calls))


def lasting_state(state: Any, configurable: Mapping[str, Any]) -> str:
    """Return, as text, the fields of a node's state to which its results would only be added.

    The node may overwrite the others, and then no model sees what they held.
    """
    channels = _channels(configurable) or {}
    values = state_values(state)
    lasting = [values[key] for key in values if hasattr(channels.get(key), "operator")]
    return str(lasting) if lasting else ""


def _channels(configurable: Mapping[str, Any]) -> Any:
    """Return the running graph's channels by name, or None if LangGraph does not show them."""
    try:
        return configurable[_STATE_READER].args[1]
    except (AttributeError, IndexError, KeyError, TypeError):
        return None


def message_lists(configurable: Mapping[str, Any]) -> list[list[BaseMessage]]:
    """Return every list of messages in the running graph's state, whatever its key.

    Outside a graph there are none, nor, with a warning, if LangGraph hides the state.
    """
    read: Any = configurable.get(_STATE_READER)
    try:
        state = (
            read(list(_channels(configurable)), False) if "checkpoint_ns" in configurable else {}
        )
    except (AttributeError, IndexError, TypeError):
        _warn_of_hidden_state()
        return []
    lists = [value for value in state.values() if isinstance(value, list) and value]
    return [items for items in lists if all(isinstance(item, BaseMessage) for item in items)]


@cache
def _warn_of_hidden_state() -> None:
    """Warn, once in a process, that a graph's state cannot be read."""
    warnings.warn(
        "This release of LangGraph does not show us a graph's state, so the first search after a "
        "resume has no history. Upgrade iter-plugins, or go back to an earlier LangGraph.",
        stacklevel=2,
    )


def passage_of(document: Document) -> Passage:
    """Return the document as a passage, titled by its metadata. A missing id becomes empty."""
    title = document.metadata.get("title")
    return Passage(
        id=document.id or "",
        title=title if isinstance(title, str) else "",
        text=document.page_content,
        metadata=document.metadata,
    )


def document_of(hit: Hit, untouched: bool = False) -> Document:
    """Return the hit as a LangChain document.

    A wrapped store's own document is returned as it is. If it has no id, a copy gets ours, unless
    `untouched` is set.
    """
    original = hit.original
    if isinstance(original, Document):
        return original if original.id or untouched else original.model_copy(update={"id": hit.id})
    metadata: dict[str, Any] = {"score": hit.score}
    if hit.title:
        metadata["title"] = hit.title
    metadata |= {key: value for key, value in hit.metadata.items() if key != EXTRAS_KEY}
    if hit.full_text:
        metadata["raw_content"] = hit.full_text
    return Document(hit.text, id=hit.id, metadata=metadata)
