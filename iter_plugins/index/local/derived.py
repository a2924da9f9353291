"""What a reader derives from the store and shares among its searches."""

from __future__ import annotations

import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from iter_plugins.core.errors import StorageError
from iter_plugins.encoders.base import Vectors
from iter_plugins.index.entries import Rows
from iter_plugins.index.local.connections import Connections
from iter_plugins.index.local.database import Database, Version
from iter_plugins.index.local.dense import DenseIndex
from iter_plugins.index.local.lexical import LexicalIndex
from iter_plugins.index.local.rows import among
from iter_plugins.index.local.writes import WRITE_LOCK, updating
from iter_plugins.system.processes import in_forked_child, scratch_folder
from iter_plugins.text.mentions import MOST_BEARERS, NAME_SLOTS, Names, TermStatistics

_LONGEST_WAIT_SECONDS = 5
"""How long a search waits for a writer to update the lexical index, before it uses it as is."""


@dataclass(frozen=True)
class NameTable:
    """Which passages go by which hashed names, such as titles and addresses."""

    names: Names = field(default_factory=lambda: np.empty(0, np.uint32))
    """The names in ascending order, once for each passage that has them."""
    rows: Rows = field(default_factory=lambda: np.empty(0, np.int64))
    """The row of the passage for each item of `names`."""
    version: Version = field(default_factory=Version)
    """The state of the database that the table reflects."""

    def updated(self, database: Database) -> NameTable:
        """Return a table that has caught up with the database, or this one if it is current."""
        if database.version() <= self.version:
            return self
        is_kept = ~np.isin(self.rows, database.removed_after(self.version.removals))
        added = database.names_after(self.version.rows)
        new_names = np.frombuffer(b"".join(names for _, names in added), "<u4")
        new_rows = np.repeat(np.array([row for row, _ in added], np.int64), NAME_SLOTS)
        names = np.concatenate([self.names[is_kept], new_names[new_names > 0]])
        rows = np.concatenate([self.rows[is_kept], new_rows[new_names > 0]])
        order = np.argsort(names, kind="stable")
        return NameTable(names[order], rows[order], database.version())

    def known(self, names: Names, allowed: Rows | None = None) -> Names:
        """Return those of the names that some allowed passage goes by."""
        names = names[among(names, self.names)]
        if allowed is None:
            return names
        return np.compress(np.array(self.bearers(names, allowed), bool), names)

    def bearers(self, names: Iterable[int], allowed: Rows | None = None) -> list[int]:
        """Return, for each name, how many allowed passages go by it."""
        return list(map(len, self._rows_of(names, allowed)))

    def rows_named(self, names: Iterable[int], allowed: Rows | None) -> list[int]:
        """Return the allowed rows that go by the names, in the order of the names.

        Names that many passages share are ignored.
        """
        found = (
            rows.tolist() for rows in self._rows_of(names, allowed) if len(rows) <= MOST_BEARERS
        )
        return list(dict.fromkeys(chain.from_iterable(found)))

    def _rows_of(self, names: Iterable[int], allowed: Rows | None) -> Iterator[Rows]:
        """Yield, for each name, the allowed rows that go by it."""
        for start, end in self._spans(names):
            rows = self.rows[start:end]
            yield rows if allowed is None or start == end else rows[among(rows, allowed)]

    def _spans(self, names: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Return, for each name, the start and the end of its items in the table."""
        wanted = np.fromiter(names, np.uint32)
        starts = self.names.searchsorted(wanted)
        ends = self.names.searchsorted(wanted, "right")
        return zip(starts.tolist(), ends.tolist(), strict=True)


class Derived:
    """A reader's dense index, lexical index, names and statistics, kept up with the database.

    Searches run side by side. They wait only while the vectors catch up with a write.
    """

    def __init__(
        self, folder: Path, connections: Connections, settings: dict[str, Any], device: str | None
    ) -> None:
        self._folder = folder
        self._connections = connections
        self._settings = settings
        self._new_dense = partial(DenseIndex, folder, settings, device)
        self.dense = self._new_dense()
        self.lexical = LexicalIndex(folder / "lexical", settings["id"])
        self.names = NameTable()
        self.statistics: TermStatistics | None = None
        self.mean: Vectors
        self._lexical_folder = folder
        self._dense_of: tuple[Version, int] | None = None
        """The version and the `encoded_row` of the database that the dense index reflects."""
        self._statistics_of: Version | None = None
        self._new_locks()
        in_forked_child(self, Derived._after_fork)

    @contextmanager
    def vectors(self, database: Database) -> Iterator[DenseIndex]:
        """Yield the dense index, at least as new as this database and unchanged in the block."""
        state = (database.version(), database.encoded_row())
        with self._changed:
            while self._dense_of is None or self._dense_of < state:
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
        """Bring the lexical index, the names and the statistics up to at least this version.

        This may write the lexical files, or a scratch copy of them. If a writer holds the lock for
        too long, they stay at an older version.
        """
        if self._statistics_of is not None and self._statistics_of >= version:
            return
        with self._terms_lock, self._connections.snapshot() as database:
            if self._lexical_folder == self._folder and self._connections.is_read_only:
                self._move_lexical()
            self.lexical.load()
            if self.lexical.version != database.version():
                try:
                    self._update_lexical(version)
                except (StorageError, OSError):
                    self._move_lexical()
                    self._update_lexical(version)
            if self._statistics_of != self.lexical.version:
                names = self.names.updated(database)
                self.names = names
                rarity = lru_cache(maxsize=2**16)(self.lexical.rarity)
                self.statistics = TermStatistics(
                    len(self.lexical),
                    database.mean_length(),
                    lambda terms: list(map(rarity, terms)),
                    names.bearers,
                    names.known,
                )
                self._statistics_of = self.lexical.version

    def _update_lexical(self, version: Version) -> None:
        """Update the lexical index to this version, or wait a while for a writer to do it.

        A writer at work updates the files right after each batch.
        """
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while not (self.lexical.version and self.lexical.version >= version and self._is_sound()):
            with (
                suppress(Timeout),
                FileLock(self._lexical_folder / WRITE_LOCK, timeout=0.01),
                self._connections.snapshot() as database,
                updating(self._lexical_folder),
            ):
                self.lexical.update(database)
                return
            if time.monotonic() > deadline:
                return
            self.lexical.load()

    def _is_sound(self) -> bool:
        """Return whether the lexical index is loaded and not ahead of the database.

        It is ahead if the database has been restored from a backup.
        """
        with self._connections.snapshot() as database:
            return self.lexical.version is not None and self.lexical.version <= database.version()

    def _move_lexical(self) -> None:
        """Switch to a copy of the lexical index in a scratch folder.

        Tantivy needs a folder that it can write to, even to search.
        """
        folder = scratch_folder(self)
        self._lexical_folder = folder
        with suppress(OSError):
            (folder / "lexical").mkdir()
            for file in [self._folder / "lexical.json", *(self._folder / "lexical").iterdir()]:
                shutil.copyfile(file, folder / file.relative_to(self._folder))
        self.lexical = LexicalIndex(folder / "lexical", self._settings["id"])

    def _refresh_dense(self) -> None:
        """Run `_catch_up` if the database's latest state is not that of the dense index."""
        with self._connections.snapshot() as database:
            if (database.version(), database.encoded_row()) != self._dense_of:
                self._catch_up(database)

    def _catch_up(self, database: Database) -> None:
        """Update the dense index and the mean vector, and save the index if it was built anew."""
        self._dense_of = None  # a fork or a failure from here on must not keep half an update
        try:
            is_new = self.dense.update(database)
        except BaseException:
            self.dense = self._new_dense()
            raise
        if is_new and not self._connections.is_read_only:
            # Only spares the next reader the work, so a busy or full folder is no error.
            with suppress(OSError, RuntimeError), FileLock(self._folder / WRITE_LOCK, timeout=0):
                self.dense.save()
        self.mean = database.mean_vector()
        self._dense_of = (database.version(), database.encoded_row())

    def _new_locks(self) -> None:
        self._changed = threading.Condition()
        self._terms_lock = threading.Lock()
        self._searching = 0
        """How many threads are searching the dense index."""
        self._waiting = 0
        """How many threads are waiting to update it."""

    def _after_fork(self) -> None:
        """Replace the parent's locks, and drop a dense index that may be half updated."""
        self._new_locks()
        if self._dense_of is None:
            self.dense = self._new_dense()
