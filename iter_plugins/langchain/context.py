"""From a call's config to its context: the session, run or job that it is in, and its filters."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from langchain_core.runnables.config import RunnableConfig, ensure_config, var_child_runnable_config

from iter_plugins.core.errors import FilterError
from iter_plugins.core.filters import all_of
from iter_plugins.history.context import CallContext
from iter_plugins.history.jobs import Research, open_block, research_block, step_in_block
from iter_plugins.history.reader import Tracker, TranscriptReader
from iter_plugins.history.transcript import Call, rival_calls
from iter_plugins.langchain.configs import ambient_config, filter_from, refuse_removed_key, run_of
from iter_plugins.langchain.handler import job_under, was_passed
from iter_plugins.langchain.locate import Caller, Located, callers_of, locate, remember_context
from iter_plugins.langchain.tree import TraceNode, tree
from iter_plugins.search.lookup import lookup_within
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.session import Session

NO_RUN = (
    "No agent run could be found for a search, so it used no history. Pass the config on where "
    "it runs in another thread, import iter_plugins.langchain before the agent starts, and pass "
    "IterCallbackHandler() if auto_attach is off. Outside LangChain, use a research() block."
)
"""The warning for a search that seems to be an agent's, but whose run was not found."""
_NOT_WATCHED = (
    "With auto_attach=False, a filter function cannot tell whether its config's run has ended. "
    "Pass IterCallbackHandler() in the run's callbacks."
)
"""The error for a filter function in a run that no handler of ours follows."""


def research(question: str | None = None) -> AbstractContextManager[Research]:
    """Return a `with` block whose searches, by any sub-agent and retriever, are one job.

    Args:
        question: The user's question. It is needed where no graph or chain encloses the searches.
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
    """Yield the context of a search or visit, and the reader of its run.

    The reader is None in a session, and where no run is found, which may give a warning. `manager`
    holds the call's callbacks, and `passed` is its config. `query` is set for a search. Inside the
    block, a wrapped retriever inherits the call's config.

    Raises `FilterError` if the retriever's filter function cannot trust the config.
    """
    node = tree.get(manager.parent_run_id)
    rivals = _rivals(node, manager, query, in_our_tool)
    is_watched = tracker.auto_attach or was_passed(manager.handlers)
    if pipeline.access.functions and manager.parent_run_id and not is_watched:
        raise FilterError(_NOT_WATCHED)
    from_config = filter_from(pipeline.access, passed, rivals)
    config = ensure_config(passed)  # type: ignore[arg-type]
    configurable = {**ensure_config()["configurable"], **config["configurable"]}
    rule = all_of(pipeline.access.filter, from_config)
    reader: TranscriptReader | None = None
    context: CallContext | None = None
    if session := Session.enclosing(pipeline):
        context = session.next_call()
    elif not rivals:
        caller = Caller(tracker, configurable, query or "", in_our_tool, rule)
        if located := _place_in_job(caller, node, is_watched):
            reader, context = located
    if context is None and query is not None and _seems_to_be_in_an_agent(node, manager):
        pipeline.warn_once(NO_RUN)
    context = Session.for_framework(pipeline, context or CallContext())
    context = replace(context, from_config=from_config)
    if reader is not None:
        remember_context(tracker, node, context)
        reader.research.add_source(pipeline.source.name, lookup_within(pipeline, context))
    token = var_child_runnable_config.set(_child_config(config, configurable, manager))
    try:
        yield context, reader
    finally:
        var_child_runnable_config.reset(token)


def ambient_context(pipeline: Pipeline) -> CallContext:
    """Return the context for a session that starts here, with the current config's filter.

    If that config gives no filter, the session may get one later, with each call in its block.
    """
    refuse_removed_key(ambient_config())
    try:
        return CallContext(from_config=filter_from(pipeline.access, {}))
    except FilterError:
        return CallContext()


def _place_in_job(caller: Caller, node: TraceNode | None, is_watched: bool) -> Located | None:
    """Return the call's place in a LangChain run or, failing that, in the open `research` block.

    With neither, it returns None.
    """
    job = job_under(node)
    if node and is_watched and job is node.research and (located := locate(caller, node)):
        return located
    if job is not None and job is open_block():
        reader = caller.tracker.reader_in_block(job, caller.rule)
        return reader, reader.context_of_step(step_in_block())
    return None


def _child_config(
    config: RunnableConfig, configurable: dict[str, Any], manager: Any
) -> RunnableConfig:
    """Return the config for a wrapped retriever, which may read its own settings from it.

    Its callbacks have it traced under our run.
    """
    child: RunnableConfig = {
        "configurable": configurable,
        "metadata": config["metadata"],
        "tags": config["tags"],
    }
    if hasattr(manager, "get_child"):
        child["callbacks"] = manager.get_child()
    return child


def _rivals(
    node: TraceNode | None, manager: Any, query: str | None, in_our_tool: bool
) -> list[Call]:
    """Return the running tool calls of other runs that this search may really be for."""
    callers = callers_of(node) if node else []
    calls = [caller.call for caller in callers if caller.call]
    # Our tool always holds its own query. The calls around it tell whom it serves.
    our_calls = calls[:1] if in_our_tool else []
    outer_calls = calls[1:] if in_our_tool else calls
    has_unknown_parent = bool(manager.parent_run_id) and node is None
    if query is None or not (outer_calls or has_unknown_parent):
        return []
    running = [call for call in tree.running_calls() if call not in our_calls]
    return rival_calls(query, outer_calls, running)


def _seems_to_be_in_an_agent(node: TraceNode | None, manager: Any) -> bool:
    """Return whether a search whose run was not found probably has one, and merits a warning."""
    if node is not None:
        return any(above.kind in ("chain", "graph node") for above in node.lineage())
    is_in_pool = threading.current_thread().name.startswith("ThreadPoolExecutor")
    return bool(manager.parent_run_id) or (is_in_pool and tree.has_open_chains())
