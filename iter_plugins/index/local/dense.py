"""Vector search in FAISS, kept in step with the database.

FAISS only proposes candidates. Their scores come from the stored vectors, which also drops
removed rows, and filters are applied here because FAISS on a GPU ignores selectors.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np

from iter_plugins.encoders.base import Vectors
from iter_plugins.index.entries import Rows
from iter_plugins.index.local.database import Database
from iter_plugins.index.local.rows import among, best_rows, count_new
from iter_plugins.system.files import checksum, replacing
from iter_plugins.system.processes import in_forked_child, openmp_threads

# A larger corpus has more passages that the codes cannot tell apart.
_FEWEST_RESCORED, _MOST_RESCORED = 50, 110
_FEW_ROWS = 2_000
_ROWS_READ_AT_ONCE = 8_192
_WIDEST, _WIDEST_ON_GPU = 20_000, 2_048


class Build(NamedTuple):
    """What a FAISS index holds. It is the saved file's name, so both change in one rename."""

    index_id: str
    structure: str
    trained_on: int
    size: int
    """In passages. A long one has several vectors."""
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

    def __init__(self, folder: Path, settings: dict[str, Any], device: str | None) -> None:
        self._folder, self._settings, self._gpu = folder, settings, gpu_named(device)
        self._dimension: int = settings["dimension"]
        self._faiss: Any = None
        self._build: Build | None = None

    def update(self, database: Database) -> bool:
        """Catch up with the database. True if everything had to be built anew."""
        faiss.omp_set_num_threads(min(faiss.omp_get_max_threads(), openmp_threads()))
        if not self._suits(self._build, database):
            self._load(database)
        if is_new := self._build is None:
            self._start(database)
        assert self._build is not None
        size = self._build.size
        for rows, vectors in database.vectors_after(self._build.last_row):
            self._faiss.add_with_ids(self._padded(vectors), rows)
            size += len(np.unique(rows))
        self._build = self._build._replace(size=size, last_row=database.encoded_row())
        return is_new

    def save_is_due(self, database: Database) -> bool:
        """Readers catch up with a tenth of new rows by themselves."""
        if self._gpu is not None and self._structure(database.encoded_count()) == "exact":
            return False  # it lives on the GPU alone, and is never saved
        saved = self._saved(database)
        return saved is None or database.encoded_row() - saved.last_row > saved.size / 10

    def save(self) -> None:
        if self._build is None or self._is_on_gpu():
            return
        crc = 0

        def add_to_checksum(block: bytes) -> int:
            nonlocal crc
            crc = zlib.crc32(block, crc)
            return len(block)

        faiss.write_index(self._faiss, faiss.PyCallbackIOWriter(add_to_checksum))
        path = self._folder / self._build._replace(crc=crc).file_name
        # On Windows, FAISS itself opens only ASCII paths.
        with replacing(path) as unfinished, unfinished.open("wb") as file:
            faiss.write_index(self._faiss, faiss.PyCallbackIOWriter(file.write))
        for old in set(self._folder.glob("*.faiss*")) - {path}:
            old.unlink()

    def search(
        self,
        database: Database,
        vector: Vectors,
        limit: int,
        allowed: Rows | None,
        skipped: Set[int],
    ) -> list[int]:
        """The rows of the best passages, best first, as `best_rows` picks them."""
        assert self._build is not None
        count = database.encoded_count()
        allowed = None if allowed is None else database.only_encoded(allowed)
        usable = count if allowed is None else len(allowed)
        rescored = min(max(math.isqrt(count) // 2, _FEWEST_RESCORED), _MOST_RESCORED)
        pool = limit if self._build.structure == "exact" else max(rescored, 2 * limit)
        widening = max(self._faiss.ntotal, 1) / max(usable, 1)
        widest = _WIDEST_ON_GPU if self._is_on_gpu() else _WIDEST
        depth = pool + len(skipped)
        while usable > (0 if allowed is None else _FEW_ROWS) and depth * widening <= widest:
            width = math.ceil(depth * widening)
            rows = nearest(self._faiss, self._padded(vector[None]), width, widening)
            rows = rows[rows >= 0] if allowed is None else rows[among(rows, allowed)]
            # Some of the rows may have been removed since the build.
            spare = 1 if self._build.size == count else 4
            proposed = best_rows(list(dict.fromkeys(rows.tolist())), spare * pool, skipped)
            ranked = _scan(database, vector, len(proposed), np.array(proposed, np.int64))
            if count_new(ranked, skipped) >= min(usable - len(skipped), max(limit, pool // 2)):
                return best_rows(ranked, limit, skipped)
            widening *= 4
        rows = database.only_encoded(database.all_rows()) if allowed is None else allowed
        return best_rows(_scan(database, vector, limit + len(skipped), rows), limit, skipped)

    def _suits(self, build: Build | None, database: Database) -> bool:
        """False once the corpus has outgrown the build, or a quarter of it has been removed."""
        if build is None or build.index_id != self._settings["id"]:
            return False
        count, new_rows = database.encoded_count(), database.encoded_row() - build.last_row
        return (
            new_rows >= 0
            and build.structure == self._structure(count)
            and (build.structure == "exact" or count <= 4 * build.trained_on)
            and build.size + new_rows - count <= count / 3
        )

    def _saved(self, database: Database) -> Build | None:
        for path in self._folder.glob("*.faiss"):
            with suppress(ValueError, TypeError):
                if self._suits(build := Build.of_file(path), database):
                    return build
        return None

    def _load(self, database: Database) -> None:
        self._faiss = self._build = None
        build = self._saved(database)
        if build is None or (build.structure == "exact" and self._gpu is not None):
            return
        path = self._folder / build.file_name
        with suppress(OSError, RuntimeError), path.open("rb") as file:
            if checksum(path) == build.crc:
                self._faiss, self._build = (
                    faiss.read_index(faiss.PyCallbackIOReader(file.read)),
                    build,
                )

    def _start(self, database: Database) -> None:
        count = database.encoded_count()
        structure = self._structure(count)
        sample = np.empty((0, self._dimension), np.float32)
        if size := min(count, sample_size(structure, count)):
            encoded = database.only_encoded(database.all_rows())
            rows = np.random.default_rng(0).choice(encoded, size, replace=False)
            sample = database.vectors(rows.tolist())[1]
        self._faiss = trained(structure, count, self._dimension, self._padded(sample), self._gpu)
        self._build = Build(self._settings["id"], structure, count, 0, 0)

    def _structure(self, count: int) -> str:
        if count < _FEWEST_TO_TRAIN_ON:
            return "exact"
        if (wanted := self._settings["structure"]) != "auto":
            return str(wanted)
        fits_gpu = self._gpu is not None and count * self._dimension <= _GPU_FLOATS
        if count < _COMPRESSED_FROM or fits_gpu:
            return "exact"
        return "compressed" if count < _IVF_FROM else "ivf"

    def _is_on_gpu(self) -> bool:
        return self._gpu is not None and bool(self._build and self._build.structure == "exact")

    def _padded(self, vectors: Vectors) -> Vectors:
        missing = padded_dimension(self._dimension) - self._dimension
        return np.pad(vectors, [(0, 0), (0, missing)]) if missing else vectors


def _scan(database: Database, vector: Vectors, limit: int, rows: Rows) -> list[int]:
    """The best of the given rows by their stored vectors, which are read a batch at a time."""
    owners, scores = [], []
    for start in range(0, len(rows), _ROWS_READ_AT_ONCE):
        found, vectors = database.vectors(rows[start : start + _ROWS_READ_AT_ONCE].tolist())
        if len(found):
            owners.append(found)
            scores.append(vectors @ vector)
    if not owners:
        return []
    ranked = np.concatenate(owners)[np.argsort(-np.concatenate(scores), kind="stable")]
    return list(dict.fromkeys(ranked.tolist()))[:limit]


# Past this, a scan of float32 vectors also pushes the encoder out of the CPU's cache.
_COMPRESSED_FROM = 10_000
_IVF_FROM = 300_000
_GPU_FLOATS = 2_000_000_000
_FEWEST_TO_TRAIN_ON = 256
# The scan adds up its 4-bit codes in 16 bits, so more of them could overflow.
_MOST_CODES = 512
_SCANNED = 120_000

# A forked child would wait for ever for the OpenMP threads of its parent.
in_forked_child(faiss, lambda _: faiss.omp_set_num_threads(1))


def gpu_named(device: str | None) -> int | None:
    """The number of the first GPU that `device` names, if this build of FAISS can use it."""
    kind, _, number = (device or "cuda").split(",")[0].partition(":")
    # On Apple silicon, a build without the GPU classes can report a GPU.
    if kind != "cuda" or not hasattr(faiss, "GpuMultipleClonerOptions"):
        return None
    return int(number or 0) if int(number or 0) < faiss.get_num_gpus() else None


def padded_dimension(dimension: int) -> int:
    width = _code_width(dimension)
    return math.ceil(dimension / width) * width


def sample_size(structure: str, count: int) -> int:
    return {"exact": 0, "compressed": 4_096, "ivf": max(4_096, 40 * _lists(count))}[structure]


def trained(structure: str, count: int, dimension: int, sample: Vectors, gpu: int | None) -> Any:
    """An empty FAISS index that takes rows as ids. `sample` is padded already."""
    codes = f"PQ{math.ceil(dimension / _code_width(dimension))}x4fs"
    recipe = {"exact": "Flat", "compressed": codes, "ivf": f"IVF{_lists(count)},{codes}"}[structure]
    index = faiss.index_factory(padded_dimension(dimension), recipe, faiss.METRIC_INNER_PRODUCT)
    if structure != "exact":
        index.train(sample)
    elif gpu is not None:
        options = faiss.GpuMultipleClonerOptions()
        options.useFloat16 = True
        index = faiss.index_cpu_to_gpus_list(index, options, gpus=[gpu])
    return faiss.IndexIDMap(index)


def nearest(index: Any, query: Vectors, count: int, widening: float) -> Any:
    """On one thread: OpenMP's others would go on spinning, and slow the next query's encoding."""
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        return index.search(query, count, params=_search_options(index, widening))[1][0]
    finally:
        faiss.omp_set_num_threads(threads)


def _search_options(index: Any, widening: float) -> Any:
    """For IVF, enough lists to scan about as many codes as a small index would."""
    ivf = faiss.try_extract_index_ivf(index)
    if ivf is None:
        return None
    share = max(_SCANNED / max(index.ntotal, 1), 1 / 32) * widening
    return faiss.SearchParametersIVF(nprobe=min(ivf.nlist, math.ceil(ivf.nlist * share)))


def _code_width(dimension: int) -> int:
    """Dimensions to a code. Long vectors keep their recall with coarser codes, and scan faster."""
    return max(2 if dimension < 1024 else 4, math.ceil(dimension / _MOST_CODES))


def _lists(count: int) -> int:
    return max(1, min(math.isqrt(count), count // 40))
