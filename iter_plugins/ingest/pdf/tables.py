"""Finding a page's tables: their rows, and the lines that name their columns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from iter_plugins.ingest.pdf.lines import Line

_FIGURE = re.compile(
    r"[(\[]?[-+\u2212]?[$\u20ac\u00a3\u00a5]?\(?\.?\d(?:[\d,.^]*\d)?[)%x]{0,2}|[\u2014\u2013-]"
)
_BESIDE_A_FIGURE = re.compile(r"(?i)[$\u20ac\u00a3\u00a5%)*]{1,2}|n/?[am]|\(\w\)|\.\.\.")
_YEAR = re.compile(r"(?<![\d,.])(?:19|20)\d\d(?![\d%]|[,.]\d)")
_BULLET = re.compile(r"[\u2022\u25e6\u25aa\u2023\u25cf\uf0b7]|\(?\w{1,4}[.)] ")
_IN_BRACKETS = re.compile(r"\(.*\):?")
_WIDEST_CHARACTER = 0.62
"""The greatest average width of a character in a line of text, as a share of its size."""
_LEAST_GAPS = 4
"""A line is set in columns if it is so many times its size wider than its text can be."""
_LARGER = 1.2
"""A line that is so many times the size of a table's rows is not a part of it."""
_MOST_LINES_BETWEEN_ROWS = 4
"""The most lines that may stand between two rows of one table's body."""
_MOST_HEADER_LINES = 24
"""The most lines that a table's header may take."""
_MOST_HEADER_ROWS = 6
"""How many of a header's lines may be set in columns."""


class Table(NamedTuple):
    """The indices of the lines at which a table starts, its body starts, and it has ended."""

    start: int
    body: int
    end: int


def is_prose(line: Line) -> bool:
    """Return whether the line reads as running text: many words, mostly in lower case."""
    words = line.text.split()
    in_lower_case = sum(word[0].islower() for word in words)
    is_sentence = len(words) >= 12 or (len(words) >= 6 and line.text.endswith((".", ":")))
    return is_sentence and 2 * in_lower_case > len(words) and not _is_in_columns(line)


def tables_in(lines: Sequence[Line]) -> Iterator[Table]:
    """Yield the tables among a page's lines, in order."""
    rows = [at for at, line in enumerate(lines) if _is_row(line)]
    free_from = 0
    for group in _neighbouring(rows, lines):
        left = min(line.left for line in lines[group[0] : group[-1] + 1])
        right = max(lines[at].right for at in group)
        with_values = [at for at in group if _has_values(lines[at], left, right)]
        if with_values and group.index(with_values[0]) < _MOST_HEADER_ROWS:
            first = with_values[0]
        else:  # in a table of words, the first row names the columns
            first = group[0] + 1
        above = _lines_above(first, free_from, lines)
        header = _header_lines(above, group, lines, left, right)
        body_rows = sum(at >= first for at in group)
        if body_rows >= 2 or (body_rows and header and with_values):
            end = group[-1] + 1
            if header:
                yield Table(header[0], header[-1] + 1, end)
            else:
                yield Table(first, first, end)
            free_from = end


