"""The default model without torch, from an ONNX export that is published on the hub."""

from __future__ import annotations

import json
import logging
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from iter_plugins.core.errors import MissingExtraError
from iter_plugins.encoders.profiles import SMALL_MODEL, Profile

SMALL_REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
"""The commit of the default model whose vectors the tests compare the export's with."""
SMALL_PROFILE = Profile(query_tokens=256, passage_tokens=256)
_EXPORT = "Xenova/all-MiniLM-L6-v2"
_EXPORT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_INSTALL = "pip install 'iter-plugins[torch]'"


@cache
def has_torch() -> bool:
    """Return whether the packages of the `torch` extra are installed, without importing them."""
    return all(map(find_spec, ("torch", "sentence_transformers", "onnx")))


def check_runs_without_torch(name: str, device: str | None, runtime: str) -> None:
    """Raise MissingExtraError unless this is the default model, on a CPU, in the "auto" runtime."""
    if name != SMALL_MODEL:
        wanted = f"The model {name}"
    elif device not in (None, "cpu"):
        wanted = f"The device {device}"
    elif runtime != "auto":
        wanted = f"The runtime {runtime}"
    else:
        return
    raise MissingExtraError(f"{wanted} needs torch. Install it with: {_INSTALL}")


@cache
def tell_of_unused_gpu() -> None:
    """Log, once in a process, that torch would put the machine's NVIDIA card to use."""
    if shutil.which("nvidia-smi"):
        logging.getLogger("iter_plugins").warning(
            "This machine has an NVIDIA card. With torch, encoding would run on it, and ITER's "
            "model would be the default for a new index: %s",
            _INSTALL,
        )


def published_export(cache_folder: Path) -> Path:
    """Return a folder with the export for `ExportedModel`, downloading it if it is not there."""
    folder = cache_folder / f"published-{_EXPORT_REVISION}"
    if folder.is_dir():
        return folder
    from huggingface_hub import hf_hub_download

    cache_folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder) as scratch:
        unfinished = Path(scratch, "export")
        unfinished.mkdir()
        for name in ("onnx/model.onnx", "tokenizer.json"):
            downloaded = hf_hub_download(_EXPORT, name, revision=_EXPORT_REVISION)
            shutil.copyfile(downloaded, unfinished / Path(name).name)
        (unfinished / "export.json").write_text(json.dumps({"pad_id": 0}))
        with suppress(OSError):  # another process was first
            unfinished.rename(folder)
    return folder
