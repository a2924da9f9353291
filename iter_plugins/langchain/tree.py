"""The LangChain runs that are open in this process, and what each has seen of its model."""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import UUID

from langchain_core.messages import AIMessage, BaseMessage

from iter_plugins.core.agents import AgentRun, Follower
from iter_plugins.core.limits import MAX_OPEN_RUNS
from iter_plugins.core.run import Place
from iter_plugins.history.transcript import Call
from iter_plugins.langchain.messages import latest_question, step_id

_EXCHANGES_KEPT = 64
Kind = Literal["chain", "graph node", "model", "tool", "retriever"]


@dataclass
class Exchange:
    """A model call: its input, ending with its reply."""

    messages: Sequence[BaseMessage]
    reply: AIMessage
    question: BaseMessage | None


@dataclass(eq=False)
class Node:
    id: UUID
    parent: Node | None
    kind: Kind
    inputs: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    call: Call | None = None
    is_open: bool = True
    is_graph: bool = False
    children: set[UUID] = field(default_factory=set)
    exchanges: deque[Exchange] = field(default_factory=lambda: deque(maxlen=_EXCHANGES_KEPT))
    watched: set[str] = field(default_factory=set)
    actions: list[str] = field(default_factory=list)
    """The reasoning behind each action of an AgentExecutor."""
    observations: list[str] = field(default_factory=list)
    runs: dict[tuple[Follower, str], AgentRun] = field(default_factory=dict)
    """The agent runs that live here. They go when this run ends."""
    places: dict[Follower, tuple[AgentRun, Place]] = field(default_factory=dict)
    """For a tool: where each retriever placed its call."""

    def ancestors(self) -> Iterator[Node]:
        """Upwards, as far as the tool that started this agent, if one did."""
        node = self.parent
        while node is not None and node.kind != "tool":
            yield node
            node = node.parent

    def remember(self, messages: Sequence[BaseMessage], reply: AIMessage) -> None:
        self.exchanges.append(Exchange(messages, reply, self.question_of(messages)))
        self.watched.add(step_id(reply))

    def question_of(self, messages: Sequence[BaseMessage]) -> BaseMessage | None:
        """The question in the messages, or the one that was there before they were trimmed."""
        return latest_question(messages) or (
            self.exchanges[-1].question if self.exchanges else None
        )


class RunTree:
    def __init__(self) -> None:
        self._nodes: OrderedDict[UUID, Node] = OrderedDict()
        self._calls: dict[UUID, Call] = {}
        self.lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._nodes)

    def get(self, run_id: UUID | None) -> Node | None:
        return None if run_id is None else self._nodes.get(run_id)

    def running_calls(self) -> list[Call]:
        with self.lock:
            return list(self._calls.values())

    def start(self, run_id: UUID, parent_id: UUID | None, kind: Kind, **details: Any) -> None:
        with self.lock:
            if run_id in self._nodes:  # two handlers report the same run
                return
            parent = self.get(parent_id)
            node = self._nodes[run_id] = Node(run_id, parent, kind, **details)
            if node.call is not None:
                self._calls[run_id] = node.call
            if parent is not None:
                parent.children.add(run_id)
                parent.is_graph |= kind == "graph node"
            while parent is not None and parent.is_open:
                self._nodes.move_to_end(parent.id)
                parent = parent.parent
            if len(self._nodes) > MAX_OPEN_RUNS:
                self.end(next(iter(self._nodes)))

    def end(self, run_id: UUID) -> Node | None:
        with self.lock:
            self._calls.pop(run_id, None)
            node = self._nodes.pop(run_id, None)
            if node is None:
                return None
            node.is_open = False
            if node.parent is not None:
                node.parent.children.discard(run_id)
            # Cancelled tools and model calls do not always report their end.
            for child in list(node.children):
                self.end(child)
            return node

    def clear(self) -> None:
        with self.lock:
            self._nodes.clear()
            self._calls.clear()


tree = RunTree()
