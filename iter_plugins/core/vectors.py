"""Embedding vectors."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from iter_plugins.core.errors import ModelError

Vectors = NDArray[np.float32]


def unit(vectors: ArrayLike) -> Vectors:
    """Rows of length 1 in float32, whatever precision they came in."""
    rows = np.asarray(vectors, dtype=np.float32)
    if not np.isfinite(rows).all():
        raise ModelError("A vector holds NaN or infinity. Check the model that made it.")
    result: Vectors = rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)
    return result
