"""Finding passages by their terms in Tantivy, which is kept in step with the database."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import tantivy
from tantivy import Occur, Query

from iter_plugins.index.local.database import Database, Version
from iter_plugins.system.files import checksum, replacing
from iter_plugins.text.mentions import HEADER, TITLE_WEIGHT, idf
from iter_plugins.text.words import Term

_FORMAT = 2
"""The version of what is stored in Tantivy. Files of another version are built anew."""
_WRITER_HEAP_BYTES = 64_000_000
_SCHEMA = (
    tantivy.SchemaBuilder()
    .add_integer_field("row", indexed=True, fast=True)
    .add_text_field("title", tokenizer_name="whitespace", index_option="freq")
    .add_text_field("text", tokenizer_name="whitespace", index_option="freq")
    .build()
)


def lexical_query(terms: Mapping[Term, float]) -> Query:
    """Return a BM25 query for these weighted terms.

    It is built and never parsed, so the user's text cannot act as search syntax.
    """
    clauses = []
    for term, weight in terms.items():
        clauses.append((Occur.Should, Query.boost_query(_term_query("text", term), weight)))
        # Titles count for the sub-query's terms only, which keeps the query small.
        if weight >= 1:
            in_title = Query.boost_query(_term_query("title", term), weight * TITLE_WEIGHT)
            clauses.append((Occur.Should, in_title))
    return Query.boolean_query(clauses)


def _term_query(field: str, term: Term) -> Query:
    return Query.term_query(_SCHEMA, field, str(term), "freq")


class LexicalIndex:
    """The Tantivy index of the stored terms. Only the holder of the write lock may `update` it."""

    def __init__(self, folder: Path, index_id: str) -> None:
        """Open nothing yet: the index is empty until `load` or `update`."""
        self._folder = folder
        self._manifest = folder.with_suffix(".json")
        self._index_id = f"{index_id}/{_FORMAT}"
        self._verified: dict[str, int] = {}
        self._searcher: tantivy.Searcher | None = None
        self.version: Version | None = None
        """The state of the database that it reflects. None while there is no sound index."""

    def load(self) -> None:
        """Open the files on disk, unless they are damaged, another index's or already open.

        A failure raises nothing, and leaves what was open before.
        """
        try:
            manifest = json.loads(self._manifest.read_bytes())
            version = Version(*manifest["version"])
            if manifest["index"] != self._index_id or version == self.version:
                return
            stored = manifest["checksums"]
            if all(stored.get(name, crc) == crc for name, crc in self._checksums().items()):
                self._searcher = self._open().searcher()
                self.version = version
        except (OSError, ValueError, KeyError, TypeError):
            return

    def update(self, database: Database) -> None:
        """Catch up with the database. If that fails, build the files anew."""
        self.load()
        version = database.version()
        if self.version == version:
            return
        if self.version is not None and self.version <= version:
            # A killed writer's leftovers can make Tantivy refuse. The rebuild below mends that.
            with suppress(OSError, ValueError):
                self._write(database, self.version)
        if self._searcher is None or self.version != version or len(self) != database.count():
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir()
            self._verified = {}
            tantivy.Index(_SCHEMA, str(self._folder))
            self._write(database, Version(0, version.removals))

    def __len__(self) -> int:
        return self._searcher.num_docs if self._searcher else 0

    def rarity(self, term: Term) -> float:
        """Return a term's IDF. Removed passages count as holding it until Tantivy has merged."""
        holders = self._searcher.doc_freq("text", str(term)) if self._searcher else 0
        return idf(holders, len(self))

    def search(
        self, query: Query, limit: int, among: Sequence[int] | None = None
    ) -> dict[int, float]:
        """Return the best rows with their BM25 scores, best first. `among` restricts the rows."""
        if self._searcher is None or not limit:
            return {}
        if among is not None:
            rows = Query.const_score_query(Query.term_set_query(_SCHEMA, "row", among), 0.0)
            query = Query.boolean_query([(Occur.Must, rows), (Occur.Must, query)])
        hits = self._searcher.search(query, limit, count=False).hits
        found = self._searcher.fast_field_values("row", [address for _, address in hits])
        return {int(row or 0): score for row, (score, _) in zip(found, hits, strict=True)}

    def _open(self) -> tantivy.Index:
        index = tantivy.Index.open(str(self._folder))
        index.config_reader("manual")
        return index

    def _write(self, database: Database, since: Version) -> None:
        """Apply the database's changes since a version, and then save the manifest."""
        index = self._open()
        self._change(index.writer(_WRITER_HEAP_BYTES, num_threads=1), database, since)
        index.reload()
        searcher = index.searcher()
        version = database.version()
        self._searcher = searcher
        self.version = version
        manifest = {
            "index": self._index_id,
            "version": self.version,
            "checksums": self._checksums(),
        }
        with replacing(self._manifest) as unfinished:
            unfinished.write_text(json.dumps(manifest))

    @staticmethod
    def _change(writer: tantivy.IndexWriter, database: Database, since: Version) -> None:
        """Delete the rows removed since a version, add those added since, and commit."""
        for row in database.removed_after(since.removals).tolist():
            writer.delete_documents_by_term("row", row)
        # A crash may have come between Tantivy's commit and the manifest's.
        newer = Query.range_query(_SCHEMA, "row", tantivy.FieldType.Integer, since.rows + 1)
        writer.delete_documents_by_query(newer)
        for row, sequence in database.terms_after(since.rows):
            numbers = np.frombuffer(sequence, "<u4").tolist()
            terms = list(map(str, numbers[HEADER:]))
            title_and_heading_length = sum(numbers[:2])
            title = " ".join(terms[:title_and_heading_length])
            document = tantivy.Document(title=title, text=" ".join(terms))
            document.add_integer("row", row)
            writer.add_document(document)
        writer.commit()
        writer.wait_merging_threads()

    def _checksums(self) -> dict[str, int]:
        """Return the checksum of each segment file, by name, as Tantivy does not check them.

        Segment files never change, so each is read once.
        """
        names = [path.name for path in self._folder.glob("[0-9a-f]*.*")]
        self._verified = {
            name: self._verified.get(name) or checksum(self._folder / name) for name in names
        }
        return self._verified
