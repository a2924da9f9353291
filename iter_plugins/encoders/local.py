"""Encoding with sentence-transformers: the reference for every faster path."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.auto import modeling_auto

from iter_plugins.core.errors import ModelError
from iter_plugins.encoders.base import Vectors, unit
from iter_plugins.encoders.batching import Batcher, Job, texts_of
from iter_plugins.encoders.checkpoints import Checkpoint, loading
from iter_plugins.encoders.prefix_cache import PrefixCache
from iter_plugins.encoders.profiles import Profile, read_config
from iter_plugins.history.run import RunCache
from iter_plugins.system.processes import in_forked_child, openmp_threads
from iter_plugins.text.tokens import ModelTokens, Tokens

# Left to itself, sentence-transformers wraps text in the tokenizer's chat template.
_TEXT_ONLY: Any = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_WORTH_SHARING = 64
"""From this many passages on, a batch is spread over all devices."""


def best_device() -> str:
    """Return "cuda" or "mps" if torch can use one, and otherwise "cpu"."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def limit_threads(threads: int | None) -> None:
    """Set torch's number of threads. It holds for the whole process, so None can only lower it.

    A child that is forked later gets one thread.
    """
    torch.set_num_threads(threads or min(torch.get_num_threads(), openmp_threads()))
    # A forked child would wait for ever for the OpenMP threads of its parent.
    in_forked_child(torch, lambda _: torch.set_num_threads(1))


def dtype_for(device: str) -> torch.dtype:
    """Return half precision for CUDA, and otherwise float32, which is faster on most CPUs."""
    if device.startswith("cuda"):
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.float32


def load_sentence_transformer(
    checkpoint: Checkpoint, profile: Profile, device: str, dtype: torch.dtype
) -> SentenceTransformer:
    """Return the checkpoint's model in evaluation mode, adding no prompt or chat template."""
    folder = checkpoint.folder
    with loading(checkpoint.name):
        if (folder / "modules.json").is_file():
            model = SentenceTransformer(str(folder), device=device, model_kwargs={"dtype": dtype})
            saved = read_config(folder, "sentence_bert_config.json")
            if isinstance(model[0], Transformer) and "modality_config" not in saved:
                model[0].modality_config = _TEXT_ONLY
                model[0].input_formatter.supported_modalities = ["text"]
        else:
            model = SentenceTransformer(modules=_modules(checkpoint, profile, dtype), device=device)
        model.default_prompt_name = None  # the profile adds the prefixes
        return model.eval()


def _modules(checkpoint: Checkpoint, profile: Profile, dtype: torch.dtype) -> list[Any]:
    """Return the modules for a checkpoint that ships without sentence-transformers settings."""
    transformer = Transformer(
        str(checkpoint.folder),
        model_kwargs={"dtype": dtype},
        modality_config=_TEXT_ONLY,
        module_output_name="token_embeddings",
    )
    pooling = profile.pooling or ("lasttoken" if is_decoder(transformer.config) else "mean")
    if pooling == "lasttoken":
        transformer.tokenizer.padding_side = "left"
    return [transformer, Pooling(transformer.get_embedding_dimension(), pooling), Normalize()]


def is_decoder(config: Any) -> bool:
    """Return whether a transformers configuration is that of a model with causal attention."""
    return (
        config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
    )


def _reads_last_token(model: Any) -> bool:
    """Return whether the vector is a plain decoder's last state, so that a prefix can be reused."""
    first, *rest = model
    return (
        isinstance(first, Transformer)
        and is_decoder(first.config)
        and not getattr(first.config, "sliding_window", None)
        and set(getattr(first.config, "layer_types", None) or ()) <= {"full_attention"}
        and list(first.modality_config) == ["text"]
        and [type(module) for module in rest] in ([Pooling], [Pooling, Normalize])
        and rest[0].pooling_mode == "lasttoken"
    )


