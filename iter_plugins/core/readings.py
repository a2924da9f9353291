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

_RIVALS = {
    "day first": "month first",
    "month first": "day first",
    "decimal point": "decimal comma",
    "decimal comma": "decimal point",
}
"""For each convention, the one that reads the same text differently."""
_DATE_FORMATS = {
    "": "%Y/%m/%d %Y.%m.%d %Y-%m-%d %d.%m.%Y %d_%B_%Y %d_%b_%Y %B_%d_%Y %b_%d_%Y %d-%b-%Y %d-%b-%y "
    "%B_%Y %b_%Y %m/%Y %Y/%m",
    "day first": "%d/%m/%Y %d-%m-%Y %d/%m/%y",
    "month first": "%m/%d/%Y %m-%d-%Y %m/%d/%y",
}
"""The formats of `strptime` by convention. An underscore stands for a space."""
_MAY_BE_DATE = re.compile(
    r"(?=.*\d\d)([\w.,]{1,10}(?:[ ./-][\w.,]{1,10}){1,2}?)(?:,? (\d\d?:\d\d.*))?"
)
_NOT_PART_OF_DATE = re.compile(r"(?<=\d)(?:st|nd|rd|th)\b|,|(?<=[a-z])\.")
_ONE_NUMBER = re.compile(r"(\D*)(\d(?:[\d.,]*\d)?)(\D*)")


class Reading(NamedTuple):
    """One way to understand a value, as something that can be compared."""

    kind: str
    """Only readings of one kind compare: "date", "number", "text", or a shape such as "# kg"."""
    key: Any
    """What is compared. For a date it is the ISO text, as long as the date is precise."""
    convention: str = ""
    """What the writer must have followed, if there is a rival: "day first" and the like."""


@lru_cache(maxsize=4096, typed=True)
def readings_of(value: Scalar) -> tuple[Reading, ...]:
    """Return the ways to read a value: two for 03/04/2024 or 1,200, and none for "Q1 2024"."""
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
    """Return the ways to read a model's bound: numbers are English, and 2024 may be a year."""
    readings = readings_of(text)
    if len(readings) > 1:
        readings = tuple(reading for reading in readings if reading.convention != "decimal comma")
    if re.fullmatch(r"[0-9]{4}", text):
        return (*readings, Reading("date", text))
    return readings


def ruled_out_by(values: Iterable[Scalar]) -> frozenset[str]:
    """Return the conventions that a field does not follow, as values of it fit only the rival.

    If the values follow both of two rivals, neither is ruled out.
    """
    followed = {found[0].convention for found in map(readings_of, values) if len(found) == 1}
    rivals = {_RIVALS[convention] for convention in followed if convention}
    return frozenset(rivals - followed)


def _numbers(text: str, kind: str) -> Iterator[Reading]:
    """Yield the readings of the text as a number, each of the given kind."""
    bare = bare_number(text)
    if GROUPED_OR_DECIMAL.fullmatch(bare):
        yield Reading(kind, float(bare.replace(",", "")), "decimal point")
        if not re.search("[$£]", text):
            yield Reading(kind, float(bare.replace(".", "").replace(",", ".")), "decimal comma")
    elif (number := number_in(bare)) is not None:
        yield Reading(kind, number, _decimal_convention(bare))


def _decimal_convention(number: str) -> str:
    """Return the convention that a number's points and commas show, or "" if it has none."""
    marks = re.findall("[.,]", number)
    if not marks:
        return ""
    only_groups_thousands = len(marks) > 1 and len(set(marks)) == 1
    if only_groups_thousands:
        return "decimal point" if marks[-1] == "," else "decimal comma"
    return "decimal point" if marks[-1] == "." else "decimal comma"


def _dates(text: str) -> Iterator[Reading]:
    """Yield the readings of the text as a date, which may have a time."""
    parts = _MAY_BE_DATE.fullmatch(text.strip())
    if parts is None:
        return
    day = "_".join(_NOT_PART_OF_DATE.sub("", parts[1]).split())
    time = _time_of(parts[2]) if parts[2] else ""
    if time is None:
        return
    conventions: dict[str, str] = {}
    for convention, formats in _DATE_FORMATS.items():
        for date_format in formats.split():
            with suppress(ValueError):
                date = datetime.strptime(day, date_format).date().isoformat()
                key = f"{date}{time}" if "%d" in date_format else date[:7]
                conventions[key] = "" if key in conventions else convention  # 03/03/2024 needs none
    for key, convention in conventions.items():
        yield Reading("date", key, convention)


def _time_of(text: str) -> str | None:
    """Return a time of day as it ends an ISO date, such as "T14:30", or None if it is not one."""
    for time_format in ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p"):
        with suppress(ValueError):
            time = datetime.strptime(text, time_format)
            return time.strftime("T%H:%M:%S" if "%S" in time_format else "T%H:%M")
    return None
