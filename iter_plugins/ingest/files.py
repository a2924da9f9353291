"""Records from files and folders."""

from __future__ import annotations

import codecs
import os
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from iter_plugins.core.errors import InputError, MissingExtraError, needs_extra
from iter_plugins.core.filters import field_values, tenant_of
from iter_plugins.core.passages import (
    ID_FIELDS,
    PROSE,
    TEXT_FIELDS,
    EmptyTextError,
    Passage,
    as_passage,
    digest,
    well_formed,
)
from iter_plugins.ingest import tables
from iter_plugins.ingest.documents import without_embedded_data
from iter_plugins.ingest.records import Note, Record, StagedRecords, StructuredText
from iter_plugins.ingest.walk import Found, Globs, Walk, globs, kind_of
from iter_plugins.system.files import located, open_text, refuse

READERS_VERSION = 2
"""Raise it when a file would give other passages, so that unchanged files are read again."""
_DOCUMENTS = {
    ".txt": "documents.text_document",
    **dict.fromkeys([".md", ".markdown", ".mdx"], "documents.markdown_document"),
    ".rst": "rst.rst_document",
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html.html_document"),
    ".docx": "word.word_document",
    ".pptx": "office.slides_document",
    **dict.fromkeys([".xlsx", ".xlsm"], "office.sheets_document"),
    ".ipynb": "containers.notebook_document",
    ".epub": "containers.book_document",
    ".odt": "opendocument.open_document",
}
"""The reader of each suffix. They are imported by name, as most need the `files` extra."""
_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_KINDS = (*_TABLES, *_DOCUMENTS, ".eml", ".pdf")
_MOST_COMPARED = 100
"""The most unchanged PDF files whose titles are compared with that of a changed one."""
_TEXT_READERS = ("documents", "rst", "html", "code")
"""The modules whose formats do not fix their encoding."""


@dataclass(frozen=True)
class Fields:
    """The user's own names for a record's fields."""

    id: str | None = None
    text: str | None = None
    title: str | None = None

    @property
    def text_names(self) -> Sequence[str]:
        """The names, in lower case, that a record's text field may have."""
        return [self.text.lower()] if self.text else TEXT_FIELDS

    def passage_of(self, record: Any) -> Passage:
        """Return a record as a passage, taking its id, text and title from the named fields.

        A record that lacks the named id or text field raises InputError.
        """
        named = {ours: theirs for ours, theirs in vars(self).items() if theirs}
        if not named or not isinstance(record, Mapping):
            return as_passage(record)
        keys = {str(key).strip().lower(): key for key in record}
        blank = [name.lower() for name in getattr(record, "blank_columns", ())]
        taken: dict[str, Any] = {}
        for ours, theirs in named.items():
            if theirs.lower() in keys:
                taken[ours] = keys[theirs.lower()]
            elif ours != "title" and theirs.lower() not in blank:
                raise InputError(f"No field {theirs!r}. The record has: {', '.join(record)}.")
        rest = {key: value for key, value in record.items() if key not in taken.values()}
        displaced = {key: rest.pop(key) for key in taken if key in rest}
        passage = as_passage({ours: record[key] for ours, key in taken.items()} | rest)
        return replace(passage, metadata=passage.metadata | displaced)


class FileRead(NamedTuple):
    """A file that an import has read."""

    root: Path
    """The real path of the file or folder that the caller named."""
    is_whole: bool
    """False if bad records were skipped."""


class DocumentFile(NamedTuple):
    """A file that is one document, and has yet to be read."""

    path: Path
    origin: str
    name: str
    """Its path from the folder that the caller named, which is its id."""
    is_forgiven: bool
    """Whether a fault in it lets the import go on."""
    shared_titles: frozenset[str] = frozenset()

    def note(self, cause: str, *, is_partial: bool = False) -> Note:
        """Return a note that this file, or a part of it, was left out."""
        return Note(self.origin, well_formed(str(self.path)), well_formed(cause), is_partial)


