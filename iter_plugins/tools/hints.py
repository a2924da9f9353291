"""What a model is told when its `where` lets nothing through: the values that it could use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import Filter, Scalar, all_of
from iter_plugins.core.passages import Passage
from iter_plugins.core.places import keys_of, values_in
from iter_plugins.core.readings import readings_of
from iter_plugins.core.where import Where, passes
from iter_plugins.index.backend import Backend
from iter_plugins.tools.text import one_line

_NAMED, _COMPARED = 6, 3_000


def rule_of(conditions: Sequence[Where]) -> Filter | None:
    return all_of(*(one.rule for one in conditions))


def checked_in_index(backend: Backend, rule: Filter | None, asked: Sequence[Where]) -> list[Where]:
    """The conditions, read to suit the values. Raises if one is in doubt or lets nothing through.

    All of it is worked out within the run's filter.
    """
    if not asked:
        return []

    def is_empty(some: Sequence[Where]) -> bool:
        return not backend.has_match(all_of(rule, rule_of(some)))

    def values_of(field: str, some: Sequence[Where]) -> list[Scalar]:
        return [value for value, _ in backend.tally(field, all_of(rule, rule_of(some)))]

    conditions = [
        one.settled(values_of(one.field, []))
        if one.reads_values and any(map(backend.has_unusual_text, keys_of(one.field)))
        else one
        for one in asked
    ]
    if not is_empty(conditions):
        return conditions
    count = next(n for n in range(len(conditions)) if is_empty(conditions[: n + 1]))
    failing = conditions[count]
    others = [] if is_empty([failing]) else conditions[:count]
    failing.settled(values_of(failing.field, []))
    raise _nothing_for(failing, others, values_of(failing.field, others), "Nothing")


def settled_by(passages: Sequence[Passage], conditions: Sequence[Where]) -> list[Where]:
    """For other sources: the conditions, read to suit the candidates' values."""
    return [
        one.settled([value for passage in passages for value in values_in(passage, one.field)])
        for one in conditions
    ]


def check_candidates(passages: Sequence[Passage], conditions: Sequence[Where]) -> None:
    """For other sources, of which only the candidates are known."""
    for one in conditions:
        if passages and not any(passes(one.rule, passage) for passage in passages):
            values = Counter(v for passage in passages for v in values_in(passage, one.field))
            subject = f"None of the best {len(passages)} results"
            raise _nothing_for(one, [], [value for value, _ in values.most_common()], subject)


def _nothing_for(
    condition: Where, others: Sequence[Where], commonest: Sequence[Scalar], subject: str
) -> InputError:
    asked = " and ".join(one_line(one.text) for one in (*others, condition))
    field, there = condition.field, " there" * bool(others)
    if not commonest:
        hint = f"There are no values of {field}{there}."
    elif condition.is_range:
        ordered = sorted(commonest, key=lambda value: [one[:2] for one in readings_of(value)])
        hint = f"{field}{there} goes from {one_line(ordered[0])} to {one_line(ordered[-1])}."
    else:
        texts = {str(value).lower()[:100]: value for value in commonest}
        core = max(condition.value.lower().split("*"), key=len).lstrip("#")
        near = [text for text in texts if core in text]
        near += get_close_matches(core[:100], list(texts)[:_COMPARED], _NAMED, 0.5)
        named = [one_line(texts[text], 100) for text in dict.fromkeys(near or texts)]
        kind = "Nearest" if near else "Commonest"
        hint = f"{kind} values of {field}{there}: {', '.join(named[:_NAMED])}."
    return InputError(f"{subject} has {asked}. {hint}")
