"""The parts of a run, and their JSON form in logs, dumps and tool results."""

from __future__ import annotations

import base64
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, zip_longest
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.passages import (
    Hit,
    Part,
    Passage,
    PassageKey,
    json_safe,
)
from iter_plugins.core.places import place_of


@dataclass(frozen=True, eq=False)
class Considered:
    ids: list[str]
    documents: list[str]
    """For each, the document that it is a piece of, or nothing."""
    signals: list[str]
    values: NDArray[np.float64]
    """By candidate and signal."""

    def record(self) -> dict[str, Any]:
        packed = base64.b64encode(self.values.astype("<f2").tobytes()).decode()
        return vars(self) | {"values": packed, "documents": self.documents * any(self.documents)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        ids, signals = record["ids"], record["signals"]
        values = np.frombuffer(base64.b64decode(record["values"]), "<f2").astype(float)
        documents = record["documents"] or [""] * len(ids)
        return cls(ids, documents, signals, values.reshape(len(ids), len(signals)))


Json = dict[str, Any]
_PLAIN_FIELDS = ("query", "already_seen", "encoded_query", "call")


class Snippet(NamedTuple):
    heading: str
    """The one that the lines stand under, if the passage holds it."""
    text: str


@dataclass
class Search:
    """A query, and the hits that reached the model."""

    query: str
    hits: list[Hit]
    already_seen: list[str] = field(default_factory=list)
    encoded_query: str = ""
    call: int = 0
    """The position of its tool call within the turn."""

    leads: list[Hit] = field(default_factory=list)
    copies: list[Hit] = field(default_factory=list)
    """These and the leads were only named. They can be opened, but do not count as given."""
    snippets: list[Snippet] = field(default_factory=list)
    """One for each hit, if a tool showed them or the search is logged."""
    considered: Considered | None = field(default=None, compare=False, repr=False)
    """Kept for a search that is logged."""
    pattern: str | None = None
    """Set for a call of `find`. `query` then holds its plain words."""
    where: Sequence[str] = ()
    excerpts: Mapping[str, str] = field(default_factory=dict)
    """The lines that `find` showed of its leads."""
    is_whole: bool = False
    """The hits were returned with all their text, whatever the snippets."""
    source: str = ""
    """The name of the source, as an agent may have several."""
    keeps_text: bool = field(default=False, compare=False, repr=False)
    """Its record holds the hits' text, as no lookup gives that back."""
    withheld: int = field(default=0, compare=False, repr=False)
    """For tracers: as in `SearchResult`."""
    summary_checksum: int | None = field(default=None, compare=False, repr=False)
    """Of the output of the user's tool, if that has reworded all the hits."""

    @property
    def openable(self) -> list[Hit]:
        return [*self.hits, *self.leads, *self.copies]

    def record(
        self, with_text: bool = False, with_metadata: bool = False, with_details: bool = False
    ) -> Json:
        """The search as JSON.

        Args:
            with_text, with_metadata: For sources in which a passage cannot be looked up again.
            with_details: For a log, to explain the hits and to fit the ranker.
        """

        def listed(hit: Hit, *, is_hit: bool = False, snippet: Snippet | None = None) -> Json:
            is_shown = is_hit or hit.id in self.excerpts
            optional = {
                "document": hit.part and hit.part.document,
                "digest": is_shown and hit.text_digest,
                "place": is_shown and place_of(hit),
                "snippet": snippet and list(snippet),
                "excerpt": self.excerpts.get(hit.id),
                "text": (with_text if is_hit else with_metadata) and hit.text,
                "metadata": with_metadata and json_safe(hit.metadata),
                "full_text": with_metadata and hit.full_text,
            }
            if is_hit and with_details:
                optional["signals"] = {name: round(part, 3) for name, part in hit.signals.items()}
            return {"id": hit.id, "title": hit.title, "score": round(hit.score, 5)} | _filled(
                optional
            )

        record = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        record["hits"] = [
            listed(hit, is_hit=True, snippet=snippet)
            for hit, snippet in zip_longest(self.hits, self.snippets)
        ]
        if self.pattern is not None:
            record["pattern"] = self.pattern
        optional = {
            "leads": list(map(listed, self.leads)),
            "copies": list(map(listed, self.copies)),
            "where": list(self.where),
            "is_whole": self.is_whole,
            "source": self.source,
            "considered": with_details and self.considered and self.considered.record(),
        }
        return record | _filled(optional)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Reads every version of the format."""
        if not isinstance(record["query"], str):
            raise TypeError("the query is not text")
        hits, leads, copies = (_passages_in(record, kind) for kind in ("hits", "leads", "copies"))
        return cls(
            record["query"],
            list(map(_hit_of, hits)),
            record["already_seen"],
            record.get("encoded_query", ""),
            record["call"],
            list(map(_hit_of, leads)),
            list(map(_hit_of, copies)),
            [Snippet(*hit["snippet"]) for hit in hits if "snippet" in hit],
            Considered.from_record(record["considered"]) if "considered" in record else None,
            record.get("pattern"),
            record.get("where", ()),
            {lead["id"]: lead["excerpt"] for lead in leads if "excerpt" in lead},
            record.get("is_whole", False),
            record.get("source", ""),
            keeps_text=any("text" in hit for hit in hits),
        )

    def narrowed(self, ids: Sequence[str]) -> Search:
        is_kept = [hit.id in ids for hit in self.hits]
        hits, snippets = list(compress(self.hits, is_kept)), list(compress(self.snippets, is_kept))
        return replace(self, hits=hits, snippets=snippets)


@dataclass(frozen=True, kw_only=True)
class Visit(Passage):
    """One read: the id that was opened, and the text that was shown."""

    covers: Sequence[PassageKey] = ()
    """The passages in that text, if they are not just the one that was opened."""
    listed: Sequence[str] = ()
    """The ids that it only named, such as those of its neighbours."""
    excerpts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The other messages of a thread, by id: the digest, and the text that was shown."""
    source: str = field(default="", compare=False)

    @classmethod
    def of(cls, opened: Passage, covered: Sequence[Passage] = (), **changes: Any) -> Self:
        fields = {name: getattr(opened, name) for name in Passage.__dataclass_fields__}
        return cls(**fields | changes, covers=[passage.key for passage in covered])

    @property
    def keys(self) -> Sequence[PassageKey]:
        """What counts as read."""
        return self.covers or [self.key]

    @property
    def labels(self) -> list[str]:
        """What evidence may call the things that were read."""
        return list(dict.fromkeys([self.id, *(name for name, _ in self.covers), self.document_id]))

    def record(self) -> Json:
        record = {"id": self.id, "title": self.title, "text": self.text, "digest": self.text_digest}
        further = {
            "document": self.part and self.part.document,
            "covers": [list(key) for key in self.covers],
            "listed": list(self.listed),
            "excerpts": dict(self.excerpts),
            "place": place_of(self),
        }
        return record | _filled(further)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            id=record["id"],
            title=record["title"],
            text=record["text"],
            text_digest=record.get("digest", ""),
            part=Part(document=record["document"]) if "document" in record else None,
            covers=[(name, digest) for name, digest in record.get("covers", ())],
            listed=record.get("listed", ()),
            excerpts=record.get("excerpts", {}),
            metadata=record.get("place", {}),
        )


