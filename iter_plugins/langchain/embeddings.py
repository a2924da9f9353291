"""Our encoder as LangChain's `Embeddings`, to fill a store of the user's."""

from __future__ import annotations

from langchain_core.embeddings import Embeddings

from iter_plugins.encoders.base import passage_vectors
from iter_plugins.encoders.loading import Model, load_encoder
from iter_plugins.ranking.formats import format_query
from iter_plugins.sources.wrapped import prepared_vector


class IterEmbeddings(Embeddings):
    """LangChain `Embeddings` with our encoder, to fill and search a vector store of your own.

    It encodes as an index would: with the model's prefixes, pooling and lengths.

    Args:
        model: A hub id, a folder or an `EmbeddingServer`. "auto" chooses one for this machine.
        revision: The revision of a model on the hub.
        device: The device to encode on, such as "cpu" or "cuda". By default it is chosen for you.
    """

    def __init__(
        self,
        model: Model = "auto",
        *,
        revision: str | None = None,
        device: str | None = None,
    ) -> None:
        self.encoder = load_encoder(model, revision, device=device)
        """The loaded model."""

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        """Return a vector for each text.

        Args:
            texts: The texts of the passages.
        """
        return list(passage_vectors(self.encoder, texts).tolist()) if texts else []

    def embed_query(self, text: str) -> list[float]:
        """Return the query's vector. In a wrapped store's search, it carries the run's history.

        Args:
            text: The query, without the model's prefix.
        """
        if vector := prepared_vector(text):
            return vector
        query = format_query(self.encoder.profile, self.encoder.tokens, text)
        return list(self.encoder.encode_queries([query])[0].tolist())
