"""A database connection for each search that is under way, so that none waits for another."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from iter_plugins.core.errors import StorageError
from iter_plugins.core.processes import before_fork, scratch_folder
from iter_plugins.index.store import NeedsUpgradeError, Store

_MOST_IDLE = 4


class Connections:
    def __init__(self, path: Path) -> None:
        self._path, self._is_closed = path, False
        self.is_read_only = not (os.access(path.parent, os.W_OK) and os.access(path, os.W_OK))
        self._files = self._state_of_files()
        try:
            self._idle = [Store(path, read_only=self.is_read_only)]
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
            Store(self._path).close()
            self._idle = []
        # SQLite's locks do not survive a fork, though a child's connections believe that they do.
        before_fork(self, Connections._close_idle)

    @contextmanager
    def snapshot(self) -> Iterator[Store]:
        """One state of the database."""
        if self._is_closed:
            raise StorageError(f"The index {self._path.parent} is closed. Open it again.")
        if self.is_read_only and (files := self._state_of_files()) != self._files:
            self._close_idle()  # someone writes through another mount
            self._files = files
        try:
            store = self._idle.pop()
        except IndexError:
            store = Store(self._path, read_only=self.is_read_only)
        try:
            with store.transaction():
                yield store
        finally:
            if self._is_closed or len(self._idle) >= _MOST_IDLE:
                store.close()
            else:
                self._idle.append(store)

    def close(self) -> None:
        self._is_closed = True
        self._close_idle()

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _state_of_files(self) -> tuple[int, bool]:
        return self._path.stat().st_mtime_ns, Path(f"{self._path}-wal").exists()
