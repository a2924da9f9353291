"""Splitting a document into pieces that say where they are from, and joining them again."""

from __future__ import annotations

import posixpath
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote, urljoin

from iter_plugins.core.errors import InputError, check_count
from iter_plugins.core.passages import DOCUMENT_KEY, PROSE, START_KEY, Part, Passage
from iter_plugins.encoders.base import Encoder
from iter_plugins.ingest.records import Mark
from iter_plugins.text.markup import LINK
from iter_plugins.text.tokens import EstimatedTokens, Tokens, WordwiseTokens

_MOST_LINKS = 50
"""The most links that are kept in a piece's metadata."""
_TOKENS_FOR_HEADINGS = 24
"""The tokens of an encoder's input that are set aside for a piece's headings."""


class SplitsText(Protocol):
    """LangChain's and LlamaIndex's text splitters."""

    def split_text(self, text: str) -> list[str]: ...


UsersSplitter = Callable[[str], Sequence[str]] | SplitsText


class Cut(NamedTuple):
    """A piece: a stretch of the document, after some text that is not part of that stretch."""

    start: int
    end: int
    repeated: str
    headings: Sequence[str]
    location: dict[str, Any]
    opens: bool = False
    """Whether the piece starts with its heading or its definition."""


class Capacity(NamedTuple):
    """How much text an encoder reads at once. The default is for an index without one."""

    tokens: Tokens = EstimatedTokens()
    limit: int = 256
    prefix: str = ""

    @classmethod
    def of(cls, encoder: Encoder | None) -> Capacity:
        """Return the encoder's capacity for a passage, or the default without an encoder."""
        if encoder is None:
            return cls()
        profile = encoder.profile
        return cls(WordwiseTokens(encoder.tokens), profile.passage_tokens, profile.passage_prefix)

    def room_beside(self, title: str) -> int:
        """Return how many tokens are left for a piece's own text beside this title.

        Some are set aside for headings, but the result is at least half the limit.
        """
        room = self.limit - self.tokens.count(f"{self.prefix}{title}\n")
        return max(room - _TOKENS_FOR_HEADINGS, self.limit // 2, 1)


@dataclass(frozen=True)
class Splitter:
    """Splits documents by their structure, or with the user's own splitter."""

    capacity: Callable[[], Capacity] = Capacity
    """Called only when there is something to split, as it may load a model."""
    words: int | None = None
    users_own: UsersSplitter | None = None

    def __post_init__(self) -> None:
        """Raise InputError for a bad number of words or a splitter that cannot be called."""
        if self.words is not None:
            check_count("section_words", self.words)
        own = self.users_own
        if own is not None and not callable(getattr(own, "split_text", own)):
            raise InputError(
                "splitter must be a function from a text to its pieces, or have split_text."
            )

    def split(
        self, document: Passage, marks: Sequence[Mark] = (), syntax: str = ""
    ) -> list[Passage]:
        """Return pieces that `joined` turns back into the document. A single one keeps its id."""
        text = document.text
        is_code = syntax not in PROSE and self.users_own is None
        cuts = list(self._code_cuts(document, marks) if is_code else self._cuts(document, marks))
        cuts = list(_with_lines(cuts, text, marks))
        if not cuts:
            return [document]
        if len(cuts) == 1:
            whole = cuts[0]._replace(start=0, end=len(text), repeated="")
            piece = _piece(document, whole, syntax, None, "", "")
            return [piece if piece.part and (piece.part.added or syntax) else document]
        ends = [*(cut.start for cut in cuts[1:]), len(text)]
        pieces: list[Passage] = []
        for number, (cut, end) in enumerate(zip(cuts, ends, strict=True), 1):
            before = text[: cut.start] if number == 1 else ""
            after = text[cut.end : end]
            pieces.append(_piece(document, cut, syntax, number, before, after))
        return pieces

    def _cuts(self, document: Passage, marks: Sequence[Mark]) -> Iterator[Cut]:
        """Yield the cuts of prose, or of any text that the user's own splitter splits."""
        from iter_plugins.ingest.blocks import blocks_of
        from iter_plugins.ingest.sections import SECTION_WORDS, Packer

        text = document.text
        blocks = blocks_of(text, marks)
        if not blocks:
            return
        if self.users_own is not None:
            starts = [block.start for block in blocks]
            for start, end, repeated in _located(text, self.users_own):
                block = blocks[max(bisect_right(starts, start) - 1, 0)]
                yield Cut(start, end, repeated, block.headings, block.location)
            return
        blocks[0].start = 0
        tokens, room = self._room(document)
        for section in Packer(text, tokens, room, self.words or SECTION_WORDS).sections(blocks):
            body = next((block for block in section if not block.leads_in), section[-1])
            start = section[0].start
            end = start + len(text[start : section[-1].end].rstrip())
            opens = section[0].kind == "heading"
            yield Cut(start, end, section[0].header, body.headings, body.location, opens)

    def _code_cuts(self, document: Passage, marks: Sequence[Mark]) -> Iterator[Cut]:
        """Yield a cut for each definition and for what lies between. Long ones split at lines."""
        from iter_plugins.ingest.sections import SECTION_WORDS, line_spans

        scopes = [Mark(0, "scope", ([], False)), *(mark for mark in marks if mark.kind == "scope")]
        ends = [*(scope.offset for scope in scopes[1:]), len(document.text)]
        tokens, room = self._room(document)
        for (start, _, (names, opens)), end in zip(scopes, ends, strict=True):
            spans = line_spans(document.text, start, end, tokens, room, self.words or SECTION_WORDS)
            for number, span in enumerate(spans):
                yield Cut(*span, "", names, {}, opens and number == 0)

    def _room(self, document: Passage) -> tuple[Tokens, int]:
        """Return the token counter, and how many tokens a piece of this document may have."""
        capacity = self.capacity()
        return capacity.tokens, capacity.room_beside(document.title)


def _with_lines(cuts: Sequence[Cut], text: str, marks: Sequence[Mark]) -> Iterator[Cut]:
    """Yield the cuts, each with the file's line on which it starts if the marks give lines."""
    waiting = deque(mark for mark in marks if mark.kind == "line")
    line: int | None = None
    counted_to = 0
    for cut in cuts:
        while waiting and waiting[0].offset <= cut.start:
            counted_to, _, line = waiting.popleft()
        if line is None:
            yield cut
            continue
        line += text.count("\n", counted_to, cut.start)
        counted_to = cut.start
        yield cut._replace(location=cut.location | {"line": line})


def joined(pieces: Sequence[Passage]) -> Passage:
    """Return the document, given all its pieces in order."""
    return replace(whole_of(pieces[0]), text="".join(map(own_text, pieces)))


def whole_of(piece: Passage) -> Passage:
    """Return the document that the piece is from, with an empty text."""
    added = piece.part.added if piece.part else ()
    metadata = {key: value for key, value in piece.metadata.items() if key not in added}
    return Passage(id=piece.document_id, title=piece.title, text="", metadata=metadata)


def own_text(piece: Passage) -> str:
    """Return the piece's share of the document's text, without what it repeats."""
    part = piece.part
    return part.before + piece.text[part.repeated :] + part.after if part else piece.text


def _piece(
    document: Passage, cut: Cut, syntax: str, number: int | None, before: str, after: str
) -> Passage:
    """Return the passage for one cut.

    `number` counts from 1, and is None for a document's only piece. `before` and `after` are the
    document's text around the cut that no piece holds.
    """
    text = cut.repeated + document.text[cut.start : cut.end]
    # The title often repeats the first heading, with the site's name behind it.
    headings = list(filter(None, cut.headings))
    if syntax in PROSE and headings and document.title.startswith(headings[0]):
        headings = headings[1:]
    links = [] if syntax else _links(text, str(document.metadata.get("source") or document.id))
    ours = {"section": " > ".join(headings), **cut.location, "links": links}
    ours = {key: value for key, value in ours.items() if value}
    if number:
        ours |= {DOCUMENT_KEY: document.id, START_KEY: cut.start}
    part = Part(
        document=document.id,
        start=cut.start,
        headings=headings,
        links=links,
        repeated=len(cut.repeated),
        before=before,
        after=after,
        added=[key for key in ours if key not in document.metadata],
        syntax=syntax,
        opens=cut.opens and bool(syntax and headings),
    )
    piece_id = f"{document.id}#{number}" if number else document.id
    return replace(document, id=piece_id, text=text, metadata=ours | document.metadata, part=part)


def _links(text: str, source: str) -> list[str]:
    """Return the first distinct targets of the text's links, without images.

    Relative ones are resolved against `source`.
    """
    if "](" not in text:
        return []
    found: list[str] = []
    for image, _, target in LINK.findall(text):
        target = target.strip("<>")
        if image or not target or target.startswith(("data:", "javascript:")):
            continue
        path, mark, anchor = target.partition("#")
        if ":" in path:
            found.append(target)
        elif "://" in source:
            found.append(target if "[" in source + target else urljoin(source, target))
        else:
            place = posixpath.normpath(posixpath.join(posixpath.dirname(source), unquote(path)))
            found.append((place if path else source) + mark + unquote(anchor))
    return list(dict.fromkeys(found))[:_MOST_LINKS]


def _located(text: str, splitter: UsersSplitter) -> Iterator[tuple[int, int, str]]:
    """Yield the start and end in the text of each of the user's pieces, and what it repeats.

    The pieces may overlap or be reworded. What is not their own counts as repeated.
    """
    split: Any = getattr(splitter, "split_text", splitter)
    pieces = split(text)
    if not isinstance(pieces, list | tuple) or not all(isinstance(piece, str) for piece in pieces):
        raise InputError("The splitter must return a list of strings.")
    done = 0
    for piece in filter(str.strip, pieces):
        at = text.find(piece, max(0, done - len(piece) + 1), done + len(piece) + 10_000)
        start = done
        if at >= 0:
            start = max(at, done)
            done = at + len(piece)
        yield start, done, piece[: len(piece) - (done - start)]
