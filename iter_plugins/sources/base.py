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
    """One search, as a `Source` sees it."""

    query: str
    """The text to search for."""
    limit: int
    """How many candidates are wanted. Unless the source is metered, it can exceed k."""
    question: str = ""
    """The run's main question, or an empty string if there is none."""
    filter: Filter | None = None
    """The call's filter in parsed form, or None. `filter_spec` gives it as a dict."""

    @property
    def filter_spec(self) -> dict[str, Any]:
        """The filter as a dict, in the syntax of docs/filters.md.

        A source may put it into its own query. Every candidate is checked against it anyway.
        """
        return spec_of(self.filter)


@dataclass(frozen=True)
class Candidate:
    """A passage that a `Source` returns, and that may become a hit."""

    passage: Passage
    """The passage. If its id is empty, a digest of its title and text takes that place."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """Optional scores by name: "dense" for its similarity to the query, and "bm25".

    Without them, its rank in the returned list counts.
    """
    original: Any = None
    """Your own object for it, which comes back as the hit's `original`."""


class Source:
    """The base class for searching anything of your own. Override `search`, `asearch` or both."""

    is_metered: bool = False
    """True if each result may cost money, so that no more are asked for than the hits need."""

    def search(self, request: Request) -> Sequence[Candidate]:
        """Return the best candidates, best first.

        Args:
            request: The query, the filter and how many candidates are wanted.

        Returns:
            The candidates. Fewer than `request.limit` means that there are no more.

        Raises:
            IterError: If a subclass has not overridden this method.
        """
        raise IterError(f"{self.name} has no sync search. Use asearch, ainvoke or aretrieve.")

    async def asearch(self, request: Request) -> Sequence[Candidate]:
        """Return the best candidates to an async caller. By default, `search` runs in a thread.

        Args:
            request: The query, the filter and how many candidates are wanted.
        """
        return await asyncio.to_thread(self.search, request)

    def get(self, passage_id: str) -> Passage | None:
        """Return the passage of this id, or None if there is none. Filters are checked afterwards.

        Unless you override this, only passages that a conversation was given can be opened.

        Args:
            passage_id: The id of a passage, as `search` gave it.
        """
        return None

    @property
    def name(self) -> str:
        """The name that tells sources apart in a log. By default it is the class's name.

        It must be the same in every process.
        """
        return type(self).__name__
