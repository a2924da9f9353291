"""`where`: the conditions that a model may add to its run's filter, such as "channel=bug-*"."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from difflib import get_close_matches
from fnmatch import translate
from typing import Any

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import (
    RANGES,
    Combination,
    Condition,
    Filter,
    Scalar,
    bare_number,
    field_values,
    matches,
    number_in,
)
from iter_plugins.core.limits import MAX_CLAUSE_CHARS, MAX_CLAUSES
from iter_plugins.core.passages import Passage
from iter_plugins.core.places import PDF_LOADER_KEYS, fields_of, keys_of
from iter_plugins.core.readings import (
    ISO_DATE,
    Reading,
    readings_of,
    readings_of_bound,
    ruled_out_by,
)
from iter_plugins.system.processes import lazy

ALWAYS_EXPOSED = ("id", "title", "source", "section", "page", "line")
_OPERATORS = {">=": "$gte", "<=": "$lte", ">": "$gt", "<": "$lt"}
_ZONE = re.compile(r"(?:Z|[+-]\d\d:?\d\d)$")
_CLAUSE = re.compile(r"\s*([^<>=!:]+?)\s*(!=|==|[<>]=?|[=:])\s*(.+?)\s*", re.DOTALL)


@dataclass(frozen=True)
class Clause(Condition):
    """A glob or a range. It passes over what it cannot compare, which `Where.settled` reports."""

    ruled_out: frozenset[str] = frozenset()
    """The conventions for dates and numbers that the field's values do not follow."""

    def holds_for(self, value: Scalar, excluding: bool) -> bool:
        if self.operator not in RANGES:
            texts = as_texts(value)
            if self.names_a_date:
                readings = [one for one in readings_of(value) if one.kind == "date"]
                texts += [one.key for one in readings if one.convention not in self.ruled_out]
            return any(self._glob.match(text.lower()) for text in texts)
        return self._verdicts(value) == {True}

    def cannot_judge(self, value: Scalar) -> bool:
        """Whether a range may or may not take in the value. One such as "n/a" is just outside."""
        if self.operator not in RANGES:
            return False
        verdicts = self._verdicts(value)
        return len(verdicts) > 1 or (not verdicts and bool(re.search(r"\d", str(value))))

    def _verdicts(self, value: Scalar) -> set[bool]:
        """The range's verdict under each way of reading the value and the bound."""
        return {
            bool(RANGES[self.operator](*_comparable(own, bound)))
            for own in readings_of(value)
            for bound in self.bounds
            if own.kind == bound.kind and own.convention not in self.ruled_out
        }

    @lazy
    def bounds(self) -> tuple[Reading, ...]:
        return readings_of_bound(str(self.values[0]))

    @lazy
    def names_a_date(self) -> bool:
        return _names_a_date(str(self.values[0]))

    @lazy
    def globs(self) -> list[str]:
        """A day, month or year stands for every time in it, however it is written."""
        whole = str(self.values[0]).lower()
        globs = [whole, *filter(None, map(str.strip, whole.split("|")))]
        for text in list(globs):
            match readings_of_bound(text):
                case [Reading("date", key)]:
                    globs.append(key.lower())
                case [Reading("number", key)] if "," in text:
                    globs.append(f"{key:.15g}")
        times = [f"{glob}*" for glob in globs if ISO_DATE.fullmatch(glob)]
        years = [f"{glob}-??*" for glob in globs if re.fullmatch(r"\d{4}", glob)]
        return list(dict.fromkeys([*globs, *times, *years]))

    @lazy
    def _glob(self) -> re.Pattern[str]:
        return re.compile("|".join(translate(one.replace("[", "[[]")) for one in self.globs))


def plain_bounds(rule: Condition) -> tuple[float | None, str | None]:
    """What an engine may compare a range's numbers with, and its ISO dates.

    Each is None where only `holds_for` can judge.
    """
    [bound] = rule.values
    if not isinstance(rule, Clause):
        return (number_in(bare_number(bound)), bound) if isinstance(bound, str) else (bound, None)
    keys = {reading.kind: reading.key for reading in rule.bounds}
    date = keys.get("date")
    if date is None or "T" in date:
        return keys.get("number"), None
    takes_in_all_its_times = rule.operator in ("$gt", "$lte")
    return keys.get("number"), date + chr(sys.maxunicode) if takes_in_all_its_times else date


def _names_a_date(text: str) -> bool:
    return any(reading.kind == "date" for reading in readings_of(text))


