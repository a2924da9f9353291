"""From a PDF's lines to Markdown, with a mark for each page, block and section."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from functools import partial
from typing import NamedTuple

from iter_plugins.ingest.pdf.headings import Bookmark, Outline, follows
from iter_plugins.ingest.pdf.lines import Line
from iter_plugins.ingest.pdf.tables import by_period, figures_at_end, rows_of, tables_in
from iter_plugins.ingest.records import LeftOut, Mark

_BROKEN_WORD = re.compile(r"(\w*)([\x02\ufffe\xad])\s*(?=(\w*))")
_BEFORE_A_HYPHEN = re.compile(
    "well|self|non|high|low|long|short|full|half|part|third|cross|real|all|best|first|second|end"
    "|large|small|open|time|year|two|three|one|anti|state|world|user|cost|decision"
)
_WHOLE_WORD = re.compile(r"(?<![\x02\ufffe\xad\w])\w++(?:-\w++)*+(?![\x02\ufffe\xad])")
_BREAK = re.compile(r"[\x02\ufffe\xad]")
_AS_MARKUP = re.compile(r"^(?=#|```|~~~|[-=]+$)")
_LIST_ITEM = re.compile(r"[•◦▪‣\uf0b7] *")
_PAGE_NUMBER = re.compile(
    r"\W*(?:page|seite|p[aá]gina|p\.|[a-z]-)? *(\d{1,4})(?: *(?:of|/|von|sur|de) *\d+)?\W*",
    re.IGNORECASE,
)
_NUMBERED_FOOT = re.compile(r"(\d{1,4}) .{8,80}|.{8,80} (\d{1,4})")
_MOST_UNNUMBERED_PAGES = 50
"""A number that is further ahead of its page's position is no page number."""


class Block(NamedTuple):
    kind: str
    text: str
    path: list[str]
    """The headings that it stands under."""


def laid_out(
    pages: Sequence[list[Line]],
    notes: Sequence[Sequence[str]],
    bookmarks: Sequence[Bookmark],
    left_out: list[LeftOut],
) -> tuple[str, list[Mark]]:
    """Return the pages as Markdown, with its marks. What is dropped is added to `left_out`.

    `notes` are each page's comments and form fields. Hyphenated words are rejoined in the given
    lines themselves.
    """
    _mend_broken_words(pages)
    pages = _without_running_heads(pages, left_out)
    layout = _Layout(Outline(pages, bookmarks))
    texts: list[str] = []
    marks: list[Mark] = []
    offset = 0
    for number, lines in enumerate(pages):
        marks.append(Mark(offset, "page", number + 1))
        blocks = list(layout.blocks(number, lines))
        blocks += [Block("text", note, layout.outline.path) for note in notes[number]]
        for kind, text, path in blocks:
            marks += [Mark(offset, "section", path), Mark(offset, "block", (kind, 0, ""))]
            texts.append(text)
            offset += len(text) + len("\n\n")
    return "\n\n".join(texts), marks


