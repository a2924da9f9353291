"""Whose passage is whose: what an import of files replaces, drops and renames.

That goes by where a passage came from, within one tenant, and never by its id alone. All of it is
decided before the first write, so a refusal leaves the index as it was.
"""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from iter_plugins.core.errors import InputError, MissingExtraError
from iter_plugins.core.filters import tenant_of
from iter_plugins.core.passages import digest
from iter_plugins.index.backend import Records
from iter_plugins.index.entries import Stored
from iter_plugins.ingest.files import FileReader
from iter_plugins.ingest.records import Heading, Note, StagedRecords
from iter_plugins.ingest.splitting import joined

_MANY_RECORDS = 10
"""If so many of a file's records would go, and most of them, it may be an export of increments."""
_TELLING_FILES = 3
"""Fewer like files, such as a licence, do not show that a folder with other changes has moved."""
_LIKE_A_PIECE = re.compile(r"(.+)#\d+", re.DOTALL)

RecordKey = tuple[str, str]
"""A staged record's origin and id."""


class Name(NamedTuple):
    given: str
    """A record's own id, or a document's path."""
    stored: str
    """The same, with its tenant or file behind it if another has that id."""


@dataclass
class ImportPlan:
    names: dict[RecordKey, Name | None] = field(default_factory=dict)
    """Where a record is not stored under its own id. None if a later file replaces it."""
    dropped: set[str] = field(default_factory=set)
    """The stored ids that go."""
    moved: dict[str, str] = field(default_factory=dict)
    """The new origin of each stored id whose folder has moved."""
    earlier: dict[str, list[Stored]] = field(default_factory=dict)
    """What each file that is read again gave before."""
    unchanged: int = 0
    """The number of passages of the files that need not be read."""
    gone: int = 0
    """How many stored files stay although they are no longer on disk."""
    notes: list[Note] = field(default_factory=list)

    def name_of(self, origin: str, own_id: str) -> Name | None:
        """None for a record that is not to be stored."""
        return self.names.get((origin, own_id), Name(own_id, own_id))


def lying_under(roots: Iterable[str | Path]) -> Callable[[str], bool]:
    """A test of whether an origin is at or below one of these places on disk."""
    folders = {os.path.realpath(root) for root in roots}

    @cache
    def is_under(origin: str) -> bool:
        paths = {Path(origin), Path(os.path.realpath(origin))}
        return any(str(place) in folders for path in paths for place in (path, *path.parents))

    return is_under


def tenant_ending(tenant: Sequence[str]) -> str:
    """What goes behind an id that another tenant has."""
    return f"~{'+'.join(tenant)}"


class _Holder(NamedTuple):
    """Who has an id."""

    origin: str | None
    """None for a record from `Index.add`."""
    is_other_tenant: bool = False
    is_piece: bool = False
    """The id is that of a document's piece, or the document's pieces would need others' ids."""


