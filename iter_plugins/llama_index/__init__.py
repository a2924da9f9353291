"""The retriever for LlamaIndex."""

from iter_plugins.core.errors import needs_extra

with needs_extra("llamaindex"):
    from iter_plugins.llama_index.context import research
    from iter_plugins.llama_index.embedding import IterEmbedding
    from iter_plugins.llama_index.functions import remember
    from iter_plugins.llama_index.handler import IterSpanHandler
    from iter_plugins.llama_index.retriever import IterRetriever

__all__ = ["IterEmbedding", "IterRetriever", "IterSpanHandler", "remember", "research"]
