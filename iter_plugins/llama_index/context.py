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
from iter_plugins.history.reader import Tracker, TranscriptReader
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
"""The warning for a search that seems to be an agent's, but whose run was not found."""


def research(question: str | None = None) -> AbstractContextManager[Research]:
    """Return a `with` block whose searches, by any sub-agent and retriever, are one job.

    Args:
        question: The user's question. It is needed where no agent, workflow or engine encloses the
            searches.
    """
    return research_block(question, active_span_id.get())


def call_context(pipeline: Pipeline, tracker: Tracker, query: str | None = None) -> CallContext:
    """Return the context of a search or visit in the active span. `query` is set for a search.

    Its run is the enclosing session's, `research` block's or scope's, and is started if it is new.
    Without one it has no history, which may give a warning.

    Raises `FilterError` if the tags hold `iter_filter`, or if the filter made of them is in doubt.
    """
    span = _active_span()
    rivals = _rivals(span, query)
    from_config = _filter_from_tags(pipeline.access, rivals)
    rule = all_of(pipeline.access.filter, from_config)
    block = open_block()
    reader: TranscriptReader | None = None
    context: CallContext | None = None
    if session := Session.enclosing(pipeline):
        context = session.next_call()
    elif block is not None and not (span.scope and span.scope.research is block):
        reader = tracker.reader_in_block(block, rule)
        context = reader.context_of_step(step_in_block())
    elif span.scope is not None and not rivals and span.scope.is_serving(span.call):
        reader = span.scope.reader(tracker, rule, query or "")
        context = span.scope.context(reader, span.call, span.step, query)
        context = replace(context, stands_alone=span.own_model_call)
    if context is None and _seems_to_be_in_an_agent(span):
        pipeline.warn_once(NO_RUN)
    context = Session.for_framework(pipeline, context or CallContext())
    context = replace(context, from_config=from_config)
    if reader is not None:
        reader.research.add_source(pipeline.source.name, lookup_within(pipeline, context))
    return context


def ambient_context(pipeline: Pipeline) -> CallContext:
    """Return the context for a session that starts here, with the current tags' filter.

    If those tags give no filter, the session may get one later, with each call in its block.
    """
    _refuse_removed_key()
    try:
        return CallContext(from_config=_filter_from_tags(pipeline.access, []))
    except FilterError:
        return CallContext()


def _rivals(span: OpenSpan, query: str | None) -> list[Call]:
    """Return the running tool calls of other runs that this search may really be for."""
    if query is None or span.own_model_call or not (span.call or _step_has_ended()):
        return []
    own_calls = [span.call] if span.call else []
    return rival_calls(query, own_calls, running_calls())


def _seems_to_be_in_an_agent(span: OpenSpan) -> bool:
    """Return whether a search whose run was not found probably has one, and merits a warning."""
    if span.scope or "llamaindex.run_id" in active_instrument_tags.get():
        return True
    is_in_pool = threading.current_thread().name.startswith("ThreadPoolExecutor")
    return is_in_pool and bool(spans)


def _filter_from_tags(access: Access, rivals: Sequence[Call]) -> Filter | None:
    """Return what the retriever's filter function makes of the active tags, or None without one.

    Raises `FilterError` if they hold `iter_filter`, or may be those of another run or an ended one.
    """
    _refuse_removed_key()
    tags = active_instrument_tags.get()
    step = enclosing_step.get()
    if step is not None and step.tags != tags:  # the worker has set them for this job
        return access.from_config(tags)
    if access.functions and step is None and "llamaindex.run_id" in tags:
        raise FilterError(
            "With auto_attach=False, a filter function cannot tell whether the run of its tags "
            "has ended. Add IterSpanHandler() to the dispatcher."
        )
    access.check_is_live(_step_has_ended())
    return access.from_config(tags, *(call.config for call in rivals))


def _refuse_removed_key() -> None:
    """Raise `FilterError` if the tags here or above hold `iter_filter`, which is no longer read."""
    if REMOVED_KEY in active_instrument_tags.get() or _active_span().has_removed_key:
        raise FilterError(REMOVED_KEY_ERROR)


def _active_span() -> OpenSpan:
    """Return what is known of the active span, which is nothing if it is not tracked."""
    return spans.get(active_span_id.get() or "", OpenSpan())


def offered_tools() -> Sequence[str]:
    """Return the names of the calling agent's tools, or none outside a tracked agent."""
    scope = _active_span().scope
    return scope.tool_names if scope else ()


def _step_has_ended() -> bool:
    """Return whether this task has outlived the workflow step that started it."""
    step = enclosing_step.get()
    return step is not None and step.span_id not in spans
