"""The tool `get_document`: a page with the outline of its document, or a message in its thread."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import islice
from math import inf
from typing import Annotated
from urllib.parse import unquote

from pydantic import BaseModel, Field

from iter_plugins.core.errors import InputError, check_count
from iter_plugins.core.filters import Filter
from iter_plugins.core.limits import MAX_IDS_PER_CALL
from iter_plugins.core.passages import Passage, as_id, checked_query
from iter_plugins.core.places import citation
from iter_plugins.history.records import Visit
from iter_plugins.history.run import Run
from iter_plugins.ingest.splitting import own_text, whole_of
from iter_plugins.ranking.terms import Focus
from iter_plugins.search.lookup import no_such_document, open_passage
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.system.blocking import off_loop
from iter_plugins.text.markup import HEADING, table_header_at
from iter_plugins.tools.arguments import Ids, Number, Text
from iter_plugins.tools.base import Tool, ToolCall, ToolResult
from iter_plugins.tools.pages import Pages
from iter_plugins.tools.snippets import best_offset
from iter_plugins.tools.text import Entries, defused, entry, heading, one_line, shown_id, untold

_PAPER_TOKENS, _HEADING_CHARACTERS, _LEAST_SHARE = 512, 120, 600
_BEFORE, _AFTER, _LONGEST_LINE, _PAUSE_HOURS = 3, 10, 400, 12
_THREAD_CHARACTERS, _OUTLINE_CHARACTERS, _MOST_OUTLINED = 2_000, 1_000, 2_000


_CONVERSATION_KEY = re.compile(
    r"(?i)^(?:thread|conversation|meeting|channel|session|ticket|room|chat)"
    r"(?:[_ ]?(?:id|ts|name))?$"
)
_OPENING_TIME = re.compile(r"\W{0,2}(\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d)?)")


class DocumentArguments(BaseModel):
    docid: Annotated[Ids, Field(description="One or more ids from other tools' replies.")]
    page: Annotated[Number, Field(description="As replies count them. 0: where it matched.")] = 0
    query: Annotated[Text, Field(description="Words to jump to, within a long document.")] = ""


async def get_document(call: ToolCall, wanted: DocumentArguments) -> ToolResult:
    result = await call.pipeline.source.whole(lambda: _read_all(call, wanted))
    result = result.cut_to(call.most_characters)
    source = call.pipeline.source.name
    call.context.add_visits([replace(visit, source=source) for visit in result.visits])
    return result


async def _read_all(call: ToolCall, wanted: DocumentArguments) -> ToolResult:
    pipeline, context, style, blocking = call.pipeline, call.context, call.style, call.blocking
    names = list(dict.fromkeys(filter(None, map(as_id, wanted.docid))))
    if not 0 < len(names) <= MAX_IDS_PER_CALL:
        raise InputError(f"Give 1 to {MAX_IDS_PER_CALL} ids, not {len(names)}.")
    if wanted.page:
        check_count("page", wanted.page)
    wanted.query = checked_query(wanted.query) if wanted.query.strip() else ""
    is_paper = style.interface == "paper"
    run = Run("", "") if is_paper else context.run
    fields = () if is_paper else style.metadata
    reader = PageReader(
        pipeline, pipeline.filter_for(context), run, fields, style.page_tokens, is_paper
    )
    read = reader.opening if is_paper and not (wanted.page or wanted.query) else reader.read
    found, problems = {}, []
    for name in names:
        try:
            found[name] = await _looked_up(call, name)
        except InputError as error:
            problems.append(error)
    if len(names) > 1 and not is_paper:
        sizes = await off_loop(blocking, lambda: [reader.size_of(*one) for one in found.values()])
        reader.share = _share(sizes, style.room)
    texts, visits, room = list[str](), list[Visit](), 1.2 * style.room
    for number, name in enumerate(found):
        if texts and room <= 0:
            texts.append(
                f"(No room for {', '.join(map(shown_id, list(found)[number:]))}. Ask again.)"
            )
            break
        try:
            text, visit = await off_loop(blocking, read, *found[name], name, wanted)
        except InputError as error:
            problems.append(error)
        else:
            texts += [text] * bool(text)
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


def _share(sizes: Sequence[int], room: int) -> int | None:
    """The most that each may take so that all fit, if they do not as they are."""
    for number, size in enumerate(sorted(sizes)):
        share = room // (len(sizes) - number) - _HEADING_CHARACTERS
        if size > share:
            return max(share, _LEAST_SHARE)
        room -= size + _HEADING_CHARACTERS
    return None


async def _looked_up(call: ToolCall, name: str) -> tuple[Passage | None, Sequence[Passage]]:
    """The passage, unless the id is a split document's, and the pieces of its document."""
    source, blocking = call.pipeline.source, call.blocking
    if pieces := await off_loop(blocking, source.pieces, name):
        return None, pieces
    try:
        opened = await open_passage(call.pipeline, call.context, name, blocking=blocking)
    except InputError:
        if unquote(name) == name or shown_id(unquote(name)) != name:
            raise
        return await _looked_up(call, unquote(name))
    if opened.document_id != opened.id and call.style.interface != "paper":
        pieces = await off_loop(blocking, source.pieces, opened.document_id)
    return opened, pieces or [opened]


