"""Packing blocks into sections that are short enough to be about one thing."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from semantic_text_splitter import TextSplitter

from iter_plugins.ingest.blocks import Block
from iter_plugins.text.markup import EMPTY_CELL, SENTENCE_END, TABLE_RULE, plain
from iter_plugins.text.tokens import Tokens

SECTION_WORDS = 110
_TOKENS_A_WORD = 2.3
_MOST_LEAD_INS = 12
_WORD = re.compile(r"\w\S*")
_ITEM = re.compile(r"\n(?=[ \t]*(?:[-*+]|\d+[.)]) )")
_COMMENT = re.compile(r" *(?:(?:#|--|//).{0,200})?\n")
_LINE = re.compile(r"\n")
_CODE_LINE = re.compile(r"[^\S\n]{0,400}+\S.{0,1000}")
Sized = tuple[Block, float]
"""A block with its size, where 1 fills a section."""


@dataclass(frozen=True)
class Packer:
    text: str
    tokens: Tokens
    room: int
    """How many tokens the encoder reads beside the title."""
    words: int

    def sections(self, blocks: Sequence[Block]) -> list[list[Block]]:
        """The blocks of each piece. None holds two sections, which a filter may tell apart."""
        return [
            [block for block, _ in chunk]
            for section in _under_one_heading(blocks)
            for chunk in self._packed([part for block in section for part in self._fitting(block)])
        ]

    def _size(self, text: str) -> float:
        text, room = plain(text), min(self.room, _TOKENS_A_WORD * self.words)
        if len(text) > 50 * room:  # too long in any case, and slow to count
            return len(text) / room / 4
        tokens = self.tokens.count(text) - self.tokens.count("")
        return max(len(_WORD.findall(text)) / self.words, tokens / room)

    def _fitting(self, block: Block) -> Iterator[Sized]:
        """The block, or else its rows, items, lines or sentences."""
        size = self._size(self.text[block.start : block.end])
        if size <= 1 or block.leads_in:
            yield block, size
            return
        first = {"table": [_LINE], "code": [_LINE], "list": [_ITEM]}.get(block.kind, [])
        for boundary in [*first, SENTENCE_END, _LINE]:
            end = block.start + len(self.text[block.start : block.end].rstrip())
            cuts = [
                m.end() for m in boundary.finditer(self.text, block.start, end) if m.end() < end
            ]
            header = block.header
            if boundary is _LINE and block.kind in ("table", "code") and cuts:
                lines = min(self._header_lines(block, cuts), len(cuts))
                header = self.text[block.start : cuts[lines - 1]] if lines else ""
                cuts = cuts[lines:]
                header = header if self._size(header) < 2 else ""
            if cuts:
                break
        else:
            text = self.text[block.start : block.end]
            found = TextSplitter(max(1, int(0.8 * len(text) / size)), trim=False).chunk_indices(
                text
            )
            cuts = [block.start + at for at, chunk in found if chunk.strip()][1:]
        kind = "text" if cuts else block.kind
        for start, stop in zip([block.start, *cuts], [*cuts, block.end], strict=True):
            repeated = header if start > block.start else block.header
            part = replace(block, start=start, end=stop, kind=kind, header=repeated)
            if block.kind == "code" and _COMMENT.fullmatch(self.text, start, stop):
                part.kind = "caption"
            yield from self._fitting(part) if cuts else [(part, size)]

    def _header_lines(self, block: Block, cuts: Sequence[int]) -> int:
        if block.kind == "code":
            return 1
        if not TABLE_RULE.match(self.text, cuts[0]):
            return 0
        # Under a header with merged cells, Markdown has the second header row as a body row.
        has_two = len(cuts) > 2 and EMPTY_CELL.search(self.text, block.start, cuts[0])
        return 3 if has_two and EMPTY_CELL.match(self.text, cuts[1]) else 2

    def _packed(self, parts: Sequence[Sized]) -> Iterator[list[Sized]]:
        """Into chunks of like size, none of which ends on what only leads in."""
        left = sum(size for _, size in parts)
        chunk, filled, target = list[Sized](), 0.0, left / math.ceil(left or 1)
        for group in _with_lead_ins(parts):
            size = sum(size for _, size in group)
            if chunk and (filled + size > 1 or (filled + left > 1 and filled + size / 2 > target)):
                yield chunk
                header = self._size(group[0][0].header) if group[0][0].header else 0
                chunk, filled, target = [], min(header, 0.5), left / math.ceil(max(left, 1e-9))
            chunk += group
            filled, left = filled + size, left - size
        yield chunk


def line_spans(
    text: str, start: int, end: int, tokens: Tokens, room: int, words: int
) -> Iterator[tuple[int, int]]:
    """Whole lines of code that fit a section, ending at a blank line where one is near."""
    room, specials = int(min(room, _TOKENS_A_WORD * words)), tokens.count("")
    first, last, size, at_pause = -1, start, 0, (0, 0, 0)
    for line in _CODE_LINE.finditer(text, start, end):
        cost = tokens.count(line[0]) - specials
        if first >= 0 and text.count("\n", last, line.start()) > 1:
            at_pause = (last, line.start(), size)
        if first >= 0 and size + cost > room:
            stop, onward, taken = at_pause if at_pause[2] > room / 2 else (last, line.start(), size)
            yield first, stop
            first, size, at_pause = onward, size - taken, (0, 0, 0)
        first, last, size = line.start() if first < 0 else first, line.end(), size + cost
    if first >= 0:
        yield first, last


def _with_lead_ins(parts: Sequence[Sized]) -> Iterator[list[Sized]]:
    group: list[Sized] = []
    for block, size in parts:
        group.append((block, size))
        if not block.leads_in or len(group) > _MOST_LEAD_INS:
            yield group
            group = []
    if group:
        yield group


def _under_one_heading(blocks: Sequence[Block]) -> Iterator[list[Block]]:
    """The blocks of each section and page. A heading or caption stays with what it leads to."""
    section: list[Block] = []
    for _, grouped in groupby(blocks, lambda block: (block.headings, block.location)):
        group = list(grouped)
        if section and not _leads_to(section, group[0]):
            yield section
            section = []
        section += group
        body = [n for n, block in enumerate(section) if not block.leads_in]
        if len(section) > _MOST_LEAD_INS and not body:
            body = [n for n, block in enumerate(section) if block.kind == "caption"]
        if body:
            yield section[: body[-1] + 1]
            section = section[body[-1] + 1 :]
    if section:
        yield section


def _leads_to(waiting: Sequence[Block], block: Block) -> bool:
    """Whether headings and captions without a body of their own belong with the next block."""
    last = waiting[-1]
    if block.headings == last.headings or block.kind == last.kind == "term":
        return True
    is_below = block.headings[: len(last.headings)] == last.headings
    return is_below and all(one.kind != "caption" for one in waiting)
