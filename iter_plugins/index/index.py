"""The public face of an index folder."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from iter_plugins.core.batches import batches
from iter_plugins.core.errors import InputError, ModelError, StorageError, check_choice
from iter_plugins.core.lines import located
from iter_plugins.core.names import DATABASE
from iter_plugins.core.passages import Passage, as_id, as_passage
from iter_plugins.core.profile import Profile
from iter_plugins.core.vectors import unit
from iter_plugins.encoders.base import Encoder
from iter_plugins.encoders.loading import Model, load_encoder
from iter_plugins.encoders.server import EmbeddingServer
from iter_plugins.index.reader import Reader
from iter_plugins.index.store import Entry, Store
from iter_plugins.index.writer import Changes, Writer, entry_of, writing
from iter_plugins.ingest.files import Fields, StagedRecords, read_records
from iter_plugins.ingest.records import Record, VectorsOrFile, checked_vectors
from iter_plugins.ingest.splitting import Splitter, joined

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
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        if not (self.path / DATABASE).is_file():
            raise StorageError(
                f"{path} is not an index: it has no {DATABASE}. Check the path, or make one with "
                "Index.create or `iter-plugins index`."
            )
        self._device, self._runtime = device, runtime
        self._wait = wait
        self.reader = Reader(self.path)
        stored = self.reader.settings.get("server")
        self._server = server or (EmbeddingServer(**stored) if stored else None)
        if server is not None and server.model != self.model:
            raise InputError(f"The index needs a server of {self.model}, not of {server.model}.")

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
        """
        check_choice("structure", structure, ("auto", "exact", "compressed", "ivf"))
        if path is not None:
            _check_unused(Path(path).expanduser())
        encoder = load_encoder(model, revision, device=device, runtime=runtime)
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
            "profile": encoder.profile.model_dump(),
        }
        if isinstance(model, EmbeddingServer):
            settings["server"] = model.without_key()
        Store.create(folder / DATABASE, settings, dimension)
        index = cls(folder, device=device, runtime=runtime)
        index.encoder = encoder
        if path is None:
            weakref.finalize(index, shutil.rmtree, folder, ignore_errors=True)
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
    ) -> Self:
        """Open an index.

        Args:
            wait: Seconds that a write waits for another writer before it fails.
            server: Encode here instead: a server of the same model, or the same one with its key.
        """
        return cls(path, device=device, runtime=runtime, wait=wait, server=server)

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
    ) -> Changes:
        """Add passages. One with an existing id replaces it; known text is not encoded again.

        A list is checked whole before anything is written. A generator is stored batch by batch,
        and the batches before a bad passage are kept.

        Args:
            split: Whether to split text that is too long for the encoder. By default, only
                passages without an id are.
            vectors: An array or a .npy file with this model's vector for each passage, in order.
        """
        if isinstance(passages, str | Mapping | Passage):
            raise InputError("add takes a list of passages. Put a single one in brackets.")
        records: Iterable[Record] = _records(passages, split if vectors is None else False)
        if isinstance(passages, Sequence) or vectors is not None:
            records = list(records)
            vectors = self._checked(vectors, len(records))
        with self._writing() as writer:
            self._store(writer, records, vectors)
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
    ) -> Changes:
        """Add files and folders. All are checked before anything is written.

        After an interruption, call it again: what was stored is not encoded again.

        Args:
            split: As for `add`. Text, Markdown, HTML and PDF files are split unless it is False.
            prune: Remove passages that came from these paths and are no longer there.
            vectors: As for `add`.
            progress: Called with the number of records done, and their total.
        """
        roots = [Path(path).expanduser() for path in paths]
        fields = Fields(id_field, text_field, title_field)
        found = read_records(roots, fields, split if vectors is None else False)
        with closing(StagedRecords(found)) as records:
            if not records.count and not prune:
                raise InputError(
                    f"There is no text in {', '.join(map(str, roots))}. Check the path."
                )
            vectors = self._checked(vectors, records.count)
            with self._writing() as writer:
                self._store(
                    writer, records, vectors, lambda n: progress and progress(n, records.count)
                )
                if prune:
                    writer.prune(roots, records)
        return writer.changes

    def get(self, id: str) -> Passage | None:
        """The passage, or the whole of a document that was split."""
        with self.reader.snapshot() as store:
            passage = store.passage(as_id(id))
            pieces = [] if passage else store.pieces(as_id(id))
        return joined(pieces) if pieces else passage

    def delete(self, ids: Iterable[str]) -> int:
        """Remove passages, and say how many there were."""
        wanted = [as_id(one) for one in ([ids] if isinstance(ids, str) else ids)]
        with self._writing() as writer:
            for batch in batches(wanted, BATCH_SIZE):
                writer.delete(batch)
        return writer.changes.removed

    def close(self) -> None:
        """Release the files and the memory now, without waiting for garbage collection."""
        self.reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        with self.reader.snapshot() as store:
            return store.count()

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r}, model={self.model!r})"

    @cached_property
    def encoder(self) -> Encoder:
        profile = Profile.from_stored(self.reader.settings["profile"])
        return load_encoder(
            self._server or self.model, self.revision, profile, self._device, self._runtime
        )

    @cached_property
    def _splitter(self) -> Splitter:
        return Splitter(self.encoder)

    def _checked(self, vectors: VectorsOrFile | None, count: int) -> Any:
        dimension = self.reader.settings["dimension"]
        return None if vectors is None else checked_vectors(vectors, count, dimension)

    def _store(
        self,
        writer: Writer,
        records: Iterable[Record],
        vectors: Any,
        on_batch: Callable[[int], object] = lambda _: None,
    ) -> None:
        done = 0
        size = BATCH_SIZE if vectors is None else 16 * BATCH_SIZE
        for batch in batches(map(self._entries, records), size, weight=len):
            writer.put(batch, None if vectors is None else unit(vectors[done : done + len(batch)]))
            done += len(batch)
            on_batch(done)

    def _entries(self, record: Record) -> list[Entry]:
        pieces = self._splitter.split(record.passage) if record.split else [record.passage]
        document = record.passage.id if len(pieces) > 1 else None
        return [entry_of(piece, document, record.origin) for piece in pieces]

    def _writing(self) -> AbstractContextManager[Writer]:
        return writing(self.path, lambda texts: self.encoder.encode_passages(texts), self._wait)

    def query_encoder(self, query_model: _Path | None = None) -> Encoder:
        """That of `query_model`, else the one that `learn` adopted, else the index's own."""
        query_model = query_model or next(reversed(self.query_models()), self.model)
        if str(query_model) == self.model:
            return self.encoder
        encoder = load_encoder(query_model, device=self._device, runtime=self._runtime)
        if self.revision not in (encoder.profile.passage_revision, encoder.revision):
            raise ModelError(
                f"{query_model} was not trained against this index's passage encoder "
                f"({self.model} at {self.revision}). Train one with `iter-plugins train --index`, "
                "or build a new index with this model."
            )
        return encoder

    def query_models(self) -> list[Path]:
        """Those that `learn` has adopted, oldest first."""
        with self.reader.snapshot() as store:
            return [self.path / name for name in store.settings().get("query_models", [])]

    def set_query_models(self, folders: Sequence[Path]) -> None:
        names = [folder.relative_to(self.path).as_posix() for folder in folders]
        with self._writing() as writer, writer.store.transaction(write=True):
            writer.store.save_settings(writer.store.settings() | {"query_models": names})


