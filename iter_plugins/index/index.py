"""The public face of an index: it reads, splits, encodes and decides identity."""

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
Encode = Literal["now", "background", "later"]
_Path = str | os.PathLike[str]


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
        """Open an index. `Index.open` is the same.

        Args:
            path: Its folder, or its address on a cluster: `opensearch+https://host:9200/name`.
            wait: Seconds that a write waits for another writer before it fails.
            server: Encode here instead: a server of the same model, or the same one with its key.
            model: A folder that holds the index's model, where the hub cannot be reached.
            device: As for `create`, as are `runtime`, `threads`, `tenant_field` and `connection`.
        """
        self._device, self._runtime = device, runtime
        self._wait, self._model_folder, self._threads = wait, model, threads
        if threads is not None:
            check_count("threads", threads)
        self._backend = engines.open_backend(path, device, connection)
        self.path: Any = self._backend.location
        """Its folder as a `Path`, or its address."""
        self._background = BackgroundEncoding()
        self._is_closed = False
        stored = self.backend.settings.get("server")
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
                writer.writes.change_settings(tenant_field=tenant_field)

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
        """Make an empty index.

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
            structure: "exact", "compressed" or "ivf". "auto" goes by size.
            language: Whose stemmer and stop words BM25 uses. Default "english".
            threads: For encoding on a CPU. By default, as many as the process may use.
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
        """Open an index. It takes the options of `Index`."""
        return cls(path, **options)

    @property
    def backend(self) -> Backend:
        """A new one once the folder has been replaced. Until that is whole, the old one serves."""
        old = self._backend
        if not self._is_closed and old.is_replaced():
            with suppress(StorageError):
                new = old.reopened()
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
                self._backend = new
        return self._backend

    @property
    def tenant_field(self) -> str | None:
        with self.backend.snapshot() as records:
            return records.settings().get("tenant_field")

    @property
    def model(self) -> str | None:
        """The encoder's hub id or folder. None for an index of words alone."""
        model: str | None = self.backend.settings["model"]
        return model

    @property
    def revision(self) -> str | None:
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
            split: Whether to split text into sections. By default, only passages without an id are.
            section_words: The most words in a section. Default 110.
            splitter: Your own function from a text to its pieces, or an object with `split_text`.
            vectors: An array or a .npy file with this model's vector for each passage, in order.
                Or ITER's `index.faiss`, with the ids in `index.lookup.pkl` beside it.
            encode: When passages get their vectors. They can be searched by words before that.
                "now" encodes before it returns, "background" in a thread, and "later" leaves it
                to `encode()`.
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
                vectors = self._checked(
                    vectors, [record[0].given_id or record[0].owner for record in entries]
                )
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
            split: As for `add`. Documents, unlike records, are split unless it is False.
            prune: Remove passages that came from these paths and are no longer there.
            vectors, encode: As for `add`.
            progress: Called with the number of records and documents stored, and their total.
            metadata: Added to every passage, in place of a field of the same name.
            on_error: "skip" indexes the rest, and lists bad files and records in `skipped`.
                "raise" stops at the first. By default, only a folder's documents are skipped.
            section_words, splitter: As for `add`.
            code: Read source code too, and honour .gitignore.
            include, exclude: Globs as in .gitignore, from the given folder.
            replace: Let records replace those of the same id from other files, and `metadata`
                change the values that a file was indexed with.
            encoding: That of text files without a byte-order mark. Default UTF-8.
            ocr: Read the scanned pages of PDF files. Needs the `ocr` extra.
        """
        check_choice("on_error", on_error or "raise", ("raise", "skip"))
        if not isinstance(metadata := metadata or {}, Mapping):
            raise InputError(
                f'metadata must be a mapping such as {{"team": "a"}}, not {metadata!r}.'
            )
        tags = json.loads(metadata_json(Passage(text="", metadata=dict(metadata))))
        roots = [Path(path).expanduser() for path in paths]
        check_choice("encode", encode, get_args(Encode))
        splitting = self._splitter(section_words, splitter)
        with self._writing() as writer:
            reading = Reading(
                Fields(id_field, text_field, title_field),
                split if vectors is None else False,
                tags,
                on_error,
                code,
                writer.tenant_field,
                encoding,
                ocr,
            )
            files = FileReader(reading, include, exclude)
            if vectors is None:  # which belong to the records by their places
                files.documents = {}
            if vectors is None and splitter is None:
                files.options_digest = digest(section_words, version("iter-plugins"))
            preparer = Preparer(splitting, self.backend.analyzer, reading)
            job = Import(writer, files, preparer, roots, prune, replace, progress)
            job.run(lambda ids: self._checked(vectors, ids))
        _warn_of(writer.changes)
        return self._with_vectors(writer.changes, encode)

    def encode(self, *, model: Model | None = None, progress: Progress | None = None) -> int:
        """Give their vectors to the passages that lack them. Returns how many texts it encoded.

        Searching and writing go on meanwhile. After an interruption, call it again.

        Args:
            model: For an index that has none, as for `create`. Retrievers that were built before
                go on searching by words.
            progress: Called with the number of passages done, and their total.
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
        """The passage, or the whole of a document that was split."""
        with self.backend.snapshot() as records:
            passage = records.passage(as_id(id))
            pieces = [] if passage else records.pieces(as_id(id))
        return joined(pieces) if pieces else passage

    def info(self) -> dict[str, Any]:
        """Its model, counts, size, fields with typical values, and what imports did not take."""
        return catalog.summary(self.backend)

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
        place = Path(path).expanduser() if path else None
        return catalog.documents(self.backend, _ids(ids), place, filter)

    def show(self, id: str) -> list[Passage]:
        """A document as the pieces that are stored, or else the one passage of this id."""
        with self.backend.snapshot() as records:
            pieces = records.pieces(as_id(id))
        if found := pieces or list(filter(None, [self.get(id)])):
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
                with writer.writes.snapshot() as records:
                    catalog.check_whole(records, listed)
                writer.writes.replace_notes(files.__contains__, [], None)
            with writer.writes.snapshot() as records:
                catalog.check_no_pieces(records, wanted or ())
            writer.delete(wanted or ())
        return writer.changes.removed

    def close(self) -> None:
        """Release the files and the memory now, without waiting for garbage collection."""
        self._background.stop()
        self._is_closed = True
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        with self.backend.snapshot() as records:
            return records.count()

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r}, model={self.model!r})"

    @cached_property
    def encoder(self) -> Encoder:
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
        if encoder.dimension != self.backend.settings["dimension"]:
            return False
        with self.backend.snapshot() as records:
            sample = records.first_encoded()
        if sample is None:
            return True
        passage, vector = sample
        return bool(encoder.encode_passages([passage.indexed_text])[0] @ vector >= 0.99)

    def check_language(self, language: str | None) -> None:
        if language not in (None, own := self.backend.analyzer.language):
            raise InputError(
                f"The index {self.path} was built for {own}, not {language}. Leave the language "
                "out, or build a new index."
            )

    def _checked(self, vectors: VectorsOrFile | None, ids: Iterable[str]) -> Any:
        if vectors is not None and self.model is None:
            raise InputError("Vectors need an index of the model that made them. This has none.")
        dimension = self.backend.settings["dimension"]
        return None if vectors is None else given_vectors(vectors, list(ids), dimension)

    def _splitter(self, section_words: int | None, users_own: UsersSplitter | None) -> Splitter:
        return Splitter(
            cache(lambda: Capacity.of(self.encoder if self.model else None)),
            section_words,
            users_own,
        )

    def _with_vectors(self, changes: Changes, when: Encode) -> Changes:
        if self.model is not None and when == "now":
            changes.encoded = self.encode()
        elif self.model is not None and when == "background":
            self.encode_in_background()
        return changes

    def encode_in_background(self) -> None:
        """As `encode`, in a thread that ends with `close` or with the process."""
        self._background.start(
            lambda is_stopped: encode_missing(self.backend, lambda: self.encoder, None, is_stopped)
        )

    def _adopt(self, model: Model) -> None:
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
        with self.backend.writing(self._wait) as writes:
            yield Writer(writes)

    def query_encoder(self, query_model: _Path | None = None) -> Encoder | None:
        """That of `query_model`, else the one that `learn` adopted, else the index's own."""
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
        """Where `learn` keeps what the index has adopted."""
        if self.backend.folder is None:
            raise InputError(
                "An index on a cluster cannot keep what is learnt. Use `learn --ranker --out FILE` "
                "or `train --index`, and give the result to each server as ranker= or query_model=."
            )
        return self.backend.folder

    def query_models(self) -> list[Path]:
        """Those that `learn` has adopted, oldest first."""
        with self.backend.snapshot() as records:
            names = records.settings().get("query_models", [])
        return [self.learning_folder() / name for name in names]

    def set_query_models(self, folders: Sequence[Path]) -> None:
        names = [folder.relative_to(self.learning_folder()).as_posix() for folder in folders]
        with self._writing() as writer:
            writer.writes.change_settings(query_models=names)


def _records(
    passages: Iterable[Passage | Mapping[str, Any]], split: bool | None
) -> Iterator[Record]:
    for number, passage in enumerate(passages, 1):
        with located(f"Passage {number}"):
            record = Record.of(as_passage(passage), split)
        yield record


def _store(writer: Writer, records: Iterable[list[Entry]], vectors: Any) -> None:
    """Each record comes as its entries."""
    done = 0
    for batch in batches(records, BATCH_SIZE if vectors is None else 16 * BATCH_SIZE, weight=len):
        writer.put(
            batch, None if vectors is None else unit(vectors[list(range(done, done + len(batch)))])
        )
        done += len(batch)


def _settings_of(model: Model | None, encoder: Encoder | None) -> dict[str, Any]:
    """What an index keeps of its model."""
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
