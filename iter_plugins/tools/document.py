"""The tool `get_document`: a page with the outline of its document, or a message in its thread."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated
from urllib.parse import unquote

from pydantic import BaseModel, Field

from iter_plugins.core.errors import InputError, check_count
from iter_plugins.core.limits import MAX_IDS_PER_CALL
from iter_plugins.core.passages import Passage, as_id, checked_query
from iter_plugins.history.records import Visit
from iter_plugins.history.run import Run
from iter_plugins.search.lookup import open_passage
from iter_plugins.system.blocking import off_loop
from iter_plugins.tools.arguments import Ids, Number, Text
from iter_plugins.tools.base import Tool, ToolCall, ToolResult
from iter_plugins.tools.reading import PageReader
from iter_plugins.tools.text import shown_id

_HEADING_CHARACTERS = 120
"""The room that is set aside for each document's heading."""
_LEAST_SHARE = 600
"""The fewest characters that a document gets when several share a reply."""
_OVERRUN = 1.2
"""No further document is added once a reply is this many times as long as its budget."""

_Found = tuple[Passage | None, Sequence[Passage]]
"""An id's passage, or None for the id of a split document, and the pieces of its document."""


class DocumentArguments(BaseModel):
    docid: Annotated[Ids, Field(description="One or more ids from other tools' replies.")]
    page: Annotated[Number, Field(description="As replies count them. 0: where it matched.")] = 0
    query: Annotated[Text, Field(description="Words to jump to, within a long document.")] = ""


async def get_document(call: ToolCall, wanted: DocumentArguments) -> ToolResult:
    """Read the documents that the model asked for, and record the visits in its run."""
    result = await call.pipeline.source.whole(lambda: _read_all(call, wanted))
    result = result.cut_to(call.most_characters)
    source = call.pipeline.source.name
    call.context.add_visits([replace(visit, source=source) for visit in result.visits])
    return result


async def _read_all(call: ToolCall, wanted: DocumentArguments) -> ToolResult:
    """Return the reply for the ids, with a note for each that fails or finds no room.

    Raises `InputError` if all of them fail, or if there are none or too many.
    """
    names = list(dict.fromkeys(filter(None, map(as_id, wanted.docid))))
    if not 0 < len(names) <= MAX_IDS_PER_CALL:
        raise InputError(f"Give 1 to {MAX_IDS_PER_CALL} ids, not {len(names)}.")
    reader = _reader_for(call, wanted)
    found: dict[str, _Found] = {}
    problems: list[InputError] = []
    for name in names:
        try:
            found[name] = await _look_up(call, name)
        except InputError as error:
            problems.append(error)
    if len(names) > 1 and not reader.is_paper:
        sizes = await off_loop(call.blocking, _sizes_of, found, reader)
        reader.share = _share(sizes, call.style.room)

    texts: list[str] = []
    visits: list[Visit] = []
    room = _OVERRUN * call.style.room
    for number, (name, (opened, pieces)) in enumerate(found.items()):
        if texts and room <= 0:
            left_out = ", ".join(map(shown_id, list(found)[number:]))
            texts.append(f"(No room for {left_out}. Ask again.)")
            break
        try:
            text, visit = await off_loop(call.blocking, reader.read, opened, pieces, name)
        except InputError as error:
            problems.append(error)
            continue
        if text:
            texts.append(text)
        visits.append(visit)
        room -= len(text)
    if not visits:
        raise problems[0]
    texts += [f"({problem})" for problem in problems]
    return ToolResult("\n\n".join(texts), visits=visits)


GET_DOCUMENT = Tool(
    "document",
    "get_document",
    "Read documents by id, several at once. A message comes within its thread, and a long "
    "document in pages, with its outline.",
    DocumentArguments,
    get_document,
)


def _reader_for(call: ToolCall, wanted: DocumentArguments) -> PageReader:
    """Check the page and the query, and return the reader for this call."""
    if wanted.page:
        check_count("page", wanted.page)
    query = checked_query(wanted.query) if wanted.query.strip() else ""
    is_paper = call.style.interface == "paper"
    return PageReader(
        pipeline=call.pipeline,
        run=Run("", "") if is_paper else call.context.run,
        rule=call.pipeline.filter_for(call.context),
        fields=() if is_paper else call.style.metadata,
        page_tokens=call.style.page_tokens,
        is_paper=is_paper,
        page=wanted.page,
        query=query,
    )


def _sizes_of(found: Mapping[str, _Found], reader: PageReader) -> list[int]:
    """Return about how many characters each document would take if it were read alone."""
    return [reader.size_of(opened, pieces) for opened, pieces in found.values()]


def _share(sizes: Sequence[int], room: int) -> int | None:
    """Return the most characters that each document may take, or None if all fit as they are."""
    for number, size in enumerate(sorted(sizes)):
        share = room // (len(sizes) - number) - _HEADING_CHARACTERS
        if size > share:
            return max(share, _LEAST_SHARE)
        room -= size + _HEADING_CHARACTERS
    return None


async def _look_up(call: ToolCall, name: str) -> _Found:
    """Return the id's passage, or None if it names a split document, and the document's pieces.

    The pieces are not filtered. With the "paper" interface, a piece comes without the others.
    Raises `InputError` if the passage is missing or the filter hides it.
    """
    source = call.pipeline.source
    if pieces := await off_loop(call.blocking, source.pieces, name):
        return None, pieces
    try:
        opened = await open_passage(call.pipeline, call.context, name, blocking=call.blocking)
    except InputError:
        # The model may have copied an id that `shown_id` had percent-encoded.
        decoded = unquote(name)
        if decoded == name or shown_id(decoded) != name:
            raise
        return await _look_up(call, decoded)
    if opened.document_id != opened.id and call.style.interface != "paper":
        pieces = await off_loop(call.blocking, source.pieces, opened.document_id)
    return opened, pieces or [opened]