class LocalEncoder:
    """An encoder that runs in torch. `device` may list several, with commas between them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        profile: Profile,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        """Load the model and encode one text with it. Limits torch's threads for the process."""
        limit_threads(threads)
        self._devices = (device or best_device()).split(",")
        self._pool: Any = None
        self._loading_pid = os.getpid()
        device = self._devices[0]
        self.name = checkpoint.name
        self.revision = checkpoint.revision
        self.profile = profile
        self.model = load_sentence_transformer(checkpoint, profile, device, dtype_for(device))
        self._batcher = Batcher()
        first: Any = self.model[0]
        is_transformer = isinstance(first, Transformer)
        self.is_exportable = is_transformer and not is_decoder(first.config)
        self.prefixes = PrefixCache(first.model) if _reads_last_token(self.model) else None
        with loading(self.name):
            tokenizer = getattr(self.model.tokenizer, "backend_tokenizer", self.model.tokenizer)
            self.tokens: Tokens = ModelTokens(tokenizer.to_str())
            self.dimension = self.encode_passages(["dimension"]).shape[1]

    @property
    def _lock(self) -> threading.RLock:
        """The lock on the model, whose tokenizer is not safe across threads."""
        return self._batcher.model_lock

    def encode_queries(self, texts: Sequence[str], run_cache: RunCache | None = None) -> Vectors:
        return self._batcher.encode(Job(texts, run_cache), self._encode_jobs)

    def _encode_jobs(self, jobs: Sequence[Job]) -> Vectors:
        """Return the vectors of all the jobs' queries, in order."""
        # A GPU gains more from one shared pass than from the caches; a CPU pays for every token.
        if self.prefixes is None or (len(jobs) > 1 and self._devices[0] != "cpu"):
            return self._encode(texts_of(jobs), self.profile.query_tokens)
        return np.concatenate([self._encode_after_prefix(job, self.prefixes) for job in jobs])

    def _encode_after_prefix(self, job: Job, prefixes: PrefixCache) -> Vectors:
        """Return a job's vectors. A single query of a run reuses the run's cached prefix."""
        limit = self.profile.query_tokens
        if job.run_cache is None or len(job.texts) > 1:
            return self._encode(list(job.texts), limit)
        ids = self.model.tokenizer(job.texts[0], truncation=True, max_length=limit)["input_ids"]
        with self._attention():
            return unit(prefixes.last_state(ids, job.run_cache)[None].numpy())

    def encode_passages(self, texts: Sequence[str]) -> Vectors:
        prefixed = [self.profile.passage_prefix + text for text in texts]
        if len(self._devices) > 1 and len(texts) >= _WORTH_SHARING:
            return self._encode_on_all_devices(prefixed)
        return self._encode(prefixed, self.profile.passage_tokens)

    def _encode_on_all_devices(self, texts: list[str]) -> Vectors:
        """Return the texts' vectors from a process for each device, started on first use."""
        with self._lock:
            if self._pool is None:
                self.model.max_seq_length = self.profile.passage_tokens
                self._pool = self.model.start_multi_process_pool(self._devices)
                weakref.finalize(self, SentenceTransformer.stop_multi_process_pool, self._pool)
                self.model.to(self._devices[0])  # starting the pool moves it to the CPU
            # Left to itself, the pool makes ten shares for each device, too small to fill a pass.
            share = math.ceil(len(texts) / len(self._devices))
            return unit(
                self.model.encode(texts, pool=self._pool, chunk_size=share, show_progress_bar=False)
            )

    def _attention(self) -> AbstractContextManager[object]:
        """Return the context for a forward pass. Raises ModelError for a GPU across a fork.

        It turns off cuDNN's attention, which plans anew for each length, as lengths seldom recur.
        """
        if self._devices[0] != "cpu" and os.getpid() != self._loading_pid:
            raise ModelError(
                f"The model was put on {self._devices[0]} before this process was forked, and a "
                "GPU cannot be used across a fork. Leave out --preload, or give create_app a "
                "function that makes the searcher."
            )
        if not self._devices[0].startswith("cuda"):
            return nullcontext()
        others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        return cast(AbstractContextManager[object], sdpa_kernel(others))

    def _encode(self, texts: list[str], limit: int) -> Vectors:
        """Return the unit vectors of texts that have their prefix, each cut to `limit` tokens."""
        with self._lock, self._attention():
            if isinstance(self.model[0], Transformer):
                self.model.max_seq_length = limit
            return unit(self.model.encode(texts, show_progress_bar=False))
