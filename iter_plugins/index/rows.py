"""Sets and rankings of the store's row numbers."""

from __future__ import annotations

from collections.abc import Sequence, Set

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]


def among(rows: NDArray[np.integer], ascending: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Which rows are in a sorted array. Unlike np.isin, it does not read all of it."""
    if not len(ascending):
        return np.zeros(len(rows), bool)
    found: NDArray[np.bool_] = ascending.take(ascending.searchsorted(rows), mode="clip") == rows
    return found


def best_rows(ranked: Sequence[int], limit: int, skipped: Set[int]) -> list[int]:
    """The first `limit` rows, and as many more as it takes to have `limit` that are not skipped."""
    first = list(ranked[:limit])
    missing = len(skipped & set(first))
    return first + [row for row in ranked[limit:] if row not in skipped][:missing]


def count_new(rows: Sequence[int], skipped: Set[int]) -> int:
    return len(set(rows) - skipped)
