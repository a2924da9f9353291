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
"""The names under which a record may have its id, best first."""
TEXT_FIELDS = ("text", "contents", "content", "page_content")
"""The names under which a record may have its text, best first."""
URL_FIELDS = ("url", "link", "href")
LOCATION_FIELDS = (*URL_FIELDS, "source")
"""The metadata fields that say where a passage is from, best first."""
DOCUMENT_KEY = "document_id"
"""The metadata field by which a chunk names its document."""
START_KEY = "start_index"
"""The metadata field for a chunk's offset in its document, in characters."""
_OPENING_HEADINGS = re.compile(r"\A(?:#{1,6} .*\n+)+")
EXTRAS_KEY = "_iter_plugins"
"""The metadata field for what an adapter keeps. Its "context" is indexed with the text."""
PROSE = ("", "rst")
"""The values of `Part.syntax` that are not code."""
MESSAGE_CHARS = 1_000
"""Records up to this long that follow each other under one title are a thread's messages."""

PassageKey = tuple[str, str]
"""A passage's id and the digest of its text."""


@dataclass(frozen=True, kw_only=True)
class Part:
    """Where a chunk stands in its document. Kept apart from the metadata, which is the user's."""

    document: str
    """The document's id."""
    start: int = 0
    """The chunk's offset in the document, in characters."""
    headings: Sequence[str] = ()
    """The headings over the chunk, from the outermost to its own."""
    links: Sequence[str] = ()
    repeated: int = 0
    """How many of its first characters are not its own, such as a table's header."""
    before: str = ""
    """The text between it and the previous chunk, mostly blank lines."""
    after: str = ""
    """The text between it and the next chunk."""
    added: Sequence[str] = ()
    """The metadata fields that we added to the chunk."""
    syntax: str = ""
    """Empty for Markdown. Otherwise "rst", or the language of code."""
    opens: bool = False
    """Where it is not Markdown: whether its own heading or definition starts in it."""


@dataclass(frozen=True, kw_only=True)
class Passage:
    """A piece of text to search: a whole record, or a chunk of a document.

    Passages are frozen, and are equal if their id, title, text and metadata are.
    """

    id: str = ""
    """Names the passage in hits and citations. If empty, indexing makes one from the content."""
    title: str = ""
    """The title of the passage or of its document, which is searched along with the text."""
    text: str
    """The text that is searched and shown."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """Your own fields, for filters and citations."""
    text_digest: str = field(default="", compare=False, repr=False)
    """A hash that tells this text from a later one under the same id. Empty if not known."""
    part: Part | None = field(default=None, compare=False, repr=False)
    """Where a chunk stands in its document. None for a passage that was not split from one."""
    full_text: str = field(default="", compare=False, repr=False)
    """The whole page, where a web search returned that beside its excerpt."""

    @property
    def document_id(self) -> str:
        """The id of the document that this is a chunk of, or else the passage's own id."""
        return self.part.document if self.part else self.id

    @property
    def is_markdown(self) -> bool:
        """Whether the text is read as Markdown. Only chunks of code or reStructuredText are not."""
        return not (self.part and self.part.syntax)

    @property
    def is_code(self) -> bool:
        """Whether this is a chunk of source code."""
        return bool(self.part and self.part.syntax not in PROSE)

    @property
    def opens_section(self) -> bool:
        """Whether the passage holds the start of its section, or in code of its definition."""
        if self.is_markdown:
            return self.text.startswith("#")
        return bool(self.part and self.part.opens)

    @property
    def is_message(self) -> bool:
        """Whether this may be a message of a thread: a short, unsplit record with a title."""
        return (
            self.is_markdown
            and bool(self.title)
            and self.document_id == self.id
            and len(self.text) <= MESSAGE_CHARS
        )

    @property
    def key(self) -> PassageKey:
        """The id and the text's digest, by which a run remembers that it has seen the passage."""
        return self.id, self.text_digest

    @property
    def titled_text(self) -> str:
        """The text, with the title on a line above it if there is one."""
        return f"{self.title}\n{self.text}" if self.title else self.text

    @property
    def indexed_parts(self) -> tuple[str, str, str, str]:
        """The four texts that are indexed: title, own heading, outer headings, and body.

        The outer headings start with an adapter's context, and a Markdown chunk's body has no
        markup.
        """
        extras = self.metadata.get(EXTRAS_KEY)
        context = [str(extras.get("context", ""))] if isinstance(extras, dict) else []
        if self.part is None:
            return self.title, "", "".join(context), self.text
        *outer, own = self.part.headings or [""]
        body = self._plain_body(self.part.headings) if self.is_markdown else self.text
        return self.title, own, " > ".join(filter(None, context + outer)), body

    @property
    def indexed_text(self) -> str:
        """The text that the encoder reads: the title, the path of headings, and the body."""
        title, own, outer, body = self.indexed_parts
        path = " > ".join(filter(None, [outer, own]))
        return "\n".join([*filter(None, [title, path]), body])

    def _plain_body(self, headings: Sequence[str]) -> str:
        """Return the text without markup, and without opening headings that are indexed apart."""
        opening = _OPENING_HEADINGS.match(self.text) if headings and headings[-1] else None
        if opening is None:
            return plain(self.text)
        known = f"{self.title} {' '.join(headings)}"
        # A heading with no body of its own stands over nothing, and is only here.
        bare = [
            line
            for line in plain(opening[0]).splitlines()
            if " ".join(line.partition("{#")[0].split()) not in known
        ]
        return "\n".join([*bare, plain(self.text[opening.end() :])])


