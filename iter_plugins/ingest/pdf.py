"""Reading a PDF page by page. Larger type makes a heading, and running heads are left out."""

from __future__ import annotations

import ctypes
import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_UNPACKED_BYTES
from iter_plugins.ingest.records import LeftOut, StructuredText, of_pages
from iter_plugins.system.files import read_bytes

_lock = threading.Lock()  # PDFium is not safe across threads
_HEADING_SIZE, _HEADING_CHARS = 1.15, 120
_BROKEN_WORD = re.compile(r"(\w*)([\x02\ufffe\xad])\s*(?=(\w*))")
_BEFORE_A_HYPHEN = re.compile(
    "well|self|non|high|low|long|short|full|half|part|third|cross|real|all|best|first|second|end"
    "|large|small|open|time|year|two|three|one|anti|state|world|user|cost|decision"
)
_RIGHT_TO_LEFT = re.compile(r"[\u05d0-\u05ea\u0621-\u064a\u066e-\u06d3]{2,}")
_AS_MARKUP = re.compile(r"^(?=#|```|~~~|[-=]+$)")
_LIST_ITEM = re.compile(r"[•◦▪‣\uf0b7] *")
_PAGE_NUMBER = re.compile(
    r"\W*(?:page|seite|p[aá]gina|p\.)? *(\d{1,4})(?: *(?:of|/|von|sur|de) *\d+)?\W*", re.IGNORECASE
)
_FIGURES = re.compile(r"\d[-\u2212.,\d]*\d")
_LEADER = re.compile(r"(?:\. ?){8,}")


class Line(NamedTuple):
    text: str
    size: float
    bottom: float


def pdf_document(path: Path) -> StructuredText:
    data = read_bytes(path, MAX_UNPACKED_BYTES)
    try:
        with _lock, closing(pypdfium2.PdfDocument(data)) as pdf:
            title = pdf.get_metadata_value("Title").strip()
            pages, notes, left_out = [], [], list[LeftOut]()
            for number, page in enumerate(pdf, 1):
                pages.append(list(_lines(page.get_textpage())))
                unnamed = sum(line.text.count("\ufffd") for line in pages[-1])
                left_out += [LeftOut("a character that its font does not name")] * unnamed
                notes.append(list(_annotations(page)))
                if not pages[-1] and any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])):
                    left_out.append(LeftOut(f"page {number}, which is an image and needs OCR"))
    except pypdfium2.PdfiumError as error:
        raise InputError(
            f"{path} is not a readable PDF ({error}). Remove its password, or export it again."
        ) from None
    pages = _without_running_heads(pages, left_out)
    used = Counter[float]()
    for lines in pages:
        for line in lines:
            used[line.size] += len(line.text)
    body = max(used, key=used.__getitem__, default=0)
    larger = sorted((size for size in used if size >= _HEADING_SIZE * body), reverse=True)
    texts = [
        "\n\n".join(["".join(_markdown(lines, larger)), *own])
        for lines, own in zip(pages, notes, strict=True)
    ]
    words = set(
        re.findall(
            r"(?<![\x02\ufffe\xad\w])\w++(?:-\w++)*+(?![\x02\ufffe\xad])", " ".join(texts).lower()
        )
    )
    texts = [_BROKEN_WORD.sub(partial(_rejoined, words), text) for text in texts]
    opening = re.match(r"\s*#+ (.+)", texts[0]) if texts else None
    return of_pages(texts, title or (opening[1] if opening else ""), left_out)


