"""Select: from scored candidates to hits, without repeats and copies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from iter_plugins.core.passages import PassageKey
from iter_plugins.encoders.profiles import Repeats
from iter_plugins.history.context import Seen
from iter_plugins.history.guessing import ids_quoted
from iter_plugins.search.copies import CopyFinder
from iter_plugins.sources.base import Candidate

_RETURNS_WITHIN = 2
"""A shown document comes back if another of its parts is among so many best new passages."""
_OTHER_PARTS_WITHIN = 2
_HALF_RANK = 10
_QUESTION_IN_LEADS = 0.15


@dataclass(frozen=True)
class ByDocument:
    """Asks for what the search tool lists: one hit for each document, and leads."""

    leads: int = 0
    shown: Set[str] = frozenset()
    """The documents of which the run has been given a part."""
    listed: Set[str] = frozenset()
    """The documents that were leads before."""


@dataclass
class Selection:
    """Positions among the candidates, best first."""

    hits: list[int] = field(default_factory=list)
    already_seen: list[int] = field(default_factory=list)
    copies: list[int] = field(default_factory=list)
    leads: list[int] = field(default_factory=list)
    missing: int = 0
    """How many of the k places could not be filled without a copy or a shown document."""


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
    order: Sequence[int],
    is_withheld: Sequence[bool],
    k: int,
    finder: CopyFinder | None = None,
    by_document: ByDocument | None = None,
) -> Selection:
    """The best k new passages or documents, and the withheld ones among the best k of all."""
    chosen = Selection(already_seen=[at for at in order[:k] if is_withheld[at]], missing=k)
    # A copy ranks beside its original, so the given ones that matter are among the candidates.
    for at in order if finder else ():
        if finder and is_withheld[at]:
            finder.keep(at)
    new = [at for at in order if not is_withheld[at]]
    if by_document is not None:
        _take_documents(chosen, new, candidates, finder, by_document)
        return chosen
    for at in new:
        if not chosen.missing:
            break
        if _is_original(at, finder, chosen):
            chosen.hits.append(at)
            chosen.missing -= 1
    # A retriever returns k passages, so copies take the places that nothing else can.
    chosen.hits += chosen.copies[: chosen.missing]
    del chosen.copies[: chosen.missing]
    return chosen


def _take_documents(
    chosen: Selection,
    new: Sequence[int],
    candidates: Sequence[Candidate],
    finder: CopyFinder | None,
    wanted: ByDocument,
) -> None:
    documents = [candidate.passage.document_id for candidate in candidates]
    taken, passed_over = set[str](), list[int]()
    further: dict[str, int] = {}
    support = defaultdict[str, float](float)
    for rank, at in enumerate(new):
        document = documents[at]
        support[document] += 1 / (_HALF_RANK + rank)
        if document in taken and rank < _OTHER_PARTS_WITHIN and wanted.leads:
            chosen.leads += [at] if _is_original(at, finder, chosen) else []
        elif document in taken or (document in wanted.shown and rank >= _RETURNS_WITHIN):
            passed_over.append(at)
        elif chosen.missing or document in wanted.shown:
            if _is_original(at, finder, chosen):
                chosen.hits.append(at)
                chosen.missing -= document not in wanted.shown
                taken.add(document)
        elif document not in wanted.listed:
            further.setdefault(document, at)
    # A good lead has several fair parts, and bears on the question even where the query is narrow.
    for document, at in further.items():
        support[document] += _QUESTION_IN_LEADS * candidates[at].scores.get("question", 0)
    for document in sorted(further, key=lambda document: -support[document]):
        if len(chosen.leads) < wanted.leads and _is_original(further[document], finder, None):
            chosen.leads.append(further[document])
    # With few documents, further parts of them take the places that are left.
    room = len(chosen.hits) + chosen.missing
    for at in passed_over:
        if documents[at] not in taken and len(chosen.hits) < room:
            if _is_original(at, finder, chosen):
                chosen.hits.append(at)
                taken.add(documents[at])
        elif len(chosen.leads) < min(wanted.leads, 2 * chosen.missing):
            chosen.leads += [at] if _is_original(at, finder, None) else []
    chosen.hits.sort(key=new.index)
    del chosen.leads[wanted.leads :]


def _is_original(at: int, finder: CopyFinder | None, counted_in: Selection | None) -> bool:
    if finder is None:
        return True
    if not finder.is_copy(at):
        finder.keep(at)
        return True
    if counted_in is not None:
        counted_in.copies.append(at)
    return False
