"""A passage as the terms that it holds, in the form that an index stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from iter_plugins.core.mentions import NAME_SLOTS, Names, names_of
from iter_plugins.core.passages import Passage
from iter_plugins.core.words import Analyzer, Term

TITLE_WEIGHT = 0.25
"""What a term of the title or heading adds to its BM25 in the whole text."""
HEADER = 2 + NAME_SLOTS
"""A sequence starts with the count of the title's terms, that of the heading's, and its names."""


def term_sequence(passage: Passage, analyzer: Analyzer) -> bytes:
    """Little-endian 32-bit numbers."""
    title, heading, outer, body = map(analyzer.terms, passage.indexed_parts)
    header = [len(title), len(heading), *names_of(passage, analyzer)]
    return np.array([*header, *title, *heading, *outer, *body], "<u4").tobytes()


@dataclass(frozen=True)
class TermStatistics:
    """What BM25 needs to know of a corpus."""

    passages: int
    mean_length: float
    rarity: Callable[[Term], float]
    """BM25's inverse document frequency."""
    bearers: Callable[[Iterable[int]], list[int]]
    """How many passages go by each of the names."""
    known: Callable[[Names], Names]
    """Those of the names that some passage goes by."""
