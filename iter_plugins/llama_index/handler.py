"""The span handler that watches LlamaIndex's runs."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections import OrderedDict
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
from llama_index.core.instrumentation.span import BaseSpan, active_span_id
from llama_index.core.instrumentation.span_handlers import BaseSpanHandler
from llama_index.core.workflow import Workflow
from llama_index_instrumentation import get_dispatcher
from llama_index_instrumentation.dispatcher import active_instrument_tags

from iter_plugins.core.agents import Follower
from iter_plugins.core.limits import MAX_OPEN_RUNS
from iter_plugins.core.run import Place
from iter_plugins.core.seen import Seen
from iter_plugins.history.transcript import QUESTION_FIELDS, QUESTION_KEY, Call, belongs_elsewhere
from iter_plugins.llama_index.scopes import QuestionOf, Scope


@dataclass(frozen=True)
class Where:
    """What a span is part of. It inherits this from its parent."""

    scope: Scope
    call: Call | None = None
    own_model_call: bool = False
    """Under an engine, hits go to a model that has seen no earlier ones."""
    owner: str = ""
    """The span whose end is the scope's end."""


@dataclass(eq=False)
class Locator:
    """One retriever's way from the active span to its place in a run's history."""

    follower: Follower
    question_of: QuestionOf | None = None

    def __post_init__(self) -> None:
        with _lock:
            _locators.add(self)

    def locate(self, query: str | None = None) -> Place | None:
        where = spans.get(active_span_id.get() or "")
        if where is None or (where.scope.is_agent and where.call is None):
            return None
        if where.call is not None and where.scope.call(where.call.id) is not where.call:
            return None  # a task that has outlived its tool call
        if query and where.call and not where.own_model_call:
            with _lock:
                running = [other.call for other in spans.values() if other.call]
            if belongs_elsewhere(query, [where.call], running):
                return None
        place = self.place(where, query)
        return replace(place, seen=Seen()) if where.own_model_call else place

    def place(self, where: Where, query: str | None = None) -> Place:
        def question() -> str:
            if chosen := active_instrument_tags.get().get(QUESTION_KEY):
                return str(chosen)
            scope = where.scope
            return self.question_of(scope.messages()) if self.question_of else scope.question

        return where.scope.place(self.follower, question, where.call, query)


spans: OrderedDict[str, Where] = OrderedDict()
_locators: weakref.WeakSet[Locator] = weakref.WeakSet()
_lock = threading.RLock()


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
        if not _locators or id_ in spans:  # a second handler reports the same span
            return
        parent = spans.get(parent_span_id or "")
        where = _where(id_, instance, bound_args.arguments, parent)
        if where is not None:
            with _lock:
                spans[id_] = where
                if where.owner in spans:
                    spans.move_to_end(where.owner)
                if len(spans) > MAX_OPEN_RUNS:
                    spans.popitem(last=False)

    def prepare_to_exit_span(
        self, id_: str, bound_args: Any, instance: Any = None, result: Any = None, **kwargs: Any
    ) -> None:
        with _lock:
            where = spans.pop(id_, None)
            if where is None or where.owner != id_:
                return
            for left in [span for span, other in spans.items() if other.scope is where.scope]:
                del spans[left]
        answer = getattr(result, "result", result)
        answer = getattr(answer, "response", answer)
        answer = getattr(answer, "content", answer)
        if answer and isinstance(answer, str):  # a cancelled or streaming run has none
            where.scope.finish(answer)

    def prepare_to_drop_span(
        self, id_: str, bound_args: Any, instance: Any = None, err: Any = None, **kwargs: Any
    ) -> None:
        self.prepare_to_exit_span(id_, bound_args)


def attach() -> None:
    """Reach every run of the process. LlamaIndex cannot detach the handler again."""
    with _lock:
        dispatcher = get_dispatcher()
        if not any(isinstance(handler, IterSpanHandler) for handler in dispatcher.span_handlers):
            dispatcher.add_span_handler(IterSpanHandler())


def _where(span: str, instance: Any, arguments: Any, parent: Where | None) -> Where | None:
    is_run = isinstance(instance, Workflow) and ".run-" in span
    if is_run and isinstance(instance, BaseWorkflowAgent | AgentWorkflow):
        return Where(Scope(is_agent=True), owner=span)
    if is_run or isinstance(instance, BaseQueryEngine | BaseChatEngine):
        if parent is not None:
            return replace(parent, own_model_call=True)
        scope = _scope_of(instance, arguments)
        return Where(scope, own_model_call=True, owner=span) if scope.question else None
    if parent is not None and parent.scope.is_agent and parent.call is None:
        return _agent_step(arguments.get("ev"), parent)
    return parent


def _agent_step(event: object, where: Where) -> Where:
    scope = where.scope
    if isinstance(event, AgentInput):
        scope.model_is_asked(event)
    elif isinstance(event, AgentOutput):
        scope.model_replied(event)
    elif isinstance(event, ToolCall):
        return replace(where, call=scope.call(event.tool_id))
    elif isinstance(event, ToolCallResult) and (call := scope.call(event.tool_id)):
        with _lock:
            locators = list(_locators)
        for locator in locators:
            if call.name in locator.follower.users_visit_tools:
                locator.place(replace(where, call=call))
        scope.tool_ended(event)
    return where


def _scope_of(instance: Any, arguments: Any) -> Scope:
    """An engine's question is its first argument; a workflow's is in its start event."""
    if isinstance(instance, Workflow):
        given = [getattr(arguments.get("start_event"), name, None) for name in QUESTION_FIELDS]
    else:
        given = [getattr(value, "query_str", value) for value in arguments.values()]
    question = next((value for value in given if isinstance(value, str)), "")

    def messages() -> list[ChatMessage]:
        earlier = instance.chat_history if isinstance(instance, BaseChatEngine) else []
        return [*earlier, ChatMessage(question)]

    return Scope(question, messages)
