"""From the active span to a call's context: its session or agent run, and its filters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from llama_index.core.instrumentation.span import active_span_id
from llama_index_instrumentation.dispatcher import active_instrument_tags

from iter_plugins.core.errors import FilterError
from iter_plugins.core.filters import Filter
from iter_plugins.history.context import CallContext, Seen
from iter_plugins.history.reader import Tracker
from iter_plugins.history.transcript import Call, rival_calls
from iter_plugins.llama_index.handler import OpenSpan, enclosing_step, running_calls, spans
from iter_plugins.search.access import REMOVED_KEY, REMOVED_KEY_ERROR, Access
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.session import Session

_NO_RUN = (
    "A workflow searched, but no agent run could be found for it, so the search used no history. "
    "Start threads with asyncio.to_thread, add IterSpanHandler() if auto_attach is off, or use "
    "`with retriever.session(question):`."
)


def call_context(pipeline: Pipeline, tracker: Tracker, query: str | None = None) -> CallContext:
    """`query` is set for a search."""
    span = _active_span()
    rivals: list[Call] = []
    if query is not None and not span.own_model_call and (span.call or _step_has_ended()):
        rivals = rival_calls(query, [span.call] if span.call else [], running_calls())
    from_config = _filter_from_tags(pipeline.access, rivals)
    session = Session.enclosing(pipeline)
    context = session.next_call() if session else None
    if context is None and not rivals:
        context = _in_run(span, tracker, query)
    if context is None and (span.scope or "llamaindex.run_id" in active_instrument_tags.get()):
        pipeline.warn_once(_NO_RUN)
    context = Session.for_framework(pipeline, context or CallContext())
    return replace(context, from_config=from_config)


def ambient_context(pipeline: Pipeline) -> CallContext:
    """For a session that starts here. It may get its tags later, with each call in its block."""
    _refuse_removed_key()
    try:
        return CallContext(from_config=_filter_from_tags(pipeline.access, []))
    except FilterError:
        return CallContext()


def _filter_from_tags(access: Access, rivals: Sequence[Call]) -> Filter | None:
    _refuse_removed_key()
    tags = active_instrument_tags.get()
    step = enclosing_step.get()
    if step is not None and step[1] != tags:  # the worker has set them for this job
        return access.from_config(tags)
    if access.functions and step is None and "llamaindex.run_id" in tags:
        raise FilterError(
            "With auto_attach=False, a filter function cannot tell whether the run of its tags "
            "has ended. Add IterSpanHandler() to the dispatcher."
        )
    access.check_is_live(_step_has_ended())
    return access.from_config(tags, *(call.config for call in rivals))


def _refuse_removed_key() -> None:
    if REMOVED_KEY in active_instrument_tags.get() or _active_span().has_removed_key:
        raise FilterError(REMOVED_KEY_ERROR)


def _active_span() -> OpenSpan:
    return spans.get(active_span_id.get() or "", OpenSpan())


def offered_tools() -> Sequence[str]:
    """The names of the calling agent's tools."""
    scope = _active_span().scope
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
