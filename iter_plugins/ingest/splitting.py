"""Splitting a long document at natural boundaries, so that the encoder reads all of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from iter_plugins.core.passages import DOCUMENT_KEY, START_KEY, Passage
from iter_plugins.encoders.base import Encoder


class Splitter:
    def __init__(self, encoder: Encoder) -> None:
        from semantic_text_splitter import TextSplitter

        self._encoder = encoder
        tokens, specials = encoder.tokens, encoder.tokens.count("")
        self._with_room = cache(
            lambda room: TextSplitter.from_callback(
                lambda text: tokens.count(text) - specials, room, trim=False
            )
        )

    def split(self, document: Passage) -> list[Passage]:
        """Pieces that add up to the document's text. One that fits stays as it is."""
        profile = self._encoder.profile
        heading = self._encoder.tokens.count(f"{profile.passage_prefix}{document.title}\n")
        room = max(profile.passage_tokens - heading, profile.passage_tokens // 2, 1)
        chunks = self._with_room(room).chunk_indices(document.text)
        # Blank stretches stay with the piece before them.
        starts = [0, *[start for start, text in chunks if text.strip()][1:]]
        if len(starts) == 1:
            return [document]
        return [
            replace(
                document,
                id=f"{document.id}#{number}",
                text=document.text[start:end],
                metadata=document.metadata | {DOCUMENT_KEY: document.id, START_KEY: start},
            )
            for number, (start, end) in enumerate(zip(starts, [*starts[1:], None], strict=True), 1)
        ]


def joined(pieces: Sequence[Passage]) -> Passage:
    ordered = sorted(pieces, key=lambda piece: piece.metadata[START_KEY])
    metadata = dict(ordered[0].metadata)
    del metadata[START_KEY]
    return Passage(
        id=metadata.pop(DOCUMENT_KEY),
        title=ordered[0].title,
        text="".join(piece.text for piece in ordered),
        metadata=metadata,
    )
