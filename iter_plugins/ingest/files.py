"""Records from files and folders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from iter_plugins.core.errors import InputError, MissingExtraError, needs_extra
from iter_plugins.core.filters import field_values, tenant_of
from iter_plugins.core.passages import (
    ID_FIELDS,
    PROSE,
    TEXT_FIELDS,
    Passage,
    as_passage,
    well_formed,
)
from iter_plugins.ingest import tables
from iter_plugins.ingest.documents import without_embedded_data
from iter_plugins.ingest.records import Note, Record, StagedRecords, StructuredText
from iter_plugins.ingest.walk import Found, Globs, Walk, globs, kind_of
from iter_plugins.system.files import located, refuse

# By name, as most need the `files` extra.
_DOCUMENTS = {
    ".txt": "documents.text_document",
    **dict.fromkeys([".md", ".markdown", ".mdx"], "documents.markdown_document"),
    ".rst": "rst.rst_document",
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html.html_document"),
    ".pdf": "pdf.pdf_document",
    ".docx": "word.word_document",
    ".pptx": "office.slides_document",
    **dict.fromkeys([".xlsx", ".xlsm"], "office.sheets_document"),
    ".ipynb": "containers.notebook_document",
    ".eml": "containers.mail_document",
    ".epub": "containers.book_document",
    ".odt": "opendocument.open_document",
}
_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_KINDS = (*_TABLES, *_DOCUMENTS)


@dataclass(frozen=True)
class Fields:
    """The user's own names for a record's fields."""

    id: str | None = None
    text: str | None = None
    title: str | None = None

    @property
    def text_names(self) -> Sequence[str]:
        return [self.text.lower()] if self.text else TEXT_FIELDS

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
    on_error: str | None = None
    """By default, a walk goes on past a document that it cannot read, but not past a bad record."""
    is_anothers: Callable[[str, Path], bool] = lambda name, origin: False
    """Whether the index has this id for another file than this one."""
    code: bool = False
    include: Globs = None
    exclude: Globs = None
    tenant_field: str | None = None
    notes: list[Note] = field(default_factory=list)
    spared: set[str] = field(default_factory=set)
    """The origins of files that were not read, and must not be pruned."""
    _origins: dict[str, Path] = field(default_factory=dict)
    _tables: dict[bool, Path] = field(default_factory=dict)
    """One that holds records, and one that does not."""

    def stage(self, roots: Sequence[Path], staged: StagedRecords) -> None:
        selection = globs("include", self.include), globs("exclude", self.exclude)
        walk = Walk(
            _KINDS, *selection, self.code, refuse if self.on_error == "raise" else lambda _: None
        )
        for root in roots:
            if not root.exists():
                raise InputError(f"{root} does not exist. Check the path.")
            for path, cause, is_spared in walk.files(root) if root.is_dir() else [Found(root)]:
                if cause or is_spared:
                    self._skip(root, path, cause, is_spared)
                    continue
                forgives = self.on_error == "skip" or (self.on_error is None and path != root)
                try:
                    with staged.whole_or_nothing():
                        if self._holds_records(root, path):
                            # A repository's fixtures are often bad on purpose.
                            forgives &= self.code or self.on_error == "skip"
                            self._read_records(root, path, staged.add, forgives)
                        else:
                            self._read_document(root, path, staged.add)
                except (InputError, MissingExtraError) as error:
                    if not forgives:
                        raise
                    self._skip(root, path, str(error))
        if self.fields.text and list(self._tables) == [False] and self.on_error != "skip":
            raise InputError(
                f"No field {self.fields.text!r} holds text in {self._tables[False]} or in any "
                "other table. Check its name."
            )

    def _holds_records(self, root: Path, path: Path) -> bool:
        """A table that is named itself is meant as records."""
        if (kind := kind_of(path)) not in _TABLES:
            return False
        verdict = path == root or tables.has_text(path, kind, self.fields.text_names)
        self._tables[verdict] = path
        return verdict

    def _read_records(
        self, root: Path, path: Path, add: Callable[[str, Record], None], forgives: bool
    ) -> None:
        origin, on_problem = (
            str(_origin(root, path)),
            partial(self._skip, root, path) if forgives else refuse,
        )
        verbatim = [
            *ID_FIELDS,
            *TEXT_FIELDS,
            "title",
            *(name.lower() for name in vars(self.fields).values() if name),
        ]
        for place, raw in tables.records(
            path, kind_of(path), self.fields.text_names, verbatim, on_problem
        ):
            try:
                with located(place):
                    add(
                        place,
                        Record.of(self._tagged(self.fields.passage_of(raw)), self.split, origin),
                    )
            except InputError as error:
                on_problem(str(error))

    def _read_document(self, root: Path, path: Path, add: Callable[[str, Record], None]) -> None:
        if kind_of(path) not in _KINDS and not self.code:
            raise InputError(
                f"Cannot read {path}. The known kinds are: {', '.join(_KINDS)}. For source code "
                "and other text, pass code=True (--code)."
            )
        document, origin = read_document(path), _origin(root, path)
        if not document.text.strip():
            is_scan = not document.syntax and kind_of(path) not in (".txt", ".md")
            self._skip(
                root, path, "It has no text." + " A scan needs OCR first." * is_scan, is_scan
            )
            return
        name = self._name(origin, Path(root.resolve().name, path.relative_to(root)))
        title, metadata = (
            document.title or name * (document.syntax not in PROSE),
            {"source": name} | document.metadata,
        )
        with located(str(path)):
            passage = as_passage(
                Passage(id=name, title=title, text=document.text, metadata=metadata)
            )
            record = Record.of(self._tagged(passage), self.split is not False, str(origin))
            add(str(path), replace(record, marks=document.marks, syntax=document.syntax))
        for rule, count in Counter(one.rule for one in document.left_out).items():
            self._note(root, path, rule + f" ({count:,} times)" * (count > 1), is_partial=True)

    def _tagged(self, passage: Passage) -> Passage:
        """The caller's metadata wins in any spelling, so that a file cannot name its own tenant."""
        fixed = {*self.metadata, *(name for name, _ in field_values(self.metadata))}
        if self.tenant_field not in fixed and tenant_of(passage.metadata, self.tenant_field):
            raise InputError(
                f"It sets {self.tenant_field!r}, and a file cannot choose its tenant. Give "
                "that with metadata= (--metadata), or give records that you trust to Index.add."
            )
        own = _without(passage.metadata, fixed) if fixed else passage.metadata
        return replace(passage, metadata={**own, **self.metadata})

    def _name(self, origin: Path, usual: Path) -> str:
        """The path from the given folder, with more of its parents if another file has that id."""
        for count in range(len(usual.parts), len(origin.parts) + 1):
            name = well_formed(Path(*origin.parts[-count:]).as_posix())
            if self._origins.get(name, origin) == origin and not self.is_anothers(name, origin):
                break
        self._origins[name] = origin
        return name

    def _skip(self, root: Path, path: Path, cause: str, is_spared: bool = True) -> None:
        if cause:
            self._note(root, path, cause)
        if is_spared:
            self.spared.add(well_formed(str(_origin(root, path))))

    def _note(self, root: Path, path: Path, cause: str, is_partial: bool = False) -> None:
        origin, shown, cause = map(well_formed, (str(_origin(root, path)), str(path), cause))
        self.notes.append(Note(origin, shown, cause, is_partial))


def read_records(paths: Sequence[Path], fields: Fields | None = None) -> Iterator[Record]:
    with closing(StagedRecords()) as staged:
        FileReader(fields or Fields()).stage(paths, staged)
        yield from staged


def read_document(path: Path) -> StructuredText:
    if (kind := kind_of(path)) in _TABLES:
        return without_embedded_data(tables.table_document(path, kind))
    module, function = _DOCUMENTS.get(kind, "code.code_document").split(".")
    with needs_extra("files"):
        return without_embedded_data(
            getattr(import_module(f"{__package__}.{module}"), function)(path)
        )


def _origin(root: Path, path: Path) -> Path:
    return root.resolve() / path.relative_to(root)


def _without(value: Any, fields: Container[str], above: str = "") -> Any:
    """Names are made as `field_values` makes them."""
    if isinstance(value, Mapping):
        names = {key: f"{above}.{key}" if above else str(key) for key in value}
        return {
            key: _without(value[key], fields, name)
            for key, name in names.items()
            if name not in fields
        }
    return (
        [_without(one, fields, above) for one in value]
        if isinstance(value, list | tuple)
        else value
    )
