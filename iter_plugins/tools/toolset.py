"""The table of tools. Every adapter loops over it, and only has to register them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from inspect import Parameter, Signature
from typing import Any, TypedDict, Unpack, cast, get_type_hints

from pydantic import ValidationError

from iter_plugins.core.errors import InputError
from iter_plugins.history.context import CallContext
from iter_plugins.history.guessing import ERROR_PREFIX
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.base import Interface, Style, Tool, ToolCall, ToolResult
from iter_plugins.tools.document import GET_DOCUMENT
from iter_plugins.tools.search import SEARCH

TOOLS = (SEARCH, GET_DOCUMENT)


class ToolOptions(TypedDict, total=False):
    """The options of `get_tools` and `to_tool_list`."""

    search_name: str
    """Default "search". Rename both tools to give one agent two retrievers."""
    search_description: str
    """What the model is told of the search tool. Say here what your corpus holds."""
    document_name: str
    """Default "get_document"."""
    document_description: str
    """What the model is told of the tool that opens a document."""
    snippet_tokens: int
    """The length of each hit's snippet. Default 64."""
    page_tokens: int
    """The length of a page of a document. Default 512."""
    leads: int
    """How many further documents a search lists by id and title. Default 8; 0 is off."""
    metadata: Sequence[str] | None
    """The fields shown with each hit. By default its source or URL, section and page."""
    interface: Interface
    """"paper" is what ITER's and LRAT's agents saw: each passage's start, and no leads or notes."""


class Toolset:
    """The tools of one retriever, with the developer's names and options."""

    def __init__(self, pipeline: Pipeline, **options: Unpack[ToolOptions]) -> None:
        rest: dict[str, Any] = dict(options)
        self._tools = [
            replace(
                tool,
                name=rest.pop(f"{tool.key}_name", tool.name),
                description=rest.pop(f"{tool.key}_description", tool.description),
            )
            for tool in TOOLS
        ]
        self.pipeline, self._style = pipeline, Style(**rest)

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools)

    async def run(
        self,
        tool: Tool,
        context: CallContext,
        arguments: Mapping[str, Any],
        k: int,
        *,
        blocking: bool,
    ) -> ToolResult:
        """A model's mistakes are answered in words, so that they do not end its run."""
        names = {one.key: one.name for one in self}
        call = ToolCall(self.pipeline, context, k, self._style, names, blocking)
        try:
            return await tool.run(call, tool.arguments.model_validate(arguments))
        except ValidationError as error:
            return ToolResult(argument_error(error))
        except InputError as error:
            return ToolResult(f"{ERROR_PREFIX}{error}")

    def function(
        self, tool: Tool, context: Callable[[], CallContext], k: Callable[[], int], blocking: bool
    ) -> Callable[..., Any]:
        """The tool as a plain typed function, which agent SDKs turn into a tool themselves."""

        async def asynchronous(*values: Any, **named: Any) -> str:
            arguments = named_arguments(tool, values, named)
            return (await self.run(tool, context(), arguments, k(), blocking=blocking)).text

        def synchronous(*values: Any, **named: Any) -> str:
            return run_blocking(asynchronous(*values, **named))

        return disguised(synchronous if blocking else asynchronous, tool, parameters_of(tool), str)


def argument_error(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f'{ERROR_PREFIX}"{problem["loc"][0]}": {problem["msg"]}. Call the tool again.'


def named_arguments(tool: Tool, values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip(tool.arguments.model_fields, values, strict=False)), **named}


def parameters_of(tool: Tool) -> list[Parameter]:
    hints = get_type_hints(tool.arguments, include_extras=True)
    return [
        Parameter(
            name,
            Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if field.is_required() else field.default,
            annotation=hints[name],
        )
        for name, field in tool.arguments.model_fields.items()
    ]


def disguised(
    function: Any, tool: Tool, parameters: Sequence[Parameter], returns: type
) -> Callable[..., Any]:
    """Gives a function the tool's name, description and signature, which is what SDKs read."""
    function.__name__ = function.__qualname__ = tool.name
    function.__doc__ = tool.description
    function.__signature__ = Signature(parameters, return_annotation=returns)
    function.__annotations__ = {one.name: one.annotation for one in parameters} | {
        "return": returns
    }
    return cast(Callable[..., Any], function)
