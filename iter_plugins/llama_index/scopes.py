"""What is known of one agent, workflow or engine run: from its events, or a saved `Context`."""

from __future__ import annotations

import json
import threading
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from llama_index.core.agent.workflow import AgentInput, AgentOutput, ToolCall, ToolCallResult
from llama_index.core.base.llms.types import ChatMessage
from llama_index_instrumentation.dispatcher import active_instrument_tags

from iter_plugins.core.filters import Filter, spec_of
from iter_plugins.core.passages import digest
from iter_plugins.finished import Outcome
from iter_plugins.history.context import CallContext
from iter_plugins.history.given import Given
from iter_plugins.history.jobs import Research
from iter_plugins.history.questions import (
    QUESTION_KEY,
    Said,
    is_usable,
    place_of_question,
    question_in,
)
from iter_plugins.history.reader import Tracker, TranscriptReader
from iter_plugins.history.records import Step
from iter_plugins.history.transcript import Call, Reply, Transcript, reasoning_in, split_thinking
from iter_plugins.llama_index.nodes import passage_of
from iter_plugins.system.blocking import run_blocking

RECORDS_KEY = "iter_plugins"
"""The key of our records in the `raw_input` of a tool's output."""
_RETURNED_EVENTS_KEPT = 16
"""How many of the latest events that a workflow's steps returned are kept."""


