"""An index on an OpenSearch cluster, as a `Backend`."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from iter_plugins.core.errors import StorageError
from iter_plugins.core.filters import Filter, Scalar
from iter_plugins.encoders.base import Vectors
from iter_plugins.index.backend import Match, Query
from iter_plugins.index.entries import Entry, Listing
from iter_plugins.index.opensearch import searching
from iter_plugins.index.opensearch.address import Address
from iter_plugins.index.opensearch.client import Client, Json, RefusedError
from iter_plugins.index.opensearch.documents import (
    ANALYSIS,
    ENTRY_FIELDS,
    STATE_MAPPING,
    entry_of,
    mapping_for,
    vector_fields,
)
from iter_plugins.index.opensearch.fields import DATE, LONG_TEXT, TEXT, any_of, every, prefix_of
from iter_plugins.index.opensearch.records import IS_ENCODED, IS_UNENCODED, ClusterRecords
from iter_plugins.index.opensearch.scans import ClusterScan
from iter_plugins.index.opensearch.state import State, read_state, write_state
from iter_plugins.index.opensearch.writes import NOT_FOUND, ClusterWrites, update, writing
from iter_plugins.index.patterns import Pattern
from iter_plugins.system.caches import SharedCache
from iter_plugins.text.file_names import MOST_FILE_NAMES, FileNames
from iter_plugins.text.mentions import TermStatistics
from iter_plugins.text.words import Term, analyzer_for

_FILTERS_KEPT = 64
_VECTORS_FOR_THE_MEAN = 1_000
Connection = Mapping[str, Any] | None


class ClusterBackend:
    """Implements `Backend`."""

    folder: Path | None = None

    def __init__(self, address: str, connection: Connection) -> None:
        """Connect, and read the index's state. Raises RefusedError if there is no index."""
        self._connection = connection
        self._client = Client(Address.of(address), connection)
        self._latest, _ = read_state(self._client)
        self.location: Path | str = self._client.address.text
        self.settings = self._latest.settings
        self.analyzer = analyzer_for(self.settings["language"])
        self.proposes_by_vector: bool = self.settings["has_knn"]
        self._counts = SharedCache[searching.Counts](_FILTERS_KEPT)
        self._file_names = SharedCache[FileNames](_FILTERS_KEPT)
        self._mean: tuple[int, Vectors] | None = None
        """With the number of vectors that it is made of."""

    def is_replaced(self) -> bool:
        """Return whether the state that was last read is another index's. Nothing is sent."""
        return bool(self._latest.settings["id"] != self.settings["id"])

    def reopened(self) -> ClusterBackend:
        return ClusterBackend(str(self.location), self._connection)

    def close(self) -> None:
        self._client.close()

    def discard(self) -> None:
        """Delete the passages' index and the state's from the cluster."""
        self._client.request("DELETE", f"/{self._client.state},{self._client.passages}")

    def size(self) -> int:
        """Return the bytes that the passages' index takes, without replicas."""
        figures = self._client.request("GET", f"/{self._client.passages}/_stats/store")
        return int(figures["_all"]["primaries"]["store"]["size_in_bytes"])

    def snapshot(self) -> AbstractContextManager[ClusterRecords]:
        """Return a context manager for the latest state, which moves on if a writer purges it."""
        return nullcontext(self._records())

    def writing(self, wait: float) -> AbstractContextManager[ClusterWrites]:
        return writing(self._client, self.settings["id"], wait)

    def fill_vectors(
        self, most: int, encode: Callable[[Sequence[Entry]], Sequence[Vectors]]
    ) -> int:
        """Encode up to `most` passages that lack vectors, store those, and return how many.

        It takes no turn to write, and starts at a random row, so that machines can share the work.
        """
        records = self._records()
        further = {
            "range": {"row": {"gte": random.SystemRandom().randint(0, records.state.last_row)}}
        }
        sources = records.first(every(IS_UNENCODED, further), ENTRY_FIELDS, most, "row")
        if len(sources) < most:
            sources = records.first(IS_UNENCODED, ENTRY_FIELDS, most, "row")
        entries = [entry_of(source, self._client.address) for source in sources]
        changes = (
            update(source["row"], {"doc": vector_fields(own, has_knn=self.proposes_by_vector)})
            for source, own in zip(sources, encode(entries) if entries else [], strict=True)
        )
        self._client.bulk(self._client.passages, changes, harmless=[NOT_FOUND])
        return len(entries)

    def search(self, query: Query, limit: int) -> list[Match]:
        records = self._records()
        return records.steadily(lambda: searching.search(records, query, limit))

    def named(self, names: Iterable[int], query: Query, limit: int, known: Set[int]) -> list[Match]:
        telling = self._counts_within(query.rule).telling(names)
        records = ClusterRecords(self._client, self._latest)
        return records.steadily(lambda: searching.named(records, telling, query, limit, known))

    def mean_vector(self) -> Vectors:
        """Return the mean of a sample's first vectors, or zeros if no passage is encoded.

        Until the sample is full, it is drawn again whenever the number of encoded passages changes.
        """
        if self._mean is None or self._mean[0] < _VECTORS_FOR_THE_MEAN:
            records = ClusterRecords(self._client, self._latest)
            if self._mean is None or self._mean[0] != records.count_of(IS_ENCODED):
                sources = records.first(IS_ENCODED, ["vectors"], _VECTORS_FOR_THE_MEAN, "digest")
                total = np.zeros(self.settings["dimension"], np.float32)
                for source in sources:
                    total += records.vectors_in(source)[0]
                total /= max(len(sources), 1)
                self._mean = (len(sources), total)
        return self._mean[1]

    def statistics(self, rule: Filter | None) -> TermStatistics:
        """Return the statistics for BM25 in the state that was last read.

        Names and `own_rarity` are within the filter, and the rest is of the whole index.
        """
        state = self._latest
        counts = self._counts_within(rule)
        return TermStatistics(
            state.passages,
            state.terms / max(state.passages, 1),
            self._counts_within(None).rarities,
            counts.bearers,
            counts.known,
            counts.own_rarity,
        )

    def lacking(self, terms: Sequence[Term], rule: Filter | None) -> set[Term]:
        records = self._records()

        def holders() -> list[int]:
            allowed = records.allowed(rule)
            return self._client.counts(every(allowed, {"term": {"words": str(t)}}) for t in terms)

        counts = records.steadily(holders)
        return {term for term, count in zip(terms, counts, strict=True) if not count}

    def scan(self, pattern: Pattern, rule: Filter | None) -> AbstractContextManager[ClusterScan]:
        """Fetch the sections that may match, and return a context manager for their scan.

        Raises InputError if they have more than `MOST_SCANNED` passages.
        """
        return nullcontext(ClusterScan.of(self._records(), pattern, rule))

    def prepare_for_scans(self) -> None:
        """Do nothing, as each scan fetches its own text."""

    def listing(self, rule: Filter | None) -> list[Listing]:
        records = self._records()
        fields = ["row", "id", "owner", "origin", "title", "characters"]
        sources = records.steadily(lambda: records.sources(records.allowed(rule), fields))
        for source in sources:
            if source["origin"]:
                source["origin"] = self._client.address.local_origin(source["origin"])
        return [Listing(*(source[name] for name in fields)) for source in sources]

    def file_names(self, rule: Filter | None) -> FileNames:
        """Return the file names in `source` within the filter, or none if there are too many."""

        def read() -> FileNames:
            allowed = ClusterRecords(self._client, self._latest).allowed(rule)
            paths: list[str] = []
            for prefix in (prefix_of("source", kind) for kind in (DATE, TEXT)):
                query = every(allowed, {"prefix": {"values": prefix}})
                buckets = islice(
                    self._client.buckets(query, ["values"], prefix), MOST_FILE_NAMES + 1
                )
                paths += (bucket["key"]["values"][len(prefix) + 1 :] for bucket in buckets)
            return FileNames(paths if len(paths) <= MOST_FILE_NAMES else [])

        return self._file_names.get((rule, self._latest.committed), read)

    def has_match(self, rule: Filter | None) -> bool:
        records = self._records()
        return records.steadily(lambda: self._client.counts([records.allowed(rule)])) != [0]

    def document_count(self, rule: Filter | None) -> int:
        records = self._records()

        def count() -> int:
            allowed = records.allowed(rule)
            unsplit = records.count_of(every(allowed, {"term": {"is_record": True}}))
            return unsplit + len(records.distinct("document", allowed))

        return records.steadily(count)

    def tally(self, field: str, rule: Filter | None) -> list[tuple[Scalar, int]]:
        records = self._records()
        return records.steadily(lambda: records.tally(field, records.allowed(rule)))

    def has_unusual_text(self, key: str) -> bool:
        """Return whether any passage has text under this key that is not an ISO date."""
        unusual = any_of({"prefix": {"values": prefix_of(key, kind)}} for kind in (TEXT, LONG_TEXT))
        return self._records().count_of(unusual) > 0

    def mixed_piece(self, rule: Filter) -> str | None:
        records = self._records()

        def read() -> str | None:
            query = every(records.allowed(rule), {"term": {"is_mixed": True}})
            return next((source["id"] for source in records.first(query, ["id"], 1, "row")), None)

        return records.steadily(read)

    def _records(self) -> ClusterRecords:
        """Read the latest state from the cluster, remember it, and return its records."""
        self._latest, _ = read_state(self._client)
        return ClusterRecords(self._client, self._latest)

    def _counts_within(self, rule: Filter | None) -> searching.Counts:
        """Return the cached `Counts` for the filter, in the state that was last read."""
        records = ClusterRecords(self._client, self._latest)
        key = (rule, records.state.committed)
        return self._counts.get(key, lambda: searching.Counts(records, rule))