@contextmanager
def open_or_create(path: _Path | None, model: Model = "auto", **options: Any) -> Iterator[Index]:
    """The index at `path`. One that is made here and is still empty after an error is undone."""
    if path is not None and (Path(path).expanduser() / DATABASE).exists():
        server = model if isinstance(model, EmbeddingServer) else None
        index = Index.open(path, device=options.get("device"), server=server)
        names = ("auto", index.model)
        if not server and str(model) not in names and str(Path(str(model)).resolve()) not in names:
            raise InputError(
                f"The index {path} was built with {index.model}, not {model}. Leave the model "
                "out, or choose a new folder."
            )
        yield index
        return
    index = Index.create(path, model, **options)
    try:
        yield index
    except Exception:
        if not len(index):
            index.close()
            shutil.rmtree(index.path)
        raise


def _records(
    passages: Iterable[Passage | Mapping[str, Any]], split: bool | None
) -> Iterator[Record]:
    for number, passage in enumerate(passages, 1):
        with located(f"Passage {number}"):
            record = Record.of(as_passage(passage), split)
        yield record


def _check_unused(folder: Path) -> None:
    if (folder / DATABASE).exists():
        raise StorageError(f"{folder} already holds an index. Open it with Index.open.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StorageError(f"{folder} is not an empty folder. Give the index a new or empty one.")
