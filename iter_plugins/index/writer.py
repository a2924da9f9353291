"""Changing an index folder, one writer at a time and one whole batch at a time."""

from __future__ import annotations

import filecmp
import json
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock, Timeout

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.filters import tenant_of
from iter_plugins.core.passages import Passage, as_id, well_formed
from iter_plugins.encoders.base import Vectors
from iter_plugins.index.database import Database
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
            settings, self._analyzer = database.settings(), database.analyzer()
        self._lexical = LexicalIndex(database.path.parent / "lexical", settings["id"])
        self.tenant_field: str | None = settings.get("tenant_field")
        self.tags: Mapping[str, Any] = {}
        """The metadata that the caller gives to all of this import."""
        self.crossed = set[str]()
        """The tags in which a replaced or pruned passage differed, if no tenant field is set."""
        self._claimed: dict[str, list[str]] = {}

    def claim(self, passage: Passage) -> Passage:
        """An id that another tenant has gets this one's name behind it, and then keeps that."""
        if not self.tenant_field:
            return passage
        own = tenant_of(passage.metadata, self.tenant_field)
        name, ending = passage.id, f"~{'+'.join(own)}"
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
        _check_owners([e for n in last.values() for e in records[n]], stored.values(), last)
        kept = {
            entry.id
            for row, entry in stored.items()
            if entries.get(entry.id) == entry
            and terms[row] == term_sequence(entry.passage, self._analyzer)  # of an older release
            and (entry.id not in given or np.array_equal(given[entry.id], known[entry.digest]))
        }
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
        for entry in old.values():
            self._note_crossing(entry.metadata)
        replaced = sum(entry.id in entries for entry in old.values())
        self.changes.added += len(new) - replaced
        self.changes.replaced += replaced
        self.changes.removed += len(old) - replaced
        self.changes.unchanged += len(kept)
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

    def keep_notes(self, roots: Sequence[Path], notes: Sequence[Note]) -> None:
        tenant = json.dumps(tenant_of(self.tags, self.tenant_field))
        with self.database.transaction(write=True):
            self.database.replace_notes(lying_under(roots), notes, tenant)

    def prune(self, roots: Sequence[Path], present: Container[str], spared: Set[str]) -> None:
        """Remove what came from under these paths, but no spared one, and is gone."""
        is_ours, gone, own = (
            lying_under(roots, spared),
            set[str](),
            tenant_of(self.tags, self.tenant_field),
        )
        with self.database.transaction():
            for name, origin, metadata in self.database.origins():
                if not is_ours(origin) or name in self._claimed or name in present:
                    continue
                if (
                    not self.tenant_field
                    or tenant_of(json.loads(metadata), self.tenant_field) == own
                ):
                    gone.add(name)
                    self._note_crossing(metadata)
        self.delete(sorted(gone))

    def _note_crossing(self, metadata: str) -> None:
        if self.tags and not self.tenant_field:
            stored = json.loads(metadata)
            self.crossed.update(key for key, tag in self.tags.items() if stored.get(key) != tag)

    def is_anothers(self, name: str, origin: Path) -> bool:
        """Whether an id belongs to another file. One that has moved here is the same file."""
        with self.database.transaction():
            entry = self.database.first_entry(name)
        if entry is None or entry.origin in (None, well_formed(str(origin))):
            return False
        stored, other = entry.passage.metadata, Path(str(entry.origin))
        if any(stored.get(key, value) != value for key, value in self.tags.items()):
            return True
        return other.is_file() and not filecmp.cmp(other, origin, shallow=False)

    def finish(self, device: str | None) -> None:
        from iter_plugins.index.dense import DenseIndex

        self._refresh_lexical()
        with self.database.transaction(write=True):
            self.database.prepare_for_filters()
        folder = self.database.path.parent
        with self.database.transaction(), updating(folder):
            dense = DenseIndex(folder, self.database.settings(), device)
            if dense.save_is_due(self.database):
                dense.update(self.database)
                dense.save()

    def _refresh_lexical(self) -> None:
        with self.database.transaction(), updating(self.database.path.parent):
            self._lexical.update(self.database)
        self._refreshed = time.monotonic()


def lying_under(roots: Sequence[Path], spared: Set[str] = frozenset()) -> Callable[[str], bool]:
    folders = [root.resolve() for root in roots]

    @cache
    def is_under(origin: str) -> bool:
        places = [Path(origin), *Path(origin).parents]
        return any(f in places for f in folders) and spared.isdisjoint(map(str, places))

    return is_under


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
