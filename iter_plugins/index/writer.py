"""Changing an index folder, one writer at a time and one whole batch at a time."""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from iter_plugins.core.errors import StorageError
from iter_plugins.core.names import DATABASE
from iter_plugins.core.passages import Passage, digest
from iter_plugins.core.vectors import Vectors
from iter_plugins.index.reader import WRITE_LOCK, updating
from iter_plugins.index.store import Entry, Store
from iter_plugins.ingest.records import metadata_json

_REFRESH_SECONDS = 30


@dataclass
class Changes:
    """What a write did, in passages."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    removed: int = 0
    encoded: int = 0


class Writer:
    def __init__(self, store: Store, encode: Callable[[Sequence[str]], Vectors]) -> None:
        from iter_plugins.index.lexical import LexicalIndex

        self.store = store
        self.changes = Changes()
        self._encode = encode
        self._refreshed = time.monotonic()
        with store.transaction():
            self._lexical = LexicalIndex(store.path.parent / "lexical", store.settings()["id"])

    def put(self, records: Sequence[Sequence[Entry]], vectors: Vectors | None = None) -> None:
        """Store records, each a passage or all pieces of a document, in place of their namesakes.

        `vectors` has one row for each record, if they were computed elsewhere.
        """
        last = {record[0].document or record[0].id: n for n, record in enumerate(records)}
        entries = {entry.id: entry for n in last.values() for entry in records[n]}
        given = {} if vectors is None else {records[n][0].id: vectors[n] for n in last.values()}
        with self.store.transaction():
            stored = self.store.entries_of([*last, *entries])
            known = self.store.vectors_by_digest([entry.digest for entry in entries.values()])
        kept = {
            entry.id
            for entry in stored.values()
            if entries.get(entry.id) == entry
            and (entry.id not in given or np.array_equal(given[entry.id], known[entry.digest]))
        }
        old = {row: entry for row, entry in stored.items() if entry.id not in kept}
        new = [entry for entry in entries.values() if entry.id not in kept]
        texts = {
            entry.digest: Passage(title=entry.title, text=entry.text).titled_text
            for entry in new
            if entry.digest not in known and entry.id not in given
        }
        if texts:
            known |= zip(texts, self._encode(list(texts.values())), strict=True)
        with self.store.transaction(write=True):
            self.store.remove(old)
            self.store.insert(new, np.array([given.get(e.id, known.get(e.digest)) for e in new]))
        replaced = sum(entry.id in entries for entry in old.values())
        self.changes.added += len(new) - replaced
        self.changes.replaced += replaced
        self.changes.removed += len(old) - replaced
        self.changes.unchanged += len(kept)
        self.changes.encoded += len(texts)
        if time.monotonic() - self._refreshed > _REFRESH_SECONDS:
            self._refresh_lexical()

    def delete(self, ids: Sequence[str]) -> None:
        with self.store.transaction(write=True):
            entries = self.store.entries_of(ids)
            self.store.remove(entries)
        self.changes.removed += len(entries)

    def prune(self, roots: Sequence[Path], present: Container[str]) -> None:
        """Remove what came from under these paths and is not present any more."""
        folders = [root.resolve() for root in roots]
        is_ours = cache(lambda origin: any(Path(origin).is_relative_to(f) for f in folders))
        with self.store.transaction():
            gone = {i for i, origin in self.store.origins() if is_ours(origin) and i not in present}
        self.delete(sorted(gone))

    def finish(self) -> None:
        from iter_plugins.index.dense import DenseIndex

        self._refresh_lexical()
        folder = self.store.path.parent
        with self.store.transaction(), updating(folder):
            dense = DenseIndex(folder, self.store.settings())
            if dense.save_is_due(self.store):
                dense.update(self.store)
                dense.save()

    def _refresh_lexical(self) -> None:
        with self.store.transaction(), updating(self.store.path.parent):
            self._lexical.update(self.store)
        self._refreshed = time.monotonic()


def entry_of(passage: Passage, document: str | None = None, origin: str | None = None) -> Entry:
    encoded, metadata = digest(passage.titled_text), metadata_json(passage)
    return Entry(passage.id, document, origin, encoded, metadata, passage.title, passage.text)


@contextmanager
def writing(
    folder: Path, encode: Callable[[Sequence[str]], Vectors], wait: float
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
    with held, closing(Store(folder / DATABASE)) as store:
        writer = Writer(store, encode)
        yield writer
        writer.finish()
