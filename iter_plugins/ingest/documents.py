"""Reading text and Markdown. Their text stays as it is, so each piece has its line."""

from __future__ import annotations

import logging
import re
import tomllib
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_DOCUMENT_CHARS
from iter_plugins.ingest.records import LeftOut, Mark, StructuredText
from iter_plugins.system.files import open_text
from iter_plugins.text.markup import plain

_FRONT_MATTER = re.compile(
    r"\s*(---|\+\+\+) *\n(.{0,100000}?)\n(?:\1|\.\.\.) *(?:\n+|\Z)", re.DOTALL
)
_EMBEDDED = re.compile(r"(?<=;base64,)[\w+/=%-]{40,}|(?<![\w+/])[A-Za-z0-9+/]{400,}=*")
_METADATA_CHARACTERS = 1_500
FROM_LINE_1 = (Mark(0, "line", 1),)
_logger = logging.getLogger("iter_plugins")


def text_document(path: Path) -> StructuredText:
    """The title is the opening Markdown heading, if there is one."""
    return _titled(read_text(path))


def markdown_document(path: Path) -> StructuredText:
    text = read_text(path)
    block = _FRONT_MATTER.match(text)
    fields = _front_matter(block[1], block[2], path) if block else None
    if block is None or not isinstance(fields, dict):
        return _titled(text)
    title = str(fields.pop("title", None) or _titled(text[block.end() :]).title)
    # Every piece holds the metadata. What is too long for that is read once, as text.
    sizes = {name: len(str(value)) + len(str(name)) for name, value in fields.items()}
    ends = accumulate(sorted(sizes.values()))
    kept = {
        n
        for n, end in zip(sorted(sizes, key=sizes.__getitem__), ends, strict=True)
        if end <= _METADATA_CHARACTERS
    }
    start = block.end() if len(kept) == len(fields) else block.start(2)
    notes = [
        LeftOut(f"the long field {name!r} is text, which no filter sees")
        for name in fields
        if name not in kept
    ]
    body = text[start:] if not notes else f"{block[2]}\n{text[block.end(2) + 4 :]}"
    metadata = {name: value for name, value in fields.items() if name in kept}
    return StructuredText(
        body, title, metadata, [Mark(0, "line", text.count("\n", 0, start) + 1)], notes
    )


def without_embedded_data(document: StructuredText) -> StructuredText:
    """Images and files in base64. The lines stay where they are."""
    found = [match.span() for match in _EMBEDDED.finditer(document.text)]
    if not found:
        return document
    ends, cut = (
        [end for _, end in found],
        list(accumulate((end - start - 3 for start, end in found), initial=0)),
    )
    marks = [
        one._replace(offset=one.offset - cut[bisect_right(ends, one.offset)])
        for one in document.marks
    ]
    left_out = [
        *document.left_out,
        *(LeftOut("embedded data", document.text[a:b]) for a, b in found),
    ]
    return replace(
        document, text=_EMBEDDED.sub("...", document.text), marks=marks, left_out=left_out
    )


def read_text(path: Path) -> str:
    with open_text(path) as file:
        text = file.read(MAX_DOCUMENT_CHARS + 1)
    if len(text) > MAX_DOCUMENT_CHARS:
        raise InputError(
            f"{path} is over the limit of {MAX_DOCUMENT_CHARS:,} characters. Split it."
        )
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def _titled(text: str) -> StructuredText:
    heading = re.match(r"\s*(?:# +(.+)|(.{1,200})\n=+ *\n)", text)
    return StructuredText(
        text, plain(heading[1] or heading[2]).strip() if heading else "", marks=FROM_LINE_1
    )


def _front_matter(fence: str, block: str, path: Path) -> Any:
    try:
        if fence == "+++":
            return tomllib.loads(block)
        # A few lines of aliases can unfold into gigabytes.
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(block)) > 16:
            raise ValueError("it has too many aliases")
        return yaml.safe_load(block)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        _logger.warning(
            "The front matter of %r is read as text, so no filter sees its fields: %s",
            *(str(path), " ".join(str(error).split())),
        )
        return None
