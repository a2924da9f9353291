"""The span handler that watches LlamaIndex's runs."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from llama_index.core.agent.workflow import (
    AgentInput,
    AgentOutput,
    AgentWorkflow,
    BaseWorkflowAgent,
    ToolCall,
    ToolCallResult,
)
from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.chat_engine.types import BaseChatEngine
from llama_index.core.instrumentation.span import BaseSpan
from llama_index.core.instrumentation.span_handlers import BaseSpanHandler
from llama_index.core.workflow import Workflow
from llama_index_instrumentation import get_dispatcher
from llama_index_instrumentation.dispatcher import active_instrument_tags

from iter_plugins.core.limits import MAX_OPEN_RUNS
from iter_plugins.history.reader import Tracker
from iter_plugins.history.transcript import QUESTION_FIELDS, Call
from iter_plugins.llama_index.scopes import Scope
from iter_plugins.search.access import REMOVED_KEY
from iter_plugins.tools.toolset import name_of


@dataclass(frozen=True)
class OpenSpan:
    """What a span is part of. It inherits this from its parent."""

    scope: Scope | None = None
    call: Call | None = None
    own_model_call: bool = False
    """Under an engine, hits go to a model that has seen no earlier ones."""
    owner: str = ""
    """The span whose end is the scope's end."""
    has_removed_key: bool = False
    """Whether the tags here or further up hold `iter_filter`."""


spans: OrderedDict[str, OpenSpan] = OrderedDict()
enclosing_step: ContextVar[tuple[str, Mapping[str, Any]] | None] = ContextVar(
    "iter_plugins_step", default=None
)
"""The span and the tags of the workflow step in which this task was started."""
_calls: dict[str, Call] = {}
_trackers: weakref.WeakSet[Tracker] = weakref.WeakSet()
_lock = threading.RLock()
_AGENT_EVENTS = (AgentInput, AgentOutput, ToolCall, ToolCallResult)


