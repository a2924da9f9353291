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
_LIGATURES = {chr(code): unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_FOLDED = str.maketrans(
    dict.fromkeys(_SPACES, " ")
    | dict.fromkeys("\u00ad\u200b\u2060\ufeff", "")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | _LIGATURES
)
_NEEDS_FOLDING = re.compile(f"[{''.join(map(chr, _FOLDED))}]")
_QUOTES = {quote: kind for kind in ("'\u2018\u2019\u02bc", '"\u201c\u201d\u201e') for quote in kind}

_CLASS = r"\[\^?+\]?+(?:\[:\w+:\]|\\.|[^\]\\])*+\]"
_TOKEN = re.compile(rf"\\[pPxu]\{{[^}}]*\}}|\\.|{_CLASS}|\{{[\d, ]+\}}|.", re.DOTALL)
_QUOTE_IN_CLASS = re.compile(rf"[{''.join(_QUOTES)}](?!-[^\]])")
_FLAGS = re.compile(r"(?:\(\?[ims]+\))?")
_LOOKAHEAD = re.compile(r"\(\?([=!])(?:\(\?[ims]+\))?(?:\.|\[\\s\\S\])[*+]\??(.*)\)", re.DOTALL)
_GROUP = re.compile(r"\((?:\?[ims]*:|(?!\?))(.*)\)", re.DOTALL)
_ANYTHING = re.compile(r"\^?(?:(?:\.|\[\\s\\S\])[*+]\??)?\$?")
_MOST_NESTED = 20


def folded(text: str) -> str:
    """The text without the characters that look like others, or like nothing."""
    if text.isascii():
        return text
    text = text.translate(_FOLDED) if _NEEDS_FOLDING.search(text) else text
    return unicodedata.normalize("NFC", text)


class Branch(NamedTuple):
    """What a record or a section must hold, and must not. Models write `(?=.*a)(?!.*b)`."""

    wanted: Sequence[str]
    unwanted: Sequence[str] = ()
    is_plain: bool = False
    """It is one expression without leading look-aheads."""


@dataclass(frozen=True)
class Pattern:
    branches: Sequence[Branch]
    """Any of them may match."""

    @classmethod
    def of(cls, text: str) -> Self:
        if len(text) > MAX_PATTERN_CHARS:
            raise InputError(f"The pattern is longer than {MAX_PATTERN_CHARS:,} characters.")
        text = folded(well_formed(text))
        branches = list(_branches(text))
        plain = [branch.wanted[0] for branch in branches if branch.is_plain]
        if len(plain) == len(branches):
            branches = [Branch([text])]  # as it was written, with its groups and flags
        elif plain:
            branches = [Branch(["|".join(plain)]), *(b for b in branches if not b.is_plain)]
        return cls(
            [
                Branch(list(map(_for_lines, wanted)), list(map(_for_lines, unwanted)))
                for wanted, unwanted, _ in branches
            ]
        )

    @property
    def matches_all(self) -> bool:
        return any(not (branch.wanted or branch.unwanted) for branch in self.branches)

    @property
    def wanted(self) -> list[str]:
        """The expressions whose matches are shown."""
        return list(dict.fromkeys(one for branch in self.branches for one in branch.wanted))


def _branches(text: str, depth: int = 0) -> Iterator[Branch]:
    """A branch for each alternative."""
    alternatives: list[list[str]] = [[]]
    for item in items_of(text):
        if item == "|":
            alternatives.append([])
        else:
            alternatives[-1].append(item)
    for items in alternatives:
        start = 0
        while start < len(items) and (items[start] == "^" or _FLAGS.fullmatch(items[start])):
            start += 1
        if items[start : start + 2] == [".", "*"] and _LOOKAHEAD.match("".join(items[start + 2 :])):
            start += 2
        parts: dict[str, list[str]] = {"=": [], "!": []}
        while start < len(items) and (ahead := _LOOKAHEAD.fullmatch(items[start])):
            parts[ahead[1]].append(ahead[2])
            start += 1
        rest = "".join(items[start:])
        group = _GROUP.fullmatch(items[start]) if start < len(items) else None
        is_all_in_group = group and _ANYTHING.fullmatch("".join(items[start + 1 :]))
        inner = (
            list(_branches(group[1], depth + 1))
            if group and is_all_in_group and depth < _MOST_NESTED
            else []
        )
        if not all(branch.is_plain for branch in inner):
            yield from (Branch([*parts["="], *b.wanted], [*parts["!"], *b.unwanted]) for b in inner)
        elif any(parts.values()):
            wanted = parts["="] if _ANYTHING.fullmatch(rest) else [*parts["="], rest]
            yield Branch(wanted, parts["!"])
        else:
            whole = "".join(items)
            yield Branch([]) if _ANYTHING.fullmatch(whole) else Branch([whole], is_plain=True)


def items_of(text: str) -> Iterator[str]:
    """The pattern's tokens, with each outermost group as one."""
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
    """With case ignored, any quote for a quote, and any run of spaces for one between words."""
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
            token = r"[ \t]+" if is_inner else token
        parts.append(token)
    return "(?im)" + "".join(parts)
