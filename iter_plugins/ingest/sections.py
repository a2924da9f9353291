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
"""The default for the most words in a section."""
_TOKENS_A_WORD = 2.3
"""The tokens that a section may have for each word that it may have."""
_MOST_LEAD_INS = 12
"""How many headings and captions in a row may wait for the text that they lead to."""
_LONGEST_HEADER = 8
"""A header that fills so many sections is not repeated."""
_WORD = re.compile(r"\w\S*")
_ITEM = re.compile(r"\n(?=[ \t]*(?:[-*+]|\d+[.)]) )")
_COMMENT = re.compile(r" *(?:(?:#|--|//).{0,200})?\n")
_LINE = re.compile(r"\n")
_CODE_LINE = re.compile(r"[^\S\n]{0,400}+\S.{0,1000}")
Sized = tuple[Block, float]
"""A block with its size, where 1 fills a section."""


@dataclass(frozen=True)
class Packer:
    """Cuts and groups the blocks of one text into pieces that each fit a section."""

    text: str
    tokens: Tokens
    room: int
    """How many tokens the encoder reads beside the title."""
    words: int
    """The most words in a section."""

    def sections(self, blocks: Sequence[Block]) -> list[list[Block]]:
        """Return the blocks of each piece, with long blocks cut into parts.

        No piece has body text from under two headings or from two pages, as filters tell those
        apart.
        """
        pieces: list[list[Block]] = []
        for section in _under_one_heading(blocks):
            parts = [part for block in section for part in self._fitting(block)]
            for chunk in self._packed(parts):
                pieces.append([block for block, _ in chunk])
        return pieces

    def _size(self, text: str) -> float:
        """Return the share of a section that the text fills, by the larger of words and tokens."""
        text = plain(text)
        room = min(self.room, _TOKENS_A_WORD * self.words)
        if len(text) > 50 * room:  # too long in any case, and slow to count
            return len(text) / room / 4
        tokens = self.tokens.count(text) - self.tokens.count("")
        return max(len(_WORD.findall(text)) / self.words, tokens / room)

    def _fitting(self, block: Block) -> Iterator[Sized]:
        """Yield the block, or if too long its rows, items, lines or sentences, with sizes.

        A heading, a caption or what cannot be cut is yielded whole, however long.
        """
        size = self._size(self.text[block.start : block.end])
        if size <= 1 or block.leads_in:
            yield block, size
            return
        cuts, header = self._cuts(block, size)
        kind = "text" if cuts else block.kind
        for start, stop in zip([block.start, *cuts], [*cuts, block.end], strict=True):
            repeated = header if start > block.start else block.header
            part = replace(block, start=start, end=stop, kind=kind, header=repeated)
            if block.kind == "code" and _COMMENT.fullmatch(self.text, start, stop):
                part.kind = "caption"
            if block.kind == "table" and header and start == block.start:
                yield from self._first_row(part, header)
            elif cuts:
                yield from self._fitting(part)
            else:
                yield part, size

    def _first_row(self, block: Block, header: str) -> Iterator[Sized]:
        """Yield the parts of a table's header and first row, of which only the row may be cut."""
        row = replace(block, start=block.start + len(header), header=header)
        (first, _), *others = self._fitting(row)
        with_header = replace(first, start=block.start, header=block.header)
        yield with_header, self._size(self.text[block.start : first.end])
        yield from others

    def _cuts(self, block: Block, size: float) -> tuple[list[int], str]:
        """Return the offsets at which to cut a long block, and the header for its later parts."""
        text = self.text[block.start : block.end]
        end = block.start + len(text.rstrip())
        preferred = {"table": [_LINE], "code": [_LINE], "list": [_ITEM]}.get(block.kind, [])
        for boundary in [*preferred, SENTENCE_END, _LINE]:
            matches = boundary.finditer(self.text, block.start, end)
            cuts = [match.end() for match in matches if match.end() < end]
            header = block.header
            if boundary is _LINE and block.kind in ("table", "code") and cuts:
                header_lines = min(self._header_lines(block, cuts), len(cuts))
                header = self.text[block.start : cuts[header_lines - 1]] if header_lines else ""
                cuts = cuts[header_lines:]
                if self._size(header) >= _LONGEST_HEADER:
                    header = ""
            if cuts:
                return cuts, header
        chunk_chars = max(1, int(0.8 * len(text) / size))
        chunks = TextSplitter(chunk_chars, trim=False).chunk_indices(text)
        starts = [block.start + offset for offset, chunk in chunks if chunk.strip()]
        return starts[1:], header

    def _header_lines(self, block: Block, cuts: Sequence[int]) -> int:
        """Return how many of the first lines of a table or of code are repeated above each part."""
        if block.kind == "code":
            return 1
        if not TABLE_RULE.match(self.text, cuts[0]):
            return 0
        # Under a header with merged cells, Markdown has the second header row as a body row.
        has_two = len(cuts) > 2 and EMPTY_CELL.search(self.text, block.start, cuts[0])
        return 3 if has_two and EMPTY_CELL.match(self.text, cuts[1]) else 2

    def _packed(self, parts: Sequence[Sized]) -> Iterator[list[Sized]]:
        """Yield the parts in chunks of similar size, keeping lead-ins with what follows them."""
        remaining = sum(size for _, size in parts)
        target = remaining / math.ceil(remaining or 1)
        chunk: list[Sized] = []
        filled = 0.0
        for group in _with_lead_ins(parts):
            size = sum(size for _, size in group)
            overflows = filled + size > 1
            passes_target = filled + remaining > 1 and filled + size / 2 > target
            if chunk and (overflows or passes_target):
                yield chunk
                first_block, _ = group[0]
                header_size = self._size(first_block.header) if first_block.header else 0
                chunk = []
                filled = min(header_size, 0.5)
                target = remaining / math.ceil(max(remaining, 1e-9))
            chunk += group
            filled += size
            remaining -= size
        yield chunk


