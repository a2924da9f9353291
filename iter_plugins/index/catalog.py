"""What an index holds, for the person who looks after it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import FilterSpec, all_of
from iter_plugins.core.passages import DOCUMENT_KEY, START_KEY
from iter_plugins.index.database import Database
from iter_plugins.index.rows import rows_matching
from iter_plugins.index.writer import lying_under
from iter_plugins.ingest.records import as_skipped

_TYPICAL = 5
_BOOKKEEPING = (DOCUMENT_KEY, START_KEY, "line", "links", "anchor")


class Listed(TypedDict):
    """A document or record."""

    id: str
    title: str
    passages: int
    characters: int
    file: str | None


def documents(
    database: Database, ids: Sequence[str] | None, path: Path | None, rule: FilterSpec
) -> list[Listed]:
    """With those of their passages that meet all that is given. A path may also be as in an id."""
    rows = None if all_of(rule) is None else set(rows_matching(database, all_of(rule)).tolist())
    is_under, wanted, found = lying_under([path or Path()]), set(ids or ()), dict[str, Listed]()
    for row, key, document, origin, title, size in database.listing():
        if (rows is not None and row not in rows) or (
            ids is not None and wanted.isdisjoint([key, document])
        ):
            continue
        if path is None or (
            origin and (is_under(origin) or f"{document}/".startswith(f"{path.as_posix()}/"))
        ):
            one = found.setdefault(
                document, Listed(id=document, title=title, passages=0, characters=0, file=origin)
            )
            one["passages"] += 1
            one["characters"] += size
    return [found[name] for name in sorted(found)]


def check_whole(database: Database, listed: Sequence[Listed]) -> None:
    for one in listed:
        if one["passages"] < (count := database.piece_count(one["id"])):
            raise InputError(
                f"Only {one['passages']} of the {count} pieces of {one['id']!r} are chosen, and a "
                "document goes whole or not at all. Nothing was deleted. Give its id."
            )


def summary(database: Database) -> dict[str, Any]:
    settings, rows, notes = database.settings(), database.all_rows(), database.notes()
    names = [
        name for name in database.field_names() if name not in _BOOKKEEPING and name[:1] != "_"
    ]
    tallies = ((name, database.tally(name, rows)) for name in names)
    listed = documents(database, None, None, None)
    return {
        **{name: settings.get(name) for name in ("model", "revision", "dimension", "tenant_field")},
        "language": database.analyzer().language,
        "passages": len(rows),
        "documents": len(listed),
        "files": len({one["file"] for one in listed} - {None}),
        "bytes": sum(
            one.stat().st_size for one in database.path.parent.rglob("*") if one.is_file()
        ),
        "fields": {
            name: {"values": len(tally), "typical": [value for value, _ in tally[:_TYPICAL]]}
            for name, tally in tallies
        },
        "skipped": list(map(vars, as_skipped(notes, is_partial=False))),
        "left_out": list(map(vars, as_skipped(notes, is_partial=True))),
    }
