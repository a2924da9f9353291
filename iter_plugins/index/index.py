"""The public face of an index folder."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

from iter_plugins.core.errors import InputError, ModelError, StorageError
from iter_plugins.core.lines import located
from iter_plugins.core.passages import Hit, Passage, as_id, as_passage
from iter_plugins.core.profile import Profile
from iter_plugins.core.source import Encoder, Request
from iter_plugins.encoders.loading import Model, load_encoder
from iter_plugins.encoders.server import EmbeddingServer
from iter_plugins.index.reader import DATABASE, Reader
from iter_plugins.index.store import Entry, Store
from iter_plugins.index.writer import Changes, Writer, entry_of, writing

BATCH_SIZE = 512
_Item = TypeVar("_Item")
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
        wait: float = 60,
        server: EmbeddingServer | None = None,
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        if not (self.path / DATABASE).is_file():
            raise StorageError(
                f"{path} is not an index: it has no {DATABASE}. Check the path, or make one with "
                "Index.create or `iter-plugins index`."
            )
        self._device = device
        self._wait = wait
        self._reader = Reader(self.path)
        stored = self._reader.settings.get("server")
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
    ) -> Self:
        """Make an empty index.

        Args:
            path: A new or empty folder. None makes a temporary index.
            model: A hub id, a folder, an `EmbeddingServer`, or "auto" to suit this machine.
            revision: The hub model's branch, tag or commit.
            device: "cpu", "cuda", "mps" and so on. By default, the best there is.
        """
        if path is not None:
            _check_unused(Path(path).expanduser())
        encoder = load_encoder(model, revision, device=device)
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
            "profile": encoder.profile.model_dump(),
        }
        if isinstance(model, EmbeddingServer):
            settings["server"] = model.without_key()
        Store.create(folder / DATABASE, settings, dimension)
        index = cls(folder, device=device)
        index._encoder = encoder
        if path is None:
            weakref.finalize(index, shutil.rmtree, folder, ignore_errors=True)
        return index

    @classmethod
    def open(
        cls,
        path: _Path,
        *,
        device: str | None = None,
        wait: float = 60,
        server: EmbeddingServer | None = None,
    ) -> Self:
        """Open an index.

        Args:
            wait: Seconds that a write waits for another writer before it fails.
            server: Encode here instead: a server of the same model, or the same one with its key.
        """
        return cls(path, device=device, wait=wait, server=server)

    @property
    def model(self) -> str:
        return str(self._reader.settings["model"])

    @property
    def revision(self) -> str:
        return str(self._reader.settings["revision"])

    def add(self, passages: Iterable[Passage | Mapping[str, Any]]) -> Changes:
        """Add passages. One with an existing id replaces it; known text is not encoded again.

        A list is checked whole before anything is written. A generator is stored batch by batch,
        and the batches before a bad passage are kept.
        """
        if isinstance(passages, str | Mapping | Passage):
            raise InputError("add takes a list of passages. Put a single one in brackets.")
        records: Iterable[list[Entry]] = self._records(passages)
        if isinstance(passages, Sequence):
            records = list(records)
        with self._writing() as writer:
            for batch in batches(records, BATCH_SIZE):
                writer.put(batch)
        return writer.changes

    def get(self, id: str) -> Passage | None:
        with self._reader.snapshot() as store:
            return store.passage(as_id(id))

    def delete(self, ids: Iterable[str]) -> int:
        """Remove passages, and say how many there were."""
        wanted = [as_id(one) for one in ([ids] if isinstance(ids, str) else ids)]
        with self._writing() as writer:
            for batch in batches(wanted, BATCH_SIZE):
                writer.delete(batch)
        return writer.changes.removed

    def close(self) -> None:
        """Release the files and the memory now, without waiting for garbage collection."""
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        with self._reader.snapshot() as store:
            return store.count()

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r}, model={self.model!r})"

    @cached_property
    def _encoder(self) -> Encoder:
        profile = Profile.from_stored(self._reader.settings["profile"])
        return load_encoder(self._server or self.model, self.revision, profile, self._device)

    def _records(self, passages: Iterable[Passage | Mapping[str, Any]]) -> Iterator[list[Entry]]:
        for number, passage in enumerate(passages, 1):
            with located(f"Passage {number}"):
                record = [entry_of(as_passage(passage))]
            yield record

    def _writing(self) -> AbstractContextManager[Writer]:
        return writing(self.path, lambda texts: self._encoder.encode_passages(texts), self._wait)

    def _as_source(self, query_model: _Path | None = None) -> IndexSource:
        query_model = query_model or next(reversed(self._query_models()), self.model)
        if str(query_model) == self.model:
            return IndexSource(self, self._encoder)
        encoder = load_encoder(query_model, device=self._device)
        if self.revision not in (encoder.profile.passage_revision, encoder.revision):
            raise ModelError(
                f"{query_model} was not trained against this index's passage encoder "
                f"({self.model} at {self.revision}). Train one with `iter-plugins train --index`, "
                "or build a new index with this model."
            )
        return IndexSource(self, encoder)

    def _query_models(self) -> list[Path]:
        """Those that `learn` has adopted, oldest first."""
        with self._reader.snapshot() as store:
            return [self.path / name for name in store.settings().get("query_models", [])]

    def _set_query_models(self, folders: Sequence[Path]) -> None:
        names = [folder.relative_to(self.path).as_posix() for folder in folders]
        with self._writing() as writer, writer.store.transaction(write=True):
            writer.store.save_settings(writer.store.settings() | {"query_models": names})


@dataclass
class IndexSource:
    """An index, with the encoder for its queries."""

    index: Index
    encoder: Encoder
    has_lookup = True

    def __post_init__(self) -> None:
        self.name: str = self.index._reader.settings["id"]
        self.profile, self.tokens = self.encoder.profile, self.encoder.tokens

    def search(self, request: Request, limit: int) -> list[Hit]:
        return self.index._reader.search(request.vector(self.encoder), request, limit)

    def get(self, passage_id: str) -> Passage | None:
        return self.index.get(passage_id)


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


def batches(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def _check_unused(folder: Path) -> None:
    if (folder / DATABASE).exists():
        raise StorageError(f"{folder} already holds an index. Open it with Index.open.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StorageError(f"{folder} is not an empty folder. Give the index a new or empty one.")
