"""The retriever for LangChain and LangGraph."""

from iter_plugins.core.errors import needs_extra

with needs_extra("langchain"):
    from iter_plugins.langchain.context import research
    from iter_plugins.langchain.embeddings import IterEmbeddings
    from iter_plugins.langchain.functions import remember
    from iter_plugins.langchain.handler import IterCallbackHandler
    from iter_plugins.langchain.retriever import IterRetriever

__all__ = ["IterCallbackHandler", "IterEmbeddings", "IterRetriever", "remember", "research"]
