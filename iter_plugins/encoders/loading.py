"""Getting an encoder by name, in the fastest runtime that gives the same vectors."""

from __future__ import annotations

import os
import shutil
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np

from iter_plugins.core.errors import ModelError, check_choice, check_count, needs_extra
from iter_plugins.core.passages import digest
from iter_plugins.encoders.base import EmbeddingServer, Encoder, unit
from iter_plugins.encoders.checkpoints import find_checkpoint, loading
from iter_plugins.encoders.profiles import SMALL_MODEL, Profile, profile_of
from iter_plugins.encoders.published import (
    SMALL_PROFILE,
    SMALL_REVISION,
    check_runs_without_torch,
    has_torch,
    published_export,
    tell_of_unused_gpu,
)
from iter_plugins.system.files import replacing

if TYPE_CHECKING:
    from iter_plugins.encoders.exported import ExportedModel
    from iter_plugins.encoders.local import LocalEncoder

Model = str | os.PathLike[str] | EmbeddingServer
RUNTIMES = ("auto", "torch", "int8")
_EXPORT_VERSION = 2
"""Part of the name of an export's folder, so that raising it has all models exported again."""
_LEAST_COSINE = 0.9999
"""The least cosine between an export's vector and the original's, for the export to be kept."""
_MOST_INT8_ERROR = 0.25
"""The most that int8 may move a vector, as a share of the distance between different queries."""
_QUERIES = (
    "who founded the company",
    "How do I reset my password after the account was locked?",
    "boiling point of ethanol at 2 bar",
    "tax deadline 2031 for small businesses that import wine",
)
"""The queries on which int8 is compared with full precision."""
_loaded: WeakValueDictionary[tuple[object, ...], Encoder] = WeakValueDictionary()
_lock = threading.Lock()


def load_encoder(
    model: Model,
    revision: str | None = None,
    profile: Profile | None = None,
    device: str | None = None,
    runtime: str = "auto",
    threads: int | None = None,
) -> Encoder:
    """Return the encoder of a model. Callers that load a local model alike share one encoder.

    Args:
        model: A hub id, a folder, "auto" or an `EmbeddingServer`.
        revision: The hub's commit, or the hash that a folder's weights must have.
        profile: Replaces the model's own profile.
        device: A torch device, or several with commas between them. By default the best there is.
        runtime: "auto" runs small models in ONNX Runtime on a CPU. "torch" never does, and "int8"
            also quantises the model for queries.
        threads: The number of CPU threads to encode with.
    """
    check_choice("runtime", runtime, RUNTIMES)
    if threads is not None:
        check_count("threads", threads)
    if isinstance(model, EmbeddingServer):
        with needs_extra("openai"):
            from iter_plugins.encoders.remote import RemoteEncoder
        return RemoteEncoder(model, profile)
    name = os.fspath(model)
    if not has_torch():
        name = SMALL_MODEL if name == "auto" else name
        check_runs_without_torch(name, device, runtime)
        tell_of_unused_gpu()
        revision = SMALL_REVISION if revision in (None, "main") else revision
        profile = profile or SMALL_PROFILE
    # A pinned hub model whose export is cached needs neither the hub nor torch.
    if revision is None or profile is None or Path(name).is_absolute():
        checkpoint = find_checkpoint(model, revision)
        name = checkpoint.name
        revision = checkpoint.revision
        with loading(name):
            profile = profile or profile_of(name, checkpoint.folder)
    key = (name, revision, profile, device, runtime, threads)
    with _lock, loading(name):
        encoder = _loaded.get(key)
        if encoder is None:
            encoder = _loaded[key] = _load(*key)
        return encoder