def line_spans(
    text: str, start: int, end: int, tokens: Tokens, room: int, words: int
) -> Iterator[tuple[int, int]]:
    """Yield the spans of lines of code that fit a section.

    A span ends at a blank line if that leaves it more than half full. A line is cut only after
    about 1,000 characters, so one long line may exceed a section.
    """
    room = int(min(room, _TOKENS_A_WORD * words))
    special_tokens = tokens.count("")
    span_start: int | None = None
    span_end = start
    size = 0
    # At the span's last blank line: where code ends, where it resumes, and the tokens so far.
    pause: tuple[int, int, int] | None = None
    for line in _CODE_LINE.finditer(text, start, end):
        cost = tokens.count(line[0]) - special_tokens
        if span_start is None:
            span_start = line.start()
        else:
            if text.count("\n", span_end, line.start()) > 1:
                pause = (span_end, line.start(), size)
            if size + cost > room:
                if pause is None or pause[2] <= room / 2:
                    pause = (span_end, line.start(), size)
                stop, resume, taken = pause
                yield span_start, stop
                span_start = resume
                size -= taken
                pause = None
        span_end = line.end()
        size += cost
    if span_start is not None:
        yield span_start, span_end


def _with_lead_ins(parts: Sequence[Sized]) -> Iterator[list[Sized]]:
    """Yield the parts in groups: each part with the headings and captions that lead to it."""
    group: list[Sized] = []
    for block, size in parts:
        group.append((block, size))
        if not block.leads_in or len(group) > _MOST_LEAD_INS:
            yield group
            group = []
    if group:
        yield group


def _under_one_heading(blocks: Sequence[Block]) -> Iterator[list[Block]]:
    """Yield the blocks of each section and page. Lead-ins stay with what they lead to."""
    section: list[Block] = []
    for _, grouped in groupby(blocks, lambda block: (block.headings, block.location)):
        group = list(grouped)
        if section and not _leads_to(section, group[0]):
            yield section
            section = []
        section += group
        body = [at for at, block in enumerate(section) if not block.leads_in]
        if len(section) > _MOST_LEAD_INS and not body:
            body = [at for at, block in enumerate(section) if block.kind == "caption"]
        if body:
            yield section[: body[-1] + 1]
            section = section[body[-1] + 1 :]
    if section:
        yield section


def _leads_to(waiting: Sequence[Block], block: Block) -> bool:
    """Return whether headings and captions without a body belong with the next block."""
    last = waiting[-1]
    if block.headings == last.headings or block.kind == last.kind == "term":
        return True
    is_below = block.headings[: len(last.headings)] == last.headings
    return is_below and all(lead_in.kind != "caption" for lead_in in waiting)
