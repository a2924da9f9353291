"""Our two tools, as LangChain tools."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from langchain_core.callbacks import (
    AsyncCallbackManager,
    CallbackManager,
    Callbacks,
)
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool
from pydantic import BaseModel

from iter_plugins.core.filters import all_of, spec_of
from iter_plugins.history.context import CallContext
from iter_plugins.history.reader import Tracker, TranscriptReader
from iter_plugins.langchain.context import call_context
from iter_plugins.langchain.messages import ARTIFACT_KEY, document_of
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.arguments import DocumentArguments, SearchArguments, argument_error
from iter_plugins.tools.toolset import ToolResult, Toolset

if TYPE_CHECKING:
    from iter_plugins.langchain.retriever import IterRetriever

Output = tuple[str, dict[str, Any]]
"""The text for the model, and the artifact."""
Action = Callable[[dict[str, Any], RunnableConfig, Any, bool], Coroutine[Any, Any, Output]]


def make_tools(
    retriever: IterRetriever, pipeline: Pipeline, tracker: Tracker, toolset: Toolset
) -> list[BaseTool]:
    async def search(
        arguments: dict[str, Any], config: RunnableConfig, callbacks: Any, blocking: bool
    ) -> Output:
        # Tracers see a retriever's start and end, as they would under create_retriever_tool.
        manager = (CallbackManager if blocking else AsyncCallbackManager).configure(
            callbacks, local_tags=retriever.tags, local_metadata=retriever.metadata
        )
        query, name = str(arguments["query"]), retriever.get_name()
        trace = await _result(manager.on_retriever_start(None, query, name=name))
        try:
            with call_context(pipeline, tracker, trace, config or {}, query, in_our_tool=True) as (
                context,
                reader,
            ):
                result = await toolset.search(
                    pipeline, context, arguments, retriever.k, blocking=blocking
                )
        except Exception as error:
            await _result(trace.on_retriever_error(error))
            raise
        await _result(trace.on_retriever_end([document_of(hit) for hit in result.hits]))
        return _output(result, context, reader, tracker)

    async def read(
        arguments: dict[str, Any], config: RunnableConfig, callbacks: Any, blocking: bool
    ) -> Output:
        with call_context(pipeline, tracker, callbacks, config or {}) as (context, reader):
            result = await toolset.read(pipeline, context, arguments, blocking=blocking)
        return _output(result, context, reader, tracker)

    return [
        _tool(toolset.search_name, toolset.search_description, SearchArguments, search),
        _tool(toolset.document_name, toolset.document_description, DocumentArguments, read),
    ]


def _tool(name: str, description: str, schema: type[BaseModel], action: Action) -> BaseTool:
    def named(values: tuple[Any, ...], arguments: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(schema.model_fields, values, strict=False)) | arguments

    def run(
        *values: Any, config: RunnableConfig, callbacks: Callbacks = None, **arguments: Any
    ) -> Output:
        return run_blocking(action(named(values, arguments), config, callbacks, True))

    async def arun(
        *values: Any, config: RunnableConfig, callbacks: Callbacks = None, **arguments: Any
    ) -> Output:
        return await action(named(values, arguments), config, callbacks, False)

    return StructuredTool(
        name=name,
        description=description,
        func=run,
        coroutine=arun,
        args_schema=schema,
        response_format="content_and_artifact",
        handle_validation_error=argument_error,  # type: ignore[arg-type]
    )


def _output(
    result: ToolResult, context: CallContext, reader: TranscriptReader | None, tracker: Tracker
) -> Output:
    """The artifact is plain JSON, since a checkpoint gives objects back as dicts."""
    record = result.record
    if reader is not None:  # what a resume needs and its checkpoint lacks
        trusted = [one.rule for one in context.inherited if not one.is_doubtful()]
        record = record | {
            "run": reader.key,
            "number": reader.number,
            "question": reader.run.question,
            "source": tracker.source_name,
            "filter": spec_of(all_of(context.filter, *trusted)),
        }
    return result.text, {"hits": [], **result.artifact, ARTIFACT_KEY: record}


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
