"""Changing an index folder, one writer at a time and one whole batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from iter_plugins.core.errors import StorageError
from iter_plugins.encoders.base import Vectors
from iter_plugins.index.entries import Entry
from iter_plugins.index.local.database import Database
from iter_plugins.index.local.segments import save_lines
from iter_plugins.ingest.records import Note, StoredFile
from iter_plugins.system.files import DATABASE

WRITE_LOCK = "write.lock"
"""The lock file that a writer holds for its whole turn."""
_ENCODE_LOCK = "encode.lock"
"""The lock file that is held while a batch of passages is encoded."""


class FolderWrites:
    """Implements `Writes`. Its maker holds the write lock."""

    def __init__(self, database: Database) -> None:
        """Upgrade the database to the current format, if it is older."""
        from iter_plugins.index.local.lexical import LexicalIndex

        self._database = database
        self._folder = database.path.parent
        with database.transaction(write=True):
            database.prepare_for_writing()
            self._first_version = database.version()
            self._index_id = database.settings()["id"]
        self._lexical = LexicalIndex(self._folder / "lexical", self._index_id)

    @contextmanager
    def snapshot(self) -> Iterator[Database]:
        with self._database.transaction():
            yield self._database

    def replace(
        self, old: Mapping[int, Entry], new: Sequence[Entry], vectors: Sequence[Vectors | None]
    ) -> None:
        """Swap the entries in one transaction, and then update the lexical index."""
        with self._database.transaction(write=True):
            self._database.remove(old)
            by_row = zip(self._database.insert(new), vectors, strict=True)
            self._database.add_vectors({row: known for row, known in by_row if known is not None})
        self._update_words()

    def set_origins(self, origins: Mapping[str, str]) -> None:
        with self._database.transaction(write=True):
            for record_id, origin in origins.items():
                self._database.set_origin(record_id, origin)

    def replace_notes(
        self, is_old: Callable[[str], bool], new: Iterable[Note], tenant: str | None
    ) -> None:
        with self._database.transaction(write=True):
            self._database.replace_notes(is_old, new, tenant)

    def save_files(self, files: Sequence[StoredFile], dropped: Sequence[StoredFile]) -> None:
        with self._database.transaction(write=True):
            self._database.save_files(files, dropped)

    def change_settings(self, **changed: Any) -> None:
        with self._database.transaction(write=True):
            self._database.save_settings(self._database.settings() | changed)

    def finish(self, device: str | None) -> None:
        """Update the lexical index and the filters' aids, and save the lines and FAISS if due."""
        self._update_words()
        with self._database.transaction(write=True):
            self._database.prepare_for_filters()
        with self.snapshot() as database, updating(self._folder):
            changed_rows = sum(database.version()) - sum(self._first_version)
            save_lines(database, self._index_id, changed_rows)
            _save_dense(database, device)

    def _update_words(self) -> None:
        """Bring the lexical index up to date with the database."""
        with self.snapshot() as database, updating(self._folder):
            self._lexical.update(database)


@contextmanager
def writing(folder: Path, wait: float, device: str | None) -> Iterator[FolderWrites]:
    """Hold the folder's write lock for the block, and update the derived files if it succeeds.

    Raise StorageError if another writer still has the lock after `wait` seconds.
    """
    try:
        held = _acquired(folder / WRITE_LOCK, wait)
    except Timeout:
        raise StorageError(
            f"Another writer has been changing {folder} for the {wait:g} seconds that this one "
            "waited. Try again when it has finished; searching works meanwhile."
        ) from None
    with held, closing(Database(folder / DATABASE)) as database:
        writes = FolderWrites(database)
        yield writes
        writes.finish(device)


def fill_vectors(
    folder: Path,
    most: int,
    encode: Callable[[Sequence[Entry]], Sequence[Vectors]],
    device: str | None,
) -> int:
    """Encode up to `most` passages that lack vectors, store those, and return how many.

    Encoders take turns with each other, but a writer never waits for one. The FAISS file is saved
    too if that is due and no writer is at work.
    """
    with _acquired(folder / _ENCODE_LOCK, -1), closing(Database(folder / DATABASE)) as database:
        with database.transaction():
            entries = database.unencoded(most)
        vectors = encode(list(entries.values())) if entries else []
        with database.transaction(write=True):
            database.add_vectors(dict(zip(entries, vectors, strict=True)))
        # A writer at work saves the file itself, or else the next reader does.
        with (
            suppress(Timeout),
            FileLock(folder / WRITE_LOCK, timeout=0),
            database.transaction(),
            updating(folder),
        ):
            _save_dense(database, device)
    return len(entries)


def _acquired(lock: Path, wait: float) -> Any:
    """Take a file lock within `wait` seconds (-1 for no limit), and return its context manager.

    Raise Timeout if it stays taken, and StorageError if it cannot be written.
    """
    try:
        return FileLock(lock).acquire(timeout=wait)
    except Timeout:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot write to {lock.parent}: {error}. Check its permissions."
        ) from None


def _save_dense(database: Database, device: str | None) -> None:
    """Update and save the FAISS file, if every passage has its vectors and a save is due."""
    if database.unencoded_count() or not database.settings()["dimension"]:
        return
    from iter_plugins.index.local.dense import DenseIndex

    dense = DenseIndex(database.path.parent, database.settings(), device)
    if dense.save_is_due(database):
        dense.update(database)
        dense.save()


@contextmanager
def updating(folder: Path) -> Iterator[None]:
    """Turn a failure to write derived files in the block into a StorageError.

    Tantivy reports I/O errors as ValueError, and FAISS as RuntimeError.
    """
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise StorageError(
            f"Cannot update the search files in {folder}: {error}. Check the free space and the "
            "folder's permissions. The passages are safe, and the files will be rebuilt from them."
        ) from error
