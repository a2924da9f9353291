"""Our tools, as LlamaIndex tools."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from llama_index.core.callbacks import CallbackManager
from llama_index.core.tools import FunctionTool, ToolMetadata

from iter_plugins.history.reader import Tracker
from iter_plugins.history.records import Json
from iter_plugins.llama_index.context import call_context, offered_tools
from iter_plugins.llama_index.nodes import node_of
from iter_plugins.llama_index.tracing import Trace, in_a_span, retrieval
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.base import Tool, ToolResult
from iter_plugins.tools.toolset import Toolset, named_arguments, refuse_namesakes


class RecordedText(str):
    """A tool's raw output: its text, with the record that history is read from."""

    iter_record: Json
    artifact: Mapping[str, Any]
    """The hits and leads, with their citations."""


def make_tool(
    tool: Tool, tools: Toolset, tracker: Tracker, callbacks: CallbackManager, k: Callable[[], int]
) -> FunctionTool:
    """Return one of our tools as a LlamaIndex tool, and register its name with the tracker.

    Its searches are reported to `callbacks` as retrievals. `k` returns the current number of hits.
    """
    tracker.add_tool(tool.name, tool.query_argument)

    async def answer(arguments: dict[str, Any], blocking: bool) -> str:
        query = tool.query_in(arguments)
        context = call_context(tools.pipeline, tracker, query)
        refuse_namesakes(name for name in offered_tools() if name == tool.name)
        results: list[ToolResult] = []

        async def work() -> Trace:
            results.append(await tools.run(tool, context, arguments, k(), blocking=blocking))
            return context.trace_of(results[0].searches)

        if query is None:
            await work()
        else:
            with retrieval(callbacks, query) as nodes:
                await in_a_span(query, work, blocking=blocking)
                nodes += map(node_of, results[0].hits)
        [result] = results
        text = RecordedText(result.text)
        text.iter_record = result.record
        text.artifact = result.artifact
        return text

    def run(*values: Any, **named: Any) -> str:
        return run_blocking(answer(named_arguments(tool, values, named), True))

    async def arun(*values: Any, **named: Any) -> str:
        return await answer(named_arguments(tool, values, named), False)

    metadata = ToolMetadata(tool.description, tool.name, tool.arguments)
    return FunctionTool(fn=run, async_fn=arun, metadata=metadata)
