"""Telling a wrapped source's results apart, with or without ids."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from iter_plugins.core.passages import Part, Passage, digest, locations_in, well_formed
from iter_plugins.sources.base import Candidate
from iter_plugins.text.urls import canonical_url

_DOCUMENT_KEYS = ("document_id", "doc_id", "parent_id", "url", "file_path", "file_name")
_ANY_TEXT = "page"
"""In place of a digest: a search engine quotes other lines of one page for each query."""


class Found(NamedTuple):
    """One result of the user's object."""

    id: str | None
    text: str
    metadata: dict[str, Any]
    original: Any
    document: str | None = None
    full_text: str = ""
    item: Any = None
    """As it stood in the list of results, which may be a pair with its score."""


class Identifier:
    def __init__(self) -> None:
        self._gives_chunks = False

    def candidates(self, results: Sequence[Found], *, by_url: bool) -> list[Candidate]:
        """With `by_url`, a page is one result, until the source shows that it has chunks."""
        urls = [_url_of(one) if by_url else "" for one in results]
        texts: dict[str, str] = {}
        ids: dict[str, str] = {}
        for one, url in zip(results, urls, strict=True):
            if url and "://" not in (own := str(one.metadata.get("id", "://"))):
                self._gives_chunks |= ids.setdefault(canonical_url(url), own) != own
            is_chunk = texts.setdefault(url, one.text) != one.text or "start_index" in one.metadata
            self._gives_chunks |= bool(url and is_chunk)
        met, candidates = Counter[str](), []
        for one, url in zip(results, urls, strict=True):
            text, title = well_formed(one.text), one.metadata.get("title")
            title = well_formed(title) if isinstance(title, str) else ""
            is_page = url and not self._gives_chunks
            # Other metadata than the source may hold scores, which change with the query.
            name = str(one.id or digest(one.text, one.metadata.get("source")))
            name = canonical_url(url) if is_page else name
            met[name] += 1
            if met[name] > 1 and is_page:
                continue
            document = None if is_page else _document_named(one.metadata) or one.document
            passage = Passage(
                id=name if met[name] == 1 else f"{name}~{met[name]}",
                title=title,
                text=text,
                metadata=one.metadata,
                text_digest=_ANY_TEXT if is_page else digest(f"{title}\n{text}" if title else text),
                part=Part(document=document) if document else None,
                full_text=well_formed(one.full_text),
            )
            candidates.append(Candidate(passage, original=one.original))
        return candidates


def _url_of(found: Found) -> str:
    locations = () if found.id else locations_in(found.metadata)
    return next((one for one in locations if one[:4].lower() == "http" and "://" in one), "")


def _document_named(metadata: dict[str, Any]) -> str:
    """Loaders give each row of a table its file as the source, but a row is no piece of it."""
    if "row" in metadata or "seq_num" in metadata:
        return ""
    ids = [metadata[key] for key in _DOCUMENT_KEYS if isinstance(metadata.get(key), str | int)]
    source = metadata.get("source")
    return str(ids[0]) if ids else source if isinstance(source, str) and "." in source else ""