def has_index(address: str, connection: Connection) -> bool:
    """Return whether the address has an index's state. Any error but a 404 is raised."""
    try:
        read_state(Client(Address.of(address), connection))
    except RefusedError as error:
        if error.status != NOT_FOUND:
            raise
        return False
    return True


def has_knn_plugin(address: str, connection: Connection) -> bool:
    """Return whether every node that answers has the k-NN plugin."""
    nodes = Client(Address.of(address), connection).request("GET", "/_nodes/plugins")["nodes"]
    return all(
        any(plugin["name"] == "opensearch-knn" for plugin in node["plugins"])
        for node in nodes.values()
    )


def create_index(address: str, settings: dict[str, Any], connection: Connection) -> None:
    """Create the passages' index and the state's. Raises StorageError if the name is taken.

    The state is written last, so a half-made index cannot be opened. It is not cleaned up.
    """
    has_knn = has_knn_plugin(address, connection)
    client = Client(Address.of(address), connection)
    replicas = client.address.replicas
    copies: Json = {"auto_expand_replicas": "0-1"}
    if replicas is not None:
        copies = {"number_of_replicas": replicas}
    own: Json = {"analysis": ANALYSIS, "number_of_shards": client.address.shards or 1}
    if has_knn:
        own["knn"] = True
    mapping = mapping_for(settings["dimension"] if has_knn else None)
    try:
        client.request(
            "PUT", f"/{client.passages}", {"settings": copies | own, "mappings": mapping}
        )
    except RefusedError as error:
        if "already_exists" not in str(error):
            raise
        raise StorageError(
            f"The cluster already has an index named {client.passages}. Choose another name or, "
            "if it is left from a creation that failed, delete it."
        ) from None
    state_index = {"settings": copies | {"number_of_shards": 1}, "mappings": STATE_MAPPING}
    client.request("PUT", f"/{client.state}", state_index)
    write_state(client, State(settings | {"has_knn": has_knn}), {"op_type": "create"})