def _comparable(own: Reading, bound: Reading) -> tuple[Any, Any]:
    if own.kind != "date":
        return own.key, bound.key
    with suppress(ValueError):
        times = datetime.fromisoformat(own.key), datetime.fromisoformat(bound.key)
        if all(time.tzinfo for time in times):
            return times
    local = _ZONE.sub("", bound.key) if "T" in bound.key else bound.key
    if "T" in local and len(own.key) == len("2026-03-20"):
        return f"{own.key}T00:00:00.000000"[: len(local)], local
    return own.key[: len(local)], local  # "<=2026-03" takes in all of March


def as_texts(value: Scalar) -> list[str]:
    """SQLite has no booleans, and JSON's 2.0 is 2."""
    if isinstance(value, str):
        return [value]
    return [str(value), f"{value:.15g}", *["false"] * (value == 0), *["true"] * (value == 1)]


@dataclass(frozen=True)
class Where:
    """One condition as the model wrote it, and as a filter."""

    text: str
    field: str
    sign: str
    value: str
    ruled_out: frozenset[str] = frozenset()

    @lazy
    def rule(self) -> Filter:
        operator = _OPERATORS.get(self.sign, "$glob")
        parts: list[Filter] = [self._clause(key, self.value) for key in keys_of(self.field)]
        alternatives = [text.strip() for text in self.value.split("|")]
        if self.field == "id" and operator == "$glob":
            # A glob is for the document's id, and reaches a piece's number only after a #.
            pieces = "|".join(text for text in alternatives if "#" in text)
            parts = [parts[1], self._clause("$id", pieces)] if pieces else [parts[1]]
        elif self.field == "title" and operator == "$glob":
            # A file goes by its name too.
            paths = "|".join(f"{text}|*/{text}|*/{text}.*" for text in alternatives)
            parts.append(self._clause("source", paths))
        elif self.field == "page" and all(text.isdecimal() for text in alternatives):
            from_zero = "|".join(str(int(text) - 1) for text in alternatives)
            is_loaded = _has_any(PDF_LOADER_KEYS)
            number, page, label = parts
            parts = [
                number,
                Combination("$and", (is_loaded, self._clause("page", from_zero))),
                Combination("$and", (Combination("$nor", (is_loaded,)), page)),
                Combination("$and", (Combination("$nor", (_has_any(["page"]),)), label)),
            ]
        return Combination("$nor" if self.sign == "!=" else "$or", tuple(parts))

    @property
    def is_range(self) -> bool:
        return self.sign in _OPERATORS

    @property
    def reads_values(self) -> bool:
        """Whether it takes the field's values for dates or numbers, and not just for text."""
        return self.is_range or _names_a_date(self.value)

    def settled(self, values: Collection[Scalar]) -> Where:
        """The condition with the field's values read alike. Raises if one stays in doubt."""
        if not self.reads_values:
            return self
        settled = replace(self, ruled_out=ruled_out_by(values))
        clause = replace(self._clause(self.field, self.value), ruled_out=settled.ruled_out)
        for value in filter(clause.cannot_judge, values):
            raise InputError(
                f"{self.text!r} cannot be compared with {str(value)[:60]!r}, a value of "
                f"{self.field}. Write dates as 2026-03-20 and numbers as 1200.5, or match the "
                f"values as text with {self.field}=GLOB."
            )
        return settled

    def _clause(self, key: str, value: str) -> Clause:
        return Clause(key, _OPERATORS.get(self.sign, "$glob"), (value,), self.ruled_out)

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
        dates = [one.key for one in readings_of_bound(value) if one.kind == "date"]
        if sign in _OPERATORS and len(dates) > 1:
            raise InputError(f"{value} may be {dates[0]} or {dates[1]}. Write one of those.")
        return cls(text.strip(), field, sign, value)


def _has_any(keys: Sequence[str]) -> Filter:
    return Combination("$or", tuple(Clause(key, "$glob", ("*",)) for key in keys))


def field_named(name: str, exposed: Collection[str]) -> str:
    spelt = {field.lower(): field for field in exposed}
    if (name := name.strip("\"' ").lower()) in spelt or name == "docid":
        return spelt.get(name, "id")
    near = "".join(f" Did you mean {spelt[one]}?" for one in get_close_matches(name, spelt, 1))
    raise InputError(f"There is no field {name!r}.{near} The fields are: {', '.join(exposed)}.")


def passes(rule: Filter | None, passage: Passage) -> bool:
    """As `matches`, for a filter that may hold `where`."""
    return rule is None or matches(rule, fields_of(passage))


def is_in_doubt(rule: Filter | None, passage: Passage) -> bool:
    """Whether a range of `where` cannot judge one of the passage's values."""
    if isinstance(rule, Combination):
        return any(is_in_doubt(part, passage) for part in rule.parts)
    if not (isinstance(rule, Clause) and rule.operator in RANGES):
        return False
    values = field_values(passage.metadata)
    return any(field == rule.field and rule.cannot_judge(value) for field, value in values)