@dataclass(eq=False)
class Scope:
    """One run of an agent, a workflow or an engine, as its spans and events show it."""

    question: str = ""
    messages: Callable[[], Sequence[ChatMessage]] = tuple
    """Returns the conversation up to the question."""
    is_agent: bool = False
    tool_names: Sequence[str] = ()
    outer: Call | None = None
    """The tool call that started this agent."""
    research: Research = field(default_factory=Research)
    above: Scope | None = None
    """The scope around it in the same job."""
    inputs: Mapping[str, Any] | None = None
    """For a workflow: the fields of its start event."""
    returned: deque[object] = field(default_factory=lambda: deque(maxlen=_RETURNED_EVENTS_KEPT))
    """The latest events that its steps returned. Any other was sent, mostly to run in parallel."""
    has_searched: bool = False
    """For the outermost scope of a job: whether anything in it has searched."""
    replies: list[Reply] = field(default_factory=list)
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    _readers: dict[tuple[Tracker, str], TranscriptReader] = field(default_factory=dict)
    _contexts: dict[tuple[TranscriptReader, Call], CallContext] = field(default_factory=dict)
    _started: list[Call] = field(default_factory=list)
    """The calls of the latest reply that have started."""
    _has_begun: bool = False
    _agent_name: str | None = None
    _handed_over: list[tuple[Call, str]] = field(default_factory=list)
    """The calls from before the latest handoff to another agent, each with its output."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def reader(self, tracker: Tracker, rule: Filter | None, query: str) -> TranscriptReader:
        """Return the retriever's reader of this run, and start it if it is new.

        A workflow or an engine has a run for each filter. A new one marks the job as having
        searched, and gives it a question if it has none.
        """
        key = self.key if self.is_agent else digest(self.key, spec_of(rule))
        with self._lock:
            if (tracker, key) not in self._readers:
                top = self
                while top.above is not None:
                    top = top.above
                top.has_searched = True
                job = self.research.job
                job.question = job.question or top.asked(tracker, query)[0]
                question, earlier = self.asked(tracker, query)
                if self.inputs is not None:  # an inner workflow's input is often a step of a plan
                    question = job.question or question
                self._readers[tracker, key] = TranscriptReader(
                    tracker, key, question, self.research, rule, earlier
                )
            return self._readers[tracker, key]

    def context(
        self, reader: TranscriptReader, call: Call | None, step: Step | None, query: str | None
    ) -> CallContext:
        """Return the context of a search or visit for a tool call, by a step, or by an engine.

        A tool call's context is kept for `tool_ended`.
        """
        if call is None:
            return reader.context_of_step(step) if step else reader.context_without_transcript("1")
        position = self.replies[-1].calls.index(call)
        context = reader.context(self._transcript(), position, query)
        self._contexts[reader, call] = context
        return context

    def is_serving(self, call: Call | None) -> bool:
        """Return whether a search under this tool call, or under none, is part of the run.

        It is not in a task that has outlived its tool call, or that an agent has started itself.
        """
        if call is None:
            return not self.is_agent
        return call in self.replies[-1].calls

    def asked(self, tracker: Tracker, query: str) -> tuple[str, Sequence[ChatMessage]]:
        """Return the question, which is empty in doubt, and the turns of the chat around it.

        A question in the tags comes first, then the retriever's `question=`. A workflow's own is
        looked for in its inputs, and kept in `self.question`.
        """
        if chosen := active_instrument_tags.get().get(QUESTION_KEY):
            return str(chosen), self.earlier()
        if self.inputs is not None and not self.question:
            self.question = question_in(self.inputs, query)
        messages = self.messages()
        if tracker.choose_question and messages:
            return tracker.choose_question(messages), self.earlier()
        chat = [Said(_role_of(message), message.content or "") for message in messages]
        place = place_of_question(chat)
        if place is not None and place < len(self.earlier()):  # the latest only clarifies it
            question = chat[place].text
            earlier = messages
        else:
            question = self.question or (chat[place].text if place is not None else "")
            earlier = self.earlier()
        if not is_usable(question):
            question = ""
        return question, earlier

    def take_over(self, context: Any) -> None:
        """Read the question and the replies that a restored `Context` holds, at the first event."""
        if self._has_begun:
            return
        self._has_begun = True
        question, self.replies = restored(context)
        if self.replies:
            self.question = question
            memory = run_blocking(context.store.get("memory", None))
            self.messages = lambda: (memory and memory.get_all()) or [ChatMessage(question)]

    def model_is_asked(self, event: AgentInput) -> None:
        """Take the question from the first model call.

        After a handoff, earlier calls lose any output that is no longer in the model's input.
        """
        if self._agent_name is None and not self.replies:
            messages = list(event.input)
            asked = [message for message in messages if message.role == "user"]
            self.question = (asked[-1].content or "") if asked else ""
            self.messages = lambda: messages
        elif self._agent_name not in (None, event.current_agent_name):
            calls = [call for reply in self.replies for call in reply.calls]
            self._handed_over = [(call, call.output) for call in calls if call.output]
        self._agent_name = event.current_agent_name
        if self._handed_over:
            # An agent keeps its own results, but another's reach it through a memory that trims.
            visible = "\n".join(message.content or "" for message in event.input)
            for call, output in self._handed_over:
                call.output = output if output in visible else None

    def model_replied(self, event: AgentOutput) -> None:
        """Add the model's reply, with its tool calls.

        It replaces a restored last reply whose calls have no output yet.
        """
        calls = [Call(call.tool_id, call.tool_name, call.tool_kwargs) for call in event.tool_calls]
        if self.replies:
            last = self.replies[-1]
            if not last.watched and all(call.output is None for call in last.calls):
                self.replies.pop()  # saved between the reply and its calls: this is that reply
        reasoning = partial(reasoning_of, event.response, bool(calls))
        self.replies.append(Reply(str(len(self.replies) + 1), reasoning, calls))
        self._started = []

    def tool_started(self, event: ToolCall) -> Call | None:
        """Mark the latest reply's call for this event as started, and return it.

        If all that fit have started, it returns the first of them, and None if none fits.
        """
        fitting = self._calls_like(event)
        for call in fitting:
            if call not in self._started:
                self._started.append(call)
                return call
        return fitting[0] if fitting else None

    def call_answered_by(self, event: ToolCallResult) -> Call | None:
        """Return the call that this result is for, among those without an output."""
        return next((call for call in self._calls_like(event) if call.output is None), None)

    def tool_ended(self, call: Call, event: ToolCallResult) -> None:
        """Record a call's output, and leave the records of its searches in the tool's output.

        The tool call that started this agent gets them too. For a failed call, nothing is done.
        """
        if event.tool_output.is_error:
            return
        call.output = str(event.tool_output.content)
        call.record = getattr(event.tool_output.raw_output, "iter_record", None)
        for reader in list(self._readers.values()):
            if (context := self._contexts.pop((reader, call), None)) is not None:
                context = reader.tracker.configured(context, call.config)
                reader.call_ended(context, call)
                call.inner.append(reader.record_for(context, call))
        if call.inner:  # the one place in a tool's output that is kept as plain data
            event.tool_output.raw_input[RECORDS_KEY] = call.inner
        if self.outer is not None:
            self.outer.inner += call.inner

    def finish(self, answer: str) -> None:
        """Record the answer for the scope's run if there is just one, and for a job it tops."""
        answered = self.replies and not self.replies[-1].calls
        _, answer = split_thinking(answer)
        if len({reader.key for reader in self._readers.values()}) == 1:
            for reader in self._readers.values():
                reader.finish(answer, self._transcript() if answered else None)
        if self.has_searched:
            self.research.finish(answer)

    def _calls_like(self, event: ToolCall | ToolCallResult) -> list[Call]:
        """Return the calls of the latest reply that the event may be about.

        Ollama gives every call of a tool the same id, so the arguments count too.
        """
        if not self.replies:
            return []
        calls = [call for call in self.replies[-1].calls if call.id in (event.tool_id, "")]
        wanted = (event.tool_name, event.tool_kwargs)
        same = [call for call in calls if (call.name, call.arguments) == wanted]
        return same or calls

    def earlier(self) -> Sequence[ChatMessage]:
        """Return the messages before the user's latest."""
        messages = self.messages()
        from_user = [place for place, message in enumerate(messages) if message.role == "user"]
        return messages[: max(from_user, default=0)]

    def _transcript(self) -> Transcript:
        """Return the replies so far, with the conversation's earlier tool calls and outputs."""
        earlier = self.messages() if self.is_agent else ()
        # LlamaIndex's memory keeps a tool's call and the text of its result, but no record.
        calls = [call for reply in _replies_in_messages(earlier) for call in reply.calls]
        calls += [
            Call("", "", {}, message.content or "") for message in earlier if message.role != "user"
        ]
        return Transcript(list(self.replies), earlier_calls=calls)