def _filled(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def _hit_of(fields: Json) -> Hit:
    return Hit(
        id=fields["id"],
        title=fields["title"],
        text=fields.get("text", ""),
        score=fields["score"],
        metadata=fields.get("metadata") or fields.get("place", {}),
        text_digest=fields.get("digest", ""),
        part=Part(document=fields["document"]) if "document" in fields else None,
        signals=fields.get("signals", {}),
        full_text=fields.get("full_text", ""),
    )


def _passages_in(search: Mapping[str, Any], kind: str) -> list[Json]:
    """A search's hits, leads or copies, with the fields that version 1 kept beside them."""
    passages = [dict(passage) for passage in search.get(kind, ())]
    if kind == "hits":
        for table, name in (("digests", "digest"), ("snippets", "snippet")):
            for passage, value in zip(passages, search.get(table, ()), strict=False):
                passage[name] = value
    for passage in passages:
        name = passage["id"]
        if name in search.get("sources", ()):
            passage["place"] = {"source": search["sources"][name]}
        for table, own in (("documents", "document"), ("places", "place"), ("signals", "signals")):
            if name in search.get(table, ()):
                passage[own] = search[table][name]
        if name in search.get("excerpts", ()):
            passage["digest"], passage["excerpt"] = search["excerpts"][name]
    return passages


@dataclass(frozen=True)
class Step:
    """Where a graph, chain or workflow was when it searched without a tool call."""

    stage: Hashable = None
    branch: Hashable = None
    """Steps of one stage run side by side, each in a branch."""
    has_failed: Callable[[], bool] = lambda: False
    """If so it may be tried again, and must get the same results."""
    may_repeat: bool = False
    """It is one of a chain's parallel parts, which expect the same results for the same query."""

    def runs_beside(self, other: Step) -> bool:
        return self.stage == other.stage and self.branch != other.branch


@dataclass
class Turn:
    """One reply of the model: its reasoning, and the searches and visits that it asked for."""

    id: str
    after: str | None = None
    """The id of the turn before it."""
    reasoning: str = ""
    searches: list[Search] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)
    step: Step | None = field(default=None, compare=False, repr=False)

    def add_search(self, search: Search) -> None:
        """Record a search in call order. A retried call replaces its earlier record."""
        key = (search.call, search.query, search.source)
        others = [s for s in self.searches if (s.call, s.query, s.source or search.source) != key]
        self.searches = sorted([*others, search], key=lambda s: s.call)

    def add_visit(self, visit: Visit) -> None:
        """A retried call replaces its earlier record. Another page is another visit."""
        page = (visit.id, visit.covers)
        self.visits = [*(other for other in self.visits if (other.id, other.covers) != page), visit]

    def hits_of(self, call: int) -> list[Hit]:
        return [hit for search in self.searches if search.call == call for hit in search.hits]

    def narrow(self, call: int, ids: Sequence[str]) -> None:
        """Keep only the hits of one call that reached the model."""
        self.searches = [s.narrowed(ids) if s.call == call else s for s in self.searches]


