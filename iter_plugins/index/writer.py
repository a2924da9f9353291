"""Storing records in place of their namesakes, without writing what has not changed."""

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


@dataclass
class Changes:
    """What a write did, in passages."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    removed: int = 0
    encoded: int = 0
    """The texts that were encoded before the call returned."""
    gone: int = 0
    """The stored files that are no longer on disk, and that `prune=True` would remove."""
    skipped: list[Skipped] = field(default_factory=list)
    """The files and records that `add_files` did not take."""
    left_out: list[Skipped] = field(default_factory=list)
    """The parts of stored files that it did not take, such as a hidden sheet."""


class Writer:
    def __init__(self, writes: Writes) -> None:
        self.writes = writes
        self.changes = Changes()
        with writes.snapshot() as records:
            self.tenant_field: str | None = records.settings().get("tenant_field")
        self.dropped: Set[str] = frozenset()
        """The ids that this import will delete, so that others may take them."""
        self._claimed: dict[str, list[str]] = {}

    def claim(self, passage: Passage) -> Passage:
        """An id that another tenant has gets this one's name behind it, and then keeps that."""
        if not self.tenant_field:
            return passage
        own = tenant_of(passage.metadata, self.tenant_field)
        name, ending = passage.id, tenant_ending(own)
        while self._holder(name) not in (None, own) or (
            self._holder(name) is None and self._holder(name + ending) == own
        ):
            name += ending
        self._claimed[name] = own
        return replace(passage, id=as_id(name))

    def _holder(self, name: str) -> list[str] | None:
        if name in self._claimed:
            return self._claimed[name]
        with self.writes.snapshot() as database:
            entry = database.first_entry(name)
        return tenant_of(json.loads(entry.metadata), self.tenant_field) if entry else None

    def check(self, records: Sequence[Sequence[Entry]]) -> None:
        """Raise now what `put` would raise for any batch of these."""
        last = {record[0].owner: record for record in records}
        new = [entry for record in last.values() for entry in record]
        with self.writes.snapshot() as database:
            stored = database.entries_of([*last, *(entry.id for entry in new)])
        _check_owners(new, stored.values(), last)

    def put(self, records: Sequence[Sequence[Entry]], vectors: Vectors | None = None) -> None:
        """Store records, each a passage or all pieces of a document, in place of their namesakes.

        `vectors` has one row for each record, if they were computed elsewhere.
        """
        last = {record[0].owner: n for n, record in enumerate(records)}
        entries = {entry.id: entry for n in last.values() for entry in records[n]}
        given = {} if vectors is None else {records[n][0].id: vectors[[n]] for n in last.values()}
        with self.writes.snapshot() as database:
            stored = database.entries_of([*last, *entries])
            known = database.vectors_by_digest([entry.digest for entry in entries.values()])
        replaced_ids = {*last, *(e.owner for e in stored.values() if e.owner in self.dropped)}
        _check_owners([e for n in last.values() for e in records[n]], stored.values(), replaced_ids)
        same = {
            entry.id
            for entry in stored.values()
            if entries.get(entry.id) == entry
            and (
                entry.id not in given
                or np.array_equal(given[entry.id], known.get(entry.digest, ()))
            )
        }
        # A document is written whole, as `find` derives its lines from all its pieces.
        changed = {e.owner for e in (*stored.values(), *entries.values()) if e.id not in same}
        kept = {name for name in same if entries[name].owner not in changed}
        old = {row: entry for row, entry in stored.items() if entry.id not in kept}
        new = [entry for entry in entries.values() if entry.id not in kept]
        if old or new:
            self.writes.replace(old, new, [given.get(e.id, known.get(e.digest)) for e in new])
        replaced = sum(entry.id in entries for entry in old.values())
        self.changes.added += len(new) - replaced
        self.changes.replaced += replaced - len(same - kept)
        self.changes.removed += len(old) - replaced
        self.changes.unchanged += len(same)

    def delete(self, ids: Sequence[str]) -> None:
        for batch in batches(ids, _IDS_AT_ONCE):
            with self.writes.snapshot() as database:
                entries = database.entries_of(batch)
            if entries:
                self.writes.replace(entries, [], [])
            self.changes.removed += len(entries)


def _check_owners(new: Sequence[Entry], stored: Iterable[Entry], replaced: Container[str]) -> None:
    """A piece is named `faq#2`, and so may a record be. Neither may replace the other."""
    owners: dict[str, str] = {}
    for entry in [*(one for one in stored if one.owner not in replaced), *new]:
        for name in (entry.id, entry.owner):
            if (other := owners.setdefault(name, entry.owner)) != entry.owner:
                raise InputError(
                    f"The id {name!r} is both a record's and that of a piece of the document "
                    f"{min(other, entry.owner)!r}. Give one of them another id."
                )


_Item = TypeVar("_Item")


def batches(
    items: Iterable[_Item], size: int, weight: Callable[[_Item], int] = lambda _: 1
) -> Iterator[list[_Item]]:
    """A batch ends as soon as its items weigh `size` together."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += weight(item)
        if total >= size:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
