"""Metadata filters, parsed once into a form that every source understands."""

from __future__ import annotations

import math
import operator
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from enum import Enum
from itertools import combinations
from pathlib import PurePath
from typing import Any
from uuid import UUID

from iter_plugins.core.errors import FilterError, InputError, check_choice
from iter_plugins.core.limits import MAX_FILTER_DEPTH, MAX_FILTER_VALUES
from iter_plugins.system.processes import lazy

Scalar = str | int | float
RANGES = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
"""The comparison behind each range operator."""
LOCAL_DATE = re.compile(
    r"\d{1,2}([./-])\d{1,2}\1\d{4}\b.*|\d\d?/\d\d?/\d\d\b.*"
    r"|(?:\d\d?\.?[ -][^\W\d]{3,9}\.?[ -]|[^\W\d]{3,9}\.? \d\d?, )\d{4}"
)
"""Matches a date that does not start with its year, such as 01/02/2024 or 2 Jan 2024."""
_YEAR_FIRST = re.compile(r"^(\d{4})[./](\d\d)[./](\d\d)\b")
_AROUND_A_NUMBER = re.compile(r"^[$€£¥] ?| ?[$€£¥]$|(?<=\d)[ '](?=\d{3}\b)")
"""Matches currency signs, and spaces or apostrophes between thousands."""
GROUPED_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
"""Matches a number such as 1,200, whose mark may stand for thousands or for decimals."""
_NUMBERS = {
    re.compile(r"[-+]?\d{1,300}(\.\d+)?([eE][-+]\d\d?)?"): ("", "."),
    re.compile(r"-?\d{1,3}(,\d{3}){1,9}(\.\d+)?"): (",", "."),
    re.compile(r"-?\d{1,3}(\.\d{3}){1,9}(,\d+)?"): (".", ","),
    re.compile(r"-?\d{1,300},\d+"): ("", ","),
}
"""The ways to write a number, each with its marks for thousands and for decimals."""
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_MAX_INTEGER_CHARS = 18
"""A longer integer may not fit 64 bits, and is read as a float."""
_OPERATORS = ("$eq", "$ne", "$in", "$nin", *RANGES)


def as_scalar(value: object) -> Scalar | None:
    """Return the text or number that a filter compares, or None if no filter can see the value."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, Scalar):
        # SQLite's integers end at 64 bits.
        return str(value) if isinstance(value, int) and abs(value) >= 2**63 else value
    if value is None:
        return None
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, UUID | Decimal | PurePath):
        return str(value)
    has_own_text = type(value).__str__ is not object.__str__
    return str(value) if has_own_text else None


def number_in(text: str) -> int | float | None:
    """Return the number that the whole text spells, such as "1,200.5", or None.

    A lone "1,200" is read as 1200, "1.200" as 1.2, and "1,5" as 1.5.
    """
    for pattern, (thousands, decimals) in _NUMBERS.items():
        if pattern.fullmatch(text):
            digits = text.replace(thousands, "").replace(decimals, ".")
            if digits.lstrip("+-").isdigit() and len(digits) <= _MAX_INTEGER_CHARS:
                return int(digits)
            return float(digits)
    return None


def spellings(value: Scalar, excluding: bool) -> Iterator[Scalar]:
    """Yield the values that count as equal to this one, such as 7 and "7".

    A filter that is `excluding` also takes doubtful cases, such as 7 for "007".
    """
    yield value
    if isinstance(value, bool):
        for word in ("true", "yes") if value else ("false", "no"):
            yield from (word, word.title(), word.upper())
    elif not isinstance(value, str):
        yield str(int(value) if math.isfinite(value) and value == int(value) else value)
        yield str(value)
    elif (number := number_in(value)) is not None:
        if excluding or str(number) == value:
            yield number
    elif excluding and value.lower() in _TRUTH:
        yield _TRUTH[value.lower()]


def within(field: str, value: Scalar, name: str, bound: Scalar) -> bool | None:
    """Return whether the value is in a range, or None if it cannot be compared with the bound.

    `name` is the range's operator, such as "$gt". A value that can be read in two ways raises
    FilterError.
    """
    if isinstance(value, str) and _is_ambiguous(value, bound):
        raise FilterError(
            f"The range on {field!r} is in doubt: the field holds dates such as 01/02/2024 or "
            "numbers such as 1,200, which can be read in two ways. Store dates as 2024-02-01, and "
            "numbers without a mark for thousands."
        )
    number = _as_number(value)
    limit = _as_number(bound)
    if number is not None and limit is not None:
        return bool(RANGES[name](number, limit))
    if isinstance(value, str) and isinstance(bound, str):
        return bool(RANGES[name](with_iso_date(value), with_iso_date(bound)))
    return None


def _is_ambiguous(value: str, bound: Scalar) -> bool:
    """Return whether the value is a local date, or is like 1,200 while the bound is a number."""
    if LOCAL_DATE.fullmatch(value):
        return True
    if isinstance(bound, str) or "," not in value:
        return False
    return GROUPED_OR_DECIMAL.fullmatch(bare_number(value)) is not None


def _as_number(value: Scalar) -> int | float | None:
    """Return the value as a number, ignoring a currency sign, or None if it is other text."""
    return number_in(bare_number(value)) if isinstance(value, str) else value


def with_iso_date(text: str) -> str:
    """Return the text with an opening date such as 2024/02/01 written as 2024-02-01."""
    return _YEAR_FIRST.sub(r"\1-\2-\3", text)


def bare_number(number: str) -> str:
    """Return the number in ASCII digits, without a currency sign or spaces between thousands."""
    return _AROUND_A_NUMBER.sub("", unicodedata.normalize("NFKC", number))


@dataclass(frozen=True)
class Condition:
    """A test of one field: whether a value of it is among `values` (`$in`) or within a range."""

    field: str
    operator: str
    values: tuple[Scalar, ...]

    def holds_for(self, value: Scalar, excluding: bool) -> bool:
        """Return whether one value of the field meets the condition.

        `excluding` is true under a negation. A doubtful value then meets the condition, so that its
        passage is left out.
        """
        if self.covers_subsections(excluding):
            return not self.equals[excluding].isdisjoint(_headings_in(value))
        if self.operator == "$in":
            return value in self.equals[excluding]
        verdict = within(self.field, value, self.operator, self.values[0])
        return excluding if verdict is None else verdict

    def covers_subsections(self, excluding: bool) -> bool:
        """Return whether the condition leaves out a section, and so all that stands under it."""
        return excluding and self.field == "section" and self.operator == "$in"

    @lazy
    def equals(self) -> dict[bool, frozenset[Scalar]]:
        """All spellings of the values that `$in` accepts, by whether the filter excludes them."""
        return {
            excluding: frozenset(
                spelling for value in self.values for spelling in spellings(value, excluding)
            )
            for excluding in (False, True)
        }


def _headings_in(section: Scalar) -> Iterator[Scalar]:
    """Yield the section's path, and each run of neighbouring headings in it."""
    yield section
    names = str(section).split(" > ")
    for start, end in combinations(range(len(names) + 1), 2):
        yield " > ".join(names[start:end])


