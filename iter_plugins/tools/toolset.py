"""The tools `search` and `get_document`, which each framework only has to register."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from pydantic import ValidationError

from iter_plugins.core.errors import InputError, check_count
from iter_plugins.core.passages import Hit, Passage
from iter_plugins.core.tokens import pages
from iter_plugins.history.context import CallContext
from iter_plugins.history.guessing import ERROR_PREFIX
from iter_plugins.history.reader import tool_record
from iter_plugins.history.records import Record
from iter_plugins.history.transcript import queries_in
from iter_plugins.ranking.lookup import find
from iter_plugins.ranking.pipeline import Pipeline
from iter_plugins.tools.arguments import DocumentArguments, SearchArguments, argument_error
from iter_plugins.tools.text import defused, describe, heading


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


@dataclass(frozen=True)
class ToolResult:
    text: str
    """For the model."""
    record: Record
    """For the history."""
    hits: Sequence[Hit] = ()


@dataclass(frozen=True, kw_only=True)
class Toolset:
    """A model's mistakes are answered in words, so that they do not end its run."""

    search_name: str = "search"
    search_description: str = (
        "Search the knowledge base. Returns the docid, the title and the start of each passage. "
        "Passages that you were given before may be listed by docid only."
    )
    document_name: str = "get_document"
    document_description: str = "Read a passage from the search results in full, by its docid."
    snippet_tokens: int = 64
    page_tokens: int = 512

    def __post_init__(self) -> None:
        check_count("snippet_tokens", self.snippet_tokens)
        check_count("page_tokens", self.page_tokens)

    async def search(
        self,
        pipeline: Pipeline,
        context: CallContext,
        arguments: Mapping[str, Any],
        k: int,
        *,
        blocking: bool,
    ) -> ToolResult:
        try:
            queries = queries_in(SearchArguments.model_validate(arguments).query)
            found = await pipeline.search(context, queries, k, blocking=blocking)
        except (ValidationError, InputError) as error:
            return _refusal(error)
        tokens, searches = pipeline.source.tokens, [search for _, search in found]
        text = "\n\n".join(
            describe(search.query, result, tokens, self.snippet_tokens, self.document_name)
            for result, search in found
        )
        hits = [hit for search in searches for hit in search.hits]
        return ToolResult(text, tool_record(text, searches), hits)

    async def read(
        self,
        pipeline: Pipeline,
        context: CallContext,
        arguments: Mapping[str, Any],
        *,
        blocking: bool,
    ) -> ToolResult:
        try:
            wanted = DocumentArguments.model_validate(arguments)
            check_count("page", page := wanted.page)
            passage = await find(pipeline, context, wanted.docid, blocking=blocking)
            texts = pages(passage.text, pipeline.source.tokens, self.page_tokens)
            check_count("page", page, len(texts))
        except (ValidationError, InputError) as error:
            return _refusal(error)
        start, shown = sum(map(len, texts[: page - 1])), texts[page - 1]
        visits: list[Passage] = [
            piece
            for piece in pipeline.source.pieces(passage.id)
            if -len(piece.text) / 2
            <= (piece.part.start if piece.part else 0) - start
            < len(shown) - len(piece.text) / 2
        ] or [replace(passage, text=shown.strip())]
        context.add_visits(visits)
        lines = [heading(passage), defused(shown.strip())]
        if len(texts) > 1:
            more = f" Ask for page {page + 1} to go on." if page < len(texts) else ""
            lines.append(f"(Page {page} of {len(texts)}.{more})")
        if (whole := passage.document_id) != passage.id:
            lines.append(f"(This is part of a longer document, whose docid is {whole}.)")
        text = "\n".join(lines)
        return ToolResult(text, tool_record(text, visits=visits))


def _refusal(error: ValidationError | InputError) -> ToolResult:
    text = f"{ERROR_PREFIX}{error}" if isinstance(error, InputError) else argument_error(error)
    return ToolResult(text, tool_record(text))
