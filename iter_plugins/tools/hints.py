"""What a model is told when its `where` lets nothing through: the values that it could use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import Filter, Scalar, all_of
from iter_plugins.core.passages import Passage
from iter_plugins.core.places import keys_of, values_in
from iter_plugins.core.readings import readings_of
from iter_plugins.core.where import Where, passes
from iter_plugins.index.backend import Backend
from iter_plugins.tools.text import one_line

_MOST_NAMED = 6
"""The most values that a hint names."""
_MOST_COMPARED = 3_000
"""How many of a field's commonest values are searched for a near spelling."""


def rule_of(conditions: Sequence[Where]) -> Filter | None:
    """Return the filter that asks for all of the conditions, or None if there are none."""
    return all_of(*(condition.rule for condition in conditions))


def checked_in_index(backend: Backend, rule: Filter | None, asked: Sequence[Where]) -> list[Where]:
    """Return the conditions, read to suit the values that the index has within the run's filter.

    Raises `InputError` if one is in doubt, or if together they let nothing through.
    """
    if not asked:
        return []

    def is_empty(some: Sequence[Where]) -> bool:
        return not backend.has_match(all_of(rule, rule_of(some)))

    def values_of(field: str, some: Sequence[Where]) -> list[Scalar]:
        return [value for value, _ in backend.tally(field, all_of(rule, rule_of(some)))]

    def may_be_misread(condition: Where) -> bool:
        """Ask the cheap questions that spare most fields a tally of all their values."""
        if condition.reads_values and any(map(backend.has_unusual_text, keys_of(condition.field))):
            return True
        as_large_as_a_date = replace(condition, sign=">=", value="19000101")
        return condition.may_misread_compact_dates and not is_empty([as_large_as_a_date])

    def settle(condition: Where) -> Where:
        if may_be_misread(condition):
            return condition.settled(values_of(condition.field, []))
        return condition

    conditions = [settle(condition) for condition in asked]
    if not is_empty(conditions):
        return conditions
    count = next(n for n in range(len(conditions)) if is_empty(conditions[: n + 1]))
    failing = conditions[count]
    others = [] if is_empty([failing]) else conditions[:count]
    failing.settled(values_of(failing.field, []))  # raises if it is in doubt
    raise _nothing_for(failing, others, values_of(failing.field, others), "Nothing")


def settled_by(passages: Sequence[Passage], conditions: Sequence[Where]) -> list[Where]:
    """Return the conditions, read to suit the candidates' values, for a source with no index."""
    return [condition.settled(_values_of(passages, condition.field)) for condition in conditions]


def check_candidates(passages: Sequence[Passage], conditions: Sequence[Where]) -> None:
    """Raise `InputError` if there are candidates, and a condition lets none of them through."""
    for condition in conditions:
        if passages and not any(passes(condition.rule, passage) for passage in passages):
            counts = Counter(_values_of(passages, condition.field))
            commonest = [value for value, _ in counts.most_common()]
            raise _nothing_for(
                condition, [], commonest, f"None of the best {len(passages)} results"
            )


def _values_of(passages: Sequence[Passage], field: str) -> list[Scalar]:
    return [value for passage in passages for value in values_in(passage, field)]


def _nothing_for(
    condition: Where, others: Sequence[Where], commonest: Sequence[Scalar], subject: str
) -> InputError:
    """Return the error for a condition that lets nothing through, with values to use instead.

    `others` are the conditions that apply with it, and `commonest` the field's values under them.
    """
    asked = " and ".join(one_line(where.text) for where in (*others, condition))
    field = condition.field
    there = " there" if others else ""
    if not commonest:
        hint = f"There are no values of {field}{there}."
    elif condition.is_range:
        ordered = sorted(
            commonest, key=lambda value: [reading[:2] for reading in readings_of(value)]
        )
        hint = f"{field}{there} goes from {one_line(ordered[0])} to {one_line(ordered[-1])}."
    else:
        texts = {str(value).lower()[:100]: value for value in commonest}
        core = max(condition.value.lower().split("*"), key=len).lstrip("#")
        near = [text for text in texts if core in text]
        near += get_close_matches(core[:100], list(texts)[:_MOST_COMPARED], _MOST_NAMED, 0.5)
        named = [one_line(texts[text], 100) for text in dict.fromkeys(near or texts)]
        kind = "Nearest" if near else "Commonest"
        hint = f"{kind} values of {field}{there}: {', '.join(named[:_MOST_NAMED])}."
    return InputError(f"{subject} has {asked}. {hint}")
