"""Keeping `iter_filter` with its run, where LangChain drops or replaces the config."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config

from iter_plugins.core.filters import FilterSpec, all_of
from iter_plugins.core.limits import MAX_OPEN_RUNS
from iter_plugins.history.context import InheritedFilter
from iter_plugins.history.transcript import FILTER_KEY
from iter_plugins.langchain.tree import Specs, TraceNode, tree

_by_reply: OrderedDict[tuple[str, str], Specs] = OrderedDict()


def filters_in(config: Mapping[str, Any]) -> Specs:
    places = (config, config.get("configurable") or {}, config.get("metadata") or {})
    return _joined(place.get(FILTER_KEY) for place in places)


def inherit_filters(node: TraceNode, parent_id: UUID | None) -> None:
    """Give a starting node its parent's filters, and those of the config that is in force."""
    ambient = var_child_runnable_config.get() or {}
    in_force = filters_in(ambient)
    host = tree.get_even_if_ended(getattr(ambient.get("callbacks"), "parent_run_id", None))
    parent = tree.get_even_if_ended(parent_id)
    filters, stale = (parent.filters, parent.doubtful_filters) if parent else ((), ())
    if host is None:
        filters += in_force
    elif parent is None or _are_related(parent, host):  # else a worker was handed a run's config
        if host.is_open:
            host.filters = _joined(host.filters, in_force)
        filters += host.filters + in_force
        # A node that its parent's end has closed is still at work, for its own filter.
        has_finished = not host.is_open and host.doubtful_filters == host.filters
        stale += host.doubtful_filters + (in_force if has_finished else ())
    node.filters = _joined(filters, filters_in(node.metadata))
    node.doubtful_filters = _joined(stale)


def filters_at(
    node: TraceNode | None, passed: Mapping[str, Any], *, has_rivals: bool = False
) -> tuple[FilterSpec, list[InheritedFilter]]:
    """The filter that a call was given by hand, and those that it inherits.

    `has_rivals` says that the call may be for another run than the one its config names.
    """
    # LangChain hands a config down together with its callbacks; one without was written by hand.
    by_hand = not hasattr(passed.get("callbacks"), "parent_run_id")
    inherited = node.filters if node else filters_in(var_child_runnable_config.get() or {})

    def inheriting(spec: Any) -> InheritedFilter:
        def is_doubtful() -> bool:
            return has_rivals or bool(node and any(spec is s for s in node.doubtful_filters))

        return InheritedFilter(all_of(spec), is_doubtful)

    specs = inherited if by_hand else _joined(inherited, filters_in(passed))
    return all_of(*filters_in(passed)) if by_hand else None, list(map(inheriting, specs))


def remember_for_resume(thread: object, reply_id: str, filters: Specs) -> None:
    """A checkpoint keeps no config. Before its first search, only this process knows the filter."""
    with tree.lock:
        # By thread too, as a model cache gives two conversations the same reply.
        _by_reply[str(thread), reply_id] = filters
        if len(_by_reply) > MAX_OPEN_RUNS:
            _by_reply.popitem(last=False)


def remembered(thread: object, reply_ids: Iterable[str]) -> list[Any]:
    return [spec for one in reply_ids for spec in _by_reply.get((str(thread), one), ())]


def _are_related(one: TraceNode, other: TraceNode) -> bool:
    return any(n.id == other.id for n in one.lineage()) or one in other.lineage()


def _joined(*groups: Iterable[Any]) -> Specs:
    return tuple(
        {id(spec): spec for group in groups for spec in group if spec not in (None, {})}.values()
    )
