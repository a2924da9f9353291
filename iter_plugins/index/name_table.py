"""Which passages go by which name, in memory and kept in step with the store."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from iter_plugins.core.mentions import MOST_BEARERS, NAME_SLOTS, Names
from iter_plugins.index.rows import Rows, among
from iter_plugins.index.store import Store, Version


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

    def bearers(self, names: Iterable[int]) -> list[int]:
        return [end - start for start, end in self._spans(names)]

    def rows_named(self, names: Iterable[int]) -> list[int]:
        """In the order of the names, without those that many passages share."""
        spans = (range(*span) for span in self._spans(names) if span[1] - span[0] <= MOST_BEARERS)
        return list(dict.fromkeys(self.rows[list(chain.from_iterable(spans))].tolist()))

    def _spans(self, names: Iterable[int]) -> Iterator[tuple[int, int]]:
        wanted = np.fromiter(names, np.uint32)
        starts, ends = self.names.searchsorted(wanted), self.names.searchsorted(wanted, "right")
        return zip(starts.tolist(), ends.tolist(), strict=True)
