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
MOST_BEARERS = 3
"""A name that more passages share, such as a channel's, points to none of them."""
_LONGEST_NAME = 8
_FACTOR = 0x9E3779B1
_QUALIFIER = re.compile(r" \([^()]{1,60}\)$")
_OPENING_LINE = re.compile(r"(?:#+ )?([^\n]{1,100})(?<![.:,])\n")
NUMBERED_PART = re.compile(
    r"\b([^\W\d_]{3,})\.?\s+(\d{1,3}(?:\.\d{1,3})*[A-Za-z]?|[IVX]{1,5}|[A-Z])\b(?![.,]\d)"
)
"""A label and a number, as in "Article 12", "Item 7A" or "Annex II"."""
_URL = re.compile(r"https?://[^\s<>\"')\]]{1,500}(?<![.,;:!?])")


def title_terms(passage: Passage, analyzer: Analyzer) -> list[Term]:
    """As other texts would write it: "Mercury (planet)" is mentioned as Mercury."""
    line = None if passage.title else _OPENING_LINE.match(passage.text)
    terms = analyzer.terms(_QUALIFIER.sub("", line[1] if line else passage.title))
    return terms if len(terms) <= _LONGEST_NAME else []


def names_of(passage: Passage, analyzer: Analyzer) -> list[int]:
    """Its title, its address, its anchor's address, and its identifier. 0 stands for none."""
    metadata, part = passage.metadata, passage.part
    is_first = part is None or not part.start or bool(part.before)
    address = next(iter(locations_in(metadata)), passage.document_id)
    label = passage.document_id if is_first else ""
    if part and part.headings and passage.opens_section:
        label = part.headings[-1].partition(" ")[0]
    codes = analyzer.codes(label) if " " not in label else []
    if part and part.opens and passage.is_code:
        codes = [definition_name(part.headings[-1])]
    elif part and part.headings and passage.opens_section and not codes:
        codes = [
            part_name(*found)
            for found in NUMBERED_PART.findall(part.headings[-1])[:1]
            if part.headings[-1].startswith(found[0])
        ]
    opens_anchor = "anchor" in metadata and (is_first or passage.text.startswith("#"))
    return [
        _hashed(title_terms(passage, analyzer)) if is_first else 0,
        _address(address) if is_first else 0,
        _address(f"{address}#{metadata['anchor']}") if opens_anchor else 0,
        codes[0] if len(codes) == 1 else 0,
    ]


def phrases_in(terms: Sequence[Term] | Names) -> Names:
    """Every run of neighbouring terms that could be a name."""
    found = [sequence := np.asarray(terms, np.uint32)]
    for length in range(1, min(_LONGEST_NAME, len(sequence))):
        found.append(found[-1][:-1] * np.uint32(_FACTOR) + sequence[length:])
    return np.concatenate(found)


def addresses_in(passage: Passage) -> Names:
    """Where its hyperlinks lead: to an anchor, or else to the page."""
    links = passage.metadata.get("links")
    links = [
        *(passage.part.links if passage.part else ()),
        *(links if isinstance(links, list) else ()),
    ]
    links += _URL.findall(passage.text) if "://" in passage.text else []
    return np.array([_address(str(link)) for link in links], np.uint32)


def definition_name(symbol: str) -> int:
    return _address(f"={symbol}")


def part_name(label: str, number: str) -> int:
    """Of a part such as "Article 12"."""
    return _address(f"{label} {number}".lower())


def _address(text: str) -> int:
    """Marked, so that it is never the same as a term."""
    bare = text.removeprefix("https://").removeprefix("http://").rstrip("/")
    return crc32(f"://{bare}".encode(errors="replace"))


def _hashed(terms: Sequence[Term]) -> int:
    name = 0
    for term in terms:
        name = (name * _FACTOR + term) & 0xFFFFFFFF
    return name


TITLE_WEIGHT = 0.25
"""What a term of the title or heading adds to its BM25 in the whole text."""
HEADER = 2 + NAME_SLOTS
"""A sequence starts with the count of the title's terms, that of the heading's, and its names."""


def term_sequence(passage: Passage, analyzer: Analyzer) -> bytes:
    """Little-endian 32-bit numbers."""
    title, heading, outer, body = map(analyzer.terms, passage.indexed_parts)
    path = passage.metadata.get("source")
    if isinstance(path, str) and passage.document_id.startswith(path) and path != passage.title:
        outer += analyzer.terms(path.replace("/", " "))  # a file is found by its name too
    header = [len(title), len(heading), *names_of(passage, analyzer)]
    return np.array([*header, *title, *heading, *outer, *body], "<u4").tobytes()


def idf(holders: int, passages: int) -> float:
    """BM25's inverse document frequency of a term that so many of the passages hold."""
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
    """The terms of some passages."""

    def __init__(self, sequences: Collection[bytes]) -> None:
        self._size = len(sequences)
        held = [np.unique(np.frombuffer(one, "<u4")[HEADER:]) for one in sequences]
        self._terms = np.sort(np.concatenate([np.empty(0, np.uint32), *held]))

    def rarity(self, terms: Iterable[Term]) -> float:
        """Of all together, where 1 is that of a term which no passage holds."""
        wanted = np.fromiter(terms, np.uint32)
        holders = self._terms.searchsorted(wanted, "right") - self._terms.searchsorted(wanted)
        each = np.log1p((self._size - holders + 0.5) / (holders + 0.5))
        return float(each.sum() / np.log1p(2 * self._size + 1))
