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
_SCHEMA = (
    tantivy.SchemaBuilder()
    .add_integer_field("row", indexed=True, fast=True)
    .add_text_field("title", tokenizer_name="whitespace", index_option="freq")
    .add_text_field("text", tokenizer_name="whitespace", index_option="freq")
    .build()
)


def lexical_query(terms: Mapping[Term, float]) -> Query:
    """Built from terms, never parsed, so the user's text cannot act as search syntax."""
    return Query.boolean_query(
        [
            (Occur.Should, Query.boost_query(_term_query(name, term), weight * boost))
            for term, weight in terms.items()
            # Titles count for the sub-query's terms only, which keeps the query small.
            for name, boost in [("text", 1.0), ("title", TITLE_WEIGHT)][: 1 + (weight >= 1)]
        ]
    )


def _term_query(field: str, term: Term) -> Query:
    return Query.term_query(_SCHEMA, field, str(term), "freq")


class LexicalIndex:
    """Only the holder of the index's write lock may call `update`."""

    def __init__(self, folder: Path, index_id: str) -> None:
        self._folder = folder
        self._manifest = folder.with_suffix(".json")
        self._index_id = f"{index_id}/{_FORMAT}"
        self._verified: dict[str, int] = {}
        self._searcher: tantivy.Searcher | None = None
        self.version: Version | None = None
        """None while there is no sound index to search."""

    def load(self) -> None:
        """Take over what is on disk, unless it is damaged."""
        try:
            manifest = json.loads(self._manifest.read_bytes())
            version = Version(*manifest["version"])
            if manifest["index"] != self._index_id or version == self.version:
                return
            stored = manifest["checksums"]
            if all(stored.get(name, crc) == crc for name, crc in self._checksums().items()):
                self._searcher, self.version = self._open().searcher(), version
        except (OSError, ValueError, KeyError, TypeError):
            return

    def update(self, database: Database) -> None:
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
        """Removed passages count as holders until Tantivy has merged."""
        holders = self._searcher.doc_freq("text", str(term)) if self._searcher else 0
        return idf(holders, len(self))

    def search(
        self, query: Query, limit: int, among: Sequence[int] | None = None
    ) -> dict[int, float]:
        """Rows with their BM25 scores, best first."""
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
        index = self._open()
        self._change(index.writer(64_000_000, num_threads=1), database, since)
        index.reload()
        self._searcher, self.version = index.searcher(), database.version()
        manifest = {
            "index": self._index_id,
            "version": self.version,
            "checksums": self._checksums(),
        }
        with replacing(self._manifest) as unfinished:
            unfinished.write_text(json.dumps(manifest))

    @staticmethod
    def _change(writer: tantivy.IndexWriter, database: Database, since: Version) -> None:
        for row in database.removed_after(since.removals).tolist():
            writer.delete_documents_by_term("row", row)
        # A crash may have come between Tantivy's commit and the manifest's.
        newer = Query.range_query(_SCHEMA, "row", tantivy.FieldType.Integer, since.rows + 1)
        writer.delete_documents_by_query(newer)
        for row, sequence in database.terms_after(since.rows):
            numbers = np.frombuffer(sequence, "<u4").tolist()
            terms = list(map(str, numbers[HEADER:]))
            title = " ".join(terms[: sum(numbers[:2])])
            document = tantivy.Document(title=title, text=" ".join(terms))
            document.add_integer("row", row)
            writer.add_document(document)
        writer.commit()
        writer.wait_merging_threads()

    def _checksums(self) -> dict[str, int]:
        """Segment files never change, so each is read once. Tantivy does not check them itself."""
        names = [p.name for p in self._folder.glob("[0-9a-f]*.*")]
        self._verified = {
            name: self._verified.get(name) or checksum(self._folder / name) for name in names
        }
        return self._verified
