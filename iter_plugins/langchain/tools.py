"""Our tools, as LangChain tools."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from langchain_core.callbacks import Callbacks
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool

from iter_plugins.core.filters import spec_of
from iter_plugins.history.context import CallContext
from iter_plugins.history.reader import Tracker, TranscriptReader
from iter_plugins.langchain.context import call_context
from iter_plugins.langchain.messages import ARTIFACT_KEY, document_of
from iter_plugins.langchain.tracing import add_metadata, retrieval
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.base import Tool, ToolResult
from iter_plugins.tools.toolset import Toolset, argument_error, named_arguments

Output = tuple[str, dict[str, Any]]
"""The text for the model, and the artifact."""


def make_tool(
    tool: Tool, tools: Toolset, tracker: Tracker, retriever: BaseRetriever, k: Callable[[], int]
) -> BaseTool:
    """Return one of our tools as a LangChain tool, and register its name with the tracker.

    Its searches are traced as runs of `retriever`. `k` returns the current number of hits.
    """
    tracker.add_tool(tool.name, tool.query_argument)

    async def answer(
        arguments: dict[str, Any], config: RunnableConfig, manager: Any, blocking: bool
    ) -> Output:
        query = tool.query_in(arguments)

        async def run_in_context(manager: Any) -> tuple[ToolResult, Output]:
            with call_context(
                tools.pipeline, tracker, manager, config or {}, query, in_our_tool=True
            ) as (context, reader):
                result = await tools.run(tool, context, arguments, k(), blocking=blocking)
            if query is not None:
                add_metadata(manager, context.trace_of(result.searches))
            return result, _output(result, context, reader, tracker)

        if query is None:
            _, output = await run_in_context(manager)
            return output
        async with retrieval(retriever, manager, query, blocking) as traced:
            result, output = await run_in_context(traced.manager)
            traced.documents = [document_of(hit) for hit in result.hits]
        return output

    def run(
        *values: Any, config: RunnableConfig, callbacks: Callbacks = None, **named: Any
    ) -> Output:
        return run_blocking(answer(named_arguments(tool, values, named), config, callbacks, True))

    async def arun(
        *values: Any, config: RunnableConfig, callbacks: Callbacks = None, **named: Any
    ) -> Output:
        return await answer(named_arguments(tool, values, named), config, callbacks, False)

    return StructuredTool(
        name=tool.name,
        description=tool.description,
        func=run,
        coroutine=arun,
        args_schema=tool.arguments,
        response_format="content_and_artifact",
        handle_validation_error=argument_error,  # type: ignore[arg-type]
    )


def _output(
    result: ToolResult, context: CallContext, reader: TranscriptReader | None, tracker: Tracker
) -> Output:
    """Return the tool's text and its artifact, which holds the hits and the record of the call.

    With a reader, the record also names the run, its question, source and filter. The artifact is
    plain JSON, since a checkpoint gives objects back as dicts.
    """
    record = result.record
    if reader is not None:  # what a resume needs and its checkpoint lacks
        record = record | {
            "id": reader.run.id,
            "run": reader.key,
            "question": reader.run.question,
            "source": tracker.source_name,
            "filter": spec_of(context.run_filter),
        }
    return result.text, {"hits": [], **result.artifact, ARTIFACT_KEY: record}
