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


def rst_document(path: Path, encoding: str | None = None) -> StructuredText:
    text = read_text(path, encoding)
    lines = text.split("\n")
    marks = _with_labels_in_headings(_blocks(lines, dict(_titles(lines))))
    title = next((heading for _, _, (kind, _, heading) in marks if kind == "heading"), "")
    return StructuredText(text, title, marks=[*FROM_LINE_1, *marks], syntax="rst")


def _with_labels_in_headings(blocks: Iterable[Mark]) -> list[Mark]:
    """A label such as `.. _top:` names the section below it, which so starts at the label."""
    marks: list[Mark] = []
    for mark in blocks:
        start = mark.offset
        while mark.value[0] == "heading" and marks and marks[-1].value[0] == "caption":
            start = marks.pop().offset
        marks.append(mark._replace(offset=start))
    return marks


def _titles(lines: list[str]) -> Iterator[tuple[int, tuple[int, str]]]:
    """By the line on which each starts: its level and its text."""
    # Only what can decide a title is parsed. So no directive runs, and the time stays linear.
    near = {
        at + step
        for at, line in enumerate(lines)
        if _ADORNMENT.fullmatch(line)
        for step in (-1, 0, 1)
    }
    skeleton = [
        line[:500] if at in near and not line.startswith(".. ") else "x" * bool(line.strip())
        for at, line in enumerate(lines)
    ]
    skeleton = [
        " x" if line[:1].isspace() and bare == "x" else bare
        for line, bare in zip(lines, skeleton, strict=True)
    ]
    source = re.sub(r"[\v\f\x1c-\x1e\x85\u2028\u2029]", " ", "\n".join(skeleton))
    tree: Any = publish_doctree(source, settings_overrides=_SETTINGS)
    for section in tree.findall(nodes.section):
        at, level, above = section[0].line - 2, 0, section
        while above.parent is not None:
            level, above = level + 1, above.parent
        has_overline = (
            at > 0
            and lines[at - 1].rstrip() == lines[at + 1].rstrip()
            and (at < 2 or not lines[at - 2].strip())
        )
        heading = _ROLE.sub(lambda role: role[1] or role[2] or "", lines[at].strip())
        yield at - has_overline, (min(level, _DESCRIPTION_LEVEL - 1), heading)


def _blocks(lines: list[str], titles: dict[int, tuple[int, str]]) -> Iterator[Mark]:
    """A block starts at the margin after a blank line, so a term or directive keeps its body."""
    offset, is_after_blank = 0, True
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
        offset, is_after_blank = offset + len(line) + 1, not line.strip()
