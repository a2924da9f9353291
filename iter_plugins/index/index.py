"""The `Index` class: creating and opening an index, and adding, listing and deleting passages."""

from __future__ import annotations

import json
import logging
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, Self, get_args

from iter_plugins.core.errors import InputError, ModelError, StorageError, check_choice, check_count
from iter_plugins.core.filters import FilterSpec, all_of
from iter_plugins.core.passages import Passage, as_id, as_passage, digest
from iter_plugins.encoders.base import EmbeddingServer, Encoder, unit
from iter_plugins.encoders.loading import Model, load_encoder
from iter_plugins.encoders.profiles import stored_profile
from iter_plugins.encoders.published import SMALL_REVISION, has_torch
from iter_plugins.index import catalog, engines
from iter_plugins.index.backend import Backend
from iter_plugins.index.encoding import BackgroundEncoding, Progress, encode_missing
from iter_plugins.index.entries import Entry
from iter_plugins.index.identity import Name
from iter_plugins.index.importing import Import, Preparer
from iter_plugins.index.writer import Changes, Writer, batches
from iter_plugins.ingest.files import Fields, FileReader, Reading
from iter_plugins.ingest.records import (
    Record,
    metadata_json,
)
from iter_plugins.ingest.splitting import Capacity, Splitter, UsersSplitter, joined
from iter_plugins.ingest.vectors import VectorsOrFile, given_vectors
from iter_plugins.ingest.walk import SOURCE_CODE, Globs
from iter_plugins.system.files import located
from iter_plugins.system.processes import remove_with
from iter_plugins.text.words import Language, analyzer_for

BATCH_SIZE = 512
"""About how many passages `Index.add` writes at once, or 16 times as many with given vectors."""
Encode = Literal["now", "background", "later"]
"""When new passages get their vectors."""
_Path = str | os.PathLike[str]
_SAME_VECTOR_SIMILARITY = 0.99
"""The cosine similarity from which a stand-in model counts as giving a stored vector."""


