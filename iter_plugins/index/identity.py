"""Planning which stored records an import of files replaces, drops and renames.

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
"""Matches the id of a piece, such as `faq#2`, and captures the id of its document."""

RecordKey = tuple[str, str]
"""A staged record's origin and id."""


class Name(NamedTuple):
    """The id that a record came with, and the id that it is stored under."""

    given: str
    """A record's own id, or a document's path."""
    stored: str
    """The given id, with its tenant or file appended if another record has that id."""


@dataclass
class ImportPlan:
    """What an import will do, decided before anything is written."""

    names: dict[RecordKey, Name | None] = field(default_factory=dict)
    """The names of records not stored under their own id. None if a later file replaces one."""
    dropped: set[str] = field(default_factory=set)
    """The stored ids to delete."""
    moved: dict[str, str] = field(default_factory=dict)
    """The new origin of each stored id whose folder has moved."""
    earlier: dict[str, list[Stored]] = field(default_factory=dict)
    """The stored records of each file that is read again, by origin."""
    unchanged: int = 0
    """The number of passages of the files that need not be read."""
    gone: int = 0
    """How many stored files stay although they are no longer on disk."""
    notes: list[Note] = field(default_factory=list)
    """Notes for the user on folders that were not pruned."""

    def name_of(self, origin: str, own_id: str) -> Name | None:
        """Return the name to store a record under, or None if it is not to be stored."""
        return self.names.get((origin, own_id), Name(own_id, own_id))


def lying_under(roots: Iterable[str | Path]) -> Callable[[str], bool]:
    """Return a function that tells whether an origin is at or below one of the roots."""
    folders = {os.path.realpath(root) for root in roots}

    @cache
    def is_under(origin: str) -> bool:
        paths = {Path(origin), Path(os.path.realpath(origin))}
        return any(str(place) in folders for path in paths for place in (path, *path.parents))

    return is_under


def tenant_ending(tenant: Sequence[str]) -> str:
    """Return the suffix, such as `~acme`, for an id that another tenant already has."""
    return f"~{'+'.join(tenant)}"


class _Holder(NamedTuple):
    """The record that already has an id."""

    origin: str | None
    """The file that it came from. None for a record from `Index.add`."""
    is_other_tenant: bool = False
    is_piece: bool = False
    """The id is that of a document's piece, or the document's pieces would need others' ids."""


