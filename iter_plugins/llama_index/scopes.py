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


@dataclass(eq=False)
class Scope:
    question: str = ""
    messages: Callable[[], Sequence[ChatMessage]] = tuple
    """The conversation up to the question."""
    is_agent: bool = False
    tool_names: Sequence[str] = ()
    outer: Call | None = None
    """The tool call that started this agent."""
    research: Research = field(default_factory=Research)
    above: Scope | None = None
    """The scope around it in the same job."""
    inputs: Mapping[str, Any] | None = None
    """For a workflow: the fields of its start event."""
    returned: deque[object] = field(default_factory=lambda: deque(maxlen=16))
    """The latest events that its steps returned. Any other was sent, mostly to run in parallel."""
    has_searched: bool = False
    replies: list[Reply] = field(default_factory=list)
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    _readers: dict[tuple[Tracker, str], TranscriptReader] = field(default_factory=dict)
    _contexts: dict[tuple[TranscriptReader, Call], CallContext] = field(default_factory=dict)
    _started: list[Call] = field(default_factory=list)
    _has_begun: bool = False
    _agent_name: str | None = None
    _handed_over: list[tuple[Call, str]] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def reader(self, tracker: Tracker, rule: Filter | None, query: str) -> TranscriptReader:
        """The retriever's view of this run. A workflow has a run for each filter."""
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
        """Of a search or visit that is made for a tool call, by a step, or by an engine."""
        if call is None:
            return reader.context_of_step(step) if step else reader.context_without_transcript("1")
        position = self.replies[-1].calls.index(call)
        context = self._contexts[reader, call] = reader.context(self._transcript(), position, query)
        return context

    def is_serving(self, call: Call | None) -> bool:
        """False for a task that has outlived its tool call, or that an agent has started itself."""
        return not self.is_agent if call is None else call in self.replies[-1].calls

    def asked(self, tracker: Tracker, query: str) -> tuple[str, Sequence[ChatMessage]]:
        """The question, which is empty in doubt, and the turns of the chat around it."""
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
            question, earlier = chat[place].text, messages
        else:
            question, earlier = (
                self.question or (chat[place].text if place is not None else ""),
                self.earlier(),
            )
        return question if is_usable(question) else "", earlier

    def take_over(self, context: object) -> None:
        """Before the first event. A restored context may hold replies already."""
        if not self._has_begun:
            self._has_begun = True
            question, self.replies = restored(context)
            if self.replies:
                self.question = question
                memory = run_blocking(context.store.get("memory", None))  # type: ignore[attr-defined]
                self.messages = lambda: (memory and memory.get_all()) or [ChatMessage(question)]

    def model_is_asked(self, event: AgentInput) -> None:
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
        calls = [Call(call.tool_id, call.tool_name, call.tool_kwargs) for call in event.tool_calls]
        if (
            self.replies
            and not (last := self.replies[-1]).watched
            and all(c.output is None for c in last.calls)
        ):
            self.replies.pop()  # saved between the reply and its calls: this is that reply
        self.replies.append(
            Reply(
                str(len(self.replies) + 1),
                partial(reasoning_of, event.response, bool(calls)),
                calls,
            )
        )
        self._started = []

    def tool_started(self, event: ToolCall) -> Call | None:
        fitting = self._calls_like(event)
        call = next((one for one in fitting if one not in self._started), None)
        self._started += [call] if call else []
        return call or next(iter(fitting), None)

    def call_answered_by(self, event: ToolCallResult) -> Call | None:
        return next((call for call in self._calls_like(event) if call.output is None), None)

    def tool_ended(self, call: Call, event: ToolCallResult) -> None:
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
        answered = self.replies and not self.replies[-1].calls
        answer = split_thinking(answer)[1]
        if len({reader.key for reader in self._readers.values()}) == 1:
            for reader in self._readers.values():
                reader.finish(answer, self._transcript() if answered else None)
        if self.has_searched:
            self.research.finish(answer)

    def _calls_like(self, event: ToolCall | ToolCallResult) -> list[Call]:
        """Ollama gives every call of a tool the same id, so the arguments count too."""
        calls = [c for r in self.replies[-1:] for c in r.calls if c.id in (event.tool_id, "")]
        same = [c for c in calls if (c.name, c.arguments) == (event.tool_name, event.tool_kwargs)]
        return same or calls

    def earlier(self) -> Sequence[ChatMessage]:
        messages = self.messages()
        return messages[
            : max((at for at, one in enumerate(messages) if one.role == "user"), default=0)
        ]

    def _transcript(self) -> Transcript:
        earlier = self.messages() if self.is_agent else ()
        # LlamaIndex's memory keeps a tool's call and the text of its result, but no record.
        calls = [call for reply in _of_messages(earlier) for call in reply.calls]
        calls += [Call("", "", {}, m.content or "") for m in earlier if m.role != "user"]
        return Transcript(list(self.replies), earlier_calls=calls)


