"""The candidates of a logged search with their signals: what the ranker is fitted on."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Considered:
    ids: list[str]
    documents: list[str]
    """For each, the document that it is a piece of, or nothing."""
    signals: list[str]
    values: NDArray[np.float64]
    """By candidate and signal."""

    def record(self) -> dict[str, Any]:
        packed = base64.b64encode(self.values.astype("<f2").tobytes()).decode()
        return vars(self) | {"values": packed, "documents": self.documents * any(self.documents)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        ids, signals = record["ids"], record["signals"]
        values = np.frombuffer(base64.b64decode(record["values"]), "<f2").astype(float)
        documents = record["documents"] or [""] * len(ids)
        return cls(ids, documents, signals, values.reshape(len(ids), len(signals)))
