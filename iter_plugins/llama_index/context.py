"""From the active span to a call's context: its session or agent run, and its filters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llama_index.core.instrumentation.span import active_span_id
from llama_index_instrumentation.dispatcher import active_instrument_tags

from iter_plugins.core.filters import all_of
from iter_plugins.history.context import CallContext, InheritedFilter, Seen
from iter_plugins.history.reader import Tracker
from iter_plugins.history.transcript import FILTER_KEY, Call, rival_calls
from iter_plugins.llama_index.handler import OpenSpan, enclosing_step, running_calls, spans
from iter_plugins.llama_index.nodes import filter_of
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.session import Session

_NO_RUN = (
    "A workflow searched, but no agent run could be found for it, so the search used no history. "
    "Start threads with asyncio.to_thread, add IterSpanHandler() if auto_attach is off, or use "
    "`with retriever.session(question):`."
)


def call_context(pipeline: Pipeline, tracker: Tracker, query: str | None = None) -> CallContext:
    """`query` is set for a search."""
    span, rivals = spans.get(active_span_id.get() or "", OpenSpan()), []
    if query is not None and not span.own_model_call and (span.call or _step_has_ended()):
        rivals = rival_calls(query, tracker, [span.call] if span.call else [], running_calls())
    session, of_sessions = Session.enclosing(pipeline)
    context = session.next_call() if session else None
    if context is None and not rivals:
        context = _in_run(span, tracker, query)
    if context is None and (span.scope or "llamaindex.run_id" in active_instrument_tags.get()):
        pipeline.warn_once(_NO_RUN)
    return (context or CallContext()).within(None, *inherited_filters(rivals), *of_sessions)


def inherited_filters(rivals: Sequence[Call] = ()) -> list[InheritedFilter]:
    """Those of the tags and spans around the caller, and of calls that it may really be serving."""
    span = spans.get(active_span_id.get() or "", OpenSpan())
    step_id, of_step = enclosing_step.get() or (None, ())
    specs = [*of_step, *span.filters, active_instrument_tags.get().get(FILTER_KEY)]
    own = all_of(*map(filter_of, specs))
    of_rivals = [rule for call in rivals if (rule := all_of(*call.filters)) != own]

    def inheriting(spec: Any) -> InheritedFilter:
        def is_doubtful() -> bool:
            # Tags that differ from the step's were set for this job, whoever's it is.
            is_from_step = spec in of_step or not of_step
            return is_from_step and bool(of_rivals or (step_id and step_id not in spans))

        return InheritedFilter(all_of(filter_of(spec)), is_doubtful)

    return [*map(inheriting, specs), *(InheritedFilter(rule, lambda: True) for rule in of_rivals)]


def offered_tools() -> Sequence[str]:
    """The names of the calling agent's tools."""
    scope = spans.get(active_span_id.get() or "", OpenSpan()).scope
    return scope.tool_names if scope else ()


def _step_has_ended() -> bool:
    step = enclosing_step.get()
    return step is not None and step[0] not in spans


def _in_run(span: OpenSpan, tracker: Tracker, query: str | None) -> CallContext | None:
    scope, call = span.scope, span.call
    if scope is None or (scope.is_agent and call is None):
        return None
    if call is not None and not scope.is_current(call):  # a task has outlived its tool call
        return None
    context = scope.context(tracker, call, query)
    return replace(context, seen=Seen()) if span.own_model_call else context
