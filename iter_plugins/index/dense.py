"""Vector search in FAISS, kept in step with the store."""

from __future__ import annotations

import faiss
import numpy as np

from iter_plugins.core.source import Vectors
from iter_plugins.index.store import Rows, Store, Version


class DenseIndex:
    def __init__(self, dimension: int) -> None:
        self._faiss = faiss.IndexIDMap(faiss.IndexFlatIP(dimension))
        self.version = Version()

    def update(self, store: Store) -> None:
        self._faiss.remove_ids(store.removed_after(self.version.removals))
        for rows, vectors in store.vectors_after(self.version.rows):
            self._faiss.add_with_ids(vectors, rows)
        self.version = store.version()

    def search(self, store: Store, vector: Vectors, limit: int, allowed: Rows | None) -> Rows:
        """The rows of the best passages, in no order."""
        options = None
        if allowed is not None:
            options = faiss.SearchParameters(sel=faiss.IDSelectorBatch(allowed))
        rows: Rows = self._faiss.search(vector[np.newaxis], limit, params=options)[1][0]
        return rows[rows >= 0]
