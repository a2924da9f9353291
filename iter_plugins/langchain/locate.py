"""Finding the run that a search belongs to. No history is better than another run's."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from iter_plugins.core.filters import Filter, FilterSpec, spec_of
from iter_plugins.core.passages import digest
from iter_plugins.history.context import CallContext
from iter_plugins.history.questions import QUESTION_KEY, question_in
from iter_plugins.history.reader import Tracker, TranscriptReader
from iter_plugins.history.records import Step
from iter_plugins.history.transcript import Call, Transcript
from iter_plugins.langchain import messages as reading
from iter_plugins.langchain.messages import message_lists
from iter_plugins.langchain.tree import ModelCall, TraceNode, tree

Located = tuple[TranscriptReader, CallContext]
Asked = tuple[str, Sequence[Any]]
"""A question, and the turns of the chat around it."""
_UNIQUE_ID_CHARS = 16


@dataclass(frozen=True)
class Caller:
    """The retriever's side of one call."""

    tracker: Tracker
    configurable: Mapping[str, Any] = field(default_factory=dict)
    query: str = ""
    is_our_tool: bool = False
    rule: Filter | None = None
    """The retriever's filter for this call."""


def callers_of(start: TraceNode) -> list[TraceNode]:
    """From the node that calls us up to its graph node, or to the top of its job."""
    chain = [start]
    while chain[-1].kind != "graph node" and (parent := chain[-1].parent):
        if parent.research is not start.research:
            break
        chain.append(parent)
    return chain


def locate(caller: Caller, start: TraceNode) -> Located | None:
    """`start` is the node that calls us. None if that is a lone tool or retriever."""
    chain = callers_of(start)
    tools = [node for node in chain if node.call]
    top = start.top
    if not top.has_searched:
        top.has_searched = True
        job = top.research.job
        job.question = job.question or _asked_of(top, caller)[0]
    for node in tools or chain[-1:]:
        if found := _by_tool_call(caller, node):
            break
    else:
        node = (tools or chain)[-1]
        found = _by_executor(caller, node) or _by_step(caller, chain)
    if found and node.call and found[1].turn.step is None:
        node.contexts[caller.tracker] = found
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
            reader = _reader(Caller(tracker), scope, question, messages, transcript)
        if reader is not None:
            reader.finish(answer, transcript)
            return


def _by_tool_call(caller: Caller, node: TraceNode) -> Located | None:
    """An agent's tool: its history is the transcript of the model call that asked for it."""
    query = None if caller.is_our_tool or not caller.query else caller.query
    found = None
    for scope, model_call in _model_calls(node, caller.configurable):
        calls = reading.calls_of(model_call.reply)
        if (position := _position(calls, node.call, query)) is not None:
            # Ids may repeat between conversations, and a person may have edited the arguments.
            is_exact = node.call is None or calls[position].arguments == node.call.arguments
            if is_exact or found is None:
                found = (scope, model_call, position)
            if is_exact or len(node.call.id if node.call else "") >= _UNIQUE_ID_CHARS:
                break
    if found is None:
        return None
    scope, model_call, position = found
    if reading.has_lost_reasoning(model_call.reply):
        caller.tracker.warn_of_lost_reasoning()
    question = model_call.question or _question_given_to(scope)
    transcript = reading.transcript_of(model_call.messages, scope.watched)
    reader = _reader(caller, scope, question, model_call.messages, transcript)
    stored = _filter_before_resume(caller.tracker, transcript)
    return reader, reader.context(transcript, position, query).within(stored)


def _by_executor(caller: Caller, node: TraceNode) -> Located | None:
    """A text agent in an AgentExecutor makes no tool calls, but reports its actions."""
    scope = node.parent
    if scope is None or not scope.actions:
        return None
    question, earlier = _asked_of(scope, caller)
    reader = _kept(caller, scope, question, str(scope.id), (question, earlier))
    turn = str(len(scope.actions))
    visible = "\n".join(scope.observations)
    return reader, reader.context_without_transcript(turn, 0, scope.actions[-1], visible)