def outcome_of(result: Any) -> Outcome:
    """Return the outcome in an agent's output, a list of messages, or an engine's response."""
    response = getattr(result, "response", None)
    messages = result if isinstance(result, list) else [response]
    outcome = Outcome(response if isinstance(response, str) else None)
    for message in messages:
        if not isinstance(message, ChatMessage):
            continue
        text = message.content or ""
        outcome.answer = split_thinking(text)[1] if message.role == "assistant" else None
        outcome.add_call([], text if message.role == "tool" else "")
    for call in getattr(result, "tool_calls", ()):
        if output := getattr(call, "tool_output", None):
            outcome.add_call(output.raw_input.get(RECORDS_KEY, []), output.content)
    for found in getattr(result, "source_nodes", ()):
        passage = replace(passage_of(found.node), id=found.node.node_id)
        outcome.given.append(Given(passage, passage.text))
    return outcome


def restored(context: Any) -> tuple[str, list[Reply]]:
    """Return the question in a workflow's `Context`, and the replies since.

    A span handler cannot wait for the context's store, and the one in memory never makes it.
    """

    def stored(key: str) -> Any:
        return run_blocking(context.store.get(key, None))

    replies = _replies_in_messages(stored("scratchpad") or [])
    if not replies:
        replies = _replies_in_react_steps(stored("current_reasoning") or [])
    return str(stored("user_msg_str") or ""), replies


def _role_of(message: ChatMessage) -> str:
    """Return the message's role. A system message, or one that calls tools, counts as "tool"."""
    calls_tools = any(block.block_type == "tool_call" for block in message.blocks)
    return "tool" if calls_tools or message.role == "system" else str(message.role.value)


def reasoning_of(message: ChatMessage, calls_tools: bool) -> str:
    """Return the message's thinking or, failing that, the plain text beside its tool calls."""
    blocks = [{**vars(block), "type": block.block_type} for block in message.blocks]
    return reasoning_in(blocks, message.additional_kwargs, calls_tools=calls_tools)


def _replies_in_messages(messages: Sequence[ChatMessage]) -> list[Reply]:
    """Return the model's replies in the messages, with their tool calls and outputs."""
    replies: list[Reply] = []
    for message in messages:
        if message.role == "assistant":
            blocks: list[Any] = [
                block for block in message.blocks if block.block_type == "tool_call"
            ]
            calls = [
                Call(block.tool_call_id or "", block.tool_name, _arguments(block.tool_kwargs))
                for block in blocks
            ]
            reasoning = partial(reasoning_of, message, True)
            replies.append(Reply(str(len(replies) + 1), reasoning, calls, watched=False))
        elif message.role == "tool" and replies:
            answered = message.additional_kwargs.get("tool_call_id")
            for call in replies[-1].calls:
                if call.id == answered and call.output is None:
                    call.output = message.content or ""
                    break
    return replies


def _replies_in_react_steps(steps: Sequence[Any]) -> list[Reply]:
    """Return a ReAct agent's actions as replies, with their observations as outputs."""
    replies: list[Reply] = []
    for step in steps:
        if hasattr(step, "action"):
            call = Call("", step.action, step.action_input)
            replies.append(Reply(str(len(replies) + 1), step.thought.strip, [call], watched=False))
        elif hasattr(step, "observation") and replies and replies[-1].calls[0].output is None:
            replies[-1].calls[0].output = step.observation
    return replies


def _arguments(given: Any) -> dict[str, Any]:
    """Return a tool call's arguments as a dict. Some models' arguments stay JSON text."""
    if isinstance(given, str):
        with suppress(ValueError):
            given = json.loads(given)
    return given if isinstance(given, dict) else {}
