"""Globs as git reads them in .gitignore.

pathspec matches a pattern against a path and all its parents at once, which differs from git
wherever a later line takes a folder back in.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

_TOKEN = re.compile(
    rb"(?P<any_folders>(?<![^/])\*{2,}/)|(?P<anything>(?<![^/])\*{2,}\Z)|(?P<star>\*+)|(?P<one>\?)"
    rb"|\[(?P<negated>[!^])?+(?P<members>\]?+(?:\[:\w*:\]|\\.|[^\]\\])*+)\]"
    rb"|\\(?P<escaped>.)|(?P<plain>[^\[\\])|(?P<broken>.)",
    re.DOTALL,
)
_WILDCARDS = {"any_folders": rb"(?:.*/)?", "anything": rb".*", "star": rb"[^/]*", "one": rb"[^/]"}
_MEMBER = re.compile(rb"\[:(\w*):\]|(\\.|.)(?:-(\\.|.))?", re.DOTALL)
_CLASSES = {
    b"alnum": rb"a-zA-Z0-9",
    b"alpha": rb"a-zA-Z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-~",
    b"lower": rb"a-z",
    b"print": rb" -~",
    b"punct": rb"!-/:-@\[-`{-~",
    b"space": rb" \t\r\n",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9a-fA-F",
}
_WITHOUT_FINAL_SPACES = re.compile(rb"((?:\\.|[^\\])*?\\?) *", re.DOTALL)


class _Rule(NamedTuple):
    pattern: re.Pattern[bytes]
    is_negated: bool
    needs_folder: bool


class Rules:
    """The lines of one file. Like git, it compares bytes and passes over a line that is broken."""

    def __init__(self, lines: Iterable[str]) -> None:
        """Compile the lines, dropping blank ones, comments and broken ones in silence."""
        self._rules: list[_Rule] = []
        for line in lines:
            if line.strip(" ") and not line.startswith("#"):
                with suppress(ValueError, KeyError):
                    self._rules.append(_rule_of(os.fsencode(line)))

    def __len__(self) -> int:
        return len(self._rules)

    def verdict(self, path: str, *, is_folder: bool) -> bool | None:
        """Return whether the last line that matches the path lists it, or None if none matches."""
        name = os.fsencode(path)
        for rule in reversed(self._rules):
            if (is_folder or not rule.needs_folder) and rule.pattern.fullmatch(name):
                return not rule.is_negated
        return None

    def covers(self, path: str) -> bool:
        """Return whether a file is listed. If no line matches it, its nearest folder decides."""
        verdict = self.verdict(path, is_folder=False)
        while verdict is None and "/" in path:
            path = path.rpartition("/")[0]
            verdict = self.verdict(path, is_folder=True)
        return bool(verdict)


def _rule_of(line: bytes) -> _Rule:
    """Compile one line. A broken one raises ValueError or KeyError."""
    trimmed = _WITHOUT_FINAL_SPACES.fullmatch(line)
    assert trimmed is not None
    listed = trimmed[1].removeprefix(b"!")
    glob = listed.removesuffix(b"/")
    start = b"" if b"/" in glob else _WILDCARDS["any_folders"]
    body = b"".join(map(_expression_of, _TOKEN.finditer(glob.removeprefix(b"/"))))
    return _Rule(re.compile(start + body, re.DOTALL), line.startswith(b"!"), listed != glob)


def _expression_of(token: re.Match[bytes]) -> bytes:
    """Return the regular expression for one token of a glob."""
    kind = token.lastgroup or ""
    if kind == "broken":
        raise ValueError("a bracket is not closed, or a backslash escapes nothing")
    if kind != "members":
        return _WILDCARDS.get(kind) or re.escape(token[kind])
    members = b""
    for name, first, last in _MEMBER.findall(token["members"]):
        if not first:
            members += _CLASSES[name]
        elif last[-1:] >= first[-1:]:
            members += re.escape(first[-1:]) + b"-" + re.escape(last[-1:])
        else:
            members += re.escape(first[-1:])
    return b"(?!/)[" + (b"^" if token["negated"] else b"") + members + b"]"
