"""What the search tool says. `quoting.py` must know how each of its notes starts."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from iter_plugins.core.passages import Hit, Passage
from iter_plugins.history.records import Snippet
from iter_plugins.search.pipeline import SearchResult
from iter_plugins.text.markup import plain
from iter_plugins.text.tokens import Tokens
from iter_plugins.tools.citations import citation
from iter_plugins.tools.quoting import defused, one_line, shown_id
from iter_plugins.tools.snippets import snippet

COPIES_NAMED = 5
_REMINDER_TOKENS = 28


def describe(query: str, result: SearchResult, hits: Sequence[str], document_name: str) -> str:
    """`hits` are the blocks that show each hit."""
    quoted = json.dumps(query, ensure_ascii=False)
    if hits:
        opening = [f"Results for {quoted}:"]
    elif result.already_seen or result.copies:
        opening = [f"No new results for {quoted}: you have seen its best matches. Try other words."]
    else:
        opening = [f"No results for {quoted}."]
    if result.is_weak:
        opening.append("Nothing matches well: the answer may not be here, or be in other words.")
    if result.lacking:
        opening.append(f"No passage holds: {one_line(', '.join(result.lacking), 400)}")
    copies = f"{len(result.copies)} {'copy' if len(result.copies) == 1 else 'copies'}"
    shown = {hit.document_id for hit in result.hits}
    lists = {
        f"Leads, readable with {document_name}:": [
            entry(lead, "(as above)" if lead.document_id in shown else lead.title, section_of(lead))
            for lead in result.leads
        ],
        f"{copies} of what you were given, folded:": [
            entry(copy, copy.title) for copy in result.copies[:COPIES_NAMED]
        ],
        f"Already seen, and still readable with {document_name}:": _seen_entries(result),
    }
    blocks = ["\n".join([title, *lines]) for title, lines in lists.items() if lines]
    return "\n\n".join(["\n".join(opening), *hits, *blocks])


def _seen_entries(result: SearchResult) -> list[str]:
    """One for each document. If the best match of all is here, it shows why, as it may not have."""
    documents = {hit.document_id: hit for hit in reversed(result.already_seen)}
    best_first = [hit for hit in result.already_seen if documents[hit.document_id] is hit]
    lines = [entry(hit, hit.title) for hit in best_first]
    if lines and result.focus.weights and all(h.score < best_first[0].score for h in result.hits):
        reminder = snippet(best_first[0], result.focus, _REMINDER_TOKENS).text
        lines[0] += f' ("{one_line(reminder)}")'
    return lines


def hit_block(hit: Hit, snippet: Snippet, fields: Sequence[str] | None) -> str:
    """Its heading, then the section that the snippet is from, then the snippet."""
    cited = citation(hit, fields)
    path = str(cited.pop("section", "")).split(" > ")
    if snippet.heading and snippet.heading not in path[-1] and snippet.heading not in hit.title:
        path = [snippet.heading]  # a later section of the same piece
    section = one_line(" > ".join(path[-2:]))
    separator = ":\n" if snippet.text.startswith("|") else ": "
    text = defused(section + separator + snippet.text if section else snippet.text)
    return f"{heading(hit, cited)}\n{text}".rstrip()


def paper_block(hit: Hit, tokens: Tokens, size: int) -> str:
    text = " ".join(hit.text[: size * 32].split())
    start = tokens.head(text, size)
    return f"{heading(hit, {})}\n{defused(start)}{' ...' if len(start) < len(text) else ''}"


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
