"""Select: from scored candidates to hits, without repeats and copies."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from iter_plugins.core.passages import PassageKey
from iter_plugins.encoders.profiles import Repeats
from iter_plugins.history.context import Seen
from iter_plugins.history.guessing import ids_quoted
from iter_plugins.ranking.terms import Pool
from iter_plugins.search.copies import CopyFinder
from iter_plugins.sources.base import Candidate

_DEEPEST_FOR_COPIES = 2_000
"""A source is asked again for hits to replace copies until it was asked for this many."""


@dataclass
class Selection:
    """What a selector chose, as positions among the candidates, best first."""

    finder: CopyFinder | None
    missing: int
    """How many of the k places are still empty, or could be filled only with a makeshift."""
    hits: list[int] = field(default_factory=list)
    already_seen: list[int] = field(default_factory=list)
    copies: list[int] = field(default_factory=list)
    leads: list[int] = field(default_factory=list)

    def is_original(self, at: int, *, notes_copy: bool = True) -> bool:
        """Return whether the candidate repeats nothing so far.

        If so, later candidates are compared with it. If not, `notes_copy` adds it to `copies`.
        """
        if self.finder is None:
            return True
        if not self.finder.is_copy(at):
            self.finder.keep(at)
            return True
        if notes_copy:
            self.copies.append(at)
        return False


@dataclass(frozen=True)
class Selector:
    """Takes the best k new passages. The search tool has a subclass that takes documents."""

    k: int
    folds_copies: bool = True

    @property
    def further(self) -> int:
        """How many candidates it needs beyond the hits."""
        return 0

    def deepest(self, chosen: Selection) -> int:
        """Return how many candidates are worth asking for to fill the places that are missing."""
        return _DEEPEST_FOR_COPIES

    def select(self, pool: Pool, order: Sequence[int], is_withheld: Sequence[bool]) -> Selection:
        """Choose the best new candidates, and note the withheld ones among the best k of all."""
        finder = CopyFinder(pool.candidates) if self.folds_copies else None
        chosen = Selection(finder, missing=self.k)
        chosen.already_seen = [at for at in order[: self.k] if is_withheld[at]]
        # A copy ranks beside its original, so the given ones that matter are among the candidates.
        for at in order:
            if chosen.finder and is_withheld[at]:
                chosen.finder.keep(at)
        self.take(chosen, [at for at in order if not is_withheld[at]], pool)
        return chosen

    def take(self, chosen: Selection, new: Sequence[int], pool: Pool) -> None:
        """Fill `chosen` with hits from the positions in `new`, which are best first.

        Copies take the places that are left over, which still count as missing.
        """
        for at in new:
            if not chosen.missing:
                break
            if chosen.is_original(at):
                chosen.hits.append(at)
                chosen.missing -= 1
        # A retriever returns k passages, so copies take the places that nothing else can.
        chosen.hits += chosen.copies[: chosen.missing]
        del chosen.copies[: chosen.missing]


def withheld_keys(seen: Seen, repeats: Repeats) -> set[PassageKey]:
    """Return the passages that the repeat policy keeps from being hits again."""
    if repeats == "show":
        return set()
    return seen.read | seen.given if repeats == "hide" else set(seen.read)


def mark_withheld(
    candidates: Sequence[Candidate], withheld: Set[PassageKey], unrecorded: Sequence[str]
) -> list[bool]:
    """Return for each candidate whether it is in `withheld`, or quoted in `unrecorded`.

    `unrecorded` are tool outputs whose hits are known only by their text. A key with an empty
    digest withholds any text of its id.
    """
    passages = [candidate.passage for candidate in candidates]
    quoted = {found for output in unrecorded for found in ids_quoted(output, passages)}
    return [
        passage.key in withheld or (passage.id, "") in withheld or passage.id in quoted
        for passage in passages
    ]
