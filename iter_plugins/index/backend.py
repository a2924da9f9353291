"""The protocols of a backend, which stores an index and searches it.

Code that uses them does not know the engine behind them. tests/index/test_backends.py is the
contract.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from iter_plugins.core.filters import Filter, Scalar
from iter_plugins.core.passages import Passage, PassageKey
from iter_plugins.encoders.base import Vectors
from iter_plugins.history.run import RunCache
from iter_plugins.index.entries import Entry, Listing, Rows, Stored
from iter_plugins.index.lines import LineSearch
from iter_plugins.index.patterns import Pattern
from iter_plugins.ingest.records import Note, StoredFile
from iter_plugins.text.file_names import FileNames
from iter_plugins.text.mentions import TermStatistics
from iter_plugins.text.words import Analyzer, Term


@dataclass(frozen=True)
class Query:
    """What a backend searches for: terms, vectors or both, within a filter."""

    terms: Mapping[Term, float] = field(default_factory=dict)
    """The terms to search for, each with its weight in BM25."""
    vectors: Sequence[Vectors] = ()
    """The query vectors. Each is searched separately."""
    rule: Filter | None = None
    """The filter that every match must pass."""
    withheld: Set[PassageKey] = frozenset()
    """Passages that do not count towards the limit. They come back only if they rank within it."""
    cache: RunCache = field(default_factory=dict)
    """Where the backend may keep look-ups for the length of the run."""


class Match(NamedTuple):
    """A passage that a backend found, with what is needed to score it."""

    passage: Passage
    row: int
    """The backend's number for the passage."""
    terms: bytes
    """The passage's term sequence, as `term_sequence` makes it."""
    vectors: Vectors
    """One vector for each window of its text. Empty until the passage is encoded."""
    word_score: float = 0.0
    """The engine's own BM25 score. 0 unless the search by terms found the passage."""


class Records(Protocol):
    """Reads one consistent state of the index, by id, by row and by origin."""

    def settings(self) -> dict[str, Any]:
        """Return the index's stored settings, such as its model and tenant field."""

    def count(self) -> int:
        """Return the number of passages."""

    def unencoded_count(self) -> int:
        """Return the number of passages that have no vector yet."""

    def passage(self, passage_id: str) -> Passage | None:
        """Return the passage with this id, or None. The id of a split document gives None."""

    def passages_at(self, rows: Sequence[int]) -> dict[int, Passage]:
        """Return the passages at these rows, by row. Rows that do not exist are left out."""

    def pieces(self, document: str) -> list[Passage]:
        """Return a split document's passages in order, or an empty list for any other id."""

    def piece_count(self, document: str) -> int:
        """Return the number of passages that a document was split into, or 0 if it was not."""

    def beside(self, passage_id: str, step: int, most: int) -> Iterator[Entry]:
        """Yield a passage's entry and then its neighbours' in the order of storage.

        A `step` of 1 goes to later passages, and -1 to earlier ones. At most `most` entries are
        yielded, including the passage's own.
        """

    def expect(self, ids: Iterable[str]) -> None:
        """Announce the ids that `first_entry` will get, so that a remote engine can batch them."""

    def first_entry(self, record_id: str) -> Entry | None:
        """Return the entry with this id, or a piece of the document with this id, or None.

        Its `terms` may be empty.
        """

    def entries_of(self, ids: Sequence[str]) -> dict[int, Entry]:
        """Return, by row, the entries that have one of these ids or were split from one."""

    def ids_like_pieces_of(self, document: str) -> list[str]:
        """Return the ids of other records that start like this document's pieces: `document#`."""

    def given_ids(self) -> dict[str, str]:
        """Return the original id of each record that was renamed, by its stored id."""

    def origins(self) -> list[str]:
        """Return the paths of the files that passages came from."""

    def records_from(self, origin: str) -> list[Stored]:
        """Return the records and documents that came from this file, for all tenants."""

    def files(self) -> list[StoredFile]:
        """Return the files that were imported, once for each tenant."""

    def notes(self) -> list[Note]:
        """Return the notes on what imports skipped or left out."""

    def field_names(self) -> list[str]:
        """Return the names of the metadata fields that passages have."""

    def vectors_by_digest(self, digests: Sequence[str]) -> dict[str, Vectors]:
        """Return the stored vectors of texts, by digest. Texts without any are left out."""

    def first_encoded(self) -> tuple[Passage, Vectors] | None:
        """Return any encoded passage with the vector of its first window, or None."""

    def vectors(self, rows: Sequence[int]) -> tuple[Rows, Vectors]:
        """Return two aligned arrays: the row of each vector, and the vectors of these rows.

        A row appears once for each of its windows, and not at all if it is not encoded.
        """


class Scan(Protocol):
    """A search for one pattern within a filter, on one state of the index."""

    @property
    def lines(self) -> LineSearch:
        """The search for the lines that match the pattern."""

    @property
    def records(self) -> Records:
        """The state of the index that is scanned."""

    def best(self, rows: Rows, query: Query, limit: int) -> list[int]:
        """Return the best `limit` of the rows: by the query's first vector, or else its terms."""

    def tally(self, field: str, rows: Rows) -> list[tuple[Scalar, int]]:
        """Return what `Backend.tally` does, counting only these rows."""


