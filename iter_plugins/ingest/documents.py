"""Reading text, Markdown and reStructuredText."""

from __future__ import annotations

import logging
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_DOCUMENT_CHARS
from iter_plugins.ingest.records import StructuredText
from iter_plugins.system.files import open_text
from iter_plugins.text.markup import plain

_FRONT_MATTER = re.compile(
    r"\s*(---|\+\+\+) *\n(.{0,100000}?)\n(?:\1|\.\.\.) *(?:\n+|\Z)", re.DOTALL
)
_UNDERLINED = re.compile(
    r"(?:\A|(?<=\n\n))(?:([=\-~^*#+\"'`])\1{2,}\n)?(\S.{0,200})\n([=\-~^*#+\"'`])\3{2,} *$",
    re.MULTILINE,
)
_logger = logging.getLogger("iter_plugins")


def text_document(path: Path) -> StructuredText:
    """The title is the opening Markdown heading, if there is one."""
    return _titled(_read(path))


def markdown_document(path: Path) -> StructuredText:
    text = _read(path)
    block = _FRONT_MATTER.match(text)
    fields = _front_matter(block[1], block[2], path) if block else None
    if block is None or not isinstance(fields, dict):
        return _titled(text)
    title, rest = fields.pop("title", None), text[block.end() :]
    return StructuredText(rest, str(title or _titled(rest).title), fields)


def rst_document(path: Path) -> StructuredText:
    """Its headings become Markdown's. Their level goes by the order in which styles appear."""
    levels: dict[tuple[str, str], int] = {}

    def heading(match: re.Match[str]) -> str:
        level = levels.setdefault((match[1], match[3]), len(levels) + 1)
        return f"{'#' * min(level, 6)} {match[2]}"

    text = _UNDERLINED.sub(heading, _read(path))
    title = re.search(r"^# (.+)", text, re.MULTILINE) if levels else None
    return StructuredText(text, plain(title[1]) if title else "")


def _read(path: Path) -> str:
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
    return StructuredText(text, plain(heading[1] or heading[2]).strip() if heading else "")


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
