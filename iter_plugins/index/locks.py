"""Who may write an index's derived files, and what is said when that fails."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from iter_plugins.core.errors import StorageError

WRITE_LOCK = "write.lock"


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
