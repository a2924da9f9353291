"""Our two tools, as LlamaIndex tools."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any

from llama_index.core.callbacks import CBEventType, EventPayload
from llama_index.core.instrumentation.events.retrieval import RetrievalEndEvent, RetrievalStartEvent
from llama_index.core.tools import FunctionTool, ToolMetadata
from llama_index_instrumentation import get_dispatcher
from pydantic import BaseModel

from iter_plugins.history.reader import Tracker
from iter_plugins.history.records import Json
from iter_plugins.llama_index.context import call_context
from iter_plugins.llama_index.nodes import node_of
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.arguments import DocumentArguments, SearchArguments
from iter_plugins.tools.toolset import ToolResult, Toolset

if TYPE_CHECKING:
    from iter_plugins.llama_index.retriever import IterRetriever

Action = Callable[[dict[str, Any], bool], Coroutine[Any, Any, ToolResult]]
_dispatcher = get_dispatcher(__name__)


class RecordedText(str):
    """A tool's raw output: its text, with the record that history is read from."""

    iter_record: Json
    artifact: Mapping[str, Any]
    """The hits and leads, with their citations."""


def make_tools(
    retriever: IterRetriever, pipeline: Pipeline, tracker: Tracker, toolset: Toolset
) -> list[FunctionTool]:
    async def search(arguments: dict[str, Any], blocking: bool) -> ToolResult:
        # Tracers see a retrieval's start and end, as they would under RetrieverTool.
        query = str(arguments.get("query"))
        context = call_context(
            pipeline, tracker, query if query == arguments.get("query") else None
        )
        _dispatcher.event(RetrievalStartEvent(str_or_query_bundle=query))
        payload: dict[str, Any] = {EventPayload.QUERY_STR: query}
        with retriever.callback_manager.event(CBEventType.RETRIEVE, payload) as event:
            result = await toolset.search(
                pipeline, context, arguments, retriever.k, blocking=blocking
            )
            nodes = [node_of(hit) for hit in result.hits]
            event.on_end({EventPayload.NODES: nodes})
        _dispatcher.event(RetrievalEndEvent(str_or_query_bundle=query, nodes=nodes))
        return result

    async def read(arguments: dict[str, Any], blocking: bool) -> ToolResult:
        context = call_context(pipeline, tracker)
        return await toolset.read(pipeline, context, arguments, blocking=blocking)

    return [
        _tool(toolset.search_name, toolset.search_description, SearchArguments, search),
        _tool(toolset.document_name, toolset.document_description, DocumentArguments, read),
    ]


def _tool(name: str, description: str, schema: type[BaseModel], action: Action) -> FunctionTool:
    async def text_of(values: tuple[Any, ...], named: dict[str, Any], blocking: bool) -> str:
        result = await action(
            dict(zip(schema.model_fields, values, strict=False)) | named, blocking
        )
        text = RecordedText(result.text)
        text.iter_record, text.artifact = result.record, result.artifact
        return text

    def run(*values: Any, **named: Any) -> str:
        return run_blocking(text_of(values, named, True))

    async def arun(*values: Any, **named: Any) -> str:
        return await text_of(values, named, False)

    return FunctionTool(fn=run, async_fn=arun, metadata=ToolMetadata(description, name, schema))
