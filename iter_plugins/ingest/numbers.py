"""Numbers as their formats show them. Dates are written as ISO dates, to compare."""

from __future__ import annotations

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from operator import eq, ge, gt, le, lt, ne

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


def shown(value: object, number_format: str = "General") -> str:
    if isinstance(value, datetime):
        value = value + timedelta(seconds=0.5) if value.microsecond and value.year < 9999 else value
        is_day = value.time() == time() and "h:m" not in number_format.lower()
        hour = str(value.hour) if re.search("(?i)(?<!h)h:", number_format) else f"{value:%H}"
        return value.date().isoformat() + f" {hour}:{value:%M:%S}" * (not is_day)
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return (
            "" if value is None else str(value).upper() if isinstance(value, bool) else str(value)
        )
    section, sign = _section_for(value, number_format)
    tokens = [(m[4] or "", m[1] or m[2] or m[3] or "") for m in _TOKEN.finditer(section)]
    text = _written(Decimal(f"{abs(value):.15g}"), tokens).strip()
    # A format may hide a number or put a word in its place.
    return (
        sign + text
        if re.search(r"\d", text) or (text and not value)
        else f"{text} {value:.15g}".strip()
    )


def _section_for(value: float, number_format: str) -> tuple[str, str]:
    """The part of the format that applies, and the sign that it does not write itself."""
    sections, at = [], 0
    while at <= len(number_format):
        sections.append(_SECTION.match(number_format, at)[0])  # type: ignore[index]
        at += len(sections[-1]) + 1
    if _CONDITION.search(number_format):
        for section in sections:
            if not (test := _CONDITION.search(section)) or _COMPARE[test[1]](value, float(test[2])):
                return section, "-" * (
                    value < 0 and not re.search(r"[-(]", _CONDITION.sub("", section))
                )
        return "General", "-" * (value < 0)
    if value < 0 and len(sections) > 1:  # a colour alone may be all that shows the sign
        return sections[1], "-" * (
            not re.search(r"[-(\u2212\u25b2\u25b3]", re.sub(r"\[.*?\]|_.", "", sections[1]))
        )
    return sections[2 if not value and len(sections) > 2 else 0], "-" * (value < 0)


def _written(value: Decimal, tokens: list[tuple[str, str]]) -> str:
    """Each token is a code such as 0 or %, or else literal text."""
    codes = "".join(code[:1] or " " for code, _ in tokens)
    texts = [code or literal for code, literal in tokens]
    places = [at for at, code in enumerate(codes) if code in "0#?"]
    value *= 100 ** codes.count("%")
    if not places:
        return "".join(
            f"{value:f}" if code.lower() in ("general", "@") else code or text
            for code, text in tokens
        )
    first, last = places[0], places[-1]
    before, after = "".join(texts[: first - codes[:first].endswith(".")]), texts[last + 1 :]
    if "/" in codes[first:last]:
        part = Fraction(value % 1).limit_denominator(10 ** (last - codes.index("/")) - 1)
        return (
            f"{before}{int(value + (part == 1)) or ''} {part if part % 1 else ''}".strip()
            + "".join(after)
        )
    if power := next((one for one in after if re.fullmatch(r"[Ee][+-]0+", one)), None):
        return (
            f"{before}{float(value):.{len(codes[first : last + 1].partition('.')[2])}E}"
            + "".join(after).replace(power, "")
        )
    scaling = len(codes[last + 1 :]) - len(codes[last + 1 :].lstrip(","))
    point = codes.index(".") if "." in codes[max(first - 1, 0) : last] else last + 1
    decimals = [code for code in codes[point : last + 1] if code in "0#?"]
    rounded = (value / 1000**scaling).quantize(Decimal(10) ** -len(decimals), context=_EXACT)
    whole, _, fraction = f"{rounded:f}".partition(".")
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    whole = whole.lstrip("0").rjust(
        max(len(re.sub("[^0#?]", "", codes[first:point]).lstrip("#?")), 1), "0"
    )
    if "," in codes[first:point]:
        whole = f"{int(whole):,}"
    else:  # as in a telephone number, text may stand between the digits
        digits, parts = list(whole), []
        for at in reversed(range(first + 1, point)):
            parts.append(texts[at] if codes[at] not in "0#?" else digits.pop() if digits else "")
        whole = "".join([*digits, *reversed(parts)])
    return (
        before
        + whole
        + "." * bool(fraction)
        + fraction
        + "".join(after[scaling + codes[last + 1 + scaling :].startswith(".") :])
    )


def spelt(number: int, style: str) -> str:
    """The number of a list's item. Styles are named as in Word."""
    if style.endswith("Letter") and 0 < number < 1000:
        text = chr(65 + (number - 1) % 26) * ((number + 25) // 26)
    elif style.endswith("Roman") and 0 < number < 4000:
        text = ""
        for value, letters in _ROMAN:
            text, number = text + letters * (number // value), number % value
    else:
        return f"{number:02}" if style == "decimalZero" else str(number)
    return text.lower() if style.startswith("lower") else text
