"""Our two tools, as LangChain tools."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from langchain_core.callbacks import BaseCallbackManager, Callbacks
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool

from iter_plugins.core.tools import ERROR_PREFIX, DocumentArguments, SearchArguments, Tools
from iter_plugins.langchain.messages import ARTIFACT_KEY

if TYPE_CHECKING:
    from iter_plugins.langchain.retriever import IterRetriever


def make_tools(retriever: IterRetriever, tools: Tools) -> list[BaseTool]:
    def search(
        query: str | list[str], config: RunnableConfig, callbacks: Callbacks = None
    ) -> tuple[str, dict[str, Any]]:
        assert isinstance(callbacks, BaseCallbackManager)
        with retriever._place(callbacks, config) as (run, place):
            text, results = tools.search(place, query, retriever.k)
        # Plain JSON, since a checkpoint gives objects back as dicts.
        artifact: dict[str, Any] = {
            "hits": [
                {"id": hit.id, "title": hit.title, "score": hit.score, "metadata": hit.metadata}
                for result in results.values()
                for hit in result.hits
            ]
        }
        if run is not None:
            source = place.run.ranker.source.name
            artifact[ARTIFACT_KEY] = {
                "run": run.key,
                "question": place.run.question,
                "source": source,
            }
        return text, artifact

    def get_document(
        docid: str | int, config: RunnableConfig, page: int = 1, callbacks: Callbacks = None
    ) -> str:
        assert isinstance(callbacks, BaseCallbackManager)
        with retriever._place(callbacks, config) as (_, place):
            return tools.read(place, docid, page)

    return [
        StructuredTool(
            name=tools.search_name,
            description=tools.search_description,
            func=search,
            args_schema=SearchArguments,
            response_format="content_and_artifact",
            handle_validation_error=f'{ERROR_PREFIX}Give "query" as text or a list of texts.',
        ),
        StructuredTool(
            name=tools.document_name,
            description=tools.document_description,
            func=get_document,
            args_schema=DocumentArguments,
            handle_validation_error=f'{ERROR_PREFIX}Give "docid", and "page" as a number.',
        ),
    ]
