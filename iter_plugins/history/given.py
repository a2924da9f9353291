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
_OUR_LINE = re.compile(
    r"^(?:Leads:|Outline:|Already seen:|Results for "
    r"|\d+ cop(?:y|ies) folded|\((?:Page|This is|Cut|Comes) )",
    re.MULTILINE,
)
_MATCHES = re.compile(r"[\d,]+ match(?:es)?\b.*:\n")
_PLACE = re.compile(r"[(;] ?(source|section|page|line): ([^;]*?)(?=; |\)$)")


@dataclass(frozen=True)
class Given:
    passage: Passage
    """It may lack its text and its digest."""
    shown: str | None
    """None for a lead. Empty if it was given whole, and the run has not kept the text."""
    source: str = ""
    """Which retriever's, where that is known."""


def given_in(searches: Iterable[Search], visits: Iterable[Visit]) -> Iterator[Given]:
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
                [piece] = guessing.as_hits([name])
                yield Given(
                    replace(piece, title=visit.title, text_digest=digest), visit.text, visit.source
                )
        for name, (digest, text) in visit.excerpts.items():
            yield Given(
                Passage(id=name, title=visit.title, text="", text_digest=digest), text, visit.source
            )


def given_by(records: Sequence[Mapping[str, Any]], output: str) -> Iterator[Given]:
    """By one tool call. Records of release 0.2 do not say what was shown."""
    for record in records:
        searches = map(Search.from_record, record["searches"])
        found = list(given_in(searches, map(Visit.from_record, record["visits"])))
        read = (
            {one.passage.id: one.shown for one in _read_from(output)}
            if any(one.shown == "" for one in found)
            else {}
        )
        for one in found:
            yield Given(
                one.passage,
                one.shown or read.get(one.passage.id, one.shown),
                record.get("source", ""),
            )
    yield from () if records else _read_from(output)


def _read_from(output: str) -> Iterator[Given]:
    """The text of one of our tools, as LlamaIndex's memory keeps it."""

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
