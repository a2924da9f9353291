"""What every encoder offers, and where a remote one is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from iter_plugins.core.errors import ModelError
from iter_plugins.encoders.profiles import Profile
from iter_plugins.history.run import RunCache
from iter_plugins.text.tokens import Tokens

Vectors = NDArray[np.float32]


def unit(vectors: ArrayLike) -> Vectors:
    """Rows of length 1 in float32, whatever precision they came in."""
    rows = np.asarray(vectors, dtype=np.float32)
    lengths = np.sqrt((rows * rows).sum(-1, keepdims=True))
    if not math.isfinite(lengths.sum()):
        raise ModelError("A vector holds NaN or infinity. Check the model that made it.")
    result: Vectors = rows / np.maximum(lengths, 1e-12)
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


def passage_vectors(encoder: Encoder, texts: Sequence[str]) -> Vectors:
    """As `encode_passages`, for a model that the user has chosen to fill a store."""
    if encoder.profile.passage_revision:
        raise ModelError(
            f"{encoder.name} was trained for queries only. Fill the store with the model that it "
            "was trained against, and use this one to search it."
        )
    return encoder.encode_passages(texts)


@dataclass(frozen=True)
class EmbeddingServer:
    """A model on an OpenAI-compatible server such as vLLM, TEI or OpenAI's own.

    Args:
        model: The name that the server knows. A known model gets its built-in profile.
        base_url: By default the `openai` client's: `OPENAI_BASE_URL`, or OpenAI.
        api_key: Never stored. `OPENAI_API_KEY` is sent to the client's default address only.
        batch_size: The most texts in a request. TEI's default limit is 32.
        max_tokens: The server's limit for one text, if it is below the model's.
        tokenizer: A hub id or folder, to cut texts exactly. Without it, tokens are estimated.
        timeout: Seconds to wait for each request.
    """

    model: str
    base_url: str | None = None
    _: KW_ONLY
    api_key: str | None = field(default=None, repr=False)
    batch_size: int | None = None
    max_tokens: int | None = None
    tokenizer: str | None = None
    timeout: float = 30

    def without_key(self) -> dict[str, Any]:
        return asdict(self) | {"api_key": None}
