"""Copies of LangChain's retrievers that give more results, or carry further settings."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda, RunnableSequence
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.config import merge_configs
from langchain_core.runnables.configurable import DynamicRunnable
from langchain_core.runnables.fallbacks import RunnableWithFallbacks
from langchain_core.tools import BaseTool
from langchain_core.vectorstores import VectorStore

from iter_plugins.langchain.store_filters import narrowed
from iter_plugins.sources.functions import SIZE_NAMES, is_search_engine, refuse_undelivered
from iter_plugins.sources.narrowing import Narrowing
from iter_plugins.sources.nested import is_nested, nested_changes, nested_size

# Where composites keep their members. By name, as most live in optional packages.
_MEMBERS = ("retrievers", "base_retriever", "retriever")
_DEPENDENT = ("fetch_k", "num_candidates", "numCandidates")
_MOST_DEPENDENT = 10_000
Settings = Mapping[str, Any]


def size_of(runnable: Any, config: RunnableConfig | None = None) -> int | None:
    """How many results it gives at most, as the user has set it up."""
    if isinstance(runnable, DynamicRunnable):
        return size_of(*runnable.prepare(config))
    if isinstance(runnable, RunnableBindingBase):
        inner = size_of(runnable.bound, merge_configs(runnable.config, config))
        return size_in(runnable.kwargs) or inner
    if members := members_of(runnable):
        sizes = [size_of(member, config) for member in members]
        total = None if None in sizes else sum(filter(None, sizes))
        kept = getattr(getattr(runnable, "base_compressor", None), "top_n", None)
        return kept or (sizes[0] if isinstance(runnable, RunnableWithFallbacks) else total)
    if _has_store(runnable) and not _size_field(runnable):
        return size_in(runnable.search_kwargs) or 4
    return size_in(_own_fields(runnable)) or size_in(_parameters(runnable)) or nested_size(runnable)


def size_in(settings: Settings) -> int | None:
    return next((settings[name] for name in SIZE_NAMES if type(settings.get(name)) is int), None)


def can_widen(runnable: Any) -> bool:
    return any(
        _has_store(leaf) or _size_field(leaf) or _size_parameter(leaf) or is_nested(leaf)
        for leaf in leaves_of(runnable)
    )


def is_configurable(runnable: Any) -> bool:
    return isinstance(runnable, DynamicRunnable) or any(map(is_configurable, members_of(runnable)))


def names_filter(runnable: Any) -> bool:
    return not members_of(runnable) and "filter" in _parameters(runnable)


def is_metered(runnable: Any) -> bool:
    """Anything but a store or a search engine. A compressor pays for each document too."""
    if hasattr(runnable, "base_compressor"):
        return True
    if members := members_of(runnable):
        return any(map(is_metered, members))
    return not (_has_store(runnable) or is_search_engine(runnable))


def leaves_of(runnable: Any) -> Iterator[Any]:
    for member in (members := members_of(runnable)):
        yield from leaves_of(member)
    if not members:
        yield runnable


def members_of(runnable: Any) -> list[Any]:
    if isinstance(runnable, DynamicRunnable):
        return [runnable.default]
    if isinstance(runnable, RunnableBindingBase):
        return [runnable.bound]
    if isinstance(runnable, RunnableWithFallbacks):
        return list(runnable.runnables)
    if isinstance(runnable, RunnableSequence):
        return [step for step in runnable.steps if _searches(step)][:1]
    held = getattr(runnable, _members_field(runnable), [])
    return list(held) if isinstance(held, list) else [held]


def adjusted(
    runnable: Any,
    factor: float,
    settings: Settings,
    config: RunnableConfig,
    narrowing: Narrowing | None = None,
) -> Any:
    """With `factor` times its results. A setting that would not reach the search is refused."""
    if isinstance(runnable, DynamicRunnable):
        prepared, config = runnable.prepare(config)
        wider = adjusted(prepared, factor, settings, config, narrowing)
        return wider.with_config(configurable=config.get("configurable", {}))
    if isinstance(runnable, RunnableBindingBase):
        # As in a plain call, what it has bound reaches only a retriever that takes arguments.
        bound, config = runnable.bound, merge_configs(runnable.config, config)
        kwargs = {k: v for k, v in runnable.kwargs.items() if k not in (*settings, *SIZE_NAMES)}
        if own := size_in(runnable.kwargs):
            factor *= own / (size_of(bound, config) or own)
        settings = {name: kwargs.pop(name) for name in _DEPENDENT if name in kwargs} | {**settings}
        changes = {"bound": adjusted(bound, factor, settings, config, narrowing), "kwargs": kwargs}
        return runnable.model_copy(update=changes)
    if not (members := members_of(runnable)):
        leaf = _adjusted_leaf(runnable, factor, settings)
        return narrowed(leaf, narrowing) if narrowing else leaf
    wider = [adjusted(member, factor, settings, config, narrowing) for member in members]
    if isinstance(runnable, RunnableWithFallbacks):
        return runnable.model_copy(update={"runnable": wider[0], "fallbacks": wider[1:]})
    if isinstance(runnable, RunnableSequence):
        return RunnableSequence(*(wider[0] if s is members[0] else s for s in runnable.steps))
    field = _members_field(runnable)
    changes = {field: wider if isinstance(getattr(runnable, field), list) else wider[0]}
    if top_n := getattr(compressor := getattr(runnable, "base_compressor", None), "top_n", None):
        changes["base_compressor"] = _with(compressor, {"top_n": _times(top_n, factor)})
    return runnable.model_copy(update=changes)


def _adjusted_leaf(leaf: Any, factor: float, settings: Settings) -> Any:
    own, rest, changes = size_of(leaf), dict(settings), nested_changes(leaf, factor)
    size = _times(own or 10, factor) if factor != 1 else None
    if size and (field := _size_field(leaf)):
        changes[field], size = size, None
    if _has_store(leaf):
        kwargs = leaf.search_kwargs | rest | ({"k": size} if size else {})
        if factor > 1:
            kwargs |= _dependent(leaf, kwargs, own or 4, factor)
        return _with(leaf, changes | {"search_kwargs": kwargs})
    if size and (parameter := _size_parameter(leaf)):
        rest[parameter] = size
    parameters = _parameters(leaf)
    changes |= {name: rest.pop(name) for name in list(rest) if name in _own_fields(leaf)}
    if "search_kwargs" in _own_fields(leaf) and "**" not in parameters:
        changes["search_kwargs"] = (leaf.search_kwargs or {}) | {
            n: rest.pop(n) for n in list(rest) if n not in parameters
        }
    if "**" not in parameters:
        refuse_undelivered(leaf.get_name(), rest.keys() - parameters.keys())
    if isinstance(leaf, BaseTool):  # or its errors would come back as text
        changes |= {"handle_tool_error": False, "handle_validation_error": False}
    leaf = _with(leaf, changes)
    if isinstance(leaf, BaseTool) and rest:
        return RunnableLambda(lambda text: tool_call(leaf, text, rest)) | leaf
    return leaf.bind(**rest) if rest else leaf


def tool_call(tool: BaseTool, text: str, settings: Settings) -> dict[str, Any]:
    """A tool gives its artifact, which holds its documents, only to a whole tool call."""
    arguments = {next(iter(tool.args)): text, **settings}
    if tool.response_format != "content_and_artifact":
        return arguments
    return {"type": "tool_call", "id": "wrap", "name": tool.name, "args": arguments}


def _dependent(retriever: Any, kwargs: Settings, own: int, factor: float) -> dict[str, int]:
    """Settings that must stay above k, which a store may set by default."""
    store = retriever.vectorstore
    search = (
        store.max_marginal_relevance_search
        if getattr(retriever, "search_type", None) == "mmr"
        else store.similarity_search
    )
    known = {**_defaults(search), **kwargs}
    wider = {name: _times(max(known[name], own), factor) for name in _DEPENDENT if known.get(name)}
    size = _times(own, factor)
    return {
        name: max(known[name], min(value, 4 * size, _MOST_DEPENDENT))
        for name, value in wider.items()
    }


def _searches(runnable: Any) -> bool:
    return any(isinstance(leaf, BaseRetriever | BaseTool) for leaf in leaves_of(runnable))


def _has_store(runnable: Any) -> bool:
    fields = _own_fields(runnable)
    return isinstance(fields.get("vectorstore"), VectorStore) and "search_kwargs" in fields


def _members_field(runnable: Any) -> str:
    fields = _own_fields(runnable) if isinstance(runnable, BaseRetriever) else {}
    return next((name for name in _MEMBERS if isinstance(fields.get(name), Runnable | list)), "")


def _size_field(runnable: Any) -> str | None:
    return next((name for name in SIZE_NAMES if name in _own_fields(runnable)), None)


def _size_parameter(runnable: Any) -> str | None:
    return next((name for name in SIZE_NAMES if name in _parameters(runnable)), None)


def _own_fields(runnable: Any) -> Settings:
    return vars(runnable) if isinstance(runnable, BaseRetriever | BaseTool) else {}


def _parameters(runnable: Any) -> dict[str, Any]:
    """What a call may pass beside the query, with the defaults. "**" stands for anything."""
    if isinstance(runnable, BaseTool):
        return {name: schema.get("default") for name, schema in list(runnable.args.items())[1:]}
    if isinstance(runnable, BaseRetriever):
        return _defaults(runnable._get_relevant_documents)
    function = getattr(runnable, "func", None) or getattr(runnable, "afunc", None)
    return _defaults(function) if function else {}


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return {
        "**" if one.kind is one.VAR_KEYWORD else one.name: None
        if one.default is one.empty
        else one.default
        for one in parameters
    }


def _with(model: Any, changes: Settings) -> Any:
    """A copy, as other threads use the user's own."""
    if hasattr(model, "model_copy"):
        return model.model_copy(update=changes)
    vars(model := copy.copy(model)).update(changes)
    return model


def _times(size: int, factor: float) -> int:
    return max(1, math.ceil(size * factor - 1e-9))
