"""From a call's config to its context: the session or agent run that it is in, and its filters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from langchain_core.callbacks import BaseCallbackManager, BaseRunManager
from langchain_core.runnables.config import ensure_config, var_child_runnable_config

from iter_plugins.core.errors import FilterError
from iter_plugins.history.context import CallContext
from iter_plugins.history.reader import Tracker, TranscriptReader
from iter_plugins.history.transcript import Call, rival_calls
from iter_plugins.langchain.configs import ambient_config, filter_from, refuse_removed_key
from iter_plugins.langchain.handler import was_passed
from iter_plugins.langchain.locate import callers_of, locate, remember_context
from iter_plugins.langchain.tree import tree
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.session import Session

_NO_RUN = (
    "A tool searched, but no agent run could be found for it, so the search used no history. "
    "Pass the tool's config on to the retriever when it runs in another thread, pass "
    "IterCallbackHandler() if auto_attach is off, or use `with retriever.session(question):`."
)


_NOT_WATCHED = (
    "With auto_attach=False, a filter function cannot tell whether its config's run has ended. "
    "Pass IterCallbackHandler() in the run's callbacks."
)


@contextmanager
def call_context(
    pipeline: Pipeline,
    tracker: Tracker,
    manager: BaseRunManager | BaseCallbackManager,
    passed: Mapping[str, Any],
    query: str | None = None,
    *,
    in_our_tool: bool = False,
) -> Iterator[tuple[CallContext, TranscriptReader | None]]:
    """The context, with its reader if it is an agent's.

    `passed` is the config that the call was given. `query` is set for a search.
    """
    caller = tree.get(manager.parent_run_id)
    own_calls = [node.call for node in callers_of(caller) if node.call] if caller else []
    rivals: list[Call] = []
    # Our tool always holds its own query. The calls around it tell whom it serves.
    ours, outer_calls = own_calls[:in_our_tool], own_calls[in_our_tool:]
    if query is not None and (outer_calls or (manager.parent_run_id and not caller)):
        running = [call for call in tree.running_calls() if call not in ours]
        rivals = rival_calls(query, outer_calls, running)
    is_watched = tracker.auto_attach or was_passed(manager.handlers)
    if pipeline.access.functions and manager.parent_run_id and not is_watched:
        raise FilterError(_NOT_WATCHED)
    from_config = filter_from(pipeline.access, passed, rivals)
    ambient, given = ensure_config(), ensure_config(passed)  # type: ignore[arg-type]
    configurable = {**ambient["configurable"], **given["configurable"]}
    session = Session.enclosing(pipeline)
    reader = None
    context = session.next_call() if session else None
    if not session and caller and not rivals and is_watched:
        located = locate(tracker, caller, configurable, None if in_our_tool else query)
        reader, context = located or (None, None)
    if context is None:
        context = CallContext()
        if "lc_tool_call_id" in manager.metadata or any(call.id for call in own_calls[:1]):
            pipeline.warn_once(_NO_RUN)
    context = replace(Session.for_framework(pipeline, context), from_config=from_config)
    if reader is not None:
        remember_context(tracker, caller, context)
    # A wrapped retriever may read its own settings from the config.
    outer = var_child_runnable_config.set(
        {"configurable": configurable, "metadata": given["metadata"], "tags": given["tags"]}
    )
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
