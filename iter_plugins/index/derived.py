"""What a reader derives from the store and shares among its searches."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from iter_plugins.core.errors import StorageError
from iter_plugins.core.processes import in_forked_child, scratch_folder
from iter_plugins.core.term_sequences import TermStatistics
from iter_plugins.core.vectors import Vectors
from iter_plugins.index.connections import Connections
from iter_plugins.index.dense import DenseIndex
from iter_plugins.index.lexical import LexicalIndex
from iter_plugins.index.locks import WRITE_LOCK, updating
from iter_plugins.index.name_table import NameTable
from iter_plugins.index.store import Store, Version


class Derived:
    """Searches run side by side. They wait only while the vectors catch up with a write."""

    def __init__(self, folder: Path, connections: Connections, settings: dict[str, Any]) -> None:
        self._folder, self._connections, self._settings = folder, connections, settings
        self.dense = DenseIndex(folder, settings)
        self.lexical = LexicalIndex(folder / "lexical", settings["id"])
        self.names = NameTable()
        self.statistics: TermStatistics | None = None
        self.mean: Vectors
        self._lexical_folder = folder
        self._dense_of: Version | None = None
        self._statistics_of: Version | None = None
        self._new_locks()
        in_forked_child(self, Derived._after_fork)

    @contextmanager
    def vectors(self, version: Version) -> Iterator[DenseIndex]:
        """At least as new as `version`, and not changed while the block lasts."""
        with self._changed:
            while self._dense_of is None or self._dense_of < version:
                self._waiting += 1
                self._changed.wait_for(lambda: not self._searching)
                self._waiting -= 1
                self._changed.notify_all()
                self._refresh_dense()
            self._changed.wait_for(lambda: not self._waiting)
            self._searching += 1
        try:
            yield self.dense
        finally:
            with self._changed:
                self._searching -= 1
                self._changed.notify_all()

    def refresh_terms(self, version: Version) -> None:
        if self._statistics_of is not None and self._statistics_of >= version:
            return
        with self._terms_lock, self._connections.snapshot() as store:
            if self._lexical_folder == self._folder and self._connections.is_read_only:
                self._move_lexical()
            self.lexical.load()
            if self.lexical.version != store.version():
                try:
                    self._update_lexical()
                except (StorageError, OSError):
                    self._move_lexical()
                    self._update_lexical()
            if self._statistics_of != self.lexical.version:
                self.names = names = self.names.updated(store)
                rarity = lru_cache(maxsize=2**16)(self.lexical.rarity)
                self.statistics = TermStatistics(
                    len(self.lexical), store.mean_length(), rarity, names.bearers, names.known
                )
                self._statistics_of = self.lexical.version

    def _update_lexical(self) -> None:
        # A writer at work will update the files itself; until then they lag a little.
        with (
            suppress(Timeout),
            FileLock(self._lexical_folder / WRITE_LOCK, timeout=0),
            self._connections.snapshot() as store,
            updating(self._lexical_folder),
        ):
            self.lexical.update(store)

    def _move_lexical(self) -> None:
        """Tantivy needs a folder that it can write to, even to search."""
        folder = self._lexical_folder = scratch_folder(self)
        with suppress(OSError):
            (folder / "lexical").mkdir()
            for file in [self._folder / "lexical.json", *(self._folder / "lexical").iterdir()]:
                shutil.copyfile(file, folder / file.relative_to(self._folder))
        self.lexical = LexicalIndex(folder / "lexical", self._settings["id"])

    def _refresh_dense(self) -> None:
        with self._connections.snapshot() as store:
            if store.version() != self._dense_of:
                self._catch_up(store)

    def _catch_up(self, store: Store) -> None:
        self._dense_of = None  # a fork or a failure from here on must not keep half an update
        try:
            is_new = self.dense.update(store)
        except BaseException:
            self.dense = DenseIndex(self._folder, self._settings)
            raise
        if is_new and not self._connections.is_read_only:
            # Only spares the next reader the work, so a busy or full folder is no error.
            with suppress(OSError, RuntimeError), FileLock(self._folder / WRITE_LOCK, timeout=0):
                self.dense.save()
        self.mean, self._dense_of = store.mean_vector(), store.version()

    def _new_locks(self) -> None:
        self._changed, self._terms_lock = threading.Condition(), threading.Lock()
        self._searching = self._waiting = 0

    def _after_fork(self) -> None:
        self._new_locks()
        if self._dense_of is None:
            self.dense = DenseIndex(self._folder, self._settings)