def outcome_of(result: Any) -> Outcome:
    """Of an agent's output, a list of messages, or an engine's response."""
    response = getattr(result, "response", None)
    messages = result if isinstance(result, list) else [response]
    outcome = Outcome(response if isinstance(response, str) else None)
    for message in (one for one in messages if isinstance(one, ChatMessage)):
        is_answer = message.role == "assistant"
        outcome.answer = split_thinking(message.content or "")[1] if is_answer else None
        outcome.add_call([], (message.content or "") * (message.role == "tool"))
    for call in getattr(result, "tool_calls", ()):
        if output := getattr(call, "tool_output", None):
            outcome.add_call(output.raw_input.get(RECORDS_KEY, []), output.content)
    for found in getattr(result, "source_nodes", ()):
        passage = replace(passage_of(found.node), id=found.node.node_id)
        outcome.given.append(Given(passage, passage.text))
    return outcome


def restored(context: Any) -> tuple[str, list[Reply]]:
    """The question and the replies since. Hooks cannot wait, and the store in memory never does."""

    def stored(key: str) -> Any:
        return run_blocking(context.store.get(key, None))

    replies = _of_messages(stored("scratchpad") or []) or _of_steps(
        stored("current_reasoning") or []
    )
    return str(stored("user_msg_str") or ""), replies


def _role_of(message: ChatMessage) -> str:
    calls_tools = any(block.block_type == "tool_call" for block in message.blocks)
    return "tool" if calls_tools or message.role == "system" else str(message.role.value)


def reasoning_of(message: ChatMessage, calls_tools: bool) -> str:
    blocks = [{**vars(block), "type": block.block_type} for block in message.blocks]
    return reasoning_in(blocks, message.additional_kwargs, calls_tools=calls_tools)


def _of_messages(messages: Sequence[ChatMessage]) -> list[Reply]:
    replies: list[Reply] = []
    for message in messages:
        if message.role == "assistant":
            blocks: list[Any] = [
                block for block in message.blocks if block.block_type == "tool_call"
            ]
            calls = [
                Call(b.tool_call_id or "", b.tool_name, _arguments(b.tool_kwargs)) for b in blocks
            ]
            reasoning = partial(reasoning_of, message, True)
            replies.append(Reply(str(len(replies) + 1), reasoning, calls, watched=False))
        elif message.role == "tool" and replies:
            answered = message.additional_kwargs.get("tool_call_id")
            for call in [c for c in replies[-1].calls if c.id == answered and c.output is None][:1]:
                call.output = message.content or ""
    return replies


def _of_steps(steps: Sequence[Any]) -> list[Reply]:
    """A ReAct agent's."""
    replies: list[Reply] = []
    for step in steps:
        if hasattr(step, "action"):
            call = Call("", step.action, step.action_input)
            replies.append(Reply(str(len(replies) + 1), step.thought.strip, [call], watched=False))
        elif hasattr(step, "observation") and replies and replies[-1].calls[0].output is None:
            replies[-1].calls[0].output = step.observation
    return replies


def _arguments(given: Any) -> dict[str, Any]:
    """Some models' arguments stay JSON text."""
    with suppress(ValueError):
        given = json.loads(given) if isinstance(given, str) else given
    return given if isinstance(given, dict) else {}
