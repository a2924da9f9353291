"""The callback handler that watches LangChain's runs."""

from __future__ import annotations

import sys
import threading
import weakref
from typing import Any
from uuid import UUID

from langchain_core.agents import AgentAction
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import ensure_config
from langchain_core.tracers.context import register_configure_hook

from iter_plugins.core.errors import FilterError
from iter_plugins.history.jobs import Research, open_block
from iter_plugins.history.reader import Tracker
from iter_plugins.history.transcript import Call
from iter_plugins.langchain import messages as reading
from iter_plugins.langchain.configs import ambient_config, merged, refuse_removed_key
from iter_plugins.langchain.locate import Caller, locate, model_answered
from iter_plugins.langchain.tree import Kind, TraceNode, tree

_trackers: weakref.WeakSet[Tracker] = weakref.WeakSet()
"""The trackers of all retrievers that are still alive."""
_lock = threading.Lock()


class IterCallbackHandler(BaseCallbackHandler):
    """Lets retrievers built with `auto_attach=False` follow a run: pass it in `callbacks`.

    LangChain logs its exceptions instead of raising them, so a fault in it cannot break a run.
    """

    run_inline = True
    """Tells LangChain to call the handler in the run's own thread or task."""
    is_automatic = False
    """True only for the handler that this package attaches to every run."""

    @property
    def raise_error(self) -> bool:  # type: ignore[override]
        """Whether the exception being handled ends the run. Only a `FilterError` does."""
        return isinstance(sys.exception(), FilterError)

    def _start(self, run_id: UUID, kind: Kind, event: dict[str, Any], **details: Any) -> None:
        """Add a run that has started to the tree. `details` are further fields of its node.

        Raises `FilterError` if its config holds `iter_filter`.
        """
        metadata = event.get("metadata") or {}
        refuse_removed_key(ambient_config(), {"metadata": metadata})
        parent = tree.get(event.get("parent_run_id"))
        research = job_under(parent) or Research()
        node = TraceNode(run_id, parent, kind, metadata=metadata, research=research, **details)
        node.is_parallel_part = _has_tag(event, "map:key:")
        tree.start(node)

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **event: Any) -> None:
        """Record the start of a chain or of a graph's node."""
        kind: Kind = "graph node" if _has_tag(event, "graph:step:") else "chain"
        self._start(run_id, kind, event, inputs=inputs)

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **event: Any
    ) -> None:
        """Record a model call. If the model can search, start encoding a new question."""
        prompt = messages[0]
        self._start(run_id, "model", event, inputs=list(prompt))
        tools = (event.get("invocation_params") or {}).get("tools")
        if tools and (question := reading.latest_question(prompt[-1:])):
            offered = str(tools)  # each provider has a form of its own
            for tracker in _living_trackers():
                if any(f"'{name}'" in offered for name in list(tracker.search_tools)):
                    tracker.prepare(question.text, prompt[:-1])

    def on_retriever_start(
        self, serialized: Any, query: str, *, run_id: UUID, **event: Any
    ) -> None:
        """Record the start of a retriever."""
        self._start(run_id, "retriever", event)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **event: Any) -> None:
        """Record a tool call, with its arguments and its config."""
        name = (serialized or {}).get("name") or event.get("name") or ""
        arguments = event.get("inputs") or {"input": input_str}
        call = Call(event.get("tool_call_id") or "", name, arguments)
        call.config = merged({"metadata": event.get("metadata")}, ambient_config())
        self._start(run_id, "tool", event, call=call)

    def on_agent_action(self, action: AgentAction, *, run_id: UUID, **event: Any) -> None:
        """Record the reasoning behind an action of an `AgentExecutor`."""
        if (node := tree.get(run_id)) is not None:
            reasoning, _, _ = action.log.partition("Action:")
            node.actions.append(reasoning.strip())

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **event: Any) -> None:
        """End a model call, and keep a reply that calls tools as their history.

        Any other reply is recorded as the answer, but only for retrievers that have a log.
        """
        model = tree.end(run_id)
        # Middleware marks its own model calls, such as those for a summary.
        if model is None or model.metadata.get("lc_source") or not any(response.generations):
            return
        reply = getattr(response.generations[0][0], "message", None)
        if not isinstance(reply, AIMessage):
            return
        messages = [*model.inputs, reply]
        if reply.tool_calls:
            for scope in model.ancestors():
                scope.remember(messages, reply)
        else:
            for tracker in _living_trackers():
                if tracker.log:
                    model_answered(tracker, model, messages, reading.answer_of(reply))

    def on_tool_end(self, output: Any, *, run_id: UUID, **event: Any) -> None:
        """End a tool call, and record what it returned unless that is an error.

        Its tool message gets the records of the searches that were made inside it.
        """
        try:
            node = tree.get(run_id)
            if node is not None and getattr(output, "status", None) != "error":
                _tool_succeeded(node, output)
        finally:
            tree.end(run_id)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **event: Any) -> None:
        """Record the end of a chain, and give its answer to its run and to a job that it tops.

        An interrupted graph has no answer. If several runs searched in it, none of them gets it.
        """
        node = tree.end(run_id)
        # A streamed chain starts without its input. Its first step ends with that.
        if node and node.parent and node.parent.inputs == {"input": ""} and "inputs" in event:
            node.parent.inputs = event["inputs"]
        if node is None or not (node.readers or node.has_searched):
            return
        if "__interrupt__" in reading.state_values(outputs):
            return
        answer = reading.final_answer_in(outputs, node.first_state)
        if not answer:
            return
        # With several runs here, the output does not say whose answer it is.
        if len({reader.key for reader in node.readers.values()}) == 1:
            for reader in node.readers.values():
                if reader.run.answer is None:
                    reader.finish(answer)
        if node.has_searched:
            node.research.finish(answer)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **event: Any) -> None:
        """Record the end of a chain, which has failed unless it handed control on."""
        if (node := tree.end(run_id)) is not None:
            node.has_failed = not _is_handoff(error)

    def _end(self, outcome: Any, *, run_id: UUID, **event: Any) -> None:
        """Remove a run from the tree, and ignore its result or error."""
        tree.end(run_id)

    on_llm_error = on_tool_error = _end  # type: ignore[assignment]
    on_retriever_end = on_retriever_error = _end  # type: ignore[assignment]


