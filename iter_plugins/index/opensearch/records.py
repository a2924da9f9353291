"""Reading one state of an index on a cluster, by id, by origin and by filter."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np

from iter_plugins.core.errors import StorageError
from iter_plugins.core.filters import Filter, Scalar, field_values
from iter_plugins.core.passages import Passage
from iter_plugins.core.places import fields_of
from iter_plugins.encoders.base import Vectors
from iter_plugins.index.entries import Entry, Rows, Stored
from iter_plugins.index.opensearch.client import Client, Json
from iter_plugins.index.opensearch.documents import ENTRY_FIELDS, entry_of, vectors_of
from iter_plugins.index.opensearch.fields import LONG_TEXT, among, every, prefix_of, query_of
from iter_plugins.index.opensearch.state import State, read_state
from iter_plugins.index.writer import batches
from iter_plugins.ingest.records import Note, StoredFile
from iter_plugins.system.processes import lazy

_Result = TypeVar("_Result")
_MOST_ATTEMPTS = 20
_IDS_AT_ONCE = 20_000
_NEIGHBOURS_AT_ONCE = 64
IS_ENCODED = {"term": {"is_encoded": True}}
IS_UNENCODED = {"term": {"is_encoded": False}}


class ClusterRecords:
    """Implements `Records`."""

    def __init__(self, client: Client, state: State, *, is_writer: bool = False) -> None:
        self.client = client
        self.state = state
        self.passages_read: dict[int, Passage] = {}
        """Those of a scan, which stay at hand whatever is written meanwhile."""
        self._is_writer = is_writer
        self._expected: dict[str, Entry | None] = {}

    def steadily(self, read: Callable[[], _Result]) -> _Result:
        """Return `read()`, and call it again if a writer has purged this state meanwhile.

        `self.state` then moves on to the latest. Raises StorageError if that happens too often.
        """
        for _ in range(_MOST_ATTEMPTS):
            before = self.state  # an inner call may move it on
            result = read()
            latest = self.state if self._is_writer else read_state(self.client)[0]
            if latest.purged <= before.committed:
                return result
            self.state = latest
        raise StorageError(
            f"{self.client.address.text} changes faster than this can be read. Narrow the "
            "request, or write in larger batches."
        )

    def within(self, *queries: Json) -> Json:
        """Return the query for this state's passages that meet all the queries."""
        return every(self.state.visible, *queries)

    def allowed(self, rule: Filter | None) -> Json:
        """Return the query for this state's passages within the filter.

        For ranges, globs and excluded sections, it may first read a field's values from the
        cluster.
        """
        return self.within() if rule is None else self.within(query_of(rule, self.values_of))

    def sources(self, query: Json, fields: Sequence[str]) -> list[Json]:
        """Return these fields of all this state's passages that the query finds, in row order."""

        def read() -> list[Json]:
            hits = self.client.hits(self.client.passages, self.within(query), fields)
            return [hit["_source"] for hit in hits]

        return self.steadily(read)

    def first(self, query: Json, fields: Sequence[str], count: int, order: Any) -> list[Json]:
        """Return these fields of the first `count` of this state's matches, sorted by `order`."""

        def read() -> list[Json]:
            body = {"query": self.within(query), "_source": fields, "size": count, "sort": order}
            hits = self.client.search(self.client.passages, body)["hits"]["hits"]
            return [hit["_source"] for hit in hits]

        return self.steadily(read)

    def count_of(self, query: Json) -> int:
        """Return how many of this state's passages the query finds."""
        return self.steadily(lambda: self.client.counts([self.within(query)]))[0]

    def distinct(self, field: str, *queries: Json, prefix: str = "") -> list[str]:
        """Return a keyword field's values that start with the prefix, in the queries' passages."""

        def read() -> list[str]:
            query = self.within({"prefix": {field: prefix}}, *queries)
            return [bucket["key"][field] for bucket in self.client.buckets(query, [field], prefix)]

        return self.steadily(read)

    def values_of(self, field: str, kind: str) -> list[Scalar]:
        """Return a metadata field's distinct texts of one kind, whatever the filter.

        For `LONG_TEXT` it gives all the field's texts in passages with a long one, with repeats.
        """
        prefix = prefix_of(field, kind)
        if kind != LONG_TEXT:
            return [found[len(prefix) + 1 :] for found in self.distinct("values", prefix=prefix)]
        holders = self._entries({"prefix": {"values": prefix}}).values()
        pairs = (pair for entry in holders for pair in field_values(fields_of(entry.passage)))
        return [value for name, value in pairs if name == field and isinstance(value, str)]

    def tally(self, field: str, query: Json) -> list[tuple[Scalar, int]]:
        """Return what `Backend.tally` does, for the passages that the query finds.

        OpenSearch only estimates distinct counts, so the documents of pieces are paged through.
        """
        prefix = prefix_of(field)

        def buckets(fields: list[str], *, is_record: bool) -> Iterator[Json]:
            holders = [query, {"prefix": {"shown": prefix}}, {"term": {"is_record": is_record}}]
            return self.client.buckets(self.within(*holders), fields, prefix)

        def read() -> Counter[str]:
            counts = Counter(
                b["key"]["shown"] for b in buckets(["shown", "owner"], is_record=False)
            )
            for bucket in buckets(["shown"], is_record=True):
                counts[bucket["key"]["shown"]] += bucket["doc_count"]
            return counts

        tally = [(json.loads(key[len(prefix) :]), n) for key, n in self.steadily(read).items()]
        return sorted(tally, key=lambda pair: (-pair[1], isinstance(pair[0], str), pair[0]))

    def settings(self) -> dict[str, Any]:
        return self.state.settings

    def count(self) -> int:
        return self.state.passages

    def unencoded_count(self) -> int:
        return self.count_of(IS_UNENCODED)

    def passage(self, passage_id: str) -> Passage | None:
        found = self._entries({"term": {"id": passage_id}})
        return next((entry.passage for entry in found.values()), None)

    def passages_at(self, rows: Sequence[int]) -> dict[int, Passage]:
        found = {row: self.passages_read[row] for row in rows if row in self.passages_read}
        if missing := set(rows) - found.keys():
            found |= {row: e.passage for row, e in self._entries(among("row", missing)).items()}
        return found

    def pieces(self, document: str) -> list[Passage]:
        return [entry.passage for entry in self._entries({"term": {"document": document}}).values()]

    def piece_count(self, document: str) -> int:
        return self.count_of({"term": {"document": document}})

    def beside(self, passage_id: str, step: int, most: int) -> Iterator[Entry]:
        sign, order = ("gt", "asc") if step > 0 else ("lt", "desc")
        page = self.sources({"term": {"id": passage_id}}, ENTRY_FIELDS)
        while page:
            yield from (entry_of(source, self.client.address) for source in page)
            most -= len(page)
            further = {"range": {"row": {sign: page[-1]["row"]}}}
            page = self.first(further, ENTRY_FIELDS, min(most, _NEIGHBOURS_AT_ONCE), {"row": order})

    def expect(self, ids: Iterable[str]) -> None:
        """Fetch the entries of these ids in batches, and keep them for `first_entry`."""
        for batch in batches(ids, _IDS_AT_ONCE):
            self._expected |= dict.fromkeys(batch)
            for entry in self.entries_of(batch).values():
                self._expected |= {entry.id: entry, entry.owner: entry}

    def first_entry(self, record_id: str) -> Entry | None:
        """Return the entry with this id, or any piece of the document with this id, or None."""
        if record_id in self._expected:
            return self._expected[record_id]
        found = self.first(_named([record_id]), ENTRY_FIELDS, 1, "row")
        return entry_of(found[0], self.client.address) if found else None

    def entries_of(self, ids: Sequence[str]) -> dict[int, Entry]:
        return self._entries(_named(ids))

    def ids_like_pieces_of(self, document: str) -> list[str]:
        owners = self._owners_with_hash
        start = f"{document}#"
        following = map(owners.__getitem__, range(bisect_left(owners, start), len(owners)))
        return list(takewhile(lambda owner: owner.startswith(start), following))

    @lazy
    def _owners_with_hash(self) -> list[str]:
        """The sorted ids of the records and documents that have a # in their id."""
        return sorted(self.distinct("owner", {"term": {"has_hash": True}}))

    def given_ids(self) -> dict[str, str]:
        found = self.sources({"exists": {"field": "given_id"}}, ["owner", "given_id"])
        return {source["owner"]: source["given_id"] for source in found}

    def origins(self) -> list[str]:
        """Return the paths of this machine's files, lest an import take another's for gone."""
        address = self.client.address
        stored = self.distinct("origin", prefix=address.stored_origin(""))
        return list(map(address.local_origin, stored))

    def records_from(self, origin: str) -> list[Stored]:
        query = {"term": {"origin": self.client.address.stored_origin(origin)}}
        found = self.sources(query, ["owner", "given_id", "metadata"])
        counts = Counter(source["owner"] for source in found)
        firsts = {source["owner"]: source for source in reversed(found)}
        return [
            Stored(key, firsts[key]["given_id"] or key, json.loads(firsts[key]["metadata"]), count)
            for key, count in counts.items()
        ]

    def files(self) -> list[StoredFile]:
        """Return the files that this machine has imported, once for each tenant."""
        return [StoredFile(*source["fields"]) for source in self.own_documents("file")]

    def notes(self) -> list[Note]:
        """Return the notes on this machine's files."""
        return [Note(*source["fields"]) for source in self.own_documents("note")]

    def own_documents(self, kind: str, *queries: Json) -> list[Json]:
        """Return this machine's documents of the kind "file" or "note" from the state's index.

        They are read as they are now, not as of this state.
        """
        ours = {"prefix": {"origin": self.client.address.stored_origin("")}}
        query = every({"term": {"kind": kind}}, ours, *queries)
        return [hit["_source"] for hit in self.client.hits(self.client.state, query, True, "key")]

    def field_names(self) -> list[str]:
        return self.distinct("names_of_fields")

    def vectors_by_digest(self, digests: Sequence[str]) -> dict[str, Vectors]:
        found = self.sources(every(among("digest", digests), IS_ENCODED), ["digest", "vectors"])
        return {source["digest"]: self.vectors_in(source) for source in found}

    def first_encoded(self) -> tuple[Passage, Vectors] | None:
        for source in self.first(IS_ENCODED, [*ENTRY_FIELDS, "vectors"], 1, "row"):
            return entry_of(source, self.client.address).passage, self.vectors_in(source)[0]
        return None

    def vectors(self, rows: Sequence[int]) -> tuple[Rows, Vectors]:
        found = self.sources(among("row", rows), ["row", "vectors"])
        matrices = list(map(self.vectors_in, found))
        own_rows = np.array([source["row"] for source in found], np.int64)
        stacked = np.concatenate([self.vectors_in({}), *matrices])
        return own_rows.repeat(list(map(len, matrices))), stacked

    def vectors_in(self, source: Json) -> Vectors:
        """Return the vectors in a hit's `_source`: a row for each window, or none."""
        return vectors_of(source, self.state.settings["dimension"])

    def _entries(self, query: Json) -> dict[int, Entry]:
        """Return the entries of this state that the query finds, by row and in that order."""
        found = self.sources(query, ENTRY_FIELDS)
        return {source["row"]: entry_of(source, self.client.address) for source in found}


def _named(ids: Sequence[str]) -> Json:
    """Return the query for the passages that have one of these ids or were split from one."""
    return {"bool": {"should": [among("id", ids), among("document", ids)]}}
