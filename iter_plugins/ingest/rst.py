"""Reading reStructuredText. The text stays as it is, and docutils says where its sections are."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from docutils import nodes
from docutils.core import publish_doctree

from iter_plugins.ingest.documents import FROM_LINE_1, read_text
from iter_plugins.ingest.records import Mark, StructuredText

_SETTINGS = {
    "file_insertion_enabled": False,
    "raw_enabled": False,
    "report_level": 5,
    "halt_level": 5,
    "doctitle_xform": False,
    "_disable_config": True,
}
_ADORNMENT = re.compile(r"([!-/:-@\[-`{-~])\1+\s*")
# Sphinx's descriptions of an interface, which docutils alone does not know.
_DESCRIBED = re.compile(
    r"\.\. +(?:\w+:)?(?:auto)?(?:function|class|method|attribute|data|exception|option|envvar"
    r"|confval|setting|property|decorator|type|describe):: +([^(\n]{1,200})"
)
_ROLE = re.compile(r":[\w:]+:`([^`<]*)[^`]*`|``?([^`<]*)[^`]*``?_*")
_DESCRIPTION_LEVEL = 6
"""The heading level of a described function, class or option: below every section."""


def rst_document(path: Path, encoding: str | None = None) -> StructuredText:
    """Read a reStructuredText file, with a mark for each of its blocks."""
    text = read_text(path, encoding)
    lines = text.split("\n")
    marks = _with_labels_in_headings(_blocks(lines, dict(_titles(lines))))
    title = next((heading for _, _, (kind, _, heading) in marks if kind == "heading"), "")
    return StructuredText(text, title, marks=[*FROM_LINE_1, *marks], syntax="rst")


def _with_labels_in_headings(blocks: Iterable[Mark]) -> list[Mark]:
    """Return the marks with each heading starting at the labels above it, such as `.. _top:`."""
    marks: list[Mark] = []
    for mark in blocks:
        start = mark.offset
        while mark.value[0] == "heading" and marks and marks[-1].value[0] == "caption":
            start = marks.pop().offset
        marks.append(mark._replace(offset=start))
    return marks


def _titles(lines: list[str]) -> Iterator[tuple[int, tuple[int, str]]]:
    """Yield the index of the line on which each title starts, with its level and its text."""
    tree: Any = publish_doctree(_skeleton(lines), settings_overrides=_SETTINGS)
    for section in tree.findall(nodes.section):
        at = section[0].line - 2
        level = 0
        above = section
        while above.parent is not None:
            level += 1
            above = above.parent
        has_overline = (
            at > 0
            and lines[at - 1].rstrip() == lines[at + 1].rstrip()
            and (at < 2 or not lines[at - 2].strip())
        )
        start = at - 1 if has_overline else at
        heading = _ROLE.sub(lambda role: role[1] or role[2] or "", lines[at].strip())
        yield start, (min(level, _DESCRIPTION_LEVEL - 1), heading)


def _skeleton(lines: list[str]) -> str:
    """Return the source with a placeholder for each line that cannot be part of a title.

    Only this is parsed, so no directive runs and the time stays linear.
    """
    adornments = (at for at, line in enumerate(lines) if _ADORNMENT.fullmatch(line))
    near_adornment = {at + step for at in adornments for step in (-1, 0, 1)}
    skeleton: list[str] = []
    for at, line in enumerate(lines):
        if at in near_adornment and not line.startswith(".. "):
            skeleton.append(line[:500])
        elif not line.strip():
            skeleton.append("")
        else:
            skeleton.append(" x" if line[0].isspace() else "x")
    return re.sub(r"[\v\f\x1c-\x1e\x85\u2028\u2029]", " ", "\n".join(skeleton))


def _blocks(lines: list[str], titles: dict[int, tuple[int, str]]) -> Iterator[Mark]:
    """Yield a mark for the start of each block.

    A block starts at the margin after a blank line, so a term or a directive keeps its body.
    """
    offset = 0
    is_after_blank = True
    for at, line in enumerate(lines):
        if at in titles:
            yield Mark(offset, "block", ("heading", *titles[at]))
        elif at - 1 in titles or (at - 2 in titles and _ADORNMENT.fullmatch(line)):
            pass
        elif described := _DESCRIBED.match(line):
            yield Mark(offset, "block", ("heading", _DESCRIPTION_LEVEL, described[1].strip()))
            yield Mark(offset + len(line), "block", ("list", 0, ""))
        elif line[:1].strip() and (is_after_blank or _ADORNMENT.fullmatch(lines[at - 1])):
            is_label = line.startswith(".. _") and line.rstrip().endswith(":")
            yield Mark(offset, "block", ("caption" if is_label else "list", 0, ""))
        offset += len(line) + 1
        is_after_blank = not line.strip()
