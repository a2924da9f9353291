"""Finding the agent run that a search belongs to. No history is better than another run's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from iter_plugins.core.agents import AgentRun, Follower
from iter_plugins.core.passages import digest
from iter_plugins.core.run import Place
from iter_plugins.history.transcript import QUESTION_KEY, Call, belongs_elsewhere
from iter_plugins.langchain import messages as reading
from iter_plugins.langchain.graph_state import message_lists
from iter_plugins.langchain.tree import Exchange, Node, tree

QuestionOf = Callable[[Sequence[BaseMessage]], str]
Located = tuple[AgentRun, Place]


@dataclass(eq=False)
class Locator:
    """One retriever's way from a LangChain run to its place in an agent's history."""

    follower: Follower
    question_of: QuestionOf | None = None
    auto_attach: bool = True

    def locate(
        self, start: Node, configurable: Mapping[str, Any], query: str | None = None
    ) -> Located | None:
        """`start` is the run that calls us. `query` is set when it calls the retriever itself."""
        chain = [start]
        while chain[-1].kind != "graph node" and chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        tools = [node for node in chain if node.call]
        calls = [node.call for node in chain if node.call]
        if query is not None and calls and belongs_elsewhere(query, calls, tree.running_calls()):
            return None
        for caller in tools or chain[-1:]:
            if found := self._by_tool_call(caller, configurable, query):
                break
        else:
            caller = (tools or chain)[-1]
            found = self._by_executor(caller, configurable) or self._by_graph_node(
                chain[-1], configurable, in_tool_call=any(t.call and t.call.id for t in tools)
            )
        if found and caller.call:
            caller.places[self.follower] = found
        return found

    def model_answered(self, model: Node, messages: Sequence[BaseMessage], answer: str) -> None:
        for scope in model.ancestors():
            question = scope.question_of(messages) or _question_given_to(scope)
            run = scope.runs.get((self.follower, question.text if question else ""))
            if run is None and scope.is_graph and self._was_used_in(messages):
                run = self._run(scope, question, messages, {})
            if run is not None:
                run.finish(answer, reading.transcript_of(messages, scope.watched))
                return

    def _by_tool_call(
        self, caller: Node, configurable: Mapping[str, Any], query: str | None
    ) -> Located | None:
        for scope, exchange in _exchanges(caller, configurable):
            position = _position(reading.calls_of(exchange.reply), caller.call, query)
            if position is not None:
                question = exchange.question or _question_given_to(scope)
                run = self._run(scope, question, exchange.messages, configurable)
                transcript = reading.transcript_of(exchange.messages, scope.watched)
                return run, run.place(transcript, position, query)
        return None

    def _by_executor(self, caller: Node, configurable: Mapping[str, Any]) -> Located | None:
        """A text agent in an AgentExecutor makes no tool calls, but reports its actions."""
        scope = caller.parent
        if scope is None or not scope.actions:
            return None
        question = configurable.get(QUESTION_KEY) or reading.question_in(scope.inputs) or ""
        run = self._kept(scope, question, str(scope.id), question)
        turn, visible = str(len(scope.actions)), "\n".join(scope.observations)
        return run, run.place_without_transcript(turn, 0, scope.actions[-1], visible)

    def _by_graph_node(
        self, node: Node, configurable: Mapping[str, Any], *, in_tool_call: bool
    ) -> Located | None:
        """A node that searches by itself: each step is a turn, and its state is what it sees."""
        graph = node.parent
        if node.kind != "graph node" or graph is None or in_tool_call:
            return None
        question = (
            configurable.get(QUESTION_KEY)
            or self._question_in(graph.inputs)
            or self._question_in(node.inputs)
        )
        if not question:
            return None
        run = self._kept(graph, question, digest(str(graph.id), question), question)
        branches = [part for part in node.metadata.get("langgraph_path", ()) if type(part) is int]
        return run, run.place_without_transcript(
            str(node.metadata.get("langgraph_step")),
            position=branches[0] if branches else 0,
            visible=str(node.inputs),
        )

    def _run(
        self,
        scope: Node,
        question: BaseMessage | None,
        messages: Sequence[BaseMessage],
        configurable: Mapping[str, Any],
    ) -> AgentRun:
        # Found by its text, since a prompt template gives the question a new id on every turn.
        asked = str(question.text) if question else ""
        if (self.follower, asked) in scope.runs:
            return scope.runs[self.follower, asked]
        text = configurable.get(QUESTION_KEY)
        for artifact in reading.our_artifacts(messages)[:1]:
            text = text or artifact["question"]
        if not text and question is not None:
            text = self._text(question, messages)
        return self._kept(scope, asked, _key(scope, question, messages), text or "")

    def _kept(self, scope: Node, asked: str, key: str, question: str) -> AgentRun:
        with tree.lock:
            return scope.runs.setdefault(
                (self.follower, asked), AgentRun(self.follower, key, question)
            )

    def _question_in(self, state: Any) -> str | None:
        messages = reading.messages_in(state)
        question = reading.latest_question(messages)
        return self._text(question, messages) if question else reading.question_in(state)

    def _text(self, question: BaseMessage, messages: Sequence[BaseMessage]) -> str:
        if self.question_of is None:
            return str(question.text)
        return self.question_of(messages if question in messages else [question, *messages])

    def _was_used_in(self, messages: Sequence[BaseMessage]) -> bool:
        name = self.follower.ranker.source.name
        return any(artifact["source"] == name for artifact in reading.our_artifacts(messages))


def _exchanges(caller: Node, configurable: Mapping[str, Any]) -> Iterator[tuple[Node, Exchange]]:
    """The model calls that may have asked for this call, nearest and newest first."""
    scopes = list(caller.ancestors())
    for scope in [caller, *scopes] if caller.call is None else scopes:
        for exchange in reversed(scope.exchanges.copy()):
            yield scope, exchange
        if scope.is_graph:
            for messages in message_lists(configurable):
                replies = [n for n, m in enumerate(messages) if isinstance(m, AIMessage)]
                if replies and reading.latest_question(messages[replies[-1] :]) is None:
                    reply = messages[replies[-1]]
                    assert isinstance(reply, AIMessage)
                    yield scope, Exchange(messages, reply, scope.question_of(messages))


def _position(calls: Sequence[Call], running: Call | None, query: str | None) -> int | None:
    for position, call in enumerate(calls):
        if running is None:
            is_it = query is not None and call.argument_holding(query) is not None
        elif running.id:
            is_it = call.id == running.id
        else:
            is_it = call.name == running.name and call.argument(None) == running.argument(None)
        if is_it:
            return position
    return None


def _question_given_to(scope: Node) -> BaseMessage | None:
    return reading.latest_question(reading.messages_in(scope.inputs))


def _key(scope: Node, question: BaseMessage | None, messages: Sequence[BaseMessage]) -> str:
    """Names an agent run. With a thread it is the same after a resume, so the log continues."""
    if question is None:
        return next((a["run"] for a in reading.our_artifacts(messages)), str(scope.id))
    thread = scope.metadata.get("thread_id")
    if scope.is_graph and thread is not None and question.id:
        return digest(str(thread), scope.metadata.get("langgraph_checkpoint_ns"), question.id)
    return digest(str(scope.id), question.text)
