"""Reading text and Markdown. Their text stays as it is, so each piece has its line."""

from __future__ import annotations

import json
import re
import tomllib
from bisect import bisect_right
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_DOCUMENT_CHARS
from iter_plugins.ingest.records import LeftOut, Mark, StructuredText
from iter_plugins.system.files import not_text, open_text
from iter_plugins.text.markup import plain

_FRONT_MATTER = re.compile(
    r"\s*(---|\+\+\+)[ \t]*\n(.*?)\n(?:\1|\.\.\.)[ \t]*(?:\n+|\Z)", re.DOTALL
)
_FIELD = re.compile(r"""\s*(?:#.*\n\s*)*["']?[\w.$@-]+["']?(?::(?:\s|\Z)|[ \t]*=)""")
_UNCLOSED = re.compile(r"\s*(?:---|\+\+\+)[ \t]*\n(?=\S)")
# A field with a bare value. People write `title: Plan: layoffs`, `by: @ann` and `team:ops`.
_BARE_FIELD = re.compile(r"^([\w-]+):(?!//) *((?:\{\{|[^\s\[{\"'|>&*!#]).*)$", re.MULTILINE)
_TITLE_LINE = re.compile(r"# .*\n+")
_MOST_FRONT_MATTER_CHARS = 100_000
_EMBEDDED = re.compile(r"(?<=;base64,)[\w+/=%-]{40,}|(?<![\w+/])[A-Za-z0-9+/]{400,}=*")
_LONGEST_FIELD_CHARS = 1_500
"""Every piece holds the metadata, so longer prose is read once, as text."""
_DESCRIBING_FIELDS = ("subtitle", "description", "summary", "abstract", "aliases")
"""The fields of front matter that are written for readers, and so are searched."""
FROM_LINE_1 = (Mark(0, "line", 1),)
"""The marks of a text that is the file's own from its first line on."""


def text_document(path: Path, encoding: str | None = None) -> StructuredText:
    """Read a text file. Its title is the opening Markdown heading, if there is one."""
    return _titled(read_text(path, encoding))


def markdown_document(path: Path, encoding: str | None = None) -> StructuredText:
    """Read a Markdown file, taking its title and metadata from its front matter.

    Front matter that cannot be read raises InputError. Fields that describe the file are also put
    into the text. All stay there if one is too long for metadata, or if the file has no more.
    """
    text = read_text(path, encoding)
    block = _FRONT_MATTER.match(text)
    if block is None:
        opening = _UNCLOSED.match(text)
        if opening and _FIELD.match(text, opening.end()):
            raise _bad_front_matter(path, "it is not closed")
        return _titled(text)
    fields = _front_matter(block[1], block[2], path)
    if fields is None:
        return _titled(text)
    title = str(fields.pop("title", None) or _titled(text[block.end() :]).title)
    metadata = {
        name: value
        for name, value in fields.items()
        if not (isinstance(value, str) and len(value) > _LONGEST_FIELD_CHARS)
    }
    body = text[block.end() :]
    if fields and (len(metadata) < len(fields) or not body.strip()):
        body = f"{block[2]}\n{text[block.end(2) + 4 :]}"
        first_line = text.count("\n", 0, block.start(2)) + 1
        return StructuredText(body, title, metadata, [Mark(0, "line", first_line)])
    # Under the title's heading, the description shares a piece with what it describes.
    heading = _TITLE_LINE.match(body)
    title_line = heading[0] if heading else ""
    described = title_line + _description_in(fields)
    first_line = text.count("\n", 0, block.end()) + 1
    marks = [
        Mark(0, "line", first_line),
        Mark(len(described), "line", first_line + title_line.count("\n")),
    ]
    return StructuredText(described + body[len(title_line) :], title, metadata, marks)


def _description_in(fields: dict[Any, Any]) -> str:
    """Return a paragraph for each field of the front matter that describes its file."""
    paragraphs = []
    for name in _DESCRIBING_FIELDS:
        value = fields.get(name)
        values = filter(None, value if isinstance(value, list) else [value])
        if words := ", ".join(map(str, values)).split():
            paragraphs.append(f"{name}: {' '.join(words)}\n\n")
    return "".join(paragraphs)


