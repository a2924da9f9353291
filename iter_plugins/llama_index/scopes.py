"""What is known of one agent, workflow or engine run, gathered from its events."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from llama_index.core.agent.workflow import AgentInput, AgentOutput, ToolCallResult
from llama_index.core.base.llms.types import ChatMessage

from iter_plugins.core.agents import AgentRun, Follower
from iter_plugins.core.run import Place
from iter_plugins.history.reasoning import reasoning_in, split_thinking
from iter_plugins.history.transcript import Call, Step, Transcript

QuestionOf = Callable[[Sequence[ChatMessage]], str]


@dataclass(eq=False)
class Scope:
    question: str = ""
    messages: Callable[[], Sequence[ChatMessage]] = tuple
    """The conversation up to the question, for a `question=` function."""
    is_agent: bool = False
    steps: list[Step] = field(default_factory=list)
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    _runs: dict[Follower, AgentRun] = field(default_factory=dict)
    _places: dict[tuple[Follower, int], Place] = field(default_factory=dict)
    _agent_name: str | None = None
    _handed_over: list[tuple[Call, str]] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def place(
        self, follower: Follower, question: Callable[[], str], call: Call | None, query: str | None
    ) -> Place:
        with self._lock:
            if follower not in self._runs:
                self._runs[follower] = AgentRun(follower, self.key, question())
            run = self._runs[follower]
        if call is None:
            return run.place_without_transcript("1")
        position = [one is call for one in self.steps[-1].calls].index(True)
        place = self._places[follower, id(call)] = run.place(self._transcript(), position, query)
        return place

    def call(self, tool_id: str) -> Call | None:
        return next((c for step in self.steps[-1:] for c in step.calls if c.id == tool_id), None)

    def model_is_asked(self, event: AgentInput) -> None:
        if self._agent_name is None:
            messages = list(event.input)
            asked = [message for message in messages if message.role == "user"]
            self.question = (asked[-1].content or "") if asked else ""
            self.messages = lambda: messages
        elif event.current_agent_name != self._agent_name:
            calls = [call for step in self.steps for call in step.calls]
            self._handed_over = [(call, call.output) for call in calls if call.output]
        self._agent_name = event.current_agent_name
        if self._handed_over:
            # An agent keeps its own results, but another's reach it through a memory that trims.
            visible = "\n".join(message.content or "" for message in event.input)
            for call, output in self._handed_over:
                call.output = output if output in visible else None

    def model_replied(self, event: AgentOutput) -> None:
        calls = [Call(call.tool_id, call.tool_name, call.tool_kwargs) for call in event.tool_calls]
        self.steps.append(Step(str(len(self.steps) + 1), _reasoning(event), calls))

    def tool_ended(self, event: ToolCallResult) -> None:
        call = self.call(event.tool_id)
        if call is None or event.tool_output.is_error:
            return
        call.output = str(event.tool_output.content)
        for follower, run in list(self._runs.items()):
            if (place := self._places.pop((follower, id(call)), None)) is not None:
                run.call_ended(place, call, call.output)

    def finish(self, answer: str) -> None:
        answered = self.steps and not self.steps[-1].calls
        for run in self._runs.values():
            run.finish(split_thinking(answer)[1], self._transcript() if answered else None)

    def _transcript(self) -> Transcript:
        earlier = self.messages() if self.is_agent else ()
        outputs = [message.content or "" for message in earlier if message.role != "user"]
        return Transcript(list(self.steps), earlier_outputs=outputs)


def _reasoning(event: AgentOutput) -> str:
    message = event.response
    blocks = [{**vars(block), "type": block.block_type} for block in message.blocks]
    return reasoning_in(blocks, message.additional_kwargs, calls_tools=bool(event.tool_calls))