def _lines(page: Any) -> Iterator[Line]:
    def told_apart(mark: re.Match[str]) -> str:
        """PDFium has one mark for a hyphen at a line's end and for a character without a name."""
        at = raw.FPDFText_GetCharIndexFromTextIndex(page, mark.start())
        return mark[0] if raw.FPDFText_GetUnicode(page, at) else "\ufffd"

    for match in re.finditer(r"[^\s][^\r\n]*", re.sub("\ufffe", told_apart, page.get_text_range())):
        places = (
            match.start(),
            match.start() + len(match[0][: len(match[0]) // 2 + 1].rstrip()) - 1,
            match.end() - 1,
        )
        size, bottom = sorted(_type_at(page, at) for at in places)[1]  # not a bullet's or a power's
        text = _RIGHT_TO_LEFT.sub(partial(_with_ligatures, page, match.start()), match[0])
        text = _FIGURES.sub(partial(_with_raised, page, match.start()), text)
        yield Line(_LEADER.sub(" ... ", text).strip(), size, bottom)


def _type_at(page: Any, at: int) -> tuple[float, float]:
    """A character's size and baseline."""
    character, matrix = raw.FPDFText_GetCharIndexFromTextIndex(page, at), raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(page, character, matrix)
    scale = abs(complex(matrix.c, matrix.d))
    return round(raw.FPDFText_GetFontSize(page, character) * scale, 1), matrix.f


def _with_raised(page: Any, offset: int, figures: re.Match[str]) -> str:
    """A power or a footnote's mark must not become part of the number before it."""
    start, (size, bottom) = offset + figures.start(), _type_at(page, offset + figures.start())

    def is_raised(at: int) -> bool:
        own_size, own_bottom = _type_at(page, start + at)
        return own_size < 0.9 * size and own_bottom > bottom

    if not is_raised(len(text := figures[0]) - 1):
        return text
    at = next(filter(is_raised, range(len(text))))
    return f"{text[:at]}^{text[at:]}"


def _with_ligatures(page: Any, offset: int, word: re.Match[str]) -> str:
    """PDFium turns a right-to-left word round, and with it the letters that share one glyph."""

    def box(at: int) -> Any:
        return page.get_charbox(
            raw.FPDFText_GetCharIndexFromTextIndex(page, offset + at), loose=True
        )

    glyphs = groupby(range(*word.span()), box)
    return "".join(word.string[at] for _, letters in glyphs for at in reversed(list(letters)))


def _rejoined(words: Set[str], broken: re.Match[str]) -> str:
    """A hyphen at a line's end may be the word's own. The document's other words mostly tell."""
    left, mark, right = broken.groups()
    if mark == "\xad" or (left + right).lower() in words:
        return left
    is_code = (
        not (left[1:].islower() or len(left) == 1)
        or not (left + right).isalpha()
        or not right.islower()
    )
    are_words = len(left) > 2 < len(right) and {left.lower(), right} <= words
    is_own = (
        is_code
        or are_words
        or f"{left}-{right}".lower() in words
        or _BEFORE_A_HYPHEN.fullmatch(left.lower())
    )
    return f"{left}-" if is_own else left


def _annotations(page: Any) -> Iterator[str]:
    """What was filled into a form, and comments."""

    def read(annotation: Any, key: bytes) -> str:
        buffer = (ctypes.c_ushort * raw.FPDFAnnot_GetStringValue(annotation, key, None, 0))()
        raw.FPDFAnnot_GetStringValue(annotation, key, buffer, 2 * len(buffer))
        return " ".join(bytes(buffer).decode("utf-16-le", "replace").strip("\0").split())

    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if kind == raw.FPDF_ANNOT_WIDGET and (value := read(annotation, b"V")) not in ("", "Off"):
            yield f"{read(annotation, b'TU') or read(annotation, b'T')}: {value}"
        elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP) and (
            note := read(annotation, b"Contents")
        ):
            yield f"Comment: {note}"
        raw.FPDFPage_CloseAnnot(annotation)


def _without_running_heads(
    pages: Sequence[list[Line]], left_out: list[LeftOut]
) -> list[list[Line]]:
    """A first or last line that recurs at one height is kept once. A bare page number is not."""

    def shape(line: Line, page: int) -> tuple[object, ...]:
        number = _PAGE_NUMBER.fullmatch(line.text)
        is_folio = number and abs(int(number[1]) - page) < 50
        return (
            round(line.bottom),
            line.size,
            int(number[1]) - page if number and is_folio else line.text,
        )

    seen = Counter(
        shape(line, n) for n, lines in enumerate(pages) for line in {*lines[:1], *lines[-1:]}
    )
    met, kept = set[object](), [list[Line]() for _ in pages]
    for n, lines in enumerate(pages):
        for at, line in enumerate(lines):
            is_running = (
                len(lines) > 2 and at in (0, len(lines) - 1) and seen[key := shape(line, n)] > 2
            )
            if is_running and (key in met or isinstance(key[-1], int)):
                left_out.append(LeftOut("running heads and page numbers", line.text))
            else:
                kept[n].append(line)
                met.update([key] if is_running else [])
    return kept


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
