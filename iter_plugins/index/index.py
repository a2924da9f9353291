"""The public face of an index folder."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self

from iter_plugins.core.errors import InputError, ModelError, StorageError, check_choice, check_count
from iter_plugins.core.filters import FilterSpec, all_of
from iter_plugins.core.passages import Passage, as_id, as_passage
from iter_plugins.encoders.base import EmbeddingServer, Encoder, unit
from iter_plugins.encoders.loading import Model, load_encoder
from iter_plugins.encoders.profiles import Profile
from iter_plugins.index import catalog
from iter_plugins.index.database import Database
from iter_plugins.index.identity import ImportPlanner
from iter_plugins.index.reader import Reader
from iter_plugins.index.schema import Entry
from iter_plugins.index.writer import Changes, Writer, batches, writing
from iter_plugins.ingest.files import Fields, FileReader
from iter_plugins.ingest.records import (
    Record,
    StagedRecords,
    VectorsOrFile,
    as_skipped,
    checked_vectors,
    metadata_json,
)
from iter_plugins.ingest.splitting import Splitter, UsersSplitter, joined
from iter_plugins.ingest.walk import SOURCE_CODE, Globs
from iter_plugins.system.files import DATABASE, identity_of, located
from iter_plugins.system.processes import remove_with
from iter_plugins.text.tokens import EstimatedTokens
from iter_plugins.text.words import Language, analyzer_for

BATCH_SIZE = 512
_Path = str | os.PathLike[str]


class Index:
    """Passages and their vectors in a folder, bound to the model that encoded them.

    Get one from `Index.create` or `Index.open`. Threads and processes may search it while one
    of them writes.
    """

    def __init__(
        self,
        path: _Path,
        *,
        device: str | None = None,
        runtime: str = "auto",
        wait: float = 60,
        server: EmbeddingServer | None = None,
        model: _Path | None = None,
        threads: int | None = None,
        tenant_field: str | None = None,
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        if not (self.path / DATABASE).is_file():
            raise StorageError(
                f"{path} is not an index: it has no {DATABASE}. Check the path, or make one with "
                "Index.create or `iter-plugins index`."
            )
        self._device, self._runtime = device, runtime
        self._wait, self._model_folder, self._threads = wait, model, threads
        if threads is not None:
            check_count("threads", threads)
        self._file, self._reader = self.path / DATABASE, Reader(self.path, device)
        self._is_closed = False
        stored = self.reader.settings.get("server")
        self._server = server or (EmbeddingServer(**stored) if stored else None)
        if server is not None and server.model != self.model:
            raise InputError(f"The index needs a server of {self.model}, not of {server.model}.")
        if _checked_field(tenant_field) not in (None, self.tenant_field):
            with self._writing() as writer:
                if writer.tenant_field not in (None, tenant_field):
                    raise InputError(
                        f"The index keeps its tenants apart by {writer.tenant_field!r}, not by "
                        f"{tenant_field!r}. Leave tenant_field out, or build a new index."
                    )
                writer.change_settings(tenant_field=tenant_field)

    @classmethod
    def create(
        cls,
        path: _Path | None,
        model: Model = "auto",
        *,
        revision: str | None = None,
        device: str | None = None,
        runtime: str = "auto",
        structure: str = "auto",
        language: Language | None = None,
        threads: int | None = None,
        tenant_field: str | None = None,
    ) -> Self:
        """Make an empty index.

        Args:
            path: A new or empty folder. None makes a temporary index.
            model: A hub id, a folder, an `EmbeddingServer`, or "auto" to suit this machine.
            revision: The hub model's branch, tag or commit.
            device: "cpu", "cuda", "mps" and so on. By default, the best there is. Several, as
                "cuda:0,cuda:1", share the encoding of passages.
            runtime: "auto" runs a small model in ONNX Runtime on a CPU, "torch" never does, and
                "int8" trades a little accuracy for faster queries.
            structure: "exact", "compressed" or "ivf". "auto" goes by size.
            language: Whose stemmer and stop words BM25 uses. Default "english".
            threads: For encoding on a CPU. By default, as many as the process may use.
            tenant_field: The metadata field that names a passage's tenant. No import then
                replaces or prunes another tenant's passages.
        """
        _checked_field(tenant_field)
        analyzer = analyzer_for(language or "english")
        check_choice("structure", structure, ("auto", "exact", "compressed", "ivf"))
        if path is not None:
            _check_unused(Path(path).expanduser())
        encoder = load_encoder(model, revision, device=device, runtime=runtime, threads=threads)
        if encoder.profile.passage_revision:
            raise ModelError(
                f"{model} was trained for queries only. Give it as query_model= to the index that "
                "it was trained against."
            )
        dimension = encoder.dimension
        folder = Path(tempfile.mkdtemp(prefix="iter-index-") if path is None else path).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"Cannot make {folder}: {error}. Choose another path.") from None
        settings = {
            "id": uuid.uuid4().hex,
            "model": encoder.name,
            "revision": encoder.revision,
            "dimension": dimension,
            "structure": structure,
            "language": analyzer.language,
            "profile": encoder.profile.model_dump(),
            "tenant_field": tenant_field,
        }
        if isinstance(model, EmbeddingServer):
            settings["server"] = model.without_key()
        Database.create(folder / DATABASE, settings, dimension)
        index = cls(folder, device=device, runtime=runtime, threads=threads)
        index.encoder = encoder
        if path is None:
            remove_with(index, folder)
        return index

    @classmethod
    def open(
        cls,
        path: _Path,
        *,
        device: str | None = None,
        runtime: str = "auto",
        wait: float = 60,
        server: EmbeddingServer | None = None,
        model: _Path | None = None,
        threads: int | None = None,
        tenant_field: str | None = None,
    ) -> Self:
        """Open an index.

        Args:
            wait: Seconds that a write waits for another writer before it fails.
            server: Encode here instead: a server of the same model, or the same one with its key.
            model: A folder that holds the index's model, where the hub cannot be reached.
            threads, tenant_field: As for `create`. The index remembers the field.
        """
        return cls(
            path,
            device=device,
            runtime=runtime,
            wait=wait,
            server=server,
            model=model,
            threads=threads,
            tenant_field=tenant_field,
        )

    @property
    def reader(self) -> Reader:
        """A new one once the folder has been replaced. Until that is whole, the old one serves."""
        old = self._reader
        if identity_of(self._file) not in (old.identity, None) and not self._is_closed:
            with suppress(StorageError):
                new = Reader(self.path, self._device)
                if (
                    any(
                        new.settings[key] != old.settings[key]
                        for key in ("revision", "profile", "dimension")
                    )
                    or new.analyzer is not old.analyzer
                ):
                    raise ModelError(
                        f"{self.path} now has another model or language. Open it again."
                    )
                self._reader = new
        return self._reader

    @property
    def tenant_field(self) -> str | None:
        with self.reader.snapshot() as database:
            return database.settings().get("tenant_field")

    @property
    def model(self) -> str:
        return str(self.reader.settings["model"])

    @property
    def revision(self) -> str:
        return str(self.reader.settings["revision"])

    def add(
        self,
        passages: Iterable[Passage | Mapping[str, Any]],
        *,
        split: bool | None = None,
        vectors: VectorsOrFile | None = None,
        section_words: int | None = None,
        splitter: UsersSplitter | None = None,
    ) -> Changes:
        """Add passages. One with an existing id replaces it; known text is not encoded again.

        A list is checked whole before anything is written. A generator is stored batch by batch,
        and the batches before a bad passage are kept.

        Args:
            split: Whether to split text into sections. By default, only passages without an id are.
            section_words: The most words in a section. Default 110.
            splitter: Your own function from a text to its pieces, or an object with `split_text`.
            vectors: An array or a .npy file with this model's vector for each passage, in order.
        """
        if isinstance(passages, str | Mapping | Passage):
            raise InputError("add takes a list of passages. Put a single one in brackets.")
        splitting = Splitter(lambda: self.encoder, section_words, splitter)
        records = _records(passages, split if vectors is None else False)
        with self._writing() as writer:

            def claimed(record: Record) -> list[Entry]:
                passage = writer.claim(record.passage)
                given_id = None if passage.id == record.passage.id else record.passage.id
                return _entries(dataclasses.replace(record, passage=passage), given_id, splitting)

            entries: Iterable[list[Entry]] = map(claimed, records)
            if isinstance(passages, Sequence) or vectors is not None:
                entries = list(entries)
                vectors = self._checked(vectors, len(entries))
                writer.check(entries)
            self._store(writer, entries, vectors)
        return writer.changes

    def add_files(
        self,
        *paths: _Path,
        id_field: str | None = None,
        text_field: str | None = None,
        title_field: str | None = None,
        split: bool | None = None,
        prune: bool = False,
        vectors: VectorsOrFile | None = None,
        progress: Callable[[int, int], object] | None = None,
        metadata: Mapping[str, Any] | None = None,
        on_error: Literal["raise", "skip"] | None = None,
        section_words: int | None = None,
        splitter: UsersSplitter | None = None,
        code: bool = False,
        include: Globs = None,
        exclude: Globs = None,
        replace: bool = False,
        encoding: str | None = None,
    ) -> Changes:
        """Add files and folders. All are checked before anything is written.

        A file replaces all that it gave before, and nothing else. After an interruption, call it
        again: what was stored is not encoded again.

        Args:
            split: As for `add`. Documents, unlike records, are split unless it is False.
            prune: Remove passages that came from these paths and are no longer there.
            vectors: As for `add`.
            progress: Called with the number of records done, and their total.
            metadata: Added to every passage, in place of a field of the same name.
            on_error: "skip" indexes the rest, and lists bad files and records in `skipped`.
                "raise" stops at the first. By default, only a folder's documents are skipped.
            section_words, splitter: As for `add`.
            code: Read source code too, and honour .gitignore.
            include, exclude: Globs as in .gitignore, from the given folder.
            replace: Let records replace those of the same id from other files, and `metadata`
                change the values that a file was indexed with.
            encoding: That of text files without a byte-order mark. Default UTF-8.
        """
        check_choice("on_error", on_error or "raise", ("raise", "skip"))
        if not isinstance(metadata := metadata or {}, Mapping):
            raise InputError(
                f'metadata must be a mapping such as {{"team": "a"}}, not {metadata!r}.'
            )
        tags = json.loads(metadata_json(Passage(text="", metadata=dict(metadata))))
        roots = [Path(path).expanduser() for path in paths]
        splitting = Splitter(lambda: self.encoder, section_words, splitter)
        with closing(StagedRecords()) as records, self._writing() as writer:
            files = FileReader(
                Fields(id_field, text_field, title_field),
                split if vectors is None else False,
                tags,
                on_error,
                code,
                include,
                exclude,
                writer.tenant_field,
                encoding,
            )
            files.stage(roots, records)
            with writer.database.transaction():
                plan = ImportPlanner(
                    writer.database, files, records, roots, prune=prune, replace=replace
                ).plan()
            files.notes += plan.notes
            count = len(records)
            changes = writer.changes
            changes.gone = plan.gone
            changes.skipped = as_skipped(files.notes, is_partial=False)
            changes.left_out = as_skipped(files.notes, is_partial=True)
            if not (count or prune or plan.dropped) and not (
                changes.skipped and on_error == "skip"
            ):
                causes = [one.cause for one in changes.skipped]
                cause = (
                    SOURCE_CODE
                    if SOURCE_CODE in causes
                    else next(iter(causes), "Check the path and any globs.")
                )
                raise InputError(f"There is no text in {', '.join(map(str, roots))}. {cause}")
            vectors = self._checked(vectors, count)
            writer.move(plan.moved)
            writer.dropped = plan.dropped
            named = map(plan.named, records)
            entries = (_entries(*pair, splitting) if pair else [] for pair in named)
            self._store(writer, entries, vectors, lambda done: progress and progress(done, count))
            writer.delete(sorted(plan.dropped))
            writer.keep_notes(roots, files.notes, tags)
        _warn_of(changes)
        return changes

    def get(self, id: str) -> Passage | None:
        """The passage, or the whole of a document that was split."""
        with self.reader.snapshot() as database:
            passage = database.passage(as_id(id))
            pieces = [] if passage else database.pieces(as_id(id))
        return joined(pieces) if pieces else passage

    def info(self) -> dict[str, Any]:
        """Its model, counts, size, fields with typical values, and what imports did not take."""
        with self.reader.snapshot() as database:
            return catalog.summary(database)

    def ls(
        self,
        ids: Iterable[str] | None = None,
        *,
        path: _Path | None = None,
        filter: FilterSpec = None,
    ) -> list[catalog.Listed]:
        """The documents and records, or those that meet all that is given.

        Args:
            path: A file or folder on disk that they came from.
        """
        with self.reader.snapshot() as database:
            return catalog.documents(
                database, _ids(ids), Path(path).expanduser() if path else None, filter
            )

    def show(self, id: str) -> list[Passage]:
        """A document as the pieces that are stored, or else the one passage of this id."""
        if found := self.reader.pieces(as_id(id)) or list(filter(None, [self.get(id)])):
            return found
        raise InputError(f"The index has no document {id!r}. ls lists the ids.")

    def delete(
        self,
        ids: Iterable[str] | None = None,
        *,
        path: _Path | None = None,
        filter: FilterSpec = None,
    ) -> int:
        """Remove what `ls` lists for the same arguments, and say how many passages there were."""
        wanted, narrows = _ids(ids), bool(path) or all_of(filter) is not None
        if wanted is None and not narrows:
            raise InputError("Say what to delete: ids, a path or a filter.")
        with self._writing() as writer:
            if narrows:
                listed = self.ls(wanted, path=path, filter=filter)
                wanted, files = [one["id"] for one in listed], {one["file"] for one in listed}
                with writer.database.transaction(write=True):
                    catalog.check_whole(writer.database, listed)
                    writer.database.replace_notes(files.__contains__, [], None)
            with writer.database.transaction():
                catalog.check_no_pieces(writer.database, wanted or ())
            for batch in batches(wanted or (), BATCH_SIZE):
                writer.delete(batch)
        return writer.changes.removed

    def close(self) -> None:
        """Release the files and the memory now, without waiting for garbage collection."""
        self._is_closed = True
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        with self.reader.snapshot() as database:
            return database.count()

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r}, model={self.model!r})"

    @cached_property
    def encoder(self) -> Encoder:
        profile = Profile.from_stored(self.reader.settings["profile"])
        settings = (profile, self._device, self._runtime, self._threads)
        if self._model_folder is None:
            return load_encoder(self._server or self.model, self.revision, *settings)
        encoder = load_encoder(Path(self._model_folder).expanduser().absolute(), None, *settings)
        with self.reader.snapshot() as database:
            sample = list(islice(database.passages_after(0), 1))
            _, stored = database.vectors([row for row, _ in sample])
        if encoder.dimension != self.reader.settings["dimension"] or any(
            encoder.encode_passages([passage.indexed_text])[0] @ stored[0] < 0.99
            for _, passage in sample
        ):
            raise ModelError(
                f"{self._model_folder} does not give the vectors of {self.model}, with which the "
                "index was built. Give a folder that holds that model."
            )
        return encoder

    def check_language(self, language: str | None) -> None:
        if language not in (None, own := self.reader.analyzer.language):
            raise InputError(
                f"The index {self.path} was built for {own}, not {language}. Leave the language "
                "out, or build a new index."
            )

    def _checked(self, vectors: VectorsOrFile | None, count: int) -> Any:
        dimension = self.reader.settings["dimension"]
        return None if vectors is None else checked_vectors(vectors, count, dimension)

    def _store(
        self,
        writer: Writer,
        records: Iterable[list[Entry]],
        vectors: Any,
        on_batch: Callable[[int], object] = lambda _: None,
    ) -> None:
        """Each record comes as its entries. One that has none is passed over, with its vector."""
        done = cut_short = 0
        limit = self.reader.settings["profile"]["passage_tokens"]
        size = BATCH_SIZE if vectors is None else 16 * BATCH_SIZE
        for batch in batches(records, size, weight=len):
            places = [done + n for n, record in enumerate(batch) if record]
            kept = list(filter(None, batch))
            writer.put(kept, None if vectors is None else unit(vectors[places]))
            cut_short += sum(EstimatedTokens().count(record[0].text) > 3 * limit for record in kept)
            done += len(batch)
            on_batch(done)
        if cut_short and writer.changes.encoded:
            warnings.warn(
                f"{cut_short:,} of {done:,} records are much longer than the encoder reads, so "
                "only BM25 finds their later parts. Pass split=True (--split) to index sections.",
                stacklevel=3,
            )

    def _writing(self) -> AbstractContextManager[Writer]:
        return writing(
            self.path, lambda texts: self.encoder.encode_passages(texts), self._wait, self._device
        )

    def query_encoder(self, query_model: _Path | None = None) -> Encoder:
        """That of `query_model`, else the one that `learn` adopted, else the index's own."""
        query_model = query_model or next(reversed(self.query_models()), self.model)
        if str(query_model) == self.model:
            return self.encoder
        encoder = load_encoder(query_model, None, None, self._device, self._runtime, self._threads)
        if self.revision not in (encoder.profile.passage_revision, encoder.revision):
            raise ModelError(
                f"{query_model} was not trained against this index's passage encoder "
                f"({self.model} at {self.revision}). Train one with `iter-plugins train --index`, "
                "or build a new index with this model."
            )
        return encoder

    def query_models(self) -> list[Path]:
        """Those that `learn` has adopted, oldest first."""
        with self.reader.snapshot() as database:
            return [self.path / name for name in database.settings().get("query_models", [])]

    def set_query_models(self, folders: Sequence[Path]) -> None:
        names = [folder.relative_to(self.path).as_posix() for folder in folders]
        with self._writing() as writer:
            writer.change_settings(query_models=names)


