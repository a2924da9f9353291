"""Finding the agent run that a search belongs to. No history is better than another run's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from iter_plugins.core.filters import FilterSpec
from iter_plugins.core.passages import digest
from iter_plugins.history.context import CallContext
from iter_plugins.history.reader import Tracker, TranscriptReader
from iter_plugins.history.transcript import QUESTION_KEY, Call, Transcript
from iter_plugins.langchain import messages as reading
from iter_plugins.langchain.messages import message_lists
from iter_plugins.langchain.tree import ModelCall, TraceNode, tree

Located = tuple[TranscriptReader, CallContext]
_UNIQUE_ID_CHARS = 16


def callers_of(start: TraceNode) -> list[TraceNode]:
    """From the node that calls us up to its graph node, or to the root."""
    chain = [start]
    while chain[-1].kind != "graph node" and chain[-1].parent is not None:
        chain.append(chain[-1].parent)
    return chain


def locate(
    tracker: Tracker, start: TraceNode, configurable: Mapping[str, Any], query: str | None = None
) -> Located | None:
    """`start` is the node that calls us. `query` is set when it calls the retriever itself."""
    chain = callers_of(start)
    tools = [node for node in chain if node.call]
    for caller in tools or chain[-1:]:
        if found := _by_tool_call(tracker, caller, configurable, query):
            break
    else:
        caller = (tools or chain)[-1]
        found = _by_executor(tracker, caller, configurable)
        if not found and not any(tool.call and tool.call.id for tool in tools):
            found = _by_graph_node(tracker, chain[-1], configurable) or _by_chain(
                tracker, chain, configurable
            )
    if found and caller.call:
        caller.contexts[tracker] = found
    return found


def remember_context(tracker: Tracker, start: TraceNode | None, context: CallContext) -> None:
    """Give the tool call that `locate` found its context again, now with the call's filters."""
    for node in callers_of(start) if start else ():
        if tracker in node.contexts and node.contexts[tracker][1].turn is context.turn:
            node.contexts[tracker] = (node.contexts[tracker][0], context)


def model_answered(
    tracker: Tracker, model: TraceNode, messages: Sequence[BaseMessage], answer: str
) -> None:
    """Give the answer to the run that the model was working on, if it used this retriever."""
    for scope in model.ancestors():
        question = scope.question_of(messages) or _question_given_to(scope)
        reader = scope.readers.get((tracker, question.text if question else ""))
        if reader is None and not scope.is_graph:
            continue
        transcript = reading.transcript_of(messages, scope.watched)
        if reader is None and _own_records(tracker, transcript):
            reader = _reader(tracker, scope, question, messages, transcript, {})
        if reader is not None:
            reader.finish(answer, transcript)
            return


def _by_tool_call(
    tracker: Tracker, caller: TraceNode, configurable: Mapping[str, Any], query: str | None
) -> Located | None:
    """An agent's tool: its history is the transcript of the model call that asked for it."""
    found = None
    for scope, model_call in _model_calls(caller, configurable):
        calls = reading.calls_of(model_call.reply)
        if (position := _position(calls, caller.call, query)) is not None:
            # Ids may repeat between conversations, and a person may have edited the arguments.
            is_exact = caller.call is None or calls[position].arguments == caller.call.arguments
            if is_exact or found is None:
                found = (scope, model_call, position)
            if is_exact or len(caller.call.id if caller.call else "") >= _UNIQUE_ID_CHARS:
                break
    if found is None:
        return None
    scope, model_call, position = found
    if reading.has_lost_reasoning(model_call.reply):
        tracker.warn_of_lost_reasoning()
    question, messages = model_call.question or _question_given_to(scope), model_call.messages
    transcript = reading.transcript_of(messages, scope.watched)
    reader = _reader(tracker, scope, question, messages, transcript, configurable)
    stored = _filter_before_resume(tracker, transcript)
    return reader, reader.context(transcript, position, query).within(stored)


def _by_executor(
    tracker: Tracker, caller: TraceNode, configurable: Mapping[str, Any]
) -> Located | None:
    """A text agent in an AgentExecutor makes no tool calls, but reports its actions."""
    scope = caller.parent
    if scope is None or not scope.actions:
        return None
    question = configurable.get(QUESTION_KEY) or reading.question_in(scope.inputs) or ""
    reader = _kept(
        tracker, scope, question, str(scope.id), question, reading.chat_history_in(scope.inputs)
    )
    turn, visible = str(len(scope.actions)), "\n".join(scope.observations)
    return reader, reader.context_without_transcript(turn, 0, scope.actions[-1], visible)


def _by_graph_node(
    tracker: Tracker, node: TraceNode, configurable: Mapping[str, Any]
) -> Located | None:
    """A node that searches by itself: each step is a turn, and its state is what it sees."""
    graph = node.parent
    if node.kind != "graph node" or graph is None:
        return None
    question = (
        configurable.get(QUESTION_KEY)
        or _question_in(tracker, graph.inputs)
        or _question_in(tracker, node.inputs)
    )
    if not question:
        return None
    reader = _kept(
        tracker,
        graph,
        question,
        digest(str(graph.id), question),
        question,
        reading.chat_history_in(node.inputs),
    )
    branches = [part for part in node.metadata.get("langgraph_path", ()) if type(part) is int]
    return reader, reader.context_without_transcript(
        str(node.metadata.get("langgraph_step")),
        position=branches[0] if branches else 0,
        visible=str(node.inputs),
    )