@dataclass(frozen=True)
class Reading:
    """How one call reads its files. Workers get a copy."""

    fields: Fields = field(default_factory=Fields)
    split: bool | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    on_error: str | None = None
    """By default, a walk goes on past a document that it cannot read, but not past a bad record."""
    code: bool = False
    """Whether source code and other kinds of text are read too."""
    tenant_field: str | None = None
    encoding: str | None = None
    ocr: bool = False

    def __post_init__(self) -> None:
        """Raise InputError if the encoding is unknown."""
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except (LookupError, TypeError):
            raise InputError(
                f'Unknown encoding {self.encoding!r}. Name one of Python\'s, such as "cp1252".'
            ) from None

    def document(self, file: DocumentFile) -> tuple[Record | None, list[Note]]:
        """Return the file's record, or None if it has no text, and notes on what is left out."""
        path = file.path
        document = read_document(path, self.encoding, self.ocr, file.shared_titles)
        if not document.text.strip():
            hint = " A scan needs ocr=True (--ocr)." if kind_of(path) == ".pdf" else ""
            return None, [file.note(f"It has no text.{hint}")]
        title = document.title or ("" if document.syntax in PROSE else file.name)
        metadata = _with_source(document.metadata, file.name)
        with located(str(path)):
            passage = as_passage(
                Passage(id=file.name, title=title, text=document.text, metadata=metadata)
            )
            record = Record.of(self.tagged(passage), self.split is not False, file.origin)
        notes = [
            file.note(f"{rule} ({count:,} times)" if count > 1 else rule, is_partial=True)
            for rule, count in Counter(part.rule for part in document.left_out).items()
        ]
        return replace(record, marks=document.marks, syntax=document.syntax, named_by="path"), notes

    def tagged(self, passage: Passage) -> Passage:
        """Return the passage with the caller's metadata added, which wins in any spelling.

        A file cannot name its own tenant: if it does and the caller names none, InputError is
        raised.
        """
        fixed = {*self.metadata, *(name for name, _ in field_values(self.metadata))}
        if self.tenant_field not in fixed and tenant_of(passage.metadata, self.tenant_field):
            raise InputError(
                f"It sets {self.tenant_field!r}, and a file cannot choose its tenant. Give "
                "that with metadata= (--metadata), or give records that you trust to Index.add."
            )
        own = _without(passage.metadata, fixed) if fixed else passage.metadata
        return replace(passage, metadata={**own, **self.metadata})