def without_embedded_data(document: StructuredText) -> StructuredText:
    """Return the document with base64 data replaced by "..." and listed in `left_out`.

    Its marks and line numbers stay valid.
    """
    spans = [match.span() for match in _EMBEDDED.finditer(document.text)]
    if not spans:
        return document
    ends = [end for _, end in spans]
    savings = (end - start - len("...") for start, end in spans)
    removed_before = list(accumulate(savings, initial=0))
    marks = [
        mark._replace(offset=mark.offset - removed_before[bisect_right(ends, mark.offset)])
        for mark in document.marks
    ]
    embedded = [LeftOut("embedded data", document.text[start:end]) for start, end in spans]
    text = _EMBEDDED.sub("...", document.text)
    return replace(document, text=text, marks=marks, left_out=[*document.left_out, *embedded])


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return a file's text, or raise InputError if it is too long or is not text."""
    with open_text(path, encoding) as file:
        text = file.read(MAX_DOCUMENT_CHARS + 1)
    if len(text) > MAX_DOCUMENT_CHARS:
        raise InputError(
            f"{path} is over the limit of {MAX_DOCUMENT_CHARS:,} characters. Split it."
        )
    if "\0" in text:
        raise not_text(path, encoding)
    return text


def _titled(text: str) -> StructuredText:
    """Return the text as a document whose title is its opening heading, if it has one."""
    heading = re.match(r"\s*(?:# +(.+)|(.{1,200})\n=+ *\n)", text)
    title = plain(heading[1] or heading[2]).strip() if heading else ""
    return StructuredText(text, title, marks=FROM_LINE_1)


def _front_matter(fence: str, block: str, path: Path) -> dict[Any, Any] | None:
    """Return the block's fields, or None if it is ordinary text between two rules.

    Raise InputError if it looks like fields but cannot be parsed.
    """
    try:
        if len(block) > _MOST_FRONT_MATTER_CHARS:
            raise ValueError(f"it is longer than {_MOST_FRONT_MATTER_CHARS:,} characters")
        fields = tomllib.loads(block) if fence == "+++" else _yaml_fields(block)
        if not isinstance(fields, dict):
            raise ValueError("it is no mapping")
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        lines = list(filter(str.strip, block.splitlines()))
        field_lines = list(filter(_FIELD.match, lines))
        # Prose between two rules starts with a blank line, and may hold the odd colon.
        may_be_prose = block.startswith("\n") and 2 * len(field_lines) <= len(lines)
        if field_lines and not may_be_prose:
            raise _bad_front_matter(path, " ".join(str(error).split())) from None
        return None
    return fields


def _yaml_fields(block: str) -> Any:
    """Parse YAML front matter, forgiving unquoted values.

    A field that is named twice, or too many aliases, raises ValueError.
    """
    block = _BARE_FIELD.sub(_as_meant, block)
    events = list(yaml.parse(block))
    # A few lines of aliases can unfold into gigabytes.
    if sum(isinstance(event, yaml.AliasEvent) for event in events) > 16:
        raise ValueError("it has too many aliases")
    root = yaml.compose(block, yaml.SafeLoader)
    if isinstance(root, yaml.MappingNode):
        names = [str(key.value) for key, _ in root.value]
        if len(set(names)) < len(names):
            raise ValueError("it names a field twice")
    return yaml.safe_load(block)


def _as_meant(field: re.Match[str]) -> str:
    """Return the field's line, with its value in quotes if YAML cannot read it otherwise."""
    name, value = field.groups()
    with suppress(yaml.YAMLError):
        if not value.startswith("{{"):
            yaml.compose(f"{name}: {value}", yaml.SafeLoader)
            return f"{name}: {value}"
    return f"{name}: {json.dumps(value.partition(' #')[0].strip())}"


def _bad_front_matter(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path}: the front matter cannot be read ({cause}), so no filter would see its fields. "
        "Correct it."
    )
