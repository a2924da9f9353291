"""Records from files and folders."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from iter_plugins.core.errors import InputError, MissingExtraError, needs_extra
from iter_plugins.core.passages import ID_FIELDS, TEXT_FIELDS, Passage, as_passage, well_formed
from iter_plugins.ingest import tables
from iter_plugins.ingest.records import Record, Skipped, StagedRecords, StructuredText
from iter_plugins.system.files import DATABASE, json_lines, located

# By name, as most need the `files` extra.
_DOCUMENTS = {
    ".txt": "documents.text_document",
    **dict.fromkeys([".md", ".markdown", ".mdx"], "documents.markdown_document"),
    ".rst": "documents.rst_document",
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html.html_document"),
    ".pdf": "pdf.pdf_document",
    ".docx": "office.word_document",
    ".pptx": "office.slides_document",
    ".xlsx": "office.sheets_document",
}
_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


@dataclass(frozen=True)
class Fields:
    """The user's own names for a record's fields."""

    id: str | None = None
    text: str | None = None
    title: str | None = None

    def passage_of(self, record: Any) -> Passage:
        named = {ours: theirs for ours, theirs in vars(self).items() if theirs}
        if not named or not isinstance(record, Mapping):
            return as_passage(record)
        keys = {str(key).strip().lower(): key for key in record}
        taken = {}
        for ours, theirs in named.items():
            if theirs.lower() in keys:
                taken[ours] = keys[theirs.lower()]
            elif ours != "title":
                raise InputError(f"No field {theirs!r}. The record has: {', '.join(record)}.")
        rest = {key: value for key, value in record.items() if key not in taken.values()}
        displaced = {key: rest.pop(key) for key in taken if key in rest}
        passage = as_passage({ours: record[key] for ours, key in taken.items()} | rest)
        return replace(passage, metadata=passage.metadata | displaced)


@dataclass
class FileReader:
    """Reads the files of one call, and keeps the list of what it left out."""

    fields: Fields = field(default_factory=Fields)
    split: bool | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    skips_errors: bool = False
    is_anothers: Callable[[str, Path], bool] = lambda name, origin: False
    """Whether the index has this id for another file than this one."""
    skipped: list[Skipped] = field(default_factory=list)
    spared: set[str] = field(default_factory=set)
    """The origins of the skipped files, which must not be pruned."""
    _origins: dict[str, Path] = field(default_factory=dict)

    def stage(self, roots: Sequence[Path], staged: StagedRecords) -> None:
        for root in roots:
            for path in self._files_in(root, root):
                try:
                    with staged.whole_or_nothing():
                        self._read(root, path, staged.add)
                except (InputError, MissingExtraError) as error:
                    if not self.skips_errors:
                        raise
                    self._skip(root, path, str(error))

    def _read(self, root: Path, path: Path, add: Callable[[str, Record], None]) -> None:
        origin, kind = _origin(root, path), _kind(path)

        def on_bad_record(problem: str) -> None:
            if not self.skips_errors:
                raise InputError(problem)
            self._skip(root, path, problem)

        if kind in _TABLES:
            for place, raw in self._table(path, kind, on_bad_record):
                try:
                    with located(place):
                        passage = self._tagged(self.fields.passage_of(raw))
                        add(place, Record.of(passage, self.split, str(origin)))
                except InputError as error:
                    on_bad_record(str(error))
            return
        document = _document(path, kind)
        if not document.text.strip():
            self._skip(root, path, "It has no text. A scan needs OCR first.")
            return
        name = self._name(origin, Path(root.resolve().name, path.relative_to(root)))
        metadata = {"source": name} | document.metadata
        with located(str(path)):
            passage = Passage(id=name, title=document.title, text=document.text, metadata=metadata)
            record = Record.of(
                self._tagged(as_passage(passage)), self.split is not False, str(origin)
            )
            add(str(path), replace(record, marks=document.marks))

    def _tagged(self, passage: Passage) -> Passage:
        """The caller's metadata wins, so that a file cannot name another tenant for itself."""
        return replace(passage, metadata={**passage.metadata, **self.metadata})

    def _name(self, origin: Path, usual: Path) -> str:
        """The path from the given folder, with more of its parents if another file has that id."""
        for count in range(len(usual.parts), len(origin.parts) + 1):
            name = well_formed(Path(*origin.parts[-count:]).as_posix())
            if self._origins.get(name, origin) == origin and not self.is_anothers(name, origin):
                break
        self._origins[name] = origin
        return name

    def _skip(self, root: Path, path: Path, cause: str) -> None:
        self.skipped.append(Skipped(well_formed(str(path)), well_formed(cause)))
        self.spared.add(well_formed(str(_origin(root, path))))

    def _files_in(self, root: Path, path: Path) -> Iterator[Path]:
        known = (*_TABLES, *_DOCUMENTS)
        if path == root and not root.exists():
            raise InputError(f"{root} does not exist. Check the path.")
        if path.is_dir() and (path == root or not path.is_symlink()):
            try:
                inside = sorted(path.iterdir())
            except OSError as error:
                if not self.skips_errors:
                    raise InputError(
                        f"Cannot read {path}: {error}. Check its permissions."
                    ) from None
                self._skip(root, path, str(error))
                return
            for inner in inside:
                if not inner.name.startswith((".", "~$")) and not os.path.exists(inner / DATABASE):  # noqa: PTH110
                    yield from self._files_in(root, inner)
        elif _kind(path) in known and (path == root or path.is_file()):
            yield path
        elif path == root and not self.skips_errors:
            raise InputError(f"Cannot read {root}. The known kinds are: {', '.join(known)}.")
        else:
            self._skip(root, path, "It is not a kind of file that can be read.")

    def _table(self, path: Path, kind: str, on_problem: Callable[[str], None]) -> tables.Records:
        fields = self.fields
        if kind in (".csv", ".tsv"):
            texts = [fields.text.lower()] if fields.text else TEXT_FIELDS
            named = [name.lower() for name in vars(fields).values() if name]
            return tables.csv_records(path, texts, [*ID_FIELDS, *TEXT_FIELDS, "title", *named])
        if kind == ".parquet":
            return tables.parquet_records(path)
        return tables.json_records(path) if kind == ".json" else json_lines(path, on_problem)


def read_records(paths: Sequence[Path], fields: Fields | None = None) -> Iterator[Record]:
    with closing(StagedRecords()) as staged:
        FileReader(fields or Fields()).stage(paths, staged)
        yield from staged


def _document(path: Path, kind: str) -> StructuredText:
    module, function = _DOCUMENTS[kind].split(".")
    with needs_extra("files"):
        document: StructuredText = getattr(import_module(f"{__package__}.{module}"), function)(path)
    return document


def _origin(root: Path, path: Path) -> Path:
    return root.resolve() / path.relative_to(root)


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
