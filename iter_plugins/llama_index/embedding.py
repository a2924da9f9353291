"""Our encoder as LlamaIndex's `BaseEmbedding`, to fill a store of the user's."""

from __future__ import annotations

import asyncio
from typing import Any

from llama_index.core.base.embeddings.base import BaseEmbedding
from pydantic import PrivateAttr

from iter_plugins.encoders.base import Encoder, passage_vectors
from iter_plugins.encoders.loading import Model, load_encoder
from iter_plugins.ranking.formats import format_query
from iter_plugins.sources.wrapped import prepared_vector

_BATCH_SIZE = 256
"""How many texts LlamaIndex passes to the encoder at once, unless `embed_batch_size` is given."""


class IterEmbedding(BaseEmbedding):
    """A LlamaIndex embedding with our encoder, to fill and search a vector store of your own.

    It encodes as an index would: with the model's prefixes, pooling and lengths.

    Args:
        model: A hub id, a folder or an `EmbeddingServer`. "auto" chooses one for this machine.
        revision: The revision of a model on the hub.
        device: The device to encode on, such as "cpu" or "cuda". By default it is chosen for you.
        **options: The fields of LlamaIndex's `BaseEmbedding`, such as `embed_batch_size`.
    """

    _encoder: Encoder = PrivateAttr()

    def __init__(
        self,
        model: Model = "auto",
        *,
        revision: str | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        encoder = load_encoder(model, revision, device=device)
        options.setdefault("embed_batch_size", _BATCH_SIZE)
        super().__init__(model_name=encoder.name, **options)
        self._encoder = encoder

    @property
    def encoder(self) -> Encoder:
        """The loaded model."""
        return self._encoder

    def _get_query_embedding(self, query: str) -> list[float]:
        """Return the query's vector. In a wrapped store's search, it carries the run's history."""
        if vector := prepared_vector(query):
            return vector
        text = format_query(self._encoder.profile, self._encoder.tokens, query)
        return list(self._encoder.encode_queries([text])[0].tolist())

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return list(passage_vectors(self._encoder, texts).tolist())

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._get_text_embeddings([text])[0]

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return await asyncio.to_thread(self._get_query_embedding, query)

    async def _aget_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return await asyncio.to_thread(self._get_text_embeddings, texts)

    async def _aget_text_embedding(self, text: str) -> list[float]:
        return await asyncio.to_thread(self._get_text_embedding, text)
