"""Which filter a call is held to. Filters are access control, so doubt is an error."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from iter_plugins.core.errors import FilterError, InputError
from iter_plugins.core.filters import Filter, FilterSpec, all_of, fields_named, restricts
from iter_plugins.history.context import CallContext

FilterFunction = Callable[[Any], FilterSpec]
"""Makes a call's filter from LangChain's config, or from LlamaIndex's instrumentation tags."""

REMOVED_KEY = "iter_filter"
REMOVED_KEY_ERROR = (
    "iter_filter is no longer read, as frameworks can drop it without a sign. Give the retriever "
    'filter=lambda config: {"tenant": config["configurable"]["tenant"]} (in LlamaIndex, a function '
    "of the tags), and put the tenant in the config in place of iter_filter."
)
_REMEDY = "Call with_filter({...}) on the retriever or searcher, and search through that copy."


@dataclass(frozen=True)
class Access:
    """A retriever's own filters and requirements."""

    filter: Filter | None = None
    functions: tuple[FilterFunction, ...] = ()
    required: tuple[str, ...] = ()
    """The fields that every call's filter must restrict."""
    lent_fields: set[str] = field(default_factory=set, compare=False)
    """The fields that any session's block has filtered on.

    A thread pool does not inherit a `with` block, and a stream may be read at any time after it.
    Such a search looks like one that was never meant to be filtered, so both are refused.
    """
    open_blocks: dict[object, frozenset[str]] = field(default_factory=dict, compare=False)
    """The fields that each open block filters on, including those of its `with_filter` copy."""

    @classmethod
    def of(cls, rule: FilterSpec, required: str | Sequence[str] | None) -> Self:
        """Return the access that the options `filter=` and `require_filter=` describe."""
        names: Sequence[str]
        if required is None:
            names = ()
        elif isinstance(required, str):
            names = [required]
        else:
            names = required
        is_list = isinstance(names, Collection) and not isinstance(names, Mapping)
        if not (is_list and all(name and isinstance(name, str) for name in names)):
            raise InputError(
                f'require_filter takes the name of a field, such as "tenant", not {required!r}.'
            )
        return cls(all_of(rule), required=tuple(names))

    def with_filter(self, rule: FilterSpec) -> Self:
        """Return a copy that is held to this filter as well."""
        return replace(self, filter=all_of(self.filter, rule))

    def with_function(self, function: FilterFunction) -> Self:
        """Return a copy that is held to this function's filter as well."""
        return replace(self, functions=(*self.functions, function))

    def fields_in_doubt(self) -> set[str]:
        """Return the fields whose filter a framework's call outside any session may have lost.

        Those of a copy's open block count only if the caller has no filter of its own on them.
        """
        of_open_blocks = set[str]().union(*list(self.open_blocks.values()))
        return self.lent_fields | of_open_blocks.difference(fields_named(self.filter))

    def from_config(self, config: Mapping[str, Any], *rivals: Mapping[str, Any]) -> Filter | None:
        """Return the filter that the functions make of a call's config. None without functions.

        `rivals` are the configs of other runs, for which a shared worker may really be searching.
        If one of them gives another filter, this raises FilterError.
        """
        rule = all_of(*(_made_by(function, config) for function in self.functions))
        if any(self.from_config(rival) != rule for rival in rivals):
            raise FilterError(
                "The filter is in doubt: this search seems to be for another run than the one "
                "whose config it has. Pass each job's config to the worker. Or: " + _REMEDY
            )
        return rule

    def check_is_live(self, has_ended: bool) -> None:
        """Raise FilterError if a filter would be made from the config of a run that has ended."""
        if has_ended and self.functions:
            raise FilterError(
                "The filter is in doubt: this task or thread has the config of a run that has "
                "ended, and may be serving someone else. Pass it the job's config. Or: " + _REMEDY
            )

    def filter_for(self, context: CallContext) -> Filter | None:
        """Return all filters of the call together.

        Raises FilterError if one may have been lost, or if a required field is not restricted.
        """
        if self.functions and context.from_config is None:
            raise FilterError(
                "The retriever makes its filter from a config, and this call has none that gives "
                "one. Start the session inside the run. Or: " + _REMEDY
            )
        rule = all_of(self.filter, context.filter, context.from_config)
        for name in sorted(context.doubtful_fields):
            if not restricts(rule, name, to_one_value=True):
                raise FilterError(
                    f"A session's filter on {name!r} may be meant for this search, which runs "
                    "outside the session's with block: in another thread, or after the block's "
                    "end. Call session.search, or put this search in a block of its own (with "
                    "retriever.session(question):), or: " + _REMEDY
                )
        for name in self.required:
            if not restricts(rule, name):
                raise FilterError(
                    f"require_filter needs a condition on {name!r}, and this call has none that "
                    "every passage must meet. " + _REMEDY
                )
        return rule


def _made_by(function: FilterFunction, config: Mapping[str, Any]) -> Filter:
    """Return the function's filter for the config. Raises FilterError if it fails or is empty."""
    remedy = "Threads and some chains drop the config: pass it on to the retriever. Or: " + _REMEDY
    try:
        rule = all_of(function(config))
    except Exception as error:
        raise FilterError(f"The filter function failed with {error!r}. {remedy}") from error
    if rule is None or not fields_named(rule):
        raise FilterError(f"The filter function gave an empty filter. {remedy}")
    return rule
