"""What `Source` and `Request` have beyond their documented part.

Our own sources need most of it. Release 0.2 exported all of it, so all of it stays.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

from iter_plugins.core.filters import Filter, matches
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
    # Only programs written against release 0.2 use these two.
    terms: Any = field(default_factory=dict)
    scratch: Any = field(default_factory=dict)


class SourceExtras:
    profile: Profile = Profile(lexical_weight=0)
    """The default ranking options. An unknown source may be lexical or reranked already."""
    tokens: Tokens = EstimatedTokens()
    is_local: bool = False
    """True if searching is work for this process, so that async callers do it all in a thread."""

    def turn_for(self, request: Any) -> AbstractContextManager[object]:
        """Held from the first fetch to the hits."""
        return nullcontext()

    async def whole(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """Do work that must see one state of the source."""
        return await work()

    def pieces(self, document_id: str) -> Sequence[Passage]:
        """The passages that a document was split into, in order."""
        return ()

    def neighbours(self, passage_id: str) -> tuple[Passage | None, Passage | None]:
        """The passages before and after one that is no piece, such as a thread's messages."""
        return None, None

    def thread(self, passage: Passage, step: int, rule: Filter | None) -> Iterator[Passage]:
        """The neighbours within the filter, one after another. A step of -1 goes back."""
        while (beside := self.neighbours(passage.id)[step > 0]) and matches(rule, beside.metadata):
            yield (passage := beside)

    # Only programs written against release 0.2 use these three.
    term_statistics = None

    def named(self, request: Any, names: Any, limit: int) -> Sequence[Any]:
        return ()

    def lacking(self, terms: Any, rule: Any) -> Sequence[Any]:
        return ()
