"""What the pipeline asks for candidates: our index, a wrapped store, or a user's `Source`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from iter_plugins.core.filters import Filter
from iter_plugins.core.passages import Passage, PassageKey
from iter_plugins.encoders.base import Vectors
from iter_plugins.encoders.profiles import Profile
from iter_plugins.history.run import RunCache
from iter_plugins.index.backend import Backend
from iter_plugins.sources.base import Candidate, Request, Source
from iter_plugins.text.mentions import TermStatistics
from iter_plugins.text.tokens import EstimatedTokens, Tokens
from iter_plugins.text.words import Analyzer, Term

_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One search, with all that its history and the profile have decided."""

    query: str
    limit: int
    """How many candidates are wanted."""
    question: str = ""
    filter: Filter | None = None
    k: int = 1
    """How many of the candidates become hits."""
    arguments: Any = None
    """What the caller passed beside the query, for a wrapped store."""
    where: Filter | None = None
    """What the model asks for beside the filter. It is checked on every candidate."""
    encoded_query: str = ""
    """The text for the encoder, in the profile's query format."""
    has_history_format: bool = False
    """Whether that format holds more than the query."""
    encoded_question: str = ""
    context_weight: float = 0.0
    """How much the main question counts beside this query. 0 is not at all."""
    lexical_weight: float = 0.0
    finds_identifiers: bool = False
    """Whether the query's codes are matched exactly even without a lexical weight."""
    earlier_turns: Sequence[tuple[str, float]] = ()
    """With vectors of our own: the conversation as texts for the encoder, each with its weight."""
    leaning: float = 0.0
    """How plainly the query's own words refer back to those, from 0 to 1."""
    follow_up: str = ""
    """Without them: the question with the conversation's topic, if it cannot stand alone."""
    withheld: Set[PassageKey] = frozenset()
    """Passages that will not be hits. A source may add candidates to make up for them."""
    cache: RunCache = field(default_factory=dict)
    """Shared by the run's searches."""
    job_cache: RunCache = field(default_factory=dict)
    """Shared by the searches of all runs of the job."""
    responses: RunCache = field(default_factory=dict)
    """What a store has answered in this call, so that a second attempt need not ask again."""


class Fetched(NamedTuple):
    """What a source gave for one request."""

    candidates: Sequence[Candidate]
    sent: str
    """The text that was searched for."""
    cut_off_at: int = 0
    """How many results were checked, if a filter dropped some and no more could be asked for."""


class Probe(Protocol):
    """One search of a source that knows its whole corpus. It can ask again, and follow links."""

    sequences: dict[str, bytes]
    """The stored term sequence of each candidate, by id."""

    def candidates(self, limit: int) -> list[Candidate]:
        """Return the best passages by vector, and the best by terms."""

    def named(self, names: Iterable[int], limit: int) -> list[Candidate]:
        """Return further candidates, which go by one of the names."""

    def statistics(self) -> TermStatistics | None:
        """Return the corpus's term statistics, within the search's filter."""

    def get(self, passage_id: str) -> Passage | None:
        """Return the passage of this id, whatever the filter."""


class Provider:
    """A source as the pipeline and the tools see it. They ask what it can do, never what it is.

    A subclass answers through `fetch`, or through `probe` if it knows its whole corpus.
    """

    is_metered: bool = False
    """True if each result may cost money."""
    has_lookup: bool = False
    """Whether `get` opens any id. Otherwise only what a conversation was given can be opened."""
    analyzer: Analyzer | None = None
    """The analyzer that its stored terms were made with."""
    profile: Profile = Profile(lexical_weight=0)
    """The default ranking options. An unknown source may be lexical or reranked already."""
    tokens: Tokens = EstimatedTokens()
    is_local: bool = False
    """True if searching is work for this process, so that async callers do it all in a thread."""

    subject: str = ""
    """Tells a model what the search tool searches, if that is no knowledge base."""

    @property
    def name(self) -> str:
        """The name that tells sources apart in a log. It is the same in every process."""
        raise NotImplementedError

    @property
    def backend(self) -> Backend | None:
        """The backend for queries by pattern and field. None if the source cannot list it all."""
        return None

    def encoded_share(self) -> float:
        """Return the share of its passages that have a vector which we can search by."""
        return 0

    def profile_for_now(self, profile: Profile) -> Profile:
        """Return the profile, changed if the source cannot yet rank as that says."""
        return profile

    async def fetch(self, plan: Plan, *, blocking: bool) -> Fetched:
        """Return the candidates for a plan, best first. Only called if `probe` gives None."""
        raise NotImplementedError

    def probe(
        self, plan: Plan, terms: Mapping[Term, float]
    ) -> AbstractContextManager[Probe | None]:
        """Open one search by the plan and the weighted terms. Gives None if `fetch` answers."""
        return nullcontext()

    def prepare(self, texts: Sequence[str], question: str) -> None:
        """Start to encode texts that a run's first search will need."""

    def question_vector(self, encoded_question: str, cache: RunCache) -> Vectors | None:
        """Return the question's vector, or None unless every passage has one to compare with."""
        return None

    def get(self, passage_id: str) -> Passage | None:
        """Return the passage of this id, whatever the filter, or None if it cannot be looked up."""
        return None

    @property
    def cache_key(self) -> object:
        """A key that is equal for sources that can use each other's work within a run."""
        return self

    async def whole(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """Do work that must see one state of the source."""
        return await work()

    def check_filter(self, rule: Filter | None) -> None:
        """Raise FilterError if the source cannot keep to the developer's filter."""

    def pieces(self, document_id: str) -> Sequence[Passage]:
        """Return the chunks that a document was split into, in order."""
        return ()

    def thread(self, passage: Passage, step: int, rule: Filter | None) -> Iterator[Passage]:
        """Return the messages within the filter after this one, or before it if `step` is -1.

        There are none unless the source knows the order of its records.
        """
        return iter(())


class UsersSource(Provider):
    """Adapts a user's subclass of `Source`, which sees only the documented part of a plan."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.is_metered = source.is_metered
        self.has_lookup = type(source).get is not Source.get

    @property
    def name(self) -> str:
        return self._source.name

    @property
    def cache_key(self) -> object:
        return id(self._source)

    async def fetch(self, plan: Plan, *, blocking: bool) -> Fetched:
        source = self._source
        request = Request(
            query=plan.query, limit=plan.limit, question=plan.question, filter=plan.filter
        )
        found = source.search(request) if blocking else await source.asearch(request)
        return Fetched(found, plan.query)

    def get(self, passage_id: str) -> Passage | None:
        return self._source.get(passage_id)
