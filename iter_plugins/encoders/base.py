"""What every encoder offers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from iter_plugins.core.profile import Profile
from iter_plugins.core.tokens import Tokens
from iter_plugins.core.vectors import Vectors
from iter_plugins.history.run import RunCache


class Encoder(Protocol):
    name: str
    revision: str
    profile: Profile
    tokens: Tokens

    @property
    def dimension(self) -> int: ...

    def encode_queries(self, texts: Sequence[str], run_cache: RunCache | None = None) -> Vectors:
        """Unit vectors of texts from `format_query`, which has added the prefix."""

    def encode_passages(self, texts: Sequence[str]) -> Vectors:
        """Unit vectors of plain passage texts."""