def cache_folder() -> Path:
    """Return the folder in which this package keeps exported models."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "iter_plugins")


def export_folder(*parts: object) -> Path:
    """Return the folder for the export that these values identify. It may not exist yet."""
    return cache_folder() / digest(_EXPORT_VERSION, *parts)


def _load(
    name: str,
    revision: str,
    profile: Profile,
    device: str | None,
    runtime: str,
    threads: int | None,
) -> Encoder:
    """Return a new encoder: an ONNX export where one is wanted and possible, or else torch's.

    A missing export is made or downloaded. Raises ModelError if int8 is wanted and cannot be had.
    """
    from iter_plugins.encoders.exported import ExportedEncoder

    if not has_torch():
        published = published_export(cache_folder())
        return ExportedEncoder(name, revision, profile, published, "model.onnx", threads)

    def in_torch(on_device: str | None) -> LocalEncoder:
        from iter_plugins.encoders.local import LocalEncoder

        return LocalEncoder(find_checkpoint(name, revision), profile, on_device, threads)

    folder = export_folder(revision, profile.pooling, _settings_digest(Path(name)))
    use_export = runtime == "int8" or (runtime == "auto" and (device or _usual_device()) == "cpu")
    if not use_export:
        return in_torch(device)
    if not folder.is_dir():
        local = in_torch("cpu")
        if not _export(local, folder):
            if runtime == "int8":
                raise ModelError(
                    f"{name} cannot run in int8: only small encoders can. Leave it out."
                )
            may_use_mps = not device and sys.platform == "darwin"
            return in_torch(None) if may_use_mps else local
    try:
        file = _faithful_int8(folder, profile) if runtime == "int8" else "model.onnx"
        if file:
            return ExportedEncoder(name, revision, profile, folder, file, threads)
    except Exception as error:
        raise ModelError(f"The cached export {folder} is damaged. Delete it. ({error})") from error
    raise ModelError(f'In int8, {name} gives wrong vectors. Leave runtime="int8" out.')


def _export(local: LocalEncoder, folder: Path) -> bool:
    """Export the model if it can be, and return whether `folder` now holds a faithful export."""
    from iter_plugins.encoders.export import PROBES, export

    def matches(exported: ExportedModel) -> bool:
        cosines = (unit(exported.run(PROBES)) * local.encode_queries(PROBES)).sum(1)
        return bool(cosines.min() >= _LEAST_COSINE)

    if not local.is_exportable:
        return False
    return export(local.model, "sentence_embedding", folder, local.profile.query_tokens, matches)


def _faithful_int8(folder: Path, profile: Profile) -> str | None:
    """Return the name of an int8 file whose vectors are close enough, or None. Makes it if need be.

    It is checked at every start: without VNNI, a processor overflows unless the range is reduced.
    """
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    from iter_plugins.encoders.exported import ExportedModel

    texts = [profile.query_prefix + text for text in _QUERIES]
    exact = unit(ExportedModel(folder, profile.query_tokens).run(texts))
    # Some models' vectors all lie close together, so an error counts against their spread.
    spread = np.linalg.norm(exact - np.roll(exact, 1, 0), axis=1).mean()
    for file, reduces in (("int8.onnx", False), ("int8-reduced.onnx", True)):
        if not (folder / file).exists():
            with replacing(folder / file, has_rivals=True) as unfinished:
                quantize_dynamic(
                    folder / "model.onnx",
                    unfinished,
                    ["MatMul", "Attention"],
                    per_channel=True,
                    reduce_range=reduces,
                    extra_options={"DefaultTensorType": TensorProto.FLOAT},  # of fused steps
                )
        errors = unit(ExportedModel(folder, profile.query_tokens, file).run(texts)) - exact
        if np.linalg.norm(errors, axis=1).max() <= _MOST_INT8_ERROR * spread:
            return file
    return None


def _usual_device() -> str:
    """Return the default device, without the seconds of importing torch where no GPU is likely.

    On a Mac it is the CPU, as a model that can be exported needs no torch there.
    """
    may_have_gpu = "torch" in sys.modules or any(map(shutil.which, ("nvidia-smi", "rocm-smi")))
    if may_have_gpu and sys.platform != "darwin":
        from iter_plugins.encoders.local import best_device

        return best_device()
    return "cpu"


def _settings_digest(folder: Path) -> str:
    """Return a digest of a local model's JSON files. For a hub id it is always the same.

    A folder's revision covers its weights, but its pooling and tokenizer can change too.
    """
    files = sorted([*folder.glob("*.json"), *folder.glob("[0-9]*_*/*.json")])
    return digest([path.read_text("utf-8") for path in files if folder.is_absolute()])
