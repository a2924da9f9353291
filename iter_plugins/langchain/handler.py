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
_lock = threading.Lock()


class IterCallbackHandler(BaseCallbackHandler):
    """Lets retrievers built with `auto_attach=False` follow a run: pass it in `callbacks`.

    LangChain logs its exceptions instead of raising them, so a fault in it cannot break a run.
    """

    run_inline = True
    is_automatic = False

    @property
    def raise_error(self) -> bool:  # type: ignore[override]
        """LangChain asks this while it handles our exception. Only a lost filter ends a run."""
        return isinstance(sys.exception(), FilterError)

    def _start(self, run_id: UUID, kind: Kind, event: dict[str, Any], **details: Any) -> None:
        metadata = event.get("metadata") or {}
        refuse_removed_key(ambient_config(), {"metadata": metadata})
        parent = tree.get(event.get("parent_run_id"))
        research = job_under(parent) or Research()
        node = TraceNode(run_id, parent, kind, metadata=metadata, research=research, **details)
        node.is_parallel_part = any(tag.startswith("map:key:") for tag in event.get("tags") or ())
        tree.start(node)

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **event: Any) -> None:
        is_node = any(tag.startswith("graph:step:") for tag in event.get("tags") or ())
        self._start(run_id, "graph node" if is_node else "chain", event, inputs=inputs)

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **event: Any
    ) -> None:
        self._start(run_id, "model", event, inputs=list(messages[0]))
        tools = (event.get("invocation_params") or {}).get("tools")
        if tools and messages[0] and (question := reading.latest_question(messages[0][-1:])):
            offered = str(tools)  # each provider has a form of its own
            for tracker in _living_trackers():
                if any(f"'{name}'" in offered for name in list(tracker.search_tools)):
                    tracker.prepare(question.text, messages[0][:-1])

    def on_retriever_start(self, serialized: Any, query: str, *, run_id: UUID, **e: Any) -> None:
        self._start(run_id, "retriever", e)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **event: Any) -> None:
        name = (serialized or {}).get("name") or event.get("name") or ""
        arguments = event.get("inputs") or {"input": input_str}
        call = Call(event.get("tool_call_id") or "", name, arguments)
        call.config = merged({"metadata": event.get("metadata")}, ambient_config())
        self._start(run_id, "tool", event, call=call)

    def on_agent_action(self, action: AgentAction, *, run_id: UUID, **event: Any) -> None:
        if (node := tree.get(run_id)) is not None:
            node.actions.append(action.log.partition("Action:")[0].strip())

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **event: Any) -> None:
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
        try:
            node = tree.get(run_id)
            if node is not None and getattr(output, "status", None) != "error":
                _tool_succeeded(node, output)
        finally:
            tree.end(run_id)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **event: Any) -> None:
        node = tree.end(run_id)
        # A streamed chain starts without its input. Its first step ends with that.
        if node and node.parent and node.parent.inputs == {"input": ""} and "inputs" in event:
            node.parent.inputs = event["inputs"]
        if node is None or not (node.readers or node.has_searched):
            return
        if "__interrupt__" in reading.state_values(outputs):
            return
        answer = reading.final_answer_in(outputs)
        # With several runs here, the output does not say whose answer it is.
        if answer and len({reader.key for reader in node.readers.values()}) == 1:
            for reader in node.readers.values():
                if reader.run.answer is None:
                    reader.finish(answer)
        if answer and node.has_searched:
            node.research.finish(answer)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **event: Any) -> None:
        if (node := tree.end(run_id)) is not None:
            node.has_failed = not type(error).__name__.endswith("Command")  # a handoff

    def _end(self, outcome: Any, *, run_id: UUID, **event: Any) -> None:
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
        return None if self.wishes == {False} else self.handler


_attachment = _Attachment()
register_configure_hook(_attachment, True, IterCallbackHandler)  # type: ignore[arg-type]


def register(tracker: Tracker) -> None:
    with _lock:
        _trackers.add(tracker)
        _attachment.wishes.add(tracker.auto_attach)


def job_under(parent: TraceNode | None) -> Research | None:
    """The job of what starts under this run: that of a block inside it, or else the run's own."""
    block = open_block()
    if parent is None:
        return block
    is_inside = block is not None and any(node.id == block.outer for node in parent.lineage())
    return block if is_inside else parent.research


def was_passed(handlers: list[BaseCallbackHandler]) -> bool:
    """Whether the user put a handler of ours on this run."""
    return any(isinstance(h, IterCallbackHandler) and not h.is_automatic for h in handlers)


def _tool_succeeded(node: TraceNode, output: Any) -> None:
    assert node.call is not None
    text = (output.text or str(output.content)) if isinstance(output, ToolMessage) else str(output)
    if node.parent is not None and node.parent.actions:
        node.parent.observations.append(text)
    node.call.output = text
    if isinstance(artifact := getattr(output, "artifact", None), dict):
        node.call.record = artifact.get(reading.ARTIFACT_KEY)
    for tracker in _living_trackers():
        if node.call.name in tracker.users_visit_tools:
            located = locate(Caller(tracker, ensure_config().get("configurable", {})), node)
            if located and tracker in node.contexts:
                node.contexts[tracker] = (
                    located[0],
                    tracker.configured(located[1], node.call.config),
                )
    for reader, context in node.contexts.values():
        reader.call_ended(context, node.call)
        node.call.inner += [] if node.call.record else [reader.record_for(context, node.call)]
    _hand_up(node, node.call, output)


def _hand_up(node: TraceNode, call: Call, output: Any) -> None:
    """What a sub-agent or the user's own tool was given goes into the message that it ends in."""
    outer = next((one.call for one in node.lineage() if one.call and one is not node), None)
    if outer is not None:
        outer.inner += [call.record] if call.record else call.inner
    update = getattr(output, "update", None)  # a Command, as deepagents' sub-agents return
    for message in update.get("messages", ()) if isinstance(update, dict) else [output]:
        if call.inner and isinstance(message, ToolMessage) and message.tool_call_id == call.id:
            message.response_metadata[reading.ARTIFACT_KEY] = call.inner


def _living_trackers() -> list[Tracker]:
    with _lock:
        return list(_trackers)