def _records(
    passages: Iterable[Passage | Mapping[str, Any]], split: bool | None
) -> Iterator[Record]:
    for number, passage in enumerate(passages, 1):
        with located(f"Passage {number}"):
            record = Record.of(as_passage(passage), split)
        yield record


def _entries(record: Record, given_id: str | None, splitter: Splitter) -> list[Entry]:
    """The record's pieces as they are stored, or the record itself."""
    pieces = [record.passage]
    if record.split:
        pieces = splitter.split(record.passage, record.marks, record.syntax)
    return [Entry.of(piece, record.origin, given_id) for piece in pieces]


def _ids(given: Iterable[str] | None) -> list[str] | None:
    return None if given is None else list(map(as_id, [given] if isinstance(given, str) else given))


def _checked_field(name: str | None) -> str | None:
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise InputError(f'tenant_field takes the name of a field, such as "tenant", not {name!r}.')
    return name


def _warn_of(changes: Changes) -> None:
    if changes.gone:
        logging.getLogger("iter_plugins").warning(
            "%d stored files are gone from disk. prune=True (--prune) removes them.", changes.gone
        )
    if missed := changes.skipped + changes.left_out:
        sources = sum(one.cause == SOURCE_CODE for one in missed)
        logging.getLogger("iter_plugins").warning(
            "Not taken: %d files or records%s and %d parts, as in %r. The result lists them.",
            len(changes.skipped),
            f" ({sources} source files, which need code=True)" * bool(sources),
            *(len(changes.left_out), missed[0].path),
        )


def _check_unused(folder: Path) -> None:
    if (folder / DATABASE).exists():
        raise StorageError(f"{folder} already holds an index. Open it with Index.open.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StorageError(f"{folder} is not an empty folder. Give the index a new or empty one.")
