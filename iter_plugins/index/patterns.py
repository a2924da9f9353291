"""A model's pattern for `find`, as regular expressions for single lines."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_PATTERN_CHARS
from iter_plugins.core.passages import well_formed

_SPACES = "\u00a0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
"""Unicode's other spaces, which are matched as a plain one."""
_LIGATURES = {chr(code): unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_FOLDED = str.maketrans(
    dict.fromkeys(_SPACES, " ")
    | dict.fromkeys("\u00ad\u200b\u2060\ufeff", "")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | _LIGATURES
)
"""The translation table for unusual spaces and dashes, invisible characters and ligatures."""
_NEEDS_FOLDING = re.compile(f"[{''.join(map(chr, _FOLDED))}]")
_QUOTES = {quote: kind for kind in ("'\u2018\u2019\u02bc", '"\u201c\u201d\u201e') for quote in kind}
"""For each quotation mark, all the marks of its kind: single or double."""

_CLASS = r"\[\^?+\]?+(?:\[:\w+:\]|\\.|[^\]\\])*+\]"
"""A character class, such as `[^a-z]`."""
_TOKEN = re.compile(rf"\\[pPxu]\{{[^}}]*\}}|\\.|{_CLASS}|\{{[\d, ]+\}}|.", re.DOTALL)
"""One token of a regular expression: an escape, a class, a count or any single character."""
_QUOTE_IN_CLASS = re.compile(rf"[{''.join(_QUOTES)}](?!-[^\]])")
_FLAGS = re.compile(r"(?:\(\?[ims]+\))?")
_LOOKAHEAD = re.compile(r"\(\?([=!])(?:\(\?[ims]+\))?(?:\.|\[\\s\\S\])[*+]\??(.*)\)", re.DOTALL)
"""A look-ahead such as `(?=.*a)`. It captures the sign, `=` or `!`, and what is looked for."""
_GROUP = re.compile(r"\((?:\?[ims]*:|(?!\?))(.*)\)", re.DOTALL)
"""An unnamed group that is no look-around. It captures the contents."""
_ANYTHING = re.compile(r"\^?(?:(?:\.|\[\\s\\S\])[*+]\??)?\$?")
"""An expression that sets no condition, such as `^.*$` or the empty one."""
_MOST_NESTED = 20
"""How many groups deep look-aheads are searched for."""


def folded(text: str) -> str:
    """Return the text in NFC, with look-alike characters made plain and invisible ones removed."""
    if text.isascii():
        return text
    if _NEEDS_FOLDING.search(text):
        text = text.translate(_FOLDED)
    return unicodedata.normalize("NFC", text)


class Branch(NamedTuple):
    """What a record or a section must hold, and must not. Models write `(?=.*a)(?!.*b)`."""

    wanted: Sequence[str]
    unwanted: Sequence[str] = ()
    is_plain: bool = False
    """It is one expression without leading look-aheads."""


@dataclass(frozen=True)
class Pattern:
    """A parsed pattern for `find`."""

    branches: Sequence[Branch]
    """The pattern's alternatives. Any of them may match."""

    @classmethod
    def of(cls, text: str) -> Self:
        """Parse a pattern as a model wrote it, and make it lenient about case, quotes and spaces.

        Raise InputError if it is too long. Its syntax is not checked here.
        """
        if len(text) > MAX_PATTERN_CHARS:
            raise InputError(f"The pattern is longer than {MAX_PATTERN_CHARS:,} characters.")
        text = folded(well_formed(text))
        branches = list(_branches(text))
        plain = [branch.wanted[0] for branch in branches if branch.is_plain]
        if len(plain) == len(branches):
            branches = [Branch([text])]  # as it was written, with its groups and flags
        elif plain:
            others = [branch for branch in branches if not branch.is_plain]
            branches = [Branch(["|".join(plain)]), *others]
        return cls(
            [
                Branch(list(map(_for_lines, wanted)), list(map(_for_lines, unwanted)))
                for wanted, unwanted, _ in branches
            ]
        )

    @property
    def matches_all(self) -> bool:
        """Whether a branch sets no condition, so that every passage matches."""
        return any(not (branch.wanted or branch.unwanted) for branch in self.branches)

    @property
    def wanted(self) -> list[str]:
        """The expressions whose matches are shown."""
        expressions = (expression for branch in self.branches for expression in branch.wanted)
        return list(dict.fromkeys(expressions))


def _branches(text: str, depth: int = 0) -> Iterator[Branch]:
    """Yield a branch for each alternative of a pattern. `depth` counts the groups around it."""
    for items in alternatives_of(text):
        wanted, unwanted, rest = _split_lookaheads(items)
        inner = _branches_in_group(rest, depth)
        if not all(branch.is_plain for branch in inner):
            for branch in inner:
                yield Branch([*wanted, *branch.wanted], [*unwanted, *branch.unwanted])
        elif wanted or unwanted:
            expression = "".join(rest)
            if not _ANYTHING.fullmatch(expression):
                wanted.append(expression)
            yield Branch(wanted, unwanted)
        else:
            whole = "".join(items)
            yield Branch([]) if _ANYTHING.fullmatch(whole) else Branch([whole], is_plain=True)


def _split_lookaheads(items: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Return what the leading look-aheads require, what they forbid, and the items after them."""
    start = 0
    while start < len(items) and (items[start] == "^" or _FLAGS.fullmatch(items[start])):
        start += 1
    if items[start : start + 2] == [".", "*"] and _LOOKAHEAD.match("".join(items[start + 2 :])):
        start += 2
    wanted: list[str] = []
    unwanted: list[str] = []
    while start < len(items) and (lookahead := _LOOKAHEAD.fullmatch(items[start])):
        sign, expression = lookahead.groups()
        if sign == "=":
            wanted.append(expression)
        else:
            unwanted.append(expression)
        start += 1
    return wanted, unwanted, items[start:]


def _branches_in_group(items: list[str], depth: int) -> list[Branch]:
    """Return the branches inside a group that makes up all of `items`, or else an empty list."""
    if not items or depth >= _MOST_NESTED:
        return []
    group = _GROUP.fullmatch(items[0])
    if group and _ANYTHING.fullmatch("".join(items[1:])):
        return list(_branches(group[1], depth + 1))
    return []


def alternatives_of(text: str) -> list[list[str]]:
    """Split a pattern at each `|` outside groups, and return the items of each alternative."""
    alternatives: list[list[str]] = [[]]
    for item in items_of(text):
        if item == "|":
            alternatives.append([])
        else:
            alternatives[-1].append(item)
    return alternatives


def items_of(text: str) -> Iterator[str]:
    """Yield the pattern's tokens, with each outermost group as one item."""
    depth = 0
    item = ""
    for token in _TOKEN.findall(text):
        item += token
        if token == "(":
            depth += 1
        elif token == ")":
            depth -= 1
        if depth <= 0:
            yield item
            item = ""
    if item:
        yield item


def _for_lines(expression: str) -> str:
    """Return the expression made lenient for matching lines.

    Case is ignored, a quotation mark matches any of its kind, and a space between words matches
    any run of spaces and tabs.
    """
    tokens = _TOKEN.findall(expression)
    parts = []
    for at, token in enumerate(tokens):
        character = token.removeprefix("\\")
        if character in _QUOTES:
            token = f"[{_QUOTES[character]}]"
        elif token.startswith("[") and len(token) > 1:
            token = _QUOTE_IN_CLASS.sub(lambda quote: quote[0] + _QUOTES[quote[0]], token)
        elif character == " " and 0 < at < len(tokens) - 1:
            is_inner = tokens[at - 1] not in ("^", " ") and tokens[at + 1][0] not in " *+?{("
            if is_inner:
                token = r"[ \t]+"
        parts.append(token)
    return "(?im)" + "".join(parts)