@dataclass
class PageReader:
    """For one call."""

    pipeline: Pipeline
    rule: Filter | None
    run: Run
    """It says where a document was hit, and whether its outline is known."""
    fields: Sequence[str] | None
    page_tokens: int | None
    is_paper: bool
    share: int | None = None
    """The most characters for each id, if they have to share the reply."""
    _shown: set[str] = field(default_factory=set)
    _outlined: set[str] = field(default_factory=set)

    def size_of(self, opened: Passage | None, pieces: Sequence[Passage]) -> int:
        is_in_thread = (
            opened
            and opened.is_message
            and any(
                one
                for step in (1, -1)
                for one in islice(self.pipeline.source.thread(opened, step, self.rule), 1)
            )
        )
        pages = self._pages(pieces)
        return _THREAD_CHARACTERS if is_in_thread else pages.span(1)[1]

    def read(
        self,
        opened: Passage | None,
        pieces: Sequence[Passage],
        name: str,
        wanted: DocumentArguments,
    ) -> tuple[str, Visit]:
        """The text of a page, and its visit. The text is empty if this call has shown it.

        `opened` is None if the id is that of a split document. An unsplit one is its only piece.
        """
        pages = self._pages(pieces)
        if opened and opened.id in self._shown:
            return "", Visit.of(opened)
        is_short = opened and opened.is_message and pages.count() == 1 and wanted.page < 2
        if opened and is_short and (thread := self._thread(opened)):
            return thread
        if _has_own_pages(pieces):
            return self._of_the_file(opened, pages, name, wanted)
        is_cut = bool(self.share and not wanted.page and pages.length > 1.3 * self.share)
        if is_cut:
            pages.resize(self.share or 0)
        if wanted.query and pages.is_split and not wanted.page and pages.count() > 1:
            best = pages.pieces[pages.position(self._offset_of(wanted.query, pages))]
            opened = best if pages.allows(best) else opened
        from_piece = opened is not None and pages.is_split
        if opened and from_piece and not wanted.page and (code := self._definition(opened, pages)):
            return code
        origin = pages.origin_for(opened) if opened and from_piece else 0
        subject = opened if opened and (from_piece or not pages.is_split) else whole_of(pieces[0])
        page = wanted.page or (1 if from_piece else self._page_for(pages, subject.id, wanted.query))
        count = pages.count(origin)
        start, end = pages.span(min(max(page, 1), count), origin)
        touched = [piece for piece in pages.overlapping(start, end) if pages.allows(piece)]
        if not touched:
            raise no_such_document(name)
        check_count("page", page, count)
        text = pages.text(start, end)
        if (part := touched[0].part) and pages.start_of(touched[0]) == start and pages.is_split:
            text = touched[0].text[: part.repeated] + text  # a table's header
        elif (
            header := table_header_at(touched[0].text, _offset_in(touched[0], pages, start))
        ) is not None:
            text = f"{header}\n{text}"
        if touched[0].is_code and len(touched) == len(pages.overlapping(start, end)):
            text = text.strip("\n")
        else:
            text = re.sub(r"\n{3,}", "\n\n", text).strip()
        cited = untold(subject, citation(touched[0], self.fields))
        if pages.is_split and not start:
            cited.pop("section", None)  # it would read as if only that section were shown
        if cited.get("line") == 1:
            del cited["line"]
        lines, listed = [heading(subject, cited), defused(text)], dict[str, str]()
        if is_cut and pages.count() > 1:
            lines.append("(Cut for room. Ask for it alone to read all.)")
        elif count > 1:
            more = f" Ask for page {page + 1} to go on, or give a query." if page < count else ""
            lines.append(f"(Page {page} of {count}{' from this part on' * bool(origin)}.{more})")
        if origin and not is_cut:
            whole = shown_id(subject.document_id)
            lines.append(f"(This is part of a longer document, whose docid is {whole}.)")
        if pages.count() > 1 and not is_cut and self._lacks_outline(subject.document_id):
            listed = outline(pages, (start, end))
            lines += ["Outline:", *listed.values()] if listed else []
        read = pages.read(start, end)
        self._shown.update(piece.id for piece in read)
        return "\n".join(lines), Visit.of(
            subject, read, text=text, listed=list(listed) * pages.is_split
        )

    def _of_the_file(
        self, opened: Passage | None, pages: Pages, name: str, wanted: DocumentArguments
    ) -> tuple[str, Visit]:
        """For a file that has pages of its own, such as a PDF: the one asked for, or the hit's."""
        pieces = pages.pieces
        last = _page_number(pieces[-1])
        if wanted.page:
            check_count("page", wanted.page, last)
            anchor = pieces[bisect_left(pieces, wanted.page, key=_page_number)]
        elif wanted.query:
            anchor = pieces[pages.position(self._offset_of(wanted.query, pages))]
        else:
            anchor = (
                opened
                or self._hit_in(pieces[0].document_id)
                or next(filter(pages.allows, pieces), pieces[0])
            )
        first = _page_number(anchor)
        usual = pages.span(1)[1] if pages.count() > 1 else pages.length
        shown = _on_page(pieces, first)
        # Slides and other short pages come several at once.
        while not wanted.page and (after := _page_number(shown[-1])) < last:
            following = _on_page(
                pieces, _page_number(pieces[bisect_right(pieces, after, key=_page_number)])
            )
            if _length(shown) + _length(following) > usual / 2:
                break
            shown += following
        most = self.share or (inf if wanted.page else usual)
        if opened is anchor and not wanted.page and _length(shown) > usual / 2:
            most = min(most, usual / 2)  # the model has asked for one place
        is_cut = _length(shown) > most
        shown = list(filter(pages.allows, _around(anchor, shown, most)))
        if not shown:
            raise no_such_document(name)
        text = _with_page_breaks(shown)
        subject = opened if opened and opened in shown else whole_of(pieces[0])
        lines = [heading(subject, untold(subject, citation(shown[0], self.fields))), defused(text)]
        if is_cut:
            lines.append(f"(This is part of page {first}. Ask for that page to read all of it.)")
        elif wanted.page and first != wanted.page:
            lines.append(f"(Page {first} of {last}, as page {wanted.page} has no text.)")
        elif len(shown) < len(pieces):
            lines.append(f"(Page {_page_number(shown[-1])} of {last}.)")
        listed: dict[str, str] = {}
        is_browsing = not (opened or wanted.page or wanted.query or self.share)
        if is_browsing and self._lacks_outline(subject.document_id):
            listed = outline(pages, (pages.start_of(shown[0]), pages.start_of(shown[-1]) + 1))
            lines += ["Outline:", *listed.values()] if listed else []
        self._shown.update(piece.id for piece in shown)
        return "\n".join(lines), Visit.of(subject, shown, text=text, listed=list(listed))

    def _hit_in(self, document: str) -> Passage | None:
        """The piece of the document that the run's latest search for it found."""
        hits = (hit for search in reversed(self.run.searches) for hit in search.openable)
        pieces = (self.pipeline.source.get(hit.id) for hit in hits if hit.document_id == document)
        return next(filter(None, pieces), None)

    def opening(
        self, opened: Passage | None, pieces: Sequence[Passage], name: str, _: DocumentArguments
    ) -> tuple[str, Visit]:
        """As the papers' agents read: the first tokens, and no word of the rest."""
        pages, size = self._pages(pieces), self.page_tokens or _PAPER_TOKENS
        text = self.pipeline.source.tokens.head(pages.text(0, 32 * size), size)
        if not pages.is_split or any(map(pages.allows, pages.overlapping(0, len(text)))):
            subject = opened or whole_of(pieces[0])
            visit = Visit.of(subject, pages.read(0, len(text)), text=text)
            return f"{heading(subject, {})}\n{defused(text)}", visit
        raise no_such_document(name)

    def _pages(self, pieces: Sequence[Passage]) -> Pages:
        return Pages(pieces, self.rule, self.pipeline.source.tokens, self.page_tokens)

    def _lacks_outline(self, document: str) -> bool:
        known = self._outlined | {visit.document_id for visit in self.run.visits}
        self._outlined.add(document)
        return not self.is_paper and document not in known

    def _definition(self, opened: Passage, pages: Pages) -> tuple[str, Visit] | None:
        """All of the function or class that a piece of code is in, if that is at most a page."""
        if not (opened.is_code and opened.part and (names := list(opened.part.headings))):
            return None

        own, reach = pages.start_of(opened), pages.span(1)[1]
        pieces = list[Passage]()
        for piece in pages.overlapping(max(own - reach, 0), own + reach):
            path = list(piece.part.headings) if piece.part else []
            opens = piece.opens_section and path == names
            if (opens or path[: len(names)] != names) and pages.start_of(piece) > own:
                break
            pieces = [piece] if opens else pieces and [*pieces, piece]
        else:
            pieces *= own + reach >= pages.length
        text = "".join(map(own_text, pieces)).strip("\n")
        if not 0 < len(text) <= (self.share or reach) * 1.3 or not all(map(pages.allows, pieces)):
            return None
        self._shown.update(piece.id for piece in pieces)
        cited = untold(opened, citation(pieces[0], self.fields))
        return f"{heading(opened, cited)}\n{defused(text)}", Visit.of(opened, pieces, text=text)

    def _thread(self, opened: Passage) -> tuple[str, Visit] | None:
        """The message among its neighbours, as many as there is room for."""
        source = self.pipeline.source
        sides = {
            step: list(islice(source.thread(opened, step, self.rule), most + 1))
            for step, most in ((-1, _BEFORE), (1, _AFTER))
        }
        if self.is_paper or not any(sides.values()):
            return None
        taken: dict[int, list[Passage]] = {-1: [], 1: []}
        left, ended = min(self.share or inf, _THREAD_CHARACTERS) - len(opened.text), set[int]()
        for step in [1, -1, 1, 1] * _BEFORE + [1] * (_AFTER - 3 * _BEFORE):
            last, beside = [opened, *taken[step]][-1], sides[step][len(taken[step]) :][:1]
            size = sum(min(len(one.text), _LONGEST_LINE) + len(one.id) for one in beside)
            goes_on = beside and beside[0].is_message and beside[0].id not in self._shown
            goes_on = goes_on and _belong_together(last, beside[0])
            if step in ended or not goes_on or (taken[step] and size > left):
                ended.add(step)
            else:
                taken[step] += beside
                left -= size
        entries, thread = Entries(self.fields), [*reversed(taken[-1]), opened, *taken[1]]
        entries.line(opened, "")  # the heading has its fields
        texts = {one.id: one_line(one.text, _LONGEST_LINE) for one in thread}
        texts[opened.id] = defused(opened.text.strip()).replace("\n", "\n  ")
        lines = [heading(opened, untold(opened, citation(opened, self.fields), opened.text))]
        lines += [entries.line(one, texts[one.id]) for one in thread]
        listed = [one.id for one in thread]
        for step, side in ((-1, "before"), (1, "after")):
            for one in sides[step][len(taken[step]) :][:1]:
                line = f"(Comes {side} this: {shown_id(one.id)}, {one_line(one.text, 50)})"
                if one.id not in self._shown and _belong_together([opened, *taken[step]][-1], one):
                    lines.append(line)
                    listed.append(one.id)
        whole = [one for one in thread if one is not opened and len(one.text) <= _LONGEST_LINE]
        self._shown.update(one.id for one in (opened, *whole))
        others = {one.id: [one.text_digest, texts[one.id]] for one in thread if one is not opened}
        return "\n".join(lines), Visit.of(opened, [opened, *whole], listed=listed, excerpts=others)

    def _page_for(self, pages: Pages, document: str, query: str) -> int:
        """That of the query's best match, or else of the part that the run's search hit."""
        if pages.count() == 1:
            return 1
        for search in reversed(() if query else self.run.searches):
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


