"""Reading a call's config for the retriever's filter function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config

from iter_plugins.core.errors import FilterError
from iter_plugins.core.filters import Filter
from iter_plugins.history.transcript import Call
from iter_plugins.langchain.tree import tree
from iter_plugins.search.access import REMOVED_KEY, REMOVED_KEY_ERROR, Access

Config = Mapping[str, Any]


def ambient_config() -> Config:
    """Return the config of the chain or tool that the caller is in, or {} outside any."""
    return var_child_runnable_config.get() or {}


def run_of(config: Config) -> UUID | None:
    """Return the id of the run that handed the config down, or None if it was written by hand."""
    return getattr(config.get("callbacks"), "parent_run_id", None)


def refuse_removed_key(*configs: Config) -> None:
    """Raise `FilterError` if a config holds `iter_filter`, which is no longer read."""
    for config in configs:
        places = (config, config.get("configurable") or {}, config.get("metadata") or {})
        if any(REMOVED_KEY in place for place in places):
            raise FilterError(REMOVED_KEY_ERROR)


def filter_from(access: Access, passed: Config, rivals: Sequence[Call] = ()) -> Filter | None:
    """Return what the retriever's filter function makes of the call's config, or None without one.

    `rivals` are the tool calls of other runs that the search may really be for.

    Raises `FilterError` if a config holds `iter_filter`, or if the filter is in doubt, as when the
    config's run has ended.
    """
    ambient = ambient_config()
    refuse_removed_key(passed, ambient)
    if not access.functions:
        return None
    if not passed:
        passed = ambient
    access.check_is_live(tree.has_ended(run_of(passed)))
    # What a worker has inherited from another run must not fill the gaps of its job's config.
    if tree.has_ended(run_of(ambient)) or not _is_within(passed, ambient):
        ambient = {}
    return access.from_config(merged(ambient, passed), *(call.config for call in rivals))


def merged(outer: Config, inner: Config) -> dict[str, Any]:
    """Return the two configs as one, in which the inner one wins.

    `configurable` and `metadata` are merged by key, over the metadata of the inner's callbacks.
    """
    config = {"tags": [], **outer, **inner}
    for name in ("configurable", "metadata"):
        config[name] = {**(outer.get(name) or {}), **(inner.get(name) or {})}
    # Classic chains hand down only their callbacks, which carry the metadata.
    inherited = getattr(inner.get("callbacks"), "inheritable_metadata", {})
    config["metadata"] = inherited | config["metadata"]
    return config


def _is_within(inner: Config, outer: Config) -> bool:
    """Return whether `inner` was written by hand, or comes from the run of `outer` or below it."""
    if run_of(inner) in (None, run_of(outer)):
        return True
    node = tree.get(run_of(inner))
    return node is not None and any(above.id == run_of(outer) for above in node.lineage())
