"""One call of `add_files`: check the records, decide identity, and then stream the documents in."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from iter_plugins.core.errors import InputError, MissingExtraError
from iter_plugins.core.filters import tenant_of
from iter_plugins.core.passages import well_formed
from iter_plugins.encoders.base import unit
from iter_plugins.index.entries import Entry
from iter_plugins.index.identity import ImportPlan, ImportPlanner, Name, lying_under
from iter_plugins.index.writer import Writer, batches
from iter_plugins.ingest.files import DocumentFile, FileReader, Reading
from iter_plugins.ingest.records import Note, Record, StagedRecords, StoredFile, as_skipped
from iter_plugins.ingest.splitting import Capacity, Splitter
from iter_plugins.ingest.walk import SOURCE_CODE
from iter_plugins.system.workers import mapped
from iter_plugins.text.words import Analyzer

_RECORDS_A_JOB = 256
"""How many records a worker gets at once. A document is a job of its own."""
_BYTES_FOR_WORKERS = 3_000_000
"""Less than this is read in about the time that workers take to start."""
_LARGEST_BATCH = 8_192
"""The passages at which a batch is stored. A smaller one is stored after a second."""
_STILL_SEARCHED = "Until then, its earlier version is still searched."

NamedRecords = list[tuple[Record, Name | None]]
NamedFile = tuple[DocumentFile, Name | None]


class Prepared(NamedTuple):
    """What one job has made ready for storing."""

    records: list[list[Entry]]
    """The entries of each record. A record that is not to be stored has none."""
    notes: Sequence[Note] = ()
    """What was skipped or left out of the file."""
    file: DocumentFile | None = None
    """The document that was read. None for a job of records."""
    error: Exception | None = None
    """Why the document could not be read."""


@dataclass(frozen=True)
class Preparer:
    """Turns records and files into entries: it reads, splits and analyses, in any process."""

    splitter: Splitter
    analyzer: Analyzer
    reading: Reading | None = None

    def __call__(self, job: NamedRecords | NamedFile) -> Prepared:
        """Prepare a batch of records, or one document. An unreadable one gives its error."""
        if isinstance(job, list):
            return Prepared([self.entries(record, name) for record, name in job])
        file, name = job
        assert self.reading is not None
        try:
            record, notes = self.reading.document(file)
        except (InputError, MissingExtraError) as error:
            return Prepared([[]], [file.note(str(error))], file, error)
        return Prepared([self.entries(record, name) if record else []], notes, file)

    def entries(self, record: Record, name: Name | None) -> list[Entry]:
        """Return a record's entries under this name: one for each piece, and none if no name."""
        if name is None:
            return []
        if name.given != record.passage.id:
            record = record.at_path(name.given)
        pieces = [replace(record.passage, id=name.stored)]
        if record.split:
            pieces = self.splitter.split(pieces[0], record.marks, record.syntax)
        given_id = None if name.stored == name.given else name.given
        return [Entry.of(piece, self.analyzer, record.origin, given_id) for piece in pieces]


@dataclass
class Import:
    """One call of `add_files`. Its result is in `writer.changes`."""

    writer: Writer
    files: FileReader
    preparer: Preparer
    roots: Sequence[Path]
    prune: bool
    replace: bool
    progress: Callable[[int, int], object] | None = None

    def __post_init__(self) -> None:
        """Read which files this tenant has imported before."""
        self._tenant = json.dumps(tenant_of(self.files.reading.metadata, self.writer.tenant_field))
        with self.writer.writes.snapshot() as records:
            self._stored_files = [file for file in records.files() if file.tenant == self._tenant]
        self._has_text = False

    def run(self, vectors_for: Callable[[Iterable[str]], Any]) -> None:
        """Read the files, plan the import, and store it.

        `vectors_for` gets the records' ids, and returns the caller's vectors or None.
        """
        files = self.files
        if not self.replace:  # under that, files take ids from each other in their order
            files.stamps = {file.origin: file.stamp for file in self._stored_files}
        with closing(StagedRecords()) as staged:
            files.stage(self.roots, staged)
            with self.writer.writes.snapshot() as records:
                plan = ImportPlanner(
                    records, files, staged, self.roots, prune=self.prune, replace=self.replace
                ).plan()
                earlier_notes = [note for note in records.notes() if note.origin in files.unchanged]
            vectors = None
            if len(staged):
                vectors = vectors_for(heading.id for heading in staged.headings())
            files.notes += [*dict.fromkeys(earlier_notes), *plan.notes]
            self.writer.writes.set_origins(plan.moved)
            self.writer.dropped = plan.dropped
            with closing(self._prepared(staged, plan)) as prepared:
                self._store(prepared, plan, vectors, len(staged) + len(files.documents or ()))
        self._finish(plan)

    def _prepared(self, staged: StagedRecords, plan: ImportPlan) -> Any:
        """Return a generator of `Prepared` jobs. A large import uses worker processes."""
        named = (
            (record, plan.name_of(record.origin or "", record.passage.id)) for record in staged
        )
        documents = (self.files.documents or {}).values()
        jobs: Iterable[Any] = chain(
            batches(named, _RECORDS_A_JOB),
            ((file, plan.name_of(file.origin, file.name)) for file in documents),
        )
        splitter = self.preparer.splitter
        size = sum(_size_of(self.files.found[origin][0]) for origin in self.files.read)
        is_one_job = len(documents) + len(staged) / _RECORDS_A_JOB <= 1
        if size < _BYTES_FOR_WORKERS or is_one_job or splitter.users_own is not None:
            return (self.preparer(job) for job in jobs)
        capacity = Capacity() if self.files.reading.split is False else splitter.capacity()
        portable = replace(splitter, capacity=partial(Capacity, *capacity))
        return mapped(replace(self.preparer, splitter=portable), jobs)

    def _store(self, jobs: Iterator[Prepared], plan: ImportPlan, vectors: Any, total: int) -> None:
        """Write the prepared records batch by batch, and report the progress."""
        done = 0
        for batch in self._batches(jobs, plan):
            places = [done + at for at, record in enumerate(batch) if record]
            kept = list(filter(None, batch))
            self._has_text = self._has_text or bool(kept)
            self.writer.put(kept, None if vectors is None else unit(vectors[places]))
            done += len(batch)
            if self.progress:
                self.progress(done, total)

    def _batches(self, jobs: Iterator[Prepared], plan: ImportPlan) -> Iterator[list[list[Entry]]]:
        """Yield the jobs' records in batches to store, and collect the jobs' notes.

        An unreadable file raises its error unless it is forgiven. A file without text changes the
        plan, as in `_settle_textless`.
        """
        batch: list[list[Entry]] = []
        size = 0
        due = time.monotonic() + 1
        for job in jobs:
            if job.file and job.error and not job.file.is_forgiven:
                raise job.error
            notes = job.notes
            if job.file and job.error and plan.earlier.get(job.file.origin):
                notes = [note._replace(cause=f"{note.cause} {_STILL_SEARCHED}") for note in notes]
            self.files.notes += notes
            if job.file and not job.records[0]:
                self._settle_textless(job.file, plan, has_failed=job.error is not None)
            batch += job.records
            size += sum(map(len, job.records))
            if size >= _LARGEST_BATCH or time.monotonic() > due:
                yield batch
                batch = []
                size = 0
                due = time.monotonic() + 1
        if batch:
            yield batch

    def _settle_textless(self, file: DocumentFile, plan: ImportPlan, *, has_failed: bool) -> None:
        """Change the plan to keep an unreadable file's stored records, or drop an emptied one's.

        An unreadable file also gets no new stamp.
        """
        earlier = {record.id for record in plan.earlier.get(file.origin, ())}
        if has_failed:
            plan.dropped -= earlier
            del self.files.found[file.origin]
        else:
            plan.dropped |= earlier

    def _finish(self, plan: ImportPlan) -> None:
        """Complete the changes, delete the dropped records, and save the notes and file stamps.

        Raise InputError if the import found no text and had nothing else to do.
        """
        files = self.files
        changes = self.writer.changes
        changes.gone = plan.gone
        changes.unchanged += plan.unchanged
        notes = sorted(files.notes, key=lambda note: note.origin)
        changes.skipped = as_skipped(notes, is_partial=False)
        changes.left_out = as_skipped(notes, is_partial=True)
        is_forgiven = changes.skipped and files.reading.on_error == "skip"
        if not (self._has_text or plan.unchanged or self.prune or plan.dropped or is_forgiven):
            cause = _cause_of_no_text([skipped.cause for skipped in changes.skipped])
            raise InputError(f"There is no text in {', '.join(map(str, self.roots))}. {cause}")
        self.writer.delete(sorted(plan.dropped))
        is_ours = lying_under(self.roots)
        self.writer.writes.replace_notes(is_ours, notes, self._tenant)
        tags = json.dumps(files.reading.metadata)
        outbid = {origin for (origin, _), name in plan.names.items() if name is None}
        stamped = [
            StoredFile(origin, self._tenant, well_formed(str(path.absolute())), stamp, tags)
            for origin, (path, stamp) in files.found.items()
            if origin not in outbid
        ]
        self.writer.writes.save_files(stamped, self._without_passages())

    def _without_passages(self) -> list[StoredFile]:
        """Return this tenant's stored files from which no passage is left."""
        with self.writer.writes.snapshot() as records:
            origins = set(records.origins())
        return [file for file in self._stored_files if file.origin not in origins]


def _cause_of_no_text(causes: Sequence[str]) -> str:
    """Return the sentence that explains an empty import, from the causes of its skipped files."""
    if SOURCE_CODE in causes:
        return SOURCE_CODE
    return causes[0] if causes else "Check the path and any globs."


def _size_of(path: Path) -> int:
    """Return a file's size in bytes, or 0 if that cannot be read."""
    try:
        return path.stat().st_size
    except OSError:
        return 0  # its reader names the fault
