"""Reading files that are one document each: text, Markdown, HTML and PDF."""

from __future__ import annotations

import re
from pathlib import Path

from iter_plugins.core.errors import InputError, needs_extra
from iter_plugins.core.limits import MAX_DOCUMENT_CHARS
from iter_plugins.core.lines import open_text

_BLOCKS = ["p", "div", "li", "tr", "br", "pre", "section", "blockquote", "dt", "dd"]
_BLOCKS += [f"h{level}" for level in range(1, 7)]


def text_document(path: Path) -> tuple[str, str]:
    """The title, which is the opening Markdown heading if there is one, and the text."""
    with open_text(path) as file:
        text = file.read(MAX_DOCUMENT_CHARS + 1)
    if len(text) > MAX_DOCUMENT_CHARS:
        raise InputError(
            f"{path} is over the limit of {MAX_DOCUMENT_CHARS:,} characters. Split it."
        )
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    heading = re.match(r"\s*# +(.+)", text)
    return heading[1].strip() if heading else "", text


def html_document(path: Path) -> tuple[str, str]:
    with needs_extra("files"):
        from bs4 import BeautifulSoup
    if path.stat().st_size > MAX_DOCUMENT_CHARS:
        raise InputError(f"{path} is over the limit of {MAX_DOCUMENT_CHARS:,} bytes. Split it.")
    page = BeautifulSoup(path.read_bytes(), "html.parser")
    title = page.title.extract().get_text().strip() if page.title else ""
    for hidden in page(["script", "style", "template", "noscript"]):
        hidden.extract()
    for tag in page([*_BLOCKS, "td", "th"]):
        gap = "\0" if tag.name in _BLOCKS else " "
        tag.insert_before(gap)
        tag.insert_after(gap)
    paragraphs = (" ".join(part.split()) for part in page.get_text().split("\0"))
    return title, "\n\n".join(filter(None, paragraphs))


def pdf_document(path: Path) -> tuple[str, str]:
    with needs_extra("files"):
        from pypdf import PdfReader
    try:
        pdf = PdfReader(path)
        text = "\n\n".join(page.extract_text() for page in pdf.pages)
        return str((pdf.metadata and pdf.metadata.title) or ""), text
    except Exception as error:  # a damaged PDF can fail in any way
        raise InputError(
            f"{path} is not a readable PDF ({error}). Remove its password, or export it again."
        ) from None