class Origin(NamedTuple):
    search: Search
    passage: Passage
    """What the search surfaced: the opened passage itself, or a piece of the opened document."""


def origin_of(turns: Sequence[Turn], visit: Visit) -> Origin | None:
    """The latest search that showed or listed what was opened, or led to a page that named it."""
    surfaced = [
        (search, hit)
        for turn in reversed(turns)
        for kind in ("hits", "leads", "copies")
        for search in turn.searches
        for hit in getattr(search, kind)
    ]

    def first(fits: Callable[[Hit], bool]) -> Origin | None:
        for search, hit in surfaced:
            if fits(hit):
                is_whole = hit.id == visit.id or not hit.text
                return Origin(search, replace(visit, id=hit.id, part=hit.part) if is_whole else hit)
        return None

    def through_a_page() -> Origin | None:
        for at, turn in enumerate(turns):
            for page in turn.visits:
                if page.id != visit.id and visit.id in (*page.listed, *dict(page.covers)):
                    return (found := origin_of(turns[:at], page)) and Origin(found.search, visit)
        return None

    on_page = dict(visit.covers)
    return (
        first(lambda hit: hit.id == visit.id)
        or first(lambda hit: hit.id in on_page and hit.document_id == visit.document_id)
        or through_a_page()
        or first(lambda hit: hit.document_id == visit.document_id)
    )
