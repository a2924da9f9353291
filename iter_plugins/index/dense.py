"""Vector search in FAISS, kept in step with the store.

FAISS only proposes candidates. Their scores come from the stored vectors, which also drops
removed rows, and filters are applied here because FAISS on a GPU ignores selectors.
"""

from __future__ import annotations

import math
from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np

from iter_plugins.core.vectors import Vectors
from iter_plugins.index import structures
from iter_plugins.index.checksum import checksum
from iter_plugins.index.rows import Rows, among, best_rows, count_new
from iter_plugins.index.store import Store

# A larger corpus has more passages that the codes cannot tell apart.
_FEWEST_RESCORED, _MOST_RESCORED = 50, 110
_FEW_ROWS = 2_000
_WIDEST, _WIDEST_ON_GPU = 20_000, 2_048


class Build(NamedTuple):
    """What a FAISS index holds. It is the saved file's name, so both change in one rename."""

    index_id: str
    structure: str
    trained_on: int
    size: int
    last_row: int
    crc: int = 0

    @classmethod
    def of_file(cls, path: Path) -> Build:
        index_id, structure, *numbers = path.stem.split("-")
        return cls(index_id, structure, *map(int, numbers))

    @property
    def file_name(self) -> str:
        return "-".join(map(str, self)) + ".faiss"


class DenseIndex:
    """Only the holder of the index's write lock may call `save`."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._folder, self._settings = folder, settings
        self._dimension: int = settings["dimension"]
        self._faiss: Any = None
        self._build: Build | None = None

    def update(self, store: Store) -> bool:
        """Catch up with the store. True if everything had to be built anew."""
        if not self._suits(self._build, store):
            self._load(store)
        if is_new := self._build is None:
            self._start(store)
        assert self._build is not None
        for rows, vectors in store.vectors_after(self._build.last_row):
            self._faiss.add_with_ids(self._padded(vectors), rows)
        self._build = self._build._replace(size=self._faiss.ntotal, last_row=store.version().rows)
        return is_new

    def save_is_due(self, store: Store) -> bool:
        """Readers catch up with a tenth of new rows by themselves."""
        if structures.has_gpu() and self._structure(store.count()) == "exact":
            return False  # it lives on the GPU alone, and is never saved
        saved = self._saved(store)
        return saved is None or store.version().rows - saved.last_row > saved.size / 10

    def save(self) -> None:
        if self._build is None or self._is_on_gpu():
            return
        unfinished = self._folder / "vectors.new"
        with unfinished.open("wb") as file:  # on Windows, FAISS itself opens only ASCII paths
            faiss.write_index(self._faiss, faiss.PyCallbackIOWriter(file.write))
        path = self._folder / self._build._replace(crc=checksum(unfinished)).file_name
        unfinished.replace(path)
        for old in set(self._folder.glob("*.faiss")) - {path}:
            old.unlink()

    def search(
        self, store: Store, vector: Vectors, limit: int, allowed: Rows | None, skipped: Set[int]
    ) -> list[int]:
        """The rows of the best passages, best first, as `best_rows` picks them."""
        assert self._build is not None
        size, count = self._faiss.ntotal, store.count()
        usable = count if allowed is None else len(allowed)
        rescored = min(max(math.isqrt(count) // 2, _FEWEST_RESCORED), _MOST_RESCORED)
        pool = limit if self._build.structure == "exact" else max(rescored, 2 * limit)
        widening = size / max(usable, 1)
        widest = _WIDEST_ON_GPU if self._is_on_gpu() else _WIDEST
        depth = pool + len(skipped)
        while usable > (0 if allowed is None else _FEW_ROWS) and depth * widening <= widest:
            width = math.ceil(depth * widening)
            rows = structures.nearest(self._faiss, self._padded(vector[None]), width, widening)
            rows = rows[rows >= 0] if allowed is None else rows[among(rows, allowed)]
            # Some of the rows may have been removed since the build.
            spare = 1 if size == count else 4
            rows, vectors = store.vectors(best_rows(rows.tolist(), spare * pool, skipped))
            ranked = rows[(vectors @ -vector).argsort(kind="stable")].tolist() if len(rows) else []
            if count_new(ranked, skipped) >= min(usable - len(skipped), max(limit, pool // 2)):
                return best_rows(ranked, limit, skipped)
            widening *= 4
        rows = store.all_rows() if allowed is None else allowed
        return best_rows(_scan(store, vector, limit + len(skipped), rows).tolist(), limit, skipped)

    def _suits(self, build: Build | None, store: Store) -> bool:
        """False once the corpus has outgrown the build, or a quarter of it has been removed."""
        if build is None or build.index_id != self._settings["id"]:
            return False
        count, new_rows = store.count(), store.version().rows - build.last_row
        return (
            new_rows >= 0
            and build.structure == self._structure(count)
            and (build.structure == "exact" or count <= 4 * build.trained_on)
            and build.size + new_rows - count <= count / 3
        )

    def _saved(self, store: Store) -> Build | None:
        for path in self._folder.glob("*.faiss"):
            with suppress(ValueError, TypeError):
                if self._suits(build := Build.of_file(path), store):
                    return build
        return None

    def _load(self, store: Store) -> None:
        self._faiss = self._build = None
        build = self._saved(store)
        if build is None or (build.structure == "exact" and structures.has_gpu()):
            return
        path = self._folder / build.file_name
        with suppress(OSError, RuntimeError), path.open("rb") as file:
            if checksum(path) == build.crc:
                self._faiss, self._build = (
                    faiss.read_index(faiss.PyCallbackIOReader(file.read)),
                    build,
                )

    def _start(self, store: Store) -> None:
        count = store.count()
        structure = self._structure(count)
        sample = np.empty((0, self._dimension), np.float32)
        if size := min(count, structures.sample_size(structure, count)):
            rows = np.random.default_rng(0).choice(store.all_rows(), size, replace=False)
            sample = store.vectors(rows.tolist())[1]
        self._faiss = structures.trained(structure, count, self._dimension, self._padded(sample))
        self._build = Build(self._settings["id"], structure, count, 0, 0)

    def _structure(self, count: int) -> str:
        return structures.structure_for(count, self._dimension, self._settings["structure"])

    def _is_on_gpu(self) -> bool:
        return self._build is not None and self._build.structure == "exact" and structures.has_gpu()

    def _padded(self, vectors: Vectors) -> Vectors:
        missing = structures.padded_dimension(self._dimension) - self._dimension
        return np.pad(vectors, [(0, 0), (0, missing)]) if missing else vectors


def _scan(store: Store, vector: Vectors, limit: int, rows: Rows) -> Rows:
    """Exact search over the given rows, a batch at a time."""
    if not len(rows):
        return rows
    batches = np.array_split(rows, math.ceil(len(rows) / 8192))
    scores = np.concatenate([store.vectors(batch.tolist())[1] @ vector for batch in batches])
    return rows[np.argsort(-scores, kind="stable")[:limit]]
