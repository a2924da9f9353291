"""Which candidates say the same as another. One word can turn a text round, so none may differ."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

from iter_plugins.core.filters import field_values
from iter_plugins.core.passages import DOCUMENT_KEY, EXTRAS_KEY, LOCATION_FIELDS, START_KEY, Passage
from iter_plugins.core.places import NODE_KEY, PDF_LOADER_KEYS, keys_of
from iter_plugins.sources.base import Candidate

_WHERE_IT_IS = {
    *LOCATION_FIELDS,
    *keys_of("source"),
    *keys_of("page"),
    *PDF_LOADER_KEYS,
    DOCUMENT_KEY,
    START_KEY,
    EXTRAS_KEY,
    NODE_KEY,
    "line",
    "anchor",
    "links",
    "id",
    "score",
}
"""Copies may differ in these fields. Any other, such as a status, is part of what is said."""


class CopyFinder:
    """Tells whether a candidate, given by its position, repeats one that was kept before."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._candidates = candidates
        self._kept: dict[str, list[Passage]] = {}

    def keep(self, at: int) -> None:
        """Remember this candidate, so that later ones are compared with it."""
        passage = self._candidates[at].passage
        self._kept.setdefault(_wording(passage), []).append(passage)

    def is_copy(self, at: int) -> bool:
        """Return whether a kept candidate has the same wording and fields as this one."""
        passage = self._candidates[at].passage
        alike = self._kept.get(_wording(passage), ())
        return any(_fields(other) == _fields(passage) for other in alike)


def _wording(passage: Passage) -> str:
    """Return the title, headings and text in a normal form. Only in code does white space count."""
    headings = passage.part.headings if passage.part else ()
    text = unicodedata.normalize("NFC", " ".join([passage.title, *headings, passage.text]))
    return text if passage.is_code else " ".join(text.split())


def _fields(passage: Passage) -> set[tuple[str, object]]:
    """Return the fields and values of the metadata, apart from those in which copies may differ."""
    said = {name: value for name, value in passage.metadata.items() if name not in _WHERE_IT_IS}
    return set(field_values(said))
