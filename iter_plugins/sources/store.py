"""The user's own store or retriever as a source. Nothing here imports torch or FAISS."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from iter_plugins.core.errors import check_count
from iter_plugins.core.filters import matches
from iter_plugins.core.passages import Part, Passage, digest, well_formed
from iter_plugins.core.profile import Profile
from iter_plugins.encoders.base import Encoder
from iter_plugins.sources.base import Candidate, Request, Source
from iter_plugins.sources.vectors import query_vectors

_QUESTION_RESULTS = 30
_DOCUMENT_KEYS = ("document_id", "doc_id", "parent_id", "url", "file_path", "file_name")
Fetch = Callable[[str, list[float] | None, int], Sequence[Candidate]]
"""Asks the store for so many results: by the vector if there is one, else by the text."""


def store_candidate(
    given_id: str | None, text: str, metadata: dict[str, Any], original: Any
) -> Candidate:
    """One without an id gets one from its text and source; other metadata may hold scores."""
    title = metadata.get("title")
    passage = Passage(
        id=str(given_id or digest(text, metadata.get("source"))),
        title=title if isinstance(title, str) else "",
        text=well_formed(text),
        metadata=metadata,
        part=Part(document=document) if (document := _document_named(metadata)) else None,
    )
    return Candidate(passage, original=original)


def _document_named(metadata: dict[str, Any]) -> str:
    """Loaders give each row of a table its file as the source, but a row is no piece of it."""
    if "row" in metadata or "seq_num" in metadata:
        return ""
    ids = [metadata[key] for key in _DOCUMENT_KEYS if isinstance(metadata.get(key), str | int)]
    source = metadata.get("source")
    return str(ids[0]) if ids else source if isinstance(source, str) and "." in source else ""


class StoreSource(Source):
    """Give `encoder` or `embed` only if the store can search by vector.

    It has no `get`: a lookup by id would go round the filters that the user set on the store.
    """

    def __init__(
        self,
        name: str,
        fetch: Fetch,
        max_fetch: int,
        encoder: Encoder | None = None,
        embed: Callable[[str], list[float]] | None = None,
    ) -> None:
        check_count("max_fetch", max_fetch)
        self._name = name
        self._fetch, self._max_fetch, self._encoder, self._embed = fetch, max_fetch, encoder, embed
        if encoder:
            self.profile, self.tokens = encoder.profile, encoder.tokens
        elif embed:
            self.profile = Profile()

    @property
    def name(self) -> str:
        return self._name

    def search(self, request: Request) -> Sequence[Candidate]:
        vector = self._vector(request)
        by_question = request.context_weight and vector is None
        limit = request.limit + len(request.withheld) + (_QUESTION_RESULTS if by_question else 0)
        found = self._ranked(request.encoded_query, vector, limit, request)
        scores = {key: {"rank": float(rank)} for rank, key in enumerate(found)}
        if by_question:
            slot = ("question results", request.filter)
            if slot not in request.cache:
                request.cache[slot] = self._ranked(
                    request.question, None, _QUESTION_RESULTS, request
                )
            for rank, key in enumerate(request.cache[slot]):
                scores.setdefault(key, {})["question_rank"] = rank
            found = request.cache[slot] | found
        return [replace(found[key], scores=named) for key, named in scores.items()]

    def _ranked(
        self, text: str, vector: list[float] | None, limit: int, request: Request
    ) -> dict[str, Candidate]:
        """Ask for more until `limit` distinct passages pass the filter, or the store runs out."""
        size = limit
        while True:
            size = min(size, self._max_fetch)
            found = self._fetch(text, vector, size)
            kept: dict[str, Candidate] = {}
            for candidate in found:
                if matches(request.filter, candidate.passage.metadata):
                    kept.setdefault(candidate.passage.id, candidate)
            if len(kept) >= limit or len(found) < size or size == self._max_fetch:
                return kept
            size *= 4

    def _vector(self, request: Request) -> list[float] | None:
        if self._encoder is not None:
            blend, length = query_vectors(request, self._encoder)[0], 1.0
        elif self._embed is not None:
            blend = np.array(self._embed(request.encoded_query), np.float32)
            length = float(np.linalg.norm(blend))
            if request.context_weight:
                if request.question not in request.cache:
                    request.cache[request.question] = np.array(self._embed(request.question))
                blend = blend + request.context_weight * request.cache[request.question]
        else:
            return None
        # A store that ranks by distance needs the length that its model gives.
        return list((blend * length / (np.linalg.norm(blend) or 1)).tolist())
