"""How metadata values compare. Files and stores spell one value in several ways."""

from __future__ import annotations

import math
import operator
import re
import unicodedata
from collections.abc import Iterator
from datetime import date, time
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from uuid import UUID

from iter_plugins.core.errors import FilterError

Scalar = str | int | float
RANGES = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
LOCAL_DATE = re.compile(
    r"\d{1,2}([./-])\d{1,2}\1\d{4}\b.*|\d\d?/\d\d?/\d\d\b.*"
    r"|(?:\d\d?\.?[ -][^\W\d]{3,9}\.?[ -]|[^\W\d]{3,9}\.? \d\d?, )\d{4}"
)
_YEAR_FIRST = re.compile(r"^(\d{4})[./](\d\d)[./](\d\d)\b")
_AROUND_A_NUMBER = re.compile(r"^[$€£¥] ?| ?[$€£¥]$|(?<=\d)[ '](?=\d{3}\b)")
GROUPED_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_NUMBERS = {  # with the marks for thousands and for decimals
    re.compile(r"[-+]?\d{1,300}(\.\d+)?([eE][-+]\d\d?)?"): ("", "."),
    re.compile(r"-?\d{1,3}(,\d{3}){1,9}(\.\d+)?"): (",", "."),
    re.compile(r"-?\d{1,3}(\.\d{3}){1,9}(,\d+)?"): (".", ","),
    re.compile(r"-?\d{1,300},\d+"): ("", ","),
}
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}


def as_scalar(value: object) -> Scalar | None:
    """None for what no filter can see."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, Scalar):
        # SQLite's integers end at 64 bits.
        return str(value) if isinstance(value, int) and abs(value) >= 2**63 else value
    if isinstance(value, date | time):
        return value.isoformat()
    if value is None or isinstance(value, UUID | Decimal | PurePath):
        return None if value is None else str(value)
    return str(value) if type(value).__str__ is not object.__str__ else None


def number_in(text: str) -> int | float | None:
    for pattern, (thousands, decimals) in _NUMBERS.items():
        if pattern.fullmatch(text):
            digits = text.replace(thousands, "").replace(decimals, ".")
            return (
                int(digits) if digits.lstrip("+-").isdigit() and len(digits) < 19 else float(digits)
            )
    return None


def spellings(value: Scalar, excluding: bool) -> Iterator[Scalar]:
    """What counts as equal to the value. A filter that excludes also takes doubtful cases."""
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
    """Whether the value is in a range. None where the two cannot be compared."""
    if isinstance(value, str) and (
        LOCAL_DATE.fullmatch(value)
        or (
            not isinstance(bound, str)
            and "," in value
            and GROUPED_OR_DECIMAL.fullmatch(_bare(value))
        )
    ):
        raise FilterError(
            f"The range on {field!r} is in doubt: the field holds dates such as 01/02/2024 or "
            "numbers such as 1,200, which can be read in two ways. Store dates as 2024-02-01, and "
            "numbers without a mark for thousands."
        )
    if isinstance(value, str) and isinstance(bound, str):
        return bool(RANGES[name](*(_YEAR_FIRST.sub(r"\1-\2-\3", one) for one in (value, bound))))
    left, right = (number_in(_bare(one)) if isinstance(one, str) else one for one in (value, bound))
    return None if left is None or right is None else bool(RANGES[name](left, right))


def _bare(number: str) -> str:
    """Without a currency sign or spaces between thousands, and in ASCII's digits."""
    return _AROUND_A_NUMBER.sub("", unicodedata.normalize("NFKC", number))
