"""The chains, tools and model calls that LangChain has open in this process."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import UUID

from langchain_core.messages import AIMessage, BaseMessage

from iter_plugins.core.limits import MAX_OPEN_RUNS
from iter_plugins.history.context import CallContext
from iter_plugins.history.jobs import Research
from iter_plugins.history.reader import Tracker, TranscriptReader
from iter_plugins.history.transcript import Call
from iter_plugins.langchain.messages import latest_question, reply_id

_MODEL_CALLS_KEPT = 64
"""How many of the latest model calls under it a node keeps."""

Kind = Literal["chain", "graph node", "model", "tool", "retriever"]


@dataclass
class ModelCall:
    """A call of a model whose reply asked for tools."""

    messages: Sequence[BaseMessage]
    """Its input, and then its reply."""
    reply: AIMessage
    question: BaseMessage | None


@dataclass(eq=False)
class TraceNode:
    """What LangChain calls a run: one execution of a chain, a model, a tool or a retriever."""

    id: UUID
    parent: TraceNode | None
    kind: Kind
    inputs: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    call: Call | None = None
    """For a tool: the call that it runs."""
    research: Research = field(default_factory=Research)
    """The job that it is part of."""
    first_state: Any = None
    """For a graph: its whole state at the start, which a checkpoint may have added to."""
    is_parallel_part: bool = False
    """Whether it is a branch of a `RunnableParallel`."""
    has_searched: bool = False
    """For the top of a job: whether anything under it has searched."""
    has_failed: bool = False
    is_open: bool = True
    is_graph: bool = False
    children: set[UUID] = field(default_factory=set)
    model_calls: deque[ModelCall] = field(default_factory=lambda: deque(maxlen=_MODEL_CALLS_KEPT))
    watched: set[str] = field(default_factory=set)
    """The ids of the replies that were made under it."""
    actions: list[str] = field(default_factory=list)
    """The reasoning behind each action of an AgentExecutor."""
    observations: list[str] = field(default_factory=list)
    """The outputs of an AgentExecutor's tools."""
    readers: dict[tuple[Tracker, Hashable], TranscriptReader] = field(default_factory=dict)
    """The agent runs that live here, by retriever and question. They go when the node ends."""
    contexts: dict[Tracker, tuple[TranscriptReader, CallContext]] = field(default_factory=dict)
    """For a tool: where each retriever placed its call."""

    def ancestors(self) -> Iterator[TraceNode]:
        """Yield the nodes above it within its job, stopping short of any tool or retriever."""
        node = self.parent
        while node and node.kind not in ("tool", "retriever") and node.research is self.research:
            yield node
            node = node.parent

    @property
    def top(self) -> TraceNode:
        """The outermost run of its job."""
        return [node for node in self.lineage() if node.research is self.research][-1]

    def lineage(self) -> Iterator[TraceNode]:
        """Yield the node itself, and then every node above it."""
        node: TraceNode | None = self
        while node is not None:
            yield node
            node = node.parent

    def add_child(self, child: TraceNode) -> None:
        """Record a run that has started under it. A graph's node marks it as a graph.

        The input of a graph's first real node is kept as `first_state`.
        """
        self.children.add(child.id)
        if child.kind == "graph node":
            self.is_graph = True
            is_real = child.metadata.get("langgraph_node") != "__start__"
            if is_real and self.first_state is None:
                self.first_state = child.inputs

    def remember(self, messages: Sequence[BaseMessage], reply: AIMessage) -> None:
        """Keep a model call whose reply asked for tools, as the history of those tools."""
        self.model_calls.append(ModelCall(messages, reply, self.question_of(messages)))
        self.watched.add(reply_id(reply))

    def question_of(self, messages: Sequence[BaseMessage]) -> BaseMessage | None:
        """Return the question in the messages, or the one from before they were trimmed."""
        if question := latest_question(messages, self.watched):
            return question
        return self.model_calls[-1].question if self.model_calls else None


class TraceTree:
    """The open runs of the process. Past `MAX_OPEN_RUNS`, the one longest idle is ended."""

    def __init__(self) -> None:
        self._nodes: OrderedDict[UUID, TraceNode] = OrderedDict()
        self._calls: dict[UUID, Call] = {}
        # An entry lasts for as long as some task's config still holds the id.
        self._ended: weakref.WeakSet[UUID] = weakref.WeakSet()
        self.lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._nodes)

    def get(self, node_id: UUID | None) -> TraceNode | None:
        """Return the open run with this id, or None."""
        return None if node_id is None else self._nodes.get(node_id)

    def has_ended(self, node_id: UUID | None) -> bool:
        """Return whether the run was seen to end. A run that was never seen has not."""
        with self.lock:
            return node_id is not None and node_id not in self._nodes and node_id in self._ended

    def has_open_chains(self) -> bool:
        """Return whether any chain or graph is open, in any thread of the process."""
        with self.lock:
            return any(node.kind == "chain" for node in self._nodes.values())

    def running_calls(self) -> list[Call]:
        """Return the tool calls that are running, except those that a retriever wraps."""
        with self.lock:
            return list(self._calls.values())

    def start(self, node: TraceNode) -> None:
        """Add a run that has started, and mark the runs above it as recently active.

        A run that is already open is ignored. Past `MAX_OPEN_RUNS`, the one longest idle is ended.
        """
        with self.lock:
            if node.id in self._nodes:  # two handlers report the same one
                return
            self._nodes[node.id] = node
            is_wrapped_tool = node.parent is not None and node.parent.kind == "retriever"
            if node.call is not None and not is_wrapped_tool:
                self._calls[node.id] = node.call
            if node.parent is not None:
                node.parent.add_child(node)
            for above in node.lineage():
                if above.is_open:
                    self._nodes.move_to_end(above.id)
            if len(self._nodes) > MAX_OPEN_RUNS:
                self.end(next(iter(self._nodes)))

    def end(self, node_id: UUID) -> TraceNode | None:
        """Remove a run and all runs under it. Return its node, or None if it was not open."""
        with self.lock:
            self._calls.pop(node_id, None)
            node = self._nodes.pop(node_id, None)
            if node is None:
                return None
            node.is_open = False
            self._ended.add(node.id)
            if node.parent is not None:
                node.parent.children.discard(node_id)
            # Cancelled tools and model calls do not always report their end.
            for child in list(node.children):
                self.end(child)
            return node


tree = TraceTree()
