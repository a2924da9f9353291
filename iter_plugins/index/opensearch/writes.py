"""Changing an index on a cluster, one writer at a time and one whole batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from iter_plugins.core.errors import StorageError
from iter_plugins.core.passages import digest
from iter_plugins.encoders.base import Vectors
from iter_plugins.index.entries import Entry
from iter_plugins.index.opensearch.client import Client, Json
from iter_plugins.index.opensearch.documents import documents_of, mapping_for, vector_fields
from iter_plugins.index.opensearch.fields import among, any_of
from iter_plugins.index.opensearch.records import ClusterRecords
from iter_plugins.index.opensearch.state import Turn
from iter_plugins.ingest.records import Note, StoredFile
from iter_plugins.text.mentions import HEADER

# It adds to a list, so that a writer who has lost its turn cannot undo another's removal.
_MARK_REMOVED = "ctx._source.removed.add(params.number)"
NOT_FOUND = 404
_CONFLICT = 409
_ABANDONED_KEPT = 20
"""A lost writer's requests may still arrive, but not after so many later writers have failed."""
_UNMARK = "ctx._source.removed.removeAll(params.numbers)"


def update(row: int, change: Json) -> list[Json]:
    """Return the bulk action that changes a row. It retries, as an encoder may change it too."""
    return [{"update": {"_id": row, "retry_on_conflict": 10}}, change]


