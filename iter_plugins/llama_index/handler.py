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
from typing import Any, NamedTuple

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
from llama_index.core.workflow import Event, Workflow
from llama_index_instrumentation import get_dispatcher
from llama_index_instrumentation.dispatcher import active_instrument_tags

from iter_plugins.core.limits import MAX_OPEN_RUNS
from iter_plugins.history.answers import answer_among
from iter_plugins.history.jobs import open_block
from iter_plugins.history.reader import Tracker
from iter_plugins.history.records import Step
from iter_plugins.history.transcript import Call
from iter_plugins.llama_index.scopes import Scope
from iter_plugins.search.access import REMOVED_KEY
from iter_plugins.tools.toolset import name_of


@dataclass(frozen=True)
class OpenSpan:
    """What a span is part of. It inherits this from its parent."""

    scope: Scope | None = None
    """The agent, workflow or engine run that it is in."""
    call: Call | None = None
    """The agent's tool call that it is in."""
    own_model_call: bool = False
    """Whether it is under an engine, whose hits go to a model that has seen no earlier ones."""
    owner: str = ""
    """The id of the span whose end is the scope's end."""
    step: Step | None = None
    """The step that it is in, in a workflow that is no agent."""
    failure: threading.Event | None = None
    """The event that is set if that step fails."""
    has_removed_key: bool = False
    """Whether the tags here or further up hold `iter_filter`."""


class EnclosingStep(NamedTuple):
    """A workflow step's span, and the tags that it started with."""

    span_id: str
    tags: Mapping[str, Any]


spans: OrderedDict[str, OpenSpan] = OrderedDict()
"""The tracked open spans by id, in the order in which they are dropped past `MAX_OPEN_RUNS`."""
enclosing_step: ContextVar[EnclosingStep | None] = ContextVar("iter_plugins_step", default=None)
"""The workflow step in which this task was started."""
_calls: dict[str, Call] = {}
"""The tool calls that are running, by the id of their span."""
_trackers: weakref.WeakSet[Tracker] = weakref.WeakSet()
"""The trackers of all retrievers that are still alive."""
_wishes: set[bool] = set()
"""The values of `auto_attach` that retrievers have been built with."""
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
        """Track a span that is part of an agent, a workflow or an engine. LlamaIndex calls this.

        An agent's step also updates its run's history. Past `MAX_OPEN_RUNS`, a span is forgotten.
        """
        if id_ in spans:  # a second handler reports the same span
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
            enclosing_step.set(EnclosingStep(id_, tags))
            if span.scope and span.scope.inputs is not None and span.owner == parent_span_id:
                span = _as_step(span, id_, bound_args.arguments["ev"], span.scope)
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
        """Forget a span. LlamaIndex calls this.

        If it ends a run, the run's other spans are forgotten too, and its answer is recorded.
        """
        with _lock:
            span = _forget(id_)
            if span and span.step and span.scope and isinstance(result, Event):
                span.scope.returned.append(result)
            if span is None or span.scope is None or span.owner != id_:
                return
            left_open = [span_id for span_id, other in spans.items() if other.scope is span.scope]
            for span_id in left_open:
                _forget(span_id)
        if answer := _answer_in(result):
            span.scope.finish(answer)

    def prepare_to_drop_span(
        self, id_: str, bound_args: Any, instance: Any = None, err: Any = None, **kwargs: Any
    ) -> None:
        """Forget a span that raised, and mark its step as failed. LlamaIndex calls this."""
        span = spans.get(id_)
        if span and span.failure and span.step and span.step.branch == id_:
            span.failure.set()
        self.prepare_to_exit_span(id_, bound_args)


def register(tracker: Tracker) -> None:
    """Have the handlers follow runs for this retriever's tracker, for as long as it lives.

    The automatic handler stays attached unless every retriever has `auto_attach=False`.
    """
    with _lock:
        _trackers.add(tracker)
        _wishes.add(tracker.auto_attach)
        dispatcher = get_dispatcher()
        others = [handler for handler in dispatcher.span_handlers if handler is not _automatic]
        wanted = others if _wishes == {False} else [*others, _automatic]
        if len(wanted) != len(dispatcher.span_handlers):
            dispatcher.span_handlers = wanted


_automatic = IterSpanHandler()
# It cannot wait for a retriever, which many workflows build inside a step.
get_dispatcher().add_span_handler(_automatic)


def _answer_in(result: Any) -> str | None:
    """Return the text of a run's answer. A cancelled or streaming run has none."""
    answer = getattr(result, "result", result)
    answer = getattr(answer, "response", answer)
    answer = getattr(answer, "content", answer)
    if isinstance(answer, Mapping):
        answer = answer_among(answer)
    return answer if isinstance(answer, str) else None


