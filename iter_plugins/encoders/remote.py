"""Calling an OpenAI-compatible server: its client, and encoding on it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import openai
import tiktoken

from iter_plugins.core.errors import ModelError, check_count
from iter_plugins.encoders.base import EmbeddingServer, Vectors, unit
from iter_plugins.encoders.checkpoints import loading
from iter_plugins.encoders.profiles import Profile, built_in_profile, profile_of
from iter_plugins.history.run import RunCache
from iter_plugins.text.tokens import CautiousTokens, EstimatedTokens, ModelTokens, Tokens

_OPENAI_MODELS = ("text-embedding-3-small", "text-embedding-3-large", "text-embedding-ada-002")
_OPENAI_TOKENS = 8191
"""The most tokens of one text for OpenAI's models."""
_USUAL_TOKENS = 512
"""The most tokens of one text for a model of which nothing is known."""
_OPENAI_BATCH = 2048
"""The most texts in a request for OpenAI's models."""
_USUAL_BATCH = 32
"""The most texts in a request for other models, which is TEI's default limit."""
_REQUEST_TOKENS = 300_000
"""The most tokens of all texts in a request."""


def connect(base_url: str | None, api_key: str | None = None, retries: int = 4) -> openai.OpenAI:
    """Return a client for the server. Without `api_key`, it sends `OPENAI_API_KEY` if set."""
    api_key = api_key or os.environ.get("OPENAI_API_KEY")
    return openai.OpenAI(base_url=base_url, api_key=api_key or "none", max_retries=retries)


def key_for_stored(base_url: str | None) -> str | None:
    """Return the `api_key` for `connect`: None for the default address, and else a dummy key.

    An address from a stored index is not the user's choice: it does not get their key.
    """
    default = os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1")
    return None if (base_url or default).rstrip("/") == default.rstrip("/") else "none"


class OpenAITokens:
    """Counts and cuts text with the tokenizer of one of OpenAI's models."""

    def __init__(self, model: str) -> None:
        self._encoding = tiktoken.encoding_for_model(model)

    def count(self, text: str) -> int:
        return len(self._encoding.encode_ordinary(text))

    def head(self, text: str, limit: int) -> str:
        return self._encoding.decode(self._encoding.encode_ordinary(text)[:limit], errors="ignore")


class RemoteEncoder:
    """An encoder that sends its texts to an `EmbeddingServer`."""

    def __init__(self, server: EmbeddingServer, profile: Profile | None = None) -> None:
        """Make the client and load a tokenizer, which may be downloaded. The server is not asked.

        The profile's limits on tokens are lowered to the server's `max_tokens`.
        """
        self.name = server.model
        self.revision = "remote"
        self._client = connect(server.base_url, server.api_key or key_for_stored(server.base_url))
        self._client.timeout = server.timeout
        # An agent is waiting for a query, so it is tried only twice.
        self._query_client = self._client.with_options(max_retries=1)
        is_openai = server.model in _OPENAI_MODELS
        self._batch_size = server.batch_size or (_OPENAI_BATCH if is_openai else _USUAL_BATCH)
        check_count("batch_size", self._batch_size)
        folder = None
        with loading(server.tokenizer or server.model):
            self.tokens: Tokens = OpenAITokens(server.model) if is_openai else CautiousTokens()
            if server.tokenizer:
                folder = _settings_of(server.tokenizer)
                self.tokens = ModelTokens((folder / "tokenizer.json").read_text("utf-8"))
        if not server.tokenizer and _is_of_qwen(self.name):
            self.tokens = _qwen_tokens(self.name, is_limit_strict=server.max_tokens is not None)
        if profile is None:
            profile = _profile_for(server, folder)
        self.profile = profile.changed(
            query_tokens=min(profile.query_tokens, server.max_tokens or profile.query_tokens),
            passage_tokens=min(profile.passage_tokens, server.max_tokens or profile.passage_tokens),
        )

    @cached_property
    def dimension(self) -> int:
        """The length of a vector, found by one request to the server."""
        return int(self.encode_passages(["dimension"]).shape[1])

    def encode_queries(self, texts: Sequence[str], run_cache: RunCache | None = None) -> Vectors:
        return self._encode(texts, self.profile.query_tokens, self._query_client)

    def encode_passages(self, texts: Sequence[str]) -> Vectors:
        prefixed = [self.profile.passage_prefix + text for text in texts]
        return self._encode(prefixed, self.profile.passage_tokens, self._client)

    def _encode(self, texts: Sequence[str], limit: int, client: openai.OpenAI) -> Vectors:
        """Return the unit vectors of texts that have their prefix, each cut to `limit` tokens."""
        room = limit - self.tokens.count("")
        vectors: list[list[float]] = []
        for batch in self._batches([self.tokens.head(text, room) for text in texts]):
            try:
                data = client.embeddings.create(model=self.name, input=batch).data
            except (openai.OpenAIError, ValueError, AttributeError) as error:
                raise ModelError(
                    f"The embedding server at {self._client.base_url} failed: {error} Check its "
                    "address, the key, and its limits (batch_size, max_tokens, timeout)."
                ) from error
            if len(data) != len(batch):
                raise ModelError(f"The server gave {len(data)} vectors for {len(batch)} texts.")
            in_order = sorted(data, key=lambda item: item.index or 0)  # Gemini leaves out a 0
            vectors.extend(item.embedding for item in in_order)
        return unit(vectors)

    def _batches(self, texts: Sequence[str]) -> Iterator[list[str]]:
        """Group the texts in order into requests that keep to the limits on texts and tokens."""
        batch: list[str] = []
        tokens = 0
        for text in texts:
            # OpenAI counts a request's size as its bytes over four.
            size = max(self.tokens.count(text), EstimatedTokens().count(text))
            if len(batch) == self._batch_size or (batch and tokens + size > _REQUEST_TOKENS):
                yield batch
                batch = []
                tokens = 0
            batch.append(text)
            tokens += size
        yield batch


def _profile_for(server: EmbeddingServer, settings_folder: Path | None) -> Profile:
    """Return the model's built-in profile, else one from its settings, else a plain one."""
    if profile := built_in_profile(server.model):
        return profile
    if settings_folder:
        return profile_of(server.model, settings_folder)
    usual = _OPENAI_TOKENS if server.model in _OPENAI_MODELS else _USUAL_TOKENS
    longest = server.max_tokens or usual
    return Profile(query_tokens=longest, passage_tokens=longest)


def _is_of_qwen(model: str) -> bool:
    """Return whether it is a known model of the Qwen3-Embedding family."""
    profile = built_in_profile(model)
    return profile is not None and profile.pooling == "lasttoken"


def _qwen_tokens(model: str, *, is_limit_strict: bool) -> Tokens:
    """Return the model's own tokenizer, or an estimate if that cannot be had.

    The estimate is right on average, or errs on the high side if `is_limit_strict`.

    These models' servers take far more than a passage's limit, so a low estimate is not refused.
    """
    if model.count("/") == 1 or Path(model).is_dir():
        with suppress(ModelError), loading(model):
            return ModelTokens((_settings_of(model) / "tokenizer.json").read_text("utf-8"))
    return CautiousTokens() if is_limit_strict else EstimatedTokens()


def _settings_of(model: str) -> Path:
    """Return a folder with the model's JSON files, which are downloaded for a hub id."""
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns="*.json"))
