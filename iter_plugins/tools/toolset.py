"""The table of tools. Every adapter loops over it, and only has to register them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from inspect import Parameter, Signature
from typing import Annotated, Any, TypedDict, TypeVar, Unpack, cast, get_args

from pydantic import BaseModel, Field, ValidationError

from iter_plugins.core.errors import InputError
from iter_plugins.history.context import CallContext
from iter_plugins.history.guessing import ERROR_PREFIX
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.arguments import naming_fields
from iter_plugins.tools.base import Interface, Style, Tool, ToolCall, ToolResult
from iter_plugins.tools.document import GET_DOCUMENT
from iter_plugins.tools.find import FIND
from iter_plugins.tools.search import BY_MEANING, BY_WORDS, SEARCH, PaperArguments, description_of

_Tool = TypeVar("_Tool")
TOOLS = (SEARCH, GET_DOCUMENT, FIND)


class ToolOptions(TypedDict, total=False):
    """The options of `get_tools` and `to_tool_list`."""

    find: bool
    """True adds the tool `find`, which lists and counts exact matches. It needs an `Index`."""
    reply_tokens: int
    """The length of one reply, which all queries of a call share. Default 1,000."""
    search_name: str
    """Default "search". Rename the tools to give one agent two retrievers."""
    search_description: str
    """What the model is told of the search tool. Say here what your corpus holds."""
    document_name: str
    """Default "get_document"."""
    document_description: str
    """What the model is told of the tool that opens a document."""
    find_name: str
    """Default "find"."""
    find_description: str
    """What the model is told of the tool that lists matches."""
    snippet_tokens: int
    """The length of each hit's snippet. By default, the best hits are longer than the rest."""
    page_tokens: int
    """The length of a page of a document. By default, about 5,000 characters."""
    leads: int
    """How many further documents each query lists by id and title. By default, as fit."""
    metadata: Sequence[str] | None
    """What hits show and `where` can use. By default: source, section, page and line."""
    interface: Interface
    """"paper" is what ITER's and LRAT's agents saw: each passage's start, and no leads or notes."""


def configured(table: Sequence[Tool], options: Mapping[str, Any]) -> tuple[list[Tool], Style]:
    """The tools as a model is told of them. This needs no index and no encoder."""
    rest = dict(options)
    tools = [
        replace(
            tool,
            name=rest.pop(f"{tool.key}_name", tool.name),
            description=rest.pop(f"{tool.key}_description", tool.description),
        )
        for tool in table
    ]
    if not rest.pop("find", False):
        tools = [tool for tool in tools if tool.key != FIND.key]
    style = Style(**rest)
    refuse_namesakes(tool.name for tool in tools)

    def arguments_of(tool: Tool) -> type[BaseModel]:
        if style.interface == "paper" and tool.arguments is SEARCH.arguments:
            return PaperArguments
        return naming_fields(tool.arguments, style.exposed)

    return [replace(tool, arguments=arguments_of(tool)) for tool in tools], style


def _search_description(pipeline: Pipeline, options: ToolOptions) -> str:
    """What is true of the search tool with these settings."""
    source = pipeline.source
    has_no_model = source.backend is not None and source.backend.settings["model"] is None
    return description_of(
        source.subject or (BY_WORDS if has_no_model else BY_MEANING),
        hides_repeats=pipeline.profile.repeats == "hide",
        has_leads=options.get("leads") != 0 and options.get("interface") != "paper",
    )


class Toolset:
    """The tools of one retriever, with the developer's names and options."""

    def __init__(
        self, pipeline: Pipeline, table: Sequence[Tool] = TOOLS, /, **options: Unpack[ToolOptions]
    ) -> None:
        if options.get("find") and (backend := pipeline.source.backend):
            backend.prepare_for_scans()
        elif options.get("find"):
            raise InputError(
                f"find=True needs an Index, as {pipeline.source.name} cannot list all that it "
                "holds. Leave find out: where works on search too."
            )
        self.pipeline = pipeline
        if SEARCH in table:
            options.setdefault("search_description", _search_description(pipeline, options))
        self._tools, self._style = configured(table, options)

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
        most_characters: int | None = None,
    ) -> ToolResult:
        """A model's mistakes are answered in words, so that they do not end its run."""
        names = {one.key: one.name for one in self}
        call = ToolCall(self.pipeline, context, k, self._style, names, blocking, most_characters)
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

        # SDKs read the name, the docstring and the signature.
        function: Any = synchronous if blocking else asynchronous
        function.__name__ = function.__qualname__ = tool.name
        function.__doc__, parameters = tool.description, _parameters_of(tool)
        function.__annotations__ = {one.name: one.annotation for one in parameters} | {
            "return": str
        }
        # google-genai checks values against the signature, and cannot read Annotated there.
        bare = [one.replace(annotation=get_args(one.annotation)[0]) for one in parameters]
        function.__signature__ = Signature(bare, return_annotation=str)
        return cast(Callable[..., Any], function)


class ToolList(list[_Tool]):
    """Frameworks let one tool replace another of its name without a word. Adding lists does not."""

    def __add__(self, others: list[Any]) -> Any:
        if isinstance(others, ToolList):
            refuse_namesakes(map(name_of, [*self, *others]))
        return ToolList([*self, *others])


def name_of(tool: Any) -> str:
    """Of a framework's tool or a function."""
    names = [getattr(tool, "name", None), getattr(getattr(tool, "metadata", None), "name", None)]
    return str(next(filter(None, names), getattr(tool, "__name__", id(tool))))


def refuse_namesakes(names: Iterable[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"Two tools are named {twice[0]!r}, so the model can call only one. Give them other "
            "names with search_name=, document_name= and find_name=."
        )


def argument_error(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f'{ERROR_PREFIX}"{problem["loc"][0]}": {problem["msg"]}. Call the tool again.'


def named_arguments(tool: Tool, values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip(tool.arguments.model_fields, values, strict=False)), **named}


def _parameters_of(tool: Tool) -> list[Parameter]:
    return [
        Parameter(
            name,
            Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if field.is_required() else field.default,
            annotation=Annotated[
                field.annotation, *field.metadata, Field(description=field.description)
            ],
        )
        for name, field in tool.arguments.model_fields.items()
    ]
