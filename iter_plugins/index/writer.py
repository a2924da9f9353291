"""Changing an index folder, one writer at a time and one whole batch at a time."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

import numpy as np
from filelock import FileLock, Timeout

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.limits import MAX_PASSAGE_CHARS
from iter_plugins.core.passages import Passage, content_id, digest, well_formed
from iter_plugins.core.source import Vectors
from iter_plugins.index.reader import DATABASE, WRITE_LOCK, updating
from iter_plugins.index.store import Entry, Store

_REFRESH_SECONDS = 30


@dataclass
class Changes:
    """What a write did, in passages."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    removed: int = 0
    encoded: int = 0


def entry_of(passage: Passage, document: str | None = None, origin: str | None = None) -> Entry:
    if len(passage.titled_text) > MAX_PASSAGE_CHARS:
        raise InputError(
            f"The passage has {len(passage.titled_text):,} characters, and the limit is "
            f"{MAX_PASSAGE_CHARS:,}. Split it."
        )
    try:
        metadata = well_formed(json.dumps(passage.metadata, default=_plain, ensure_ascii=False))
        passage_id = passage.id or content_id(passage)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The metadata cannot be stored as JSON: {error}.") from None
    encoded = digest(passage.titled_text)
    return Entry(passage_id, document, origin, encoded, metadata, passage.title, passage.text)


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

    def finish(self) -> None:
        self._refresh_lexical()

    def _refresh_lexical(self) -> None:
        with self.store.transaction(), updating(self.store.path.parent):
            self._lexical.update(self.store)
        self._refreshed = time.monotonic()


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


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, PurePath | UUID | Decimal):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")
