"""Passages going into an index, and hits coming out of a search."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_ID_CHARS, MAX_QUERY_CHARS
from iter_plugins.text.markup import plain

ID_FIELDS = ("id", "_id", "docid")
TEXT_FIELDS = ("text", "contents", "content", "page_content")
URL_FIELDS = ("url", "link", "href")
LOCATION_FIELDS = (*URL_FIELDS, "source")
DOCUMENT_KEY = "document_id"
"""The metadata field by which a piece of a split document names the whole."""
START_KEY = "start_index"
_OPENING_HEADINGS = re.compile(r"\A(?:#{1,6} .*\n+)+")
EXTRAS_KEY = "_iter_plugins"
"""The metadata field for what an adapter keeps. Its "context" is indexed with the text."""
PROSE = ("", "rst")
"""The syntaxes that are no code."""
MESSAGE_CHARS = 1_000
"""Records up to this long that follow each other under one title are a thread's messages."""

PassageKey = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class Part:
    """Where a piece stands in its document. Kept apart from the metadata, which is the user's."""

    document: str
    start: int = 0
    headings: Sequence[str] = ()
    """From the outermost to its own."""
    links: Sequence[str] = ()
    repeated: int = 0
    """How many of its first characters are not its own, such as a table's header."""
    before: str = ""
    after: str = ""
    """What lies between it and its neighbours, mostly blank lines."""
    added: Sequence[str] = ()
    """The metadata fields that we added to the piece."""
    syntax: str = ""
    """Empty for Markdown. Otherwise "rst", or the language of code."""
    opens: bool = False
    """Where it is not Markdown: whether its own heading or definition starts in it."""


@dataclass(frozen=True, kw_only=True)
class Passage:
    """A piece of text to search. Without an id, it gets one from its content."""

    id: str = ""
    title: str = ""
    text: str
    metadata: dict[str, Any] = field(default_factory=dict)
    text_digest: str = field(default="", compare=False, repr=False)
    """Tells this text from a later one under the same id. Empty where it is not known."""
    part: Part | None = field(default=None, compare=False, repr=False)
    """Set on a piece of a document that we split."""
    full_text: str = field(default="", compare=False, repr=False)
    """The whole page, where a web search returned that beside its excerpt."""

    @property
    def document_id(self) -> str:
        return self.part.document if self.part else self.id

    @property
    def is_markdown(self) -> bool:
        return not (self.part and self.part.syntax)

    @property
    def is_code(self) -> bool:
        return bool(self.part and self.part.syntax not in PROSE)

    @property
    def opens_section(self) -> bool:
        return (
            self.text.startswith("#") if self.is_markdown else bool(self.part and self.part.opens)
        )

    @property
    def is_message(self) -> bool:
        return (
            self.is_markdown
            and bool(self.title)
            and self.document_id == self.id
            and len(self.text) <= MESSAGE_CHARS
        )

    @property
    def key(self) -> PassageKey:
        return self.id, self.text_digest

    @property
    def titled_text(self) -> str:
        return f"{self.title}\n{self.text}" if self.title else self.text

    @property
    def indexed_parts(self) -> tuple[str, str, str, str]:
        """The title, its own heading, what else stands over it, and the text."""
        extras = self.metadata.get(EXTRAS_KEY)
        context = [str(extras.get("context", ""))] if isinstance(extras, dict) else []
        if self.part is None:
            return self.title, "", "".join(context), self.text
        *outer, own = self.part.headings or [""]
        body = self.text
        if self.is_markdown:
            opening = _OPENING_HEADINGS.match(body) if own else None
            # A heading with no body of its own stands over nothing, and is only here.
            lines = plain(opening[0]).splitlines() if opening else []
            known = f"{self.title} {' '.join(self.part.headings)}"
            bare = [
                line for line in lines if " ".join(line.partition("{#")[0].split()) not in known
            ]
            body = "\n".join([*bare, plain(body[opening.end() if opening else 0 :])])
        return self.title, own, " > ".join(filter(None, context + outer)), body

    @property
    def indexed_text(self) -> str:
        """What the encoder reads."""
        title, own, outer, body = self.indexed_parts
        return "\n".join([*filter(None, [title, " > ".join(filter(None, [outer, own]))]), body])


