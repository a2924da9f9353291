"""Who is calling: a token's fixed filter, and how often it may call."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from iter_plugins.core.errors import FilterError, InputError
from iter_plugins.core.filters import FilterSpec, all_of
from iter_plugins.history.context import CallContext
from iter_plugins.search.access import Access

_SHORTEST_TOKEN = 16
"""The fewest characters in a bearer token."""


@dataclass
class Client:
    """The holder of one token, with its fixed filter and its rate limit."""

    name: str
    """A hash of its token, which is not kept."""
    rule: FilterSpec
    calls_a_minute: int
    _spent: float = 0
    """The recent calls, which drain away at the allowed rate."""
    _checked: float = field(default_factory=time.monotonic)

    def may_call(self) -> bool:
        """Return whether the rate limit allows another call now, and count that call if so."""
        now = time.monotonic()
        self._spent = max(0, self._spent - (now - self._checked) * self.calls_a_minute / 60)
        self._checked = now
        if self._spent + 1 > self.calls_a_minute:
            return False
        self._spent += 1
        return True


class Clients:
    """The clients that may call. Without tokens there is one, which needs none."""

    def __init__(self, tokens: Mapping[str, FilterSpec] | None, calls_a_minute: int) -> None:
        """Make a client for each token. Raise `InputError` if `tokens` is empty or one is unfit."""
        self.needs_token = tokens is not None
        if tokens is not None and not (tokens and all(map(_is_valid, tokens))):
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
        """Raise an error if a token lacks a filter that the searcher requires."""
        for number, client in enumerate(self, 1):
            try:
                access.with_filter(client.rule).filter_for(CallContext())
            except FilterError as error:
                whose = f"token number {number}" if self.needs_token else "the server (--filter)"
                raise FilterError(
                    f"require_filter needs a condition that the filter of {whose} lacks. Give it "
                    'one such as {"tenant": "a"}.'
                ) from error

    def of(self, headers: Mapping[str, str] | None) -> Client | None:
        """Return the client whose token is in a request's headers, or None if it is unknown.

        If no tokens are needed, it is the only client, whatever the headers say.
        """
        if not self.needs_token:
            return self._by_name[_hashed("")]
        scheme, _, token = (headers or {}).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        return self._by_name.get(_hashed(token.strip()))


def _is_valid(token: str) -> bool:
    return len(token) >= _SHORTEST_TOKEN and token.isascii() and " " not in token


def _hashed(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
