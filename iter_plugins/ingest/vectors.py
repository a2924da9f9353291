"""Vectors that were computed elsewhere: an array, a .npy file, or a FAISS index with its ids."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from iter_plugins.core.errors import InputError

VectorsOrFile = ArrayLike | os.PathLike[str]
_ROWS_CHECKED_AT_ONCE = 8192


def given_vectors(given: VectorsOrFile, ids: Sequence[str], dimension: int) -> Any:
    """Check the vectors, and return an object that is indexed by lists of positions in `ids`.

    A .faiss file is matched to `ids` by its stored ids, and its values are not checked. Anything
    else must have one finite row for each id, in order.
    """
    if isinstance(given, str | os.PathLike) and str(given).endswith(".faiss"):
        return _from_faiss(Path(str(given)), ids, dimension)
    return _from_array(given, len(ids), dimension)


def _from_array(given: VectorsOrFile, count: int, dimension: int) -> Any:
    """Return the checked array. A .npy file is mapped into memory instead of read."""
    try:
        is_file = isinstance(given, str | os.PathLike)
        vectors = np.load(str(given), mmap_mode="r") if is_file else np.asarray(given)
        is_numeric = vectors.dtype.kind in "fiu"
    except (OSError, ValueError, EOFError, AttributeError) as error:
        raise InputError(f"Cannot read the vectors: {error}. Save them with numpy.save.") from None
    if vectors.shape != (count, dimension) or not is_numeric:
        raise InputError(
            f"The vectors have shape {vectors.shape}, but {count:,} passages and this model need "
            f"numbers in shape {(count, dimension)}: one row for each record, in order."
        )
    starts = range(0, count, _ROWS_CHECKED_AT_ONCE)
    if not all(np.isfinite(vectors[at : at + _ROWS_CHECKED_AT_ONCE]).all() for at in starts):
        raise InputError("The vectors hold NaN or infinity. Compute them again.")
    return vectors


@dataclass(frozen=True)
class _FaissVectors:
    """The vectors of a FAISS index, looked up by the positions of records."""

    index: Any
    positions: Any
    """Each record's position in the FAISS index."""

    def __getitem__(self, places: Sequence[int]) -> Any:
        return self.index.reconstruct_batch(self.positions[places])


class _PlainUnpickler(pickle.Unpickler):
    """Reads lists, texts and numbers. Without a class or function, a pickle cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        """Refuse every class and function, by raising UnpicklingError."""
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and not just a list of ids")


def _from_faiss(path: Path, ids: Sequence[str], dimension: int) -> _FaissVectors:
    """Open a FAISS index, and match the ids in the .lookup.pkl file beside it to `ids`."""
    import faiss

    lookup = path.with_suffix(".lookup.pkl")
    try:
        with lookup.open("rb") as file:
            stored_ids = list(map(str, _PlainUnpickler(file).load()))
        index = faiss.read_index(str(path))
    except (
        OSError,
        EOFError,
        RuntimeError,
        TypeError,
        ValueError,
        pickle.UnpicklingError,
    ) as error:
        raise InputError(f"Cannot read {path} with its ids in {lookup.name}: {error}.") from None
    if not isinstance(index, faiss.IndexFlat | faiss.IndexHNSWFlat | faiss.IndexIVFFlat):
        raise InputError(f"{path} holds compressed vectors. Give a Flat or HNSW index.")
    if (index.ntotal, index.d) != (len(stored_ids), dimension):
        raise InputError(
            f"{path} holds {index.ntotal:,} vectors of {index.d} numbers, for {len(stored_ids):,} "
            f"ids and a model of {dimension}. Give the model and the ids that it was built with."
        )
    if isinstance(index, faiss.IndexIVFFlat):
        index.make_direct_map()
    position_of = {name: position for position, name in enumerate(stored_ids)}
    if missing := next((name for name in ids if name not in position_of), None):
        raise InputError(
            f"{lookup} lacks the id {missing!r}. Give the corpus that it was built from."
        )
    return _FaissVectors(index, np.array([position_of[name] for name in ids], np.int64))
