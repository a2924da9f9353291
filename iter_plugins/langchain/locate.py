"""Finding the run that a search belongs to. No history is better than another run's."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from iter_plugins.core.filters import Filter, FilterSpec, spec_of
from iter_plugins.core.passages import digest
from iter_plugins.history.context import CallContext
from iter_plugins.history.questions import QUESTION_KEY, question_in, without_prompt
from iter_plugins.history.reader import Tracker, TranscriptReader
from iter_plugins.history.records import Step
from iter_plugins.history.transcript import Call, Transcript
from iter_plugins.langchain import messages as reading
from iter_plugins.langchain.messages import message_lists
from iter_plugins.langchain.tree import ModelCall, TraceNode, tree

Located = tuple[TranscriptReader, CallContext]
"""The reader of a call's run, and the call's place in that run."""
Asked = tuple[str, Sequence[Any]]
"""A question, and the turns of the chat around it."""

_UNIQUE_ID_CHARS = 16
"""A tool call's id of at least so many characters is taken to be unique."""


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
    """Return the nodes from `start` up to its graph node, or else to the top of its job."""
    chain = [start]
    while chain[-1].kind != "graph node" and (parent := chain[-1].parent):
        if parent.research is not start.research:
            break
        chain.append(parent)
    return chain


def locate(caller: Caller, start: TraceNode) -> Located | None:
    """Return the reader of the run that `start`, our caller, is in, and the call's place there.

    A run that is new is started. The job is marked as having searched, and a tool's node keeps the
    result in its `contexts`. A lone tool or retriever has no run, and gives None.
    """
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
    if found and node.call:
        _, context = found
        if context.turn.step is None:
            node.contexts[caller.tracker] = found
    return found


def remember_context(tracker: Tracker, start: TraceNode | None, context: CallContext) -> None:
    """Give the tool call that `locate` found its context again, now with the call's filters."""
    if start is None:
        return
    for node in callers_of(start):
        if tracker in node.contexts:
            reader, earlier = node.contexts[tracker]
            if earlier.turn is context.turn:
                node.contexts[tracker] = (reader, context)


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
    """Locate an agent's tool, whose history is the transcript of the model call behind it.

    It gives None if no such call is found. After a resume, the checkpoint's filter applies too.
    """
    query = None if caller.is_our_tool or not caller.query else caller.query
    request = _requesting_model_call(node, caller.configurable, query)
    if request is None:
        return None
    scope, model_call, position = request
    if reading.has_lost_reasoning(model_call.reply):
        caller.tracker.warn_of_lost_reasoning()
    question = model_call.question or _question_given_to(scope)
    transcript = reading.transcript_of(model_call.messages, scope.watched)
    reader = _reader(caller, scope, question, model_call.messages, transcript)
    stored_filter = _filter_before_resume(caller.tracker, transcript)
    return reader, reader.context(transcript, position, query).within(stored_filter)


def _requesting_model_call(
    node: TraceNode, configurable: Mapping[str, Any], query: str | None
) -> tuple[TraceNode, ModelCall, int] | None:
    """Find the model call that asked for the node's tool call, or return None.

    If the id is short and no call has the same arguments, the nearest that fits is taken.

    Returns:
        The scope that the model was called in, its call, and the tool call's position in its reply.
    """
    running = node.call
    has_unique_id = running is not None and len(running.id) >= _UNIQUE_ID_CHARS
    nearest: tuple[TraceNode, ModelCall, int] | None = None
    for scope, model_call in _model_calls(node, configurable):
        calls = reading.calls_of(model_call.reply)
        position = _position(calls, running, query)
        if position is None:
            continue
        # Ids may repeat between conversations, and a person may have edited the arguments.
        is_exact = running is None or calls[position].arguments == running.arguments
        if is_exact or has_unique_id:
            return scope, model_call, position
        if nearest is None:
            nearest = (scope, model_call, position)
    return nearest


