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
    matches,
    number_in,
    values_of,
    with_iso_date,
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
"""The fields that a model may always name in `where`."""
_OPERATORS = {">=": "$gte", "<=": "$lte", ">": "$gt", "<": "$lt"}
_ZONE = re.compile(r"(?:Z|[+-]\d\d:?\d\d)$")
_COMPACT_DATE = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d")
"""Matches a date that is written as a number, such as 20260320."""
_START_OF_COMPACT_DATE = re.compile(r"(?:19|20)\d\d(?:\d\d)?")
_CLAUSE = re.compile(r"\s*([^<>=!:]+?)\s*(!=|==|[<>]=?|[=:])\s*(.+?)\s*", re.DOTALL)


@dataclass(frozen=True)
class Clause(Condition):
    """A glob or a range. It passes over what it cannot compare, which `Where.settled` reports."""

    ruled_out: frozenset[str] = frozenset()
    """The conventions for dates and numbers that the field's values do not follow."""

    def holds_for(self, value: Scalar, excluding: bool) -> bool:
        """Return whether the value matches the glob, or is in the range however it is read."""
        if self.operator in RANGES:
            return self._verdicts(value) == {True}
        texts = as_texts(value)
        if self.names_a_date:
            texts += [
                reading.key
                for reading in readings_of(value)
                if reading.kind == "date" and reading.convention not in self.ruled_out
            ]
        return any(self._glob.match(text.lower()) for text in texts)

    def cannot_judge(self, value: Scalar) -> bool:
        """Return whether it is in doubt if the value is in the range. "n/a" is just outside."""
        if self.operator not in RANGES:
            return False
        verdicts = self._verdicts(value)
        return len(verdicts) > 1 or (not verdicts and bool(re.search(r"\d", str(value))))

    def _verdicts(self, value: Scalar) -> set[bool]:
        """Return the range's verdicts under all the ways of reading the value and the bound."""
        return {
            bool(RANGES[self.operator](*_comparable(own, bound)))
            for own in readings_of(value)
            for bound in self.bounds
            if own.kind == bound.kind and own.convention not in self.ruled_out
        }

    @lazy
    def bounds(self) -> tuple[Reading, ...]:
        """The ways to read the range's bound."""
        return readings_of_bound(str(self.values[0]))

    @lazy
    def names_a_date(self) -> bool:
        """Whether the condition's value can be read as a date. A bare year is not."""
        return _names_a_date(str(self.values[0]))

    @lazy
    def globs(self) -> list[str]:
        """The lower-case globs, of which a value must match one.

        A day, month or year stands for every time in it, however it is written.
        """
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
        return re.compile("|".join(translate(glob.replace("[", "[[]")) for glob in self.globs))


def plain_bounds(rule: Condition) -> tuple[float | None, str | None]:
    """Return a range's bound as a number and as an ISO date, for an engine to compare with.

    Each is None where only `holds_for` can judge.
    """
    [bound] = rule.values
    if not isinstance(rule, Clause):
        if isinstance(bound, str):
            return number_in(bare_number(bound)), with_iso_date(bound)
        return bound, None
    keys = {reading.kind: reading.key for reading in rule.bounds}
    date = keys.get("date")
    if date is None or "T" in date:
        return keys.get("number"), None
    if rule.operator in ("$gt", "$lte"):
        date += chr(sys.maxunicode)  # so that it sorts after every time within the date
    return keys.get("number"), date


def _names_a_date(text: str) -> bool:
    return any(reading.kind == "date" for reading in readings_of(text))


def _are_compact_dates(values: Collection[Scalar]) -> bool:
    """Return whether there are values with digits, and all are dates such as 20260320."""
    with_digits = [str(value) for value in values if re.search(r"\d", str(value))]
    return bool(with_digits) and all(map(_COMPACT_DATE.fullmatch, with_digits))


def _comparable(own: Reading, bound: Reading) -> tuple[Any, Any]:
    """Return a value and a bound in forms that compare, with dates at the bound's precision."""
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
    """Return the texts under which a glob may match the value.

    SQLite has no booleans, and JSON's 2.0 is 2.
    """
    if isinstance(value, str):
        return [value]
    texts = [str(value), f"{value:.15g}"]
    if value == 0:
        texts.append("false")
    elif value == 1:
        texts.append("true")
    return texts


