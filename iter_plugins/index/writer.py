"""Changing an index folder, one writer at a time and one whole batch at a time."""

from __future__ import annotations

import filecmp
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock, Timeout

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.passages import well_formed
from iter_plugins.encoders.base import Vectors
from iter_plugins.index.database import Database
from iter_plugins.index.schema import Entry
from iter_plugins.ingest.records import Skipped
from iter_plugins.system.files import DATABASE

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
    """The files and records that `add_files` left out."""


class Writer:
    def __init__(self, database: Database, encode: Callable[[Sequence[str]], Vectors]) -> None:
        from iter_plugins.index.lexical import LexicalIndex

        self.database = database
        self.changes = Changes()
        self._encode = encode
        self._refreshed = time.monotonic()
        with database.transaction():
            self._lexical = LexicalIndex(
                database.path.parent / "lexical", database.settings()["id"]
            )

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
        _check_owners([e for n in last.values() for e in records[n]], stored.values(), last)
        kept = {
            entry.id
            for entry in stored.values()
            if entries.get(entry.id) == entry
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

    def prune(self, roots: Sequence[Path], present: Container[str], spared: Set[str]) -> None:
        """Remove what came from under these paths, but no spared one, and is gone."""
        folders = [root.resolve() for root in roots]

        @cache
        def is_ours(origin: str) -> bool:
            places = [Path(origin), *Path(origin).parents]
            return any(f in places for f in folders) and spared.isdisjoint(map(str, places))

        with self.database.transaction():
            gone = {
                i for i, origin in self.database.origins() if is_ours(origin) and i not in present
            }
        self.delete(sorted(gone))

    def is_anothers(self, tags: Mapping[str, Any], name: str, origin: Path) -> bool:
        """Whether an id belongs to another file. One that has moved here is the same file."""
        with self.database.transaction():
            entry = self.database.first_entry(name)
        if entry is None or entry.origin in (None, well_formed(str(origin))):
            return False
        stored, other = entry.passage.metadata, Path(str(entry.origin))
        if any(stored.get(key, value) != value for key, value in tags.items()):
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