class Writes(Protocol):
    """Changes the index during one writer's turn.

    Each call is written whole or not at all, and can then be searched.
    """

    def snapshot(self) -> AbstractContextManager[Records]:
        """Return a context manager that reads the index, including this turn's writes."""

    def replace(
        self, old: Mapping[int, Entry], new: Sequence[Entry], vectors: Sequence[Vectors | None]
    ) -> None:
        """Remove the `old` entries, given by row, and add the `new` ones.

        `vectors` has each new entry's vectors, or None if it is to be encoded later. The files of
        the old entries lose their stamps, so that the next import reads them again.
        """

    def set_origins(self, origins: Mapping[str, str]) -> None:
        """Record that records have moved. `origins` maps a record's id to its new file."""

    def replace_notes(
        self, is_old: Callable[[str], bool], new: Iterable[Note], tenant: str | None
    ) -> None:
        """Remove the notes on the files for which `is_old` is true, and add the `new` ones.

        Only the notes of `tenant` are removed, or those of all tenants if it is None.
        """

    def save_files(self, files: Sequence[StoredFile], dropped: Sequence[StoredFile]) -> None:
        """Remember `files` as imported, and forget the `dropped` ones."""

    def change_settings(self, **changed: Any) -> None:
        """Store these settings, and keep the others."""


class Backend(Protocol):
    """Stores one index and searches it. It is safe across threads and forks."""

    location: Path | str
    """The index's folder, or its address on a cluster."""
    folder: Path | None
    """Where a learnt ranker and query models are kept. A cluster has no such place."""
    settings: dict[str, Any]
    """The index's settings as they were when it was opened."""
    analyzer: Analyzer
    """Turns text into terms, in the index's language."""
    proposes_by_vector: bool
    """Whether it can search by vector. If not, vectors only rescore what terms have found."""

    def is_replaced(self) -> bool:
        """Return whether another index is now at this one's location."""

    def reopened(self) -> Backend:
        """Return a new backend for the index that is now at this location."""

    def close(self) -> None:
        """Release the connections and the memory. The stored index stays."""

    def discard(self) -> None:
        """Remove the index with all that it holds."""

    def size(self) -> int:
        """Return the size of the stored index, in bytes."""

    def snapshot(self) -> AbstractContextManager[Records]:
        """Return a context manager that reads one consistent state of the index."""

    def writing(self, wait: float) -> AbstractContextManager[Writes]:
        """Return a context manager that holds the turn to write.

        It waits up to `wait` seconds for another writer, and then raises StorageError.
        """

    def fill_vectors(
        self, most: int, encode: Callable[[Sequence[Entry]], Sequence[Vectors]]
    ) -> int:
        """Encode up to `most` passages that lack vectors, store those, and return how many."""

    def search(self, query: Query, limit: int) -> list[Match]:
        """Return the best `limit` matches by each query vector, and then as many by the terms.

        A passage that several of these find comes once. Withheld ones come on top of the limit.
        """

    def named(self, names: Iterable[int], query: Query, limit: int, known: Set[int]) -> list[Match]:
        """Return up to `limit` passages that go by these hashed names, such as their titles.

        The query's filter applies. Its withheld passages and the `known` rows are left out. So are
        names that many passages share.
        """

    def mean_vector(self) -> Vectors:
        """Return the mean of the passages' vectors, as of the latest search by vector.

        A backend may estimate it from a sample.
        """

    def statistics(self, rule: Filter | None) -> TermStatistics | None:
        """Return the statistics for BM25 as of the latest search by terms, or None before any.

        Names are counted within the filter, so a hidden passage makes no name ambiguous.
        """

    def lacking(self, terms: Sequence[Term], rule: Filter | None) -> set[Term]:
        """Return those of the terms that no passage within the filter holds."""

    def scan(self, pattern: Pattern, rule: Filter | None) -> AbstractContextManager[Scan]:
        """Return a context manager for matching the pattern in the passages within the filter."""

    def prepare_for_scans(self) -> None:
        """Start in the background what the first `scan` would have to wait for."""

    def listing(self, rule: Filter | None) -> list[Listing]:
        """Return a `Listing` for every passage within the filter."""

    def file_names(self, rule: Filter | None) -> FileNames:
        """Return the values of the `source` field within the filter, as file names."""

    def has_match(self, rule: Filter | None) -> bool:
        """Return whether the filter lets any passage through."""

    def document_count(self, rule: Filter | None) -> int:
        """Return how many documents and records have a passage within the filter."""

    def tally(self, field: str, rule: Filter | None) -> list[tuple[Scalar, int]]:
        """Return a field's values within the filter with their document counts, highest first.

        Values that are hidden from the model are left out.
        """

    def has_unusual_text(self, key: str) -> bool:
        """Return whether a metadata key may hold text that is not an ISO date."""

    def mixed_piece(self, rule: Filter) -> str | None:
        """Return the id of a piece within the filter that spans several sections, or None."""
