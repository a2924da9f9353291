"""What a tool is. Each has a file of its own, and a row in `toolset.TOOLS`."""

from __future__ import annotations

import re
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from pydantic import BaseModel

from iter_plugins.core.errors import InputError, check_choice, check_count
from iter_plugins.core.limits import MAX_K
from iter_plugins.core.passages import Hit
from iter_plugins.core.where import ALWAYS_EXPOSED
from iter_plugins.history.context import CallContext
from iter_plugins.history.guessing import ids_in
from iter_plugins.history.reader import tool_record
from iter_plugins.history.records import Json, Search, Visit
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.tools.arguments import as_queries
from iter_plugins.tools.text import artifact, shown_id

_LISTED = re.compile(r"^- (.+?)(?: \(.*?\))?: ", re.MULTILINE)
Interface = Literal["snippets", "paper"]
CHARACTERS_A_TOKEN = 4
"""The estimate by which a budget in tokens becomes one in characters."""
_REPLY_TOKENS = 1_000
"""The budget of one reply by default."""


@dataclass(frozen=True, kw_only=True)
class Style:
    """How the tools write. `toolset.ToolOptions` describes the fields."""

    reply_tokens: int | None = None
    snippet_tokens: int | None = None
    page_tokens: int | None = None
    leads: int | None = None
    metadata: Sequence[str] | None = None
    interface: Interface = "snippets"

    def __post_init__(self) -> None:
        for name in ("reply_tokens", "snippet_tokens", "page_tokens"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_choice("interface", self.interface, get_args(Interface))
        if self.leads not in (0, None):
            check_count("leads", self.leads, MAX_K)
        fields = self.metadata or []
        if isinstance(fields, str | Mapping) or not all(isinstance(name, str) for name in fields):
            raise InputError(f'metadata takes a list of names such as ["page"], not {fields!r}.')

    @property
    def room(self) -> int:
        """The budget of one reply, in characters."""
        tokens = self.reply_tokens or _REPLY_TOKENS
        return CHARACTERS_A_TOKEN * tokens

    @property
    def stretch(self) -> float:
        """The factor by which a reply may outgrow its budget, if it is then complete.

        It is 1 if the developer has set `reply_tokens`.
        """
        return 1 if self.reply_tokens else 1.4

    @property
    def exposed(self) -> tuple[str, ...]:
        """The fields that `where` and counts can reach."""
        return tuple(dict.fromkeys([*(self.metadata or ()), *ALWAYS_EXPOSED]))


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
    """Whether slow work may run in the caller's thread, as it may for a synchronous caller."""
    most_characters: int | None = None
    """Where a reply is cut, if its way to the model has a limit."""


@dataclass(frozen=True)
class ToolResult:
    """A tool's reply, with the searches and visits that it shows."""

    text: str
    """The reply that the model reads."""
    searches: Sequence[Search] = ()
    visits: Sequence[Visit] = ()
    artifact: Mapping[str, Any] = field(default_factory=dict)
    """For the application: the hits and leads as plain JSON, with their citations."""

    @property
    def record(self) -> Json:
        """The JSON from which the history reads this call's searches and visits."""
        return tool_record(self.text, self.searches, self.visits)

    @property
    def hits(self) -> list[Hit]:
        return [hit for search in self.searches for hit in search.hits]

    def cut_to(self, most: int | None) -> ToolResult:
        """Return the result cut to `most` characters, with a record of only what is left of it.

        The cut falls between entries where it can. A note on it is added, beyond `most`.
        """
        if most is None or len(self.text) <= most:
            return self
        text = self.text[:most]
        is_list = any(search.pattern is not None for search in self.searches)
        end = text.rfind("\n- " if is_list else "\n\n[docid: ")
        if end > 0:
            text = text[:end]
            visits = [visit for visit in self.visits if shown_id(visit.id) in ids_in(text)]
        else:  # one page fills the reply
            shown = text.partition("\n")[2]
            visits = [replace(visit, text=shown, covers=(), listed=()) for visit in self.visits[:1]]
        named = {*ids_in(text), *_LISTED.findall(text)}
        searches = []
        for search in self.searches:
            kept = search.narrowed([hit.id for hit in search.hits if shown_id(hit.id) in named])
            leads = [lead for lead in search.leads if shown_id(lead.id) in named]
            searches.append(replace(kept, leads=leads))
        note = "(Cut at the limit of one reply. Ask for less, or search again for the rest.)"
        return ToolResult(f"{text}\n\n{note}", searches, visits, artifact(searches, None))


@dataclass(frozen=True)
class Tool:
    """A tool's name, description and arguments, and the function that runs it."""

    key: str
    """The options KEY_name and KEY_description replace the next two."""
    name: str
    description: str
    arguments: type[BaseModel]
    run: Callable[[ToolCall, Any], Coroutine[Any, Any, ToolResult]]
    query_argument: str | None = None
    """Set for a tool that searches. The others open what a search gave."""

    def query_in(self, arguments: Mapping[str, Any]) -> str | None:
        """Return a call's queries, one to a line, or None if the tool does not search.

        They are used for tracing, and to tell whose call it is.
        """
        if self.query_argument is None:
            return None
        return "\n".join(map(str, as_queries(arguments.get(self.query_argument))))