class Index:
    """Passages and their vectors in a folder or on a cluster, bound to one model.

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
        connection: Mapping[str, Any] | None = None,
    ) -> None:
        """Open an existing index. `Index.open` does the same.

        Args:
            path: Its folder, or its address on a cluster: `opensearch+https://host:9200/name`.
            device: Where the model runs: "cpu", "cuda", "mps" and so on. By default, the best
                there is. Several, as "cuda:0,cuda:1", share the encoding of passages.
            runtime: "auto" runs a small model in ONNX Runtime on a CPU, "torch" never does, and
                "int8" trades a little accuracy for faster queries.
            wait: Seconds that a write waits for another writer before it fails.
            server: A server of the index's model, which then does the encoding. Also use it to
                give the key of the server that the index was built with, as keys are not stored.
            model: A folder that holds the index's model, where the hub cannot be reached.
            threads: How many threads encode on a CPU. By default, all that the process may use.
            tenant_field: The metadata field that names a passage's tenant. It is stored if the
                index has none yet, and must otherwise be the one that the index has.
            connection: For a cluster: arguments of `opensearchpy.OpenSearch`, such as `http_auth`
                and `ca_certs`. They are never stored.

        Raises:
            StorageError: There is no index at `path`, or it cannot be read.
            InputError: An option is invalid, or does not fit the index.
        """
        self._device = device
        self._runtime = runtime
        self._wait = wait
        self._model_folder = model
        self._threads = threads
        if threads is not None:
            check_count("threads", threads)
        self._backend = engines.open_backend(path, device, connection)
        self.path: Any = self._backend.location
        """The index's folder as a `Path`, or its address on a cluster as a string."""
        self._background = BackgroundEncoding()
        self._is_closed = False
        stored = self.backend.settings.get("server")
        self._server = server or (EmbeddingServer(**stored) if stored else None)
        if server is not None and server.model != self.model:
            raise InputError(f"The index needs a server of {self.model}, not of {server.model}.")
        if _checked_field(tenant_field) not in (None, self.tenant_field):
            self._set_tenant_field(tenant_field)

    @classmethod
    def create(
        cls,
        path: _Path | None,
        model: Model | None = "auto",
        *,
        revision: str | None = None,
        device: str | None = None,
        runtime: str = "auto",
        structure: str = "auto",
        language: Language | None = None,
        threads: int | None = None,
        tenant_field: str | None = None,
        connection: Mapping[str, Any] | None = None,
    ) -> Self:
        """Make an empty index, and return it open.

        Args:
            path: A new or empty folder, or `opensearch+https://host:9200/name`. None makes a
                temporary index.
            model: A hub id, a folder, an `EmbeddingServer`, or "auto" to suit this machine.
                None searches by words alone, and needs no download.
            revision: The hub model's branch, tag or commit.
            device: "cpu", "cuda", "mps" and so on. By default, the best there is. Several, as
                "cuda:0,cuda:1", share the encoding of passages.
            runtime: "auto" runs a small model in ONNX Runtime on a CPU, "torch" never does, and
                "int8" trades a little accuracy for faster queries.
            structure: How a folder's vectors are searched: "exact", "compressed" (product
                quantisation) or "ivf" (an inverted file). "auto" chooses by the index's size.
            language: The language whose stemmer and stop words BM25 uses. Default "english".
            threads: How many threads encode on a CPU. By default, all that the process may use.
            tenant_field: The metadata field that names a passage's tenant. No import then
                replaces or prunes another tenant's passages.
            connection: For a cluster: arguments of `opensearchpy.OpenSearch`, such as `http_auth`
                and `ca_certs`. They are never stored.
        """
        _checked_field(tenant_field)
        analyzer = analyzer_for(language or "english")
        check_choice("structure", structure, ("auto", "exact", "compressed", "ivf"))
        if path is not None:
            engines.check_unused(path, connection)
        encoder = None
        if model is not None:
            encoder = load_encoder(model, revision, None, device, runtime, threads)
        settings = {
            "id": uuid.uuid4().hex,
            "structure": structure,
            "language": analyzer.language,
            "tenant_field": tenant_field,
            **_settings_of(model, encoder),
        }
        location = tempfile.mkdtemp(prefix="iter-index-") if path is None else path
        engines.create_backend(location, settings, encoder, connection)
        index = cls(
            location, device=device, runtime=runtime, threads=threads, connection=connection
        )
        if encoder is not None:
            index.encoder = encoder
        if path is None:
            remove_with(index, Path(location))
        return index

    @classmethod
    def open(cls, path: _Path, **options: Any) -> Self:
        """Open an existing index, and return it.

        Args:
            path: Its folder, or its address on a cluster: `opensearch+https://host:9200/name`.
            **options: The keyword arguments of `Index`, such as `device` and `connection`.
        """
        return cls(path, **options)

    @property
    def backend(self) -> Backend:
        """The backend that stores the index.

        It is opened again once another index has replaced this one at its path. Until the new index
        is whole, the old one serves. If it has another model or language, this raises ModelError.
        """
        old = self._backend
        if not self._is_closed and old.is_replaced():
            with suppress(StorageError):
                new = old.reopened()
                model_keys = ("revision", "profile", "dimension")
                has_other_model = any(new.settings[key] != old.settings[key] for key in model_keys)
                if has_other_model or new.analyzer is not old.analyzer:
                    raise ModelError(
                        f"{self.path} now has another model or language. Open it again."
                    )
                self._backend = new
        return self._backend

    @property
    def tenant_field(self) -> str | None:
        """The metadata field that names a passage's tenant. None if the index has no tenants."""
        with self.backend.snapshot() as records:
            return records.settings().get("tenant_field")

    @property
    def model(self) -> str | None:
        """The encoder's hub id or folder. None for an index of words alone."""
        model: str | None = self.backend.settings["model"]
        return model

    @property
    def revision(self) -> str | None:
        """The revision of the model that the index was built with, or None if there is none."""
        revision: str | None = self.backend.settings["revision"]
        return revision

    def add(
        self,
        passages: Iterable[Passage | Mapping[str, Any]],
        *,
        split: bool | None = None,
        vectors: VectorsOrFile | None = None,
        section_words: int | None = None,
        splitter: UsersSplitter | None = None,
        encode: Encode = "now",
    ) -> Changes:
        """Add passages. One with an existing id replaces it; known text is not encoded again.

        A list is checked whole before anything is written. A generator is stored batch by batch,
        and the batches before a bad passage are kept.

        Args:
            passages: `Passage` objects, or mappings with a "text" and optionally an "id" and a
                "title". A mapping's other fields become metadata.
            split: Whether to split text into sections. By default, only passages without an id are.
            vectors: An array or a .npy file with this model's vector for each passage, in order.
                Or ITER's `index.faiss`, with the ids in `index.lookup.pkl` beside it. With
                vectors, nothing is split, and a generator too is checked whole.
            section_words: The most words in a section. Default 110.
            splitter: Your own function from a text to its pieces, or an object with `split_text`.
            encode: When passages get their vectors. They can be searched by words before that.
                "now" encodes before it returns, "background" in a thread, and "later" leaves it
                to `encode()`.

        Returns:
            The numbers of passages that were added, replaced, unchanged and removed.
        """
        if isinstance(passages, str | Mapping | Passage):
            raise InputError("add takes a list of passages. Put a single one in brackets.")
        check_choice("encode", encode, get_args(Encode))
        preparer = Preparer(self._splitter(section_words, splitter), self.backend.analyzer)
        records = _records(passages, split if vectors is None else False)
        with self._writing() as writer:
            entries: Iterable[list[Entry]] = (
                preparer.entries(record, Name(record.passage.id, writer.claim(record.passage).id))
                for record in records
            )
            if isinstance(passages, Sequence) or vectors is not None:
                entries = list(entries)
                ids = [record[0].given_id or record[0].owner for record in entries]
                vectors = self._checked_vectors(vectors, ids)
                writer.check(entries)
            _store(writer, entries, vectors)
        return self._with_vectors(writer.changes, encode)

    def add_files(
        self,
        *paths: _Path,
        id_field: str | None = None,
        text_field: str | None = None,
        title_field: str | None = None,
        split: bool | None = None,
        prune: bool = False,
        vectors: VectorsOrFile | None = None,
        progress: Progress | None = None,
        metadata: Mapping[str, Any] | None = None,
        on_error: Literal["raise", "skip"] | None = None,
        section_words: int | None = None,
        splitter: UsersSplitter | None = None,
        code: bool = False,
        include: Globs = None,
        exclude: Globs = None,
        replace: bool = False,
        encoding: str | None = None,
        ocr: bool = False,
        encode: Encode = "now",
    ) -> Changes:
        """Add files and folders. Records are checked first, and documents then stream in.

        A file replaces all that it gave before, and nothing else. One that has not changed is not
        read again. After an interruption, call it again: what was stored is not encoded again.

        Args:
            *paths: The files and folders to read. A table, such as a CSV or JSON Lines file, gives
                a record for each row. Any other file is one document.
            id_field: The field with a record's id. By default "id", "_id" or "docid".
            text_field: The field with a record's text. By default "text", "contents", "content"
                or "page_content".
            title_field: The field with a record's title. By default "title".
            split: Whether to split text into sections. By default, documents and records without
                an id are.
            prune: Remove passages that came from these paths and are no longer there.
            vectors: This model's vector for each record, in the forms that `add` takes. With
                vectors, nothing is split.
            progress: Called with the number of records and documents stored, and their total.
            metadata: Added to every passage, in place of a field of the same name.
            on_error: "skip" indexes the rest, and lists bad files and records in `skipped`.
                "raise" stops at the first. By default, only a folder's documents are skipped.
            section_words: The most words in a section. Default 110.
            splitter: Your own function from a text to its pieces, or an object with `split_text`.
            code: Read source code too, and honour .gitignore.
            include: Read only the files that match these globs. They are written as in
                .gitignore, from the given folder.
            exclude: Leave out the files that match these globs, written in the same way.
            replace: Let records replace those of the same id from other files, and `metadata`
                change the values that a file was indexed with.
            encoding: The encoding of text files without a byte-order mark. Default UTF-8.
            ocr: Read the scanned pages of PDF files. Needs the `ocr` extra.
            encode: When passages get their vectors: "now" before it returns, "background" in a
                thread, and "later" when you call `encode()`.

        Returns:
            The numbers of passages that changed, and what was skipped or left out.
        """
        check_choice("on_error", on_error or "raise", ("raise", "skip"))
        metadata = metadata or {}
        if not isinstance(metadata, Mapping):
            raise InputError(
                f'metadata must be a mapping such as {{"team": "a"}}, not {metadata!r}.'
            )
        tags = json.loads(metadata_json(Passage(text="", metadata=dict(metadata))))
        roots = [Path(path).expanduser() for path in paths]
        check_choice("encode", encode, get_args(Encode))
        splitting = self._splitter(section_words, splitter)
        with self._writing() as writer:
            reading = Reading(
                fields=Fields(id_field, text_field, title_field),
                split=split if vectors is None else False,
                metadata=tags,
                on_error=on_error,
                code=code,
                tenant_field=writer.tenant_field,
                encoding=encoding,
                ocr=ocr,
            )
            files = FileReader(reading, include, exclude)
            # Given vectors belong to records by position, so documents stream only without them.
            if vectors is None:
                files.documents = {}
            if vectors is None and splitter is None:
                files.options_digest = digest(section_words, version("iter-plugins"))
            preparer = Preparer(splitting, self.backend.analyzer, reading)
            job = Import(writer, files, preparer, roots, prune, replace, progress)
            job.run(lambda ids: self._checked_vectors(vectors, ids))
        _warn_of(writer.changes, self.path)
        return self._with_vectors(writer.changes, encode)

    def encode(self, *, model: Model | None = None, progress: Progress | None = None) -> int:
        """Give vectors to the passages that lack them.

        Searching and writing go on meanwhile. After an interruption, call it again.

        Args:
            model: The model for an index that has none, as for `create`. Retrievers that were
                built before go on searching by words.
            progress: Called with the number of passages done, and their total.

        Returns:
            How many texts were encoded. A text that the index has a vector for is not counted.
        """
        if model is not None and self.model is None:
            self._adopt(model)
        elif str(getattr(model, "model", model)) not in ("None", "auto", self.model):
            raise InputError(
                f"The index was built with {self.model}. Leave model out, or build a new index."
            )
        if self.model is None:
            raise InputError(
                'The index has no model. Name one, as in encode(model="auto") (--model auto).'
            )
        return encode_missing(self.backend, lambda: self.encoder, progress)

    def get(self, id: str) -> Passage | None:
        """Return a passage, or a split document joined into one. None if the id is unknown.

        Args:
            id: The id of a passage or a document, as `ls` lists it.
        """
        with self.backend.snapshot() as records:
            passage = records.passage(as_id(id))
            pieces = [] if passage else records.pieces(as_id(id))
        return joined(pieces) if pieces else passage

    def info(self) -> dict[str, Any]:
        """Return a summary of the index.

        Returns:
            A dictionary with the settings (`model`, `revision`, `dimension`, `tenant_field`,
            `language`), the counts (`passages`, `encoded`, `documents`, `files`, `bytes`), each
            metadata field's number of values and commonest values (`fields`), and what imports
            did not take (`skipped`, `left_out`).
        """
        return catalog.summary(self.backend)

    def ls(
        self,
        ids: Iterable[str] | None = None,
        *,
        path: _Path | None = None,
        filter: FilterSpec = None,
    ) -> list[catalog.Listed]:
        """List the documents and records: all of them, or those that meet every given condition.

        Args:
            ids: The ids of the documents, records or passages to list.
            path: A file or folder on disk that they came from.
            filter: A metadata filter that their passages must pass.

        Returns:
            A dictionary for each, sorted by id, with its `id`, `title` and `file`, and the number
            of `passages` and `characters` that meet the conditions.
        """
        place = Path(path).expanduser() if path else None
        return catalog.documents(self.backend, _ids(ids), place, filter)

    def show(self, id: str) -> list[Passage]:
        """Return the stored pieces of a document in order, or else the one passage with this id.

        Args:
            id: The id of a document or a passage, as `ls` lists it.

        Raises:
            InputError: The index has no such id.
        """
        with self.backend.snapshot() as records:
            pieces = records.pieces(as_id(id))
        if pieces:
            return pieces
        if passage := self.get(id):
            return [passage]
        raise InputError(f"The index has no document {id!r}. ls lists the ids.")

    def delete(
        self,
        ids: Iterable[str] | None = None,
        *,
        path: _Path | None = None,
        filter: FilterSpec = None,
    ) -> int:
        """Delete the documents and records that `ls` lists for the same arguments.

        Args:
            ids: The ids of the documents and records to delete. Unknown ids are ignored.
            path: A file or folder on disk that they came from.
            filter: A metadata filter that their passages must pass.

        Returns:
            The number of passages that were deleted.

        Raises:
            InputError: No argument is given, or only some pieces of a document are chosen.
        """
        wanted = _ids(ids)
        narrows = bool(path) or all_of(filter) is not None
        if wanted is None and not narrows:
            raise InputError("Say what to delete: ids, a path or a filter.")
        with self._writing() as writer:
            if narrows:
                listed = self.ls(wanted, path=path, filter=filter)
                wanted = [document["id"] for document in listed]
                files = {document["file"] for document in listed}
                with writer.writes.snapshot() as records:
                    catalog.check_whole(records, listed)
                writer.writes.replace_notes(files.__contains__, [], None)
            with writer.writes.snapshot() as records:
                catalog.check_no_pieces(records, wanted or ())
            writer.delete(wanted or ())
        return writer.changes.removed

    def close(self) -> None:
        """Release the files and the memory now, without waiting for garbage collection.

        Background encoding is stopped first, after its current batch.
        """
        self._background.stop()
        self._is_closed = True
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """Return the number of passages."""
        with self.backend.snapshot() as records:
            return records.count()

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r}, model={self.model!r})"

    @cached_property
    def encoder(self) -> Encoder:
        """The encoder of the index's model, loaded on first use. The index must have a model.

        Raise ModelError if a stand-in, such as the `model=` folder, gives other vectors than the
        stored ones.
        """
        assert self.model is not None
        profile = stored_profile(self.model, self.backend.settings["profile"])
        settings = (profile, self._device, self._runtime, self._threads)
        if self._model_folder is None:
            encoder = load_encoder(self._server or self.model, self.revision, *settings)
            if self._server or has_torch() or self.revision == SMALL_REVISION:
                return encoder
            stand_in = "The published export"
            remedy = "Install the extra iter-plugins[torch]."
        else:
            stand_in = str(Path(self._model_folder).expanduser().absolute())
            remedy = "Give a folder that holds that model."
            encoder = load_encoder(stand_in, None, *settings)
        if not self._gives_stored_vectors(encoder):
            raise ModelError(
                f"{stand_in} does not give the vectors of {self.model}, with which the index was "
                f"built. {remedy}"
            )
        return encoder

    def _gives_stored_vectors(self, encoder: Encoder) -> bool:
        """Return whether an encoder reproduces the index's vectors, judged by one passage.

        While no passage is encoded, only the dimension is compared.
        """
        if encoder.dimension != self.backend.settings["dimension"]:
            return False
        with self.backend.snapshot() as records:
            sample = records.first_encoded()
        if sample is None:
            return True
        passage, vector = sample
        similarity = encoder.encode_passages([passage.indexed_text])[0] @ vector
        return bool(similarity >= _SAME_VECTOR_SIMILARITY)

    def check_language(self, language: str | None) -> None:
        """Raise InputError if the index was built for another language.

        Args:
            language: The language that the caller expects. None accepts any.
        """
        own = self.backend.analyzer.language
        if language not in (None, own):
            raise InputError(
                f"The index {self.path} was built for {own}, not {language}. Leave the language "
                "out, or build a new index."
            )

    def _checked_vectors(self, vectors: VectorsOrFile | None, ids: Iterable[str]) -> Any:
        """Return the caller's vectors for these ids, loaded and checked. None if none are given."""
        if vectors is not None and self.model is None:
            raise InputError("Vectors need an index of the model that made them. This has none.")
        dimension = self.backend.settings["dimension"]
        return None if vectors is None else given_vectors(vectors, list(ids), dimension)

    def _splitter(self, section_words: int | None, users_own: UsersSplitter | None) -> Splitter:
        """Return a splitter that loads the model only when there is something to split."""
        return Splitter(
            cache(lambda: Capacity.of(self.encoder if self.model else None)),
            section_words,
            users_own,
        )

    def _with_vectors(self, changes: Changes, when: Encode) -> Changes:
        """Encode all passages that lack vectors now, in the background or not at all.

        Return `changes`, whose `encoded` is set for "now". Without a model, nothing is encoded.
        """
        if self.model is not None and when == "now":
            changes.encoded = self.encode()
        elif self.model is not None and when == "background":
            self.encode_in_background()
        return changes

    def encode_in_background(self) -> None:
        """Start `encode` in a thread and return. The thread ends with `close` or the process."""
        self._background.start(
            lambda is_stopped: encode_missing(self.backend, lambda: self.encoder, None, is_stopped)
        )

    def _set_tenant_field(self, tenant_field: str | None) -> None:
        """Store the tenant field. Raise InputError if the index already has another."""
        with self._writing() as writer:
            if writer.tenant_field not in (None, tenant_field):
                raise InputError(
                    f"The index keeps its tenants apart by {writer.tenant_field!r}, not by "
                    f"{tenant_field!r}. Leave tenant_field out, or build a new index."
                )
            writer.writes.change_settings(tenant_field=tenant_field)

    def _adopt(self, model: Model) -> None:
        """Give a model to an index that has none, and store it in the settings."""
        encoder = load_encoder(model, None, None, self._device, self._runtime, self._threads)
        engines.check_can_rank(encoder, proposes_by_vector=self.backend.proposes_by_vector)
        settings = _settings_of(model, encoder)
        with self._writing() as writer:
            with writer.writes.snapshot() as records:
                other = records.settings()["model"]
            if other not in (None, encoder.name):
                raise InputError(f"The index has just been given {other}. Open it again.")
            writer.writes.change_settings(**settings)
        self._backend = self._backend.reopened()
        self.encoder = encoder

    @contextmanager
    def _writing(self) -> Iterator[Writer]:
        """Hold the turn to write for the length of the block, and yield its writer."""
        with self.backend.writing(self._wait) as writes:
            yield Writer(writes)

    def query_encoder(self, query_model: _Path | None = None) -> Encoder | None:
        """Return the encoder for queries, or None if the index has no model.

        Args:
            query_model: The folder or hub id of a model that was trained against this index. By
                default, the latest one that `learn` adopted, or else the index's own model.

        Raises:
            ModelError: The model was not trained against this index's passage encoder.
            InputError: A `query_model` is given, and the index has no model.
        """
        if self.model is None:
            if query_model is not None:
                raise InputError("query_model needs an index with vectors, and this has no model.")
            return None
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

    def learning_folder(self) -> Path:
        """Return the folder in which `learn` keeps the ranker and the query models.

        Raises:
            InputError: The index is on a cluster, which has no such folder.
        """
        if self.backend.folder is None:
            raise InputError(
                "An index on a cluster cannot keep what is learnt. Use `learn --ranker --out FILE` "
                "or `train --index`, and give the result to each server as ranker= or query_model=."
            )
        return self.backend.folder

    def query_models(self) -> list[Path]:
        """Return the folders of the query models that `learn` has adopted, oldest first."""
        with self.backend.snapshot() as records:
            names = records.settings().get("query_models", [])
        return [self.learning_folder() / name for name in names]

    def set_query_models(self, folders: Sequence[Path]) -> None:
        """Replace the list of adopted query models.

        Args:
            folders: The models' folders, inside `learning_folder()` and oldest first. The last
                one encodes queries by default.
        """
        names = [folder.relative_to(self.learning_folder()).as_posix() for folder in folders]
        with self._writing() as writer:
            writer.writes.change_settings(query_models=names)


