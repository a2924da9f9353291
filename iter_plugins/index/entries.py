"""A passage as every backend stores it, and the parts of one that are read by themselves."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.passages import Part, Passage, digest
from iter_plugins.ingest.records import metadata_json
from iter_plugins.text.mentions import term_sequence
from iter_plugins.text.words import Analyzer

Rows = NDArray[np.int64]
"""A row is a backend's number for a stored passage. A later write has higher numbers."""


@dataclass(frozen=True)
class Entry:
    """A passage as it is stored."""

    id: str
    document: str | None
    """The id of the document that it was split from. None if it was not split."""
    origin: str | None
    """The file that it was read from."""
    digest: str
    """The digest of the text that the encoder reads."""
    metadata: str
    """The passage's metadata, as JSON."""
    title: str
    text: str
    part: str | None
    """Where a piece lies in its document: the fields of its `Part`, as JSON."""
    given_id: str | None = None
    """The id that its record came with, if a tenant's or file's name had to be added to that."""

    terms: bytes = b""
    """Its term sequence. Empty where that was not read."""

    @classmethod
    def of(
        cls,
        passage: Passage,
        analyzer: Analyzer,
        origin: str | None = None,
        given_id: str | None = None,
    ) -> Self:
        """Return the entry that stores a passage, with its terms analysed."""
        document = None if passage.document_id == passage.id else passage.document_id
        part = None
        if passage.part:
            fields = vars(passage.part) | {"document": None}
            part = json.dumps({name: value for name, value in fields.items() if value})
        return cls(
            id=passage.id,
            document=document,
            origin=origin,
            digest=digest(passage.indexed_text),
            metadata=metadata_json(passage),
            title=passage.title,
            text=passage.text,
            part=part,
            given_id=given_id,
            terms=term_sequence(passage, analyzer),
        )

    @property
    def owner(self) -> str:
        """The id of the document that it is a piece of, or else its own."""
        return self.document or self.id

    @property
    def passage(self) -> Passage:
        return stored_passage(*self.columns)

    def piece_text(self, row: int) -> PieceText:
        """Return this entry's share of its document's text, without what it repeats."""
        part = json.loads(self.part or "{}")
        own = part.get("before", "") + self.text[part.get("repeated", 0) :] + part.get("after", "")
        headings = json.dumps(part.get("headings", []), separators=(",", ":"), ensure_ascii=False)
        return PieceText(row, self.id, self.owner, self.title, headings, own)

    @property
    def columns(self) -> list[Any]:
        """All its fields but the terms, in order."""
        return list(vars(self).values())[:-1]


class Stored(NamedTuple):
    """A record or a whole document, without its text."""

    id: str
    given_id: str
    metadata: dict[str, Any]
    passages: int


class Listing(NamedTuple):
    """One passage, as far as a list of documents needs it."""

    row: int
    id: str
    document: str
    origin: str | None
    title: str
    characters: int


class PieceText(NamedTuple):
    """A passage with its share of its document's text."""

    row: int
    id: str
    document: str
    title: str
    headings: str
    """The headings that it lies under, as JSON."""
    text: str


def stored_passage(
    key: str,
    document: str | None,
    origin: str | None,
    text_digest: str,
    metadata: str,
    title: str,
    text: str,
    part: str | None,
    given_id: str | None = None,
) -> Passage:
    """Return the passage that a stored row describes. The arguments are `Entry.columns`."""
    return Passage(
        id=key,
        title=title,
        text=text,
        metadata={} if metadata == "{}" else json.loads(metadata),
        text_digest=text_digest,
        part=Part(document=document or key, **json.loads(part)) if part else None,
    )
