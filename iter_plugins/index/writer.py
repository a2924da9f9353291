"""Storing records in place of those with the same id, without writing what has not changed."""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import tenant_of
from iter_plugins.core.passages import Passage, as_id
from iter_plugins.encoders.base import Vectors
from iter_plugins.index.backend import Writes
from iter_plugins.index.entries import Entry
from iter_plugins.index.identity import tenant_ending
from iter_plugins.ingest.records import Skipped

_IDS_AT_ONCE = 4_096
"""How many ids are deleted in one write."""


@dataclass
class Changes:
    """What a call of `Index.add` or `Index.add_files` did."""

    added: int = 0
    """The number of passages that were stored under a new id."""
    replaced: int = 0
    """The number of passages that took the place of a different one with the same id."""
    unchanged: int = 0
    """The number of passages that the index already held as they are."""
    removed: int = 0
    """The number of passages that were deleted: pruned, or no longer in their document or file."""
    encoded: int = 0
    """The number of texts that were encoded before the call returned."""
    gone: int = 0
    """The number of stored files that are no longer on disk, which `prune=True` would remove."""
    skipped: list[Skipped] = field(default_factory=list)
    """The files and records that `add_files` did not take."""
    left_out: list[Skipped] = field(default_factory=list)
    """The parts of stored files that `add_files` did not take, such as a hidden sheet."""


class Writer:
    """Stores and deletes records during one turn to write, and counts that in `changes`."""

    def __init__(self, writes: Writes) -> None:
        self.writes = writes
        self.changes = Changes()
        with writes.snapshot() as records:
            self.tenant_field: str | None = records.settings().get("tenant_field")
        self.dropped: Set[str] = frozenset()
        """The ids that this import will delete, so that others may take them."""
        self._claimed: dict[str, list[str]] = {}

    def claim(self, passage: Passage) -> Passage:
        """Reserve an id for the passage's tenant, and return the passage under that id.

        If another tenant has the id, this tenant's name is appended. A record that was once renamed
        keeps that name, even when the plain id has become free. Without a tenant field, the passage
        is returned as it is and nothing is reserved.
        """
        if not self.tenant_field:
            return passage
        own = tenant_of(passage.metadata, self.tenant_field)
        name = passage.id
        ending = tenant_ending(own)
        while self._holder(name) not in (None, own) or (
            self._holder(name) is None and self._holder(name + ending) == own
        ):
            name += ending
        self._claimed[name] = own
        return replace(passage, id=as_id(name))

    def _holder(self, name: str) -> list[str] | None:
        """Return the tenant that has this id, or None if it is free."""
        if name in self._claimed:
            return self._claimed[name]
        with self.writes.snapshot() as database:
            entry = database.first_entry(name)
        return tenant_of(json.loads(entry.metadata), self.tenant_field) if entry else None

    def check(self, records: Sequence[Sequence[Entry]]) -> None:
        """Raise now the InputError that `put` would raise for any batch of these records."""
        last = {record[0].owner: record for record in records}
        new = [entry for record in last.values() for entry in record]
        with self.writes.snapshot() as database:
            stored = database.entries_of([*last, *(entry.id for entry in new)])
        _check_owners(new, stored.values(), last)

    def put(self, records: Sequence[Sequence[Entry]], vectors: Vectors | None = None) -> None:
        """Store records, each a passage or all pieces of a document, replacing those of equal id.

        Unchanged records are not written. `vectors` has one row for each record, if they were
        computed elsewhere. Otherwise a known text keeps its vectors, and nothing is encoded. Raise
        InputError if a record and a piece would share an id.
        """
        # Of several records with one id, the last wins.
        positions = {record[0].owner: position for position, record in enumerate(records)}
        incoming = [entry for position in positions.values() for entry in records[position]]
        entries = {entry.id: entry for entry in incoming}
        given: dict[str, Vectors] = {}
        if vectors is not None:
            given = {records[at][0].id: vectors[[at]] for at in positions.values()}
        with self.writes.snapshot() as database:
            stored = database.entries_of([*positions, *entries])
            known = database.vectors_by_digest([entry.digest for entry in entries.values()])
        dropped = {entry.owner for entry in stored.values() if entry.owner in self.dropped}
        _check_owners(incoming, stored.values(), {*positions, *dropped})

        def is_same(entry: Entry) -> bool:
            """Return whether a stored entry equals the incoming one, as do any given vectors."""
            if entries.get(entry.id) != entry:
                return False
            if entry.id not in given:
                return True
            return np.array_equal(given[entry.id], known.get(entry.digest, ()))

        same = {entry.id for entry in stored.values() if is_same(entry)}
        # A document is written whole, as `find` derives its lines from all its pieces.
        changed = {
            entry.owner for entry in (*stored.values(), *entries.values()) if entry.id not in same
        }
        kept = {name for name in same if entries[name].owner not in changed}
        old = {row: entry for row, entry in stored.items() if entry.id not in kept}
        new = [entry for entry in entries.values() if entry.id not in kept]
        if old or new:
            new_vectors = [given.get(entry.id, known.get(entry.digest)) for entry in new]
            self.writes.replace(old, new, new_vectors)
        replaced = sum(entry.id in entries for entry in old.values())
        self.changes.added += len(new) - replaced
        self.changes.replaced += replaced - len(same - kept)
        self.changes.removed += len(old) - replaced
        self.changes.unchanged += len(same)

    def delete(self, ids: Sequence[str]) -> None:
        """Delete the passages that have one of these ids or were split from one."""
        for batch in batches(ids, _IDS_AT_ONCE):
            with self.writes.snapshot() as database:
                entries = database.entries_of(batch)
            if entries:
                self.writes.replace(entries, [], [])
            self.changes.removed += len(entries)


def _check_owners(new: Sequence[Entry], stored: Iterable[Entry], replaced: Container[str]) -> None:
    """Raise InputError if a record and a document's piece would share an id, such as `faq#2`.

    Stored entries whose owner is in `replaced` are about to go, and do not count.
    """
    owners: dict[str, str] = {}
    staying = [entry for entry in stored if entry.owner not in replaced]
    for entry in [*staying, *new]:
        for name in (entry.id, entry.owner):
            other = owners.setdefault(name, entry.owner)
            if other != entry.owner:
                raise InputError(
                    f"The id {name!r} is both a record's and that of a piece of the document "
                    f"{min(other, entry.owner)!r}. Give one of them another id."
                )


_Item = TypeVar("_Item")


def batches(
    items: Iterable[_Item], size: int, weight: Callable[[_Item], int] = lambda _: 1
) -> Iterator[list[_Item]]:
    """Yield the items in lists. A list ends as soon as its items' weights add up to `size`."""
    batch: list[_Item] = []
    total = 0
    for item in items:
        batch.append(item)
        total += weight(item)
        if total >= size:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch
