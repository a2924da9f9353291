"""The parts of a run, and their JSON form in logs, dumps and tool results."""

from __future__ import annotations

import base64
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, zip_longest
from operator import attrgetter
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
    """A search's best candidates with their signals, which are logged to fit the ranker."""

    ids: list[str]
    documents: list[str]
    """For each candidate, the id of the document that it is a chunk of, or ""."""
    signals: list[str]
    """The signals' names."""
    values: NDArray[np.float64]
    """A row for each candidate, and a column for each signal."""

    def record(self) -> dict[str, Any]:
        """Return the candidates as JSON, with the values as base64 float16."""
        return {
            "ids": self.ids,
            "documents": list(self.documents) if any(self.documents) else [],
            "signals": self.signals,
            "values": base64.b64encode(self.values.astype("<f2").tobytes()).decode(),
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the candidates that `record` wrote, with values at float16's precision."""
        ids = record["ids"]
        signals = record["signals"]
        values = np.frombuffer(base64.b64decode(record["values"]), "<f2").astype(float)
        documents = record["documents"] or [""] * len(ids)
        return cls(ids, documents, signals, values.reshape(len(ids), len(signals)))


Json = dict[str, Any]
_PLAIN_FIELDS = ("query", "already_seen", "encoded_query", "call")
"""The fields of a search that its record holds as they are."""


class Snippet(NamedTuple):
    """The lines of a hit that a tool showed."""

    heading: str
    """The heading that the lines stand under, if the passage holds it."""
    text: str


@dataclass
class Search:
    """One search of a run: a query, and the hits that reached the model."""

    query: str
    """What was searched for."""
    hits: list[Hit]
    """The hits, best first. Read from a log, they have their text only if the log kept it."""
    already_seen: list[str] = field(default_factory=list)
    """The ids of passages that would have been hits, and were withheld as repeats."""
    encoded_query: str = ""
    """The text that was sent to the encoder or store."""
    call: int = 0
    """The position of its tool call within the turn."""

    leads: list[Hit] = field(default_factory=list)
    """The further documents that a tool listed. They can be opened, but do not count as given."""
    copies: list[Hit] = field(default_factory=list)
    """Passages that were passed over as copies of others. As leads, they do not count as given."""
    snippets: list[Snippet] = field(default_factory=list)
    """The heading and text of each hit's snippet, if a tool showed them or the search is logged."""
    considered: Considered | None = field(default=None, compare=False, repr=False)
    """The best candidates and their signals, to fit the ranker. Kept if the search is logged."""
    pattern: str | None = None
    """The pattern, if this was a call of `find`. `query` then holds its plain words."""
    where: Sequence[str] = ()
    """The conditions that the model added to the filter, such as "page>=3"."""
    excerpts: Mapping[str, str] = field(default_factory=dict)
    """The lines that `find` showed of its leads, by id."""
    is_whole: bool = False
    """Whether the hits were returned with all their text, whatever the snippets."""
    source: str = ""
    """The name of the source, as an agent may have several."""
    keeps_text: bool = field(default=False, compare=False, repr=False)
    """Whether its record holds the hits' text, as the source cannot look that up again."""
    withheld: int = field(default=0, compare=False, repr=False)
    """For tracing: how many of the best k gave way to others, as in `SearchResult`."""
    summary_checksum: int | None = field(default=None, compare=False, repr=False)
    """The checksum of the output of the user's own tool, if that has reworded all the hits."""

    @property
    def openable(self) -> list[Hit]:
        """The hits, leads and copies: all that the model can open after this search."""
        return [*self.hits, *self.leads, *self.copies]

    def record(
        self, with_text: bool = False, with_metadata: bool = False, with_details: bool = False
    ) -> Json:
        """Return the search as JSON, in the form that logs, dumps and tool records hold.

        Args:
            with_text: Include the hits' text, for a source that cannot look it up again.
            with_metadata: Include every passage's metadata and `full_text`, and the text of leads
                and copies, for such a source.
            with_details: Include the hits' signals and the candidates that were considered, so
                that a log can explain the hits and fit the ranker.
        """

        def entry(hit: Hit, *, is_hit: bool = False, snippet: Snippet | None = None) -> Json:
            is_shown = is_hit or hit.id in self.excerpts
            has_text = with_text if is_hit else with_metadata
            optional: Json = {
                "document": hit.part.document if hit.part else None,
                "digest": hit.text_digest if is_shown else None,
                "place": place_of(hit) if is_shown else None,
                "snippet": list(snippet) if snippet else None,
                "excerpt": self.excerpts.get(hit.id),
                "text": hit.text if has_text else None,
                "metadata": json_safe(hit.metadata) if with_metadata else None,
                "full_text": hit.full_text if with_metadata else None,
            }
            if is_hit and with_details:
                optional["signals"] = {name: round(part, 3) for name, part in hit.signals.items()}
            required = {"id": hit.id, "title": hit.title, "score": round(hit.score, 5)}
            return required | _filled(optional)

        record = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        record["hits"] = [
            entry(hit, is_hit=True, snippet=snippet)
            for hit, snippet in zip_longest(self.hits, self.snippets)
        ]
        if self.pattern is not None:
            record["pattern"] = self.pattern
        optional = {
            "leads": list(map(entry, self.leads)),
            "copies": list(map(entry, self.copies)),
            "where": list(self.where),
            "is_whole": self.is_whole,
            "source": self.source,
            "considered": self.considered.record() if with_details and self.considered else None,
        }
        return record | _filled(optional)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the search that a record describes.

        Args:
            record: What `record` returned, in any version of the format.
        """
        if not isinstance(record["query"], str):
            raise TypeError("the query is not text")
        hits = _passages_in(record, "hits")
        leads = _passages_in(record, "leads")
        copies = _passages_in(record, "copies")
        return cls(
            query=record["query"],
            hits=list(map(_hit_of, hits)),
            already_seen=record["already_seen"],
            encoded_query=record.get("encoded_query", ""),
            call=record["call"],
            leads=list(map(_hit_of, leads)),
            copies=list(map(_hit_of, copies)),
            snippets=[Snippet(*hit["snippet"]) for hit in hits if "snippet" in hit],
            considered=(
                Considered.from_record(record["considered"]) if "considered" in record else None
            ),
            pattern=record.get("pattern"),
            where=record.get("where", ()),
            excerpts={lead["id"]: lead["excerpt"] for lead in leads if "excerpt" in lead},
            is_whole=record.get("is_whole", False),
            source=record.get("source", ""),
            keeps_text=any("text" in hit for hit in hits),
        )

    def narrowed(self, ids: Sequence[str]) -> Search:
        """Return a copy with only some of the hits, and their snippets.

        Args:
            ids: The ids of the hits to keep.
        """
        is_kept = [hit.id in ids for hit in self.hits]
        hits = list(compress(self.hits, is_kept))
        snippets = list(compress(self.snippets, is_kept))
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
    """The name of the source, as an agent may have several."""

    @classmethod
    def of(cls, opened: Passage, covered: Sequence[Passage] = (), **changes: Any) -> Self:
        """Return a visit of `opened` whose text holds the `covered` passages, with `changes`."""
        fields = {name: getattr(opened, name) for name in Passage.__dataclass_fields__}
        return cls(**fields | changes, covers=[passage.key for passage in covered])

    @property
    def keys(self) -> Sequence[PassageKey]:
        """The keys of the passages that count as read."""
        return self.covers or [self.key]

    @property
    def labels(self) -> list[str]:
        """The ids by which evidence may name this read: its own, those covered, its document's."""
        return list(dict.fromkeys([self.id, *(name for name, _ in self.covers), self.document_id]))

    def record(self) -> Json:
        """Return the visit as JSON, in the form that logs, dumps and tool records hold."""
        record = {"id": self.id, "title": self.title, "text": self.text, "digest": self.text_digest}
        further = {
            "document": self.part.document if self.part else None,
            "covers": [list(key) for key in self.covers],
            "listed": list(self.listed),
            "excerpts": dict(self.excerpts),
            "place": place_of(self),
        }
        return record | _filled(further)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the visit that `record` wrote, with only its place as metadata, and no source."""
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
    """Return the fields that are not empty, false or None."""
    return {name: value for name, value in fields.items() if value}


def _hit_of(fields: Json) -> Hit:
    """Return the hit of a record's entry. Its place stands in for metadata that was not kept."""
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
    """Return a record's "hits", "leads" or "copies", with what version 1 kept beside them."""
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
    """Returns whether the step failed. It may then be retried, and must get the same results."""
    may_repeat: bool = False
    """It is one of a chain's parallel parts, which expect the same results for the same query."""

    def runs_beside(self, other: Step) -> bool:
        """Return whether the two steps are parallel branches of one stage."""
        return self.stage == other.stage and self.branch != other.branch


@dataclass
class Turn:
    """One reply of the model: its reasoning, and the searches and visits that it asked for."""

    id: str
    """Names the turn within its run."""
    after: str | None = None
    """The id of the turn before it, or None for the first."""
    reasoning: str = ""
    """What the model thought before its calls. Empty if that is not known."""
    searches: list[Search] = field(default_factory=list)
    """Its searches, in the order of their tool calls."""
    visits: list[Visit] = field(default_factory=list)
    """What it opened: passages with the id that was asked for, and the text that was shown."""
    step: Step | None = field(default=None, compare=False, repr=False)
    """Where a graph, chain or workflow was, if it searched without a tool call. Not logged."""

    def add_search(self, search: Search) -> None:
        """Record a search in call order.

        Args:
            search: Replaces an earlier one of the same call, query and source, as on a retry.
        """
        key = (search.call, search.query, search.source)
        others = [
            other
            for other in self.searches
            if (other.call, other.query, other.source or search.source) != key
        ]
        self.searches = sorted([*others, search], key=attrgetter("call"))

    def add_visit(self, visit: Visit) -> None:
        """Record a visit.

        Args:
            visit: Replaces an earlier one of the same page, as on a retry. Another page of the
                same document is another visit.
        """
        page = (visit.id, visit.covers)
        others = [other for other in self.visits if (other.id, other.covers) != page]
        self.visits = [*others, visit]

    def hits_of(self, call: int) -> list[Hit]:
        """Return the hits of all the searches of one tool call.

        Args:
            call: The call's position within the turn.
        """
        return [hit for search in self.searches if search.call == call for hit in search.hits]

    def narrow(self, call: int, ids: Sequence[str]) -> None:
        """Keep only those hits of one tool call that reached the model.

        Args:
            call: The call's position within the turn.
            ids: The ids of the hits to keep.
        """
        self.searches = [
            search.narrowed(ids) if search.call == call else search for search in self.searches
        ]


class Origin(NamedTuple):
    """The search that led to a visit."""

    search: Search
    passage: Passage
    """What the search surfaced: the opened passage itself, or a chunk of the opened document."""


def origin_of(turns: Sequence[Turn], visit: Visit) -> Origin | None:
    """Return the search that led to a visit with the passage it surfaced, or None if none did.

    The latest search that surfaced the opened id is preferred, then one that surfaced a passage on
    the opened page, then one that led to a page naming it, then one with any chunk of its document.
    """
    surfaced = [
        (search, hit)
        for turn in reversed(turns)
        for kind in ("hits", "leads", "copies")
        for search in turn.searches
        for hit in getattr(search, kind)
    ]

    def first(fits: Callable[[Hit], bool]) -> Origin | None:
        """Return the origin for the first surfaced hit that fits, or None."""
        for search, hit in surfaced:
            if fits(hit):
                is_whole = hit.id == visit.id or not hit.text
                return Origin(search, replace(visit, id=hit.id, part=hit.part) if is_whole else hit)
        return None

    def through_a_page() -> Origin | None:
        """Return the search behind the first other page that named the visit, or None."""
        for at, turn in enumerate(turns):
            for page in turn.visits:
                if page.id != visit.id and visit.id in (*page.listed, *dict(page.covers)):
                    origin = origin_of(turns[:at], page)
                    return Origin(origin.search, visit) if origin else None
        return None

    on_page = dict(visit.covers)
    return (
        first(lambda hit: hit.id == visit.id)
        or first(lambda hit: hit.id in on_page and hit.document_id == visit.document_id)
        or through_a_page()
        or first(lambda hit: hit.document_id == visit.document_id)
    )
