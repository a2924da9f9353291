"""Our encoder as LangChain's `Embeddings`, to fill a store of the user's."""

from __future__ import annotations

from langchain_core.embeddings import Embeddings

from iter_plugins.encoders.base import passage_vectors
from iter_plugins.encoders.loading import Model, load_encoder
from iter_plugins.ranking.formats import format_query
from iter_plugins.sources.wrapped import prepared_vector


class IterEmbeddings(Embeddings):
    """Encodes as an index would: with the model's prefixes, pooling and lengths."""

    def __init__(
        self,
        model: Model = "auto",
        *,
        revision: str | None = None,
        device: str | None = None,
    ) -> None:
        self.encoder = load_encoder(model, revision, device=device)

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(passage_vectors(self.encoder, texts).tolist()) if texts else []

    def embed_query(self, text: str) -> list[float]:
        if vector := prepared_vector(text):
            return vector
        query = format_query(self.encoder.profile, self.encoder.tokens, text)
        return list(self.encoder.encode_queries([query])[0].tolist())
