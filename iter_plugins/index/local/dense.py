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

_FEWEST_RESCORED = 50
"""The fewest candidates from compressed codes that are rescored by their stored vectors."""
_MOST_RESCORED = 110
"""How far that number grows: a larger corpus has more passages that the codes cannot tell apart."""
_FEW_ROWS = 2_000
"""If a filter leaves no more rows than this, their stored vectors are scored without FAISS."""
_ROWS_READ_AT_ONCE = 8_192
"""How many rows' stored vectors are read and scored at once."""
_WIDEST = 20_000
"""The most neighbours that FAISS is asked for. Beyond that, the stored vectors are scanned."""
_WIDEST_ON_GPU = 2_048
"""The same limit for an index on a GPU."""
_COMPRESSED_FROM = 10_000
"""The number of passages from which "auto" compresses the vectors.

Past this, a scan of float32 vectors also pushes the encoder out of the CPU's cache.
"""
_IVF_FROM = 300_000
"""The number of passages from which "auto" uses an inverted file."""
_GPU_FLOATS = 2_000_000_000
"""Up to this product of passages and dimension, "auto" searches exactly on a GPU."""
_FEWEST_TO_TRAIN_ON = 256
"""With fewer passages than this, the search is exact whatever the settings say."""
_MOST_CODES = 512
"""The most codes for a vector. The scan adds up 4-bit codes in 16 bits, so more could overflow."""
_SCANNED = 120_000
"""About how many vectors a search of an inverted file scans, at the least."""

# A forked child would wait for ever for the OpenMP threads of its parent.
in_forked_child(faiss, lambda _: faiss.omp_set_num_threads(1))


class Build(NamedTuple):
    """What a FAISS index holds. It is the saved file's name, so both change in one rename."""

    index_id: str
    structure: str
    trained_on: int
    """The number of encoded passages when the index was trained."""
    size: int
    """The number of passages that were added. A long one has several vectors."""
    last_row: int
    """The row up to which vectors were added."""
    crc: int = 0
    """The checksum of the saved file."""

    @classmethod
    def of_file(cls, path: Path) -> Build:
        """Return the build that a saved file's name describes."""
        index_id, structure, *numbers = path.stem.split("-")
        return cls(index_id, structure, *map(int, numbers))

    @property
    def file_name(self) -> str:
        return "-".join(map(str, self)) + ".faiss"