@dataclass(frozen=True)
class Combination:
    """`$and`, `$or` or `$nor` of other filters."""

    operator: str
    parts: tuple[Filter, ...]


Filter = Condition | Combination
FilterSpec = Mapping[str, Any] | Filter | None


def all_of(*specs: FilterSpec) -> Filter | None:
    """Parse the filters into one that passes only what all pass. Return None if all are empty.

    A malformed one raises InputError.
    """
    parts = tuple(dict.fromkeys(_parse(spec) for spec in specs if spec is not None and spec != {}))
    if len(parts) > 1:
        return Combination("$and", parts)
    return parts[0] if parts else None


def all_needed(rule: Filter | None) -> Iterator[Filter]:
    """Yield the parts of a filter that every passage must meet, flattening nested `$and`."""
    if isinstance(rule, Combination) and rule.operator == "$and":
        for part in rule.parts:
            yield from all_needed(part)
    elif rule is not None:
        yield rule


def spec_of(rule: Filter | None) -> dict[str, Any]:
    """Return the filter as JSON, which `all_of` reads back."""
    if rule is None:
        return {}
    if isinstance(rule, Combination):
        return {rule.operator: [spec_of(part) for part in rule.parts]}
    operand = list(rule.values) if rule.operator == "$in" else rule.values[0]
    return {rule.field: {rule.operator: operand}}


def fields_named(rule: Filter | None) -> set[str]:
    """Return the metadata fields on which the filter has conditions."""
    if isinstance(rule, Combination):
        return {field for part in rule.parts for field in fields_named(part)}
    return set() if rule is None else {rule.field}


def restricts(rule: Filter | None, field: str, *, to_one_value: bool = False) -> bool:
    """Return whether a passage needs a matching value of the field to pass the filter.

    With `to_one_value`, the filter must also accept only a single value of the field.
    """
    if isinstance(rule, Combination):
        verdicts = [restricts(part, field, to_one_value=to_one_value) for part in rule.parts]
        if to_one_value and rule.operator == "$or" and len(verdicts) > 1:
            return False
        return {"$and": any(verdicts), "$or": all(verdicts), "$nor": False}[rule.operator]
    if rule is None or rule.field != field:
        return False
    return not to_one_value or (rule.operator == "$in" and len(rule.values) == 1)


