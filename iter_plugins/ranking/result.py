"""What a search returns."""

from __future__ import annotations

from dataclasses import dataclass, field

from iter_plugins.core.passages import Hit
from iter_plugins.history.considered import Considered
from iter_plugins.history.records import Search
from iter_plugins.ranking.snippets import SNIPPET_TOKENS, Focus, snippet

_COPIES_RECORDED = 50


@dataclass(frozen=True)
class SearchResult:
    """What one search found."""

    hits: list[Hit]
    """Best first."""
    already_seen: list[Hit]
    """Withheld passages that would have ranked among the hits."""
    encoded_query: str
    """The exact text that the encoder got."""
    copies: list[Hit] = field(default_factory=list)
    """Passages that were passed over, as they repeat a hit or a passage given before."""
    leads: list[Hit] = field(default_factory=list)
    """For the search tool: the next documents."""
    is_weak: bool = False
    """For the search tool: nothing matches the query well."""
    lacking: list[str] = field(default_factory=list)
    """For the search tool: the query's words that no passage within the filter holds."""
    focus: Focus = field(default_factory=Focus, repr=False, compare=False)
    """The words that snippets are chosen by."""
    considered: Considered | None = field(default=None, repr=False, compare=False)

    @property
    def hits_or_repeats(self) -> list[Hit]:
        """For a caller that cannot be told "nothing new": repeats beat an empty list."""
        return self.hits or self.already_seen

    def as_search(self, query: str, call: int, snippet_tokens: int, with_details: bool) -> Search:
        withheld = [hit.id for hit in self.already_seen]
        search = Search(query, list(self.hits), withheld, self.encoded_query, call)
        search.leads, search.copies = self.leads, self.copies[:_COPIES_RECORDED]
        if with_details:
            search.considered, snippet_tokens = self.considered, snippet_tokens or SNIPPET_TOKENS
        if snippet_tokens:
            search.snippets = [snippet(hit, self.focus, snippet_tokens) for hit in self.hits]
        return search
