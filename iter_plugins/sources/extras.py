"""What our own sources need of `Source` and `Request`, beyond their documented part."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

from iter_plugins.core.filters import Filter
from iter_plugins.core.passages import Passage, PassageKey
from iter_plugins.encoders.profiles import Profile
from iter_plugins.history.run import RunCache
from iter_plugins.text.tokens import EstimatedTokens, Tokens

_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class RequestExtras:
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
    earlier_turns: Sequence[tuple[str, float]] = ()
    """For our index: the conversation as texts for the encoder, each with its weight."""
    leaning: float = 0.0
    """How plainly the query's own words refer back to those, from 0 to 1."""
    follow_up: str = ""
    """For a store: the question with the conversation's topic, if it cannot stand alone."""
    withheld: Set[PassageKey] = frozenset()
    """Passages that will not be hits. A source may add candidates to make up for them."""
    cache: RunCache = field(default_factory=dict)
    job_cache: RunCache = field(default_factory=dict)
    responses: RunCache = field(default_factory=dict)
    """As in `History`."""


class SourceExtras:
    profile: Profile = Profile(lexical_weight=0)
    """The default ranking options. An unknown source may be lexical or reranked already."""
    tokens: Tokens = EstimatedTokens()
    is_local: bool = False
    """True if searching is work for this process, so that async callers do it all in a thread."""

    subject: str = ""
    """Tells a model what the search tool searches, if that is no knowledge base."""

    @property
    def cache_key(self) -> object:
        """The same for sources that can use each other's work within a run."""
        return self

    async def whole(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """Do work that must see one state of the source."""
        return await work()

    def check_filter(self, rule: Filter | None) -> None:
        """Raise FilterError if the source cannot keep to the developer's filter."""

    def pieces(self, document_id: str) -> Sequence[Passage]:
        """The passages that a document was split into, in order."""
        return ()

    def thread(self, passage: Passage, step: int, rule: Filter | None) -> Iterator[Passage]:
        """The messages after this one within the filter, or with a step of -1 those before it."""
        return iter(())