@dataclass(frozen=True, kw_only=True)
class Hit(Passage):
    """A passage that a search found, with its score. It has all the fields of `Passage`."""

    score: float = 0.0
    """Higher is better. Scores compare only within one search."""
    original: Any = field(default=None, compare=False, repr=False)
    """The object that a wrapped store returned, such as a LangChain `Document`, or None."""
    signals: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)
    """What the blend and each of the ranker's signals add to the score, by name."""


def locations_in(metadata: Mapping[str, Any]) -> list[str]:
    """Return where a passage is from: its URLs first, then its source."""
    return [
        value for value in map(metadata.get, LOCATION_FIELDS) if value and isinstance(value, str)
    ]


def digest(*parts: object) -> str:
    """Return a short hash that is the same for the same parts in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON allows but tokenizers and SQLite refuse."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_id(value: object, most: int = 4 * MAX_ID_CHARS) -> str:
    """Return the value as an id of at most `most` characters, or raise InputError.

    Models and spreadsheets give ids as numbers, so 7, 7.0 and "7" are one id. By default there is
    room for what we add to a record's id: its tenant, file and chunk. None gives "".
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
    """Return the query stripped and well formed. Raise InputError if it is unusable."""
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
    """Return a checked record as a passage. All but its id, title and text becomes metadata.

    A bad record raises InputError, or EmptyTextError if it is blank. Of a `Passage`, the part,
    digest and full text are not kept.
    """
    if isinstance(record, Passage):
        record = {name: getattr(record, name) for name in ("id", "title", "text", "metadata")}
    if not isinstance(record, Mapping):
        raise InputError(
            f'A passage must be a mapping such as {{"text": "..."}}, not {type(record).__name__}.'
        )
    rest = dict(record)
    names = ", ".join(map(str, rest)) or "none"
    passage_id = as_id(_take(rest, ID_FIELDS), MAX_ID_CHARS)
    title = _take(rest, ("title",))
    text = _take(rest, TEXT_FIELDS)
    metadata = _take(rest, ("metadata",))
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
    """Return an id for a passage that has none. Metadata counts, so tenants share no passage."""
    metadata = {key: value for key, value in passage.metadata.items() if key != EXTRAS_KEY}
    return digest(passage.title, passage.text, metadata)


def json_safe(value: Any) -> Any:
    """Return a copy of a value, such as a store's metadata, that JSON and checkpoints can hold."""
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
    """Remove and return the record's first value under one of the names, in any case, or None."""
    for name in names:
        for key in (name, *record):
            if str(key).strip().lower() != name:
                continue
            value = record.pop(key, None)
            if value is not None:
                return value
    return None
