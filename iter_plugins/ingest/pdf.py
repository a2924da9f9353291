"""Reading a PDF page by page. Larger type makes a heading, and running heads are left out."""

from __future__ import annotations

import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_UNPACKED_BYTES
from iter_plugins.ingest.records import StructuredText, of_pages
from iter_plugins.system.files import read_bytes

_lock = threading.Lock()  # PDFium is not safe across threads
_HEADING_SIZE, _HEADING_CHARS = 1.15, 120
_BROKEN_WORD = re.compile(r"[\x02\ufffe\xad]\s*")
_AS_MARKUP = re.compile(r"^(?=#|```|~~~|[-=]+$)")
_LIST_ITEM = re.compile(r"[•◦▪‣\uf0b7] *")
_PAGE_NUMBER = re.compile(r"^\d{1,5}(?!\S)|(?<!\S)\d{1,5}$")
_CONTENTS_ENTRY = re.compile(r"(?:\. ?){8}\s*\w+$")


class Line(NamedTuple):
    text: str
    size: float
    bottom: float


def pdf_document(path: Path) -> StructuredText:
    data = read_bytes(path, MAX_UNPACKED_BYTES)
    try:
        with _lock, closing(pypdfium2.PdfDocument(data)) as pdf:
            title = pdf.get_metadata_value("Title").strip()
            pages = [list(_lines(page.get_textpage())) for page in pdf]
    except pypdfium2.PdfiumError as error:
        raise InputError(
            f"{path} is not a readable PDF ({error}). Remove its password, or export it again."
        ) from None
    pages = _without_running_heads(pages)
    used = Counter[float]()
    for lines in pages:
        for line in lines:
            used[line.size] += len(line.text)
    body = max(used, key=used.__getitem__, default=0)
    larger = sorted((size for size in used if size >= _HEADING_SIZE * body), reverse=True)
    texts = ["".join(_markdown(lines, larger)) for lines in pages]
    opening = re.match(r"\s*#+ (.+)", texts[0]) if texts else None
    return of_pages(texts, title or (opening[1] if opening else ""))


def _lines(page: Any) -> Iterator[Line]:
    matrix = raw.FS_MATRIX()
    for match in re.finditer(r"[^\s][^\r\n]*", page.get_text_range()):
        sizes = []
        for at in (match.end() - 1, match.start()):
            character = raw.FPDFText_GetCharIndexFromTextIndex(page, at)
            raw.FPDFText_GetMatrix(page, character, matrix)
            scale = abs(complex(matrix.c, matrix.d))
            sizes.append(round(raw.FPDFText_GetFontSize(page, character) * scale, 1))
        yield Line(_BROKEN_WORD.sub("", match[0]).strip(), min(sizes), matrix.f)


def _without_running_heads(pages: Sequence[list[Line]]) -> list[list[Line]]:
    """A first or last line that recurs at one height: in its words, or in counting the pages."""

    def shapes(line: Line, page: int) -> list[tuple[object, ...]]:
        place = (round(line.bottom), line.size)
        numbers = _PAGE_NUMBER.findall(line.text)
        return [(place, int(number) - page) for number in numbers] or [(place, line.text)]

    seen = Counter(
        shape
        for n, lines in enumerate(pages)
        for line in {*lines[:1], *lines[-1:]}
        for shape in set(shapes(line, n))
    )
    return [
        [
            line
            for at, line in enumerate(lines)
            if not _CONTENTS_ENTRY.search(line.text)
            and (
                0 < at < len(lines) - 1
                or len(lines) < 3
                or max(map(seen.__getitem__, shapes(line, n))) < 3
            )
        ]
        for n, lines in enumerate(pages)
    ]


def _markdown(lines: Sequence[Line], heading_sizes: Sequence[float]) -> Iterator[str]:
    previous, was_heading = None, False
    for line in lines:
        is_heading = line.size in heading_sizes and len(line.text) <= _HEADING_CHARS
        follows = previous is not None and 0 <= previous.bottom - line.bottom < 1.45 * line.size
        if is_heading and was_heading and follows and previous and previous.size == line.size:
            yield f" {line.text}"
        elif is_heading:
            yield f"\n\n{'#' * min(heading_sizes.index(line.size) + 1, 6)} {line.text}"
        else:
            item = _LIST_ITEM.match(line.text)
            text = f"- {line.text[item.end() :]}" if item else _AS_MARKUP.sub(r"\\", line.text)
            yield ("\n" if follows and not was_heading else "\n\n") + text
        previous, was_heading = line, is_heading
