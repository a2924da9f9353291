"""Copying an index, with its vectors, to another folder or to a cluster."""

from __future__ import annotations

import uuid
from collections import Counter

import numpy as np

from iter_plugins.index import engines
from iter_plugins.index.backend import Backend, Records, Writes
from iter_plugins.index.encoding import Progress
from iter_plugins.index.index import Index
from iter_plugins.index.writer import batches

_BATCH_PASSAGES = 4_096
"""About how many passages are written at once. A document is never divided between batches."""


def copy_index(source: Index, target: engines.Location, progress: Progress | None = None) -> int:
    """Copy an index to a new location, and return the number of passages.

    The source's writers wait meanwhile. A learnt ranker and query models are not copied. A copy
    that fails is removed again.
    """
    engines.check_unused(target, None)
    # The turn of a writer keeps the source as it is.
    with source.backend.writing(60) as turn, turn.snapshot() as records:
        settings = records.settings() | {"id": uuid.uuid4().hex, "query_models": []}
        settings.pop("has_knn", None)
        engines.create_backend(target, settings, source.encoder if source.model else None, None)
        copy = engines.open_backend(target, None, None)
        try:
            with copy.writing(0) as writes:
                _copy_passages(source.backend, records, writes, progress)
                _copy_files(records, writes)
        except BaseException:
            copy.discard()
            raise
        copy.close()
        return records.count()


def _copy_passages(
    source: Backend, records: Records, writes: Writes, progress: Progress | None
) -> None:
    """Copy all entries with the vectors that they have, in batches of whole documents."""
    sizes = Counter(passage.document for passage in source.listing(None))
    done = 0
    for documents in batches(sizes, _BATCH_PASSAGES, weight=sizes.__getitem__):
        entries = dict(sorted(records.entries_of(documents).items()))
        rows, vectors = records.vectors(list(entries))
        matrices = [vectors[np.flatnonzero(rows == row)] for row in entries]
        own_vectors = [matrix if len(matrix) else None for matrix in matrices]
        writes.replace({}, list(entries.values()), own_vectors)
        done += len(entries)
        if progress:
            progress(done, sizes.total())


def _copy_files(records: Records, writes: Writes) -> None:
    """Copy the list of imported files, and the notes.

    A note goes to the last tenant listed for its file, or to no tenant if the file is not listed.
    """
    files = records.files()
    writes.save_files(files, [])
    tenants = {file.origin: file.tenant for file in files}
    notes = records.notes()
    for tenant in {tenants.get(note.origin, "[]") for note in notes}:
        own = [note for note in notes if tenants.get(note.origin, "[]") == tenant]
        writes.replace_notes(lambda _: False, own, tenant)