@dataclass
class FileReader:
    """Finds the files of one call, checks their records, and lists what it leaves out."""

    reading: Reading = field(default_factory=Reading)
    include: Globs = None
    exclude: Globs = None
    stamps: Mapping[str, str | None] = field(default_factory=dict)
    """The stamps of the last import, by origin. A file that still has its stamp is not read."""
    options_digest: str | None = None
    """A digest of what else decides a file's passages. Without one, no file gets a stamp."""
    documents: dict[str, DocumentFile] | None = None
    """If set, documents are only listed here, by origin, and not staged."""
    unchanged: set[str] = field(default_factory=set)
    """The origins of the files that still have their stamps."""
    found: dict[str, tuple[Path, str | None]] = field(default_factory=dict)
    """The path and the stamp of each file that was read or is unchanged, by origin."""
    notes: list[Note] = field(default_factory=list)
    spared: set[str] = field(default_factory=set)
    """The origins of files that were not read, and must not be pruned."""
    read: dict[str, FileRead] = field(default_factory=dict)
    """The files that were read, by origin, even if they held nothing."""
    _real_paths: set[str] = field(default_factory=set)
    _tables: dict[bool, Path] = field(default_factory=dict)
    """A table file that holds records (under True), and one that does not (under False)."""

    def stage(self, roots: Sequence[Path], staged: StagedRecords) -> None:
        """Read the given files and folders, and add their records to `staged`.

        Unchanged files are not read, and if `documents` is set, documents are only listed there.
        What became of each file is kept in this reader's fields.
        """
        walk = Walk(
            kinds=_KINDS,
            include=globs("include", self.include),
            exclude=globs("exclude", self.exclude),
            code=self.reading.code,
            on_problem=refuse if self.reading.on_error == "raise" else lambda _: None,
        )
        for root in roots:
            if not root.exists():
                raise InputError(f"{root} does not exist. Check the path.")
            files = walk.files(root) if root.is_dir() else [Found(root)]
            for path, cause, is_spared in files:
                if cause or is_spared:
                    self._skip(root, path, cause, is_spared)
                elif os.path.realpath(path) not in self._real_paths:
                    self._stage_file(root, path, staged)
        self._note_shared_titles()
        has_no_records = list(self._tables) == [False] and not self.unchanged
        text_field = self.reading.fields.text
        if text_field and has_no_records and self.reading.on_error != "skip":
            raise InputError(
                f"No field {text_field!r} holds text in {self._tables[False]} or in any "
                "other table. Check its name."
            )

    def _note_shared_titles(self) -> None:
        """Give each PDF file that is yet to be read the titles that several PDF files share."""
        documents = self.documents or {}
        new = [file for file in documents.values() if kind_of(file.path) == ".pdf"]
        if not new:
            return
        others = (self.found[origin][0] for origin in sorted(self.unchanged))
        compared = [path for path in others if kind_of(path) == ".pdf"][:_MOST_COMPARED]
        with suppress(ImportError):  # reading them names the extra
            from iter_plugins.ingest.pdf.reader import titles_shared_by

            titles = titles_shared_by([*compared, *(file.path for file in new)])
            documents |= {file.origin: file._replace(shared_titles=titles) for file in new}

    def _stage_file(self, root: Path, path: Path, staged: StagedRecords) -> None:
        """Read one file unless it is unchanged. A fault that is forgiven becomes a note."""
        on_error = self.reading.on_error
        forgives = on_error == "skip" or (on_error is None and path != root)
        origin = well_formed(str(_origin(root, path)))
        stamp = self._stamp_of(path, is_named=path == root)
        if stamp is not None and stamp == self.stamps.get(origin):
            self.unchanged.add(origin)
            self.spared.add(origin)
            self.found[origin] = (path, stamp)
            self._real_paths.add(os.path.realpath(path))
            return
        self.spared.discard(origin)
        try:
            with staged.whole_or_nothing():
                if self._holds_records(root, path):
                    # A repository's fixtures are often bad on purpose.
                    forgives = forgives and (self.reading.code or on_error == "skip")
                    self._read_records(root, path, staged.add, forgives)
                else:
                    self._take_document(root, path, staged.add, forgives)
        except (InputError, MissingExtraError) as error:
            if not forgives:
                raise
            self._skip(root, path, str(error))
        else:
            self.read[origin] = FileRead(root.resolve(), is_whole=origin not in self.spared)
            self.found[origin] = (path, stamp)
            self._real_paths.add(os.path.realpath(path))

    def _stamp_of(self, path: Path, *, is_named: bool) -> str | None:
        """Return a digest of the file's state and the options, or None if it cannot be trusted.

        It is taken before reading, so that a change meanwhile shows the next time.
        """
        try:
            status = path.stat()
        except OSError:
            return None
        # Where times are whole seconds, a file may change again without a trace.
        is_unsettled = status.st_mtime.is_integer() and abs(time.time() - status.st_mtime) < 3
        if self.options_digest is None or is_unsettled:
            return None
        state = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return digest(state, is_named, vars(self.reading), self.options_digest, READERS_VERSION)

    def _holds_records(self, root: Path, path: Path) -> bool:
        """Return whether the file is read as records, and remember a table in `_tables`.

        A table that is named itself always is, unless it is blank.
        """
        kind = kind_of(path)
        if kind not in _TABLES or (kind != ".parquet" and self._is_blank(path)):
            return False
        holds_records = path == root or tables.has_text(
            path, kind, self.reading.fields.text_names, self.reading.encoding
        )
        self._tables[holds_records] = path
        return holds_records

    def _is_blank(self, path: Path) -> bool:
        with open_text(path, self.reading.encoding) as file:
            return not file.read(1_000).strip() and not file.read(1)

    def _read_records(
        self, root: Path, path: Path, add: Callable[[str, Record], None], forgives: bool
    ) -> None:
        """Pass each record of a table file to `add`.

        With `forgives`, a bad one is noted and the file spared from pruning. A CSV row without text
        is always only noted.
        """
        reading = self.reading
        fields = reading.fields
        origin = str(_origin(root, path))
        on_problem = partial(self._skip, root, path) if forgives else refuse
        users_names = [name.lower() for name in vars(fields).values() if name]
        verbatim = [*ID_FIELDS, *TEXT_FIELDS, "title", *users_names]
        rows = tables.records(
            path, kind_of(path), fields.text_names, verbatim, on_problem, reading.encoding
        )
        for place, raw in rows:
            try:
                passage = reading.tagged(fields.passage_of(raw))
                add(place, Record.of(passage, reading.split, origin))
            except InputError as error:
                if isinstance(error, EmptyTextError) and isinstance(raw, tables.Row):
                    self._note(root, path, f"{place}: a row without text, such as totals or units.")
                else:
                    on_problem(f"{place}: {error}")

    def _take_document(
        self, root: Path, path: Path, add: Callable[[str, Record], None], is_forgiven: bool
    ) -> None:
        """List the file in `documents` if that is set. Otherwise read it and pass it to `add`.

        A kind without a reader raises InputError unless code is read. A file without text is only
        noted.
        """
        if kind_of(path) not in _KINDS and not self.reading.code:
            raise InputError(
                f"Cannot read {path}. The known kinds are: {', '.join(_KINDS)}. For source code "
                "and other text, pass code=True (--code)."
            )
        name = well_formed(Path(root.resolve().name, path.relative_to(root)).as_posix())
        file = DocumentFile(path, well_formed(str(_origin(root, path))), name, is_forgiven)
        if self.documents is not None:
            self.documents[file.origin] = file
            return
        record, notes = self.reading.document(file)
        self.notes += notes
        if record is not None:
            add(str(path), record)

    def _skip(self, root: Path, path: Path, cause: str, is_spared: bool = True) -> None:
        """Note why a file is not read, if there is a cause, and by default keep it from pruning."""
        if cause:
            self._note(root, path, cause)
        if is_spared:
            self.spared.add(well_formed(str(_origin(root, path))))

    def _note(self, root: Path, path: Path, cause: str) -> None:
        """Add a note that the file, or a record in it, was not taken."""
        origin = well_formed(str(_origin(root, path)))
        self.notes.append(
            Note(origin, well_formed(str(path)), well_formed(cause), is_partial=False)
        )