class ImportPlanner:
    """For one call of `add_files`, inside a transaction."""

    def __init__(
        self,
        records: Records,
        files: FileReader,
        staged: StagedRecords,
        roots: Sequence[Path],
        *,
        prune: bool,
        replace: bool,
    ) -> None:
        self._records = records
        self._files = files
        self._staged = staged
        self._roots = [root.resolve() for root in roots]
        self._named_roots = [root.absolute() for root in roots]
        self._prune = prune
        self._replace = replace
        self._tenant = tenant_of(files.reading.metadata, files.reading.tenant_field)
        self._plan = ImportPlan()
        self._headings: dict[str, dict[str, Heading]] = {origin: {} for origin in files.read}
        for heading in staged.headings():
            self._headings[heading.origin][heading.id] = heading
        is_split = files.reading.split is not False
        for file in (files.documents or {}).values():
            self._headings[file.origin][file.name] = Heading(
                file.origin, file.name, "path", is_split, ""
            )
        self._stored_files = records.files()
        self._taken: dict[str, RecordKey] = {}
        """The ids that this import has given out."""
        ids = (key for headings in self._headings.values() for key in headings)
        self._unsplittable = {found[1] for key in ids if (found := _LIKE_A_PIECE.fullmatch(key))}
        self._own_records = cache(self._read_own_records)

    def plan(self) -> ImportPlan:
        """Raises InputError if the import would lose what it was not asked to."""
        places = {origin: origin for origin in self._records.origins()}
        self._check_lost_tags()
        places |= self._moves(list(places)) | self._retargeted()
        read = {os.path.realpath(origin): origin for origin in self._files.read}
        earlier = defaultdict[str, list[Stored]](list)
        unread: dict[str, str] = {}
        for origin, place in places.items():
            if place != origin:
                self._plan.moved |= {record.id: place for record in self._own_records(origin)}
            if (same_file := read.get(os.path.realpath(place))) is not None:
                earlier[same_file] += self._own_records(origin)
            else:
                unread[origin] = place
        self._settle_unread(unread)
        unnamed = [
            heading for origin in self._headings for heading in self._read_again(origin, earlier)
        ]
        self._records.expect(heading.id for heading in unnamed)
        for heading in unnamed:
            self._name(heading)
        self._plan.dropped -= self._taken.keys()
        self._plan.earlier = dict(earlier)
        unchanged = map(self._own_records, self._files.unchanged)
        self._plan.unchanged = sum(record.passages for records in unchanged for record in records)
        return self._plan

    def _read_own_records(self, origin: str) -> list[Stored]:
        """What this tenant has from a file."""
        name = self._files.reading.tenant_field
        records = self._records.records_from(origin)
        return [record for record in records if tenant_of(record.metadata, name) == self._tenant]

    def _read_again(self, origin: str, earlier: dict[str, list[Stored]]) -> Iterator[Heading]:
        """Let a file's records keep their stored ids, and drop the rest. Yields the new ones."""
        stored = earlier.get(origin, [])
        self._check_tags(origin, stored)
        left = {record.id: record for record in stored}
        by_given_id = {record.given_id: record for record in stored}
        for heading in self._headings[origin].values():
            record = by_given_id.get(heading.id)
            if heading.named_by == "path":  # it may have been named from another folder
                record = next((one for one in stored if _ends_with(origin, one.given_id)), record)
            if record is None or self._pieces_would_clash(heading, record.id):
                yield heading
            else:
                del left[record.id]
                self._give(heading, Name(record.given_id, record.id))
        if not self._files.read[origin].is_whole:
            return  # a skipped line may be any of them
        self._plan.dropped.update(left)
        lost = sum(record.given_id not in self._staged for record in left.values())
        if lost >= _MANY_RECORDS and 2 * lost > len(stored) and not self._prune:
            raise InputError(
                f"{origin} now lacks {lost:,} of the {len(stored):,} records that it gave before. "
                "Nothing was changed. If they are to go, pass prune=True (--prune). If it holds "
                "only what is new, give each such file a name of its own."
            )

    def _settle_unread(self, places: dict[str, str]) -> None:
        """Drop or count the stored files under the roots that this import did not read."""
        is_ours = lying_under(self._roots)
        is_spared = lying_under(self._files.spared)
        unread = {
            origin: place
            for origin, place in places.items()
            if is_ours(place) and self._own_records(origin)
        }
        gone = {place for place in unread.values() if not os.path.lexists(place)}
        if not self._prune:
            self._plan.gone = sum(not is_spared(place) for place in gone)
            return
        for root in self._roots:
            self._check_is_there(root, unread.values(), gone)
        is_unmounted = lying_under(self._emptied_folders(gone))
        for origin, place in unread.items():
            if not (is_spared(place) or is_unmounted(place)):
                self._check_tags(origin, self._own_records(origin))
                self._plan.dropped.update(record.id for record in self._own_records(origin))

    def _check_is_there(self, root: Path, unread: Iterable[str], gone: set[str]) -> None:
        stored = set(filter(lying_under([root]), unread))
        has_text = any(
            self._headings[origin] for origin in filter(lying_under([root]), self._headings)
        )
        if stored and stored <= gone and not has_text:
            raise InputError(
                f"None of the {len(stored):,} files that were indexed from {root} is there, so its "
                "drive may not be mounted. Nothing was changed. To remove them all the same, use "
                "delete with that path."
            )

    def _emptied_folders(self, gone: set[str]) -> list[Path]:
        """Those that have lost several files and hold nothing now, like a bare mount point."""
        losses = defaultdict[Path, int](int)
        for place in gone:
            losses[next(filter(os.path.isdir, Path(place).parents))] += 1
        emptied = [folder for folder, count in losses.items() if count > 1 and _is_empty(folder)]
        cause = "It is suddenly empty, so its passages were kept. To prune them, remove the folder."
        self._plan.notes += [Note(str(folder), str(folder), cause, False) for folder in emptied]
        return emptied

    def _check_tags(self, origin: str, stored: Sequence[Stored]) -> None:
        if not self._replace and (name := self._other_tag(stored)) is not None:
            raise InputError(
                f"{origin} was indexed with another value of {name!r}. Nothing was changed. If "
                f"that names a tenant, tenant_field={name!r} (--tenant-field) keeps both. To "
                "change the value, pass replace=True (--replace)."
            )

    def _check_lost_tags(self) -> None:
        """A filter may rely on a field that `metadata=` gave a file earlier."""
        own_tenant = json.dumps(self._tenant)
        tags = self._files.reading.metadata
        read = {os.path.realpath(origin) for origin in self._files.read}
        with_own_copy = {file.origin for file in self._stored_files if file.tenant == own_tenant}
        for file in () if self._replace else self._stored_files:
            lacks_tenant = not self._tenant and file.origin not in with_own_copy
            lost = json.loads(file.tags).keys() - tags.keys()
            if (
                lost
                and (file.tenant == own_tenant or lacks_tenant)
                and os.path.realpath(file.origin) in read
            ):
                raise InputError(
                    f"{file.origin} was indexed with {min(lost)!r} in metadata= (--metadata). "
                    "Nothing was changed. Give that again or, to do without, pass replace=True "
                    "(--replace)."
                )

    def _retargeted(self) -> dict[str, str]:
        """The new place of each file that was named through a link which now leads elsewhere."""
        own_tenant = json.dumps(self._tenant)
        return {
            file.origin: os.path.realpath(file.path)
            for file in self._stored_files
            if file.tenant == own_tenant
            and any(map(Path(file.path).is_relative_to, self._named_roots))
            and os.path.realpath(file.path) != os.path.realpath(file.origin)
            and os.path.realpath(file.path) not in self._files.unchanged
        }

    def _other_tag(self, stored: Sequence[Stored]) -> str | None:
        """A field of `metadata=` in which stored records differ. It may name a tenant."""
        if self._files.reading.tenant_field:
            return None
        for name, value in self._files.reading.metadata.items():
            if any(record.metadata.get(name, value) != value for record in stored):
                return name
        return None

    def _moves(self, origins: Sequence[str]) -> dict[str, str]:
        """The new place of each stored file whose folder has moved to one of the roots."""
        known = set(origins)
        absent = defaultdict[str, list[str]](list)
        for origin in origins:
            if not os.path.exists(origin):  # noqa: PTH110
                absent[Path(origin).name].append(origin)
        moves: dict[str, str] = {}
        for root in dict.fromkeys(root if root.is_dir() else root.parent for root in self._roots):
            new = [Path(origin) for origin in self._headings if Path(origin).is_relative_to(root)]
            old_folders = {
                Path(old).parents[len(path.relative_to(root).parts) - 1]
                for path in new
                if str(path) not in known
                for old in absent[path.name]
                if _ends_with(old, path.relative_to(root).as_posix())
            }
            for folder in sorted(old_folders):
                stored = [one for one in origins if Path(one).is_relative_to(folder)]
                stored = [one for one in stored if one not in moves and self._own_records(one)]
                places = {
                    old: str(root / Path(old).relative_to(folder))
                    for old in stored
                    if old in absent[Path(old).name]
                }
                likeness = [self._likeness(*pair) for pair in places.items()]
                is_most = 2 * sum(likeness) > max(len(stored), len(new))
                if is_most and (sum(likeness) >= _TELLING_FILES or min(likeness) > 0.5):
                    moves |= places
                    break
        for path in (root for root in self._roots if root.is_file() and str(root) not in known):
            # A file of records that is named alone has contents enough to speak for itself.
            for old in absent[path.name] if self._holds_records(str(path)) else ():
                if (
                    old not in moves
                    and self._own_records(old)
                    and self._likeness(old, str(path)) > 0.5
                ):
                    moves[old] = str(path)
                    break
        return moves

    def _holds_records(self, origin: str) -> bool:
        return any(
            heading.named_by != "path" for heading in self._headings.get(origin, {}).values()
        )

    def _likeness(self, old: str, new: str) -> float:
        """The share of a stored file's records whose text a file of this import holds."""
        records = self._own_records(old)
        if new not in self._headings or self._other_tag(records) is not None:
            return 0
        texts = {heading.text_digest for heading in self._headings[new].values()}
        if file := (self._files.documents or {}).get(new):
            with suppress(InputError, MissingExtraError):
                document, _ = self._files.reading.document(file)
                texts = {digest(document.passage.text if document else "")}
        stored = (
            self._records.passage(record.id) or joined(self._records.pieces(record.id))
            for record in records
        )
        return sum(digest(passage.text) in texts for passage in stored) / len(records)

    def _name(self, heading: Heading) -> None:
        """Give a record that is new an id which no other file has."""
        root = self._files.read[heading.origin].root
        path = Path(heading.origin)
        given = stored = heading.id
        while holder := self._holder(heading, stored):
            is_sibling = root != path and Path(holder.origin or "/").is_relative_to(root)
            depth = given.count("/") + 2
            if holder.is_other_tenant:
                stored += tenant_ending(self._tenant)
            elif heading.named_by == "path" and depth < len(path.parts):
                given = stored = "/".join(path.parts[-depth:])
            elif heading.named_by != "user" or is_sibling:
                stored += f"~{path.relative_to(root).as_posix() if root != path else path.name}"
            elif self._replace and not holder.is_piece:
                self._replace_holder(heading, Name(given, stored))
                return
            else:
                raise _clash(heading, holder)
        self._give(heading, Name(given, stored))

    def _replace_holder(self, heading: Heading, name: Name) -> None:
        """Of two files of this import, the later one wins."""
        rival = self._taken.get(name.stored)
        order = list(self._headings) if rival else []
        if rival and order.index(rival[0]) > order.index(heading.origin):
            self._plan.names[heading.origin, heading.id] = None
            return
        if rival:
            self._plan.names[rival] = None
        self._give(heading, name)

    def _give(self, heading: Heading, name: Name) -> None:
        key = (heading.origin, heading.id)
        self._taken[name.stored] = key
        if name != (heading.id, heading.id):
            self._plan.names[key] = name

    def _holder(self, heading: Heading, name: str) -> _Holder | None:
        if name in self._taken:
            return _Holder(self._taken[name][0])
        entry = self._records.first_entry(name)
        if entry is not None and entry.owner not in self._plan.dropped:
            tenant = tenant_of(entry.passage.metadata, self._files.reading.tenant_field)
            origin = self._plan.moved.get(entry.owner, entry.origin)
            return _Holder(origin, tenant != self._tenant, entry.owner != name)
        if self._pieces_would_clash(heading, name):
            return _Holder(heading.origin, is_piece=True)
        return None

    def _pieces_would_clash(self, heading: Heading, name: str) -> bool:
        """A piece is named `faq#2`, and so may a record be."""
        if not heading.split:
            return False
        others = set(self._records.ids_like_pieces_of(name)) - self._plan.dropped
        return name in self._unsplittable or any(map(_LIKE_A_PIECE.fullmatch, others))


def _clash(heading: Heading, holder: _Holder) -> InputError:
    if holder.is_piece:
        return InputError(
            f"{heading.origin}: with the id {heading.id!r}, a record and a piece of a split "
            "document would be named alike. Nothing was changed. Give one of them another id."
        )
    return InputError(
        f"{heading.origin} has the id {heading.id!r}, and so has a record from "
        f"{holder.origin or 'Index.add'}. Nothing was changed. To replace such records, pass "
        "replace=True (--replace). To keep both, import a folder that holds both files, name "
        "another field with id_field= (--id-field), or keep tenants apart with tenant_field=."
    )


def _ends_with(origin: str, name: str) -> bool:
    return Path(origin).as_posix().endswith(f"/{name}")


def _is_empty(folder: Path) -> bool:
    return os.access(folder, os.R_OK) and all(path.name[0] == "." for path in folder.iterdir())
