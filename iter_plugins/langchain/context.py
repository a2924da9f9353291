"""From a call's config to its context: the session or agent run that it is in, and its filters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

from langchain_core.callbacks import BaseCallbackManager, BaseRunManager
from langchain_core.runnables.config import ensure_config, var_child_runnable_config

from iter_plugins.core.filters import all_of
from iter_plugins.history.context import CallContext, InheritedFilter
from iter_plugins.history.reader import Tracker, TranscriptReader
from iter_plugins.history.transcript import rival_calls
from iter_plugins.langchain.handler import was_passed
from iter_plugins.langchain.locate import callers_of, locate
from iter_plugins.langchain.run_filters import filters_at, inherit_filters
from iter_plugins.langchain.tree import TraceNode, tree
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.session import Session

_NO_RUN = (
    "A tool searched, but no agent run could be found for it, so the search used no history. "
    "Pass the tool's config on to the retriever when it runs in another thread, pass "
    "IterCallbackHandler() if auto_attach is off, or use `with retriever.session(question):`."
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
    rivals = []
    # Our tool always holds its own query. The calls around it tell whom it serves.
    ours, outer_calls = own_calls[:in_our_tool], own_calls[in_our_tool:]
    if query is not None and (outer_calls or (manager.parent_run_id and not caller)):
        running = [call for call in tree.running_calls() if call not in ours]
        rivals = rival_calls(query, tracker, outer_calls, running)
    node = tree.get_even_if_ended(getattr(manager, "run_id", manager.parent_run_id))
    own_filter = all_of(*node.filters) if node and rivals else None
    of_rivals = [rule for call in rivals if (rule := all_of(*call.filters)) != own_filter]
    by_hand, inherited = filters_at(node, passed, has_rivals=bool(of_rivals))
    inherited += [InheritedFilter(rule, lambda: True) for rule in of_rivals]

    ambient, given = ensure_config(), ensure_config(passed)  # type: ignore[arg-type]
    configurable = {**ambient["configurable"], **given["configurable"]}
    session, of_sessions = Session.enclosing(pipeline)
    reader, context = None, session.next_call() if session else None
    if (
        not session
        and caller
        and not rivals
        and (tracker.auto_attach or was_passed(manager.handlers))
    ):
        reader, context = locate(tracker, caller, configurable, None if in_our_tool else query) or (
            None,
            None,
        )
    if context is None:
        context = CallContext()
        if "lc_tool_call_id" in manager.metadata or any(call.id for call in own_calls[:1]):
            pipeline.warn_once(_NO_RUN)
    # A wrapped retriever may read its own settings from the config.
    outer = var_child_runnable_config.set(
        {"configurable": configurable, "metadata": given["metadata"], "tags": given["tags"]}
    )
    try:
        yield context.within(by_hand, *inherited, *of_sessions), reader
    finally:
        var_child_runnable_config.reset(outer)


def ambient_context() -> CallContext:
    """The filters of the chain or tool that the caller is in."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    node = TraceNode(uuid4(), None, "chain")
    inherit_filters(node, getattr(callbacks, "parent_run_id", None))
    return CallContext().within(None, *filters_at(node, {})[1])
