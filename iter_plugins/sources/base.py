"""What a source of passages does. Subclass `Source` to search anything of your own."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from iter_plugins.core.errors import IterError
from iter_plugins.core.filters import Filter, spec_of
from iter_plugins.core.passages import Passage, PassageKey
from iter_plugins.encoders.profiles import Profile
from iter_plugins.history.run import RunCache
from iter_plugins.text.mentions import TermStatistics
from iter_plugins.text.tokens import EstimatedTokens, Tokens
from iter_plugins.text.words import Term


@dataclass(frozen=True, kw_only=True)
class Request:
    """One search, as a source sees it. Most sources need only `query` and `limit`."""

    query: str
    """The agent's sub-query."""
    limit: int
    """How many candidates are wanted."""
    k: int = 1
    """How many of them become hits."""
    arguments: Any = None
    """What the caller passed beside the query, for a wrapped store."""
    encoded_query: str = ""
    """The text for the encoder, in the profile's query format."""
    question: str = ""
    encoded_question: str = ""
    context_weight: float = 0.0
    """How much the main question counts beside this query. 0 is not at all."""
    lexical_weight: float = 0.0
    terms: Mapping[Term, float] = field(default_factory=dict)
    """For our index: the terms of the query and the question, with their weights."""
    filter: Filter | None = None
    """Checked on every candidate afterwards. Apply `filter_spec` too, to fill a narrow filter."""
    withheld: Set[PassageKey] = frozenset()
    """Passages that will not be hits. A source may add candidates to make up for them."""
    cache: RunCache = field(default_factory=dict)
    """Lives as long as the run."""
    scratch: dict[str, Any] = field(default_factory=dict)
    """Lives as long as this search, which may ask again with a higher limit."""

    @property
    def filter_spec(self) -> dict[str, Any]:
        """The filter in the syntax of docs/filters.md. Empty if there is none."""
        return spec_of(self.filter)


@dataclass(frozen=True)
class Candidate:
    """A passage that may become a hit, with what its source knows of how well it matches.

    Every score is optional:

    - "dense": its similarity to the query. Without it, its place among the candidates counts.
    - "dense_mean": the similarity of an average passage, which gives "dense" its scale.
    - "similarity": that to the sub-query alone, from 0 for an average passage to 1.
    - "question": the same for the main question. It helps to choose leads.
    - "bm25": its lexical score. Without it, BM25 is computed over the candidates.
    - "found_by_terms": our index's rough lexical score, 0 if only its vector found it.
    - "rank", "question_rank": its place, from 0, in a search for the query or for the question.
    """

    passage: Passage
    scores: Mapping[str, float] = field(default_factory=dict)
    original: Any = None
    """Your own object for it, which comes back as the hit's `original`."""
    terms: bytes | None = None
    """From our index: its term sequence, which is otherwise made from the text."""


class Source:
    """Where candidates come from. Override `search`, `asearch` or both.

    Example:
        class Tickets(Source):
            def search(self, request):
                rows = helpdesk.find(request.query, request.limit)
                return [Candidate(Passage(id=row.key, text=row.body)) for row in rows]

        searcher = Searcher(Tickets())
    """

    profile: Profile = Profile(lexical_weight=0)
    """The default ranking options. An unknown source may be lexical or reranked already."""
    tokens: Tokens = EstimatedTokens()
    is_metered: bool = False
    """True if each result may cost money, so that no more are asked for than the hits need."""
    is_local: bool = False
    """True if searching is work for this process, so that async callers do it all in a thread."""

    @property
    def term_statistics(self) -> TermStatistics | None:
        """Those of our index. For any other source, the candidates stand in for the corpus."""
        return None

    @property
    def name(self) -> str:
        """Tells sources apart in a log. The same in every process."""
        return type(self).__name__

    @property
    def has_lookup(self) -> bool:
        """Without `get`, only passages that a conversation was given can be opened."""
        return type(self).get is not Source.get

    def search(self, request: Request) -> Sequence[Candidate]:
        """The best candidates, best first. Fewer than `request.limit` means there are no more."""
        raise IterError(f"{self.name} has no sync search. Use asearch, ainvoke or aretrieve.")

    async def asearch(self, request: Request) -> Sequence[Candidate]:
        """As `search`, which it calls in a thread unless you override it."""
        return await asyncio.to_thread(self.search, request)

    def turn_for(self, request: Request) -> AbstractContextManager[object]:
        """Held from the first fetch to the hits."""
        return nullcontext()

    def get(self, passage_id: str) -> Passage | None:
        """The passage of this id, if there is one. Filters are checked afterwards."""
        return None

    def pieces(self, document_id: str) -> Sequence[Passage]:
        """The passages that a document was split into, in order."""
        return ()

    def neighbours(self, passage_id: str) -> tuple[Passage | None, Passage | None]:
        """The passages before and after one that is no piece, such as a thread's messages."""
        return None, None

    def named(self, request: Request, names: Iterable[int], limit: int) -> Sequence[Candidate]:
        """For our index: candidates beyond those of the search, which go by one of the names."""
        return ()

    def lacking(self, terms: Sequence[Term], rule: Filter | None) -> Collection[Term]:
        """Those of the terms that no passage within the filter holds, if that can be known."""
        return ()
