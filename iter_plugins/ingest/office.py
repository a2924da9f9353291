"""Reading PowerPoint and Excel files."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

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


def slides_document(path: Path) -> StructuredText:
    """A slide is a page."""
    pages, titles, left_out = list[str](), list[str](), list[LeftOut]()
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
                title = page = ""
            left_out += [
                LeftOut(f"an embedded object on slide {number}") for _ in slide.iter("{*}oleObj")
            ][:1]
            pages.append(page)
            titles += [title] * bool(page)
    return of_pages(pages, next(iter(titles), ""), left_out)


def _slide(package: Package, part: str, slide: Element) -> tuple[str, str]:
    related, title, blocks = package.related(part), "", list[str]()
    for shape in _shapes(slide.find("{*}cSld/{*}spTree")):
        if not title and _placeholder(shape) in ("title", "ctrTitle"):
            title = " ".join(paragraphs(shape).split())
        elif tag(shape) == "graphicFrame":
            blocks += [*map(_slide_table, shape.iter("{*}tbl")), *package.drawn(shape, related)]
        elif _placeholder(shape) != "sldNum":
            blocks.append(_shape_text(shape))
    for notes in map(package.xml, package.parts(part, "notesSlide")):
        blocks += [
            paragraphs(one) for one in notes.iter("{*}sp") if _placeholder(one) in ("body", "")
        ]
    for comments in map(package.xml, package.parts(part, "comments")):
        blocks += [
            f"Comment: {one.findtext('{*}text') or paragraphs(one)}"
            for one in comments.iter("{*}cm")
        ]
    return title, "\n\n".join(filter(str.strip, blocks))


def _shapes(group: Element) -> Iterator[Element]:
    """From the top left. A placeholder without a place of its own comes first."""

    def place(shape: Element) -> tuple[int, int]:
        corner = shape.find(".//{*}off")
        y, x = (attribute(corner, axis) for axis in "yx")
        return (int(y), int(x)) if (x + y).replace("-", "").isdigit() else (0, 0)

    for shape in sorted(group, key=place):
        if tag(shape) in ("grpSp", "AlternateContent", "Choice"):
            yield from _shapes(shape)
        elif tag(shape) in ("sp", "graphicFrame", "cxnSp"):
            yield shape


def _placeholder(shape: Element) -> str:
    return attribute(shape.find("*/{*}nvPr/{*}ph"), "type")


def _shape_text(shape: Element) -> str:
    lines, counts = list[tuple[int, str, str]](), Counter[int]()
    for paragraph in shape.iter("{*}p"):
        if text := " ".join(text_of(paragraph).split()):
            depth, counter = (
                int(attribute(paragraph.find("{*}pPr"), "lvl") or 0),
                paragraph.find("{*}pPr/{*}buAutoNum"),
            )
            counts = Counter(
                {at: count for at, count in counts.items() if at < depth + (counter is not None)}
            )
            counts[depth] += counter is not None
            first = int(attribute(counter, "startAt") or 1)
            lines.append((depth, "-" if counter is None else f"{first + counts[depth] - 1}.", text))
    if len(lines) == 1 and lines[0][1] == "-":
        return lines[0][2]
    return "\n".join(f"{'  ' * depth}{mark} {text}" for depth, mark, text in lines)


def _slide_table(table: Element) -> str:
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
    """A sheet is a section. A merged cell's value stands in each of its cells."""
    sections, left_out = list[str](), list[LeftOut]()
    with opened(path, "Excel") as package:
        book = openpyxl.load_workbook(package.file, data_only=True, keep_links=False)
        [main] = package.parts("", "officeDocument")
        related = package.related(main)
        for listed in package.xml(main).iter("{*}sheet"):
            name, part = listed.get("name"), related.get(attribute(listed, "id"), ("", ""))[1]
            formulas = dict(_uncalculated(package.xml(part)))
            blocks = (
                list(_cells(book[name], formulas))
                if name in book and hasattr(book[name], "_cells")
                else []
            )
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
    for formula in sheet.iterfind("{*}sheetData/{*}row/{*}c/{*}f"):
        cell = formula.getparent()
        if not cell.findtext("{*}v") and (cell.get("t") != "str" or cell.find("{*}v") is None):
            yield cell.get("r"), f"={formula.text or '?'}"


def _cells(sheet: Any, formulas: dict[str, str]) -> Iterator[str]:
    rows, comments = defaultdict[int, dict[int, str]](dict), []
    # Its public ways make every empty cell up to the last that has a style.
    for (row, column), cell in sheet._cells.items():  # noqa: SLF001
        if cell.value is not None or (formulas and cell.coordinate in formulas):
            rows[row][column] = shown(cell.value, cell.number_format) or formulas.get(
                cell.coordinate, ""
            )
        if cell.comment:
            comments.append(f"Comment on {cell.coordinate}: {' '.join(cell.comment.text.split())}")
    columns = sorted({column for cells in rows.values() for column in cells})
    for merged in sheet.merged_cells.ranges:
        text = rows.get(merged.min_row, {}).get(merged.min_col, "")
        for row, column in islice(merged.cells, _MOST_MERGED) if text else ():
            # An amount that is written twice would be added twice.
            is_title = column > merged.min_col and set(rows.get(row, {})) <= {merged.min_col}
            if row in rows and not is_title and not grids.is_amount(text):
                rows[row][column] = text
    lines: list[list[str]] = []
    for row in sorted(rows):
        lines += [[]] * (row - 1 not in rows) + [[rows[row].get(column, "") for column in columns]]
    yield grids.sheet(lines)
    yield from comments
