"""`where`: the conditions that a model may add to its run's filter, such as "channel=bug-*"."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import translate

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import (
    RANGES,
    Combination,
    Condition,
    Filter,
    Scalar,
    matches,
    number_in,
)
from iter_plugins.core.limits import MAX_CLAUSE_CHARS, MAX_CLAUSES
from iter_plugins.core.passages import Passage
from iter_plugins.core.places import fields_of, keys_of
from iter_plugins.system.processes import lazy

ALWAYS_EXPOSED = ("id", "title", "source", "section")
ISO_DATE = re.compile(r"\d{4}-\d\d(?:-\d\d)?", re.ASCII)
_OPERATORS = {">=": "$gte", "<=": "$lte", ">": "$gt", "<": "$lt"}
_CLAUSE = re.compile(r"\s*([^<>=!:]+?)\s*(!=|==|[<>]=?|[=:])\s*(.+?)\s*", re.DOTALL)


@dataclass(frozen=True)
class Clause(Condition):
    """A glob or a range. Unlike a filter's condition, it passes over what it cannot compare."""

    def holds_for(self, value: Scalar, excluding: bool) -> bool:
        bound = str(self.values[0])
        if self.operator not in RANGES:
            return any(self._glob.match(one.lower()) for one in _as_texts(value))
        left, right = number_in(value) if isinstance(value, str) else value, number_in(bound)
        if left is not None and right is not None:
            return bool(RANGES[self.operator](left, right))
        if not isinstance(value, str):
            return False
        if ISO_DATE.match(value):  # "<=2026-03" takes in all of March
            return bool(RANGES[self.operator](value[: len(bound)], bound))
        is_text = left is None and right is None and not ISO_DATE.match(bound)
        return is_text and bool(RANGES[self.operator](value.lower(), bound.lower()))

    @lazy
    def globs(self) -> list[str]:
        """A day or a month stands for every time in it."""
        whole = str(self.values[0]).lower()
        globs = dict.fromkeys([whole, *filter(None, map(str.strip, whole.split("|")))])
        times = (f"{one}*" for one in globs if ISO_DATE.fullmatch(one))
        return [*globs, *times, *(f"{one}-??*" for one in globs if re.fullmatch(r"\d{4}", one))]

    @lazy
    def _glob(self) -> re.Pattern[str]:
        return re.compile("|".join(translate(one.replace("[", "[[]")) for one in self.globs))


def _as_texts(value: Scalar) -> list[str]:
    """SQLite has no booleans, and JSON's 2.0 is 2."""
    if isinstance(value, str):
        return [value]
    return [str(value), f"{value:.15g}", *["false"] * (value == 0), *["true"] * (value == 1)]


@dataclass(frozen=True)
class Where:
    """One condition as the model wrote it, and as a filter."""

    text: str
    field: str
    value: str
    rule: Filter

    @classmethod
    def parse(cls, texts: Sequence[str], exposed: Collection[str]) -> list[Where]:
        if len(texts) > MAX_CLAUSES or any(len(text) > MAX_CLAUSE_CHARS for text in texts):
            raise InputError(
                f"where takes up to {MAX_CLAUSES} conditions of {MAX_CLAUSE_CHARS:,} characters."
            )
        names = "|".join(map(re.escape, exposed))
        joiner = re.compile(rf"(?:,|;|&&|\sand\s)\s*(?=(?:{names})\s*[!<>=])", re.IGNORECASE)
        return [cls._of(part, exposed) for text in texts for part in joiner.split(text)]

    @classmethod
    def _of(cls, text: str, exposed: Collection[str]) -> Where:
        if not (parts := _CLAUSE.fullmatch(text)):
            raise InputError(
                f'{text!r} is no condition. Write "title=*report*" or "FIELD>=VALUE". The fields '
                f"are: {', '.join(exposed)}."
            )
        field, sign = field_named(parts[1], exposed), parts[2]
        value = re.sub(r"""^(["'])(.*)\1$""", r"\2", parts[3])
        operator = _OPERATORS.get(sign, "$glob")
        clauses = tuple(Clause(key, operator, (value,)) for key in keys_of(field))
        rule = Combination("$nor" if sign == "!=" else "$or", clauses)
        return cls(text.strip(), field, value, rule)


def field_named(name: str, exposed: Collection[str]) -> str:
    spelt = {field.lower(): field for field in exposed}
    if (name := name.strip("\"' ").lower()) in spelt or name == "docid":
        return spelt.get(name, "id")
    near = "".join(f" Did you mean {spelt[one]}?" for one in get_close_matches(name, spelt, 1))
    raise InputError(f"There is no field {name!r}.{near} The fields are: {', '.join(exposed)}.")


def passes(rule: Filter | None, passage: Passage) -> bool:
    """As `matches`, for a filter that may hold `where`."""
    return rule is None or matches(rule, fields_of(passage))
