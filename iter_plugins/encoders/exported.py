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

_TOKENS_PER_PASS = 384
"""The most tokens in a batch of several texts. On a CPU, more only fall out of the cache."""
_COST_OF_A_PASS = 24
"""Reading the weights takes as long as this many tokens, so less padding beats a second pass."""
_MOST_THREADS_A_PASS = 4
"""The most threads that share one pass, unless the user sets `threads`."""
_ATTENTION_CELLS = 2 * 2048**2
"""The most cells of attention in all passes at once. Each takes about 150 bytes with 12 heads."""
Texts = Sequence[str] | Sequence[tuple[str, str]]


class ExportedModel:
    """An ONNX export with its tokenizer, safe across threads and forks.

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
        self._file = folder / file
        self._threads = threads
        self._side_by_side = side_by_side
        self._limit = limit
        self._session: Any = self._new_session()
        self._inputs = [argument.name for argument in self._session.get_inputs()]
        self._pad_id = json.loads((folder / "export.json").read_bytes())["pad_id"]
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(limit)
        in_forked_child(self, ExportedModel._abandon_session)

    def run(self, texts: Texts) -> Vectors:
        """Return the model's output for each text or pair of texts, in order and not normalised."""
        self._session = self._session or self._new_session()
        encode = self._tokenizer.encode
        encodings = [encode(text) if isinstance(text, str) else encode(*text) for text in texts]
        if len(encodings) == 1:
            return np.asarray(self._pass(encodings))
        order = sorted(range(len(texts)), key=lambda at: len(encodings[at]))
        passes = list(_passes([encodings[at] for at in order]))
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
        """Return how many passes like this one fit in memory at once. Below 2, one runs."""
        if not self._side_by_side:
            return 1
        # Attention's memory grows with the square of a text's length.
        cells = len(encodings) * len(encodings[-1]) ** 2
        fitting = _ATTENTION_CELLS // max(cells, 1)
        return min(fitting, self._threads or usable_cpus())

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
        """Leak the session in a forked child: freeing it would wait for threads that are gone."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None

    def _pass(self, encodings: Sequence[Any]) -> Any:
        """Pad the encodings in place to the last and longest, and return a row of output each."""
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
    """Group encodings into batches that are small and need little padding."""
    batch: list[Any] = []
    for encoding in shortest_first:
        padding = sum(len(encoding) - len(shorter) for shorter in batch)
        tokens = (len(batch) + 1) * len(encoding)
        if batch and (padding > _COST_OF_A_PASS or tokens > _TOKENS_PER_PASS):
            yield batch
            batch = []
        batch.append(encoding)
    yield batch


class ExportedEncoder:
    """An encoder that runs in ONNX Runtime.

    Only queries use `query_file`, which may be in int8: stored vectors stay the same on every
    machine.
    """

    def __init__(
        self,
        name: str,
        revision: str,
        profile: Profile,
        folder: Path,
        query_file: str,
        threads: int | None,
    ) -> None:
        self.name = name
        self.revision = revision
        self.profile = profile
        self.tokens: Tokens = ModelTokens((folder / "tokenizer.json").read_text("utf-8"))
        self._folder = folder
        self._threads = threads
        self._batcher = Batcher()
        self._queries = ExportedModel(folder, profile.query_tokens, query_file, threads)

    @cached_property
    def dimension(self) -> int:
        """The length of a vector, found by encoding one query."""
        return int(self.encode_queries(["dimension"]).shape[1])

    def encode_queries(self, texts: Sequence[str], run_cache: RunCache | None = None) -> Vectors:
        return self._batcher.encode(
            Job(texts, run_cache), lambda jobs: unit(self._queries.run(texts_of(jobs)))
        )

    def encode_passages(self, texts: Sequence[str]) -> Vectors:
        return unit(self._passages.run([self.profile.passage_prefix + text for text in texts]))

    @cached_property
    def _passages(self) -> ExportedModel:
        """The model for passages, loaded when the first one is encoded."""
        limit = self.profile.passage_tokens
        return ExportedModel(self._folder, limit, threads=self._threads, side_by_side=True)