def _records(
    passages: Iterable[Passage | Mapping[str, Any]], split: bool | None
) -> Iterator[Record]:
    """Yield each passage as a checked record. An error names the passage's position."""
    for number, passage in enumerate(passages, 1):
        with located(f"Passage {number}"):
            record = Record.of(as_passage(passage), split)
        yield record


def _store(writer: Writer, records: Iterable[list[Entry]], vectors: Any) -> None:
    """Write records, each given as its entries, in batches. `vectors` has one each, or is None."""
    batch_size = BATCH_SIZE if vectors is None else 16 * BATCH_SIZE
    done = 0
    for batch in batches(records, batch_size, weight=len):
        positions = list(range(done, done + len(batch)))
        writer.put(batch, None if vectors is None else unit(vectors[positions]))
        done += len(batch)


def _settings_of(model: Model | None, encoder: Encoder | None) -> dict[str, Any]:
    """Return the settings in which an index stores its model.

    Raise ModelError if the model was trained for queries only.
    """
    if encoder is None:
        return {"model": None, "revision": None, "dimension": 0, "profile": None}
    if encoder.profile.passage_revision:
        raise ModelError(
            f"{model} was trained for queries only. Give it as query_model= to the index that "
            "it was trained against."
        )
    return {
        "model": encoder.name,
        "revision": encoder.revision,
        "dimension": encoder.dimension,
        "profile": encoder.profile.model_dump(),
        # A model that ranks alone reads only a passage's start, as it was published.
        "windows": encoder.profile.lexical_weight > 0,
        "server": model.without_key() if isinstance(model, EmbeddingServer) else None,
    }


def _ids(given: Iterable[str] | None) -> list[str] | None:
    """Return the given ids as a checked list, or None for None. A lone string is one id."""
    if given is None:
        return None
    if isinstance(given, str):
        return [as_id(given)]
    return list(map(as_id, given))


def _checked_field(name: str | None) -> str | None:
    """Return the name of a tenant field unchanged. Raise InputError if it is blank or no string."""
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise InputError(f'tenant_field takes the name of a field, such as "tenant", not {name!r}.')
    return name


def _warn_of(changes: Changes, location: object) -> None:
    """Log warnings about stored files that are gone, and about what an import did not take."""
    if changes.gone:
        logging.getLogger("iter_plugins").warning(
            "%d stored files are gone from disk. prune=True (--prune) removes them.", changes.gone
        )
    if missed := changes.skipped + changes.left_out:
        sources = sum(skipped.cause == SOURCE_CODE for skipped in missed)
        logging.getLogger("iter_plugins").warning(
            "Not taken: %d files or records%s and %d parts, as in %r. "
            "The result lists them, and so does `iter-plugins info %s`.",
            len(changes.skipped),
            f" ({sources} source files, which need code=True)" if sources else "",
            len(changes.left_out),
            missed[0].path,
            location,
        )