def matches(rule: Filter | None, metadata: Mapping[str, Any], excluding: bool = False) -> bool:
    """Return whether the metadata passes the filter. One value of a field is enough.

    `excluding` is true under a negation, where a value that cannot be compared is left out. A range
    on a value that can be read in two ways raises FilterError.
    """
    if rule is None:
        return True
    if isinstance(rule, Combination):
        if rule.operator == "$nor":
            excluding = not excluding
        verdicts = (matches(part, metadata, excluding) for part in rule.parts)
        if rule.operator == "$and":
            return all(verdicts)
        if rule.operator == "$or":
            return any(verdicts)
        return not any(verdicts)
    return any(rule.holds_for(value, excluding) for value in values_of(metadata, rule.field))


def values_of(metadata: Mapping[str, Any], field: str) -> Iterator[Scalar]:
    """Return the values that a filter sees in one field, whose name is dotted if it is nested."""
    relevant = {key: value for key, value in metadata.items() if field.startswith(str(key))}
    return (value for name, value in field_values(relevant) if name == field)


def field_values(value: Any, field: str = "") -> Iterator[tuple[str, Scalar]]:
    """Yield every value that a filter can see, with the name of its field.

    The names of nested fields are dotted, and a list gives each of its members.
    """
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's arrays and numbers
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from field_values(inner, f"{field}.{key}" if field else str(key))
    elif isinstance(value, list | tuple | set | frozenset):
        for inner in value:
            yield from field_values(inner, field)
    elif (scalar := as_scalar(value)) is not None:
        yield field, scalar


def tenant_of(metadata: Mapping[str, Any], field: str | None) -> list[str]:
    """Return the tenant field's values as sorted text, or an empty list if there is no tenant.

    As in a filter, 7 and "7" are the same.
    """
    if not field:
        return []
    return sorted({str(value) for value in values_of(metadata, field)})


def _parse(spec: object, depth: int = 0) -> Filter:
    """Turn a mapping such as {"year": {"$gt": 2020}} into a filter, or raise InputError."""
    if depth > MAX_FILTER_DEPTH:
        raise InputError(f"The filter is nested deeper than {MAX_FILTER_DEPTH} levels. Flatten it.")
    if isinstance(spec, Filter):
        return spec
    if not isinstance(spec, Mapping):
        raise InputError(f'A filter must be a mapping such as {{"year": 2024}}, not {spec!r}.')
    parts: list[Filter] = []
    for key, value in spec.items():
        if str(key).startswith("$"):
            check_choice("filter operator", key, ("$and", "$or", "$nor"))
            if not isinstance(value, list | tuple):
                raise InputError(f"{key} takes a list of filters, not {value!r}.")
            parts.append(Combination(key, tuple(_parse(part, depth + 1) for part in value)))
        elif isinstance(value, Mapping) and value:
            parts.extend(_condition(key, name, operand) for name, operand in value.items())
        else:
            parts.append(_condition(key, "$eq", value))
    return parts[0] if len(parts) == 1 else Combination("$and", tuple(parts))


def _condition(field: str, name: str, operand: object) -> Filter:
    """Return the filter for one operator on one field. `$eq`, `$ne` and `$nin` use `$in`."""
    check_choice("filter operator", name, _OPERATORS)
    if name not in ("$in", "$nin"):
        operand = [operand]
    if not isinstance(operand, list | tuple | set):
        raise InputError(f"{name} on {field!r} takes a list, not {operand!r}.")
    if len(operand) > MAX_FILTER_VALUES:
        raise InputError(
            f"{name} on {field!r} has {len(operand):,} values, and the limit is "
            f"{MAX_FILTER_VALUES:,}. Give the passages a group, and filter on that."
        )
    values = tuple(_scalar(field, value) for value in operand)
    if name in RANGES and isinstance(values[0], str) and LOCAL_DATE.fullmatch(values[0]):
        raise InputError(f"Write the date {values[0]!r} in the range on {field!r} as 2024-02-01.")
    condition = Condition(field, name if name in RANGES else "$in", values)
    return Combination("$nor", (condition,)) if name in ("$ne", "$nin") else condition


def _scalar(field: str, value: Any) -> Scalar:
    """Return a filter's operand as text or a number, or raise InputError."""
    scalar = as_scalar(value.tolist() if hasattr(value, "tolist") else value)
    if scalar is None:
        raise InputError(
            f"The filter on {field!r} needs text, a number, a boolean or a date, not {value!r}. "
            'For several values, write {"$in": [...]}.'
        )
    return scalar
