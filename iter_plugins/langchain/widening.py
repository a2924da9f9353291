"""Copies of LangChain's retrievers that give more results, or carry further settings."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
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

Settings = Mapping[str, Any]

ASSUMED_SIZE = 10
"""The number of results that is assumed of a runnable whose own number is unknown."""
_DEFAULT_STORE_SIZE = 4
"""The number of results that LangChain's vector stores give where no k is set."""
_MEMBERS = ("retrievers", "base_retriever", "retriever")
"""The fields in which composites keep their members. Most composites live in optional packages."""
_DEPENDENT = ("fetch_k", "num_candidates", "numCandidates")
"""The settings for a number of candidates, which must stay above k."""
_MOST_DEPENDENT = 10_000
"""The most candidates that such a setting is raised to."""
_MOST_CANDIDATES_PER_RESULT = 4
"""Nor is it raised beyond so many candidates for each result."""
_ANY_NAME = "**"
"""Stands for `**kwargs` among the names of a function's parameters."""


def size_of(runnable: Any, config: RunnableConfig | None = None) -> int | None:
    """Return the most results that the runnable gives as the user set it up, or None if unknown."""
    if isinstance(runnable, DynamicRunnable):
        return size_of(*runnable.prepare(config))
    if isinstance(runnable, RunnableBindingBase):
        inner = size_of(runnable.bound, merge_configs(runnable.config, config))
        return size_in(runnable.kwargs) or inner
    if members := members_of(runnable):
        sizes = [size_of(member, config) for member in members]
        if kept := _compressor_size(runnable):
            return kept
        if isinstance(runnable, RunnableWithFallbacks):
            return sizes[0]
        return None if None in sizes else sum(filter(None, sizes))
    if _has_store(runnable) and not _size_field(runnable):
        return size_in(runnable.search_kwargs) or _DEFAULT_STORE_SIZE
    return size_in(_own_fields(runnable)) or size_in(_parameters(runnable)) or nested_size(runnable)


def size_in(settings: Settings) -> int | None:
    """Return the number of results that the settings name, such as `k` or `top_k`, or None."""
    return next((settings[name] for name in SIZE_NAMES if type(settings.get(name)) is int), None)


def can_widen(runnable: Any) -> bool:
    """Return whether any search in the runnable can be asked for more results."""
    return any(
        _has_store(leaf) or _size_field(leaf) or _size_parameter(leaf) or is_nested(leaf)
        for leaf in leaves_of(runnable)
    )


def is_configurable(runnable: Any) -> bool:
    """Return whether a run's config can change the runnable or one of its members."""
    return isinstance(runnable, DynamicRunnable) or any(map(is_configurable, members_of(runnable)))


def names_filter(runnable: Any) -> bool:
    """Return whether the runnable is a single search with a `filter` parameter of its own."""
    return not members_of(runnable) and "filter" in _parameters(runnable)


def is_metered(runnable: Any) -> bool:
    """Return whether results may cost money, as in all but a vector store or a search engine.

    A compressor pays for each document too.
    """
    if hasattr(runnable, "base_compressor"):
        return True
    if members := members_of(runnable):
        return any(map(is_metered, members))
    return not (_has_store(runnable) or is_search_engine(runnable))


def leaves_of(runnable: Any) -> Iterator[Any]:
    """Yield the innermost members of a composite, or the runnable itself if it has none."""
    members = members_of(runnable)
    for member in members:
        yield from leaves_of(member)
    if not members:
        yield runnable


