"""What a source of passages does. Subclass `Source` to search anything of your own."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from iter_plugins.core.errors import IterError
from iter_plugins.core.filters import Filter, spec_of
from iter_plugins.core.passages import Passage


@dataclass(frozen=True, kw_only=True)
class Request:
    """One search, as a source sees it."""

    query: str
    limit: int
    """How many candidates are wanted."""
    question: str = ""
    """The run's main question."""
    filter: Filter | None = None

    @property
    def filter_spec(self) -> dict[str, Any]:
        """The filter as in docs/filters.md. It is checked on every candidate anyway."""
        return spec_of(self.filter)


@dataclass(frozen=True)
class Candidate:
    """A passage that may become a hit."""

    passage: Passage
    scores: Mapping[str, float] = field(default_factory=dict)
    """Optional: "dense", its similarity to the query, and "bm25". Otherwise its place counts."""
    original: Any = None
    """Your own object for it, which comes back as the hit's `original`."""


class Source:
    """Where candidates come from. Override `search`, `asearch` or both."""

    is_metered: bool = False
    """True if each result may cost money, so that no more are asked for than the hits need."""

    def search(self, request: Request) -> Sequence[Candidate]:
        """The best candidates, best first. Fewer than `request.limit` means there are no more."""
        raise IterError(f"{self.name} has no sync search. Use asearch, ainvoke or aretrieve.")

    async def asearch(self, request: Request) -> Sequence[Candidate]:
        """As `search`, which it calls in a thread unless you override it."""
        return await asyncio.to_thread(self.search, request)

    def get(self, passage_id: str) -> Passage | None:
        """The passage of this id, if there is one. Filters are checked afterwards.

        Unless you override this, only passages that a conversation was given can be opened.
        """
        return None

    @property
    def name(self) -> str:
        """Tells sources apart in a log. The same in every process."""
        return type(self).__name__
