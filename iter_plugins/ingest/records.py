"""A passage or document on its way into the store."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import ArrayLike

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_DOCUMENT_CHARS, MAX_PASSAGE_CHARS
from iter_plugins.core.passages import Passage, content_id, well_formed
from iter_plugins.ingest.structure import Mark

VectorsOrFile = ArrayLike | os.PathLike[str]


@dataclass(frozen=True)
class Skipped:
    """A file, or a record in it, that was not indexed."""

    path: str
    cause: str


@dataclass(frozen=True)
class Record:
    passage: Passage
    split: bool = False
    origin: str | None = None
    marks: Sequence[Mark] = ()

    @classmethod
    def of(cls, passage: Passage, split: bool | None, origin: str | None = None) -> Record:
        """Check a passage. Unless `split` says otherwise, only one without an id may be split."""
        split = not passage.id if split is None else split
        size, limit = len(passage.titled_text), MAX_DOCUMENT_CHARS if split else MAX_PASSAGE_CHARS
        if size > limit:
            raise InputError(
                f"The text has {size:,} characters, and the limit is {limit:,}. Split it."
            )
        passage = replace(passage, metadata=json.loads(metadata_json(passage)))
        origin = origin and well_formed(origin)
        return cls(replace(passage, id=passage.id or content_id(passage)), split, origin)


def metadata_json(passage: Passage) -> str:
    try:
        return well_formed(json.dumps(passage.metadata, default=_plain, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The metadata cannot be stored as JSON: {error}.") from None


def checked_vectors(given: VectorsOrFile, count: int, dimension: int) -> Any:
    """An array, or a .npy file that is mapped instead of read."""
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
    if not all(np.isfinite(vectors[at : at + 8192]).all() for at in range(0, count, 8192)):
        raise InputError("The vectors hold NaN or infinity. Compute them again.")
    return vectors


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, PurePath | UUID | Decimal):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")
