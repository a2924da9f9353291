"""Listing and summarising what an index holds, and checking what may be deleted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import FilterSpec, all_of
from iter_plugins.core.passages import DOCUMENT_KEY, START_KEY
from iter_plugins.index.backend import Backend, Records
from iter_plugins.index.identity import lying_under
from iter_plugins.ingest.records import as_skipped

_TYPICAL_VALUES = 5
"""How many of a field's commonest values a summary shows."""
_BOOKKEEPING = (DOCUMENT_KEY, START_KEY, "line", "links", "anchor")
"""Metadata fields that the library adds for its own use, which a summary leaves out."""


class Listed(TypedDict):
    """A document or record, as `Index.ls` lists it."""

    id: str
    """The id under which it is stored."""
    title: str
    """The title of its first listed passage."""
    passages: int
    """How many of its passages were selected."""
    characters: int
    """The length of those passages' texts together."""
    file: str | None
    """The file that it was read from. None if it came from `Index.add`."""


def documents(
    backend: Backend, ids: Sequence[str] | None, path: Path | None, rule: FilterSpec
) -> list[Listed]:
    """Return the documents and records that meet every given condition, sorted by id.

    The counts cover only those of their passages that meet the conditions.
    """
    is_under = lying_under([path] if path else [])
    within = [
        passage
        for passage in backend.listing(all_of(rule))
        if path is None or (passage.origin and is_under(passage.origin))
    ]
    if ids is not None:
        wanted = set(ids)
        if all_of(rule) is not None or path is not None:
            with backend.snapshot() as records:
                wanted |= _stored_as(records, wanted, {passage.document for passage in within})
        within = [
            passage for passage in within if passage.id in wanted or passage.document in wanted
        ]
    found: dict[str, Listed] = {}
    for _, _, document, origin, title, size in within:
        empty = Listed(id=document, title=title, passages=0, characters=0, file=origin)
        listed = found.setdefault(document, empty)
        listed["passages"] += 1
        listed["characters"] += size
    return [found[name] for name in sorted(found)]


def _stored_as(records: Records, ids: set[str], within: set[str]) -> set[str]:
    """Return the stored ids, such as `1~b`, of the renamed records that came with these ids.

    Only records in `within` count, and an id that is itself in `within` is not looked up. Raise
    InputError if an id may mean several records.
    """
    found: dict[str, str] = {}
    for stored, given in records.given_ids().items():
        is_meant = given in ids and given not in within and stored in within
        if is_meant and found.setdefault(given, stored) != stored:
            raise InputError(
                f"The id {given!r} may mean {found[given]!r} or {stored!r}. Give one of those."
            )
    return set(found.values())


def check_no_pieces(records: Records, ids: Sequence[str]) -> None:
    """Raise InputError if the ids name only some of a document's pieces.

    A document that lacks one of its pieces could no longer be read.
    """
    wanted = set(ids)
    entries = records.entries_of([name for name in ids if "#" in name]).values()
    counts = Counter(entry.owner for entry in entries if entry.owner not in wanted)
    for document, count in counts.items():
        check_whole(
            records, [Listed(id=document, title="", passages=count, characters=0, file=None)]
        )


def check_whole(records: Records, listed: Sequence[Listed]) -> None:
    """Raise InputError if a document is listed with only some of its pieces."""
    for document in listed:
        count = records.piece_count(document["id"])
        if document["passages"] < count:
            raise InputError(
                f"Only {document['passages']} of the {count} pieces of {document['id']!r} are "
                "chosen, and a document goes whole or not at all. Nothing was deleted. Give its id."
            )


def summary(backend: Backend) -> dict[str, Any]:
    """Return the dictionary that `Index.info` describes."""
    with backend.snapshot() as records:
        settings = records.settings()
        notes = records.notes()
        names = records.field_names()
        count = records.count()
        unencoded = records.unencoded_count()
    shown = [name for name in names if name not in _BOOKKEEPING and not name.startswith("_")]

    listed = documents(backend, None, None, None)
    return {
        **{name: settings.get(name) for name in ("model", "revision", "dimension", "tenant_field")},
        "language": backend.analyzer.language,
        "passages": count,
        "encoded": count - unencoded,
        "documents": len(listed),
        "files": len({document["file"] for document in listed} - {None}),
        "bytes": backend.size(),
        "fields": {name: _field_summary(backend, name) for name in shown},
        "skipped": list(map(vars, as_skipped(notes, is_partial=False))),
        "left_out": list(map(vars, as_skipped(notes, is_partial=True))),
    }


def _field_summary(backend: Backend, name: str) -> dict[str, Any]:
    """Return how many different values a field has, and the commonest of them."""
    tally = backend.tally(name, None)
    return {"values": len(tally), "typical": [value for value, _ in tally[:_TYPICAL_VALUES]]}
