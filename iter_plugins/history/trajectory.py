"""One agent run: the live history, the log record and the training input alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from iter_plugins.core.passages import Hit, Passage


@dataclass
class Search:
    query: str
    hits: list[Hit]
    already_seen: list[str] = field(default_factory=list)
    encoded_query: str = ""
    call: int = 0
    """The position of its tool call within the turn."""


@dataclass
class Turn:
    """One reply of the model: its reasoning, and the searches and visits that it asked for."""

    id: str
    after: str | None = None
    reasoning: str = ""
    searches: list[Search] = field(default_factory=list)
    visits: list[Passage] = field(default_factory=list)

    def add_search(self, search: Search) -> None:
        """Record a search in call order. A retried call replaces its earlier record."""
        others = [s for s in self.searches if (s.call, s.query) != (search.call, search.query)]
        self.searches = sorted([*others, search], key=lambda s: s.call)

    def add_visit(self, passage: Passage) -> None:
        self.visits = [*(visit for visit in self.visits if visit.id != passage.id), passage]

    def narrow(self, call: int, ids: Sequence[str]) -> None:
        """Keep only the hits of one call that reached the model."""
        for search in self.searches:
            if search.call == call:
                search.hits = [hit for hit in search.hits if hit.id in ids]


@dataclass
class Trajectory:
    id: str
    question: str
    turns: list[Turn] = field(default_factory=list)
    answer: str | None = None
    simulated: bool = False
    gold: str | None = None
    """The right answer, where a run file gives it."""

    @property
    def searches(self) -> list[Search]:
        return [search for turn in self.turns for search in turn.searches]

    @property
    def visits(self) -> list[Passage]:
        return [visit for turn in self.turns for visit in turn.visits]


def line_of_turns(turns: Mapping[str, Turn], last: str | None) -> list[Turn]:
    """The turns that lead up to `last`, oldest first, without branches that were abandoned."""
    line: dict[str, Turn] = {}
    while last is not None and last in turns and last not in line:
        line[last] = turns[last]
        last = turns[last].after
    return list(reversed(line.values()))


def search_behind(turns: Sequence[Turn], passage_id: str) -> Search | None:
    """The search that a visit belongs to: that of the latest turn that returned the passage."""
    for turn in reversed(turns):
        for search in turn.searches:
            if any(hit.id == passage_id for hit in search.hits):
                return search
    return None
