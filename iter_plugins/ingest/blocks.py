"""A text as its blocks, each with the headings, page and anchor that it stands under."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import dropwhile, zip_longest
from typing import Any, NamedTuple

from markdown_it import MarkdownIt

from iter_plugins.core.passages import Passage
from iter_plugins.ingest.records import Mark
from iter_plugins.text.markup import plain

_LONGEST_HEADING = 300
"""The most characters in a heading. A longer one counts as text."""
_LONGEST_INTRODUCTION = 500
"""The most characters in a paragraph that counts as the caption of the table below it."""
_TERM_LEVEL = 6
"""The heading level at which the HTML reader writes the terms of a definition list."""
_CAPTION = re.compile(r"(\*\*.{1,200}\*\*|.{0,200}:|Note|Tip|Warning|Caution|See also)\s*\Z")
_MAY_BE_HEADING = re.compile(r"\n {0,3}(?:#|=|-+ *$)", re.MULTILINE)
_OWN_ANCHOR = re.compile(r" *\{#([^\s}]+)\} *$")


@dataclass
class Block:
    """A stretch of a text, such as a paragraph, a heading or a table."""

    start: int
    end: int
    """Where the next block starts, so that blocks add up to the text."""
    kind: str
    """One of "heading", "term", "caption", "table", "code", "list" and "text"."""
    headings: tuple[str, ...] = ()
    location: dict[str, Any] = field(default_factory=dict)
    """Its page or anchor."""
    header: str = ""
    """For the later part of a table or of code: the lines to repeat above it."""

    @property
    def leads_in(self) -> bool:
        """Whether the block only introduces what follows it."""
        return self.kind in ("heading", "term", "caption")


class _OpenHeading(NamedTuple):
    level: int
    title: str
    anchor: str | None


class _Position:
    """The page and the headings that are in force while a text's blocks are gone through."""

    def __init__(self) -> None:
        self.open_headings: list[_OpenHeading] = []
        self.page: int | None = None
        self.next_anchor: str | None = None
        self.depth = 0
        """How many definition lists are open."""

    def apply(self, mark: Mark, *, may_share_description: bool) -> None:
        """Take a reader's mark into account. Terms that may share a description stay open."""
        if mark.kind == "page":
            self.page = mark.value
        elif mark.kind == "section":
            self.open_headings = [_OpenHeading(0, title, None) for title in mark.value]
        elif mark.kind == "anchor":
            self.next_anchor = mark.value
        elif mark.kind == "depth":
            self.depth = int(mark.value)
            if not may_share_description:
                self._close_from(_TERM_LEVEL + self.depth + 1)

    def enter(self, level: int, title: str, *, is_after_term: bool) -> str:
        """Open a heading, and return the kind of its block: "heading" or "term"."""
        kind = "heading"
        if self.depth and level == _TERM_LEVEL:
            kind = "term"
            level += self.depth
        anchor = self.next_anchor
        if own := _OWN_ANCHOR.search(title):
            title = title[: own.start()]
            anchor = own[1]
        title = " ".join(plain(title).split())
        if kind == "term" and is_after_term and self.open_headings[-1].level == level:
            # Several terms share one description.
            previous = self.open_headings[-1]
            title = f"{previous.title}; {title}"[:_LONGEST_HEADING]
            anchor = previous.anchor
        self._close_from(level)
        self.open_headings.append(_OpenHeading(level, title, anchor))
        return kind

    def location(self) -> dict[str, Any]:
        """Return the page and the nearest heading's anchor, where there are any."""
        location: dict[str, Any] = {"page": self.page} if self.page else {}
        for heading in reversed(self.open_headings):
            if heading.anchor:
                location["anchor"] = heading.anchor
                break
        return location

    def _close_from(self, level: int) -> None:
        """Close the open headings of this level and deeper."""
        self.open_headings = [heading for heading in self.open_headings if heading.level < level]


def blocks_of(text: str, marks: Sequence[Mark] = ()) -> list[Block]:
    """Return the blocks that the marks give, or else those of the text read as Markdown."""
    waiting = deque(marks)
    blocks: list[Block] = []
    position = _Position()
    given: list[Any] = [(mark.offset, *mark.value) for mark in marks if mark.kind == "block"]
    for start, kind, level, title in given or _starts(text):
        is_after_term = bool(blocks) and blocks[-1].kind == "term"
        may_share_description = is_after_term and kind == "heading"
        while waiting and waiting[0].offset <= start:
            position.apply(waiting.popleft(), may_share_description=may_share_description)
        if kind == "heading" and level:
            kind = position.enter(level, title, is_after_term=is_after_term)
        position.next_anchor = None
        if blocks:
            blocks[-1].end = start
        headings = tuple(heading.title for heading in position.open_headings)
        blocks.append(Block(start, len(text), kind, headings, position.location()))
    _mark_captions(text, blocks)
    return blocks


def _mark_captions(text: str, blocks: Sequence[Block]) -> None:
    """Change the kind of each paragraph that only introduces what follows to "caption"."""
    for block, following in zip_longest(blocks, blocks[1:]):
        # A table stays with its introduction, so that a hit on that shows rows too.
        is_short = block.end - block.start <= _LONGEST_INTRODUCTION
        introduces = is_short and following is not None and following.kind == "table"
        if block.kind == "text" and (introduces or _CAPTION.match(text, block.start, block.end)):
            block.kind = "caption"


def is_mixed(passage: Passage) -> bool:
    """Return whether it is a piece with text of several sections, so no filter on one holds.

    A whole document and a piece of code never count as mixed.
    """
    return passage.part is not None and not passage.is_code and holds_two_sections(passage.text)


def holds_two_sections(text: str) -> bool:
    """Return whether a heading comes after body text, as it may with the user's own splitter."""
    if not _MAY_BE_HEADING.search(text):
        return False
    kinds = [kind for _, kind, _, _ in _starts(text)]
    return "heading" in dropwhile(lambda kind: kind == "heading", kinds)


def _starts(text: str) -> Iterator[tuple[int, str, int, str]]:
    """Yield the offset and kind of each outermost block, with a heading's level and text."""
    offsets = [0, *(end.end() for end in re.finditer(r"\r\n?|\n", text)), len(text)]
    tokens = _parser().parse(text)
    kinds = {"table": "table", "fence": "code", "bullet_list": "list", "ordered_list": "list"}
    for at, token in enumerate(tokens):
        if token.level == 0 and token.map:
            name = token.type.removesuffix("_open")
            start = offsets[token.map[0]]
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
