"""A passage as numbers: its terms, the names that it goes by, and those that it mentions.

A name is a 32-bit hash.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.passages import Passage, locations_in
from iter_plugins.text.words import Analyzer, Term

Names = NDArray[np.uint32]
NAME_SLOTS = 4
"""How many names `names_of` gives for each passage."""
MOST_BEARERS = 3
"""A name that more passages share, such as a channel's, points to none of them."""
TITLE_WEIGHT = 0.25
"""What a term of the title or heading adds to its BM25 in the whole text."""
HEADER = 2 + NAME_SLOTS
"""The numbers in front of a sequence's terms: the title's and heading's lengths, and the names."""
_LONGEST_NAME = 8
"""The most terms in a title that counts as a name."""
_FACTOR = 0x9E3779B1
"""The multiplier of the rolling hash that makes one name of several terms."""
_QUALIFIER = re.compile(r" \([^()]{1,60}\)$")
_OPENING_LINE = re.compile(r"(?:#+ )?([^\n]{1,100})(?<![.:,])\n")
NUMBERED_PART = re.compile(
    r"(\b[^\W\d_]{3,}(?=\.?\s)|§)\.?\s*(\d{1,3}(?:\.\d{1,3})*[A-Za-z]?|[IVX]{1,5}|[A-Z])\b(?![.,]\d)"
)
"""A label and a number, as in "Article 12", "Item 7A", "§ 3" or "Annex II"."""
_URL = re.compile(r"https?://[^\s<>\"')\]]{1,500}(?<![.,;:!?])")


def title_terms(passage: Passage, analyzer: Analyzer) -> list[Term]:
    """Return the terms by which other texts would mention the passage's title, or none if many.

    "Mercury (planet)" is mentioned as Mercury. A short first line stands in for a missing title.
    """
    line = None if passage.title else _OPENING_LINE.match(passage.text)
    terms = analyzer.terms(_QUALIFIER.sub("", line[1] if line else passage.title))
    return terms if len(terms) <= _LONGEST_NAME else []


def names_of(passage: Passage, analyzer: Analyzer) -> list[int]:
    """Return a passage's names: its title, address, anchor's address and identifier. 0 is none.

    Only a document's first chunk goes by its title and address.
    """
    metadata = passage.metadata
    part = passage.part
    is_first = part is None or not part.start or bool(part.before)
    address = next(iter(locations_in(metadata)), passage.document_id)
    opens_anchor = "anchor" in metadata and (is_first or passage.text.startswith("#"))
    return [
        _hashed(title_terms(passage, analyzer)) if is_first else 0,
        _address(address) if is_first else 0,
        _address(f"{address}#{metadata['anchor']}") if opens_anchor else 0,
        _identifier(passage, analyzer, is_first),
    ]


def _identifier(passage: Passage, analyzer: Analyzer, is_first: bool) -> int:
    """Return the name of the definition, code or numbered part that a passage opens, or 0.

    `is_first` says that it starts its document, whose id may be such a code.
    """
    part = passage.part
    if part and part.opens and passage.is_code:
        return definition_name(part.headings[-1])
    heading = ""
    label = passage.document_id if is_first else ""
    if part and part.headings and passage.opens_section:
        heading = part.headings[-1]
        label = heading.partition(" ")[0]
    codes = analyzer.codes(label) if " " not in label else []
    if codes:
        return codes[0] if len(codes) == 1 else 0
    numbered = NUMBERED_PART.search(heading)
    if numbered and heading.startswith(numbered[1]):
        return part_name(numbered[1], numbered[2])
    return 0


def phrases_in(terms: Sequence[Term] | Names) -> Names:
    """Return the hash of every run of neighbouring terms that could be a name."""
    sequence = np.asarray(terms, np.uint32)
    found = [sequence]
    for length in range(1, min(_LONGEST_NAME, len(sequence))):
        found.append(found[-1][:-1] * np.uint32(_FACTOR) + sequence[length:])
    return np.concatenate(found)


def addresses_in(passage: Passage) -> Names:
    """Return the hashes of the addresses in the passage's links, "links" metadata and text."""
    links = list(passage.part.links) if passage.part else []
    listed = passage.metadata.get("links")
    if isinstance(listed, list):
        links += listed
    if "://" in passage.text:
        links += _URL.findall(passage.text)
    return np.array([_address(str(link)) for link in links], np.uint32)


def definition_name(symbol: str) -> int:
    """Return the hash by which the passage that defines this symbol in code is named."""
    return _address(f"={symbol}")


def part_name(label: str, number: str) -> int:
    """Return the hash that names a numbered part, such as "Article 12", in any case."""
    return _address(f"{label} {number}".lower())


def _address(text: str) -> int:
    """Return the hash of an address without its scheme, marked to differ from a term's."""
    bare = text.removeprefix("https://").removeprefix("http://").rstrip("/")
    return crc32(f"://{bare}".encode(errors="replace"))


def _hashed(terms: Sequence[Term]) -> int:
    """Return one name for a run of terms, the same that `phrases_in` gives it."""
    name = 0
    for term in terms:
        name = (name * _FACTOR + term) & 0xFFFFFFFF
    return name


def term_sequence(passage: Passage, analyzer: Analyzer) -> bytes:
    """Return a passage as stored for BM25: its header and terms, as little-endian uint32.

    The terms are those of its title, own heading, outer headings, file's path and body.
    """
    title, heading, outer, body = map(analyzer.terms, passage.indexed_parts)
    path = passage.metadata.get("source")
    if isinstance(path, str) and passage.document_id.startswith(path) and path != passage.title:
        outer += analyzer.terms(path.replace("/", " "))  # a file is found by its name too
    header = [len(title), len(heading), *names_of(passage, analyzer)]
    return np.array([*header, *title, *heading, *outer, *body], "<u4").tobytes()


def idf(holders: int, passages: int) -> float:
    """Return BM25's inverse document frequency of a term that so many of the passages hold."""
    return math.log1p(max(passages - holders + 0.5, 0.5) / (holders + 0.5))


@dataclass(frozen=True)
class TermStatistics:
    """What BM25 needs to know of a corpus."""

    passages: int
    mean_length: float
    rarities: Callable[[Collection[Term]], list[float]]
    """The IDF of each of the terms."""
    bearers: Callable[[Iterable[int]], list[int]]
    """How many passages go by each of the names."""
    known: Callable[[Names], Names]
    """Those of the names that some passage goes by."""
    own_rarity: Callable[[Iterable[Term]], float] = lambda terms: 0.0
    """Under a filter: `Sample.rarity` among the passages that it lets through."""


class Sample:
    """The terms of some passages, from which to tell how rare a term is among them."""

    def __init__(self, sequences: Collection[bytes]) -> None:
        self._size = len(sequences)
        held = [np.unique(np.frombuffer(sequence, "<u4")[HEADER:]) for sequence in sequences]
        self._terms = np.sort(np.concatenate([np.empty(0, np.uint32), *held]))

    def rarity(self, terms: Iterable[Term]) -> float:
        """Return the sum of the terms' IDFs, where 1 is that of a term which no passage holds."""
        wanted = np.fromiter(terms, np.uint32)
        holders = self._terms.searchsorted(wanted, "right") - self._terms.searchsorted(wanted)
        each = np.log1p((self._size - holders + 0.5) / (holders + 0.5))
        return float(each.sum() / np.log1p(2 * self._size + 1))
