"""Select: from scored candidates to hits, without the repeats."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from iter_plugins.core.passages import Hit, PassageKey
from iter_plugins.core.profile import Repeats
from iter_plugins.history.context import Seen
from iter_plugins.history.guessing import ids_quoted
from iter_plugins.history.records import Search
from iter_plugins.ranking.term_counts import Scores
from iter_plugins.sources.base import Candidate


@dataclass(frozen=True)
class SearchResult:
    """What one search found."""

    hits: list[Hit]
    """Best first."""
    already_seen: list[Hit]
    """Withheld passages that would have ranked among the hits."""
    encoded_query: str
    """The exact text that the encoder got."""

    @property
    def hits_or_repeats(self) -> list[Hit]:
        """For a caller that cannot be told "nothing new": repeats beat an empty list."""
        return self.hits or self.already_seen

    def as_search(self, query: str, call: int) -> Search:
        withheld = [hit.id for hit in self.already_seen]
        return Search(query, list(self.hits), withheld, self.encoded_query, call)


def withheld_keys(seen: Seen, repeats: Repeats) -> set[PassageKey]:
    if repeats == "show":
        return set()
    return seen.read | seen.given if repeats == "hide" else set(seen.read)


def mark_withheld(
    candidates: Sequence[Candidate], withheld: Set[PassageKey], unrecorded: Sequence[str]
) -> list[bool]:
    """`unrecorded` are tool outputs whose hits are known only by their text."""
    passages = [candidate.passage for candidate in candidates]
    quoted = {found for output in unrecorded for found in ids_quoted(output, passages)}
    return [p.key in withheld or (p.id, "") in withheld or p.id in quoted for p in passages]


def select(
    candidates: Sequence[Candidate],
    scores: Scores,
    is_withheld: Sequence[bool],
    wanted: int,
    k: int,
) -> tuple[list[Hit], list[Hit]]:
    """The best `wanted` new hits, and the withheld ones among the best k of all."""

    def hit(at: int) -> Hit:
        candidate = candidates[at]
        fields: dict[str, Any] = {"original": candidate.original, "score": float(scores[at])}
        return Hit(**vars(candidate.passage) | fields)

    order = np.argsort(-scores, kind="stable").tolist()
    new = [at for at in order if not is_withheld[at]][:wanted]
    return [hit(at) for at in new], [hit(at) for at in order[:k] if is_withheld[at]]