@dataclass(frozen=True)
class Where:
    """One condition as the model wrote it, and as a filter."""

    text: str
    field: str
    sign: str
    """The comparison as it was written, such as "=", "!=" or ">="."""
    value: str
    ruled_out: frozenset[str] = frozenset()
    """The conventions for dates and numbers that the field's values do not follow."""

    @lazy
    def rule(self) -> Filter:
        """The condition as a filter on all the metadata keys that may hold the field.

        An id is matched to the document's, a title to the file's name too, and pages count from 1.
        """
        parts: list[Filter] = [self._clause(key, self.value) for key in keys_of(self.field)]
        alternatives = [text.strip() for text in self.value.split("|")]
        if self.field == "id" and not self.is_range:
            # A glob is for the document's id, and reaches a chunk's number only after a #.
            parts = [self._clause("$document", self.value)]
            if chunks := "|".join(text for text in alternatives if "#" in text):
                parts.append(self._clause("$id", chunks))
        elif self.field == "title" and not self.is_range:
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

    @property
    def may_misread_compact_dates(self) -> bool:
        """Whether the bound may be a year or month: as a number, 2026 is less than 20240101."""
        return self.is_range and bool(_START_OF_COMPACT_DATE.fullmatch(self.value))

    def settled(self, values: Collection[Scalar]) -> Where:
        """Return the condition set to read dates and numbers as the field's `values` write them.

        Raises InputError if one of the values stays in doubt.
        """
        if not self.reads_values:
            return self
        if self.may_misread_compact_dates and _are_compact_dates(values):
            raise InputError(
                f"{self.text!r} cannot be compared with the values of {self.field}, which are "
                "dates such as 20260320. Write the bound in that form."
            )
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
        """Return this condition's range, or else a glob, on one key. It is not negated for "!="."""
        return Clause(key, _OPERATORS.get(self.sign, "$glob"), (value,), self.ruled_out)

    @classmethod
    def parse(cls, texts: Sequence[str], exposed: Collection[str]) -> list[Where]:
        """Parse a tool call's `where`, in which only the `exposed` fields may be named.

        One text may hold several conditions, joined by a comma, a semicolon, "&&" or "and".
        """
        if len(texts) > MAX_CLAUSES or any(len(text) > MAX_CLAUSE_CHARS for text in texts):
            raise InputError(
                f"where takes up to {MAX_CLAUSES} conditions of {MAX_CLAUSE_CHARS:,} characters."
            )
        names = "|".join(map(re.escape, exposed))
        joiner = re.compile(rf"(?:,|;|&&|\sand\s)\s*(?=(?:{names})\s*[!<>=])", re.IGNORECASE)
        return [cls._of(part, exposed) for text in texts for part in joiner.split(text)]

    @classmethod
    def _of(cls, text: str, exposed: Collection[str]) -> Where:
        """Parse one condition. Raise InputError if it is malformed or its bound is ambiguous."""
        if not (parts := _CLAUSE.fullmatch(text)):
            raise InputError(
                f'{text!r} is no condition. Write "title=*report*" or "FIELD>=VALUE". The fields '
                f"are: {', '.join(exposed)}."
            )
        field = field_named(parts[1], exposed)
        sign = parts[2]
        value = re.sub(r"""^(["'])(.*)\1$""", r"\2", parts[3])
        dates = [reading.key for reading in readings_of_bound(value) if reading.kind == "date"]
        if sign in _OPERATORS and len(dates) > 1:
            raise InputError(f"{value} may be {dates[0]} or {dates[1]}. Write one of those.")
        return cls(text.strip(), field, sign, value)


def _has_any(keys: Sequence[str]) -> Filter:
    """Return a filter that passes what has a value under one of the keys."""
    return Combination("$or", tuple(Clause(key, "$glob", ("*",)) for key in keys))


def field_named(name: str, exposed: Collection[str]) -> str:
    """Return the exposed field of this name in any case, or "id" for "docid".

    Any other name raises InputError, even a close one.
    """
    by_lower_case = {field.lower(): field for field in exposed}
    name = name.strip("\"' ").lower()
    if name in by_lower_case:
        return by_lower_case[name]
    if name == "docid":
        return "id"
    close = get_close_matches(name, by_lower_case, 1)
    hint = f" Did you mean {by_lower_case[close[0]]}?" if close else ""
    raise InputError(f"There is no field {name!r}.{hint} The fields are: {', '.join(exposed)}.")


def passes(rule: Filter | None, passage: Passage) -> bool:
    """Return whether the passage passes a filter, which may also name its id and title."""
    return rule is None or matches(rule, fields_of(passage))


def is_in_doubt(rule: Filter | None, passage: Passage) -> bool:
    """Return whether a range of `where` cannot judge one of the passage's values."""
    if isinstance(rule, Combination):
        return any(is_in_doubt(part, passage) for part in rule.parts)
    if not (isinstance(rule, Clause) and rule.operator in RANGES):
        return False
    return any(rule.cannot_judge(value) for value in values_of(passage.metadata, rule.field))