def _by_step(caller: Caller, chain: Sequence[TraceNode]) -> Located | None:
    """A graph's node or a chain that searches by itself. Its graph, or the chain, is the run."""
    node = chain[-1]
    is_in_graph = node.kind == "graph node" and node.parent is not None
    scope = node.parent if is_in_graph and node.parent else node
    if scope.kind != "chain" and not is_in_graph:
        return None
    key = digest(str(scope.id), spec_of(caller.rule))
    reader = scope.readers.get((caller.tracker, ("steps", key)))
    if reader is None:
        # From the outside in, as an inner graph's input is often just a step of a plan.
        around = [one for one in chain[0].lineage() if one.research is scope.research][::-1]
        chains = [
            one for one in around if one.is_graph or (one.kind == "chain" and not is_in_graph)
        ]
        asked = (found for one in chains if (found := _asked_of(one, caller))[0])
        question, earlier = next(asked, ("", ()))
        reader = _kept(
            caller, scope, ("steps", key), key, (scope.research.job.question or question, earlier)
        )
    step = Step(
        node.metadata.get("langgraph_step") if is_in_graph else None,
        node.id,
        lambda: any(one.has_failed for one in chain),
        may_repeat=any(one.is_parallel_part for one in chain),
    )
    return reader, reader.context_of_step(step, str(node.inputs) if is_in_graph else "")


def _asked_of(scope: TraceNode, caller: Caller) -> Asked:
    """The question that a graph or chain was given. It is empty in doubt."""
    state = scope.inputs if scope.first_state is None else scope.first_state
    earlier = reading.chat_history_in(state)
    if explicit := caller.configurable.get(QUESTION_KEY):
        return str(explicit), earlier
    for given in (scope.inputs, state):  # after a resume, only the state is left
        messages = reading.messages_in(given)
        if latest := reading.latest_question(messages):
            whole = reading.messages_in(state)  # with what a checkpoint holds
            own = next((m for m in reversed(whole) if m.text == latest.text), None)
            return _asked_in(caller.tracker, *((own, whole) if own else (latest, messages)))
        values = given if isinstance(given, str) else reading.state_values(given)
        if question := question_in(values, caller.query, must_be_named=given is not scope.inputs):
            return question, earlier
    return "", earlier


def _asked_in(tracker: Tracker, latest: BaseMessage, messages: Sequence[BaseMessage]) -> Asked:
    if tracker.choose_question is None:
        return reading.asked_in(latest, messages)
    chosen = tracker.choose_question(messages if latest in messages else [latest, *messages])
    return chosen, reading.before(latest, messages)


def _reader(
    caller: Caller,
    scope: TraceNode,
    question: BaseMessage | None,
    messages: Sequence[BaseMessage],
    transcript: Transcript,
) -> TranscriptReader:
    """The run of this question in this scope. After a resume, our records say which it was."""
    # Found by its text, since a prompt template gives the question a new id on every turn.
    name = str(question.text) if question else ""
    if (caller.tracker, name) in scope.readers:
        return scope.readers[caller.tracker, name]
    records = reading.our_records(transcript)
    text, earlier = _asked_in(caller.tracker, question, messages) if question else ("", ())
    stored = next((record["question"] for record in records), None)
    text = caller.configurable.get(QUESTION_KEY) or stored or text
    thread = scope.metadata.get("thread_id")
    if question is None:
        key = next((record["run"] for record in records), str(scope.id))
    elif scope.is_graph and thread is not None and question.id:  # the same after a resume
        key = digest(str(thread), scope.metadata.get("langgraph_checkpoint_ns"), question.id)
    else:
        key = digest(str(scope.id), question.text)
    ids = (r.get("id") for r in _own_records(caller.tracker, transcript) if r["run"] == key)
    return _kept(caller, scope, name, key, (text, earlier), next(ids, None))


def _kept(
    caller: Caller,
    scope: TraceNode,
    name: Hashable,
    key: str,
    asked: Asked,
    run_id: str | None = None,
) -> TranscriptReader:
    tracker = caller.tracker
    question, earlier = asked
    with tree.lock:
        if (tracker, name) not in scope.readers:
            scope.readers[tracker, name] = TranscriptReader(
                tracker, key, question, scope.research, caller.rule, earlier, run_id
            )
        return scope.readers[tracker, name]


def _own_records(tracker: Tracker, transcript: Transcript) -> list[Mapping[str, Any]]:
    calls = [call for reply in transcript.replies for call in reply.calls]
    return [c.record for c in calls if c.record and "run" in c.record and tracker.is_ours(c)]


def _filter_before_resume(tracker: Tracker, transcript: Transcript) -> FilterSpec:
    """The filter that our latest record in a checkpoint holds."""
    earlier = [reply for reply in transcript.replies if not reply.watched]
    calls = [call for reply in earlier for call in reply.calls if tracker.is_ours(call)]
    stored = [call.record.get("filter") for call in calls if call.record]
    return stored[-1] if stored else None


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