def by_period(header: str, rows: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield the header and the rows of each of a table's periods.

    Where the header names no year, a line such as "2018:" is part of the header of the rows below.
    """
    period = ""
    part: list[str] = []
    for at, row in enumerate(rows):
        is_last = at == len(rows) - 1
        if is_last or _YEAR.search(header) or not _names_period(row):
            part.append(row)
            continue
        if part:
            yield f"{header} {period}".strip(), part
            period = ""
        period = f"{period} {row}".strip()
        part = []
    yield f"{header} {period}".strip(), part


def rows_of(lines: Sequence[Line]) -> list[str]:
    """Return the texts of a table's rows. A wrapped row becomes one line, with its figures."""
    rows: list[str] = []
    is_open = False
    for line in lines:
        words = line.text.split()
        has_label = not all(
            _FIGURE.fullmatch(word) or _BESIDE_A_FIGURE.fullmatch(word) for word in words
        )
        goes_on = (
            line.text[0].islower()
            or not has_label
            or re.search(r"(?:,| and| of| the)$", rows[-1] if rows else "")
        )
        if rows and goes_on and (is_open or not _is_row(line)):
            rows[-1] += f" {line.text}"
        else:
            rows.append(line.text)
        is_open = not _is_row(line) and not line.text.endswith(":")
    return rows


def figures_at_end(text: str) -> list[str]:
    """Return the figures that the text ends in, last first."""
    figures: list[str] = []
    for word in reversed(text.split()):
        if _FIGURE.fullmatch(word):
            figures.append(word)
        elif not _BESIDE_A_FIGURE.fullmatch(word):
            break
    return figures


def _is_in_columns(line: Line) -> bool:
    """Return whether the line is so much wider than its text that it must have gaps."""
    widest = len(line.text) * _WIDEST_CHARACTER
    if not line.text.isascii() and max(line.text) >= "\u2e80":  # East Asian characters are wider
        widest *= 2
    return line.right - line.left > (widest + _LEAST_GAPS) * line.size and " " in line.text


def _is_row(line: Line) -> bool:
    """Return whether the line may be a table's row: it ends in figures or is set in columns."""
    count = len(figures_at_end(line.text))
    return count >= 2 or (_is_in_columns(line) and bool(count or not _BULLET.match(line.text)))


def _is_only_years(line: Line) -> bool:
    """Return whether the line ends in several years, as the last line of a header does."""
    figures = figures_at_end(line.text)
    return len(figures) > 1 and all(map(_YEAR.fullmatch, figures))


def _names_period(row: str) -> bool:
    """Return whether the row holds a year and ends in no other figures, as "2018:" does."""
    return bool(_YEAR.search(row)) and all(map(_YEAR.fullmatch, figures_at_end(row.rstrip(":"))))


def _has_values(line: Line, left: float, right: float) -> bool:
    """Return whether a row of the table between `left` and `right` has figures other than years.

    A row with a label at the left, a digit anywhere and no year counts too.
    """
    first_words = line.text.split()[:2]
    if len(first_words) == 2 and all(map(_YEAR.fullmatch, first_words)):
        return False
    figures = [figure for figure in figures_at_end(line.text) if not _YEAR.fullmatch(figure)]
    if figures and not all(re.fullmatch(r"\(\d\)", figure) for figure in figures):
        return True
    has_label = line.left < left + (right - left) / 4
    return has_label and bool(re.search(r"(?<![(\d])\d", line.text)) and not _YEAR.search(line.text)


def _neighbouring(rows: Sequence[int], lines: Sequence[Line]) -> Iterator[list[int]]:
    """Yield the indices of each table's rows. Prose, larger type or new years end a table."""
    group: list[int] = []
    for at in rows:
        between = lines[group[-1] + 1 : at] if group else ()
        if group and _ends_table(group, between, lines[at], lines):
            # The next header's first lines may be set in columns too.
            valued = [place for place, row in enumerate(group) if figures_at_end(lines[row].text)]
            cut = valued[-1] + 1 if valued and not between else len(group)
            yield group[:cut]
            group = group[cut:]
        group.append(at)
    if group:
        yield group


def _ends_table(
    group: Sequence[int], between: Sequence[Line], row: Line, lines: Sequence[Line]
) -> bool:
    """Return whether `row`, or the lines before it, end the table whose rows are in `group`."""
    has_body = any(
        figures_at_end(lines[at].text) and not _is_only_years(lines[at]) for at in group[-2:]
    )
    most_between = _MOST_LINES_BETWEEN_ROWS if has_body else _MOST_HEADER_LINES
    if len(between) > most_between or sum(map(is_prose, between)) > 1:
        return True
    if any(line.size > 1.1 * row.size or line.text.endswith(".") for line in between):
        return True
    names_years = any(len(_YEAR.findall(line.text)) > 1 and not is_prose(line) for line in between)
    return has_body and (names_years or _is_new_header(row, between, lines[group[-1]]))


def _is_new_header(row: Line, between: Sequence[Line], last_row: Line) -> bool:
    """Return whether the row, or a line between it and the last, starts another table's header."""
    middle = (last_row.left + last_row.right) / 2
    is_over_columns = any(line.left > middle and len(line.text) > 3 for line in between)
    has_no_values = len(_YEAR.findall(row.text)) > 1 and all(
        map(_YEAR.fullmatch, figures_at_end(row.text))
    )
    return is_over_columns or has_no_values


def _lines_above(first: int, free_from: int, lines: Sequence[Line]) -> range:
    """Return the indices above line `first` that may be a header, up to prose or another table."""
    start = first
    while start > max(free_from, first - _MOST_HEADER_LINES):
        line = lines[start - 1]
        is_far = start < len(lines) and line.bottom - lines[start].bottom > 6 * line.size
        is_larger = first < len(lines) and line.size > _LARGER * lines[first].size
        if is_far or is_larger or (is_prose(line) and not _IN_BRACKETS.fullmatch(line.text)):
            break
        start -= 1
    return range(start, first)


def _header_lines(
    above: range, rows: Sequence[int], lines: Sequence[Line], left: float, right: float
) -> list[int]:
    """Return the indices of those lines above a table's body that name its columns or units."""

    def stands_alone(at: int) -> bool:
        others = (lines[other] for other in above if other != at)
        return all(abs(line.bottom - lines[at].bottom) > 0.7 * line.size for line in others)

    titles = [
        at
        for at in above
        if at < rows[0] and stands_alone(at) and _is_title(lines[at], left, right)
    ]
    below_titles = range(max(titles, default=above.start - 1) + 1, above.stop)
    naming = [at for at in below_titles if at in rows or _names_columns(lines[at], left, right)]
    if not naming:
        return []
    # The cells of a header are drawn one after the other, each in several lines.
    top = max(lines[at].bottom + 1.5 * lines[at].size for at in naming)
    beside = [
        at
        for at in below_titles
        if lines[at].bottom < top and lines[at].left > left + 0.25 * (right - left)
    ]
    return sorted({*naming, *beside})


def _is_title(line: Line, left: float, right: float) -> bool:
    """Return whether the line is centred over the table, and gives neither units nor a year."""
    width = right - left
    is_centred = abs(line.left + line.right - left - right) < 0.06 * width
    gives_units = _IN_BRACKETS.fullmatch(line.text) or _YEAR.search(line.text)
    return is_centred and line.left > left + 0.1 * width and not gives_units


def _names_columns(line: Line, left: float, right: float) -> bool:
    """Return whether the line stands over the table's figures, or gives units.

    One that reaches the table's right edge counts too.
    """
    width = right - left
    is_over_figures = (line.left + line.right) / 2 > left + 0.56 * width
    reaches_the_end = line.right > left + 0.9 * width
    return is_over_figures or reaches_the_end or bool(_IN_BRACKETS.fullmatch(line.text))
