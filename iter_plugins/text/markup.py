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
SENTENCE_END = re.compile(
    r"(?<=[.!?\u3002\uff01\uff1f])(?:(?<=[.!?])(?<!\b\w\.\w\.)(?<!\b[A-Z]\.)(?<!^\d\.)(?<!^\d\d\.)"
    r"\s+(?=[^\sa-z])|(?<![.!?])\s*)"
)
_DECORATION = re.compile(
    r"^ *(?:```|~~~)[\w+-]*$\n?|^ {0,3}#{1,6} +|^ *(?:[-=*_] *){3,}$|`+|<!--.{0,500}?-->"
    r"|(?<![\w*])\*\*(?=[^\s*])([^*\n]{1,200})\*\*",
    re.MULTILINE,
)
_ESCAPE = re.compile(r"\\([_*#\[\]<>.-])")


def plain(markdown: str) -> str:
    """Without link targets, fences, rules and the marks for headings, bold and code."""
    text = LINK.sub(r"\2", markdown) if "](" in markdown else markdown
    text = _DECORATION.sub(r"\1", TABLE_RULE.sub("", text) if "|" in text else text)
    return _ESCAPE.sub(r"\1", text) if "\\" in text else text


def bracketed(term: str) -> str:
    """For a part of a formula in one line."""
    term = " ".join(term.split())
    return term if re.fullmatch(r"-?[\d.]*|[^\W\d_]+|\([^()]*\)|.", term) else f"({term})"
