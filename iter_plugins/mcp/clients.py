"""Who is calling: a token's fixed filter, and how often it may call."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import FilterSpec, all_of
from iter_plugins.history.context import CallContext
from iter_plugins.search.access import Access

_SHORTEST_TOKEN = 16


@dataclass
class Client:
    name: str
    """A hash of its token, which is not kept."""
    rule: FilterSpec
    calls_a_minute: int
    _spent: float = 0
    _checked: float = field(default_factory=time.monotonic)

    def may_call(self) -> bool:
        now = time.monotonic()
        self._spent = max(0, self._spent - (now - self._checked) * self.calls_a_minute / 60)
        self._checked = now
        is_allowed = self._spent + 1 <= self.calls_a_minute
        self._spent += is_allowed
        return is_allowed


class Clients:
    """Without tokens there is one client, which needs none."""

    def __init__(self, tokens: Mapping[str, FilterSpec] | None, calls_a_minute: int) -> None:
        self.needs_token = tokens is not None
        if tokens is not None and not (
            tokens
            and all(len(t) >= _SHORTEST_TOKEN and t.isascii() and " " not in t for t in tokens)
        ):
            raise InputError(
                f"Give at least one token, each of {_SHORTEST_TOKEN} or more ASCII characters "
                "without spaces. `openssl rand -hex 24` makes one."
            )
        self._by_name = {
            _hashed(token): Client(_hashed(token), all_of(rule), calls_a_minute)
            for token, rule in (tokens or {"": None}).items()
        }

    def __iter__(self) -> Iterator[Client]:
        return iter(self._by_name.values())

    def check(self, access: Access) -> None:
        """Refuses a token that lacks a required filter."""
        for client in self:
            access.with_filter(client.rule).filter_for(CallContext())

    def of(self, headers: Mapping[str, str] | None) -> Client | None:
        scheme, _, token = (headers or {}).get("authorization", "").partition(" ")
        if not self.needs_token:
            return self._by_name[_hashed("")]
        return self._by_name.get(_hashed(token.strip())) if scheme.lower() == "bearer" else None


def _hashed(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