def _has_own_pages(pieces: Sequence[Passage]) -> bool:
    return all(piece.part and "page" in piece.part.added for piece in (pieces[0], pieces[-1]))


def _page_number(piece: Passage) -> int:
    return int(piece.metadata["page"])


def _on_page(pieces: Sequence[Passage], number: int) -> list[Passage]:
    start = bisect_left(pieces, number, key=_page_number)
    return list(pieces[start : bisect_right(pieces, number, key=_page_number)])


def _length(pieces: Sequence[Passage]) -> int:
    return sum(len(own_text(piece)) for piece in pieces)


def _around(anchor: Passage, pieces: list[Passage], most: float) -> list[Passage]:
    """The anchor with what follows it, and then what precedes it, up to so many characters."""
    start = pieces.index(anchor)
    end = start + 1
    while end < len(pieces) and _length(pieces[start : end + 1]) <= most:
        end += 1
    while start and _length(pieces[start - 1 : end]) <= most:
        start -= 1
    return pieces[start:end]


def _with_page_breaks(pieces: Sequence[Passage]) -> str:
    """The pieces' text. The first keeps the table header that it repeats."""
    texts = [pieces[0].text[: pieces[0].part.repeated if pieces[0].part else 0]]
    for before, piece in zip([pieces[0], *pieces], pieces, strict=False):
        if _page_number(before) != _page_number(piece):
            texts.append(f"\n\n(page: {_page_number(piece)})\n")
        texts.append(own_text(piece))
    return re.sub(r"\n{3,}", "\n\n", "".join(texts)).strip()