def _by_executor(caller: Caller, node: TraceNode) -> Located | None:
    """Locate a tool of a text agent in an AgentExecutor, which reports actions, not tool calls.

    It gives None unless the node's parent has reported an action.
    """
    scope = node.parent
    if scope is None or not scope.actions:
        return None
    question, earlier = _asked_of(scope, caller)
    reader = _kept_reader(caller, scope, question, str(scope.id), (question, earlier))
    turn = str(len(scope.actions))
    visible = "\n".join(scope.observations)
    return reader, reader.context_without_transcript(turn, 0, scope.actions[-1], visible)


def _by_step(caller: Caller, chain: Sequence[TraceNode]) -> Located | None:
    """Locate a graph's node or a chain that searches by itself. The graph or chain is the run.

    It has a run for each filter. Outside any graph or chain, this gives None.
    """
    node = chain[-1]
    is_in_graph = node.kind == "graph node" and node.parent is not None
    scope = node.parent if is_in_graph and node.parent else node
    if scope.kind != "chain" and not is_in_graph:
        return None
    key = digest(str(scope.id), spec_of(caller.rule))
    reader = scope.readers.get((caller.tracker, ("steps", key)))
    if reader is None:
        around = [above for above in chain[0].lineage() if above.research is scope.research]
        question, earlier = _outermost_question(caller, around, graphs_only=is_in_graph)
        question = scope.research.job.question or question
        reader = _kept_reader(caller, scope, ("steps", key), key, (question, earlier))
    step = Step(
        node.metadata.get("langgraph_step") if is_in_graph else None,
        node.id,
        lambda: any(link.has_failed for link in chain),
        may_repeat=any(link.is_parallel_part for link in chain),
    )
    visible = reading.lasting_state(node.inputs, caller.configurable) if is_in_graph else ""
    return reader, reader.context_of_step(step, visible)


def _outermost_question(
    caller: Caller, lineage: Sequence[TraceNode], *, graphs_only: bool
) -> Asked:
    """Return the question and chat of the outermost graph or chain with one, or empty ones.

    The outermost counts, as an inner graph's input is often just a step of a plan.
    """
    for node in reversed(lineage):
        if node.is_graph or (node.kind == "chain" and not graphs_only):
            question, earlier = _asked_of(node, caller)
            if question:
                return question, earlier
    return "", ()


def _asked_of(scope: TraceNode, caller: Caller) -> Asked:
    """Return the question that a graph or chain was given, empty in doubt, and the chat's turns.

    A question that the call's config names comes first.
    """
    state = scope.inputs if scope.first_state is None else scope.first_state
    earlier = reading.chat_history_in(state)
    if explicit := caller.configurable.get(QUESTION_KEY):
        return str(explicit), earlier
    for given in (scope.inputs, state):  # after a resume, only the state is left
        messages = reading.messages_in(given)
        if latest := reading.latest_question(messages):
            whole = reading.messages_in(state)  # with what a checkpoint holds
            for message in reversed(whole):
                if message.text == latest.text:
                    return _asked_in(caller.tracker, message, whole)
            return _asked_in(caller.tracker, latest, messages)
        values = given if isinstance(given, str) else reading.state_values(given)
        if question := question_in(values, caller.query, must_be_named=given is not scope.inputs):
            return question, earlier
    return "", earlier


def _asked_in(tracker: Tracker, latest: BaseMessage, messages: Sequence[BaseMessage]) -> Asked:
    """Return the main question and the turns around it, by the user's `question=` if it is set."""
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
    """Return the reader of this question's run in this scope, and start it if it is new.

    After a resume, our records in the transcript say which run it was.
    """
    # Found by its text, since a prompt template gives the question a new id on every turn.
    name = str(question.text) if question else ""
    if (caller.tracker, name) in scope.readers:
        return scope.readers[caller.tracker, name]
    records = reading.our_records(transcript)
    text, earlier = _asked_in(caller.tracker, question, messages) if question else ("", ())
    if question and caller.tracker.choose_question is None:
        text = without_prompt(text, scope.inputs, _asked_of(scope, caller)[0])
    stored = next((record["question"] for record in records), None)
    text = caller.configurable.get(QUESTION_KEY) or stored or text
    key = _run_key(scope, question, records)
    own_records = _own_records(caller.tracker, transcript)
    run_id = next((record.get("id") for record in own_records if record["run"] == key), None)
    return _kept_reader(caller, scope, name, key, (text, earlier), run_id)


