"""Searching an index folder: dense and lexical candidates, fused, from one state of the store."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock, Timeout

from iter_plugins.core.errors import StorageError
from iter_plugins.core.passages import Hit
from iter_plugins.core.source import Request, Vectors
from iter_plugins.index.store import Rows, Store, Version, among

if TYPE_CHECKING:
    from tantivy import Query

    from iter_plugins.index.dense import DenseIndex
    from iter_plugins.index.lexical import LexicalIndex

DATABASE = "passages.sqlite"
WRITE_LOCK = "write.lock"
_DEPTH = 40
_FEW_ROWS = 2_000


class Reader:
    """Safe across threads. FAISS and Tantivy are imported at the first search."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._store = Store(folder / DATABASE)
        self._lock = threading.RLock()
        self._version: Version | None = None
        self._rows_matching = lru_cache(maxsize=64)(self._store.rows_matching)
        with self.snapshot() as store:
            self.settings: dict[str, Any] = store.settings()

    @contextmanager
    def snapshot(self) -> Iterator[Store]:
        with self._lock, self._store.transaction():
            yield self._store

    def close(self) -> None:
        with self._lock:
            self._store.close()
            vars(self).pop("_dense", None)
            vars(self).pop("_lexical", None)

    def search(self, vector: Vectors, request: Request, limit: int) -> list[Hit]:
        with self._lock:
            if request.lexical_weight:
                self._refresh_lexical()
            with self.snapshot() as store:
                self._refresh_dense(store)
                return self._search(store, vector, request, limit)

    def search_words(self, request: Request, limit: int) -> list[Hit]:
        from iter_plugins.index.lexical import lexical_query

        with self._lock:
            self._refresh_lexical()
            with self.snapshot() as store:
                allowed = None if request.filter is None else store.rows_matching(request.filter)
                scores = self._best_lexical(lexical_query(request), limit, allowed)
                passages = store.passages(list(scores))
        return [Hit(**vars(passages[row]), score=s) for row, s in scores.items() if row in passages]

    def _search(self, store: Store, vector: Vectors, request: Request, limit: int) -> list[Hit]:
        allowed = None if request.filter is None else self._rows_matching(request.filter)
        depth = limit + _DEPTH if request.lexical_weight else limit
        candidates = self._dense.search(store, vector, depth, allowed).tolist()
        bm25: dict[int, float] = {}
        if request.lexical_weight and candidates:
            from iter_plugins.index.lexical import lexical_query

            query = lexical_query(request)
            bm25 = self._best_lexical(query, depth, allowed)
            # Both scores are exact for every candidate: filling in zeros costs recall.
            missing = [row for row in candidates if row not in bm25]
            bm25 |= self._lexical.search(query, len(missing), missing)
        rows, vectors = store.vectors([*candidates, *bm25])
        if not len(rows):
            return []
        scores = vectors @ vector
        if any(bm25.values()):
            # Models differ in how far apart their cosines lie, so BM25 is scaled to that spread.
            spread = max(float(scores.max() - self._mean @ vector), 0.01)
            lexical = np.array([bm25.get(row, 0.0) for row in rows.tolist()])
            scores = scores + request.lexical_weight * spread * lexical / max(bm25.values())
        best = np.argsort(-scores, kind="stable")[:limit]
        passages = store.passages(rows[best].tolist())
        return [Hit(**vars(passages[int(rows[i])]), score=float(scores[i])) for i in best]

    def _best_lexical(self, query: Query, depth: int, allowed: Rows | None) -> dict[int, float]:
        if allowed is None:
            return self._lexical.search(query, depth)
        if len(allowed) > _FEW_ROWS:
            # Handing Tantivy a long list of rows is slow, and a wide search usually has enough.
            width = 3 * depth * len(self._lexical) // len(allowed) + depth
            found = self._lexical.search(query, width)
            rows = np.fromiter(found, np.int64, len(found))
            kept = rows[among(rows, allowed)]
            if len(kept) >= depth or len(found) < width:
                return {row: found[row] for row in kept[:depth].tolist()}
        return self._lexical.search(query, depth, allowed.tolist())

    def _refresh_dense(self, store: Store) -> None:
        if (version := store.version()) != self._version:
            if self._dense.update(store):
                # Only spares the next reader the work, so a busy or read-only folder is no error.
                with (
                    suppress(OSError, RuntimeError),
                    FileLock(self._folder / WRITE_LOCK, timeout=0),
                ):
                    self._dense.save()
            self._mean = store.mean_vector()
            self._rows_matching.cache_clear()
            self._version = version

    def _refresh_lexical(self) -> None:
        with self.snapshot() as store:
            version = store.version()
        if self._lexical.version != version:
            self._lexical.load()
        if self._lexical.version != version:
            # A writer at work will update the files itself; until then they lag a little.
            with (
                suppress(Timeout),
                FileLock(self._folder / WRITE_LOCK, timeout=0),
                self.snapshot() as store,
                updating(self._folder),
            ):
                self._lexical.update(store)

    @cached_property
    def _dense(self) -> DenseIndex:
        from iter_plugins.index.dense import DenseIndex

        return DenseIndex(self._folder, self.settings)

    @cached_property
    def _lexical(self) -> LexicalIndex:
        from iter_plugins.index.lexical import LexicalIndex

        return LexicalIndex(self._folder / "lexical", self.settings["id"])


@contextmanager
def updating(folder: Path) -> Iterator[None]:
    """Around writes of derived files. Tantivy reports I/O as ValueError, FAISS as RuntimeError."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise StorageError(
            f"Cannot update the search files in {folder}: {error}. Check the free space and the "
            "folder's permissions. The passages are safe, and the files will be rebuilt from them."
        ) from error
