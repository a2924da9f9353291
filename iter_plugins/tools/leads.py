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
"""The rank at which a passage supports its document half as much as the best one does."""
_QUESTION_IN_LEADS = 0.15
"""The weight in a lead's support of its score for the main question."""
_DEEPEST_FOR_DOCUMENTS = 100
"""How many candidates are searched for further documents, unless copies took their places."""


@dataclass(frozen=True, kw_only=True)
class ByDocument(Selector):
    """Selects k hits from different documents where it can, and leads to further ones."""

    leads: int
    """The most leads to select."""
    shown: Set[str]
    """The documents of which the run has been given a part."""
    listed: Set[str]
    """The documents that were leads before."""
    spare: int
    """Further candidates, as earlier leads come up again and fill no place."""

    @property
    def further(self) -> int:
        """How many candidates it needs beyond the hits, which is 0 if no leads are wanted."""
        return self.leads + self.spare if self.leads else 0

    def deepest(self, chosen: Selection) -> int:
        """Return how many candidates are worth asking for, which is more if copies were folded."""
        return super().deepest(chosen) if chosen.copies else _DEEPEST_FOR_DOCUMENTS

    def take(self, chosen: Selection, new: Sequence[int], pool: Pool) -> None:
        """Add hits and leads to `chosen` from `new`, the new candidates' positions, best first.

        A document's second part is a hit if it ranks high and holds as much of the query as any. A
        hit from a document in `shown` may come on top of the k.
        """
        documents = [candidate.passage.document_id for candidate in pool.candidates]
        taken: set[str] = set()
        passed_over: list[int] = []
        further: dict[str, int] = {}  # the best passage of each document that could be a lead
        support: defaultdict[str, float] = defaultdict(float)
        # Of the query's words, by heading and body. All parts of a document share its title.
        holds_term = pool.counts.counts(pool.terms.query)[:, 1:].any(1)
        held = holds_term @ pool.counts.rarity(pool.terms.query)
        most_held = held[list(new[: self.k])].max(initial=0)
        for rank, at in enumerate(new):
            document = documents[at]
            support[document] += 1 / (_HALF_RANK + rank)
            if document in taken and rank < self.k and chosen.missing and held[at] >= most_held > 0:
                if chosen.is_original(at):
                    chosen.hits.append(at)
                    chosen.missing -= 1
            elif document in taken and rank < _RETURNS_WITHIN and self.leads:
                if chosen.is_original(at):
                    chosen.leads.append(at)
            elif document in taken or (document in self.shown and rank >= _RETURNS_WITHIN):
                passed_over.append(at)
            elif chosen.missing or document in self.shown:
                if chosen.is_original(at):
                    chosen.hits.append(at)
                    taken.add(document)
                    if document not in self.shown:
                        chosen.missing -= 1
            elif document not in self.listed:
                further.setdefault(document, at)
        self._take_leads(chosen, further, support, pool)
        self._take_further_parts(chosen, passed_over, documents, taken)
        chosen.hits.sort(key=new.index)
        del chosen.leads[self.leads :]

    def _take_leads(
        self, chosen: Selection, further: dict[str, int], support: dict[str, float], pool: Pool
    ) -> None:
        """Add as leads the best passages of the `further` documents that have the most support."""
        # A good lead has several fair parts, and bears on the question as well as the query.
        for document, at in further.items():
            support[document] += _QUESTION_IN_LEADS * pool.candidates[at].scores.get("question", 0)
        for document in sorted(further, key=lambda document: -support[document]):
            at = further[document]
            if len(chosen.leads) < self.leads and chosen.is_original(at, notes_copy=False):
                chosen.leads.append(at)

    def _take_further_parts(
        self, chosen: Selection, passed_over: list[int], documents: list[str], taken: set[str]
    ) -> None:
        """Give the places that are left to the passages passed over, as with few documents.

        One becomes a hit only if its document has none yet. The others may become leads.
        """
        places = len(chosen.hits) + chosen.missing
        most_leads = min(self.leads, 2 * chosen.missing)
        for at in passed_over:
            if documents[at] not in taken and len(chosen.hits) < places:
                if chosen.is_original(at):
                    chosen.hits.append(at)
                    taken.add(documents[at])
            elif len(chosen.leads) < most_leads and chosen.is_original(at, notes_copy=False):
                chosen.leads.append(at)
