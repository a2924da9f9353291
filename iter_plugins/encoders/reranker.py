"""A cross-encoder over the best unseen candidates."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder

from iter_plugins.core.errors import ModelError
from iter_plugins.encoders.checkpoints import find_checkpoint, loading
from iter_plugins.encoders.export import PROBES, export
from iter_plugins.encoders.exported import ExportedModel
from iter_plugins.encoders.loading import export_folder
from iter_plugins.encoders.local import best_device, dtype_for, limit_threads


class Reranker:
    """Scores passages for a query with a cross-encoder, given by name or as a loaded model."""

    def __init__(self, model: str | os.PathLike[str] | CrossEncoder) -> None:
        """Load a model that is given by name, and limit torch's threads for the whole process.

        Raises ModelError unless the model gives one score for a pair.
        """
        limit_threads(None)
        self._lock = threading.Lock()
        self._exported: ExportedModel | None = None
        if isinstance(model, str | os.PathLike):
            self._load(model)
        else:
            self._model = model
        if self._model.num_labels != 1:
            raise ModelError(f"The reranker {model} must give one score for a query and a passage.")

    def __call__(self, query: str, texts: Sequence[str]) -> list[float]:
        """Return the model's logit for the query with each text."""
        pairs = [(query, text) for text in texts]
        scores = self._exported.run(pairs) if self._exported else self._in_torch(pairs)
        return list(np.ravel(scores).tolist())

    def _load(self, name: str | os.PathLike[str]) -> None:
        """Load the model. On a CPU, also load its ONNX export, which is made if it can be."""
        checkpoint = find_checkpoint(name)
        device = best_device()
        with loading(checkpoint.name):
            self._model = CrossEncoder(
                str(checkpoint.folder), device=device, model_kwargs={"dtype": dtype_for(device)}
            )
        if device != "cpu":
            return
        folder = export_folder(checkpoint.revision, "reranker")
        limit = self._model.max_seq_length or 512
        pairs = [(PROBES[1], text) for text in PROBES]

        def matches(exported: ExportedModel) -> bool:
            return np.allclose(np.ravel(exported.run(pairs)), self._in_torch(pairs), atol=1e-3)

        if folder.is_dir() or export(self._model, "scores", folder, limit, matches):
            self._exported = ExportedModel(folder, limit)

    def _in_torch(self, pairs: list[tuple[str, str]]) -> Any:
        """Return the logits of (query, text) pairs from the original model."""
        with self._lock:
            return self._model.predict(
                pairs, activation_fn=torch.nn.Identity(), show_progress_bar=False
            )
