"""The tool `get_document`: a page, where it is from, and what lies beside it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

from iter_plugins.core.errors import check_count
from iter_plugins.core.filters import Filter, matches
from iter_plugins.core.passages import Passage, as_id, checked_query
from iter_plugins.history.records import Search, Visit
from iter_plugins.ingest.splitting import whole_of
from iter_plugins.ranking.terms import Focus
from iter_plugins.search.lookup import no_such_document, open_passage
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.system.blocking import off_loop
from iter_plugins.tools.base import Tool, ToolCall, ToolResult
from iter_plugins.tools.pages import Pages
from iter_plugins.tools.snippets import best_offset
from iter_plugins.tools.text import (
    citation,
    defused,
    heading,
    one_line,
    opening_words,
    section_of,
    shown_id,
)


class DocumentArguments(BaseModel):
    docid: Annotated[str | int, Field(description="The docid of a search result.")]
    page: Annotated[
        int | None, Field(description="For a long document. Default: where it matched.")
    ] = None
    query: Annotated[str | None, Field(description="Words to jump to, within a long document.")] = (
        None
    )


async def get_document(call: ToolCall, wanted: DocumentArguments) -> ToolResult:
    pipeline, context, style, blocking = call.pipeline, call.context, call.style, call.blocking
    if wanted.page is not None:
        check_count("page", wanted.page)
    wanted.query = checked_query(wanted.query) if wanted.query and wanted.query.strip() else None
    rule, opened = pipeline.access.filter_for(context), None
    is_paper = style.interface == "paper"
    pieces = await off_loop(blocking, pipeline.source.pieces, as_id(wanted.docid))
    if not pieces:
        opened = await open_passage(pipeline, context, wanted.docid, blocking=blocking)
        if opened.document_id != opened.id and not is_paper:
            pieces = await off_loop(blocking, pipeline.source.pieces, opened.document_id)
        pieces = pieces or [opened]
    searches, fields = ((), ()) if is_paper else (context.run.searches, style.metadata)
    reader = PageReader(pipeline, rule, searches, style.page_tokens, fields)
    read = reader.opening if is_paper and not (wanted.page or wanted.query) else reader.read
    text, visit = await off_loop(blocking, read, opened, pieces, wanted)
    context.add_visits([visit])
    return ToolResult(text, visits=[visit])


GET_DOCUMENT = Tool(
    "document",
    "get_document",
    "Read a search result or a lead in full, by its docid.",
    DocumentArguments,
    get_document,
)


@dataclass(frozen=True)
class PageReader:
    pipeline: Pipeline
    rule: Filter | None
    searches: Sequence[Search]
    """The run's, which say where a document was hit."""
    page_tokens: int
    fields: Sequence[str] | None

    def read(
        self, opened: Passage | None, pieces: Sequence[Passage], wanted: DocumentArguments
    ) -> tuple[str, Visit]:
        """The text of a page, and its visit.

        `opened` is None if the id is that of a split document. An unsplit one is its only piece.
        """
        source = self.pipeline.source
        pages = Pages(pieces, self.rule, source.tokens, self.page_tokens)
        if wanted.query and pages.is_split and not wanted.page and pages.count() > 1:
            best = pages.pieces[pages.position(self._offset_of(wanted.query, pages))]
            opened = best if pages.allows(best) else opened
        from_piece = opened is not None and pages.is_split
        origin = pages.origin_for(opened) if opened and from_piece else 0
        subject = opened if opened and (from_piece or not pages.is_split) else whole_of(pieces[0])
        page = wanted.page or (1 if from_piece else self._page_for(pages, subject.id, wanted.query))
        start, end = pages.span(min(max(page, 1), pages.count(origin)), origin)
        touched = [piece for piece in pages.overlapping(start, end) if pages.allows(piece)]
        if not touched:
            raise no_such_document(str(wanted.docid))
        check_count("page", page, pages.count(origin))
        text = pages.text(start, end)
        if (part := touched[0].part) and pages.start_of(touched[0]) == start and pages.is_split:
            text = touched[0].text[: part.repeated] + text  # a table's header
        text = re.sub(r"\n{3,}", "\n\n", text).strip()
        cited = citation(touched[0], self.fields)
        if pages.is_split and not start:
            cited.pop("section", None)  # it would read as if only that section were shown
        lines = [heading(subject, cited), defused(text)]
        if (count := pages.count(origin)) > 1:
            more = f" Ask for page {page + 1} to go on, or give a query." if page < count else ""
            lines.append(f"(Page {page} of {count}{' from this part on' * bool(origin)}.{more})")
        if from_piece:
            whole = shown_id(subject.document_id)
            lines.append(f"(This is part of a longer document, whose docid is {whole}.)")
        beside = self._neighbours(pages, start, end)
        for side, one in beside.items():
            about = one_line(section_of(one)) or opening_words(one)
            lines.append(f"(Comes {side} this: {shown_id(one.id)}, {about})")
        listed = [one.id for one in beside.values()]
        return "\n".join(lines), Visit.of(subject, pages.read(start, end), text=text, listed=listed)

    def opening(
        self, opened: Passage | None, pieces: Sequence[Passage], wanted: DocumentArguments
    ) -> tuple[str, Visit]:
        """As the papers' agents read: the first tokens, and no word of the rest."""
        tokens = self.pipeline.source.tokens
        pages = Pages(pieces, self.rule, tokens, self.page_tokens)
        text = tokens.head(pages.text(0, 32 * self.page_tokens), self.page_tokens)
        if not pages.is_split or any(map(pages.allows, pages.overlapping(0, len(text)))):
            subject = opened or whole_of(pieces[0])
            visit = Visit.of(subject, pages.read(0, len(text)), text=text)
            return f"{heading(subject, {})}\n{defused(text)}", visit
        raise no_such_document(str(wanted.docid))

    def _page_for(self, pages: Pages, document: str, query: str | None) -> int:
        """That of the query's best match, or else of the part that the run's search hit."""
        if pages.count() == 1:
            return 1
        for search in reversed(() if query else self.searches):
            for hit in (one for one in search.openable if one.document_id == document):
                if pages.is_split and (piece := self.pipeline.source.get(hit.id)):
                    return pages.page_at(pages.start_of(piece))
                query = query or search.query
        return pages.page_at(self._offset_of(query, pages)) if query else 1

    def _offset_of(self, query: str, pages: Pages) -> int:
        pages.pieces = list(pages.pieces)
        analyzer = self.pipeline.analyzer
        weights = dict.fromkeys(analyzer.terms(query), 1.0) | dict.fromkeys(
            analyzer.codes(query), 3.0
        )
        text = pages.text(0, pages.length)
        return best_offset(text, Focus(weights, query, analyzer))

    def _neighbours(self, pages: Pages, start: int, end: int) -> dict[str, Passage]:
        if pages.is_split:
            first, last = pages.position(start), pages.position(max(start, end - 1))
            before = pages.pieces[first - 1] if first else None
            after = pages.pieces[last + 1] if last + 1 < len(pages.pieces) else None
        else:
            before, after = self.pipeline.source.neighbours(pages.pieces[0].id)
        sides = {"before": before, "after": after}
        return {side: p for side, p in sides.items() if p and matches(self.rule, p.metadata)}