def read_records(paths: Sequence[Path], fields: Fields | None = None) -> Iterator[Record]:
    """Yield the records of files and folders, once all of them have been checked.

    Files that a walk leaves out or cannot read are passed over in silence.
    """
    with closing(StagedRecords()) as staged:
        FileReader(Reading(fields or Fields())).stage(paths, staged)
        yield from staged


def read_document(
    path: Path,
    encoding: str | None = None,
    ocr: bool = False,
    shared_titles: frozenset[str] = frozenset(),
) -> StructuredText:
    """Read a file as one document, with the reader for its suffix.

    An unknown suffix is read as source code. Base64 data is replaced by "...".
    """
    kind = kind_of(path)
    if kind == ".pdf":
        with needs_extra("files"):
            from iter_plugins.ingest.pdf.reader import pdf_document
        return without_embedded_data(pdf_document(path, ocr=ocr, shared_titles=shared_titles))
    if kind == ".eml":
        from iter_plugins.ingest.containers import mail_document

        with needs_extra("files"):
            return without_embedded_data(mail_document(path, partial(_attachment, ocr=ocr)))
    if kind in _TABLES:
        return without_embedded_data(tables.table_document(path, kind, encoding))
    module, function = _DOCUMENTS.get(kind, "code.code_document").split(".")
    with needs_extra("files"):
        reader = getattr(import_module(f"{__package__}.{module}"), function)
        document = reader(path, encoding) if module in _TEXT_READERS else reader(path)
    return without_embedded_data(document)


def _attachment(name: str, data: bytes, *, ocr: bool) -> StructuredText | None:
    """Read an attachment. Return None for a kind that has no reader or could nest without end."""
    kind = Path(name.lower()).suffix
    if kind not in _KINDS or kind == ".eml":
        return None
    with TemporaryDirectory() as folder:
        path = Path(folder, f"attachment{kind}")
        path.write_bytes(data)
        return read_document(path, ocr=ocr)


def _with_source(metadata: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Return a file's metadata with its path as `source`, which filters on paths rely on.

    A source that the file names itself moves to `url`, or else to `original_source`.
    """
    others = dict(metadata)
    if own := others.pop("source", None):
        is_url = isinstance(own, str) and "://" in own and "url" not in others
        others["url" if is_url else "original_source"] = own
    return {"source": path} | others


def _origin(root: Path, path: Path) -> Path:
    """Return what identifies a file between imports: its path under the real path of `root`."""
    return root.resolve() / path.relative_to(root)


def _without(value: Any, fields: Container[str], above: str = "") -> Any:
    """Return metadata without these fields. Nested ones have dotted names, as in `field_values`."""
    if isinstance(value, Mapping):
        names = {key: f"{above}.{key}" if above else str(key) for key in value}
        return {
            key: _without(value[key], fields, name)
            for key, name in names.items()
            if name not in fields
        }
    if isinstance(value, list | tuple):
        return [_without(item, fields, above) for item in value]
    return value
