"""What a model was shown of each passage: by a run, or by our tools' records or text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from iter_plugins.core.passages import Passage
from iter_plugins.history import guessing
from iter_plugins.history.records import Search, Visit

_ENTRY = re.compile(r"^- (\S.{0,3999}?)(?: \([^\n]*?\))?: (.*(?:\n  .*)*)", re.MULTILINE)
"""Matches an entry of a tool's list, such as "- id (place): text"."""
_OUR_LINE = re.compile(
    r"^(?:Leads:|Outline:|Already seen:|Results for "
    r"|\d+ cop(?:y|ies) folded|\((?:Page|This is|Cut|Comes) )",
    re.MULTILINE,
)
"""Matches a line that our tools write after a passage's text."""
_MATCHES = re.compile(r"[\d,]+ match(?:es)?\b.*:\n")
"""Matches the first line of the output of `find`."""
_PLACE = re.compile(r"[(;] ?(source|section|page|line): ([^;]*?)(?=; |\)$)")
"""Matches a field of the place in a passage's heading, such as "(page: 3)"."""


@dataclass(frozen=True)
class Given:
    """A passage that a model was shown or told of, and so may cite."""

    passage: Passage
    """It may lack its text and its digest."""
    shown: str | None
    """The text that was shown. None for a lead, and empty if the run has not kept the text."""
    source: str = ""
    """The name of the source that it came from, where that is known."""


def given_in(searches: Iterable[Search], visits: Iterable[Visit]) -> Iterator[Given]:
    """Yield each search's hits, leads and copies, and each visit with the passages in its text."""
    for search in searches:
        snippets = [] if search.is_whole else search.snippets
        for at, hit in enumerate(search.hits):
            yield Given(hit, snippets[at].text if snippets else hit.text, search.source)
        for lead in (*search.leads, *search.copies):
            yield Given(lead, search.excerpts.get(lead.id), search.source)
    for visit in visits:
        yield Given(replace(visit, text=""), visit.text, visit.source)
        for name, digest in visit.covers:
            if name != visit.id and name not in visit.excerpts:
                [hit] = guessing.as_hits([name])
                chunk = replace(hit, title=visit.title, text_digest=digest)
                yield Given(chunk, visit.text, visit.source)
        for name, (digest, text) in visit.excerpts.items():
            message = Passage(id=name, title=visit.title, text="", text_digest=digest)
            yield Given(message, text, visit.source)


def given_by(records: Sequence[Mapping[str, Any]], output: str) -> Iterator[Given]:
    """Yield what one tool call showed, from its records or else from its output.

    Records of release 0.2 lack the text that was shown, which is then read from the output.
    """
    if not records:
        yield from _read_from(output)
    for record in records:
        searches = map(Search.from_record, record["searches"])
        given = list(given_in(searches, map(Visit.from_record, record["visits"])))
        in_output: dict[str, str | None] = {}
        if any(item.shown == "" for item in given):
            in_output = {item.passage.id: item.shown for item in _read_from(output)}
        for item in given:
            shown = item.shown or in_output.get(item.passage.id, item.shown)
            yield Given(item.passage, shown, record.get("source", ""))


def _read_from(output: str) -> Iterator[Given]:
    """Yield the passages in the text of one of our tools, as LlamaIndex's memory keeps it."""

    def entries(text: str, are_shown: bool) -> Iterator[Given]:
        for name, line in _ENTRY.findall(text):
            yield Given(guessing.as_hits([name])[0], line if are_shown else None)

    if _MATCHES.match(output):
        yield from entries(output, are_shown=True)
    for hit, heading, page in guessing.blocks_in(output):
        text, *lists = _OUR_LINE.split(page, 1)
        if any(name == hit.id for name, _ in _ENTRY.findall(text)):  # a thread
            yield from entries(text, are_shown=True)
        else:
            place = {
                name: int(value) if value.isdecimal() else value
                for name, value in _PLACE.findall(heading)
            }
            title = re.sub(r" ?\((?:as above\)|\w+: .*)", "", heading)
            yield Given(replace(hit, title=title, metadata=place), text.strip())
        yield from entries("".join(lists), are_shown=False)
