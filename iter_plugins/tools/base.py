"""What a tool is. Each has a file of its own, and a row in `toolset.TOOLS`."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from pydantic import BaseModel

from iter_plugins.core.errors import InputError, check_choice, check_count
from iter_plugins.core.limits import MAX_K
from iter_plugins.core.passages import Hit
from iter_plugins.history.context import CallContext
from iter_plugins.history.reader import tool_record
from iter_plugins.history.records import Json, Search, Visit
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.tools.snippets import SNIPPET_TOKENS

Interface = Literal["snippets", "paper"]


@dataclass(frozen=True, kw_only=True)
class Style:
    """How the tools write. `toolset.ToolOptions` describes the fields."""

    snippet_tokens: int = SNIPPET_TOKENS
    page_tokens: int = 512
    leads: int = 8
    metadata: Sequence[str] | None = None
    interface: Interface = "snippets"

    def __post_init__(self) -> None:
        check_count("snippet_tokens", self.snippet_tokens)
        check_count("page_tokens", self.page_tokens)
        check_choice("interface", self.interface, get_args(Interface))
        if self.leads != 0:
            check_count("leads", self.leads, MAX_K)
        fields = self.metadata or []
        if isinstance(fields, str | Mapping) or not all(isinstance(one, str) for one in fields):
            raise InputError(f'metadata takes a list of names such as ["page"], not {fields!r}.')


@dataclass(frozen=True)
class ToolCall:
    """What a tool has beside its arguments."""

    pipeline: Pipeline
    context: CallContext
    k: int
    style: Style
    names: Mapping[str, str]
    """What the model calls each tool, by the tool's key."""
    blocking: bool


@dataclass(frozen=True)
class ToolResult:
    text: str
    """For the model."""
    searches: Sequence[Search] = ()
    visits: Sequence[Visit] = ()
    artifact: Mapping[str, Any] = field(default_factory=dict)
    """For the application: the hits and leads as plain JSON, with their citations."""

    @property
    def record(self) -> Json:
        """For the history."""
        return tool_record(self.text, self.searches, self.visits)

    @property
    def hits(self) -> list[Hit]:
        return [hit for search in self.searches for hit in search.hits]


@dataclass(frozen=True)
class Tool:
    key: str
    """The options KEY_name and KEY_description replace the next two."""
    name: str
    description: str
    arguments: type[BaseModel]
    run: Callable[[ToolCall, Any], Coroutine[Any, Any, ToolResult]]
    query_argument: str | None = None
    """Set for a tool that searches. The others open what a search gave."""
