"""Markdown as a reader sees it."""

from __future__ import annotations

import re

# Bounded, so that text full of brackets takes linear time.
LINK = re.compile(
    r"(!?)\[((?:[^\[\]]|\[[^\[\]]{0,80}\]){0,300})\]"
    r"""\((<[^<>\n]{0,2000}>|(?:[^\s()]|\([^\s()]{0,200}\))*+)(?: "[^\n]{0,300}?")?\)"""
)
HEADING = re.compile(r"^ {0,3}#{1,6} +(.*)$", re.MULTILINE)
TABLE_RULE = re.compile(r"^ *\|?(?: *:?-+:? *\|)+(?: *:?-+:? *)?$\n?", re.MULTILINE)
EMPTY_CELL = re.compile(r"\| *\|")
SENTENCE_END = re.compile(
    r"(?<=[.!?\u3002\uff01\uff1f])(?:(?<=[.!?])(?<!\b\w\.\w\.)(?<!\b[A-Z]\.)(?<!^\d\.)(?<!^\d\d\.)"
    r"\s+(?=[^\sa-z])|(?<![.!?])\s*)"
)
_DECORATION = re.compile(
    r"^ *(?:```|~~~)[\w+-]*$\n?|^ {0,3}#{1,6} +|^ *(?:[-=*_] *){3,}$|`+|<!--.{0,500}?-->"
    r"|(?<![\w*])\*\*(?=[^\s*])([^*\n]{1,200})\*\*",
    re.MULTILINE,
)
_DECORATING = ("`", "~~~", "#", "*", "<!--", "--", "- -", "=", "__", "_ _")
"""Most texts have none of these, and are spared the slow pattern."""
_ESCAPE = re.compile(r"\\([_*#\[\]<>.-])")


def plain(markdown: str) -> str:
    """Return the text without link targets, fences, rules and marks for headings, bold and code."""
    text = markdown
    if "](" in text:
        text = LINK.sub(r"\2", text)
    if "|" in text:
        text = TABLE_RULE.sub("", text)
    if any(map(text.__contains__, _DECORATING)):
        text = _DECORATION.sub(r"\1", text)
    if "\\" in text:
        text = _ESCAPE.sub(r"\1", text)
    return text


def table_header_at(markdown: str, offset: int) -> str | None:
    """Return the header row of the table that has a row at this offset, or None.

    The rule under it is left out, and merged cells add a second row. A table goes on to the next
    blank line or heading.
    """
    line_start = markdown.rfind("\n", 0, offset) + 1
    top = markdown.rfind("\n\n", 0, line_start) + 1
    rules = list(TABLE_RULE.finditer(markdown, top, line_start)) if "|" in markdown else []
    if not rules or HEADING.search(markdown, rules[-1].end(), line_start + len("###### x")):
        return None
    header = markdown[top : rules[-1].start()].rstrip("\n").rpartition("\n")[2]
    # Under a header with merged cells, Markdown has the second header row as a body row.
    below = markdown[rules[-1].end() : line_start].partition("\n")[0]
    has_two = EMPTY_CELL.search(header) and EMPTY_CELL.match(below)
    return f"{header}\n{below}" if has_two else header


def bracketed(term: str) -> str:
    """Return a part of a formula on one line, in brackets unless it is a single number or word."""
    term = " ".join(term.split())
    return term if re.fullmatch(r"-?[\d.]*|[^\W\d_]+|\([^()]*\)|.", term) else f"({term})"
