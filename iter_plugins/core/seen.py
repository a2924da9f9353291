"""What a model has been given: only passages that it can still see count."""

from __future__ import annotations

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonprefix

from iter_plugins.core.passages import Passage
from iter_plugins.core.profile import Repeats

# In letters and digits. A passage that the call is known to have returned needs less proof.
_START_IF_RETURNED = 32
_START_IF_UNKNOWN = 80
_COMPARED = 2_000
_CODE_POINT = re.compile(r"\\+u([0-9a-fA-F]{4})")
_NOT_WORDS = re.compile(r"\\+(?:[nrt]|x[0-9a-f]{2})|[\W_]")


def letters(text: str) -> str:
    """Text without what a tool's formatting changes: spacing, quotes, JSON and HTML escapes."""
    text = _CODE_POINT.sub(lambda match: chr(int(match[1], 16)), html.unescape(text))
    return _NOT_WORDS.sub("", text).lower()


def shown_in(output: str, passages: Sequence[Passage], start: int = _START_IF_RETURNED) -> set[str]:
    """The ids of the passages whose text starts somewhere in a tool's output.

    Passages may share their first words, so each place goes to the one that follows it furthest,
    and to the best ranked of equals.
    """
    output = letters(output)
    claims: dict[int, tuple[int, str]] = {}
    for passage in passages:
        text = letters(passage.text[:_COMPARED] or passage.title)
        places = []
        at = output.find(text[:start]) if text else -1
        while at >= 0:
            length = len(commonprefix([text, output[at : at + len(text)]]))  # noqa: RUF071
            if length > claims.get(at, (0, ""))[0]:
                places.append((length, -at))
            at = output.find(text[:start], at + 1)
        if places:
            length, at = max(places)
            claims[-at] = (length, passage.id)
    return {passage_id for _, passage_id in claims.values()}


@dataclass
class Seen:
    given: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    unrecorded: list[str] = field(default_factory=list)
    """Outputs of searches made before a restart, whose hits are known only by their text."""

    def withheld(self, repeats: Repeats, candidates: Sequence[Passage] = ()) -> set[str]:
        if repeats == "show":
            return set()
        if repeats == "hide-read":
            return set(self.read)
        recovered = (shown_in(output, candidates, _START_IF_UNKNOWN) for output in self.unrecorded)
        return self.given.union(self.read, *recovered)
