"""The ways in which a value can be read as a date or a number, for the ranges of `where`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from iter_plugins.core.filters import GROUPED_OR_DECIMAL, Scalar, bare_number, number_in

ISO_DATE = re.compile(r"\d{4}-\d\d(?:-\d\d)?", re.ASCII)

_RIVALS = {"day first": "month first", "decimal point": "decimal comma"}
_RIVALS |= {second: first for first, second in _RIVALS.items()}
_DATE_FORMATS = {
    "": "%Y/%m/%d %Y.%m.%d %Y-%m-%d %d.%m.%Y %d_%B_%Y %d_%b_%Y %B_%d_%Y %b_%d_%Y %d-%b-%Y %d-%b-%y "
    "%B_%Y %b_%Y %m/%Y %Y/%m",
    "day first": "%d/%m/%Y %d-%m-%Y %d/%m/%y",
    "month first": "%m/%d/%Y %m-%d-%Y %m/%d/%y",
}
_MAY_BE_DATE = re.compile(
    r"(?=.*\d\d)([\w.,]{1,10}(?:[ ./-][\w.,]{1,10}){1,2}?)(?:,? (\d\d?:\d\d.*))?"
)
_NOT_PART_OF_DATE = re.compile(r"(?<=\d)(?:st|nd|rd|th)\b|,|(?<=[a-z])\.")
_ONE_NUMBER = re.compile(r"(\D*)(\d(?:[\d.,]*\d)?)(\D*)")


class Reading(NamedTuple):
    kind: str
    """Only readings of one kind compare: "date", "number", "text", or a shape such as "# kg"."""
    key: Any
    """For a date, its ISO text, which is as long as the date is precise."""
    convention: str = ""
    """What the writer must have followed, if there is a rival: "day first" and the like."""


@lru_cache(maxsize=4096, typed=True)
def readings_of(value: Scalar) -> tuple[Reading, ...]:
    """Two for a value such as 03/04/2024 or 1,200, and none for one such as "Q1 2024"."""
    if not isinstance(value, str):
        return (Reading("number", value),)
    if ISO_DATE.match(value):
        return (Reading("date", value.replace(" ", "T", 1)),)
    if found := tuple(_numbers(value, "number")) or tuple(_dates(value)):
        return found
    if parts := _ONE_NUMBER.fullmatch(value.lower()):
        return tuple(_numbers(parts[2], f"{parts[1]}#{parts[3]}"))
    return () if re.search(r"\d", value) else (Reading("text", value.lower()),)


def readings_of_bound(text: str) -> tuple[Reading, ...]:
    """As a model means it: numbers are English, and four digits may be a year."""
    readings = readings_of(text)
    if len(readings) > 1:
        readings = tuple(one for one in readings if one.convention != "decimal comma")
    return (*readings, Reading("date", text)) if re.fullmatch(r"[0-9]{4}", text) else readings


def ruled_out_by(values: Iterable[Scalar]) -> frozenset[str]:
    """The conventions that a field does not follow, as some of its values follow only the rival."""
    shown = {found[0].convention for found in map(readings_of, values) if len(found) == 1}
    return frozenset(_RIVALS[one] for one in shown if one and _RIVALS[one] not in shown)


def _numbers(text: str, kind: str) -> Iterator[Reading]:
    bare = bare_number(text)
    if GROUPED_OR_DECIMAL.fullmatch(bare):
        yield Reading(kind, float(bare.replace(",", "")), "decimal point")
        if not re.search("[$£]", text):
            yield Reading(kind, float(bare.replace(".", "").replace(",", ".")), "decimal comma")
    elif (number := number_in(bare)) is not None:
        marks = re.findall("[.,]", bare)
        is_grouping = len(marks) > 1 and len(set(marks)) == 1
        has_point = marks[-1:] == (["," if is_grouping else "."])
        convention = "decimal point" if has_point else "decimal comma"
        yield Reading(kind, number, convention if marks else "")


def _dates(text: str) -> Iterator[Reading]:
    if not (parts := _MAY_BE_DATE.fullmatch(text.strip())):
        return
    day = "_".join(_NOT_PART_OF_DATE.sub("", parts[1]).split())
    time = _time_of(parts[2]) if parts[2] else ""
    found: dict[str, str] = {}
    for convention, formats in _DATE_FORMATS.items() if time is not None else ():
        for one in formats.split():
            with suppress(ValueError):
                date = datetime.strptime(day, one).date().isoformat()
                key = f"{date}{time}" if "%d" in one else date[:7]
                found[key] = "" if key in found else convention  # 03/03/2024 needs none
    for key, convention in found.items():
        yield Reading("date", key, convention)


def _time_of(text: str) -> str | None:
    for one in ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p"):
        with suppress(ValueError):
            return datetime.strptime(text, one).strftime("T%H:%M:%S" if "%S" in one else "T%H:%M")
    return None
