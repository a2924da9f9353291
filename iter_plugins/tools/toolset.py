"""The tools `search` and `get_document`, which each framework only has to register."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict, get_args

from pydantic import ValidationError

from iter_plugins.core.errors import InputError, check_choice, check_count
from iter_plugins.core.limits import MAX_K
from iter_plugins.core.passages import Hit, as_id, checked_query, json_safe
from iter_plugins.history.context import CallContext
from iter_plugins.history.guessing import ERROR_PREFIX
from iter_plugins.history.reader import tool_record
from iter_plugins.history.records import Json, Search
from iter_plugins.history.transcript import queries_in
from iter_plugins.search.lookup import find
from iter_plugins.search.pipeline import Listing, Pipeline, SearchResult
from iter_plugins.system.blocking import off_loop
from iter_plugins.tools.arguments import DocumentArguments, SearchArguments, argument_error
from iter_plugins.tools.citations import citation
from iter_plugins.tools.reading import PageReader
from iter_plugins.tools.snippets import SNIPPET_TOKENS, Focus
from iter_plugins.tools.text import describe, hit_block, paper_block

Interface = Literal["snippets", "paper"]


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


@dataclass(frozen=True)
class ToolResult:
    text: str
    """For the model."""
    record: Json
    """For the history."""
    hits: Sequence[Hit] = ()
    artifact: Mapping[str, Any] = field(default_factory=dict)
    """For the application: the hits and leads as plain JSON, with their citations."""


@dataclass(frozen=True, kw_only=True)
class Toolset:
    """A model's mistakes are answered in words, so that they do not end its run."""

    search_name: str = "search"
    search_description: str = (
        "Search the knowledge base. Returns the docid, the title and an excerpt of each result. "
        "Further leads, and what you were given before, may be listed by docid and title only."
    )
    document_name: str = "get_document"
    document_description: str = "Read a search result or a lead in full, by its docid."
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

    async def search(
        self,
        pipeline: Pipeline,
        context: CallContext,
        arguments: Mapping[str, Any],
        k: int,
        *,
        blocking: bool,
    ) -> ToolResult:
        listing = None if self.interface == "paper" else Listing(self.leads, self.snippet_tokens)
        try:
            queries = queries_in(SearchArguments.model_validate(arguments).query)
            found = await pipeline.search(context, queries, k, listing, blocking=blocking)
        except (ValidationError, InputError) as error:
            return _refusal(error)
        text = "\n\n".join(self._describe(pipeline, *one) for one in found)
        searches = [search for _, search in found]
        hits = [hit for search in searches for hit in search.hits]
        artifact = {
            "hits": [self._cited(hit) | {"metadata": json_safe(hit.metadata)} for hit in hits],
            "leads": [self._cited(lead) for search in searches for lead in search.leads],
        }
        snippets = [one for search in searches for one in search.snippets]
        for entry, shown in zip(artifact["hits"], snippets, strict=False):
            entry["snippet"] = shown.text
        return ToolResult(text, tool_record(text, searches), hits, artifact)

    async def read(
        self,
        pipeline: Pipeline,
        context: CallContext,
        arguments: Mapping[str, Any],
        *,
        blocking: bool,
    ) -> ToolResult:
        source = pipeline.source
        try:
            wanted = DocumentArguments.model_validate(arguments)
            if wanted.page is not None:
                check_count("page", wanted.page)
            query = checked_query(wanted.query) if wanted.query and wanted.query.strip() else None
            rule, opened = pipeline.access.filter_for(context), None
            pieces = await off_loop(blocking, source.pieces, as_id(wanted.docid))
            if not pieces:
                opened = await find(pipeline, context, wanted.docid, blocking=blocking)
                if opened.document_id != opened.id and self.interface != "paper":
                    pieces = await off_loop(blocking, source.pieces, opened.document_id)
                pieces = pieces or [opened]
            searches = () if self.interface == "paper" else context.run.searches
            reader = PageReader(pipeline, rule, searches, self.page_tokens, self._fields)
            wanted = wanted.model_copy(update={"query": query})
            text, visits = await off_loop(blocking, reader.read, opened, pieces, wanted)
        except (ValidationError, InputError) as error:
            return _refusal(error)
        context.add_visits(visits)
        return ToolResult(text, tool_record(text, visits=visits))

    @property
    def _fields(self) -> Sequence[str] | None:
        return () if self.interface == "paper" else self.metadata

    def _describe(self, pipeline: Pipeline, result: SearchResult, search: Search) -> str:
        if self.interface == "paper":
            tokens, result = pipeline.source.tokens, replace(result, copies=[], focus=Focus())
            blocks = [paper_block(hit, tokens, self.snippet_tokens) for hit in result.hits]
        else:
            shown = zip(result.hits, search.snippets, strict=True)
            blocks = [hit_block(hit, snippet, self.metadata) for hit, snippet in shown]
        return describe(search.query, result, blocks, self.document_name)

    def _cited(self, hit: Hit) -> dict[str, Any]:
        cited = citation(hit, self.metadata)
        return {"id": hit.id, "title": hit.title, "score": hit.score, "citation": cited}


def _refusal(error: ValidationError | InputError) -> ToolResult:
    text = f"{ERROR_PREFIX}{error}" if isinstance(error, InputError) else argument_error(error)
    return ToolResult(text, tool_record(text))
