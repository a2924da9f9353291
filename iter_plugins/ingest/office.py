"""Reading PowerPoint and Excel files."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl

from iter_plugins.ingest import grids
from iter_plugins.ingest.drawings import (
    Element,
    Package,
    attribute,
    opened,
    paragraphs,
    tag,
    text_of,
)
from iter_plugins.ingest.numbers import shown
from iter_plugins.ingest.records import LeftOut, StructuredText, of_pages

_MOST_MERGED = 10_000
"""The most cells of one merged range that get its value."""


class _Item(NamedTuple):
    """A paragraph of a shape, as an item of a Markdown list."""

    depth: int
    marker: str
    text: str


def slides_document(path: Path) -> StructuredText:
    """Read a .pptx file as Markdown, with each slide as a page.

    Hidden slides are listed in `left_out` instead.
    """
    pages: list[str] = []
    titles: list[str] = []
    left_out: list[LeftOut] = []
    with opened(path, "PowerPoint") as package:
        [main] = package.parts("", "officeDocument")
        related = package.related(main)
        for number, listed in enumerate(package.xml(main).iterfind("{*}sldIdLst/{*}sldId"), 1):
            part = next(related[value][1] for key, value in listed.items() if key.endswith("}id"))
            slide = package.xml(part)
            title, body = _slide(package, part, slide)
            page = f"## {title}\n\n{body}" if title and body else body or title
            if slide.get("show") in ("0", "false"):
                left_out.append(LeftOut(f"the hidden slide {number}", page))
                page = ""
            if next(slide.iter("{*}oleObj"), None) is not None:
                left_out.append(LeftOut(f"an embedded object on slide {number}"))
            pages.append(page)
            if page:
                titles.append(title)
    return of_pages(pages, next(iter(titles), ""), left_out)


def _slide(package: Package, part: str, slide: Element) -> tuple[str, str]:
    """Return a slide's title, and its other text with its notes and comments."""
    related = package.related(part)
    title = ""
    blocks: list[str] = []
    for shape in _shapes(slide.find("{*}cSld/{*}spTree")):
        if not title and _placeholder(shape) in ("title", "ctrTitle"):
            title = " ".join(paragraphs(shape).split())
        elif tag(shape) == "graphicFrame":
            blocks += map(_slide_table, shape.iter("{*}tbl"))
            blocks += package.drawn(shape, related)
        elif _placeholder(shape) != "sldNum":
            blocks.append(_shape_text(shape))
    for notes in map(package.xml, package.parts(part, "notesSlide")):
        blocks += [
            paragraphs(shape)
            for shape in notes.iter("{*}sp")
            if _placeholder(shape) in ("body", "")
        ]
    for comments in map(package.xml, package.parts(part, "comments")):
        blocks += [
            f"Comment: {comment.findtext('{*}text') or paragraphs(comment)}"
            for comment in comments.iter("{*}cm")
        ]
    return title, "\n\n".join(filter(str.strip, blocks))


def _shapes(group: Element) -> Iterator[Element]:
    """Yield the shapes, groups unpacked and pictures left out, from the top left.

    A placeholder without its own place comes first.
    """

    def place(shape: Element) -> tuple[int, int]:
        corner = shape.find(".//{*}off")
        y = attribute(corner, "y")
        x = attribute(corner, "x")
        return (int(y), int(x)) if (x + y).replace("-", "").isdigit() else (0, 0)

    for shape in sorted(group, key=place):
        if tag(shape) in ("grpSp", "AlternateContent", "Choice"):
            yield from _shapes(shape)
        elif tag(shape) in ("sp", "graphicFrame", "cxnSp"):
            yield shape


def _placeholder(shape: Element) -> str:
    """Return the type of placeholder that the shape is, such as "title", or an empty string."""
    return attribute(shape.find("*/{*}nvPr/{*}ph"), "type")


def _shape_text(shape: Element) -> str:
    """Return a shape's paragraphs as a Markdown list, or as plain text if it is one bullet."""
    items: list[_Item] = []
    counts: Counter[int] = Counter()
    for paragraph in shape.iter("{*}p"):
        text = " ".join(text_of(paragraph).split())
        if not text:
            continue
        depth = int(attribute(paragraph.find("{*}pPr"), "lvl") or 0)
        numbering = paragraph.find("{*}pPr/{*}buAutoNum")
        # Deeper levels start again, and after a bullet its own level does too.
        counts = Counter({level: count for level, count in counts.items() if level <= depth})
        if numbering is None:
            counts[depth] = 0
            marker = "-"
        else:
            counts[depth] += 1
            first = int(attribute(numbering, "startAt") or 1)
            marker = f"{first + counts[depth] - 1}."
        items.append(_Item(depth, marker, text))
    if len(items) == 1 and items[0].marker == "-":
        return items[0].text
    return "\n".join(f"{'  ' * depth}{marker} {text}" for depth, marker, text in items)


