"""An index as a source of candidates."""

from __future__ import annotations

from collections.abc import Callable

from iter_plugins.core.passages import Hit, Passage
from iter_plugins.core.profile import Profile
from iter_plugins.core.source import Encoder, Request
from iter_plugins.core.tokens import Tokens
from iter_plugins.index.reader import Reader

Lookup = Callable[[str], Passage | None]


class LexicalSource:
    """BM25 alone and without history: the baseline of an evaluation."""

    has_lookup = True
    profile = Profile(repeats="show", context_weight=0)

    def __init__(self, reader: Reader, lookup: Lookup, tokens: Tokens) -> None:
        self.name: str = reader.settings["id"]
        self.tokens, self._reader, self._lookup = tokens, reader, lookup

    def search(self, request: Request, limit: int) -> list[Hit]:
        return self._reader.search_words(request, limit)

    def get(self, passage_id: str) -> Passage | None:
        return self._lookup(passage_id)


class IndexSource(LexicalSource):
    """Dense and lexical search, with the encoder for the queries."""

    def __init__(self, reader: Reader, lookup: Lookup, encoder: Encoder) -> None:
        super().__init__(reader, lookup, encoder.tokens)
        self.encoder, self.profile = encoder, encoder.profile

    def search(self, request: Request, limit: int) -> list[Hit]:
        return self._reader.search(request.vector(self.encoder), request, limit)