def _offset_in(piece: Passage, pages: Pages, offset: int) -> int:
    """Where an offset of the document is in the piece's text."""
    if not (piece.part and pages.is_split):
        return offset
    return max(offset - piece.part.start, 0) + piece.part.repeated


def _belong_together(one: Passage, other: Passage) -> bool:
    """Whether two neighbouring messages under one title are of one conversation."""
    keys = [key for key in one.metadata if _CONVERSATION_KEY.search(str(key))]
    is_same = all(one.metadata[key] == other.metadata.get(key) for key in keys)
    return is_same and _hours_between(one, other) < _PAUSE_HOURS


def _hours_between(one: Passage, other: Passage) -> float:
    """By the first field that holds a time in both, or else by times that open their texts."""
    pairs = [(value, other.metadata.get(name)) for name, value in one.metadata.items()]
    openings = [_OPENING_TIME.match(passage.text) for passage in (one, other)]
    for pair in [*pairs, [found and found[1] for found in openings]]:
        with suppress(ValueError, TypeError):
            earlier, later = sorted(datetime.fromisoformat(time) for time in pair)  # type: ignore[arg-type]
            return (later - earlier) / timedelta(hours=1)
    return 0


def outline(pages: Pages, shown: tuple[int, int]) -> dict[str, str]:
    """A line for each heading beyond the page, by the piece to jump to. Deep ones may not fit."""
    found: list[tuple[int, str, str]] = []
    if pages.is_split:
        above: Sequence[str] = ()
        for piece in (
            pages.pieces
            if len(pages.pieces) <= _MOST_OUTLINED
            else pages.pieces[:: len(pages.pieces) // _MOST_OUTLINED + 1]
        ):
            path = piece.part.headings if piece.part and pages.allows(piece) else above
            if path != above and not shown[0] <= pages.start_of(piece) < shown[1]:
                depth = next((n for n, one in enumerate(path) if [one] != above[n : n + 1]), 0)
                found.append((depth, piece.id, entry(piece, *path[depth:][:2])))
            above = path
    else:
        for title in islice(HEADING.finditer(pages.pieces[0].text), _MOST_OUTLINED):
            if not shown[0] <= title.start() < shown[1]:
                line = f"- page {pages.page_at(title.start())}: {one_line(title[1], 100)}"
                found.append((title[0].index("# "), str(title.start()), line))

    def size(entries: Sequence[tuple[int, str, str]]) -> int:
        return sum(len(line) for _, _, line in entries)

    while size(found) > _OUTLINE_CHARACTERS:
        deepest = max(depth for depth, _, _ in found)
        higher = [one for one in found if one[0] < deepest]
        found = higher if len(higher) > 2 else found[::2] if found[1:] else []
    return {name: line for _, name, line in found}
