"""Where a hit is from, read from our metadata or from the keys that loaders usually write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from iter_plugins.core.passages import LOCATION_FIELDS, Passage, json_safe

_USUAL_KEYS = {
    "source": (*LOCATION_FIELDS, "file_name", "filename", "file_path"),
    "section": ("section", "header_path", "heading"),
    # LangChain's PDF loaders count `page` from 0, and give the printed number as the label.
    "page": ("page_label", "page_number", "page"),
}


def citation(passage: Passage, fields: Sequence[str] | None = None) -> dict[str, Any]:
    """The chosen fields that the passage has. By default its source, section and page."""
    metadata, found = passage.metadata, {}
    for name in (_USUAL_KEYS if fields is None else fields) if metadata else ():
        for key in (*(() if fields is None else (name,)), *_USUAL_KEYS.get(name, ())):
            if (value := metadata.get(key)) is not None:
                break
        if name == "section" and value is None:
            value = " > ".join(str(metadata[k]) for k in metadata if str(k)[:7] == "Header ")
        if value not in (None, "", "/"):
            found[name] = json_safe(value)
    if "source" in found and isinstance(anchor := metadata.get("anchor"), str):
        found["source"] = f"{found['source']}#{anchor}"
    return found
