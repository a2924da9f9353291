"""A stored passage as a document of OpenSearch, and the mappings of both indexes."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from dataclasses import fields

import numpy as np

from iter_plugins.encoders.base import Vectors
from iter_plugins.index.entries import Entry
from iter_plugins.index.lines import Matchable, matchables
from iter_plugins.index.opensearch.address import Address
from iter_plugins.index.opensearch.client import Json
from iter_plugins.index.opensearch.fields import keywords_of
from iter_plugins.ingest.blocks import is_mixed
from iter_plugins.text.mentions import HEADER

ENTRY_FIELDS = ["row", *(field.name for field in fields(Entry))]
GRAM = 3
"""`find` narrows by runs of so many characters."""
_LONGEST_RUN_ON = 5_000
"""If a line goes on into later pieces for more characters, `find` always reads its section."""
_KEYWORDS = "id owner document origin given_id digest keys names_of_fields values lowered shown"
_NUMBERS = "row added removed section names"
_FLAGS = "is_encoded is_record runs_on has_hash is_mixed"
STATE_MAPPING = {
    "dynamic": False,
    "properties": {name: {"type": "keyword"} for name in ("kind", "key", "origin")},
}
ANALYSIS = {
    "tokenizer": {"grams": {"type": "ngram", "min_gram": GRAM, "max_gram": GRAM}},
    "analyzer": {"grams": {"tokenizer": "grams"}},
}


def mapping_for(knn_dimension: int | None) -> Json:
    """Return the passages' mapping, with a field for k-NN if a dimension is given.

    A document's other fields are stored, but not indexed.
    """
    numbers_as_words = {"type": "text", "analyzer": "whitespace", "index_options": "freqs"}
    properties: Json = {
        **{name: {"type": "keyword"} for name in _KEYWORDS.split()},
        **{name: {"type": "long"} for name in _NUMBERS.split()},
        **{name: {"type": "boolean"} for name in _FLAGS.split()},
        "words": numbers_as_words,
        "title_words": numbers_as_words,
        "grams": {"type": "text", "analyzer": "grams", "index_options": "docs", "norms": False},
    }
    if knn_dimension:
        # Our vectors have the length 1, so the nearest are those with the highest cosine.
        method = {"name": "hnsw", "engine": "lucene", "space_type": "l2"}
        properties["knn"] = {"type": "knn_vector", "dimension": knn_dimension, "method": method}
    return {"dynamic": False, "properties": properties}


def documents_of(entries: Sequence[Entry], first_row: int, address: Address) -> Iterator[Json]:
    """Yield each entry's document for OpenSearch, still without its vectors and `added`.

    The entries must be whole documents, each as its pieces in order. Rows count from `first_row`.
    """
    texts = [entry.piece_text(row) for row, entry in enumerate(entries, first_row)]
    pieces = list(matchables(texts))
    for at, (entry, piece) in enumerate(zip(entries, pieces, strict=True)):
        numbers = np.frombuffer(entry.terms, "<u4").tolist()
        words = list(map(str, numbers[HEADER:]))
        passage = entry.passage
        run_on = _rest_of_line(pieces, at)
        yield {
            **vars(entry),
            **keywords_of(passage),
            "row": piece.row,
            "terms": base64.b64encode(entry.terms).decode(),
            "origin": entry.origin and address.stored_origin(entry.origin),
            "owner": entry.owner,
            "keys": [key_of(entry.id, entry.digest), key_of(entry.id, "")],
            "is_record": entry.document is None,
            "has_hash": "#" in entry.owner,
            "is_mixed": is_mixed(passage),
            "characters": len(entry.text),
            "words": " ".join(words),
            "title_words": " ".join(words[: sum(numbers[:2])]),
            "names": [name for name in numbers[2:HEADER] if name],
            "section": piece.section,
            "grams": as_grams(f"{piece.id}\n{piece.title}\n{piece.text}{run_on or ''}\n"),
            "runs_on": run_on is None,
            "removed": [],
        }


def _rest_of_line(pieces: Sequence[Matchable], at: int) -> str | None:
    """Return what later pieces add to a piece's last line, or None if that is too much."""
    rest = ""
    following = () if pieces[at].text.endswith("\n") else range(at + 1, len(pieces))
    for piece in map(pieces.__getitem__, following):
        more, line_end, _ = piece.text.partition("\n")
        rest += more
        if len(rest) > _LONGEST_RUN_ON:
            return None
        if line_end:
            break
    return rest


def as_grams(text: str) -> str:
    """Return the text without case, so that all that a pattern takes for equal is equal."""
    return text.casefold().replace("i\u0307", "i").replace("\u0131", "i").replace("\u0307", "")


def key_of(passage_id: str, text_digest: str) -> str:
    """Return a passage's keyword in `keys`. An empty digest stands for any text of the id."""
    return f"{text_digest}:{passage_id}"


def vector_fields(vectors: Vectors | None, *, has_knn: bool) -> Json:
    """Return the fields that store a passage's vectors, or that mark it as not encoded.

    Only the first window's vector is indexed for k-NN.
    """
    if vectors is None:
        return {"is_encoded": False}
    stored = base64.b64encode(vectors.astype("<f4").tobytes()).decode()
    proposing = {"knn": vectors[0].tolist()} if has_knn else {}
    return {"is_encoded": True, "vectors": stored, **proposing}


def entry_of(source: Json, address: Address) -> Entry:
    """Return the entry in a hit's `_source`, with a plain path if its file is this machine's."""
    own = {name: source[name] for name in ENTRY_FIELDS[1:]}
    own["terms"] = base64.b64decode(own["terms"])
    own["origin"] = own["origin"] and address.local_origin(own["origin"])
    return Entry(**own)


def vectors_of(source: Json, dimension: int) -> Vectors:
    """Return the vectors in a hit's `_source`: a row for each window, or none if it has none."""
    if "vectors" not in source or not dimension:
        return np.empty((0, dimension), np.float32)
    return np.frombuffer(base64.b64decode(source["vectors"]), "<f4").reshape(-1, dimension)
