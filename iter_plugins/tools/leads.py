"""What the search tool takes of the candidates: mostly a hit for each document, and leads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass

from iter_plugins.ranking.terms import Pool
from iter_plugins.search.select import Selection, Selector

_RETURNS_WITHIN = 2
"""A shown document comes back if another of its parts is among so many best new passages."""
_HALF_RANK = 10
_QUESTION_IN_LEADS = 0.15
_DEEPEST_FOR_DOCUMENTS = 100


@dataclass(frozen=True, kw_only=True)
class ByDocument(Selector):
    leads: int
    shown: Set[str]
    """The documents of which the run has been given a part."""
    listed: Set[str]
    """The documents that were leads before."""
    spare: int
    """Further candidates, as earlier leads come up again and fill no place."""

    @property
    def further(self) -> int:
        return self.leads and self.leads + self.spare

    def deepest(self, chosen: Selection) -> int:
        return super().deepest(chosen) if chosen.copies else _DEEPEST_FOR_DOCUMENTS

    def take(self, chosen: Selection, new: Sequence[int], pool: Pool) -> None:
        documents = [candidate.passage.document_id for candidate in pool.candidates]
        taken, passed_over = set[str](), list[int]()
        further: dict[str, int] = {}
        support = defaultdict[str, float](float)
        # Of the query's words, by heading and body. All parts of a document share its title.
        held = pool.counts.counts(pool.terms.query)[:, 1:].any(1) @ pool.counts.rarity(
            pool.terms.query
        )
        as_good = held[list(new[: self.k])].max(initial=0)
        for rank, at in enumerate(new):
            document = documents[at]
            support[document] += 1 / (_HALF_RANK + rank)
            if document in taken and rank < self.k and chosen.missing and held[at] >= as_good > 0:
                if chosen.is_original(at):
                    chosen.hits.append(at)
                    chosen.missing -= 1
            elif document in taken and rank < _RETURNS_WITHIN and self.leads:
                chosen.leads += [at] if chosen.is_original(at) else []
            elif document in taken or (document in self.shown and rank >= _RETURNS_WITHIN):
                passed_over.append(at)
            elif chosen.missing or document in self.shown:
                if chosen.is_original(at):
                    chosen.hits.append(at)
                    chosen.missing -= document not in self.shown
                    taken.add(document)
            elif document not in self.listed:
                further.setdefault(document, at)
        # A good lead has several fair parts, and bears on the question as well as the query.
        for document, at in further.items():
            support[document] += _QUESTION_IN_LEADS * pool.candidates[at].scores.get("question", 0)
        for document in sorted(further, key=lambda document: -support[document]):
            if len(chosen.leads) < self.leads and chosen.is_original(
                further[document], notes_copy=False
            ):
                chosen.leads.append(further[document])
        # With few documents, further parts of them take the places that are left.
        room = len(chosen.hits) + chosen.missing
        for at in passed_over:
            if documents[at] not in taken and len(chosen.hits) < room:
                if chosen.is_original(at):
                    chosen.hits.append(at)
                    taken.add(documents[at])
            elif len(chosen.leads) < min(self.leads, 2 * chosen.missing):
                chosen.leads += [at] if chosen.is_original(at, notes_copy=False) else []
        chosen.hits.sort(key=new.index)
        del chosen.leads[self.leads :]