def _by_chain(
    tracker: Tracker, chain: Sequence[TraceNode], configurable: Mapping[str, Any]
) -> Located | None:
    """A chain whose input has a chat history. Each of its searches goes to a fresh prompt."""
    for scope in reversed(chain):
        earlier = reading.chat_history_in(scope.inputs)
        if earlier and (
            question := configurable.get(QUESTION_KEY) or _question_in(tracker, scope.inputs)
        ):
            reader = _kept(tracker, chain[-1], question, str(chain[-1].id), question, earlier)
            return reader, reader.context_without_transcript("1")
    return None


def _reader(
    tracker: Tracker,
    scope: TraceNode,
    question: BaseMessage | None,
    messages: Sequence[BaseMessage],
    transcript: Transcript,
    configurable: Mapping[str, Any],
) -> TranscriptReader:
    """The run of this question in this scope. After a resume, our records say which it was."""
    # Found by its text, since a prompt template gives the question a new id on every turn.
    asked = str(question.text) if question else ""
    if (tracker, asked) in scope.readers:
        return scope.readers[tracker, asked]
    records = reading.our_records(transcript)
    text = configurable.get(QUESTION_KEY) or next((r["question"] for r in records), None)
    if not text and question is not None:
        text = _chosen_question(tracker, question, messages)
    thread = scope.metadata.get("thread_id")
    if question is None:
        key = next((record["run"] for record in records), str(scope.id))
    elif scope.is_graph and thread is not None and question.id:  # the same after a resume
        key = digest(str(thread), scope.metadata.get("langgraph_checkpoint_ns"), question.id)
    else:
        key = digest(str(scope.id), question.text)
    numbers = (r.get("number", 0) for r in _own_records(tracker, transcript) if r["run"] == key)
    return _kept(
        tracker,
        scope,
        asked,
        key,
        text or "",
        reading.before(question, messages),
        next(numbers, None),
    )


def _kept(
    tracker: Tracker,
    scope: TraceNode,
    asked: str,
    key: str,
    text: str,
    earlier: Sequence[Any],
    number: int | None = None,
) -> TranscriptReader:
    with tree.lock:
        if (tracker, asked) not in scope.readers:
            others = list(scope.readers.values())
            scope.readers[tracker, asked] = TranscriptReader(
                tracker, key, text, others, number, earlier
            )
        return scope.readers[tracker, asked]


def _own_records(tracker: Tracker, transcript: Transcript) -> list[Mapping[str, Any]]:
    calls = [call for reply in transcript.replies for call in reply.calls]
    return [c.record for c in calls if c.record and "run" in c.record and tracker.is_ours(c)]


def _filter_before_resume(tracker: Tracker, transcript: Transcript) -> FilterSpec:
    """The filter that our latest record in a checkpoint holds."""
    earlier = [reply for reply in transcript.replies if not reply.watched]
    calls = [call for reply in earlier for call in reply.calls if tracker.is_ours(call)]
    stored = [call.record.get("filter") for call in calls if call.record]
    return stored[-1] if stored else None


def _question_in(tracker: Tracker, state: Any) -> str | None:
    messages = reading.messages_in(state)
    question = reading.latest_question(messages)
    return _chosen_question(tracker, question, messages) if question else reading.question_in(state)


def _chosen_question(tracker: Tracker, latest: BaseMessage, messages: Sequence[BaseMessage]) -> str:
    if tracker.choose_question is None:
        return str(latest.text)
    return tracker.choose_question(messages if latest in messages else [latest, *messages])


def _model_calls(
    caller: TraceNode, configurable: Mapping[str, Any]
) -> Iterator[tuple[TraceNode, ModelCall]]:
    """The model calls that may have asked for this call, nearest and newest first."""
    scopes = list(caller.ancestors())
    for scope in [caller, *scopes] if caller.call is None else scopes:
        for model_call in reversed(scope.model_calls.copy()):
            yield scope, model_call
        if scope.is_graph:  # after a resume, the reply is only in the graph's state
            for messages in message_lists(configurable):
                replies = [n for n, m in enumerate(messages) if isinstance(m, AIMessage)]
                if replies and reading.latest_question(messages[replies[-1] :]) is None:
                    reply = messages[replies[-1]]
                    assert isinstance(reply, AIMessage)
                    yield scope, ModelCall(messages, reply, scope.question_of(messages))


def _position(calls: Sequence[Call], running: Call | None, query: str | None) -> int | None:
    if running is None:
        fitting = [c for c in calls if query is not None and c.argument_holding(query)]
    elif running.id:
        fitting = [c for c in calls if c.id == running.id]
        # Some servers give every call of a reply the same id.
        fitting.sort(key=lambda call: call.arguments != running.arguments)
    else:
        argument = running.argument(None)
        fitting = [c for c in calls if c.name == running.name and c.argument(None) == argument]
    return calls.index(fitting[0]) if fitting else None


def _question_given_to(scope: TraceNode) -> BaseMessage | None:
    return reading.latest_question(reading.messages_in(scope.inputs))