class _Layout:
    """Turns a document's pages into blocks, one page after the other."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self._unfinished: tuple[str, int] | None = None
        """The header of the table that the last page ended in, and its number of figures a row."""

    def blocks(self, number: int, lines: Sequence[Line]) -> Iterator[Block]:
        """Yield the headings, paragraphs and tables of the page with this index.

        Pages must come in order: it moves the outline on, and carries a table's header to the next
        page.
        """
        self.outline.turn_to(number, lines)
        unfinished = self._unfinished
        self._unfinished = None
        at = 0
        for table in tables_in(lines):
            before = list(self._text_blocks(lines, at, table.start))
            yield from before
            header = " ".join(line.text for line in lines[table.start : table.body])
            rows = rows_of(lines[table.body : table.end])
            width = max(len(figures_at_end(row)) for row in rows)
            goes_on = at == 0 and table.start < 3 and all(block.kind == "text" for block in before)
            if not header and goes_on and unfinished and unfinished[1] == width:
                header = unfinished[0]
            top = lines[table.start]
            if table.start < min(3, table.body) and top.left <= lines[table.body].left + top.size:
                self.outline.end_like(top)  # it may be the page's title
            for own_header, own_rows in by_period(header, rows):
                yield Block("table", _as_table(own_header, own_rows), self.outline.path)
            at = table.end
            self._unfinished = (header, width) if len(lines) - at < 3 else None
        yield from self._text_blocks(lines, at, len(lines))

    def _text_blocks(self, lines: Sequence[Line], start: int, end: int) -> Iterator[Block]:
        """Yield the headings and paragraphs from `start` up to `end`, updating the outline."""
        outline = self.outline
        paragraph: list[str] = []
        is_under_heading = False
        at = start
        while at < end:
            heading = outline.heading_at(at, lines, end)
            if paragraph and (heading or not follows(lines[at - 1], lines[at])):
                yield Block("text", "\n".join(paragraph), outline.path)
                paragraph = []
            if not paragraph:
                outline.end_parts_before(lines[at].text)
                if at and not heading:
                    outline.end_at_gap(lines[at - 1], lines[at])
            if heading:
                outline.enter(heading, is_under_another=is_under_heading)
                level = min(len(outline.path), 6)
                yield Block("heading", f"{'#' * level} {heading.text}", outline.path)
            else:
                paragraph.append(_as_markdown(lines[at].text))
            is_under_heading = heading is not None
            at += heading.lines if heading else 1
        if paragraph:
            yield Block("text", "\n".join(paragraph), outline.path)


def _as_markdown(text: str) -> str:
    """Return a line with its bullet as "- ", or escaped if Markdown would take it for markup."""
    if item := _LIST_ITEM.match(text):
        return f"- {text[item.end() :]}"
    return f"\\{text}" if _AS_MARKUP.match(text) else text


def _as_table(header: str, rows: Sequence[str]) -> str:
    """Return a Markdown table of one column, since the lines are all that is known for sure."""
    top = [f"| {header} |", "|---|"] if header else []
    return "\n".join([*top, *map(_as_markdown, rows)])


def _mend_broken_words(pages: Sequence[Sequence[Line]]) -> None:
    """Rejoin, in place, the words that are hyphenated at the end of a line."""
    lines = [line for page in pages for line in page]
    if broken := [line for line in lines if _BREAK.search(line.text)]:
        distinct = set(" ".join(line.text for line in lines).lower().split())
        rejoined = partial(_rejoined, set(_WHOLE_WORD.findall(" ".join(distinct))))
        for line in broken:
            line.text = _BROKEN_WORD.sub(rejoined, line.text) or "-"


def _rejoined(words: Set[str], broken: re.Match[str]) -> str:
    """Return the first half of a broken word, with its hyphen if that is the word's own.

    The document's other `words` mostly tell.
    """
    left, mark, right = broken.groups()
    if mark == "\xad" or (left + right).lower() in words:
        return left
    is_code = (
        not (left[1:].islower() or len(left) == 1)
        or not (left + right).isalpha()
        or not right.islower()
    )
    are_words = len(left) > 2 and len(right) > 2 and {left.lower(), right} <= words
    is_own = (
        is_code
        or broken.string.startswith("-", broken.end() + len(right))  # as in out-of-date
        or are_words
        or f"{left}-{right}".lower() in words
        or _BEFORE_A_HYPHEN.fullmatch(left.lower())
    )
    return f"{left}-" if is_own else left


def _without_running_heads(
    pages: Sequence[list[Line]], left_out: list[LeftOut]
) -> list[list[Line]]:
    """Return the pages without page numbers, and with each recurring edge line kept only once.

    One that may head a table is kept each time. What is dropped is added to `left_out`.
    """
    shapes = [dict(_edges_of(lines, number)) for number, lines in enumerate(pages)]
    counts = Counter(shape for page in shapes for shape in set(page.values()))
    met: set[object] = set()
    kept: list[list[Line]] = []
    for lines, edges in zip(pages, shapes, strict=True):
        dropped: list[int] = []
        for at, shape in edges.items():
            is_number = shape[0] == "number"
            fewest_pages = min(len(pages), 3) if is_number and len(pages) > 1 else 3
            is_running = counts[shape] >= fewest_pages
            # A table's header recurs too, and is needed each time.
            heads_table = at < 2 and any(
                len(figures_at_end(line.text)) > 1 for line in lines[at : at + 2]
            )
            if is_running and (is_number or (shape in met and not heads_table)):
                dropped.append(at)
                left_out.append(LeftOut("running heads and page numbers", lines[at].text))
            met.add(shape)
        kept.append([line for at, line in enumerate(lines) if at not in dropped])
    return kept


def _edges_of(lines: Sequence[Line], page: int) -> Iterator[tuple[int, tuple[object, ...]]]:
    """Yield the index of each outermost line, with a key that is equal wherever it recurs."""
    if len(lines) < 2:
        return
    from_the_top = sorted(range(len(lines)), key=lambda at: -lines[at].bottom)
    from_the_bottom = from_the_top[::-1]
    for places in (from_the_top[:2], from_the_bottom[:2]):
        for at in places:
            line = lines[at]
            bare = _PAGE_NUMBER.fullmatch(line.text)
            numbered = bare
            if not bare and at == from_the_bottom[0]:
                numbered = _NUMBERED_FOOT.fullmatch(line.text)
            ahead = int(next(filter(None, numbered.groups()))) - page if numbered else None
            if ahead is not None and ahead < _MOST_UNNUMBERED_PAGES:
                if bare:
                    yield at, ("number", ahead)
                else:
                    yield at, ("foot", ahead, re.sub(r"\d+| ", "", line.text))
            elif len(lines) > 2:
                yield at, ("text", round(line.bottom), line.size, line.text)
            if not bare:  # only beside a page number does a second line belong to the margin
                break
