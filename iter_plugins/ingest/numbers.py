"""Numbers as their formats show them. Dates are written as ISO dates, to compare."""

from __future__ import annotations

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from operator import eq, ge, gt, le, lt, ne
from typing import NamedTuple

_SECTION = re.compile(r"""(?:"[^"]*"|\\.|\[[^\]]*\]|[^;])*""")
_TOKEN = re.compile(
    r""""([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|(General|[Ee][+-]0+|.)""",
    re.IGNORECASE,
)
_CONDITION = re.compile(r"\[(<=|>=|<>|[<>=])(-?[\d.]+)\]")
_COMPARE = {"<": lt, "<=": le, ">": gt, ">=": ge, "=": eq, "<>": ne}
_ROMAN = [(1000, "M"), (900, "CM"), (500, "D"), (400, "CD"), (100, "C"), (90, "XC"), (50, "L"),
          (40, "XL"), (10, "X"), (9, "IX"), (5, "V"), (4, "IV"), (1, "I")]  # fmt: skip
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)
_DIGIT_CODES = "0#?"
"""The codes that stand for a digit in a number format."""


class _Token(NamedTuple):
    """A part of a number format: a code such as 0 or %, or else literal text."""

    code: str
    literal: str


def shown(value: object, number_format: str = "General") -> str:
    """Return a cell's value as text, as a spreadsheet shows it under this number format.

    Dates are written as ISO dates, and a number that the format hides is written all the same.
    """
    if isinstance(value, datetime):
        return _shown_datetime(value, number_format)
    if isinstance(value, timedelta):
        sign = "-" if value.days < 0 else ""
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, date | time):
        return value.isoformat()
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return str(value)
    section, needs_minus = _section_for(value, number_format)
    tokens = [
        _Token(code=match[4] or "", literal=match[1] or match[2] or match[3] or "")
        for match in _TOKEN.finditer(section)
    ]
    text = _written(Decimal(f"{abs(value):.15g}"), tokens).strip()
    if re.search(r"\d", text) or (text and not value):
        return f"-{text}" if needs_minus else text
    # A format may hide a number or put a word in its place.
    return f"{text} {value:.15g}".strip()


def _shown_datetime(value: datetime, number_format: str) -> str:
    """Return the ISO date, with the time unless that is midnight and the format shows none."""
    if value.microsecond and value.year < 9999:
        value += timedelta(seconds=0.5)  # rounds to the nearest second
    day = value.date().isoformat()
    if value.time() == time() and "h:m" not in number_format.lower():
        return day
    hour = str(value.hour) if re.search("(?i)(?<!h)h:", number_format) else f"{value:%H}"
    return f"{day} {hour}:{value:%M:%S}"


def _section_for(value: float, number_format: str) -> tuple[str, bool]:
    """Return the section of the format that applies, and whether a minus must be put before it."""
    sections: list[str] = []
    at = 0
    while at <= len(number_format):
        sections.append(_SECTION.match(number_format, at)[0])  # type: ignore[index]
        at += len(sections[-1]) + 1
    is_negative = value < 0
    if _CONDITION.search(number_format):
        for section in sections:
            condition = _CONDITION.search(section)
            if not condition or _COMPARE[condition[1]](value, float(condition[2])):
                shows_sign = re.search(r"[-(]", _CONDITION.sub("", section))
                return section, is_negative and not shows_sign
        return "General", is_negative
    if is_negative and len(sections) > 1:  # a colour alone may be all that shows the sign
        visible = re.sub(r"\[.*?\]|_.", "", sections[1])
        return sections[1], not re.search(r"[-(\u2212\u25b2\u25b3]", visible)
    if not value and len(sections) > 2:
        return sections[2], False
    return sections[0], is_negative


