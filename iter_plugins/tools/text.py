"""How every tool writes a passage: its heading, where it is from, and its text.

Documents' text must not pass for one of our headings or notes, so `_NOTE` knows how each starts.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from iter_plugins.core.passages import LOCATION_FIELDS, Passage, json_safe
from iter_plugins.text.markup import plain


def heading(passage: Passage, cited: Mapping[str, Any]) -> str:
    """A source that the id already gives is not repeated."""
    fields = [
        f"{name}: {one_line(value, 300)}"
        for name, value in cited.items()
        if name != "source" or passage.id.partition("#")[0] != value
    ]
    parts = [one_line(passage.title), f"({'; '.join(fields)})" if fields else ""]
    return " ".join([f"[docid: {shown_id(passage.id)}]", *filter(None, parts)])


def entry(passage: Passage, *names: str) -> str:
    """A line of a list."""
    label = " > ".join(one_line(name, 80) for name in names if name)
    return f"- {shown_id(passage.id)}: {label or opening_words(passage)}"


def section_of(passage: Passage) -> str:
    return str(citation(passage, ["section"]).get("section", "")).rpartition(" > ")[2]


def opening_words(passage: Passage) -> str:
    return one_line(plain(passage.text[:400]), 70)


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


_INVISIBLE = dict.fromkeys([0xAD, *range(0x200B, 0x2010), *range(0x2060, 0x2065), 0xFEFF])
_HEADING = re.compile(r"\[(?=\s*docid\s*:)", re.IGNORECASE)
_NOTE = re.compile(
    r"\W*(?:(?:no )?(?:new )?results for|already seen|leads,|nothing matches|no passage holds"
    r"|\d+ (?:near-)?cop(?:y|ies) |page \d+ of|this is part of|comes (?:before|after) this|error:)",
    re.IGNORECASE,
)


def defused(text: str) -> str:
    """Lines that start like a note of ours are marked as quoted."""
    lines = []
    for line in text.splitlines():
        seen = line if line.isascii() else unicodedata.normalize("NFKC", line).translate(_INVISIBLE)
        if _HEADING.search(seen):
            line = _HEADING.sub("(", seen)
        lines.append(f"> {line}" if _NOTE.match(seen) else line)
    return "\n".join(lines)


def one_line(value: object, most: int = 200) -> str:
    text = " ".join(str(value)[: 4 * most].split())
    return defused(text if len(text) <= most else f"{text[:most]}...")


def shown_id(passage_id: str) -> str:
    return _HEADING.sub("(", " ".join(passage_id.splitlines()))
