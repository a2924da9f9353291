"""Changing an index folder, one writer at a time and one whole batch at a time."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock, Timeout

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.filters import tenant_of
from iter_plugins.core.passages import Passage, as_id
from iter_plugins.encoders.base import Vectors
from iter_plugins.index.database import Database
from iter_plugins.index.identity import lying_under, tenant_ending
from iter_plugins.index.lines import save_lines
from iter_plugins.index.schema import Entry
from iter_plugins.ingest.records import Note, Skipped
from iter_plugins.system.files import DATABASE
from iter_plugins.text.mentions import term_sequence

_REFRESH_SECONDS = 30


@dataclass
class Changes:
    """What a write did, in passages."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    removed: int = 0
    encoded: int = 0
    gone: int = 0
    """The stored files that are no longer on disk, and that `prune=True` would remove."""
    skipped: list[Skipped] = field(default_factory=list)
    """The files and records that `add_files` did not take."""
    left_out: list[Skipped] = field(default_factory=list)
    """The parts of stored files that it did not take, such as a hidden sheet."""


class Writer:
    def __init__(self, database: Database, encode: Callable[[Sequence[str]], Vectors]) -> None:
        from iter_plugins.index.lexical import LexicalIndex

        self.database = database
        self.changes = Changes()
        self._encode = encode
        self._refreshed = time.monotonic()
        with database.transaction(write=True):
            database.prepare_for_writing()
            self._first_version = database.version()
            settings, self._analyzer = database.settings(), database.analyzer()
        self._lexical = LexicalIndex(database.path.parent / "lexical", settings["id"])
        self.tenant_field: str | None = settings.get("tenant_field")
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
        with self.database.transaction():
            entry = self.database.first_entry(name)
        return tenant_of(json.loads(entry.metadata), self.tenant_field) if entry else None

    def check(self, records: Sequence[Sequence[Entry]]) -> None:
        """Raise now what `put` would raise for any batch of these."""
        last = {record[0].owner: record for record in records}
        new = [entry for record in last.values() for entry in record]
        with self.database.transaction():
            stored = self.database.entries_of([*last, *(entry.id for entry in new)])
        _check_owners(new, stored.values(), last)

    def move(self, origins: Mapping[str, str]) -> None:
        """Give records, by id, the file that they are now in."""
        with self.database.transaction(write=True):
            for record_id, origin in origins.items():
                self.database.set_origin(record_id, origin)

    def put(self, records: Sequence[Sequence[Entry]], vectors: Vectors | None = None) -> None:
        """Store records, each a passage or all pieces of a document, in place of their namesakes.

        `vectors` has one row for each record, if they were computed elsewhere.
        """
        last = {record[0].owner: n for n, record in enumerate(records)}
        entries = {entry.id: entry for n in last.values() for entry in records[n]}
        given = {} if vectors is None else {records[n][0].id: vectors[n] for n in last.values()}
        with self.database.transaction():
            stored = self.database.entries_of([*last, *entries])
            known = self.database.vectors_by_digest([entry.digest for entry in entries.values()])
            terms = self.database.terms(list(stored))
        replaced_ids = {*last, *(e.owner for e in stored.values() if e.owner in self.dropped)}
        _check_owners([e for n in last.values() for e in records[n]], stored.values(), replaced_ids)
        same = {
            entry.id
            for row, entry in stored.items()
            if entries.get(entry.id) == entry
            and terms[row] == term_sequence(entry.passage, self._analyzer)  # of an older release
            and (entry.id not in given or np.array_equal(given[entry.id], known[entry.digest]))
        }
        # A document is written whole, as `find` derives its lines from all its pieces.
        changed = {e.owner for e in (*stored.values(), *entries.values()) if e.id not in same}
        kept = {name for name in same if entries[name].owner not in changed}
        old = {row: entry for row, entry in stored.items() if entry.id not in kept}
        new = [entry for entry in entries.values() if entry.id not in kept]
        texts = {
            entry.digest: entry.passage.indexed_text
            for entry in new
            if entry.digest not in known and entry.id not in given
        }
        if texts:
            known |= zip(texts, self._encode(list(texts.values())), strict=True)
        with self.database.transaction(write=True):
            self.database.remove(old)
            self.database.insert(new, np.array([given.get(e.id, known.get(e.digest)) for e in new]))
        replaced = sum(entry.id in entries for entry in old.values())
        self.changes.added += len(new) - replaced
        self.changes.replaced += replaced - len(same - kept)
        self.changes.removed += len(old) - replaced
        self.changes.unchanged += len(same)
        self.changes.encoded += len(texts)
        if time.monotonic() - self._refreshed > _REFRESH_SECONDS:
            self._refresh_lexical()

    def delete(self, ids: Sequence[str]) -> None:
        with self.database.transaction(write=True):
            entries = self.database.entries_of(ids)
            self.database.remove(entries)
        self.changes.removed += len(entries)

    def change_settings(self, **changed: Any) -> None:
        with self.database.transaction(write=True):
            self.database.save_settings(self.database.settings() | changed)

    def keep_notes(
        self, roots: Sequence[Path], notes: Sequence[Note], tags: Mapping[str, Any]
    ) -> None:
        tenant = json.dumps(tenant_of(tags, self.tenant_field))
        with self.database.transaction(write=True):
            self.database.replace_notes(lying_under(roots), notes, tenant)

    def finish(self, device: str | None) -> None:
        from iter_plugins.index.dense import DenseIndex

        self._refresh_lexical()
        with self.database.transaction(write=True):
            self.database.prepare_for_filters()
        folder = self.database.path.parent
        with self.database.transaction(), updating(folder):
            settings = self.database.settings()
            changed_rows = sum(self.database.version()) - sum(self._first_version)
            save_lines(self.database, settings["id"], changed_rows)
            dense = DenseIndex(folder, settings, device)
            if dense.save_is_due(self.database):
                dense.update(self.database)
                dense.save()

    def _refresh_lexical(self) -> None:
        with self.database.transaction(), updating(self.database.path.parent):
            self._lexical.update(self.database)
        self._refreshed = time.monotonic()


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


@contextmanager
def writing(
    folder: Path, encode: Callable[[Sequence[str]], Vectors], wait: float, device: str | None
) -> Iterator[Writer]:
    try:
        held = FileLock(folder / WRITE_LOCK).acquire(timeout=wait)
    except Timeout:
        raise StorageError(
            f"Another writer has been changing {folder} for the {wait:g} seconds that this one "
            "waited. Try again when it has finished; searching works meanwhile."
        ) from None
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error}. Check its permissions.") from None
    with held, closing(Database(folder / DATABASE)) as database:
        writer = Writer(database, encode)
        yield writer
        writer.finish(device)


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