class IterSpanHandler(BaseSpanHandler[BaseSpan]):
    """Lets retrievers built with `auto_attach=False` follow runs: add it to the root dispatcher.

    LlamaIndex drops a handler's exceptions, so it cannot break a run.
    """

    def new_span(
        self,
        id_: str,
        bound_args: inspect.BoundArguments,
        instance: Any = None,
        parent_span_id: str | None = None,
        tags: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not _trackers or id_ in spans:  # a second handler reports the same span
            return
        parent = spans.get(parent_span_id or "", OpenSpan())
        tags = active_instrument_tags.get()
        if REMOVED_KEY in tags:
            parent = replace(parent, has_removed_key=True)
        span = _span_of(id_, instance, bound_args.arguments, parent)
        is_step = "ev" in bound_args.arguments and ".run-" in (parent_span_id or "")
        if span.scope is None and not span.has_removed_key and not is_step:
            return
        if is_step:  # each runs in a task of its own, so this does not leak out of it
            enclosing_step.set((id_, tags))
        with _lock:
            spans[id_] = span
            if span.call is not None and span.call is not parent.call:
                span.call.config = tags
                _calls[id_] = span.call
            if span.owner in spans:
                spans.move_to_end(span.owner)
            if len(spans) > MAX_OPEN_RUNS:
                _forget(next(iter(spans)))

    def prepare_to_exit_span(
        self, id_: str, bound_args: Any, instance: Any = None, result: Any = None, **kwargs: Any
    ) -> None:
        with _lock:
            span = _forget(id_)
            if span is None or span.scope is None or span.owner != id_:
                return
            for left in [key for key, other in spans.items() if other.scope is span.scope]:
                _forget(left)
        answer = getattr(result, "result", result)
        answer = getattr(answer, "response", answer)
        answer = getattr(answer, "content", answer)
        if answer and isinstance(answer, str):  # a cancelled or streaming run has none
            span.scope.finish(answer)

    def prepare_to_drop_span(
        self, id_: str, bound_args: Any, instance: Any = None, err: Any = None, **kwargs: Any
    ) -> None:
        self.prepare_to_exit_span(id_, bound_args)


def register(tracker: Tracker) -> None:
    """Follow runs for as long as this retriever lives. LlamaIndex cannot detach a handler again."""
    with _lock:
        _trackers.add(tracker)
        dispatcher = get_dispatcher()
        is_attached = any(isinstance(one, IterSpanHandler) for one in dispatcher.span_handlers)
        if tracker.auto_attach and not is_attached:
            dispatcher.add_span_handler(IterSpanHandler())


def running_calls() -> list[Call]:
    with _lock:
        return list(_calls.values())


def _living_trackers() -> list[Tracker]:
    with _lock:
        return list(_trackers)


def _forget(span_id: str) -> OpenSpan | None:
    _calls.pop(span_id, None)
    return spans.pop(span_id, None)


def _span_of(span_id: str, instance: Any, arguments: Any, parent: OpenSpan) -> OpenSpan:
    is_run = isinstance(instance, Workflow) and ".run-" in span_id
    if is_run and isinstance(instance, BaseWorkflowAgent | AgentWorkflow):
        names = list(map(name_of, getattr(instance, "tools", None) or ()))
        return OpenSpan(
            Scope(is_agent=True, tool_names=names, outer=parent.call),
            owner=span_id,
            has_removed_key=parent.has_removed_key,
        )
    if is_run or isinstance(instance, BaseQueryEngine | BaseChatEngine):
        if parent.scope is not None:
            return replace(parent, own_model_call=True)
        scope = _scope_of(instance, arguments)
        if scope.question:
            return OpenSpan(
                scope, own_model_call=True, owner=span_id, has_removed_key=parent.has_removed_key
            )
    elif parent.scope is not None and parent.scope.is_agent and parent.call is None:
        if "ctx" in arguments and isinstance(arguments.get("ev"), _AGENT_EVENTS):
            with suppress(RuntimeError):  # a store that has to be waited for gives no history
                parent.scope.take_over(arguments["ctx"])
        return replace(parent, call=_agent_step(arguments.get("ev"), parent.scope))
    return parent


def _agent_step(event: object, scope: Scope) -> Call | None:
    """Tell the scope what happens. Returns the tool call that the step runs, if it runs one."""
    if isinstance(event, AgentInput):
        scope.model_is_asked(event)
        for tracker in () if scope.replies else _living_trackers():
            if not tracker.search_tools.keys().isdisjoint(scope.tool_names):
                tracker.prepare(scope.question, scope.earlier())
    elif isinstance(event, AgentOutput):
        scope.model_replied(event)
    elif isinstance(event, ToolCall):
        return scope.tool_started(event)
    elif isinstance(event, ToolCallResult) and (call := scope.call_answered_by(event)):
        for tracker in _living_trackers():
            if call.name in tracker.users_visit_tools:
                scope.context(tracker, call, None)
        scope.tool_ended(call, event)
    return None


def _scope_of(instance: Any, arguments: Any) -> Scope:
    """An engine's question is its first argument; a workflow's is in its start event."""
    if isinstance(instance, Workflow):
        given = [getattr(arguments.get("start_event"), name, None) for name in QUESTION_FIELDS]
    else:
        given = [getattr(value, "query_str", value) for value in arguments.values()]
    question = next((value for value in given if isinstance(value, str)), "")

    def messages() -> list[ChatMessage]:
        earlier = arguments.get("chat_history") or getattr(
            arguments.get("start_event"), "chat_history", None
        )
        if not earlier and isinstance(instance, BaseChatEngine):
            earlier = instance.chat_history
        said = (
            [one for one in earlier if isinstance(one, ChatMessage)]
            if isinstance(earlier, list)
            else []
        )
        return [*said, ChatMessage(question)]

    return Scope(question, messages)
