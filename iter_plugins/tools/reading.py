"""What `get_document` shows for one id: a page, a definition in code, or a thread."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from iter_plugins.core.errors import check_count
from iter_plugins.core.filters import Filter
from iter_plugins.core.passages import Passage
from iter_plugins.core.places import citation
from iter_plugins.history.records import Visit
from iter_plugins.history.run import Run
from iter_plugins.ingest.splitting import own_text, whole_of
from iter_plugins.ranking.terms import Focus
from iter_plugins.search.lookup import no_such_document
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.text.markup import table_header_at
from iter_plugins.tools.outline import outline
from iter_plugins.tools.pages import Pages
from iter_plugins.tools.snippets import best_offset
from iter_plugins.tools.text import defused, heading, shown_id, untold
from iter_plugins.tools.threads import THREAD_CHARACTERS, Thread, has_neighbours

_PAPER_TOKENS = 512
"""How much of a document the "paper" interface shows by default."""
_OVERRUN = 1.3
"""A document or a definition may be this many times as long as its room, rather than be cut."""


@dataclass(kw_only=True)
class PageReader:
    """Reads the documents of one call of `get_document`.

    In its methods, `name` is the id that was asked for and `opened` is that id's passage, or None
    for the id of a split document. `pieces` are the document's; an unsplit one is its only piece.
    """

    pipeline: Pipeline
    rule: Filter | None
    run: Run
    """It says where a document was hit, and whether its outline is known."""
    fields: Sequence[str] | None
    """The metadata fields that headings show."""
    page_tokens: int | None
    is_paper: bool
    page: int
    """The page that was asked for, or 0."""
    query: str
    """The words to jump to, if any."""
    share: int | None = None
    """The most characters for each id, if they have to share the reply."""
    _shown: set[str] = field(default_factory=set)
    """The ids of the passages that this call has shown."""
    _outlined: set[str] = field(default_factory=set)
    """The ids of the documents whose outline this call need not give again."""

    def size_of(self, opened: Passage | None, pieces: Sequence[Passage]) -> int:
        """Return about how many characters `read` would give if it had the reply to itself."""
        is_in_thread = (
            opened and opened.is_message and has_neighbours(self.pipeline, opened, self.rule)
        )
        pages = self._pages(pieces)
        return THREAD_CHARACTERS if is_in_thread else pages.span(1)[1]

    def read(
        self, opened: Passage | None, pieces: Sequence[Passage], name: str
    ) -> tuple[str, Visit]:
        """Return the text for one id and its visit. It is empty for a passage this call has shown.

        Raises `InputError` if the page does not exist, or the filter hides all of it.
        """
        if self.is_paper and not (self.page or self.query):
            return self._read_opening(opened, pieces, name)
        pages = self._pages(pieces)
        if opened and opened.id in self._shown:
            return "", Visit.of(opened)
        if opened and opened.is_message and pages.count() == 1 and self.page < 2:
            thread = Thread(self.pipeline, opened, self.rule)
            if thread.has_neighbours and not self.is_paper:
                room = min(self.share or THREAD_CHARACTERS, THREAD_CHARACTERS)
                return thread.read(room, self.fields, self._shown)
        if _has_own_pages(pieces):
            return self._read_file_page(opened, pages, name)

        is_cut = False
        if self.share and not self.page and pages.length > _OVERRUN * self.share:
            is_cut = True
            pages.resize(self.share)
        if self.query and pages.is_split and not self.page and pages.count() > 1:
            best = pages.pieces[pages.position(self._offset_of(self.query, pages))]
            if pages.allows(best):
                opened = best
        if opened and pages.is_split and not self.page:
            definition = self._read_definition(opened, pages)
            if definition:
                return definition
        return self._read_page(opened, pages, name, is_cut=is_cut)

    def _read_page(
        self, opened: Passage | None, pages: Pages, name: str, *, is_cut: bool
    ) -> tuple[str, Visit]:
        """Return one page with its notes and outline, and its visit, and note its pieces as shown.

        If a piece was opened, the pages count from there. `is_cut` says that they were made smaller
        to share the reply.
        """
        subject = opened or whole_of(pages.pieces[0])
        if opened and pages.is_split:
            origin = pages.origin_for(opened)
            page = self.page or 1
        else:
            origin = 0
            page = self.page or self._page_for(pages, subject.id)
        count = pages.count(origin)
        start, end = pages.span(min(max(page, 1), count), origin)
        touched = [piece for piece in pages.overlapping(start, end) if pages.allows(piece)]
        if not touched:
            raise no_such_document(name)
        check_count("page", page, count)

        text = _page_text(pages, start, end, touched)
        cited = untold(subject, citation(touched[0], self.fields))
        if pages.is_split and not start:
            cited.pop("section", None)  # it would read as if only that section were shown
        if cited.get("line") == 1:
            del cited["line"]
        lines = [heading(subject, cited), defused(text)]
        if is_cut and pages.count() > 1:
            lines.append("(Cut for room. Ask for it alone to read all.)")
        elif count > 1:
            lines.append(_page_note(page, count, origin))
        if origin and not is_cut:
            whole = shown_id(subject.document_id)
            lines.append(f"(This is part of a longer document, whose docid is {whole}.)")
        outlined: dict[str, str] = {}
        if pages.count() > 1 and not is_cut:
            outlined = self._outline_once(subject.document_id, pages, start, end)
        if outlined:
            lines += ["Outline:", *outlined.values()]

        read = pages.read(start, end)
        self._shown.update(piece.id for piece in read)
        listed = list(outlined) if pages.is_split else []
        return "\n".join(lines), Visit.of(subject, read, text=text, listed=listed)

    def _read_file_page(self, opened: Passage | None, pages: Pages, name: str) -> tuple[str, Visit]:
        """Return a page of a file that has pages of its own, such as a PDF, and its visit.

        Unless a page was asked for, short pages come several at once and a long one is cut. The
        pieces are noted as shown.
        """
        pieces = pages.pieces
        last = _page_number(pieces[-1])
        anchor = self._anchor(opened, pages)
        first = _page_number(anchor)
        usual_size = pages.span(1)[1] if pages.count() > 1 else pages.length
        shown = _on_page(pieces, first)
        if not self.page:
            # Slides and other short pages come several at once.
            shown = _with_following_pages(shown, pieces, usual_size / 2)
        room = self.share or (inf if self.page else usual_size)
        if opened is anchor and not self.page and _length(shown) > usual_size / 2:
            room = min(room, usual_size / 2)  # the model has asked for one place
        is_cut = _length(shown) > room
        shown = list(filter(pages.allows, _around(anchor, shown, room)))
        if not shown:
            raise no_such_document(name)

        text = _with_page_breaks(shown)
        subject = opened if opened and opened in shown else whole_of(pieces[0])
        lines = [heading(subject, untold(subject, citation(shown[0], self.fields))), defused(text)]
        if is_cut:
            lines.append(f"(This is part of page {first}. Ask for that page to read all of it.)")
        elif self.page and first != self.page:
            lines.append(f"(Page {first} of {last}, as page {self.page} has no text.)")
        elif len(shown) < len(pieces):
            lines.append(f"(Page {_page_number(shown[-1])} of {last}.)")
        outlined: dict[str, str] = {}
        is_browsing = not (opened or self.page or self.query or self.share)
        if is_browsing:
            start = pages.start_of(shown[0])
            end = pages.start_of(shown[-1]) + 1
            outlined = self._outline_once(subject.document_id, pages, start, end)
        if outlined:
            lines += ["Outline:", *outlined.values()]
        self._shown.update(piece.id for piece in shown)
        return "\n".join(lines), Visit.of(subject, shown, text=text, listed=list(outlined))

    def _anchor(self, opened: Passage | None, pages: Pages) -> Passage:
        """Return the piece at which to open a file that has pages of its own.

        That is the first on the page that was asked for, the query's best match, the opened piece,
        the one that a search hit, or else the first that the filter allows.
        """
        pieces = pages.pieces
        if self.page:
            check_count("page", self.page, _page_number(pieces[-1]))
            return pieces[bisect_left(pieces, self.page, key=_page_number)]
        if self.query:
            return pieces[pages.position(self._offset_of(self.query, pages))]
        return (
            opened
            or self._hit_in(pieces[0].document_id)
            or next(filter(pages.allows, pieces), pieces[0])
        )

    def _hit_in(self, document: str) -> Passage | None:
        """Return the piece of the document that the run's searches found last, if any."""
        hits = (hit for search in reversed(self.run.searches) for hit in search.openable)
        pieces = (self.pipeline.source.get(hit.id) for hit in hits if hit.document_id == document)
        return next(filter(None, pieces), None)

    def _read_opening(
        self, opened: Passage | None, pieces: Sequence[Passage], name: str
    ) -> tuple[str, Visit]:
        """Return the first tokens with no note on the rest, as the papers' agents read."""
        pages = self._pages(pieces)
        size = self.page_tokens or _PAPER_TOKENS
        text = self.pipeline.source.tokens.head(pages.text(0, 32 * size), size)
        if pages.is_split and not any(map(pages.allows, pages.overlapping(0, len(text)))):
            raise no_such_document(name)
        subject = opened or whole_of(pieces[0])
        visit = Visit.of(subject, pages.read(0, len(text)), text=text)
        return f"{heading(subject, {})}\n{defused(text)}", visit

    def _read_definition(self, opened: Passage, pages: Pages) -> tuple[str, Visit] | None:
        """Return all of the function or class that a piece of code is in, and its visit.

        Its pieces are noted as shown. The result is None if the piece is in no definition, or if
        that is much longer than the room or partly hidden by the filter.
        """
        if not (opened.is_code and opened.part and opened.part.headings):
            return None
        page_size = pages.span(1)[1]
        pieces = _definition_at(
            pages.start_of(opened), list(opened.part.headings), pages, page_size
        )
        text = "".join(map(own_text, pieces)).strip("\n")
        room = self.share or page_size
        if not 0 < len(text) <= room * _OVERRUN or not all(map(pages.allows, pieces)):
            return None
        self._shown.update(piece.id for piece in pieces)
        cited = untold(opened, citation(pieces[0], self.fields))
        return f"{heading(opened, cited)}\n{defused(text)}", Visit.of(opened, pieces, text=text)

    def _pages(self, pieces: Sequence[Passage]) -> Pages:
        return Pages(pieces, self.rule, self.pipeline.source.tokens, self.page_tokens)

    def _outline_once(self, document: str, pages: Pages, start: int, end: int) -> dict[str, str]:
        """Return the document's outline on the run's first visit to it, and nothing after that.

        The document is noted as outlined. The "paper" interface never gets an outline.
        """
        known = self._outlined | {visit.document_id for visit in self.run.visits}
        self._outlined.add(document)
        if self.is_paper or document in known:
            return {}
        return outline(pages, start, end)

    def _page_for(self, pages: Pages, document: str) -> int:
        """Return the page of the query's best match, or else that which a search hit, or else 1."""
        if pages.count() == 1:
            return 1
        query = self.query
        if not query:
            for search in reversed(self.run.searches):
                for hit in search.openable:
                    if hit.document_id != document:
                        continue
                    if pages.is_split and (piece := self.pipeline.source.get(hit.id)):
                        return pages.page_at(pages.start_of(piece))
                    query = query or search.query
        return pages.page_at(self._offset_of(query, pages)) if query else 1

    def _offset_of(self, query: str, pages: Pages) -> int:
        """Return the offset in the document at which the query matches best.

        This reads the whole document, and leaves all its pieces loaded in `pages`.
        """
        pages.pieces = list(pages.pieces)
        analyzer = self.pipeline.analyzer
        weights = dict.fromkeys(analyzer.terms(query), 1.0)
        weights |= dict.fromkeys(analyzer.codes(query), 3.0)
        text = pages.text(0, pages.length)
        return best_offset(text, Focus(weights, query, analyzer))


