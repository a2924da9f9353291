"""The parts of a run, and their JSON form in logs, dumps and tool results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from iter_plugins.core.passages import Hit, Passage, json_safe

Record = dict[str, Any]


@dataclass
class Search:
    """A query, and the hits that reached the model."""

    query: str
    hits: list[Hit]
    already_seen: list[str] = field(default_factory=list)
    encoded_query: str = ""
    call: int = 0
    """The position of its tool call within the turn."""

    def record(self, with_text: bool = False, with_metadata: bool = False) -> Record:
        hits = [
            {"id": hit.id, "title": hit.title, "score": round(hit.score, 5)}
            | ({"text": hit.text} if with_text else {})
            | ({"metadata": json_safe(hit.metadata)} if with_metadata else {})
            for hit in self.hits
        ]
        # Beside the hits, where release 0.1 overlooks them and can still read the log.
        return vars(self) | {"hits": hits, "digests": [hit.text_digest for hit in self.hits]}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        if not isinstance(record["query"], str):
            raise TypeError("the query is not text")
        digests = record.get("digests") or [""] * len(record["hits"])
        hits = [
            Hit(**{"text": "", "text_digest": digest} | hit)
            for hit, digest in zip(record["hits"], digests, strict=True)
        ]
        encoded = record.get("encoded_query", "")
        return cls(record["query"], hits, record["already_seen"], encoded, record["call"])


@dataclass
class Turn:
    """One reply of the model: its reasoning, and the searches and visits that it asked for."""

    id: str
    after: str | None = None
    """The id of the turn before it."""
    reasoning: str = ""
    searches: list[Search] = field(default_factory=list)
    visits: list[Passage] = field(default_factory=list)

    def add_search(self, search: Search) -> None:
        """Record a search in call order. A retried call replaces its earlier record."""
        others = [s for s in self.searches if (s.call, s.query) != (search.call, search.query)]
        self.searches = sorted([*others, search], key=lambda s: s.call)

    def add_visit(self, passage: Passage) -> None:
        self.visits = [*(visit for visit in self.visits if visit.id != passage.id), passage]

    def hits_of(self, call: int) -> list[Hit]:
        return [hit for search in self.searches if search.call == call for hit in search.hits]

    def narrow(self, call: int, ids: Sequence[str]) -> None:
        """Keep only the hits of one call that reached the model."""
        self.searches = [
            replace(s, hits=[hit for hit in s.hits if hit.id in ids]) if s.call == call else s
            for s in self.searches
        ]


def visit_record(visit: Passage) -> Record:
    return {"id": visit.id, "title": visit.title, "text": visit.text, "digest": visit.text_digest}


def visit_from(record: Mapping[str, Any]) -> Passage:
    digest = record.get("digest", "")
    return Passage(id=record["id"], title=record["title"], text=record["text"], text_digest=digest)


def search_behind(turns: Sequence[Turn], passage_id: str) -> Search | None:
    """The search that a visit belongs to: that of the latest turn that returned the passage."""
    for turn in reversed(turns):
        for search in turn.searches:
            if any(hit.id == passage_id for hit in search.hits):
                return search
    return None
