"""Running an exported model in ONNX Runtime. Nothing here imports torch."""

from __future__ import annotations

import ctypes
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

# Its telemetry starts a thread for which a forked child would wait for ever at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from iter_plugins.encoders.base import Vectors, unit
from iter_plugins.encoders.batching import Batcher, Job, texts_of
from iter_plugins.encoders.profiles import Profile
from iter_plugins.history.run import RunCache
from iter_plugins.system.processes import in_forked_child, usable_cpus
from iter_plugins.text.tokens import ModelTokens, Tokens

# On a CPU, a larger batch only falls out of the cache.
_TOKENS_PER_PASS = 384
# Reading the weights takes as long as this many tokens, so less padding beats a second pass.
_COST_OF_A_PASS = 24
_MOST_THREADS_A_PASS = 4
_ATTENTION_CELLS = 2 * 2048**2
"""Of all passes that run at once. Each cell takes about 150 bytes in a model of 12 heads."""
Texts = Sequence[str] | Sequence[tuple[str, str]]


class ExportedModel:
    """Safe across threads and forks.

    With `side_by_side`, each thread makes whole passes. That is slower for one text, and gives
    more texts a second than threads that share every pass.
    """

    def __init__(
        self,
        folder: Path,
        limit: int,
        file: str = "model.onnx",
        threads: int | None = None,
        *,
        side_by_side: bool = False,
    ) -> None:
        self._file, self._threads, self._side_by_side = folder / file, threads, side_by_side
        self._limit = limit
        self._session: Any = self._new_session()
        self._inputs = [one.name for one in self._session.get_inputs()]
        self._pad_id = json.loads((folder / "export.json").read_bytes())["pad_id"]
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(limit)
        in_forked_child(self, ExportedModel._abandon_session)

    def run(self, texts: Texts) -> Vectors:
        self._session = self._session or self._new_session()
        encodings = [self._tokenizer.encode(*([t] if isinstance(t, str) else t)) for t in texts]
        if len(encodings) == 1:
            return np.asarray(self._pass(encodings))
        order = sorted(range(len(texts)), key=lambda n: len(encodings[n]))
        passes = list(_passes([encodings[n] for n in order]))
        outputs: list[Any] = []
        for workers, group in groupby(passes, self._workers_for):
            if workers > 1 and len(passes) > 1:
                with ThreadPoolExecutor(workers) as pool:
                    outputs += pool.map(self._pass, group)
            else:
                outputs += map(self._pass, group)
        result: Vectors = np.concatenate(outputs)[np.argsort(order)]
        return result

    def _workers_for(self, encodings: Sequence[Any]) -> int:
        """Attention's memory grows with the square of a text's length."""
        fitting = _ATTENTION_CELLS // max(len(encodings) * len(encodings[-1]) ** 2, 1)
        return min(fitting, self._threads or usable_cpus()) if self._side_by_side else 1

    def _new_session(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # it plans for each shape, and shapes seldom recur
        options.enable_cpu_mem_arena = self._limit <= 1024  # it never gives memory back
        shared = self._threads or min(usable_cpus(), _MOST_THREADS_A_PASS)
        options.intra_op_num_threads = 1 if self._side_by_side else shared
        # Threads that spin between passes would take a core from the search itself.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(self._file, options, ["CPUExecutionProvider"])

    def _abandon_session(self) -> None:
        """Freeing it, even at exit, would wait for threads that the child does not have."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None

    def _pass(self, encodings: Sequence[Any]) -> Any:
        for encoding in encodings:
            encoding.pad(len(encodings[-1]), pad_id=self._pad_id)
        columns = {
            "input_ids": [encoding.ids for encoding in encodings],
            "attention_mask": [encoding.attention_mask for encoding in encodings],
            "token_type_ids": [encoding.type_ids for encoding in encodings],
        }
        feed = {name: np.array(columns[name], np.int64) for name in self._inputs}
        output = self._session.run(None, feed)[0]
        if output.ndim == 3:  # a published export gives each token's vector, and ours their mean
            return (output * feed["attention_mask"][:, :, None].astype(np.float32)).sum(axis=1)
        return output


def _passes(shortest_first: Sequence[Any]) -> Iterator[list[Any]]:
    batch: list[Any] = []
    for encoding in shortest_first:
        padding = sum(len(encoding) - len(shorter) for shorter in batch)
        if padding > _COST_OF_A_PASS or (
            batch and (len(batch) + 1) * len(encoding) > _TOKENS_PER_PASS
        ):
            yield batch
            batch = []
        batch.append(encoding)
    yield batch


class ExportedEncoder:
    """With int8, only queries use it: stored vectors stay the same on every machine."""

    def __init__(
        self,
        name: str,
        revision: str,
        profile: Profile,
        folder: Path,
        query_file: str,
        threads: int | None,
    ) -> None:
        self.name, self.revision, self.profile = name, revision, profile
        self.tokens: Tokens = ModelTokens((folder / "tokenizer.json").read_text("utf-8"))
        self._folder, self._threads, self._batcher = folder, threads, Batcher()
        self._queries = ExportedModel(folder, profile.query_tokens, query_file, threads)

    @cached_property
    def dimension(self) -> int:
        return int(self.encode_queries(["dimension"]).shape[1])

    def encode_queries(self, texts: Sequence[str], run_cache: RunCache | None = None) -> Vectors:
        return self._batcher.encode(
            Job(texts, run_cache), lambda jobs: unit(self._queries.run(texts_of(jobs)))
        )

    def encode_passages(self, texts: Sequence[str]) -> Vectors:
        return unit(self._passages.run([self.profile.passage_prefix + text for text in texts]))

    @cached_property
    def _passages(self) -> ExportedModel:
        limit = self.profile.passage_tokens
        return ExportedModel(self._folder, limit, threads=self._threads, side_by_side=True)
