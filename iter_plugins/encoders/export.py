"""Exporting a small model to ONNX, once. An export is kept only if it matches the original."""

from __future__ import annotations

import json
import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from iter_plugins.encoders.exported import ExportedModel

_MOST_PARAMETERS = 350_000_000
"""A model with more parameters than this is not exported."""
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
PROBES = ["a", "  Who wrote it?\n", "Wer schrieb «Der Prozeß»? 審判 1925", "A long text. " * 200]
"""The texts on which an export is compared with the original."""
# In a process of its own: importing it puts dozens of top-level modules on the user's sys.path.
_FUSING = """
import sys
from onnxruntime.transformers.optimizer import optimize_model
plain, fused, heads, width = sys.argv[1:]
optimize_model(plain, "bert", int(heads), int(width), opt_level=0).save_model_to_file(fused)
"""
_logger = logging.getLogger("iter_plugins")


class _Positional(torch.nn.Module):
    """Gives a sentence-transformers model the positional inputs and one output that ONNX needs."""

    def __init__(self, model: Any, output: str, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.output = output
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(dict(zip(self.names, inputs, strict=True)))[self.output]


def export(
    model: Any, output: str, folder: Path, limit: int, matches: Callable[[ExportedModel], bool]
) -> bool:
    """Export a sentence-transformers model, and return whether `folder` now holds the export.

    Args:
        model: The model. It is left as it was.
        output: The name of the model's output that the export gives.
        folder: Where the export goes. It appears only once it is whole and faithful.
        limit: The most tokens of a text while the export is checked.
        matches: Tells whether an export gives the same results as the model.
    """
    if sum(weights.numel() for weights in model.parameters()) > _MOST_PARAMETERS:
        return False
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            unfinished = Path(scratch, "export")
            network = next(part for part in model.modules() if isinstance(part, PreTrainedModel))
            with _plain_attention(network):
                _write(model, output, unfinished)

            def is_faithful(file: str) -> bool:
                return matches(ExportedModel(unfinished, limit, file))

            if not (_fuse(unfinished, network.config, is_faithful) or is_faithful("model.onnx")):
                raise ValueError("its results differ from the model's")
            with suppress(OSError):  # another process was first
                unfinished.rename(folder)
    except Exception as error:  # any model may be beyond the exporter, and still runs in torch
        _logger.warning("Running in torch, as the faster ONNX export failed: %.200s", error)
    return folder.is_dir()


@contextmanager
def _plain_attention(network: PreTrainedModel) -> Iterator[None]:
    """Switch to eager attention, as ONNX Runtime recognises only one written out step by step."""
    network.set_attn_implementation("eager")
    try:
        yield
    finally:
        network.set_attn_implementation(network.get_correct_attn_implementation(None))


def _fuse(folder: Path, config: Any, is_faithful: Callable[[str], bool]) -> bool:
    """Replace the export with a fused one if that is faithful, and return whether it was.

    Each layer's many small steps become a few, which saves a fifth of a query's time.
    """
    plain = folder / "model.onnx"
    fused = folder / "fused.onnx"
    try:
        arguments = map(str, [plain, fused, config.num_attention_heads, config.hidden_size])
        command = [sys.executable, "-P", "-c", _FUSING, *arguments]
        subprocess.run(command, input=b"", capture_output=True, check=True, timeout=300)
        if is_faithful(fused.name):
            fused.replace(plain)
            return True
    except Exception as error:  # the patterns are BERT's, and the plain export still serves
        _logger.debug("The ONNX export stays unfused: %.200s", error)
    fused.unlink(missing_ok=True)
    return False


def _write(model: Any, output: str, folder: Path) -> None:
    """Write the traced model, its tokenizer and its padding id into a new folder."""
    folder.mkdir()
    tokenizer = model.tokenizer
    example = tokenizer(["a", "one with padding after it"], padding=True, return_tensors="pt")
    names = [name for name in _INPUTS if name in example]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        # Tracing takes seconds where the dynamo exporter takes a minute; `matches` checks it.
        torch.onnx.export(
            _Positional(model, output, names).eval(),
            tuple(example[name] for name in names),
            str(folder / "model.onnx"),
            input_names=names,
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
            opset_version=17,
            dynamo=False,
        )
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "export.json").write_text(json.dumps({"pad_id": tokenizer.pad_token_id}))