def _slide_table(table: Element) -> str:
    """Return a slide's table as Markdown."""
    rows: list[list[str]] = []
    for row in table.iter("{*}tr"):
        cells: list[str] = []
        for cell in row.findall("{*}tc"):
            if cell.get("vMerge") in ("1", "true") and rows and len(cells) < len(rows[-1]):
                cells.append(rows[-1][len(cells)])
            else:
                is_spanned = cell.get("hMerge") in ("1", "true") and cells and not rows
                cells.append(cells[-1] if is_spanned else paragraphs(cell))
        rows.append(cells)
    return grids.table(grids.joined_header(rows))


def sheets_document(path: Path) -> StructuredText:
    """Read an Excel file as Markdown, with each visible sheet as a section.

    A formula gives its stored result, or else its own text. Hidden sheets are listed in `left_out`.
    """
    sections: list[str] = []
    left_out: list[LeftOut] = []
    with opened(path, "Excel") as package:
        book = openpyxl.load_workbook(package.file, data_only=True, keep_links=False)
        [main] = package.parts("", "officeDocument")
        related = package.related(main)
        for listed in package.xml(main).iter("{*}sheet"):
            name = listed.get("name")
            _, part = related.get(attribute(listed, "id"), ("", ""))
            formulas = dict(_uncalculated(package.xml(part)))
            blocks: list[str] = []
            if name in book and hasattr(book[name], "_cells"):
                blocks += _cells(book[name], formulas)
            for drawing in package.parts(part, "drawing"):
                root = package.xml(drawing)
                blocks += [paragraphs(root), *package.drawn(root, package.related(drawing))]
            text = "\n\n".join(filter(None, blocks))
            if listed.get("state", "visible") != "visible":
                left_out.append(LeftOut(f"the hidden sheet {name!r}", f"{name}\n{text}"))
            elif text:
                sections.append(f"## {name}\n\n{text}")
                rule = f"the result of a formula on {name!r}, never calculated (save it in Excel)"
                left_out += [LeftOut(rule)] * len(formulas)
    return StructuredText("\n\n".join(sections), left_out=left_out)


def _uncalculated(sheet: Element) -> Iterator[tuple[str, str]]:
    """Yield the coordinate and the formula of each cell whose result was never stored."""
    for formula in sheet.iterfind("{*}sheetData/{*}row/{*}c/{*}f"):
        cell = formula.getparent()
        if not cell.findtext("{*}v") and (cell.get("t") != "str" or cell.find("{*}v") is None):
            yield cell.get("r"), f"={formula.text or '?'}"


def _cells(sheet: Any, formulas: dict[str, str]) -> Iterator[str]:
    """Yield a sheet's cells as Markdown, and then each of its comments.

    `formulas` has the text for cells without a stored result, by coordinate.
    """
    rows: defaultdict[int, dict[int, str]] = defaultdict(dict)
    comments: list[str] = []
    # Its public ways make every empty cell up to the last that has a style.
    for (row, column), cell in sheet._cells.items():  # noqa: SLF001
        if cell.value is not None or (formulas and cell.coordinate in formulas):
            text = shown(cell.value, cell.number_format)
            rows[row][column] = text or formulas.get(cell.coordinate, "")
        if cell.comment:
            comments.append(f"Comment on {cell.coordinate}: {' '.join(cell.comment.text.split())}")
    columns = sorted({column for cells in rows.values() for column in cells})
    _fill_merged_cells(sheet, rows)
    lines: list[list[str]] = []
    for row in sorted(rows):
        if row - 1 not in rows:
            lines.append([])
        lines.append([rows[row].get(column, "") for column in columns])
    yield grids.sheet(lines)
    yield from comments


def _fill_merged_cells(sheet: Any, rows: dict[int, dict[int, str]]) -> None:
    """Copy, in `rows`, each merged range's text to its other cells, unless a title or amount."""
    for merged in sheet.merged_cells.ranges:
        text = rows.get(merged.min_row, {}).get(merged.min_col, "")
        # An amount that is written twice would be added twice.
        if not text or grids.is_amount(text):
            continue
        for row, column in islice(merged.cells, _MOST_MERGED):
            is_title = column > merged.min_col and set(rows.get(row, {})) <= {merged.min_col}
            if row in rows and not is_title:
                rows[row][column] = text
