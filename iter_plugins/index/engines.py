"""Which backend an index's path stands for: a folder, or an address on an OpenSearch cluster."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from iter_plugins.core.errors import InputError, ModelError, StorageError, needs_extra
from iter_plugins.encoders.base import Encoder
from iter_plugins.index.backend import Backend
from iter_plugins.index.local.folder import FolderBackend, create_folder
from iter_plugins.system.files import DATABASE

Location = str | os.PathLike[str]
"""An index's folder, or its address on a cluster: `opensearch+https://host:9200/name`."""
Connection = Mapping[str, Any] | None
"""Arguments for `opensearchpy.OpenSearch`, such as `http_auth` and `ca_certs`."""


def is_cluster(location: Location) -> bool:
    return os.fspath(location).startswith("opensearch+")


def has_index(location: Location, connection: Connection = None) -> bool:
    if is_cluster(location):
        return bool(_opensearch().has_index(os.fspath(location), connection))
    return (Path(location).expanduser() / DATABASE).is_file()


def check_unused(location: Location, connection: Connection) -> None:
    """Raise StorageError if the location holds an index, or is anything but an empty folder.

    A location that does not exist yet passes.
    """
    if has_index(location, connection):
        raise StorageError(f"{location} already holds an index. Open it with Index.open.")
    folder = Path(location).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StorageError(f"{folder} is not an empty folder. Give the index a new or empty one.")


def create_backend(
    location: Location, settings: dict[str, Any], encoder: Encoder | None, connection: Connection
) -> None:
    """Make an empty index with these settings, in a folder or on a cluster.

    On a cluster, raise ModelError if `encoder` needs a search by vector that it lacks.
    """
    if not is_cluster(location):
        create_folder(Path(location).expanduser(), settings)
        return
    opensearch = _opensearch()
    if encoder is not None:
        has_plugin = opensearch.has_knn_plugin(os.fspath(location), connection)
        check_can_rank(encoder, proposes_by_vector=has_plugin)
    opensearch.create_index(os.fspath(location), settings, connection)


def open_backend(location: Location, device: str | None, connection: Connection) -> Backend:
    """Return the backend of an existing index. Raise StorageError if there is none.

    `device` is used only for a folder, and `connection` is refused for one.
    """
    if is_cluster(location):
        backend: Backend = _opensearch().ClusterBackend(os.fspath(location), connection)
        return backend
    if connection is not None:
        raise InputError(f"connection= is for an index on a cluster, and {location} is a folder.")
    if not has_index(location):
        raise StorageError(
            f"{location} is not an index: it has no {DATABASE}. Check the path, or make one with "
            "Index.create or `iter-plugins index`."
        )
    return FolderBackend(Path(location).expanduser().absolute(), device)


def check_can_rank(encoder: Encoder, *, proposes_by_vector: bool) -> None:
    """Raise ModelError if the model needs search by vector, and the backend has none."""
    if not (proposes_by_vector or encoder.profile.lexical_weight):
        raise ModelError(
            f"{encoder.name} ranks by vectors alone, which needs OpenSearch's k-NN plugin. Make "
            "the index on a cluster that has it, or choose a model that is blended with words."
        )


def _opensearch() -> ModuleType:
    """Import and return the module of the cluster backend, which needs an extra."""
    with needs_extra("opensearch"):
        from iter_plugins.index.opensearch import backend

    return backend
