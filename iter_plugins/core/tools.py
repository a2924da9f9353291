"""What the agent's two tools say, in every framework."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, Field

from iter_plugins.core.errors import InputError, check_count
from iter_plugins.core.passages import Hit, Passage
from iter_plugins.core.ranking import SearchResult
from iter_plugins.core.run import Place
from iter_plugins.core.tokens import Tokens, pages

ERROR_PREFIX = "Error: "
DOCUMENT_KEY = "document_id"
"""The metadata field by which a piece of a split document names the whole."""
_HEADING = re.compile(r"^\[docid: (.+?)\](?: |$)", re.MULTILINE)
_RESULTS_FOR = re.compile(r'^Results for ("(?:[^"\\\x00-\x1f]|\\["\\bfnrt])*"):$', re.MULTILINE)


class SearchArguments(BaseModel):
    query: str | list[str] = Field(description="What to search for, or a list of such queries.")


class DocumentArguments(BaseModel):
    docid: str | int = Field(description="The docid of a search result.")
    page: int = Field(default=1, description="The page to read, for a long document.")


@dataclass(frozen=True, kw_only=True)
class Tools:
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

    def search(
        self, place: Place, query: object, k: int | None = None
    ) -> tuple[str, dict[str, SearchResult]]:
        try:
            results = place.search(queries_in(query), k)
        except InputError as error:
            return f"{ERROR_PREFIX}{error}", {}
        return self._describe(results, place.run.ranker.source.tokens), results

    def read(self, place: Place, docid: object, page: int = 1) -> str:
        try:
            check_count("page", page)
            passage = place.find(docid)
            texts = pages(passage.text, place.run.ranker.source.tokens, self.page_tokens)
            check_count("page", page, len(texts))
        except InputError as error:
            return f"{ERROR_PREFIX}{error}"
        text = texts[page - 1].strip()
        place.visit(Passage(id=passage.id, title=passage.title, text=text))
        lines = [_heading(passage), text]
        if len(texts) > 1:
            more = f" Ask for page {page + 1} to go on." if page < len(texts) else ""
            lines.append(f"(Page {page} of {len(texts)}.{more})")
        whole = passage.metadata.get(DOCUMENT_KEY, passage.id)
        if whole != passage.id and passage.id.startswith(f"{whole}#"):
            lines.append(f"(This is part of a longer document, whose docid is {whole}.)")
        return "\n".join(lines)

    def _describe(self, results: Mapping[str, SearchResult], tokens: Tokens) -> str:
        blocks = []
        for query, result in results.items():
            quoted = json.dumps(query, ensure_ascii=False)
            if result.hits:
                blocks.append(f"Results for {quoted}:")
                blocks.extend(self._snippet(hit, tokens) for hit in result.hits)
            elif result.already_seen:
                blocks.append(f"No new results for {quoted}: you have seen all that there is.")
            else:
                blocks.append(f"No results for {quoted}.")
            if result.already_seen:
                listed = (f"- {hit.id}: {self._label(hit, tokens)}" for hit in result.already_seen)
                intro = f"Already seen, and still readable with {self.document_name}:"
                blocks.append("\n".join([intro, *listed]))
        return "\n\n".join(blocks)

    def _snippet(self, hit: Hit, tokens: Tokens) -> str:
        text = " ".join(hit.text[: self.snippet_tokens * 32].split())
        start = tokens.head(text, self.snippet_tokens)
        return f"{_heading(hit)}\n{start}{' ...' if len(start) < len(text) else ''}"

    def _label(self, hit: Hit, tokens: Tokens) -> str:
        return " ".join((hit.title or tokens.head(hit.text[:400], 12)).split())


def queries_in(argument: object) -> Sequence[str]:
    """The queries of a search call. Some models send their list as a JSON string."""
    if isinstance(argument, str) and argument.startswith('["'):
        with suppress(ValueError):
            argument = json.loads(argument)
    return argument if isinstance(argument, list) else [argument]  # type: ignore[list-item]


def ids_in(output: str) -> list[str]:
    """The passages that one of our tools showed."""
    return _HEADING.findall(output)


def queries_answered_in(output: str) -> list[str]:
    return [json.loads(quoted) for quoted in _RESULTS_FOR.findall(output)]


def _heading(passage: Passage) -> str:
    return f"[docid: {passage.id}] {' '.join(passage.title.split())}".rstrip()
