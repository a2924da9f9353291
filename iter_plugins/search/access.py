"""Which filter a call is held to. Filters are access control, so doubt is an error."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from iter_plugins.core.errors import FilterError, InputError
from iter_plugins.core.filters import Filter, FilterSpec, all_of, fields_named, restricts
from iter_plugins.history.context import CallContext

_REMEDY = "Call with_filter({...}) on the retriever or searcher, and search through that copy."


@dataclass(frozen=True)
class Access:
    """A retriever's own filters and requirements."""

    filter: Filter | None = None
    """From the constructor: the same for every run."""
    required: tuple[str, ...] = ()
    bound: Filter | None = None
    """From `with_filter`."""

    @classmethod
    def of(cls, rule: FilterSpec, required: str | Sequence[str] | None) -> Self:
        names = () if required is None else [required] if isinstance(required, str) else required
        if isinstance(names, Mapping) or not (
            isinstance(names, Collection) and all(name and isinstance(name, str) for name in names)
        ):
            raise InputError(
                f'require_filter takes the name of a field, such as "tenant", not {required!r}.'
            )
        return cls(all_of(rule), tuple(names))

    def with_filter(self, rule: FilterSpec) -> Self:
        return replace(self, bound=all_of(self.bound, rule))

    def of_run(self, context: CallContext) -> Filter | None:
        """A doubtful filter is dropped only where a trusted one fixes each of its fields."""
        if not context.inherited:
            return all_of(self.bound, context.filter)
        trusted, doubtful = [self.bound, context.filter], list[Filter | None]()
        for inherited in context.inherited:
            (doubtful if inherited.is_doubtful() else trusted).append(inherited.rule)
        rule = all_of(*trusted)
        fields = fields_named(all_of(*(one for one in doubtful if one not in trusted)))
        if unsettled := {name for name in fields if not restricts(rule, name, to_one_value=True)}:
            raise FilterError(
                f"The filter on {', '.join(sorted(unsettled))} is in doubt: this task or thread "
                "has outlived the call that started it, or is serving another run's. " + _REMEDY
            )
        return rule

    def filter_for(self, context: CallContext) -> Filter | None:
        rule = all_of(self.filter, self.of_run(context))
        for name in self.required:
            if not restricts(rule, name):
                raise FilterError(
                    f"require_filter needs a condition on {name!r}, and this call has none that "
                    "every passage must meet. If you set one for the run, it was lost on the way "
                    "here. " + _REMEDY
                )
        return rule
