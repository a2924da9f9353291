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

_LONGEST_WORD = 2_000
"""The most characters by which a cut moves to keep a word or a link whole."""
_WORD_END = re.compile(r"[!-~]*(?: [$€£]?\d[!-~]*)?")
_PRINTABLE = "".join(map(chr, range(33, 127)))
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
"""How each of the tools' notes starts."""
_HANDLE = re.compile(r"(?<=handle)\s*:(?=\s*[\w-]{16})", re.IGNORECASE)


def heading(passage: Passage, cited: Mapping[str, Any], title: str | None = None) -> str:
    """Return the line above a passage: its id, its title (or `title`) and the cited fields."""
    title = title_of(passage) if title is None else title
    return " ".join(filter(None, [f"[docid: {shown_id(passage.id)}]", title, in_brackets(cited)]))


def title_of(passage: Passage) -> str:
    """Return the title to show, which is empty if the id says the same or the title is hidden."""
    if passage.is_code:
        is_told = passage.title == passage.document_id
    else:
        file_name = PurePosixPath(passage.document_id).stem.replace("_", " ")
        is_told = passage.title == file_name and "page" in passage.metadata
    return "" if is_told or "title" in hidden_keys(passage) else one_line(passage.title)


def in_brackets(cited: Mapping[str, Any]) -> str:
    """Return the fields as "(name: value; name: value)", or "" if there are none."""
    fields = "; ".join(
        f"{name}: {one_line(value, 2_000 if name == 'source' else 300)}"
        for name, value in cited.items()
    )
    return f"({fields})" if fields else ""


def untold(passage: Passage, cited: Mapping[str, Any], text: str = "") -> dict[str, Any]:
    """Return the cited fields that the id, the title or the shown text do not give anyway."""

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
        self._fields = fields
        self._above: dict[str, Any] = {}

    def line(self, passage: Passage, text: str) -> str:
        """Return the list's next line: the passage's id, the fields that changed, and the text.

        Its fields are remembered, to compare the next line's with. Times are cut to their dates.
        """
        all_cited = citation(passage, self._fields)
        cited = untold(passage, all_cited, text)
        # A piece holds several sections and lines.
        cited.pop("section", None)
        if passage.part:
            cited.pop("line", None)
        for name, value in cited.items():
            if isinstance(value, str) and _TIME.match(value):
                cited[name] = value[:10]
        # A field that is left out is as above, so a line that lacks one starts anew.
        above = self._above if self._above.keys() <= all_cited.keys() else {}
        changed = {name: value for name, value in cited.items() if above.get(name) != value}
        self._above = cited
        told = in_brackets(changed).replace("(date: ", "(").replace("; date: ", "; ")
        label = f"- {shown_id(passage.id)} {told}".rstrip()
        return f"{label}:{text}" if text.startswith("\n") else f"{label}: {text}"


def entry(passage: Passage, *names: str) -> str:
    """Return a line of a list: the passage's id with the names, or else with its first words."""
    label = " > ".join(one_line(name, 100) for name in names if name)
    return f"- {shown_id(passage.id)}: {label or opening_words(passage)}"


def without_repeated_header(text: str, passage: Passage, shown: dict[str, str]) -> str:
    """Return the text without a table header that the reply has just shown for this document.

    `shown` holds only the last header that was shown, by its document's id, and is changed here.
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
    """Return the name of the innermost section that the passage is in, or ""."""
    return str(citation(passage, ["section"]).get("section", "")).rpartition(" > ")[2]


def opening_words(passage: Passage) -> str:
    """Return the passage's first words on one line, without Markdown."""
    return one_line(plain(passage.text[:400]), 70)


def defused(text: str) -> str:
    """Return a document's text with nothing in it that passes for our heading, note or handle."""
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
    """Return the value as defused text on one line, cut at about `most` characters."""
    text = " ".join(str(value)[: 4 * most + _LONGEST_WORD].split())
    return defused(around(text, 0, 0, most))


def around(text: str, start: int, end: int, width: int) -> str:
    """Return about `width` characters of the text around the stretch from `start` to `end`.

    Cuts are marked with "...", and fall within no link, code or number.
    """
    spare = max(width - (end - start), 0)
    first = max(0, min(start - spare // 3, len(text) - width))
    last = first + width
    before = text[max(0, first - _LONGEST_WORD) : first]
    first -= len(before) - len(before.rstrip(_PRINTABLE))
    last = _WORD_END.match(text, min(last, len(text)), last + _LONGEST_WORD).end()  # type: ignore[union-attr]
    opening = "... " if first else ""
    closing = " ..." if last < len(text) else ""
    return opening + text[first:last].strip() + closing


def shown_id(passage_id: str) -> str:
    """Return the id as replies show it: percent-encoded if it could break a line or a heading."""
    is_odd = _HEADING.search(passage_id) or passage_id.splitlines() != [passage_id]
    if not is_odd:
        return passage_id
    return re.sub(r"[%\[\]]|[^\S ]|[\x1c-\x1e]", lambda match: quote(match[0]), passage_id)


def spans_of(snippet: str, text: str) -> list[list[int]]:
    """Return the start and end in `text` of each stretch between a snippet's gaps and breaks.

    A stretch that is not found in `text` is left out.
    """
    spans = []
    at = 0
    for part in filter(None, map(str.strip, re.split(r"\.\.\.|\n", snippet))):
        words = part.split()
        start = text.find(part, at)
        if start >= 0 and text.find(words[0], at) == start:
            at = start + len(part)
            spans.append([start, at])
        elif found := re.compile(r"\s*".join(map(re.escape, words))).search(text, at):
            at = found.end()
            spans.append([found.start(), at])
    return spans


def artifact(searches: Sequence[Search], fields: Sequence[str] | None) -> dict[str, Any]:
    """Return the searches' hits and leads as plain JSON for the application, with citations.

    Hits also have their snippets, and all of their metadata whatever `fields` says.
    """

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
        for search in searches
        for hit, shown in zip(search.hits, search.snippets, strict=True)
    ]
    leads = [cited(lead) for search in searches for lead in search.leads]
    return {"hits": hits, "leads": leads}