def members_of(runnable: Any) -> list[Any]:
    """Return the runnables that this one passes the query to. A sequence has at most one.

    A configurable runnable gives its default, whatever a config would choose.
    """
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
    """Return a copy that gives `factor` times the results, with the settings and the narrowing.

    Raises:
        InputError: If a setting would not reach the search.
    """
    if isinstance(runnable, DynamicRunnable):
        prepared, config = runnable.prepare(config)
        wider = adjusted(prepared, factor, settings, config, narrowing)
        return wider.with_config(configurable=config.get("configurable", {}))
    if isinstance(runnable, RunnableBindingBase):
        return _adjusted_binding(runnable, factor, settings, config, narrowing)
    members = members_of(runnable)
    if not members:
        leaf = _adjusted_leaf(runnable, factor, settings)
        return narrowed(leaf, narrowing) if narrowing else leaf
    wider = [adjusted(member, factor, settings, config, narrowing) for member in members]
    if isinstance(runnable, RunnableWithFallbacks):
        return runnable.model_copy(update={"runnable": wider[0], "fallbacks": wider[1:]})
    if isinstance(runnable, RunnableSequence):
        steps = [wider[0] if step is members[0] else step for step in runnable.steps]
        return RunnableSequence(*steps)
    field = _members_field(runnable)
    changes = {field: wider if isinstance(getattr(runnable, field), list) else wider[0]}
    if top_n := _compressor_size(runnable):
        compressor = runnable.base_compressor
        changes["base_compressor"] = _copy_with(compressor, {"top_n": _scaled(top_n, factor)})
    return runnable.model_copy(update=changes)


def _adjusted_binding(
    binding: RunnableBindingBase[Any, Any],
    factor: float,
    settings: Settings,
    config: RunnableConfig,
    narrowing: Narrowing | None,
) -> Any:
    """Return an adjusted copy of a binding, whose bound sizes move to the runnable inside it."""
    # As in a plain call, what it has bound reaches only a retriever that takes arguments.
    config = merge_configs(binding.config, config)
    replaced = (*settings, *SIZE_NAMES)
    kwargs = {name: value for name, value in binding.kwargs.items() if name not in replaced}
    if bound_size := size_in(binding.kwargs):
        factor *= bound_size / (size_of(binding.bound, config) or bound_size)
    dependent = _take(kwargs, _DEPENDENT)
    inner = adjusted(binding.bound, factor, {**dependent, **settings}, config, narrowing)
    return binding.model_copy(update={"bound": inner, "kwargs": kwargs})


def _adjusted_leaf(leaf: Any, factor: float, settings: Settings) -> Any:
    """Return an adjusted copy of a runnable that has no members."""
    own_size = size_of(leaf)
    arguments = dict(settings)
    changes = nested_changes(leaf, factor)
    size = _scaled(own_size or ASSUMED_SIZE, factor) if factor != 1 else None
    if size and (field := _size_field(leaf)):
        changes[field] = size
        size = None  # it need not be passed as well
    if _has_store(leaf):
        kwargs = leaf.search_kwargs | arguments
        if size:
            kwargs["k"] = size
        if factor > 1:
            kwargs |= _dependent_settings(leaf, kwargs, own_size or _DEFAULT_STORE_SIZE, factor)
        return _copy_with(leaf, changes | {"search_kwargs": kwargs})
    if size and (parameter := _size_parameter(leaf)):
        arguments[parameter] = size
    return _with_settings(leaf, changes, arguments)


def _with_settings(leaf: Any, field_changes: Settings, settings: Settings) -> Any:
    """Return a copy of a leaf without a vector store, with each setting where the leaf reads it.

    That is a field of the same name, or else an argument of the call, or else its `search_kwargs`.
    A setting with no such place raises `InputError`. A tool's copy raises its errors, and with
    arguments comes back inside a chain that takes the query.
    """
    parameters = _parameters(leaf)
    fields = _own_fields(leaf)
    arguments = dict(settings)
    changes = {**field_changes, **_take(arguments, [name for name in arguments if name in fields])}
    if _ANY_NAME not in parameters:
        if "search_kwargs" in fields:
            others = _take(arguments, [name for name in arguments if name not in parameters])
            changes["search_kwargs"] = (leaf.search_kwargs or {}) | others
        refuse_undelivered(leaf.get_name(), arguments.keys() - parameters.keys())
    if isinstance(leaf, BaseTool):  # or its errors would come back as text
        changes |= {"handle_tool_error": False, "handle_validation_error": False}
    leaf = _copy_with(leaf, changes)
    if not arguments:
        return leaf
    if isinstance(leaf, BaseTool):
        return RunnableLambda(lambda text: tool_call(leaf, text, arguments)) | leaf
    return leaf.bind(**arguments)


