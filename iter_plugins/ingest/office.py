"""Reading Word, PowerPoint and Excel files."""

from __future__ import annotations

import io
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime, time
from pathlib import Path
from typing import Any

import mammoth
import openpyxl
import pptx
from selectolax.lexbor import LexborHTMLParser

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_UNPACKED_BYTES
from iter_plugins.ingest.html import from_page
from iter_plugins.ingest.records import StructuredText, of_pages
from iter_plugins.system.files import read_bytes

_WORD_STYLES = "p[style-name='Title'] => h1:fresh\n" + "\n".join(
    f"p[style-name='toc {level}'] => !" for level in range(1, 10)
)


def word_document(path: Path) -> StructuredText:
    with _opened(path, "Word") as file:
        no_images = mammoth.images.img_element(lambda _: {})
        markup = mammoth.convert_to_html(
            file, style_map=_WORD_STYLES, convert_image=no_images
        ).value
    return from_page(LexborHTMLParser(markup), is_web_page=False)


def slides_document(path: Path) -> StructuredText:
    """A slide is a page."""
    with _opened(path, "PowerPoint") as file:
        pages, titles = [], []
        for slide in pptx.Presentation(file).slides:
            title = slide.shapes.title
            titles.append(" ".join(title.text.split()) if title else "")
            blocks = list(_blocks(shape for shape in slide.shapes if shape != title))
            if slide.has_notes_slide and slide.notes_slide.notes_text_frame:
                blocks.append(slide.notes_slide.notes_text_frame.text)
            body = "\n\n".join(filter(str.strip, blocks))
            pages.append(
                f"## {titles[-1]}\n\n{body}" if titles[-1] and body else body or titles[-1]
            )
    return of_pages(pages, next(iter(titles), ""))


def sheets_document(path: Path) -> StructuredText:
    """A sheet is a section that holds a table."""
    with (
        _opened(path, "Excel") as file,
        closing(openpyxl.load_workbook(file, True, data_only=True)) as book,
    ):
        sections = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some writers state them wrongly
            if table := _table(map(_shown, row) for row in sheet.iter_rows()):
                sections.append(f"## {sheet.title}\n\n{table}")
    return StructuredText("\n\n".join(sections))


@contextmanager
def _opened(path: Path, program: str) -> Iterator[io.BytesIO]:
    file = io.BytesIO(read_bytes(path, MAX_UNPACKED_BYTES))
    try:
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES:,} bytes")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, never of text
            yield file
    except Exception as error:  # a damaged file can fail in any way
        raise InputError(
            f"{path} is not a readable {program} file ({error}). Remove its password, or save it "
            "again."
        ) from None


def _blocks(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in sorted(shapes, key=lambda shape: (shape.top or 0, shape.left or 0)):
        if hasattr(shape, "shapes"):
            yield from _blocks(shape.shapes)
        elif getattr(shape, "has_table", False):
            yield _table([cell.text for cell in row.cells] for row in shape.table.rows)
        elif shape.has_text_frame:
            lines = [p for p in shape.text_frame.paragraphs if p.text.strip()]
            texts = [f"{'  ' * p.level}- {' '.join(p.text.split())}" for p in lines]
            yield "\n".join(texts) if len(lines) > 1 else shape.text_frame.text.replace("\v", " ")


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if type(value) in (int, float):
        return f"{value * 100:.12g}%" if "%" in cell.number_format else f"{value:.15g}"
    return "" if value is None else str(value)


def _table(rows: Iterable[Iterable[str]]) -> str:
    """Lines of a single cell above the header are the table's title."""
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows)
    filled = [row for row in cells if any(row)]
    header = next((n for n, row in enumerate(filled[:20]) if sum(map(bool, row)) > 1), 0)
    titles, filled = ["".join(row) + "\n" for row in filled[:header]], filled[header:]
    columns = sorted({n for row in filled for n, cell in enumerate(row) if cell})
    lines = [[row[n] if n < len(row) else "" for n in columns] for row in filled]
    lines[1:1] = [["---"] * len(columns)] if lines else []
    return "\n".join([*titles, *(f"| {' | '.join(line)} |" for line in lines)])
