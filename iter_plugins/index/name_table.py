"""Which passages go by which name, in memory and kept in step with the store."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from iter_plugins.core.mentions import MOST_BEARERS, NAME_SLOTS, Names
from iter_plugins.index.store import Rows, Store, Version, among


@dataclass(frozen=True)
class NameTable:
    names: Names = field(default_factory=lambda: np.empty(0, np.uint32))
    """In ascending order."""
    rows: Rows = field(default_factory=lambda: np.empty(0, np.int64))
    version: Version = field(default_factory=Version)

    def updated(self, store: Store) -> NameTable:
        if store.version() <= self.version:
            return self
        is_kept = ~np.isin(self.rows, store.removed_after(self.version.removals))
        added = store.names_after(self.version.rows)
        new_names = np.frombuffer(b"".join(names for _, names in added), "<u4")
        new_rows = np.repeat(np.array([row for row, _ in added], np.int64), NAME_SLOTS)
        names = np.concatenate([self.names[is_kept], new_names[new_names > 0]])
        rows = np.concatenate([self.rows[is_kept], new_rows[new_names > 0]])
        order = np.argsort(names, kind="stable")
        return NameTable(names[order], rows[order], store.version())

    def known(self, names: Names) -> Names:
        return names[among(names, self.names)]

    def rows_of(self, name: int) -> Rows:
        start, end = self.names.searchsorted(np.array([name, min(name + 1, 2**32 - 1)], np.uint32))
        return self.rows[start:end]

    def bearers(self, name: int) -> int:
        return len(self.rows_of(name))

    def rows_named(self, names: Iterable[int]) -> list[int]:
        """In the order of the names, without those that many passages share."""
        found = (rows.tolist() for rows in map(self.rows_of, names) if len(rows) <= MOST_BEARERS)
        return list(dict.fromkeys(chain.from_iterable(found)))
