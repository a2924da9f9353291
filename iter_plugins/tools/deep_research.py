"""`search` and `fetch` as OpenAI's deep research needs them: one argument each, and JSON back."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field

from iter_plugins.core.passages import Passage, locations_in
from iter_plugins.core.places import citation
from iter_plugins.tools import document, search
from iter_plugins.tools.arguments import Text
from iter_plugins.tools.base import Tool, ToolCall, ToolResult
from iter_plugins.tools.text import section_of, title_of

_FETCHED_TOKENS = 8_000
"""The length of the page that `fetch` returns by default."""


class SearchArguments(BaseModel):
    query: Annotated[Text, Field(description="What to search for.")]


class FetchArguments(BaseModel):
    id: Annotated[Text, Field(description="From a search result.")]


async def _search(call: ToolCall, asked: SearchArguments) -> ToolResult:
    """Search for one query, and reply with the hits and their snippets as JSON."""
    call = replace(call, k=int(call.k))  # a plain int, so that the usual k counts as chosen
    found = await search.search(call, search.SearchArguments(query=[asked.query]))
    [only] = found.searches
    results = [
        _described(hit) | {"text": shown.text}
        for hit, shown in zip(only.hits, only.snippets, strict=True)
    ]
    return replace(found, text=json.dumps({"results": results}, ensure_ascii=False))


async def _fetch(call: ToolCall, asked: FetchArguments) -> ToolResult:
    """Read one long page at the id, and reply with its text and metadata as JSON."""
    style = replace(call.style, page_tokens=call.style.page_tokens or _FETCHED_TOKENS)
    read = await document.get_document(
        replace(call, style=style), document.DocumentArguments(docid=[asked.id])
    )
    [visit] = read.visits
    text = read.text.partition("\n")[2].replace(
        "Ask for page 2 to go on, or give a query.", "Fetch a later part by its id."
    )
    fields = {name: str(value) for name, value in citation(visit, style.metadata).items()}
    fetched = _described(visit) | {"text": text, "metadata": fields}
    return replace(read, text=json.dumps(fetched, ensure_ascii=False))


def _described(passage: Passage) -> dict[str, Any]:
    """Return a passage's id, title with section, and url. The id stands in for a missing one.

    Deep research cites only what has a url.
    """
    url = citation(passage).get("source") if locations_in(passage.metadata) else None
    title = " > ".join(filter(None, [title_of(passage), section_of(passage)]))
    return {"id": passage.id, "title": title or passage.id, "url": url or passage.id}


DEEP_RESEARCH = (
    Tool(
        "search",
        "search",
        "Search the knowledge base. Returns ids for fetch.",
        SearchArguments,
        _search,
    ),
    Tool("document", "fetch", "Read a search result in full.", FetchArguments, _fetch),
)
