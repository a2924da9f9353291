"""Opening an index, or making it if it is not there yet."""

from __future__ import annotations

import logging
import os
import shlex
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from iter_plugins.core.errors import InputError, IterError
from iter_plugins.core.passages import digest
from iter_plugins.encoders.base import EmbeddingServer
from iter_plugins.encoders.loading import Model, cache_folder
from iter_plugins.index.engines import has_index
from iter_plugins.index.index import Index
from iter_plugins.index.writer import Changes


@contextmanager
def open_or_create(
    path: str | os.PathLike[str] | None, model: Model | None = "auto", **options: Any
) -> Iterator[Index]:
    """Yield the index at `path`, which is made if there is none. It stays open after the block.

    A `path` of None makes a temporary one. An existing index must fit `model` and `language`, and
    of the other options takes only `device`, `threads` and `tenant_field`. An index that was made
    here is removed again if the block fails and leaves it empty.
    """
    if path is not None and has_index(path):
        yield _open_existing(path, model, options)
        return
    was_there = path is not None and Path(path).expanduser().exists()
    index = Index.create(path, model, **options)
    try:
        yield index
    except Exception:
        if not len(index):
            index.backend.discard()
            index.close()
            if not was_there and index.backend.folder:
                index.backend.folder.rmdir()
        raise


def _open_existing(
    path: str | os.PathLike[str], model: Model | None, options: Mapping[str, Any]
) -> Index:
    """Open an index, and check that it has the model and the language that were asked for.

    A `model` that is a server or another folder stands in for the index's own.
    """
    server = model if isinstance(model, EmbeddingServer) else None
    opening: dict[str, Any] = {
        name: options.get(name) for name in ("device", "threads", "tenant_field")
    }
    index = Index.open(path, server=server, **opening)
    accepted = ("auto", str(index.model))
    wanted = str(model)
    if index.model is None and wanted not in accepted:
        raise InputError(
            f"The index {path} has no model. Give it one with index.encode(model=...) or "
            "`iter-plugins encode`."
        )
    if not server and wanted not in accepted and str(Path(wanted).resolve()) not in accepted:
        if not Path(wanted).is_dir():
            raise InputError(
                f"The index {path} was built with {index.model}, not {model}. Leave the model "
                "out, or choose a new folder."
            )
        index = Index.open(path, model=wanted, **opening)
        index.query_encoder(index.model)  # refuses another model's folder now
    index.check_language(options.get("language"))
    return index


def cached_index(
    folder: Path, model: Model | None, walking: Mapping[str, Any], **options: Any
) -> Index:
    """Return an up-to-date index of a folder's files, which is kept in the user's cache.

    Its passages are encoded in the background. `walking` has further options for `add_files`. Raise
    InputError if the folder has no text.
    """
    folder = folder.expanduser().resolve()
    path = cache_folder() / "indexes" / f"{folder.name[:40]}-{digest(folder, model, walking)}"
    path.parent.mkdir(0o700, parents=True, exist_ok=True)  # it holds the files' text
    with FileLock(f"{path}.lock"):  # clients often start several servers at once
        if not has_index(path):
            shutil.rmtree(path, ignore_errors=True)
        with open_or_create(path, model, **options) as index:
            changes = _update(index, folder, walking)
            if not len(index):
                cause = changes.skipped[0].cause if changes.skipped else "Check the path."
                raise InputError(f"There is no text in {folder}. {cause}")
    return index


def follow(index: Index, folder: Path, walking: Mapping[str, Any], stop: threading.Event) -> None:
    """Block until `stop` is set, and keep the index up to date with the folder.

    Deleted files are pruned. An update's IterError is logged, and the watch goes on.
    """
    from watchfiles import watch

    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    folder = folder.expanduser().resolve()
    # The first turn takes in what changed before the watch began.
    is_due = True
    for changes in watch(
        folder,
        stop_event=stop,
        rust_timeout=2_000,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        if changes or is_due:
            is_due = False
            try:
                _update(index, folder, walking)
            except IterError as error:
                logging.getLogger("iter_plugins").error("%s", error)


def _update(index: Index, folder: Path, walking: Mapping[str, Any]) -> Changes:
    """Import the folder's changes into the index, and start encoding them in the background.

    Deleted files are pruned, and bad ones are skipped.
    """
    try:
        return index.add_files(folder, prune=True, on_error="skip", encode="background", **walking)
    except InputError as error:
        if not len(index):
            raise
        raise InputError(
            f"{error} The folder's index is in the cache, and this empties it: "
            f"iter-plugins delete {shlex.join([str(index.path), '--path', str(folder)])}"
        ) from None