def _take(settings: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Remove the settings of these names, and return them."""
    return {name: settings.pop(name) for name in names if name in settings}


def tool_call(tool: BaseTool, text: str, settings: Settings) -> dict[str, Any]:
    """Return a tool's input for the query `text`: its arguments, or a whole tool call.

    The latter is for a tool with an artifact, which it gives only to a whole tool call.
    """
    arguments = {next(iter(tool.args)): text, **settings}
    if tool.response_format != "content_and_artifact":
        return arguments
    return {"type": "tool_call", "id": "wrap", "name": tool.name, "args": arguments}


def _dependent_settings(
    retriever: Any, kwargs: Settings, own_size: int, factor: float
) -> dict[str, int]:
    """Return the settings that must stay above k, raised for `factor` times the results.

    They include those that the store sets by default. None is lowered.
    """
    store = retriever.vectorstore
    if getattr(retriever, "search_type", None) == "mmr":
        search = store.max_marginal_relevance_search
    else:
        search = store.similarity_search
    known = {**_defaults(search), **kwargs}
    ceiling = min(_MOST_CANDIDATES_PER_RESULT * _scaled(own_size, factor), _MOST_DEPENDENT)
    raised: dict[str, int] = {}
    for name in _DEPENDENT:
        if current := known.get(name):
            wanted = _scaled(max(current, own_size), factor)
            raised[name] = max(current, min(wanted, ceiling))
    return raised


def _compressor_size(runnable: Any) -> int | None:
    """Return how many results the runnable's compressor keeps, if it has one that says so."""
    compressor = getattr(runnable, "base_compressor", None)
    return getattr(compressor, "top_n", None)


def _searches(runnable: Any) -> bool:
    """Return whether the runnable is, or holds, a retriever or a tool."""
    return any(isinstance(leaf, BaseRetriever | BaseTool) for leaf in leaves_of(runnable))


def _has_store(runnable: Any) -> bool:
    """Return whether it is a retriever with a vector store and `search_kwargs`."""
    fields = _own_fields(runnable)
    return isinstance(fields.get("vectorstore"), VectorStore) and "search_kwargs" in fields


def _members_field(runnable: Any) -> str:
    """Return the name of the field that holds a composite retriever's members, or ""."""
    fields = _own_fields(runnable) if isinstance(runnable, BaseRetriever) else {}
    return next((name for name in _MEMBERS if isinstance(fields.get(name), Runnable | list)), "")


def _size_field(runnable: Any) -> str | None:
    """Return the name of the field that sets the number of results, if there is one."""
    return next((name for name in SIZE_NAMES if name in _own_fields(runnable)), None)


def _size_parameter(runnable: Any) -> str | None:
    """Return the name of the parameter that sets the number of results, if there is one."""
    return next((name for name in SIZE_NAMES if name in _parameters(runnable)), None)


def _own_fields(runnable: Any) -> Settings:
    """Return the fields of a retriever or a tool. Any other runnable has none."""
    return vars(runnable) if isinstance(runnable, BaseRetriever | BaseTool) else {}


def _parameters(runnable: Any) -> dict[str, Any]:
    """Return the parameters that a call may pass beside the query, with their defaults."""
    if isinstance(runnable, BaseTool):
        return {name: schema.get("default") for name, schema in list(runnable.args.items())[1:]}
    if isinstance(runnable, BaseRetriever):
        return _defaults(runnable._get_relevant_documents)
    function = getattr(runnable, "func", None) or getattr(runnable, "afunc", None)
    return _defaults(function) if function else {}


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the function's parameters after the first, each with its default or None."""
    defaults: dict[str, Any] = {}
    for parameter in list(inspect.signature(function).parameters.values())[1:]:
        name = _ANY_NAME if parameter.kind is parameter.VAR_KEYWORD else parameter.name
        defaults[name] = None if parameter.default is parameter.empty else parameter.default
    return defaults


def _copy_with(model: Any, changes: Settings) -> Any:
    """Return a copy with these fields changed, as other threads use the user's own object."""
    if hasattr(model, "model_copy"):
        return model.model_copy(update=changes)
    copied = copy.copy(model)
    vars(copied).update(changes)
    return copied


def _scaled(size: int, factor: float) -> int:
    """Return `size` times `factor`, rounded up and at least 1. A rounding error adds nothing."""
    return max(1, math.ceil(size * factor - 1e-9))
