"""A passage or document on its way into an index. It waits on disk until all are checked."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any, Literal, NamedTuple
from uuid import UUID

import numpy as np

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.limits import MAX_DOCUMENT_CHARS, MAX_PASSAGE_CHARS
from iter_plugins.core.passages import Passage, content_id, digest, well_formed


class Mark(NamedTuple):
    """A fact about a document's text that holds from an offset on.

    A "page" or an "anchor"; a "depth" of definitions; the file's "line"; a "block" with its kind,
    level and heading, where the reader knows them; the headings of a "section"; in code, a "scope"
    of enclosing names and whether it opens here.
    """

    offset: int
    kind: Literal["page", "anchor", "depth", "line", "block", "section", "scope"]
    value: Any


class LeftOut(NamedTuple):
    """A part of a file that its reader did not put into the document's text."""

    rule: str
    """What kind of thing was left out, in words for the user."""
    text: str = ""
    """The text that was left out. Empty if it could not be read."""


@dataclass(frozen=True)
class StructuredText:
    """What a reader makes of a file: its text, with marks for the structure."""

    text: str
    title: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    marks: Sequence[Mark] = ()
    left_out: Sequence[LeftOut] = ()
    syntax: str = ""
    """Empty for Markdown. Otherwise "rst", or the language of code."""


def of_pages(
    pages: Sequence[str], title: str = "", left_out: Sequence[LeftOut] = ()
) -> StructuredText:
    """Join pages into one document, with a page mark for each that is not blank."""
    texts: list[str] = []
    marks: list[Mark] = []
    offset = 0
    for number, page in enumerate(pages, 1):
        if text := page.strip():
            marks.append(Mark(offset, "page", number))
            texts.append(text)
            offset += len(text) + len("\n\n")
    return StructuredText("\n\n".join(texts), title, marks=marks, left_out=left_out)


@dataclass(frozen=True)
class Skipped:
    """A file, or a part of it, that was not indexed."""

    path: str
    """The path of the file or folder."""
    cause: str
    """Why it was not indexed, or which part of it was left out."""


class Note(NamedTuple):
    """What an import did not take of a file."""

    origin: str
    path: str
    cause: str
    is_partial: bool
    """Whether the rest of the document was stored."""


class StoredFile(NamedTuple):
    """A file as one tenant last imported it."""

    origin: str
    tenant: str
    """The tenant, as JSON."""
    path: str
    """The path as it was named, with its links unresolved."""
    stamp: str | None
    """Changes with the file, the options and our readers. None if it must be read again."""
    tags: str
    """The `metadata=` that it was given, as JSON."""


def as_skipped(notes: Iterable[Note], *, is_partial: bool) -> list[Skipped]:
    """Return the notes on partly stored files, or else the others, as `Skipped` values."""
    return [Skipped(note.path, note.cause) for note in notes if note.is_partial == is_partial]


NamedBy = Literal["user", "content", "path"]
"""Where a record's id comes from."""


class Heading(NamedTuple):
    """What decides a staged record's identity."""

    origin: str
    id: str
    named_by: NamedBy
    split: bool
    text_digest: str


@dataclass(frozen=True)
class Record:
    """A checked passage or document, with what is needed to split and to identify it."""

    passage: Passage
    split: bool = False
    origin: str | None = None
    marks: Sequence[Mark] = ()
    syntax: str = ""
    named_by: NamedBy = "user"

    @classmethod
    def of(cls, passage: Passage, split: bool | None, origin: str | None = None) -> Record:
        """Check a passage and return its record. By default, only one without an id is split.

        One without an id gets it from its content. Too long a text, or metadata that JSON cannot
        hold, raises InputError.
        """
        if split is None:
            split = not passage.id
        size = len(passage.titled_text)
        limit = MAX_DOCUMENT_CHARS if split else MAX_PASSAGE_CHARS
        if size > limit:
            raise InputError(
                f"The text has {size:,} characters, and the limit is {limit:,}. Split it."
            )
        passage = replace(passage, metadata=json.loads(metadata_json(passage)))
        origin = origin and well_formed(origin)
        if passage.id:
            return cls(passage, split, origin)
        return cls(replace(passage, id=content_id(passage)), split, origin, named_by="content")

    def at_path(self, name: str) -> Record:
        """Return the record with a new path as its id, and as a source or title that was the id."""
        passage = self.passage
        title = name if passage.title == passage.id else passage.title
        source = {"source": name} if passage.metadata.get("source") == passage.id else {}
        renamed = replace(passage, id=name, title=title, metadata=passage.metadata | source)
        return replace(self, passage=renamed)


def metadata_json(passage: Passage) -> str:
    """Return the passage's metadata as JSON, or raise InputError if it cannot be stored."""
    try:
        return well_formed(json.dumps(passage.metadata, default=_json_value, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The metadata cannot be stored as JSON: {error}.") from None


def _json_value(value: Any) -> Any:
    """Convert a value that the `json` module does not know into one that it does."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, PurePath | UUID | Decimal):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")


class StagedRecords:
    """The records of one import, kept in a temporary SQLite database in the order of reading."""

    def __init__(self) -> None:
        """Create the temporary database and its empty table."""
        self._db = sqlite3.connect("")
        columns = ", ".join(Heading._fields)
        self._db.execute(f"CREATE TABLE records ({columns}, digest, place, record)")
        self._db.execute("CREATE INDEX by_id ON records (id, origin)")

    def __len__(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM records").fetchone()[0])

    def __iter__(self) -> Iterator[Record]:
        for (stored,) in self._db.execute("SELECT record FROM records ORDER BY rowid"):
            passage_id, title, text, metadata, split, origin, marks, *rest = json.loads(stored)
            passage = Passage(id=passage_id, title=title, text=text, metadata=json.loads(metadata))
            yield Record(passage, split, origin, [Mark(*mark) for mark in marks], *rest)

    def __contains__(self, record_id: object) -> bool:
        return bool(self._db.execute("SELECT 1 FROM records WHERE id = ?", [record_id]).fetchone())

    def headings(self) -> Iterator[Heading]:
        """Return what identifies each record, in the order of reading."""
        query = f"SELECT {', '.join(Heading._fields)} FROM records ORDER BY rowid"
        return map(Heading._make, self._db.execute(query))

    def close(self) -> None:
        """Close the temporary database, which discards the records."""
        self._db.close()

    @contextmanager
    def whole_or_nothing(self) -> Iterator[None]:
        """Keep the records that are added inside the block only if it ends without an error.

        An error of SQLite becomes a StorageError.
        """
        try:
            with self._db:
                yield
        except sqlite3.Error as error:
            raise StorageError(
                f"Cannot write temporary files: {error}. Free space there."
            ) from None

    def add(self, place: str, record: Record) -> None:
        """Stage a record. Raise InputError if its origin has used the id for other content."""
        passage = record.passage
        parts = [passage.id, passage.title, passage.text, metadata_json(passage)]
        content = digest(parts)
        query = "SELECT place FROM records WHERE id = ? AND origin = ? AND digest != ?"
        if first := self._db.execute(query, [passage.id, record.origin, content]).fetchone():
            raise InputError(
                f"the id {passage.id!r} is already used by {first[0]}, with other content. Give "
                "each record its own id, or name another field with --id-field."
            )
        stored = [*parts, record.split, record.origin, record.marks, record.syntax, record.named_by]
        heading = [record.origin, passage.id, record.named_by, record.split, digest(passage.text)]
        row = [*heading, content, well_formed(place), json.dumps(stored)]
        self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