def _page_text(pages: Pages, start: int, end: int, touched: Sequence[Passage]) -> str:
    """Return the text between two offsets, under the header of the table in which it starts.

    `touched` are the pieces there that the filter allows.
    """
    first = touched[0]
    text = pages.text(start, end)
    if first.part and pages.start_of(first) == start and pages.is_split:
        text = first.text[: first.part.repeated] + text  # a table's header
    else:
        header = table_header_at(first.text, _offset_in(first, pages, start))
        if header is not None:
            text = f"{header}\n{text}"
    if first.is_code and len(touched) == len(pages.overlapping(start, end)):
        return text.strip("\n")
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _page_note(page: int, count: int, origin: int) -> str:
    """Return the note under a page that gives its number and says how to go on."""
    counted_from = " from this part on" if origin else ""
    more = f" Ask for page {page + 1} to go on, or give a query." if page < count else ""
    return f"(Page {page} of {count}{counted_from}.{more})"


def _definition_at(offset: int, names: list[str], pages: Pages, reach: int) -> list[Passage]:
    """Return the pieces of the definition at an offset, whose path of headings is `names`.

    The list is empty if the definition starts or ends more than `reach` characters away.
    """
    pieces: list[Passage] = []
    for piece in pages.overlapping(max(offset - reach, 0), offset + reach):
        path = list(piece.part.headings) if piece.part else []
        opens = piece.opens_section and path == names
        is_outside = path[: len(names)] != names
        if (opens or is_outside) and pages.start_of(piece) > offset:
            return pieces
        if opens:
            pieces = [piece]
        elif pieces:
            pieces.append(piece)
    return pieces if offset + reach >= pages.length else []


