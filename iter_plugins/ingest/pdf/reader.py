"""From a PDF file to its text, page by page."""

from __future__ import annotations

import ctypes
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import pypdfium2
from pypdfium2 import raw

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_UNPACKED_BYTES
from iter_plugins.ingest.pdf.headings import Bookmark
from iter_plugins.ingest.pdf.layout import laid_out
from iter_plugins.ingest.pdf.lines import Line, lines_of
from iter_plugins.ingest.records import LeftOut, StructuredText
from iter_plugins.system.files import read_bytes

_lock = threading.Lock()  # PDFium is not safe across threads
_LONGEST_STAMP = 300
"""The most characters of text on a page-sized image that still counts as a scan."""
_FEWEST_SHARING = 3
"""How many files must have the same title before it counts as shared."""
_EMPTY_TITLE = re.compile(
    r"(?i)untitled|^microsoft \w+ - |\.(?:docx?|pdf|html?|indd|dvi|tex|xlsx?|pptx?)$"
)


def pdf_document(
    path: Path, *, ocr: bool = False, shared_titles: Collection[str] = ()
) -> StructuredText:
    """Read a PDF file as Markdown, with marks for its pages, sections and blocks.

    A title that says nothing, or is among `shared_titles`, gives way to the file's name. Scanned
    pages are read only with `ocr`, and are otherwise listed in `left_out`.
    """
    pages: list[list[Line]] = []
    notes: list[list[str]] = []
    left_out: list[LeftOut] = []
    with _opened(path) as pdf:
        for number, page in enumerate(pdf, 1):
            lines = lines_of(page)
            is_scan = _is_scan(page, lines)
            if is_scan and ocr:
                from iter_plugins.ingest.pdf.ocr import recognised_lines

                lines = recognised_lines(page) or lines
            elif is_scan:
                left_out.append(
                    LeftOut(f"page {number}, which is an image and needs ocr=True (--ocr)")
                )
            unnamed_count = sum(line.text.count("\ufffd") for line in lines)
            left_out += [LeftOut("a character that its font does not name")] * unnamed_count
            pages.append(lines)
            notes.append(list(_annotations(page)))
            page.close()
        title = _title_of(pdf, pages[0] if pages else [])
        bookmarks = list(_bookmarks(pdf))
    text, marks = laid_out(pages, notes, bookmarks, left_out)
    if not title or title in shared_titles:
        title = Path(path.name.removesuffix(".gz")).stem.replace("_", " ")
    return StructuredText(text, title, marks=marks, left_out=left_out)


def titles_shared_by(paths: Iterable[Path]) -> frozenset[str]:
    """Return the titles that at least three of the files have, and that so tell none apart.

    Files that cannot be read are passed over.
    """
    counts: Counter[str] = Counter()
    for path in paths:
        with suppress(InputError), _opened(path) as pdf:
            counts[_title_of(pdf, None)] += 1
    return frozenset(title for title, count in counts.items() if count >= _FEWEST_SHARING)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a PDF file while holding the lock. PDFium's errors become an InputError."""
    data = read_bytes(path, MAX_UNPACKED_BYTES)
    try:
        with _lock, closing(pypdfium2.PdfDocument(data)) as pdf:
            yield pdf
    except pypdfium2.PdfiumError as error:
        raise InputError(
            f"{path} is not a readable PDF ({error}). Remove its password, or export it again."
        ) from None


def _title_of(pdf: Any, first_page: list[Line] | None) -> str:
    """Return the file's own title, or else what stands out on its first page, or else ""."""
    own = " ".join(pdf.get_metadata_value("Title").split())
    if _says_something(own):
        return own
    if first_page is None:
        first_page = lines_of(pdf[0]) if len(pdf) else []
    largest = max((line.size for line in first_page), default=0)
    standing_out = [line.text for line in first_page if line.size == largest]
    title = " ".join(standing_out)
    opens_page = standing_out == [line.text for line in first_page[: len(standing_out)]]
    is_title = opens_page and len(standing_out) < min(len(first_page), 4)
    return title if is_title and _says_something(title) else ""


def _says_something(title: str) -> bool:
    """Return whether the title is mostly words, and not a number, a code or a file's name."""
    letters = sum(map(len, re.findall(r"[^\W\d_]{3,}|[^\W\0-\u2e7f]", title)))
    return 2 * letters > len(title.replace(" ", "")) and not _EMPTY_TITLE.search(title)


def _is_scan(page: Any, lines: list[Line]) -> bool:
    """Return whether the page has only images, or is mostly images with little text."""
    if sum(len(line.text) for line in lines) > _LONGEST_STAMP:
        return False
    area = 0.0
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        left, bottom, right, top = image.get_bounds()
        area += (right - left) * (top - bottom)
    width, height = page.get_size()
    least_area = 0.6 * width * height if lines else 0
    return bool(area > least_area)


def _bookmarks(pdf: Any) -> Iterator[Bookmark]:
    """Yield the file's bookmarks, except those that lead to no page."""
    for bookmark in pdf.get_toc():
        destination = bookmark.get_dest()
        if destination is not None and (page := destination.get_index()) is not None:
            yield Bookmark(page, bookmark.level, bookmark.get_title())


def _annotations(page: Any) -> Iterator[str]:
    """Yield the page's comments, and what was filled into its form fields."""

    def read(annotation: Any, key: bytes) -> str:
        buffer = (ctypes.c_ushort * raw.FPDFAnnot_GetStringValue(annotation, key, None, 0))()
        raw.FPDFAnnot_GetStringValue(annotation, key, buffer, 2 * len(buffer))
        return " ".join(bytes(buffer).decode("utf-16-le", "replace").strip("\0").split())

    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        value = read(annotation, b"V") if kind == raw.FPDF_ANNOT_WIDGET else ""
        if value not in ("", "Off"):
            label = read(annotation, b"TU") or read(annotation, b"T")
            yield f"{label}: {value}"
        elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            comment = read(annotation, b"Contents")
            if comment:
                yield f"Comment: {comment}"
        raw.FPDFPage_CloseAnnot(annotation)
