"""The one document that says which writes count, and whose turn it is to write.

A write takes a new number, marks the passages that it adds and removes with it, and then commits
the number here. Readers see only what committed numbers did, so they never see half of a write.
"""

from __future__ import annotations

import threading
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from iter_plugins.core.errors import StorageError
from iter_plugins.index.opensearch.client import Client, Json, RefusedError

CLUSTER_VERSION = 1
LEASE_SECONDS = 30.0
"""A writer that gives no sign of life for so long loses its turn."""


@dataclass(frozen=True)
class State:
    settings: dict[str, Any]
    version: int = CLUSTER_VERSION
    reserved: int = 0
    """The last number that a write has taken."""
    committed: int = 0
    abandoned: list[int] = field(default_factory=list)
    """The numbers of writes that never finished."""
    purged: int = 0
    """What writes up to this one removed may be gone, so older states can no longer be read."""
    last_row: int = 0
    passages: int = 0
    terms: int = 0
    writer: str | None = None

    @property
    def never_committed(self) -> list[int]:
        """The abandoned numbers, and the last reserved one if it is not committed."""
        unfinished = {self.reserved} if self.reserved > self.committed else set()
        return sorted({*self.abandoned, *unfinished})

    @property
    def visible(self) -> Json:
        """The query for the passages of this state."""
        return {"bool": {"filter": self.did("added"), "must_not": self.did("removed")}}

    def did(self, mark: str) -> Json:
        """Return the query for passages that a committed write marked "added" or "removed"."""
        starts = [0, *self.abandoned]
        ends = [*self.abandoned, self.committed + 1]
        spans = zip(starts, ends, strict=True)
        ranges = [{"range": {mark: {"gt": start, "lt": end}}} for start, end in spans]
        return {"bool": {"should": ranges}}


def read_state(client: Client) -> tuple[State, Json]:
    """Return the latest state, and the condition for a write that succeeds only while it holds.

    Raises RefusedError if there is no index, and StorageError if a newer release wrote it.
    """
    try:
        reply = client.request("GET", f"/{client.state}/_doc/state", preference="_primary")
    except RefusedError as error:
        if error.status != 404:
            raise
        raise RefusedError(
            f"{client.address.text} is not an index. Check the address, or make one with "
            "Index.create or `iter-plugins index`.",
            404,
        ) from None
    stored = reply["_source"]
    if stored["version"] > CLUSTER_VERSION:
        raise StorageError(
            f"The index {client.address.text} has format version {stored['version']}, and this "
            f"release reads up to {CLUSTER_VERSION}. Upgrade iter-plugins."
        )
    condition = {"if_seq_no": reply["_seq_no"], "if_primary_term": reply["_primary_term"]}
    return State(**stored), condition


def write_state(client: Client, state: State, condition: Json) -> bool:
    """Store the state if the condition holds, and return whether it did.

    False may also be due to this very write, if it was sent twice.
    """
    try:
        client.request("PUT", f"/{client.state}/_doc/state", asdict(state), **condition)
    except RefusedError as error:
        if error.status != 409:
            raise
        return False
    return True


class Turn:
    """One writer's lease. A thread renews it, and no machine's clock is compared with another's."""

    def __init__(self, client: Client, wait: float) -> None:
        """Take the lease on the cluster, waiting up to `wait` seconds, and start renewing it."""
        self._client = client
        self._name = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._has_ended = threading.Event()
        self.state = self._acquire(wait)
        threading.Thread(target=self._renew, daemon=True).start()

    def change(self, **changes: Any) -> None:
        """Store the state with these changes. Raises StorageError if the lease was lost."""
        with self._lock:
            new = replace(self.state, **changes)
            while True:
                stored, condition = read_state(self._client)
                if stored.writer != self._name:
                    raise StorageError(
                        f"Another writer has taken over {self._client.address.text}, as this one "
                        "was out of reach. Every finished batch is kept: run the same call again."
                    )
                if write_state(self._client, new, condition):
                    self.state = new
                    return

    def check(self) -> None:
        """Renew the lease, or raise StorageError if it is lost."""
        self.change()

    def end(self) -> None:
        """Stop renewing the lease, and give it back if it is still ours. A failure is ignored."""
        self._has_ended.set()
        with suppress(StorageError), self._lock:  # the lease then runs out by itself
            # After a failure, our own copy may lack a commit that did arrive.
            stored, condition = read_state(self._client)
            if stored.writer == self._name:
                write_state(self._client, replace(stored, writer=None), condition)

    def _acquire(self, wait: float) -> State:
        """Take the lease and return the state, or raise StorageError after `wait` seconds.

        Another's lease is taken once this call has seen no sign of life for `LEASE_SECONDS`.
        """
        deadline = time.monotonic() + wait
        last_sign: Json = {}
        silent_since = 0.0
        while True:
            state, condition = read_state(self._client)
            if state.writer == self._name:
                return state
            now = time.monotonic()
            if condition != last_sign:
                last_sign = condition
                silent_since = now
            if state.writer is None or now - silent_since > LEASE_SECONDS:
                ours = replace(state, writer=self._name, abandoned=state.never_committed)
                write_state(self._client, ours, condition)
            elif now > deadline:
                raise StorageError(
                    f"Another writer has been changing {self._client.address.text} for the "
                    f"{wait:g} seconds that this one waited. Try again when it has finished; "
                    "searching works meanwhile."
                )
            else:
                time.sleep(0.1)

    def _renew(self) -> None:
        """Rewrite the state now and then as a sign of life, until the turn ends."""
        while not self._has_ended.wait(LEASE_SECONDS / 6):
            with suppress(StorageError), self._lock:
                stored, condition = read_state(self._client)
                if stored.writer == self._name:
                    write_state(self._client, stored, condition)
