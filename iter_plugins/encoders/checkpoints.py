"""Finding a model's files, and naming exactly which version they are."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from iter_plugins.core.errors import IterError, ModelError
from iter_plugins.encoders.profiles import ITER_MODEL, SMALL_MODEL

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
"""The patterns of weight files, in order of preference."""
_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja"]


@dataclass(frozen=True)
class Checkpoint:
    """One version of a model, and the folder that holds its files."""

    name: str
    """A hub id, or the absolute path of a folder."""
    revision: str
    """The hub's commit, or a hash of the folder's weights."""
    folder: Path


def find_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Return the checkpoint of a folder, a hub id or "auto", downloading it if need be.

    Raises ModelError if it cannot be had, or if a folder's weights are not those of `revision`.
    """
    name = _automatic_choice() if model == "auto" else os.fspath(model)
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.is_absolute() or name.startswith("."):
            raise ModelError(f"Cannot load the model {name}: there is no such folder.")
        folder = _download(name, revision)
        return Checkpoint(name, folder.name, folder)
    found = _hash_of_weights(folder)
    if revision not in (None, found):
        raise ModelError(
            f"The weights in {folder} have changed since the index was built, so their vectors "
            "would not match. Restore them, or build a new index."
        )
    return Checkpoint(str(folder.resolve()), found, folder.resolve())


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the many errors of the libraries underneath into a ModelError that keeps the reason."""
    try:
        yield
    except IterError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise ModelError(
            f"Cannot load the model {name}. Check the name and the connection to the Hugging Face "
            f"hub, or give a folder that holds it as model= (--model). The cause: {reason}"
        ) from error


def _automatic_choice() -> str:
    """Return the default model, which is ITER's if there is a CUDA GPU, and log the choice."""
    import torch

    has_gpu = torch.cuda.is_available()
    chosen = ITER_MODEL if has_gpu else SMALL_MODEL
    other = SMALL_MODEL if has_gpu else ITER_MODEL
    logging.getLogger("iter_plugins").warning(
        'Using %s, as torch sees %s CUDA GPU. For the other default, pass model="%s" (--model).',
        chosen,
        "a" if has_gpu else "no",
        other,
    )
    return chosen


def _download(name: str, revision: str | None) -> Path:
    """Download a hub model's settings and one format of its weights, and return their folder."""
    from huggingface_hub import snapshot_download

    with loading(name):
        for weights in _WEIGHTS:
            folder = Path(
                snapshot_download(
                    name,
                    revision=revision,
                    allow_patterns=[*_SETTINGS, weights],
                    ignore_patterns=["onnx/*", "openvino/*"],
                )
            )
            if any(folder.rglob(weights)):
                break
        return folder


def _hash_of_weights(folder: Path) -> str:
    """Return a hash of the folder's weight files, as long as a commit's."""
    # Module folders are named like 1_Pooling; a trainer's checkpoint folders are no part of it.
    places = [folder, *sorted(folder.glob("[0-9]*_*"))]
    files: list[Path] = []
    for place in places:
        for pattern in _WEIGHTS:
            files += sorted(place.glob(pattern))
    if not files:
        raise ModelError(
            f"Cannot load the model {folder}: it has no weights. Give the folder that holds "
            "config.json and model.safetensors."
        )
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:40]
