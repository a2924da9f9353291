"""From a call's config to its context: the session, run or job that it is in, and its filters."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from langchain_core.runnables.config import ensure_config, var_child_runnable_config

from iter_plugins.core.errors import FilterError
from iter_plugins.core.filters import all_of
from iter_plugins.history.context import CallContext
from iter_plugins.history.jobs import Research, open_block, research_block, step_in_block
from iter_plugins.history.reader import Tracker, TranscriptReader
from iter_plugins.history.transcript import Call, rival_calls
from iter_plugins.langchain.configs import ambient_config, filter_from, refuse_removed_key, run_of
from iter_plugins.langchain.handler import job_under, was_passed
from iter_plugins.langchain.locate import Caller, callers_of, locate, remember_context
from iter_plugins.langchain.tree import TraceNode, tree
from iter_plugins.search.lookup import lookup_within
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.session import Session

NO_RUN = (
    "No agent run could be found for a search, so it used no history. Pass the config on where "
    "it runs in another thread, import iter_plugins.langchain before the agent starts, and pass "
    "IterCallbackHandler() if auto_attach is off. Outside LangChain, use a research() block."
)
_NOT_WATCHED = (
    "With auto_attach=False, a filter function cannot tell whether its config's run has ended. "
    "Pass IterCallbackHandler() in the run's callbacks."
)


def research(question: str | None = None) -> AbstractContextManager[Research]:
    """A `with` block whose searches, by any sub-agent and retriever, are one job.

    Args:
        question: The user's. Needed where no graph or chain encloses the searches.
    """
    return research_block(question, run_of(ambient_config()))


@contextmanager
def call_context(
    pipeline: Pipeline,
    tracker: Tracker,
    manager: Any,
    passed: Mapping[str, Any],
    query: str | None = None,
    *,
    in_our_tool: bool = False,
) -> Iterator[tuple[CallContext, TranscriptReader | None]]:
    """The context, with its reader if it is in a run.

    `manager` holds the call's callbacks, and `passed` is its config. `query` is set for a search.
    """
    node = tree.get(manager.parent_run_id)
    rivals = _rivals(node, manager, query, in_our_tool)
    is_watched = tracker.auto_attach or was_passed(manager.handlers)
    if pipeline.access.functions and manager.parent_run_id and not is_watched:
        raise FilterError(_NOT_WATCHED)
    from_config = filter_from(pipeline.access, passed, rivals)
    given = ensure_config(passed)  # type: ignore[arg-type]
    configurable = {**ensure_config()["configurable"], **given["configurable"]}
    rule = all_of(pipeline.access.filter, from_config)
    reader, context = None, None
    if session := Session.enclosing(pipeline):
        context = session.next_call()
    elif not rivals:
        job = job_under(node)
        if node and is_watched and job is node.research:
            caller = Caller(tracker, configurable, query or "", in_our_tool, rule)
            reader, context = locate(caller, node) or (None, None)
        if context is None and job is not None and job is open_block():
            reader = tracker.reader_in_block(job, rule)
            context = reader.context_of_step(step_in_block())
    if context is None and query is not None and _seems_to_be_in_an_agent(node, manager):
        pipeline.warn_once(NO_RUN)
    context = Session.for_framework(pipeline, context or CallContext())
    context = replace(context, from_config=from_config)
    if reader is not None:
        remember_context(tracker, node, context)
        reader.research.add_source(pipeline.source.name, lookup_within(pipeline, context))
    # A wrapped retriever may read its own settings from the config, and is traced under ours.
    inner: Any = {
        "configurable": configurable,
        "metadata": given["metadata"],
        "tags": given["tags"],
    }
    if hasattr(manager, "get_child"):
        inner["callbacks"] = manager.get_child()
    outer = var_child_runnable_config.set(inner)
    try:
        yield context, reader
    finally:
        var_child_runnable_config.reset(outer)


def ambient_context(pipeline: Pipeline) -> CallContext:
    """For a session that starts here. It may get its config later, with each call in its block."""
    refuse_removed_key(ambient_config())
    try:
        return CallContext(from_config=filter_from(pipeline.access, {}))
    except FilterError:
        return CallContext()


def _rivals(
    node: TraceNode | None, manager: Any, query: str | None, in_our_tool: bool
) -> list[Call]:
    calls = [one.call for one in callers_of(node) if one.call] if node else []
    # Our tool always holds its own query. The calls around it tell whom it serves.
    ours, outer_calls = (calls[:1], calls[1:]) if in_our_tool else ([], calls)
    if query is None or not (outer_calls or (manager.parent_run_id and not node)):
        return []
    return rival_calls(query, outer_calls, [c for c in tree.running_calls() if c not in ours])


def _seems_to_be_in_an_agent(node: TraceNode | None, manager: Any) -> bool:
    if node is not None:
        return any(one.kind in ("chain", "graph node") for one in node.lineage())
    is_in_pool = threading.current_thread().name.startswith("ThreadPoolExecutor")
    return bool(manager.parent_run_id) or (is_in_pool and tree.has_open_chains())
