"""What stores an index and searches it. Nothing above this seam knows the engine behind it.

tests/index/test_backends.py is the contract.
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
    """What a backend proposes passages for."""

    terms: Mapping[Term, float] = field(default_factory=dict)
    """Each with its weight in BM25."""
    vectors: Sequence[Vectors] = ()
    """Each is searched by itself."""
    rule: Filter | None = None
    withheld: Set[PassageKey] = frozenset()
    """Passages that take none of the places. They are given only if they rank among those."""
    cache: RunCache = field(default_factory=dict)
    """Lasts for the run."""


class Match(NamedTuple):
    passage: Passage
    row: int
    terms: bytes
    vectors: Vectors
    """A row for each window of its text, and none before it is encoded."""
    word_score: float = 0.0
    """The engine's own BM25. 0 unless its terms found it."""


class Records(Protocol):
    """One state of the index, by id and by origin."""

    def settings(self) -> dict[str, Any]: ...

    def count(self) -> int:
        """The number of passages."""

    def unencoded_count(self) -> int:
        """The number of passages that have no vector yet."""

    def passage(self, passage_id: str) -> Passage | None: ...

    def passages_at(self, rows: Sequence[int]) -> dict[int, Passage]: ...

    def pieces(self, document: str) -> list[Passage]:
        """A split document's passages, in order."""

    def piece_count(self, document: str) -> int: ...

    def beside(self, passage_id: str, step: int, most: int) -> Iterator[Entry]:
        """The passage, and those that were added after it or, with a step of -1, before it."""

    def expect(self, ids: Iterable[str]) -> None:
        """`first_entry` will be asked for these, so an engine far away can look them up at once."""

    def first_entry(self, record_id: str) -> Entry | None:
        """The passage of this id, or a piece of the document of this id."""

    def entries_of(self, ids: Sequence[str]) -> dict[int, Entry]:
        """By row, the passages that have one of these ids or were split from one."""

    def ids_like_pieces_of(self, document: str) -> list[str]:
        """The records that are named as a piece of this document would be, but are none."""

    def given_ids(self) -> dict[str, str]:
        """For each stored id that is not its record's own, that one."""

    def origins(self) -> list[str]:
        """The files that passages came from."""

    def records_from(self, origin: str) -> list[Stored]: ...

    def files(self) -> list[StoredFile]:
        """The files that were imported, once for each tenant."""

    def notes(self) -> list[Note]:
        """What imports did not take."""

    def field_names(self) -> list[str]: ...

    def vectors_by_digest(self, digests: Sequence[str]) -> dict[str, Vectors]:
        """The vectors of those texts that a stored passage has them for."""

    def first_encoded(self) -> tuple[Passage, Vectors] | None:
        """Some passage with the vector of its start."""

    def vectors(self, rows: Sequence[int]) -> tuple[Rows, Vectors]:
        """The vectors of those rows that have any, each beside its row."""


class Scan(Protocol):
    """One pattern within a filter, on one state of the index."""

    @property
    def lines(self) -> LineSearch: ...

    @property
    def records(self) -> Records: ...

    def best(self, rows: Rows, query: Query, limit: int) -> list[int]:
        """The best of the rows by the query's vector, or without one by its terms."""

    def tally(self, field: str, rows: Rows) -> list[tuple[Scalar, int]]:
        """As `Backend.tally`, among these rows."""


class Writes(Protocol):
    """One writer's turn. Each call is written whole or not at all, and can then be searched."""

    def snapshot(self) -> AbstractContextManager[Records]: ...

    def replace(
        self, old: Mapping[int, Entry], new: Sequence[Entry], vectors: Sequence[Vectors | None]
    ) -> None:
        """Remove some entries and add others. The files of the old ones lose their stamps."""

    def set_origins(self, origins: Mapping[str, str]) -> None:
        """Give records, by id, the file that they are now in."""

    def replace_notes(
        self, is_old: Callable[[str], bool], new: Iterable[Note], tenant: str | None
    ) -> None:
        """Those of one tenant, or of all. `is_old` is asked about each one's file."""

    def save_files(self, files: Sequence[StoredFile], dropped: Sequence[StoredFile]) -> None: ...

    def change_settings(self, **changed: Any) -> None: ...


class Backend(Protocol):
    """Safe across threads and forks."""

    location: Path | str
    """Its folder, or its address."""
    folder: Path | None
    """Where a learnt ranker and query models are kept. A cluster has no such place."""
    settings: dict[str, Any]
    """As of opening."""
    analyzer: Analyzer
    proposes_by_vector: bool
    """If not, vectors only rescore what words propose."""

    def is_replaced(self) -> bool:
        """Whether another index is now in this one's place."""

    def reopened(self) -> Backend: ...

    def close(self) -> None: ...

    def discard(self) -> None:
        """Remove the index with all that it holds."""

    def size(self) -> int:
        """In bytes."""

    def snapshot(self) -> AbstractContextManager[Records]: ...

    def writing(self, wait: float) -> AbstractContextManager[Writes]:
        """Waits so many seconds for another writer, and then raises StorageError."""

    def fill_vectors(
        self, most: int, encode: Callable[[Sequence[Entry]], Sequence[Vectors]]
    ) -> int:
        """Store vectors for some of the passages that lack them. Returns for how many."""

    def search(self, query: Query, limit: int) -> list[Match]:
        """The best `limit` passages by each vector, and then as many by the terms."""

    def named(self, names: Iterable[int], query: Query, limit: int, known: Set[int]) -> list[Match]:
        """The first passages that go by the names, apart from withheld ones and known rows."""

    def mean_vector(self) -> Vectors:
        """Of all passages, as of the latest search by vector."""

    def statistics(self, rule: Filter | None) -> TermStatistics | None:
        """As of the latest search by terms. What the filter hides makes no name ambiguous."""

    def lacking(self, terms: Sequence[Term], rule: Filter | None) -> set[Term]:
        """Those that no passage within the filter holds."""

    def scan(self, pattern: Pattern, rule: Filter | None) -> AbstractContextManager[Scan]: ...

    def prepare_for_scans(self) -> None:
        """Start in the background what the first `scan` would have to wait for."""

    def listing(self, rule: Filter | None) -> list[Listing]:
        """Every passage within the filter."""

    def file_names(self, rule: Filter | None) -> FileNames:
        """The values of `source` within the filter."""

    def has_match(self, rule: Filter | None) -> bool:
        """Whether the filter lets any passage through."""

    def document_count(self, rule: Filter | None) -> int:
        """How many documents and records have a passage within the filter."""

    def tally(self, field: str, rule: Filter | None) -> list[tuple[Scalar, int]]:
        """A field's values that a model may see, with their numbers of documents, most first."""

    def has_unusual_text(self, key: str) -> bool:
        """Whether a metadata key may hold text that is no ISO date."""

    def mixed_piece(self, rule: Filter) -> str | None:
        """The id of a piece that the filter lets through, and that holds several sections."""