class DenseIndex:
    """The FAISS index of the stored vectors. Only the holder of the write lock may `save` it."""

    def __init__(self, folder: Path, settings: dict[str, Any], device: str | None) -> None:
        self._folder = folder
        self._settings = settings
        self._gpu = gpu_named(device)
        self._dimension: int = settings["dimension"]
        self._faiss: Any = None
        self._build: Build | None = None

    def update(self, database: Database) -> bool:
        """Catch up with the database in memory, and return whether the index was built anew.

        A suitable saved file is loaded instead of building. FAISS's threads are capped as well.
        """
        faiss.omp_set_num_threads(min(faiss.omp_get_max_threads(), openmp_threads()))
        if not self._suits(self._build, database):
            self._load(database)
        is_new = self._build is None
        if is_new:
            self._start(database)
        assert self._build is not None
        size = self._build.size
        for rows, vectors in database.vectors_after(self._build.last_row):
            self._faiss.add_with_ids(self._padded(vectors), rows)
            size += len(np.unique(rows))
        self._build = self._build._replace(size=size, last_row=database.encoded_row())
        return is_new

    def save_is_due(self, database: Database) -> bool:
        """Return whether the saved file is missing, unsuitable or more than a tenth behind.

        Readers catch up with fewer new rows by themselves. An exact index on a GPU is never due.
        """
        if self._gpu is not None and self._structure(database.encoded_count()) == "exact":
            return False  # it lives on the GPU alone, and is never saved
        saved = self._saved(database)
        return saved is None or database.encoded_row() - saved.last_row > saved.size / 10

    def save(self) -> None:
        """Write the index to its file and delete older ones. An index on a GPU is not saved."""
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
        """Return the rows of the best passages for a vector, best first.

        Only `allowed` rows are returned, unless that is None. `skipped` rows do not count towards
        the limit, as in `best_rows`.
        """
        assert self._build is not None
        count = database.encoded_count()
        if allowed is not None:
            allowed = database.only_encoded(allowed)
        usable = count if allowed is None else len(allowed)
        rescored = min(max(math.isqrt(count) // 2, _FEWEST_RESCORED), _MOST_RESCORED)
        pool = limit if self._build.structure == "exact" else max(rescored, 2 * limit)
        widening = max(self._faiss.ntotal, 1) / max(usable, 1)
        widest = _WIDEST_ON_GPU if self._is_on_gpu() else _WIDEST
        depth = pool + len(skipped)
        uses_faiss = usable > 0 if allowed is None else usable > _FEW_ROWS
        while uses_faiss and depth * widening <= widest:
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
        """Return whether a build can be brought up to date, instead of being made anew.

        It cannot if it is None, another index's or ahead of the database, or once the corpus has
        outgrown it, or a quarter of it has been removed.
        """
        if build is None or build.index_id != self._settings["id"]:
            return False
        count = database.encoded_count()
        new_rows = database.encoded_row() - build.last_row
        return (
            new_rows >= 0
            and build.structure == self._structure(count)
            and (build.structure == "exact" or count <= 4 * build.trained_on)
            and build.size + new_rows - count <= count / 3
        )

    def _saved(self, database: Database) -> Build | None:
        """Return the build of a saved file that suits the database, or None."""
        for path in self._folder.glob("*.faiss"):
            with suppress(ValueError, TypeError):
                build = Build.of_file(path)
                if self._suits(build, database):
                    return build
        return None

    def _load(self, database: Database) -> None:
        """Drop the index in memory, and read the saved one if it is suitable and undamaged.

        An exact index for a GPU is never read.
        """
        self._faiss = None
        self._build = None
        build = self._saved(database)
        if build is None or (build.structure == "exact" and self._gpu is not None):
            return
        path = self._folder / build.file_name
        with suppress(OSError, RuntimeError), path.open("rb") as file:
            if checksum(path) == build.crc:
                self._faiss = faiss.read_index(faiss.PyCallbackIOReader(file.read))
                self._build = build

    def _start(self, database: Database) -> None:
        """Make an empty index, trained on a sample of the stored vectors if it needs that."""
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
        """Return the structure to use for so many passages: "exact", "compressed" or "ivf".

        A tiny corpus is "exact" whatever the settings say.
        """
        if count < _FEWEST_TO_TRAIN_ON:
            return "exact"
        wanted = self._settings["structure"]
        if wanted != "auto":
            return str(wanted)
        fits_gpu = self._gpu is not None and count * self._dimension <= _GPU_FLOATS
        if count < _COMPRESSED_FROM or fits_gpu:
            return "exact"
        return "compressed" if count < _IVF_FROM else "ivf"

    def _is_on_gpu(self) -> bool:
        """Return whether the current build lives on a GPU, as only an exact one does."""
        return self._gpu is not None and bool(self._build and self._build.structure == "exact")

    def _padded(self, vectors: Vectors) -> Vectors:
        """Return the vectors with zeros appended, up to `padded_dimension`."""
        missing = padded_dimension(self._dimension) - self._dimension
        return np.pad(vectors, [(0, 0), (0, missing)]) if missing else vectors


def _scan(database: Database, vector: Vectors, limit: int, rows: Rows) -> list[int]:
    """Return the best `limit` of the rows by their stored vectors, read a batch at a time.

    A row ranks by its best window. Rows without vectors are left out.
    """
    owners: list[Rows] = []
    scores = []
    for start in range(0, len(rows), _ROWS_READ_AT_ONCE):
        found, vectors = database.vectors(rows[start : start + _ROWS_READ_AT_ONCE].tolist())
        if len(found):
            owners.append(found)
            scores.append(vectors @ vector)
    if not owners:
        return []
    ranked = np.concatenate(owners)[np.argsort(-np.concatenate(scores), kind="stable")]
    return list(dict.fromkeys(ranked.tolist()))[:limit]


def gpu_named(device: str | None) -> int | None:
    """Return the number of the first GPU that `device` names, or None if FAISS cannot use it.

    No `device` means GPU 0.
    """
    first_device = (device or "cuda").split(",")[0]
    kind, _, number = first_device.partition(":")
    # On Apple silicon, a build without the GPU classes can report a GPU.
    if kind != "cuda" or not hasattr(faiss, "GpuMultipleClonerOptions"):
        return None
    gpu = int(number or 0)
    return gpu if gpu < faiss.get_num_gpus() else None


def padded_dimension(dimension: int) -> int:
    """Return the dimension rounded up to a whole number of codes."""
    width = _code_width(dimension)
    return math.ceil(dimension / width) * width


def sample_size(structure: str, count: int) -> int:
    """Return on how many passages to train this structure, for a corpus of `count` passages."""
    return {"exact": 0, "compressed": 4_096, "ivf": max(4_096, 40 * _lists(count))}[structure]


def trained(structure: str, count: int, dimension: int, sample: Vectors, gpu: int | None) -> Any:
    """Return an empty, trained FAISS index that takes rows as ids. `sample` is padded already."""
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
    """Return the rows of the `count` nearest vectors, with -1 for each that is missing.

    It runs on one thread: OpenMP's others would go on spinning, and slow the next query's encoding.
    """
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        return index.search(query, count, params=_search_options(index, widening))[1][0]
    finally:
        faiss.omp_set_num_threads(threads)


def _search_options(index: Any, widening: float) -> Any:
    """Return FAISS's search parameters for an inverted file, or None for any other index.

    They probe enough lists to scan about as many codes as a small index would, times `widening`.
    """
    ivf = faiss.try_extract_index_ivf(index)
    if ivf is None:
        return None
    share = max(_SCANNED / max(index.ntotal, 1), 1 / 32) * widening
    return faiss.SearchParametersIVF(nprobe=min(ivf.nlist, math.ceil(ivf.nlist * share)))


def _code_width(dimension: int) -> int:
    """Return how many dimensions one code covers.

    Long vectors keep their recall with coarser codes, and scan faster.
    """
    return max(2 if dimension < 1024 else 4, math.ceil(dimension / _MOST_CODES))


def _lists(count: int) -> int:
    """Return the number of lists in an inverted file for so many passages."""
    return max(1, min(math.isqrt(count), count // 40))
