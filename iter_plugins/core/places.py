"""Where a passage is from, as tools, citations and footnotes all name it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from iter_plugins.core.filters import Scalar, values_of
from iter_plugins.core.passages import LOCATION_FIELDS, Passage, json_safe

USUALLY_CITED = ("source", "section", "page", "line")
"""The fields that a citation names unless the developer chooses others."""
NODE_KEY = "_llama_index"
"""The metadata field that keeps what a LlamaIndex node has beyond its text and metadata."""
PDF_LOADER_KEYS = ("total_pages", "page_label")
"""LangChain's PDF loaders write these beside a `page` that they count from 0."""

_USUAL_KEYS = {
    # No filter of a developer's can name a field that starts with a dollar sign.
    "id": ("$id", "$document"),
    "title": ("$title",),
    "source": ("source", *LOCATION_FIELDS[:-1], "file_name", "filename", "file_path"),
    "section": ("section", "header_path", "heading"),
    "page": ("page_number", "page", "page_label"),
}


def keys_of(field: str) -> Sequence[str]:
    """Return the metadata keys under which we, or common loaders, store a field such as "page"."""
    return _USUAL_KEYS.get(field, (field,))


def fields_of(passage: Passage) -> Mapping[str, Any]:
    """Return the passage's metadata, together with its "$id", "$document" and "$title"."""
    own = {"$id": passage.id, "$document": passage.document_id, "$title": passage.title}
    return passage.metadata | own


def hidden_keys(passage: Passage) -> Sequence[str]:
    """Return the metadata keys that a LlamaIndex node hides from its model."""
    original = getattr(passage, "original", None)
    node = getattr(original, "node", original)
    if excluded := getattr(node, "excluded_llm_metadata_keys", None):
        return list(excluded)
    stored = passage.metadata.get(NODE_KEY)
    return stored.get("hidden", ()) if isinstance(stored, dict) else ()


def values_in(passage: Passage, field: str) -> list[Scalar]:
    """Return the field's values that a model may see, from the first of its keys that has any.

    A page is counted from 1, whatever its loader stored.
    """
    if field == "page" and (page := _page_of(passage)) is not None:
        return [page]
    fields = fields_of(passage)
    hidden = hidden_keys(passage)
    for key in keys_of(field):
        values = [value for value in values_of(fields, key) if value != ""]
        if values and key not in hidden:
            return values
    return []


def citation(passage: Passage, fields: Sequence[str] | None = None) -> dict[str, Any]:
    """Return those of the fields that the passage has: by default source, section, page, line.

    Hidden fields are left out, and pages count from 1. The source ends in the passage's anchor, and
    by default is a URL if there is one.
    """
    if not passage.metadata:
        return {}
    found = {}
    for name in USUALLY_CITED if fields is None else fields:
        # Unless the developer has asked for `source` itself, a URL makes the better citation.
        first_keys = LOCATION_FIELDS if fields is None and name == "source" else (name,)
        value = _page_of(passage) if name == "page" else _value_of(passage, name, first_keys)
        if value not in (None, "", "/"):
            found[name] = json_safe(value)
    anchor = passage.metadata.get("anchor")
    if "source" in found and isinstance(anchor, str):
        found["source"] = f"{found['source']}#{anchor}"
    return found


def place_of(passage: Passage) -> dict[str, Any]:
    """Return the metadata that gives the same `citation`, to keep in case the index changes."""
    names = [name for name in (*LOCATION_FIELDS, "anchor") if name in passage.metadata]
    return citation(passage) | {name: json_safe(passage.metadata[name]) for name in names}


def _value_of(passage: Passage, name: str, first_keys: Sequence[str]) -> Any:
    """Return a field's value that is not hidden, trying `first_keys` before its usual keys.

    Failing those, a section is joined from "Header" keys, and a dotted name from nested values.
    """
    metadata = passage.metadata
    hidden = hidden_keys(passage)
    for key in (*first_keys, *keys_of(name)):
        if key not in hidden and metadata.get(key) is not None:
            return metadata[key]
    if name == "section":  # as LangChain's MarkdownHeaderTextSplitter writes it
        return " > ".join(str(metadata[key]) for key in metadata if str(key).startswith("Header "))
    return ", ".join(map(str, values_in(passage, name))) if "." in name else None


def _page_of(passage: Passage) -> Any:
    """Return the page, or its label, or None. One that a loader counted from 0 is raised by 1."""
    metadata = passage.metadata
    page = _value_of(passage, "page", ())
    is_from_loader = any(key in metadata for key in PDF_LOADER_KEYS)
    if type(page) is int and "page_number" not in metadata and (is_from_loader or page == 0):
        return page + 1 if "page" in metadata else page
    return page
