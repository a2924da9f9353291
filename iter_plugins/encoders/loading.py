"""Getting an encoder by name, in the fastest runtime that gives the same vectors."""

from __future__ import annotations

import os
import shutil
import sys
import threading
from pathlib import Path
from weakref import WeakValueDictionary

from iter_plugins.core.errors import ModelError, check_choice, check_count, needs_extra
from iter_plugins.core.passages import digest
from iter_plugins.encoders.base import EmbeddingServer, Encoder, unit
from iter_plugins.encoders.checkpoints import find_checkpoint, loading
from iter_plugins.encoders.profiles import Profile, profile_of
from iter_plugins.system.files import replacing

Model = str | os.PathLike[str] | EmbeddingServer
RUNTIMES = ("auto", "torch", "int8")
_EXPORT_VERSION = 2
_LEAST_COSINE = 0.9999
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
    """Indexes that use the same model share it."""
    check_choice("runtime", runtime, RUNTIMES)
    if threads is not None:
        check_count("threads", threads)
    if isinstance(model, EmbeddingServer):
        with needs_extra("openai"):
            from iter_plugins.encoders.remote import RemoteEncoder
        return RemoteEncoder(model, profile)
    name = os.fspath(model)
    # A pinned hub model whose export is cached needs neither the hub nor torch.
    if revision is None or profile is None or Path(name).is_absolute():
        checkpoint = find_checkpoint(model, revision)
        name, revision = checkpoint.name, checkpoint.revision
        with loading(name):
            profile = profile or profile_of(name, checkpoint.folder)
    key = (name, revision, profile, device, runtime, threads)
    with _lock, loading(name):
        encoder = _loaded.get(key)
        if encoder is None:
            encoder = _loaded[key] = _load(*key)
        return encoder


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "iter_plugins")


def export_folder(*parts: object) -> Path:
    return cache_folder() / digest(_EXPORT_VERSION, *parts)


def _load(
    name: str,
    revision: str,
    profile: Profile,
    device: str | None,
    runtime: str,
    threads: int | None,
) -> Encoder:
    from iter_plugins.encoders.exported import INT8_FILE, ExportedEncoder

    folder = export_folder(revision, profile.pooling, _settings_digest(Path(name)))
    use_export = runtime == "int8" or (runtime == "auto" and (device or _usual_device()) == "cpu")
    if not (use_export and folder.is_dir()):
        from iter_plugins.encoders.export import PROBES, export
        from iter_plugins.encoders.local import LocalEncoder

        local = LocalEncoder(
            find_checkpoint(name, revision), profile, "cpu" if use_export else device, threads
        )
        exported = (
            use_export
            and local.is_exportable
            and export(
                local.model,
                "sentence_embedding",
                folder,
                profile.query_tokens,
                lambda fast: bool(
                    (unit(fast.run(PROBES)) * local.encode_queries(PROBES)).sum(1).min()
                    >= _LEAST_COSINE
                ),
            )
        )
        if not exported and runtime == "int8":
            raise ModelError(f"{name} cannot run in int8: only small encoders can. Leave it out.")
        if not exported:
            return local
    if runtime == "int8" and not (folder / INT8_FILE).exists():
        from onnx import TensorProto
        from onnxruntime.quantization import quantize_dynamic

        with replacing(folder / INT8_FILE, has_rivals=True) as unfinished:
            quantize_dynamic(
                folder / "model.onnx",
                unfinished,
                ["MatMul", "Attention"],
                per_channel=True,
                extra_options={"DefaultTensorType": TensorProto.FLOAT},  # of fused steps' outputs
            )
    try:
        return ExportedEncoder(name, revision, profile, folder, runtime == "int8", threads)
    except Exception as error:
        raise ModelError(f"The cached export {folder} is damaged. Delete it. ({error})") from error


def _usual_device() -> str:
    """torch takes seconds to import, so it is asked only where there may be a GPU."""
    if (
        sys.platform == "darwin"
        or "torch" in sys.modules
        or any(map(shutil.which, ("nvidia-smi", "rocm-smi")))
    ):
        from iter_plugins.encoders.local import best_device

        return best_device()
    return "cpu"


def _settings_digest(folder: Path) -> str:
    """A folder's revision covers its weights, but its pooling and tokenizer can change too."""
    files = sorted([*folder.glob("*.json"), *folder.glob("[0-9]*_*/*.json")])
    return digest([path.read_text("utf-8") for path in files if folder.is_absolute()])
