"""A passage as the terms that it holds, in the form that an index stores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from iter_plugins.core.passages import Passage
from iter_plugins.core.words import Analyzer, Term

TITLE_WEIGHT = 0.25
"""What a term of the title or heading adds to its BM25 in the whole text."""
HEADER = 2
"""A sequence starts with two counts: of the title's terms, and of the heading's after them."""


def term_sequence(passage: Passage, analyzer: Analyzer) -> bytes:
    """Little-endian 32-bit numbers."""
    title, heading, *rest = map(analyzer.terms, passage.indexed_parts)
    numbers = [len(title), len(heading), *title, *heading, *(t for terms in rest for t in terms)]
    return np.array(numbers, "<u4").tobytes()


@dataclass(frozen=True)
class TermStatistics:
    """What BM25 needs to know of a corpus."""

    passages: int
    mean_length: float
    frequency: Callable[[Term], int]
    """How many passages hold a term."""
