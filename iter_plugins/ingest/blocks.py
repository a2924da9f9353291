"""A text as its blocks, each with the headings, page and anchor that it stands under."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import dropwhile, zip_longest
from typing import Any

from markdown_it import MarkdownIt

from iter_plugins.core.passages import Passage
from iter_plugins.ingest.records import Mark
from iter_plugins.text.markup import plain

_LONGEST_HEADING = 300
_LONGEST_INTRODUCTION = 500
_TERM_LEVEL = 6
_CAPTION = re.compile(r"(\*\*.{1,200}\*\*|.{0,200}:|Note|Tip|Warning|Caution|See also)\s*\Z")
_MAY_BE_HEADING = re.compile(r"\n {0,3}(?:#|=|-+ *$)", re.MULTILINE)
_OWN_ANCHOR = re.compile(r" *\{#([^\s}]+)\} *$")


@dataclass
class Block:
    start: int
    end: int
    """Where the next block starts, so that blocks add up to the text."""
    kind: str
    """"heading", "term", "caption", "table", "code", "list" or "text"."""
    headings: tuple[str, ...] = ()
    location: dict[str, Any] = field(default_factory=dict)
    """Its page or anchor."""
    header: str = ""
    """For the later part of a table or of code: the lines to repeat above it."""

    @property
    def leads_in(self) -> bool:
        return self.kind in ("heading", "term", "caption")


def blocks_of(text: str, marks: Sequence[Mark] = ()) -> list[Block]:
    waiting, blocks = deque(marks), list[Block]()
    above: list[tuple[int, str, Any]] = []
    page, anchor, depth = None, None, 0
    given: list[Any] = [(mark.offset, *mark.value) for mark in marks if mark.kind == "block"]
    for start, kind, level, heading in given or _starts(text):
        while waiting and waiting[0].offset <= start:
            _, name, value = waiting.popleft()
            if name == "page":
                page = value
            elif name == "section":
                above = [(0, title, None) for title in value]
            elif name == "anchor":
                anchor = value
            elif name == "depth":
                depth = int(value)
                if not (kind == "heading" and blocks and blocks[-1].kind == "term"):
                    above = [one for one in above if one[0] <= _TERM_LEVEL + depth]
        if kind == "heading" and level:
            if depth and level == _TERM_LEVEL:
                kind, level = "term", _TERM_LEVEL + depth
            if own := _OWN_ANCHOR.search(heading):
                heading, anchor = heading[: own.start()], own[1]
            heading = " ".join(plain(heading).split())
            if kind == "term" and blocks and blocks[-1].kind == "term" and above[-1][0] == level:
                # Several terms share one description.
                heading, anchor = f"{above[-1][1]}; {heading}"[:_LONGEST_HEADING], above[-1][2]
            above = [*(one for one in above if one[0] < level), (level, heading, anchor)]
        anchor = None
        nearest = next((one[2] for one in reversed(above) if one[2]), None)
        location = {name: at for name, at in [("page", page), ("anchor", nearest)] if at}
        if blocks:
            blocks[-1].end = start
        blocks.append(Block(start, len(text), kind, tuple(one[1] for one in above), location))
    for block, following in zip_longest(blocks, blocks[1:]):
        # A table stays with its introduction, so that a hit on that shows rows too.
        is_short = block.end - block.start <= _LONGEST_INTRODUCTION
        introduces = is_short and following is not None and following.kind == "table"
        if block.kind == "text" and (introduces or _CAPTION.match(text, block.start, block.end)):
            block.kind = "caption"
    return blocks


def is_mixed(passage: Passage) -> bool:
    """Whether it is a piece with text of several sections, so that no filter on one can hold."""
    return passage.part is not None and not passage.is_code and holds_two_sections(passage.text)


def holds_two_sections(text: str) -> bool:
    """Whether a heading comes after some body text, as in a piece from the user's own splitter."""
    if not _MAY_BE_HEADING.search(text):
        return False
    kinds = [kind for _, kind, _, _ in _starts(text)]
    return "heading" in dropwhile(lambda kind: kind == "heading", kinds)


def _starts(text: str) -> Iterator[tuple[int, str, int, str]]:
    """Of each outermost block: its offset and kind, and a heading's level and text."""
    offsets = [0, *(end.end() for end in re.finditer(r"\r\n?|\n", text)), len(text)]
    tokens = _parser().parse(text)
    kinds = {"table": "table", "fence": "code", "bullet_list": "list", "ordered_list": "list"}
    for at, token in enumerate(tokens):
        if token.level == 0 and token.map:
            name, start = token.type.removesuffix("_open"), offsets[token.map[0]]
            if name == "heading" and len(tokens[at + 1].content) <= _LONGEST_HEADING:
                yield start, name, int(token.tag[1]), tokens[at + 1].content
            elif name != "hr":
                yield start, kinds.get(name, "text"), 0, ""


@cache
def _parser() -> MarkdownIt:
    # Indented text is more often prose than code, outside of Markdown files.
    return (
        MarkdownIt("commonmark")
        .enable("table")
        .disable(["inline", "code", "reference", "text_join"])
    )