def _run_key(
    scope: TraceNode, question: BaseMessage | None, records: Sequence[Mapping[str, Any]]
) -> str:
    """Return the key that names an agent's work on this question in this scope."""
    if question is None:
        return next((record["run"] for record in records), str(scope.id))
    thread = scope.metadata.get("thread_id")
    if scope.is_graph and thread is not None and question.id:  # the same after a resume
        return digest(str(thread), scope.metadata.get("langgraph_checkpoint_ns"), question.id)
    return digest(str(scope.id), question.text)


def _kept_reader(
    caller: Caller,
    scope: TraceNode,
    name: Hashable,
    key: str,
    asked: Asked,
    run_id: str | None = None,
) -> TranscriptReader:
    """Return the reader that the scope keeps under `name`, after making it if there is none."""
    tracker = caller.tracker
    question, earlier = asked
    with tree.lock:
        if (tracker, name) not in scope.readers:
            scope.readers[tracker, name] = TranscriptReader(
                tracker, key, question, scope.research, caller.rule, earlier, run_id
            )
        return scope.readers[tracker, name]


def _own_records(tracker: Tracker, transcript: Transcript) -> list[Mapping[str, Any]]:
    """Return the records that this retriever's tools left in the transcript, oldest first."""
    calls = [call for reply in transcript.replies for call in reply.calls]
    return [
        call.record
        for call in calls
        if call.record and "run" in call.record and tracker.is_ours(call)
    ]


def _filter_before_resume(tracker: Tracker, transcript: Transcript) -> FilterSpec:
    """Return the filter that our latest record in a checkpoint holds, or None without one."""
    earlier = [reply for reply in transcript.replies if not reply.watched]
    calls = [call for reply in earlier for call in reply.calls if tracker.is_ours(call)]
    stored = [call.record.get("filter") for call in calls if call.record]
    return stored[-1] if stored else None


def _model_calls(
    node: TraceNode, configurable: Mapping[str, Any]
) -> Iterator[tuple[TraceNode, ModelCall]]:
    """Yield each model call that may have asked for the node, with its scope.

    The nearest scope comes first, and within a scope the newest call.
    """
    scopes = list(node.ancestors())
    if node.call is None:
        scopes.insert(0, node)
    for scope in scopes:
        for model_call in reversed(scope.model_calls.copy()):
            yield scope, model_call
        if scope.is_graph:  # after a resume, the reply is only in the graph's state
            for messages in message_lists(configurable):
                if (reply := _current_reply(messages)) is not None:
                    yield scope, ModelCall(messages, reply, scope.question_of(messages))


def _current_reply(messages: Sequence[BaseMessage]) -> AIMessage | None:
    """Return the model's last reply, unless the user has written since."""
    for place in reversed(range(len(messages))):
        reply = messages[place]
        if isinstance(reply, AIMessage):
            return reply if reading.latest_question(messages[place:]) is None else None
    return None


def _position(calls: Sequence[Call], running: Call | None, query: str | None) -> int | None:
    """Return the position of the running call among a reply's calls, or None if it is not there.

    It is found by its id or, if it has none, by name and argument. Without a running call, it is
    the first call with the query in its arguments.
    """
    if running is None:
        fitting = [call for call in calls if query is not None and call.argument_holding(query)]
    elif running.id:
        fitting = [call for call in calls if call.id == running.id]
        # Some servers give every call of a reply the same id.
        fitting.sort(key=lambda call: call.arguments != running.arguments)
    else:
        argument = running.argument(None)
        fitting = [
            call for call in calls if call.name == running.name and call.argument(None) == argument
        ]
    return calls.index(fitting[0]) if fitting else None


def _question_given_to(scope: TraceNode) -> BaseMessage | None:
    """Return the user's latest message in the scope's input."""
    return reading.latest_question(reading.messages_in(scope.inputs))
