"""Telling a wrapped source's results apart, with or without ids."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from iter_plugins.core.passages import Part, Passage, digest, locations_in, well_formed
from iter_plugins.sources.base import Candidate
from iter_plugins.text.urls import canonical_url

_DOCUMENT_KEYS = ("document_id", "doc_id", "parent_id", "url", "file_path", "file_name")
"""The metadata keys that may name a chunk's document, in order of preference."""
_ANY_TEXT = "page"
"""In place of a digest: a search engine quotes other lines of one page for each query."""


class Found(NamedTuple):
    """One result of the user's object."""

    id: str | None
    text: str
    metadata: dict[str, Any]
    original: Any
    document: str | None = None
    """The id of the document that it is a chunk of, if the framework gives one."""
    full_text: str = ""
    """The whole page, if `text` is an excerpt and the source gave both."""
    item: Any = None
    """As it stood in the list of results, which may be a pair with its score."""


class Identifier:
    """Gives a source's results ids that stay the same from one search to the next."""

    def __init__(self) -> None:
        self._gives_chunks = False

    def candidates(self, results: Sequence[Found], *, by_url: bool) -> list[Candidate]:
        """Return the results as candidates with distinct ids. A repeated id gets `~2` and so on.

        With `by_url`, only a page's first result is kept, until the source once shows that it has
        chunks.
        """
        urls = [_url_of(found) if by_url else "" for found in results]
        if _has_chunks(results, urls):
            self._gives_chunks = True
        occurrences: Counter[str] = Counter()
        candidates = []
        for found, url in zip(results, urls, strict=True):
            is_page = bool(url) and not self._gives_chunks
            if is_page:
                name = canonical_url(url)
            else:
                # Other metadata than the source may hold scores, which change with the query.
                name = str(found.id or digest(found.text, found.metadata.get("source")))
            occurrences[name] += 1
            if occurrences[name] > 1:
                if is_page:
                    continue
                name = f"{name}~{occurrences[name]}"
            passage = _passage_of(found, name, is_page=is_page)
            candidates.append(Candidate(passage, original=found.original))
        return candidates


def _has_chunks(results: Sequence[Found], urls: Sequence[str]) -> bool:
    """Return whether results of one URL differ in id or text, or one has an offset in its page."""
    texts: dict[str, str] = {}
    ids: dict[str, str] = {}
    for found, url in zip(results, urls, strict=True):
        if not url:
            continue
        if "id" in found.metadata:
            own_id = str(found.metadata["id"])
            if "://" not in own_id and ids.setdefault(canonical_url(url), own_id) != own_id:
                return True
        if texts.setdefault(url, found.text) != found.text or "start_index" in found.metadata:
            return True
    return False


def _passage_of(found: Found, passage_id: str, *, is_page: bool) -> Passage:
    """Return a result as a passage. A page is the same passage whichever lines are quoted."""
    text = well_formed(found.text)
    title = found.metadata.get("title")
    title = well_formed(title) if isinstance(title, str) else ""
    if is_page:
        document = None
        text_digest = _ANY_TEXT
    else:
        document = _document_named(found.metadata) or found.document
        text_digest = digest(f"{title}\n{text}" if title else text)
    return Passage(
        id=passage_id,
        title=title,
        text=text,
        metadata=found.metadata,
        text_digest=text_digest,
        part=Part(document=document) if document else None,
        full_text=well_formed(found.full_text),
    )


def _url_of(found: Found) -> str:
    """Return the web address of a result that has no id, and otherwise an empty string."""
    if found.id:
        return ""
    for location in locations_in(found.metadata):
        if location[:4].lower() == "http" and "://" in location:
            return location
    return ""


def _document_named(metadata: dict[str, Any]) -> str:
    """Return the document that the metadata names as the result's own, or an empty string."""
    # Loaders give each row of a table its file as the source, but a row is no chunk of it.
    if "row" in metadata or "seq_num" in metadata:
        return ""
    for key in _DOCUMENT_KEYS:
        if isinstance(metadata.get(key), str | int):
            return str(metadata[key])
    source = metadata.get("source")
    return source if isinstance(source, str) and "." in source else ""
