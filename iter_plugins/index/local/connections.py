"""A reader's pool of connections, so that its searches need no lock."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from iter_plugins.core.errors import StorageError
from iter_plugins.index.local.database import Database, NeedsUpgradeError
from iter_plugins.system.files import identity_of
from iter_plugins.system.processes import before_fork, scratch_folder

_MOST_IDLE = 4
"""How many unused connections are kept open."""


class Connections:
    """Lends connections to one database file, each to one thread at a time."""

    def __init__(self, path: Path) -> None:
        """Open a first connection, which upgrades a database of format 1.

        If that database is read-only, warn and upgrade a temporary copy instead.
        """
        self._path = path
        self._is_closed = False
        self.identity = identity_of(path)
        """The identity of the index's database file when it was opened."""
        self._own_identity = self.identity
        """That of the file that is read, which may be an upgraded copy."""
        self.is_read_only = not (os.access(path.parent, os.W_OK) and os.access(path, os.W_OK))
        self._files = self._state_of_files()
        try:
            self._idle = [Database(path, read_only=self.is_read_only)]
        except NeedsUpgradeError:
            logging.getLogger("iter_plugins").warning(
                "%s is read-only and of an older format, so a temporary copy is upgraded. Open it "
                "once where it is writable to spare this.",
                path.parent,
            )
            folder = scratch_folder(self)
            for file in path.parent.glob(f"{path.name}*"):
                shutil.copyfile(file, folder / file.name)
            self._path = folder / path.name
            Database(self._path).close()
            self._idle = []
            self._own_identity = identity_of(self._path)
        # SQLite's locks do not survive a fork, though a child's connections believe that they do.
        before_fork(self, Connections._close_idle)

    @contextmanager
    def snapshot(self) -> Iterator[Database]:
        """Yield a connection inside a transaction, which sees one state of the database."""
        if self._is_closed:
            raise StorageError(f"The index {self._path.parent} is closed. Open it again.")
        if self.is_read_only and (files := self._state_of_files()) != self._files:
            self._close_idle()  # someone writes through another mount
            self._files = files
        try:
            database = self._idle.pop()
        except IndexError:
            database = self._opened()
        try:
            with database.transaction():
                yield database
        finally:
            if self._is_closed or len(self._idle) >= _MOST_IDLE:
                database.close()
            else:
                self._idle.append(database)

    def close(self) -> None:
        """Close the idle connections and refuse new snapshots. Lent ones close on their return."""
        self._is_closed = True
        self._close_idle()

    def _opened(self) -> Database:
        """Return a new connection. Raise StorageError if the file has gone or been replaced."""
        if identity_of(self._path) == self._own_identity:
            database = Database(self._path, read_only=self.is_read_only)
            if identity_of(self._path) == self._own_identity:
                return database
            database.close()
        raise StorageError(
            f"The index {self._path.parent} has gone or is being replaced. Try again."
        )

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _state_of_files(self) -> tuple[int, bool]:
        """Return the database's modification time, and whether it has a write-ahead log."""
        changed = self._path.stat().st_mtime_ns if self._path.exists() else 0
        return changed, Path(f"{self._path}-wal").exists()