def _has_own_pages(pieces: Sequence[Passage]) -> bool:
    """Return whether the pieces have page numbers from their file, as a PDF's do."""
    return all(piece.part and "page" in piece.part.added for piece in (pieces[0], pieces[-1]))


def _page_number(piece: Passage) -> int:
    return int(piece.metadata["page"])


def _on_page(pieces: Sequence[Passage], number: int) -> list[Passage]:
    """Return the pieces on the file's page with this number."""
    start = bisect_left(pieces, number, key=_page_number)
    end = bisect_right(pieces, number, key=_page_number)
    return list(pieces[start:end])


def _with_following_pages(
    shown: list[Passage], pieces: Sequence[Passage], room: float
) -> list[Passage]:
    """Return the shown pieces, then those of as many further pages as fit in `room` characters."""
    last = _page_number(pieces[-1])
    while (number := _page_number(shown[-1])) < last:
        next_piece = pieces[bisect_right(pieces, number, key=_page_number)]
        following = _on_page(pieces, _page_number(next_piece))
        if _length(shown) + _length(following) > room:
            break
        shown = [*shown, *following]
    return shown


def _length(pieces: Sequence[Passage]) -> int:
    """Return how many characters of their document the pieces hold."""
    return sum(len(own_text(piece)) for piece in pieces)


def _around(anchor: Passage, pieces: list[Passage], room: float) -> list[Passage]:
    """Return the anchor with what follows it, then what precedes it, up to `room` characters."""
    start = pieces.index(anchor)
    end = start + 1
    while end < len(pieces) and _length(pieces[start : end + 1]) <= room:
        end += 1
    while start and _length(pieces[start - 1 : end]) <= room:
        start -= 1
    return pieces[start:end]


def _with_page_breaks(pieces: Sequence[Passage]) -> str:
    """Return the pieces' text, with a mark where a new page starts.

    The first piece keeps the table header that it repeats.
    """
    first = pieces[0]
    texts = [first.text[: first.part.repeated] if first.part else ""]
    for before, piece in zip([first, *pieces], pieces, strict=False):
        if _page_number(before) != _page_number(piece):
            texts.append(f"\n\n(page: {_page_number(piece)})\n")
        texts.append(own_text(piece))
    return re.sub(r"\n{3,}", "\n\n", "".join(texts)).strip()


def _offset_in(piece: Passage, pages: Pages, offset: int) -> int:
    """Return where an offset of the document is in the piece's text."""
    if not (piece.part and pages.is_split):
        return offset
    return max(offset - piece.part.start, 0) + piece.part.repeated
