"""Rows of cells as Markdown tables, each under its own header."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, zip_longest

Row = Sequence[str]
_FIGURE = re.compile(r"\W{0,3}\d[\d\W]*\w{0,3}\W*")


def table(rows: Iterable[Iterable[str]]) -> str:
    """The first row is the header. Empty rows and columns are left out."""
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows)
    filled = [row for row in cells if any(row)]
    columns = sorted({n for row in filled for n, cell in enumerate(row) if cell})
    lines = [[row[n] if n < len(row) else "" for n in columns] for row in filled]
    lines[1:1] = [["---"] * len(columns)] if lines else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def joined_header(rows: Sequence[Row]) -> list[Row]:
    """A header whose merged cells stand over a second row becomes one row: "2031 Q1"."""
    if len(rows) < 3 or any(is_amount(cell) for cell in rows[1]):
        return list(rows)
    pairs = list(zip_longest(rows[0], rows[1], fillvalue=""))
    if not any(
        top and top == beside and own != other for (top, own), (beside, other) in pairwise(pairs)
    ):
        return list(rows)
    return joined_header(
        [[" ".join(dict.fromkeys(filter(None, pair))) for pair in pairs], *rows[2:]]
    )


def sheet(rows: Iterable[Row]) -> str:
    """A sheet may hold several tables, with titles and notes between them."""
    return "\n\n".join(_parts([[cell.strip() for cell in row] for row in rows]))


def _parts(rows: Sequence[Row]) -> Iterator[str]:
    body: list[Row] = []
    lone: list[str] = []
    is_after_gap = False
    for row in rows:
        if len(values := list(filter(None, row))) < 2:
            is_after_gap |= not values
            if values and body and not is_after_gap and (not lone and is_amount(*values)):
                body.append(row)
            elif values:
                lone.append(values.pop())
            continue
        if not body or _is_header(row, body, is_after_gap, bool(lone)):
            yield from filter(None, [table(joined_header(body)), "\n".join(lone[:-1])])
            yield from (
                f"### {title}" if len(title) < 120 and "\n" not in title else title
                for title in lone[-1:]
            )
            body = []
        else:
            body += [
                [*[""] * next(n for n, cell in enumerate(row) if cell), label] for label in lone
            ]
        lone, is_after_gap = [], False
        body.append(row)
    yield from filter(None, [table(joined_header(body)), "\n".join(lone)])


def _is_header(row: Row, body: Sequence[Row], is_after_gap: bool, has_title: bool) -> bool:
    """In doubt it is: figures under a wrong header do more harm than figures without one."""
    if not (is_after_gap or has_title):
        return False
    if next(filter(None, row)) == next(filter(None, body[0])):
        return True
    if not any(map(is_amount, row)):
        return is_after_gap or any(map(is_amount, body[-1]))
    columns = {n for one in (*body[:3], body[-1]) for n, cell in enumerate(one) if cell}
    return is_after_gap and not columns.issuperset(n for n, cell in enumerate(row) if cell)


def is_amount(cell: str) -> bool:
    """Years and dates also head columns."""
    return bool(_FIGURE.fullmatch(cell)) and not re.match(r"(?:19|20)\d\d(?:$|[-/])", cell)