class ImportPlanner:
    """Makes the `ImportPlan` for one call of `add_files`, from one state of the index."""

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
        """The ids whose pieces would be named like a record of this import."""
        self._own_records = cache(self._read_own_records)

    def plan(self) -> ImportPlan:
        """Return the plan. Raise InputError if the import would lose what it was not asked to."""
        places = {origin: origin for origin in self._records.origins()}
        self._check_lost_tags()
        places |= self._moves(list(places)) | self._retargeted()
        read = {os.path.realpath(origin): origin for origin in self._files.read}
        earlier: defaultdict[str, list[Stored]] = defaultdict(list)
        unread: dict[str, str] = {}
        for origin, place in places.items():
            if place != origin:
                self._plan.moved |= {record.id: place for record in self._own_records(origin)}
            same_file = read.get(os.path.realpath(place))
            if same_file is not None:
                earlier[same_file] += self._own_records(origin)
            else:
                unread[origin] = place
        self._settle_unread(unread)
        unnamed: list[Heading] = []
        for origin in self._headings:
            unnamed.extend(self._read_again(origin, earlier))
        self._records.expect(heading.id for heading in unnamed)
        for heading in unnamed:
            self._name(heading)
        self._plan.dropped -= self._taken.keys()
        self._plan.earlier = dict(earlier)
        unchanged = map(self._own_records, self._files.unchanged)
        self._plan.unchanged = sum(record.passages for records in unchanged for record in records)
        return self._plan

    def _read_own_records(self, origin: str) -> list[Stored]:
        """Return this tenant's stored records from a file."""
        name = self._files.reading.tenant_field
        records = self._records.records_from(origin)
        return [record for record in records if tenant_of(record.metadata, name) == self._tenant]

    def _read_again(self, origin: str, earlier: dict[str, list[Stored]]) -> Iterator[Heading]:
        """Match a file's records with those that it gave before, and yield the new ones.

        Matched records keep their stored ids. Stored records without a match are dropped, unless
        the file was read only in part. Raise InputError if many would go without `prune`, or as
        `_check_tags` does.
        """
        stored = earlier.get(origin, [])
        self._check_tags(origin, stored)
        left = {record.id: record for record in stored}
        by_given_id = {record.given_id: record for record in stored}
        for heading in self._headings[origin].values():
            record = by_given_id.get(heading.id)
            if heading.named_by == "path":  # it may have been named from another folder
                same_path = (old for old in stored if _ends_with(origin, old.given_id))
                record = next(same_path, record)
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
        """With `prune`, plan to drop the stored files under the roots that were not read.

        Spared files and those of emptied folders stay, and a root that looks unmounted raises
        InputError. Without `prune`, only count the files that are gone from disk.
        """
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
        is_unmounted = lying_under(self._emptied_folders(unread, gone))
        for origin, place in unread.items():
            if not (is_spared(place) or is_unmounted(place)):
                self._check_tags(origin, self._own_records(origin))
                self._plan.dropped.update(record.id for record in self._own_records(origin))

    def _check_is_there(self, root: Path, unread: Iterable[str], gone: set[str]) -> None:
        """Raise InputError if all stored files under a root are gone, and it has no new text."""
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

    def _emptied_folders(self, unread: dict[str, str], gone: set[str]) -> list[Path]:
        """Return the folders that lost several files and are now empty, like a bare mount point.

        The plan gets a note on each. A folder does not count if all its files have turned up.
        """
        losses: defaultdict[Path, list[str]] = defaultdict(list)
        for origin, place in unread.items():
            if place in gone:
                nearest_folder = next(filter(os.path.isdir, Path(place).parents))
                losses[nearest_folder].append(origin)
        emptied = [
            folder
            for folder, origins in losses.items()
            if len(origins) > 1 and _is_empty(folder) and not self._have_turned_up(origins)
        ]
        cause = "It is suddenly empty, so its passages were kept. To prune them, remove the folder."
        self._plan.notes += [Note(str(folder), str(folder), cause, False) for folder in emptied]
        return emptied

    def _have_turned_up(self, origins: Sequence[str]) -> bool:
        """Return whether each stored file has a new one of its name and contents."""
        new_files: defaultdict[str, list[str]] = defaultdict(list)
        for new in self._files.read.keys() - set(self._records.origins()):
            new_files[Path(new).name].append(new)
        return all(
            any(self._likeness(old, new) > 0.5 for new in new_files[Path(old).name])
            for old in origins
        )

    def _check_tags(self, origin: str, stored: Sequence[Stored]) -> None:
        """Raise InputError if `metadata=` would change a stored value, unless `replace` is set.

        Nothing is checked in an index with a tenant field.
        """
        if not self._replace and (name := self._other_tag(stored)) is not None:
            raise InputError(
                f"{origin} was indexed with another value of {name!r}. Nothing was changed. If "
                f"that names a tenant, tenant_field={name!r} (--tenant-field) keeps both. To "
                "change the value, pass replace=True (--replace)."
            )

    def _check_lost_tags(self) -> None:
        """Raise InputError if a file would lose a field that `metadata=` gave it earlier.

        A filter may rely on that field. With `replace`, the loss is allowed.
        """
        own_tenant = json.dumps(self._tenant)
        tags = self._files.reading.metadata
        read = {os.path.realpath(origin) for origin in self._files.read}
        with_own_copy = {file.origin for file in self._stored_files if file.tenant == own_tenant}
        if self._replace:
            return
        for file in self._stored_files:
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
        """Return the new place of each file named through a link that now leads elsewhere."""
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
        """Return a field of `metadata=` that has another value in the stored records, or None.

        Such a field may name a tenant, so it is looked for only if the index has no tenant field.
        """
        if self._files.reading.tenant_field:
            return None
        for name, value in self._files.reading.metadata.items():
            if any(record.metadata.get(name, value) != value for record in stored):
                return name
        return None

    def _moves(self, origins: Sequence[str]) -> dict[str, str]:
        """Return the new place of each stored file that has moved to one of the roots."""
        absent: defaultdict[str, list[str]] = defaultdict(list)
        for origin in origins:
            if not os.path.exists(origin):  # noqa: PTH110
                absent[Path(origin).name].append(origin)
        known = set(origins)
        moves: dict[str, str] = {}
        for root in dict.fromkeys(root if root.is_dir() else root.parent for root in self._roots):
            new_files = [Path(file) for file in self._headings if Path(file).is_relative_to(root)]
            unknown = [path for path in new_files if str(path) not in known]
            for folder in _former_folders(root, unknown, absent):
                stored = [
                    old
                    for old in origins
                    if Path(old).is_relative_to(folder)
                    and old not in moves
                    and self._own_records(old)
                ]
                places = {
                    old: str(root / Path(old).relative_to(folder))
                    for old in stored
                    if old in absent[Path(old).name]
                }
                if self._is_move(places, max(len(stored), len(new_files))):
                    moves |= places
                    break
        for root in self._roots:
            new = str(root)
            # A file of records that is named alone has contents enough to speak for itself.
            if not root.is_file() or new in known or not self._holds_records(new):
                continue
            for old in absent[root.name]:
                if old not in moves and self._own_records(old) and self._likeness(old, new) > 0.5:
                    moves[old] = new
                    break
        return moves

    def _is_move(self, places: dict[str, str], file_count: int) -> bool:
        """Return whether enough of a folder's files are at their new `places` to call it moved."""
        likeness = [self._likeness(old, new) for old, new in places.items()]
        is_most = 2 * sum(likeness) > file_count
        return is_most and (sum(likeness) >= _TELLING_FILES or min(likeness) > 0.5)

    def _holds_records(self, origin: str) -> bool:
        """Return whether a file of this import holds records, as opposed to being one document."""
        return any(
            heading.named_by != "path" for heading in self._headings.get(origin, {}).values()
        )

    def _likeness(self, old: str, new: str) -> float:
        """Return the share, from 0 to 1, of the file `old`'s stored texts that `new` holds.

        It is 0 if this import does not read `new`, or `_other_tag` finds a changed field.
        """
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
        """Reserve an id for a new record, adding its tenant, folders or file name if it is taken.

        If the user chose the id, and its holder is of this tenant and not from the same imported
        folder, raise InputError. With `replace`, take the id over instead, unless a piece has it.
        """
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
                file_name = path.name if root == path else path.relative_to(root).as_posix()
                stored += f"~{file_name}"
            elif self._replace and not holder.is_piece:
                self._replace_holder(heading, Name(given, stored))
                return
            else:
                raise _clash(heading, holder)
        self._give(heading, Name(given, stored))

    def _replace_holder(self, heading: Heading, name: Name) -> None:
        """Give a record an id that another has. Of two files of this import, the later one wins."""
        if rival := self._taken.get(name.stored):
            order = list(self._headings)
            if order.index(rival[0]) > order.index(heading.origin):
                self._plan.names[heading.origin, heading.id] = None
                return
            self._plan.names[rival] = None
        self._give(heading, name)

    def _give(self, heading: Heading, name: Name) -> None:
        """Reserve a name for a record, and put it in the plan if it is not the record's own id."""
        key = (heading.origin, heading.id)
        self._taken[name.stored] = key
        if name != (heading.id, heading.id):
            self._plan.names[key] = name

    def _holder(self, heading: Heading, name: str) -> _Holder | None:
        """Return what keeps a record from being stored under this id, or None if it is free."""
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
        """Return whether a piece of this document could get a record's id, such as `faq#2`."""
        if not heading.split:
            return False
        others = set(self._records.ids_like_pieces_of(name)) - self._plan.dropped
        return name in self._unsplittable or any(map(_LIKE_A_PIECE.fullmatch, others))