class _Attachment:
    """Puts one handler on every run of the process, from the import of this package on.

    It cannot wait for a retriever, which many agents build inside a run. LangChain reads it like
    a context variable.
    """

    def __init__(self) -> None:
        self.handler = IterCallbackHandler()
        self.handler.is_automatic = True
        self.wishes: set[bool] = set()
        """The values of `auto_attach` that retrievers have been built with."""

    def get(self) -> IterCallbackHandler | None:
        """Return the handler, or None if every retriever so far has `auto_attach=False`."""
        return None if self.wishes == {False} else self.handler


_attachment = _Attachment()
register_configure_hook(_attachment, True, IterCallbackHandler)  # type: ignore[arg-type]


def register(tracker: Tracker) -> None:
    """Have the handlers follow runs for this retriever's tracker, for as long as it lives.

    The automatic handler joins new runs unless every retriever so far has `auto_attach=False`.
    """
    with _lock:
        _trackers.add(tracker)
        _attachment.wishes.add(tracker.auto_attach)


def job_under(parent: TraceNode | None) -> Research | None:
    """Return the job of what starts under this run: a `research` block's in it, or its own.

    Without a parent, it is the open block's, or None.
    """
    block = open_block()
    if parent is None:
        return block
    is_inside = block is not None and any(node.id == block.outer for node in parent.lineage())
    return block if is_inside else parent.research


def was_passed(handlers: list[BaseCallbackHandler]) -> bool:
    """Return whether the user put a handler of ours on this run."""
    return any(
        isinstance(handler, IterCallbackHandler) and not handler.is_automatic
        for handler in handlers
    )


def _has_tag(event: dict[str, Any], prefix: str) -> bool:
    """Return whether any of the event's tags starts with `prefix`."""
    return any(tag.startswith(prefix) for tag in event.get("tags") or ())


def _is_handoff(error: BaseException) -> bool:
    """Return whether the exception passes control on, as LangGraph's `ParentCommand` does."""
    errors = sys.modules.get("langgraph.errors")  # it is loaded if it has raised this
    return errors is not None and isinstance(error, errors.ParentCommand)


def _tool_succeeded(node: TraceNode, output: Any) -> None:
    """Record a tool's output, and tell each run that the call is part of.

    The call's records are also handed up, which may write them into `output`.
    """
    call = node.call
    assert call is not None
    text = (output.text or str(output.content)) if isinstance(output, ToolMessage) else str(output)
    if node.parent is not None and node.parent.actions:
        node.parent.observations.append(text)
    call.output = text
    artifact = getattr(output, "artifact", None)
    if isinstance(artifact, dict):
        call.record = artifact.get(reading.ARTIFACT_KEY)
    for tracker in _living_trackers():
        if call.name in tracker.users_visit_tools:
            _locate_visit(tracker, node, call)
    for reader, context in node.contexts.values():
        reader.call_ended(context, call)
        if not call.record:
            call.inner.append(reader.record_for(context, call))
    _hand_up(node, call, output)


def _locate_visit(tracker: Tracker, node: TraceNode, call: Call) -> None:
    """Place a call of the user's own visit tool in its run, under the filter of its config."""
    located = locate(Caller(tracker, ensure_config().get("configurable", {})), node)
    if located and tracker in node.contexts:
        reader, context = located
        node.contexts[tracker] = (reader, tracker.configured(context, call.config))


def _hand_up(node: TraceNode, call: Call, output: Any) -> None:
    """Pass a call's records on to the tool call around it, and into its own tool message.

    The messages alone then say what a sub-agent, or the user's own tool, was given.
    """
    outer = next((above.call for above in node.lineage() if above.call and above is not node), None)
    if outer is not None:
        outer.inner += [call.record] if call.record else call.inner
    update = getattr(output, "update", None)  # a Command, as deepagents' sub-agents return
    messages = update.get("messages", ()) if isinstance(update, dict) else [output]
    for message in messages:
        if call.inner and isinstance(message, ToolMessage) and message.tool_call_id == call.id:
            message.response_metadata[reading.ARTIFACT_KEY] = call.inner


def _living_trackers() -> list[Tracker]:
    with _lock:
        return list(_trackers)
