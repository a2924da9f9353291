"""The pieces of a split document, read one at a time, so that its length does not matter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from iter_plugins.core.errors import InputError
from iter_plugins.core.passages import Passage
from iter_plugins.index.reader import Reader


class StoredPieces(Sequence[Passage]):
    def __init__(self, reader: Reader, document: str) -> None:
        self._reader, self._document = reader, document
        self._read: dict[int, Passage] = {}
        with reader.snapshot() as store:
            self._numbers = range(1, store.piece_count(document) + 1)

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Passage]:
        return iter(self._reader.pieces(self._document))

    def __getitem__(self, at: Any) -> Any:
        numbers = self._numbers[at]
        return list(map(self._piece, numbers)) if isinstance(at, slice) else self._piece(numbers)

    def _piece(self, number: Any) -> Passage:
        if number not in self._read:
            with self._reader.snapshot() as store:
                piece = store.passage(f"{self._document}#{number}")
            if piece is None:
                raise InputError(f"{self._document!r} has just changed. Ask for it again.")
            self._read[number] = piece
        return self._read[number]
