"""What the core asks of an encoder and of a source of passages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from iter_plugins.core.errors import ModelError
from iter_plugins.core.filters import Filter
from iter_plugins.core.passages import Hit, Passage
from iter_plugins.core.profile import Profile
from iter_plugins.core.tokens import Tokens

Vectors = NDArray[np.float32]
RunCache = dict[Any, Any]
"""Work that later searches of one run can reuse. It is dropped with the run."""


def unit(vectors: ArrayLike) -> Vectors:
    """Rows of length 1 in float32, whatever precision they came in."""
    rows = np.asarray(vectors, dtype=np.float32)
    if not np.isfinite(rows).all():
        raise ModelError("A vector holds NaN or infinity. Check the model that made it.")
    result: Vectors = rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)
    return result


class Encoder(Protocol):
    name: str
    revision: str
    profile: Profile
    tokens: Tokens

    @property
    def dimension(self) -> int: ...

    def encode_queries(self, texts: Sequence[str], run_cache: RunCache | None = None) -> Vectors:
        """Unit vectors of texts from `format_query`, which has added the prefix."""

    def encode_passages(self, texts: Sequence[str]) -> Vectors:
        """Unit vectors of plain passage texts."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """One search, as a source sees it."""

    subquery: str
    encoded_query: str
    question: str = ""
    encoded_question: str = ""
    context_weight: float = 0.0
    lexical_weight: float = 0.0
    filter: Filter | None = None
    run_cache: RunCache = field(default_factory=dict)

    def vector(self, encoder: Encoder) -> Vectors:
        """The query's vector with the main question's blended in."""
        if not self.context_weight:
            vector: Vectors = encoder.encode_queries([self.encoded_query], self.run_cache)[0]
            return vector
        if (question := self.run_cache.get(self.encoded_question)) is None:
            query, question = encoder.encode_queries([self.encoded_query, self.encoded_question])
            self.run_cache[self.encoded_question] = question
        else:
            [query] = encoder.encode_queries([self.encoded_query], self.run_cache)
        return np.asarray(query + self.context_weight * question, np.float32)


class Source(Protocol):
    name: str
    """Tells retrievers apart in a log. The same in every process."""
    profile: Profile
    tokens: Tokens
    has_lookup: bool
    """Without lookup by id, only passages that a conversation was given can be opened."""

    def search(self, request: Request, limit: int) -> list[Hit]:
        """The best passages, best first. Fewer than `limit` means that there are no more."""

    def get(self, passage_id: str) -> Passage | None: ...