class ClusterWrites:
    """Implements `Writes`."""

    def __init__(self, client: Client, turn: Turn) -> None:
        self._client = client
        self._turn = turn

    def snapshot(self) -> AbstractContextManager[ClusterRecords]:
        return nullcontext(self._records)

    def replace(
        self, old: Mapping[int, Entry], new: Sequence[Entry], vectors: Sequence[Vectors | None]
    ) -> None:
        """Add the new entries and mark the old as removed, then commit both at once.

        The old entries' files lose their stamps first. Only `purge` deletes their passages.
        """
        before = self._turn.state
        number = before.reserved + 1
        last_row = before.last_row + len(new)
        self._turn.change(reserved=number, last_row=last_row, abandoned=before.never_committed)
        self._drop_stamps({entry.origin for entry in old.values() if entry.origin})

        documents = documents_of(new, before.last_row + 1, self._client.address)
        has_knn = before.settings["has_knn"]
        additions: Iterable[list[Json]] = (
            [
                {"create": {"_id": document["row"]}},
                document | vector_fields(own, has_knn=has_knn) | {"added": number},
            ]
            for document, own in zip(documents, vectors, strict=True)
        )
        # A request that arrives twice must not undo a later removal.
        self._client.bulk(self._client.passages, additions, harmless=[_CONFLICT])
        removal = {"script": {"source": _MARK_REMOVED, "params": {"number": number}}}
        self._client.bulk(self._client.passages, (update(row, removal) for row in old))

        self._turn.change(
            committed=number,
            passages=before.passages + len(new) - len(old),
            terms=before.terms + _term_count(new) - _term_count(old.values()),
        )

    def set_origins(self, origins: Mapping[str, str]) -> None:
        """Give each record's passages their new file, in place and without a commit."""
        if not origins:
            return
        self._turn.check()
        stored_origin = self._client.address.stored_origin
        changes = (
            update(source["row"], {"doc": {"origin": stored_origin(origins[source["owner"]])}})
            for source in self._records.sources(among("owner", origins), ["row", "owner"])
        )
        self._client.bulk(self._client.passages, changes)

    def replace_notes(
        self, is_old: Callable[[str], bool], new: Iterable[Note], tenant: str | None
    ) -> None:
        """Delete this machine's old notes for the tenant, or for all if None, then add the new."""
        self._turn.check()
        old = [
            [{"delete": {"_id": source["key"]}}]
            for source in self._records.own_documents("note")
            if tenant in (None, source["tenant"]) and is_old(Note(*source["fields"]).origin)
        ]
        self._client.bulk(self._client.state, old)
        notes = (self._stored("note", note, note.origin, tenant, note) for note in new)
        self._client.bulk(self._client.state, notes)

    def save_files(self, files: Sequence[StoredFile], dropped: Sequence[StoredFile]) -> None:
        self._turn.check()
        keys = [self._key("file", file.origin, file.tenant, None) for file in dropped]
        self._client.bulk(self._client.state, ([{"delete": {"_id": key}}] for key in keys))
        stored = (self._stored("file", file, file.origin, file.tenant) for file in files)
        self._client.bulk(self._client.state, stored)

    def change_settings(self, **changed: Any) -> None:
        """Store these settings, and keep the others. A dimension also maps the field for k-NN."""
        settings = self._turn.state.settings
        if settings["has_knn"] and changed.get("dimension"):
            mapping = mapping_for(changed["dimension"])
            self._client.request("PUT", f"/{self._client.passages}/_mapping", mapping)
        self._turn.change(settings=settings | changed)

    def purge(self) -> None:
        """Delete the passages that no longer count, or never did. Older states must be reread."""
        state = self._turn.state
        dead = any_of([state.did("removed"), among("added", state.abandoned)])
        rows = [hit["_id"] for hit in self._client.hits(self._client.passages, dead, False)]
        if rows:
            self._turn.change(purged=state.committed)
            self._client.bulk(self._client.passages, ([{"delete": {"_id": row}}] for row in rows))
        if forgotten := state.abandoned[:-_ABANDONED_KEPT]:
            self._forget(forgotten)

    def _forget(self, numbers: list[int]) -> None:
        """Take the marks of abandoned writes off, so that queries need not name those."""
        unmarking = {"script": {"source": _UNMARK, "params": {"numbers": numbers}}}
        marked = self._client.hits(self._client.passages, among("removed", numbers), False)
        self._client.bulk(self._client.passages, [update(hit["_id"], unmarking) for hit in marked])
        self._turn.change(abandoned=self._turn.state.abandoned[len(numbers) :])

    @property
    def _records(self) -> ClusterRecords:
        return ClusterRecords(self._client, self._turn.state, is_writer=True)

    def _drop_stamps(self, origins: set[str]) -> None:
        """Clear these files' stamps for all tenants, so that the next import reads them again.

        This is done before their passages go, in case of a crash.
        """
        if origins:
            theirs = among("origin", map(self._client.address.stored_origin, origins))
            changes = []
            for hit in self._client.hits(self._client.state, theirs, True, "key"):
                if hit["_source"]["kind"] == "file":
                    file = StoredFile(*hit["_source"]["fields"])._replace(stamp=None)
                    changes.append([{"update": {"_id": hit["_id"]}}, {"doc": {"fields": file}}])
            self._client.bulk(self._client.state, changes)

    def _key(self, kind: str, origin: str, tenant: str | None, detail: object) -> str:
        """Return the id of a file's or a note's document in the state's index."""
        return digest(kind, self._client.address.stored_origin(origin), tenant, detail)

    def _stored(
        self, kind: str, fields: object, origin: str, tenant: str | None, detail: object = None
    ) -> list[Json]:
        """Return the action that stores a file or a note. `detail` tells one file's apart."""
        key = self._key(kind, origin, tenant, detail)
        origin = self._client.address.stored_origin(origin)
        document = {"kind": kind, "key": key, "origin": origin, "tenant": tenant, "fields": fields}
        return [{"index": {"_id": key}}, document]


@contextmanager
def writing(client: Client, index_id: str, wait: float) -> Iterator[ClusterWrites]:
    """Hold the turn to write, after waiting up to `wait` seconds. Purge unless the block fails."""
    turn = Turn(client, wait)
    try:
        if turn.state.settings["id"] != index_id:
            raise StorageError(f"{client.address.text} is now another index. Open it again.")
        writes = ClusterWrites(client, turn)
        yield writes
        writes.purge()
    finally:
        turn.end()


def _term_count(entries: Iterable[Entry]) -> int:
    """Return the total length of the entries in terms."""
    return sum(len(entry.terms) // 4 - HEADER for entry in entries)
