"""How every tool writes a passage: its heading, where it is from, and its text.

Documents' text must not pass for one of our headings or notes, so `_NOTE` knows how each starts.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

from iter_plugins.core.passages import Hit, Passage, json_safe
from iter_plugins.core.places import citation, hidden_keys
from iter_plugins.history.records import Search
from iter_plugins.text.markup import plain


def heading(passage: Passage, cited: Mapping[str, Any], title: str | None = None) -> str:
    title = title_of(passage) if title is None else title
    return " ".join(filter(None, [f"[docid: {shown_id(passage.id)}]", title, in_brackets(cited)]))


def title_of(passage: Passage) -> str:
    name = PurePosixPath(passage.document_id).stem.replace("_", " ")
    is_told = (
        passage.title == passage.document_id
        if passage.is_code
        else (passage.title == name and "page" in passage.metadata)
    )
    return "" if is_told or "title" in hidden_keys(passage) else one_line(passage.title)


def in_brackets(cited: Mapping[str, Any]) -> str:
    fields = "; ".join(
        f"{name}: {one_line(value, 2_000 if name == 'source' else 300)}"
        for name, value in cited.items()
    )
    return f"({fields})" if fields else ""


def untold(passage: Passage, cited: Mapping[str, Any], text: str = "") -> dict[str, Any]:
    """The fields that the id, the title or the start of the text do not give anyway."""

    def is_told(name: str, value: Any) -> bool:
        if name == "source":
            return bool(passage.id.partition("#")[0] == value)
        if not isinstance(value, str) or len(value) < 4:
            return False
        return (
            value == passage.title.lstrip("#")
            or text.startswith(f"{value}:")
            or f"by {value}" in text
        )

    return {name: value for name, value in cited.items() if not is_told(name, value)}


class Entries:
    """Passages as the lines of a list under one title. Each shows only the fields that changed."""

    def __init__(self, fields: Sequence[str] | None) -> None:
        self._fields, self._above = fields, dict[str, Any]()

    def line(self, passage: Passage, text: str) -> str:
        cited = untold(passage, all_cited := citation(passage, self._fields), text)
        for name in ("section", "line") if passage.part else ("section",):
            cited.pop(name, None)  # a piece holds several
        for name, value in cited.items():
            if isinstance(value, str) and _TIME.match(value):
                cited[name] = value[:10]
        # A field that is left out is as above, so a line that lacks one starts anew.
        above = self._above if self._above.keys() <= all_cited.keys() else {}
        changed = {name: value for name, value in cited.items() if above.get(name) != value}
        self._above = cited
        told = in_brackets(changed).replace("(date: ", "(").replace("; date: ", "; ")
        return f"- {shown_id(passage.id)} {told}".rstrip() + (
            f":{text}" if text.startswith("\n") else f": {text}"
        )


def entry(passage: Passage, *names: str) -> str:
    """A line of a list."""
    label = " > ".join(one_line(name, 100) for name in names if name)
    return f"- {shown_id(passage.id)}: {label or opening_words(passage)}"


def without_repeated_header(text: str, passage: Passage, shown: dict[str, str]) -> str:
    """A table's header is left out where it is the last that the reply has shown, for that file.

    `shown` keeps that header, by document.
    """
    headers = {rule.strip() for rule in _HEADER_LINE.findall(passage.text)}
    lines = []
    for line in text.split("\n"):
        is_header = any(line.split() == header.split() for header in headers)
        if not (is_header and shown.get(passage.document_id) == line.strip()):
            lines.append(line)
        if is_header:
            shown.clear()
            shown[passage.document_id] = line.strip()
    return "\n".join(lines)


def section_of(passage: Passage) -> str:
    return str(citation(passage, ["section"]).get("section", "")).rpartition(" > ")[2]


def opening_words(passage: Passage) -> str:
    return one_line(plain(passage.text[:400]), 70)


_HEADER_LINE = re.compile(r"^(.*\|.*)\n *\|? *:?-+:? *\|", re.MULTILINE)
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]")


_INVISIBLE = dict.fromkeys([0xAD, *range(0x200B, 0x2010), *range(0x2060, 0x2065), 0xFEFF])
_HEADING = re.compile(r"\[(?=\s*docid\s*:)", re.IGNORECASE)
_NOTE = re.compile(
    r"\W*(?:(?:no )?(?:new )?results for|no (?:new )?results\.|already seen|leads[,:]"
    r"|no passage holds|only the best \d"
    r"|\d+ (?:near-)?cop(?:y|ies) |page \d+ of|this is part of"
    r"|error:|outline:|comes (?:before|after) this|(?:no room|\d[\d,]* more)\b.*(?:offset|ask))",
    re.IGNORECASE,
)
_HANDLE = re.compile(r"(?<=handle)\s*:(?=\s*[\w-]{16})", re.IGNORECASE)


def defused(text: str) -> str:
    """Lines that start like a note of ours are marked as quoted."""
    lines = []
    for line in text.splitlines():
        seen = line if line.isascii() else unicodedata.normalize("NFKC", line).translate(_INVISIBLE)
        if _HEADING.search(seen):
            line = seen = _HEADING.sub("(", seen)
        if _HANDLE.search(seen):
            line = _HANDLE.sub(" (quoted)", seen)
        lines.append(f"> {line}" if _NOTE.match(seen) else line)
    return "\n".join(lines)


def one_line(value: object, most: int = 200) -> str:
    return defused(around(" ".join(str(value)[: 4 * most + _LONGEST_WORD].split()), 0, 0, most))


_LONGEST_WORD = 2_000
_WORD_END = re.compile(r"[!-~]*(?: [$€£]?\d[!-~]*)?")


def around(text: str, start: int, end: int, width: int) -> str:
    """About so many characters with this stretch in them. No link, code or number is cut."""
    first = max(0, min(start - max(width - (end - start), 0) // 3, len(text) - width))
    last = first + width
    before = text[max(0, first - _LONGEST_WORD) : first]
    first -= len(before) - len(before.rstrip(_PRINTABLE))
    last = _WORD_END.match(text, min(last, len(text)), last + _LONGEST_WORD).end()  # type: ignore[union-attr]
    return "... " * bool(first) + text[first:last].strip() + " ..." * (last < len(text))


_PRINTABLE = "".join(map(chr, range(33, 127)))


def shown_id(passage_id: str) -> str:
    """An id that could break a line or end a heading is percent-encoded."""
    is_odd = _HEADING.search(passage_id) or passage_id.splitlines() != [passage_id]
    return (
        re.sub(r"[%\[\]]|[^\S ]|[\x1c-\x1e]", lambda m: quote(m[0]), passage_id)
        if is_odd
        else passage_id
    )


def spans_of(snippet: str, text: str) -> list[list[int]]:
    """Where the stretches between a snippet's gaps and line breaks are in the passage."""
    spans, at = [], 0
    for part in filter(None, map(str.strip, re.split(r"\.\.\.|\n", snippet))):
        start = text.find(part, at)
        if start >= 0 and text.find(part.split()[0], at) == start:
            spans.append([start, at := start + len(part)])
        elif found := re.compile(r"\s*".join(map(re.escape, part.split()))).search(text, at):
            spans.append([found.start(), at := found.end()])
    return spans


def artifact(searches: Sequence[Search], fields: Sequence[str] | None) -> dict[str, Any]:
    def cited(hit: Hit) -> dict[str, Any]:
        where = citation(hit, fields)
        return {"id": hit.id, "title": hit.title, "score": hit.score, "citation": where}

    hits = [
        cited(hit)
        | {
            "metadata": json_safe(hit.metadata),
            "snippet": shown.text,
            "spans": spans_of(shown.text, hit.text),
        }
        for one in searches
        for hit, shown in zip(one.hits, one.snippets, strict=True)
    ]
    return {"hits": hits, "leads": [cited(lead) for one in searches for lead in one.leads]}
