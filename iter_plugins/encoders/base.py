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
    """Return the vectors scaled to length 1, in float32. A vector of zeros stays so.

    Raises ModelError for NaN or infinity.
    """
    rows = np.asarray(vectors, dtype=np.float32)
    lengths = np.sqrt((rows * rows).sum(-1, keepdims=True))
    if not math.isfinite(lengths.sum()):
        raise ModelError("A vector holds NaN or infinity. Check the model that made it.")
    result: Vectors = rows / np.maximum(lengths, 1e-12)
    return result


class Encoder(Protocol):
    """A model that turns queries and passages into vectors, wherever it runs."""

    name: str
    revision: str
    profile: Profile
    tokens: Tokens

    @property
    def dimension(self) -> int: ...

    def encode_queries(self, texts: Sequence[str], run_cache: RunCache | None = None) -> Vectors:
        """Return the unit vectors of texts from `format_query`, which has added the prefix.

        A decoder keeps its state in `run_cache`, to reuse it for the run's next query.
        """

    def encode_passages(self, texts: Sequence[str]) -> Vectors:
        """Return the unit vectors of plain passage texts."""


def passage_vectors(encoder: Encoder, texts: Sequence[str]) -> Vectors:
    """Return passages' vectors for a user's store. Raises ModelError for a query-only model."""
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
        base_url: The server's address. By default it is `OPENAI_BASE_URL`, or else OpenAI's.
        api_key: The server's key, which is never stored. Without it, `OPENAI_API_KEY` is sent,
            but only to the default address.
        batch_size: The most texts in a request. The default is 2,048 for OpenAI's models, and
            otherwise 32, which is TEI's default limit.
        max_tokens: The server's limit for one text. Longer texts are cut before they are sent.
            By default it is the model's own limit, or 512 if that is not known.
        tokenizer: A hub id or folder, to cut texts exactly. Without it, OpenAI's and Qwen's models
            use their own tokenizer where it can be had, and for others tokens are estimated.
        timeout: Seconds to wait for each request.
    """

    model: str
    """The name that the server knows."""
    base_url: str | None = None
    """The server's address, or None for the default."""
    _: KW_ONLY
    api_key: str | None = field(default=None, repr=False)
    """The server's key, which is never stored."""
    batch_size: int | None = None
    """The most texts in a request, or None for the default."""
    max_tokens: int | None = None
    """The server's limit for one text, or None for the model's."""
    tokenizer: str | None = None
    """The hub id or folder of the tokenizer that texts are cut with."""
    timeout: float = 30
    """Seconds to wait for each request."""

    def without_key(self) -> dict[str, Any]:
        """Return the settings as a dict that is safe to store, with `api_key` set to None."""
        return asdict(self) | {"api_key": None}