def _clash(heading: Heading, holder: _Holder) -> InputError:
    """Return the error for a record whose id is taken."""
    if holder.is_piece:
        return InputError(
            f"{heading.origin}: with the id {heading.id!r}, a record and a piece of a split "
            "document would be named alike. Nothing was changed. Give one of them another id."
        )
    return InputError(
        f"{heading.origin} has the id {heading.id!r}, and so has a record from "
        f"{holder.origin or 'Index.add'}. Nothing was changed. To replace such records, pass "
        "replace=True (--replace). To keep both, import a folder that holds both files, name "
        "another field with id_field= (--id-field), or, if they are different tenants', give "
        "tenant_field= and each one's metadata=."
    )


def _former_folders(
    root: Path, new_files: Sequence[Path], absent: defaultdict[str, list[str]]
) -> list[Path]:
    """Return the folders that `root` may have been moved from, in sorted order.

    Each has lost a file whose relative path is that of one of the new files under `root`. `absent`
    has the stored files that are no longer on disk, by file name.
    """
    folders: set[Path] = set()
    for path in new_files:
        for old in absent[path.name]:
            relative = path.relative_to(root)
            if _ends_with(old, relative.as_posix()):
                folders.add(Path(old).parents[len(relative.parts) - 1])
    return sorted(folders)


def _ends_with(origin: str, name: str) -> bool:
    """Return whether `name` is the last part, or the last parts, of the path `origin`."""
    return Path(origin).as_posix().endswith(f"/{name}")


def _is_empty(folder: Path) -> bool:
    """Return whether a folder can be read and holds nothing but hidden files."""
    return os.access(folder, os.R_OK) and all(path.name[0] == "." for path in folder.iterdir())
