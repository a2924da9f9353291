"""From the active span to a call's context: its session or agent run, and its filters."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from llama_index.core.instrumentation.span import active_span_id
from llama_index_instrumentation.dispatcher import active_instrument_tags

from iter_plugins.core.errors import FilterError
from iter_plugins.core.filters import Filter, all_of
from iter_plugins.history.context import CallContext
from iter_plugins.history.jobs import Research, open_block, research_block, step_in_block
from iter_plugins.history.reader import Tracker
from iter_plugins.history.transcript import Call, rival_calls
from iter_plugins.llama_index.handler import OpenSpan, enclosing_step, running_calls, spans
from iter_plugins.search.access import REMOVED_KEY, REMOVED_KEY_ERROR, Access
from iter_plugins.search.lookup import lookup_within
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.session import Session

NO_RUN = (
    "No agent run could be found for a search, so it used no history. Start threads with "
    "asyncio.to_thread, import iter_plugins.llama_index before the agent starts, and add "
    "IterSpanHandler() if auto_attach is off. Outside a workflow, use `with research(question):`."
)


def research(question: str | None = None) -> AbstractContextManager[Research]:
    """A `with` block whose searches, by any sub-agent and retriever, are one job.

    Args:
        question: The user's. Needed where no agent, workflow or engine encloses the searches.
    """
    return research_block(question, active_span_id.get())


def call_context(pipeline: Pipeline, tracker: Tracker, query: str | None = None) -> CallContext:
    """`query` is set for a search."""
    span = _active_span()
    rivals: list[Call] = []
    if query is not None and not span.own_model_call and (span.call or _step_has_ended()):
        rivals = rival_calls(query, [span.call] if span.call else [], running_calls())
    from_config = _filter_from_tags(pipeline.access, rivals)
    rule = all_of(pipeline.access.filter, from_config)
    block = open_block()
    reader, context = None, None
    if session := Session.enclosing(pipeline):
        context = session.next_call()
    elif block is not None and not (span.scope and span.scope.research is block):
        reader = tracker.reader_in_block(block, rule)
        context = reader.context_of_step(step_in_block())
    elif span.scope is not None and not rivals and span.scope.is_serving(span.call):
        reader = span.scope.reader(tracker, rule, query or "")
        context = span.scope.context(reader, span.call, span.step, query)
        context = replace(context, stands_alone=span.own_model_call)
    is_in_pool = threading.current_thread().name.startswith("ThreadPoolExecutor")
    is_in_agent = span.scope or "llamaindex.run_id" in active_instrument_tags.get()
    if context is None and (is_in_agent or (is_in_pool and spans)):
        pipeline.warn_once(NO_RUN)
    context = Session.for_framework(pipeline, context or CallContext())
    context = replace(context, from_config=from_config)
    if reader is not None:
        reader.research.add_source(pipeline.source.name, lookup_within(pipeline, context))
    return context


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
