"""Which candidates say the same as another. One word can turn a text round, so none may differ."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

from iter_plugins.core.filters import field_values
from iter_plugins.core.passages import DOCUMENT_KEY, EXTRAS_KEY, LOCATION_FIELDS, START_KEY, Passage
from iter_plugins.core.places import NODE_KEY, PDF_LOADER_KEYS, keys_of
from iter_plugins.sources.base import Candidate

_WHERE_IT_IS = {
    *(*LOCATION_FIELDS, *keys_of("source"), *keys_of("page"), *PDF_LOADER_KEYS, "line", "anchor"),
    *("links", DOCUMENT_KEY, START_KEY, EXTRAS_KEY, NODE_KEY, "id", "score"),
}
"""Copies may differ in these fields. Any other, such as a status, is part of what is said."""


class CopyFinder:
    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._candidates = candidates
        self._kept: dict[str, list[Passage]] = {}

    def keep(self, at: int) -> None:
        """Later candidates are compared with this one."""
        passage = self._candidates[at].passage
        self._kept.setdefault(_wording(passage), []).append(passage)

    def is_copy(self, at: int) -> bool:
        passage = self._candidates[at].passage
        alike = self._kept.get(_wording(passage), ())
        return any(_fields(other) == _fields(passage) for other in alike)


def _wording(passage: Passage) -> str:
    """Its title, headings and text. Only in code does white space count."""
    headings = passage.part.headings if passage.part else ()
    text = unicodedata.normalize("NFC", " ".join([passage.title, *headings, passage.text]))
    return text if passage.is_code else " ".join(text.split())


def _fields(passage: Passage) -> set[tuple[str, object]]:
    said = {name: value for name, value in passage.metadata.items() if name not in _WHERE_IT_IS}
    return set(field_values(said))