@dataclass(frozen=True, kw_only=True)
class Hit(Passage):
    """A passage with its score. Scores compare only within one search."""

    score: float = 0.0
    original: Any = field(default=None, compare=False, repr=False)
    """The object that a wrapped store returned."""
    signals: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)
    """What the blend and each of the ranker's signals add to the score."""


def locations_in(metadata: Mapping[str, Any]) -> list[str]:
    """Where a passage is from: its URL first, then its source."""
    return [v for v in map(metadata.get, LOCATION_FIELDS) if v and isinstance(v, str)]


def digest(*parts: object) -> str:
    """A short id that is the same for the same parts in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON allows but tokenizers and SQLite refuse."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_id(value: object, most: int = 4 * MAX_ID_CHARS) -> str:
    """Models and spreadsheets give ids as numbers; 7, 7.0 and "7" are one id.

    By default there is room for what we add to a record's id: its tenant, file and piece.
    """
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool | list | dict):
        raise InputError(f"An id must be text or a number, not {value!r}.")
    text = "" if value is None else well_formed(str(value)).strip()
    if len(text) > most:
        raise InputError(f"An id is longer than {MAX_ID_CHARS:,} characters. Use a shorter one.")
    return text


def checked_query(query: object) -> str:
    if not isinstance(query, str):
        raise InputError(f"A query must be text, not {type(query).__name__}.")
    if len(query) > MAX_QUERY_CHARS:
        raise InputError(
            f"The query has {len(query):,} characters, and the limit is {MAX_QUERY_CHARS:,}. "
            "Shorten it."
        )
    if not query.strip():
        raise InputError("The query is empty. Give some words to search for.")
    return well_formed(query).strip()


class EmptyTextError(InputError):
    """A record has neither a title nor text."""


def as_passage(record: Passage | Mapping[str, Any]) -> Passage:
    """Check a record. Fields besides the id, title and text become metadata."""
    if isinstance(record, Passage):
        record = {name: getattr(record, name) for name in ("id", "title", "text", "metadata")}
    if not isinstance(record, Mapping):
        raise InputError(
            f'A passage must be a mapping such as {{"text": "..."}}, not {type(record).__name__}.'
        )
    rest = dict(record)
    names = ", ".join(map(str, rest)) or "none"
    passage_id, title = as_id(_take(rest, ID_FIELDS), MAX_ID_CHARS), _take(rest, ("title",))
    text, metadata = _take(rest, TEXT_FIELDS), _take(rest, ("metadata",))
    if text is None:
        raise InputError(
            f"The record has no text. Its fields are: {names}. "
            f"Name the text one of: {', '.join(TEXT_FIELDS)}."
        )
    if not isinstance(text, str):
        raise InputError(f"The record's text must be a string, not {type(text).__name__}.")
    if metadata is not None:
        rest |= metadata if isinstance(metadata, Mapping) else {"metadata": metadata}
    passage = Passage(
        id=passage_id,
        title="" if title is None else well_formed(str(title)),
        text=well_formed(text),
        metadata=rest,
    )
    if not passage.titled_text.strip():
        raise EmptyTextError("The record's text is empty. Give it text or leave it out.")
    return passage


def content_id(passage: Passage) -> str:
    """The id of a passage that has none. Metadata counts, so tenants do not share a passage."""
    metadata = {key: value for key, value in passage.metadata.items() if key != EXTRAS_KEY}
    return digest(passage.title, passage.text, metadata)


def json_safe(value: Any) -> Any:
    """A copy of a store's metadata that JSON and checkpoints can hold."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {str(key): json_safe(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | set):
        return [json_safe(inner) for inner in value]
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return json_safe(value.tolist())
    return value.isoformat() if isinstance(value, date) else str(value)


def _take(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        for key in (name, *record):
            if str(key).strip().lower() == name and (value := record.pop(key, None)) is not None:
                return value
    return None