def _written(value: Decimal, tokens: list[_Token]) -> str:
    """Return a number that is not negative as one section of a format writes it."""
    codes = "".join(code[:1] or " " for code, _ in tokens)
    texts = [code or literal for code, literal in tokens]
    digit_places = [at for at, code in enumerate(codes) if code in _DIGIT_CODES]
    value *= 100 ** codes.count("%")
    if not digit_places:
        return "".join(
            f"{value:f}" if code.lower() in ("general", "@") else (code or literal)
            for code, literal in tokens
        )
    first = digit_places[0]
    last = digit_places[-1]
    number_start = first - 1 if codes[:first].endswith(".") else first
    before = "".join(texts[:number_start])
    after = texts[last + 1 :]
    if fixed := re.search(r"[?#0]/([1-9]\d*)$", "".join(texts)):
        denominator = int(fixed[1])
        whole, numerator = divmod(round(value * denominator), denominator)
        fraction = f"{numerator}/{denominator}" if numerator else ""
        return f"{before}{whole if whole or not numerator else ''} {fraction}".strip()
    if "/" in codes[first:last]:
        largest_denominator = 10 ** (last - codes.index("/")) - 1
        return f"{before}{_as_fraction(value, largest_denominator)}".strip() + "".join(after)
    if exponent := next((text for text in after if re.fullmatch(r"[Ee][+-]0+", text)), None):
        precision = len(codes[first : last + 1].partition(".")[2])
        return f"{before}{float(value):.{precision}E}" + "".join(after).replace(exponent, "")
    # Each comma right after the digits divides by a thousand.
    remaining_codes = codes[last + 1 :].lstrip(",")
    commas = len(after) - len(remaining_codes)
    after = after[commas:]
    if remaining_codes.startswith("."):
        after = after[1:]
    number = _as_decimal(value / 1000**commas, codes, texts, first, last)
    return before + number + "".join(after)


def _as_fraction(value: Decimal, largest_denominator: int) -> str:
    """Return the whole part, a space and the nearest fraction. A part that is zero is left out."""
    fraction = Fraction(value % 1).limit_denominator(largest_denominator)
    whole = int(value + 1) if fraction == 1 else int(value)
    return f"{whole or ''} {fraction if fraction % 1 else ''}"


def _as_decimal(value: Decimal, codes: str, texts: list[str], first: int, last: int) -> str:
    """Return the number rounded, padded and grouped as the codes from `first` to `last` say."""
    point = codes.index(".") if "." in codes[max(first - 1, 0) : last] else last + 1
    decimals = [code for code in codes[point : last + 1] if code in _DIGIT_CODES]
    rounded = value.quantize(Decimal(10) ** -len(decimals), context=_EXACT)
    whole, _, fraction = f"{rounded:f}".partition(".")
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    fewest_digits = len(re.sub("[^0#?]", "", codes[first:point]).lstrip("#?"))
    whole = whole.lstrip("0").rjust(max(fewest_digits, 1), "0")
    if "," in codes[first:point]:
        whole = f"{int(whole):,}"
    else:  # as in a telephone number, text may stand between the digits
        digits = list(whole)
        from_the_right: list[str] = []
        for at in reversed(range(first + 1, point)):
            if codes[at] not in _DIGIT_CODES:
                from_the_right.append(texts[at])
            elif digits:
                from_the_right.append(digits.pop())
        whole = "".join([*digits, *reversed(from_the_right)])
    return f"{whole}.{fraction}" if fraction else whole


def spelt(number: int, style: str) -> str:
    """Return a list item's number in a style that is named as in Word, such as "lowerRoman".

    An unknown style, or a number outside the style's range, gives digits.
    """
    if style.endswith("Letter") and 0 < number < 1000:
        text = chr(ord("A") + (number - 1) % 26) * ((number + 25) // 26)
    elif style.endswith("Roman") and 0 < number < 4000:
        text = ""
        for value, letters in _ROMAN:
            count, number = divmod(number, value)
            text += letters * count
    else:
        return f"{number:02}" if style == "decimalZero" else str(number)
    return text.lower() if style.startswith("lower") else text
