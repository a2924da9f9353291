"""Handing a query's vector, which holds its history, to our embeddings inside the user's store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from iter_plugins.core.vectors import Vectors

_prepared: ContextVar[tuple[str, Vectors | None]] = ContextVar("iter_query", default=("", None))


@contextmanager
def prepared_query(text: str, vector: Vectors | None) -> Iterator[None]:
    token = _prepared.set((text, vector))
    try:
        yield
    finally:
        _prepared.reset(token)


def prepared_vector(text: str) -> list[float] | None:
    query, vector = _prepared.get()
    return None if vector is None or query != text else list(vector.tolist())
