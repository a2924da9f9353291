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
    """The keyword options of `get_tools` and `to_tool_list`. Each may be left out."""

    find: bool
    """True adds the tool `find`, which lists and counts exact matches. It needs an `Index`.

    It is off by default, except in an MCP server.
    """
    reply_tokens: int
    """The budget of one reply, which all queries or ids of a call share.

    A token counts as four characters. The default is 1,000, of which a search with a few queries
    uses only a part unless `k` or `snippet_tokens` is set.
    """
    search_name: str
    """The search tool's name, "search" by default. Rename tools to give an agent two retrievers."""
    search_description: str
    """What the model is told of the search tool. Say here what your corpus holds."""
    document_name: str
    """The name of the tool that opens a document, "get_document" by default."""
    document_description: str
    """What the model is told of the tool that opens a document."""
    find_name: str
    """The name of the tool that lists matches, "find" by default."""
    find_description: str
    """What the model is told of the tool that lists matches."""
    snippet_tokens: int
    """The length of each hit's snippet. By default, the best hit's is longer than the rest."""
    page_tokens: int
    """The length of a page of a document. By default, a page has about 5,000 characters."""
    leads: int
    """The most further documents that each query lists by id and title.

    0 lists none. By default, a few are listed as far as they fit in the reply.
    """
    metadata: Sequence[str] | None
    """The metadata fields that hits show. By default: source, section, page and line.

    The model's `where` can use these fields, and always id, title and the default ones.
    """
    interface: Interface
    """How the tools write their replies: "snippets", the default, or "paper".

    "snippets" shows the lines that match, with leads and notes. "paper" is what ITER's and LRAT's
    agents saw: each passage's start, and no leads or notes.
    """


def configured(table: Sequence[Tool], options: Mapping[str, Any]) -> tuple[list[Tool], Style]:
    """Return the tools as a model is told of them, and their style. No index is needed.

    `find` is left out unless the options ask for it. Raises `InputError` for a bad style, or for
    two tools of one name.
    """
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
    """Return the search tool's default description, as it is true of this source and options."""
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
        """Check the options. With `find`, start preparing the index for scans in the background.

        Raises `InputError` for a bad value, or for `find` on a source that is no `Index`.
        """
        if options.get("find"):
            backend = pipeline.source.backend
            if not backend:
                raise InputError(
                    f"find=True needs an Index, as {pipeline.source.name} cannot list all that it "
                    "holds. Leave find out: where works on search too."
                )
            backend.prepare_for_scans()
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
        """Run one call of a tool. A model's mistakes are answered in words, so its run goes on."""
        names = {member.key: member.name for member in self}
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
        """Return the tool as a plain typed function, from which agent SDKs make their own.

        It returns the reply's text, and is async unless `blocking`. It asks `context` and `k` anew
        in each call.
        """

        async def asynchronous(*values: Any, **named: Any) -> str:
            arguments = named_arguments(tool, values, named)
            return (await self.run(tool, context(), arguments, k(), blocking=blocking)).text

        def synchronous(*values: Any, **named: Any) -> str:
            return run_blocking(asynchronous(*values, **named))

        # SDKs read the name, the docstring and the signature.
        function: Any = synchronous if blocking else asynchronous
        function.__name__ = function.__qualname__ = tool.name
        function.__doc__ = tool.description
        parameters = _parameters_of(tool)
        annotations = {parameter.name: parameter.annotation for parameter in parameters}
        function.__annotations__ = annotations | {"return": str}
        # google-genai checks values against the signature, and cannot read Annotated there.
        bare = [
            parameter.replace(annotation=get_args(parameter.annotation)[0])
            for parameter in parameters
        ]
        function.__signature__ = Signature(bare, return_annotation=str)
        return cast(Callable[..., Any], function)


class ToolList(list[_Tool]):
    """A list of tools that refuses to be added to another with a tool of the same name.

    Frameworks would let one of the two replace the other without a word.
    """

    def __add__(self, others: list[Any]) -> Any:
        if isinstance(others, ToolList):
            refuse_namesakes(map(name_of, [*self, *others]))
        return ToolList([*self, *others])


def name_of(tool: Any) -> str:
    """Return the name of a framework's tool or of a function, or its `id()` if it has none."""
    names = [getattr(tool, "name", None), getattr(getattr(tool, "metadata", None), "name", None)]
    return str(next(filter(None, names), getattr(tool, "__name__", id(tool))))


def refuse_namesakes(names: Iterable[str]) -> None:
    """Raise `InputError` if two tools have the same name."""
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"Two tools are named {twice[0]!r}, so the model can call only one. Give them other "
            "names with search_name=, document_name= and find_name=."
        )


def argument_error(error: ValidationError) -> str:
    """Return the reply that tells a model which of its arguments is wrong."""
    problem = error.errors()[0]
    return f'{ERROR_PREFIX}"{problem["loc"][0]}": {problem["msg"]}. Call the tool again.'


def named_arguments(tool: Tool, values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's positional and keyword arguments together, by name."""
    return {**dict(zip(tool.arguments.model_fields, values, strict=False)), **named}


def _parameters_of(tool: Tool) -> list[Parameter]:
    """Return the tool's arguments as a function's parameters, with their descriptions."""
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