def _as_step(span: OpenSpan, span_id: str, event: object, scope: Scope) -> OpenSpan:
    """Return the span as a step of its workflow.

    Steps for sent events of one class count as parallel. One for a returned event stands alone.
    """
    follows_a_step = any(event is returned for returned in scope.returned)
    failure = threading.Event()
    step = Step(span_id if follows_a_step else type(event).__qualname__, span_id, failure.is_set)
    return replace(span, step=step, failure=failure)


def running_calls() -> list[Call]:
    """Return the tool calls that are running, in all agents of the process."""
    with _lock:
        return list(_calls.values())


def _living_trackers() -> list[Tracker]:
    with _lock:
        return list(_trackers)


def _forget(span_id: str) -> OpenSpan | None:
    """Stop tracking a span, and return it if it was tracked."""
    _calls.pop(span_id, None)
    return spans.pop(span_id, None)


def _span_of(span_id: str, instance: Any, arguments: Any, parent: OpenSpan) -> OpenSpan:
    """Return what a new span is part of. For an agent's step, also tell its scope what happens."""
    is_run = isinstance(instance, Workflow) and ".run-" in span_id
    if is_run or isinstance(instance, BaseQueryEngine | BaseChatEngine):
        return _span_of_run(span_id, instance, arguments, parent, is_engine=not is_run)
    if parent.scope is not None and parent.scope.is_agent and parent.call is None:
        event = arguments.get("ev")
        if "ctx" in arguments and isinstance(event, _AGENT_EVENTS):
            with suppress(RuntimeError):  # a store that has to be waited for gives no history
                parent.scope.take_over(arguments["ctx"])
        return replace(parent, call=_agent_step(event, parent.scope))
    return parent


def _span_of_run(
    span_id: str, instance: Any, arguments: Any, parent: OpenSpan, *, is_engine: bool
) -> OpenSpan:
    """Return the span of an agent's, a workflow's or an engine's run, mostly with a new scope.

    The scope around it is kept by an engine, and by a workflow inside a tool call or an engine.
    """
    is_agent = not is_engine and isinstance(instance, BaseWorkflowAgent | AgentWorkflow)
    block = open_block()
    above = parent.scope if parent.scope and block in (None, parent.scope.research) else None
    if above and not is_agent and (parent.call or parent.own_model_call or is_engine):
        return replace(parent, own_model_call=parent.own_model_call or is_engine)
    scope = _agent_scope(instance, parent) if is_agent else _scope_of(instance, arguments)
    scope.above = above
    if above:
        scope.research = above.research
    elif block:
        scope.research = block
    return OpenSpan(
        scope, own_model_call=is_engine, owner=span_id, has_removed_key=parent.has_removed_key
    )


def _agent_scope(agent: Any, parent: OpenSpan) -> Scope:
    """Return a new scope for an agent's run."""
    names = list(map(name_of, getattr(agent, "tools", None) or ()))
    return Scope(is_agent=True, tool_names=names, outer=parent.call)


def _agent_step(event: object, scope: Scope) -> Call | None:
    """Tell the scope of an agent's event. Return the tool call that the step runs, if any.

    The result of a user's own visit tool is placed in each retriever's run, which this may start.
    """
    if isinstance(event, AgentInput):
        scope.model_is_asked(event)
        if not scope.replies:
            _prepare_question(scope)
    elif isinstance(event, AgentOutput):
        scope.model_replied(event)
    elif isinstance(event, ToolCall):
        return scope.tool_started(event)
    elif isinstance(event, ToolCallResult) and (call := scope.call_answered_by(event)):
        for tracker in _living_trackers():
            if call.name in tracker.users_visit_tools:
                scope.context(scope.reader(tracker, None, ""), call, None, None)
        scope.tool_ended(call, event)
    return None


def _prepare_question(scope: Scope) -> None:
    """Start encoding the agent's question for each retriever whose search tool the agent has."""
    for tracker in _living_trackers():
        if not tracker.search_tools.keys().isdisjoint(scope.tool_names):
            tracker.prepare(scope.question, scope.earlier())


def _scope_of(instance: Any, arguments: Any) -> Scope:
    """Return a new scope for a workflow's or an engine's run.

    An engine's question is its first text argument. A workflow's is in its start event.
    """
    inputs = None
    question = ""
    if isinstance(instance, Workflow):
        event = arguments.get("start_event")
        inputs = dict(getattr(event, "__dict__", {}))
        if hasattr(event, "items"):  # the fields that its class does not declare
            inputs.update(event.items())
    else:
        given = [getattr(value, "query_str", value) for value in arguments.values()]
        question = next((value for value in given if isinstance(value, str)), "")

    def messages() -> list[ChatMessage]:
        fields = inputs or arguments
        earlier = fields.get("chat_history") or fields.get("messages")
        if not earlier and isinstance(instance, BaseChatEngine):
            earlier = instance.chat_history
        listed = earlier if isinstance(earlier, list) else []
        said = [message for message in listed if isinstance(message, ChatMessage)]
        return [*said, ChatMessage(scope.question)] if scope.question else said

    scope = Scope(question, messages, inputs=inputs)
    return scope
