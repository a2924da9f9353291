"""Where runs wait between a client's calls: SQLite, or Redis for several machines."""

from __future__ import annotations

import asyncio
import logging
import sqlite3
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar
from urllib.parse import parse_qsl, urlencode

from iter_plugins.core.errors import StorageError, needs_extra
from iter_plugins.system.blocking import in_background
from iter_plugins.system.files import make_private
from iter_plugins.system.processes import in_forked_child, lazy

_PATIENCE = 0.4
"""How many seconds a search waits for the store before it goes on without history."""
_GIVE_UP_SECONDS = 2
"""How long the background thread waits for a lock or a socket."""
_TABLES = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS runs (key PRIMARY KEY, owner, expires, state);
CREATE INDEX IF NOT EXISTS by_expiry ON runs (expires, owner);
"""
# One key at a time, as a cluster keeps each elsewhere.
_SWAP = """
if (redis.call('get', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('set', KEYS[1], ARGV[2], 'px', ARGV[3])
return 1
"""
_Result = TypeVar("_Result")
_logger = logging.getLogger("iter_plugins")


class SavedRuns(Protocol):
    """A store of texts by key. Each lives for a time after its last change."""

    def get(self, key: str) -> str | None:
        """Return the key's text, or None if there is none or it has expired."""

    def swap(self, key: str, owner: str, old: str | None, new: str) -> bool:
        """Store `new` and return True, unless the text has changed since it was `old`.

        `old` is None for a new key. Storing starts the text's lifetime again.
        """

    def count(self, owner: str) -> int:
        """Return how many of the owner's texts have not expired."""


def open_saved_runs(place: str | Path, seconds: float) -> GuardedRuns:
    """Open the store at a Redis or Valkey URL, or an SQLite path. Runs live for `seconds`."""
    scheme, is_url, rest = str(place).partition("://")
    if is_url:
        return GuardedRuns(RedisRuns(f"{scheme.replace('valkey', 'redis')}://{rest}", seconds))
    return GuardedRuns(SqliteRuns(Path(place).expanduser(), seconds))


class GuardedRuns:
    """An async `SavedRuns`, where a store that fails or hangs costs one short wait.

    After that, calls raise StorageError at once until the store works again.
    """

    def __init__(self, store: SavedRuns) -> None:
        """Write a probe to the store, and raise StorageError if that fails at once."""
        self._store = store
        self._probe: Future[Any] | None = None
        """Set while the store is down."""
        with suppress(TimeoutError):  # a wrong path or address is refused now
            in_background(self._write_something).result(_PATIENCE)

    async def get(self, key: str) -> str | None:
        return await self._guarded(self._store.get, key)

    async def swap(self, key: str, owner: str, old: str | None, new: str) -> bool:
        return await self._guarded(self._store.swap, key, owner, old, new)

    async def count(self, owner: str) -> int:
        return await self._guarded(self._store.count, owner)

    async def _guarded(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Return the result of a call of the store, made in a thread.

        If it fails or is slow, raise StorageError and start probing the store. While that lasts,
        raise without calling it.
        """
        if self._probe is not None and not self._probe.done():
            raise StorageError("The history is still out of reach.")
        try:
            return await asyncio.wait_for(
                asyncio.wrap_future(in_background(work, *arguments)), _PATIENCE
            )
        except (StorageError, TimeoutError) as error:
            problem = str(error) or f"The history did not answer within {_PATIENCE} seconds."
            if self._probe is None or self._probe.done():
                _logger.error("%s Searches go on without it.", problem)
                self._probe = in_background(
                    _until_it_works, weakref.WeakMethod(self._write_something)
                )
            raise StorageError(problem) from error

    def _write_something(self) -> None:
        """Store an empty text under a new key, to see whether the store works."""
        self._store.swap(f"probe {uuid.uuid4().hex}", "", None, "")


def _until_it_works(attempt: Callable[[], Callable[[], None] | None]) -> None:
    """Try a weakly referenced write until it succeeds quickly, or its owner has gone."""
    while write := attempt():
        with suppress(StorageError):
            start = time.monotonic()
            write()
            if time.monotonic() - start < _PATIENCE / 2:
                return
        del write  # so that its owner can go while this sleeps
        time.sleep(_PATIENCE)


class SqliteRuns:
    """`SavedRuns` in an SQLite file, for the processes of one machine."""

    def __init__(self, path: Path, seconds: float) -> None:
        self._path = path.absolute()
        self._seconds = seconds
        self._new_lock()
        in_forked_child(self, SqliteRuns._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()  # SQLite's own way of waiting is to sleep

    def get(self, key: str) -> str | None:
        with self._connected() as db:
            query = "SELECT state FROM runs WHERE key = ? AND expires > ?"
            return next((str(state) for (state,) in db.execute(query, [key, time.time()])), None)

    def swap(self, key: str, owner: str, old: str | None, new: str) -> bool:
        """Store `new` and return True, unless the text has changed since it was `old`.

        With `old` None, expired rows are deleted first, and a key that exists raises StorageError.
        """
        expires = time.time() + self._seconds
        with self._connected() as db:
            if old is None:
                db.execute("DELETE FROM runs WHERE expires < ?", [time.time()])
                db.execute("INSERT INTO runs VALUES (?, ?, ?, ?)", [key, owner, expires, new])
                return True
            change = "UPDATE runs SET state = ?, expires = ? WHERE key = ? AND state = ?"
            return bool(db.execute(change, [new, expires, key, old]).rowcount)

    def count(self, owner: str) -> int:
        with self._connected() as db:
            query = "SELECT count(*) FROM runs WHERE expires > ? AND owner = ?"
            return int(db.execute(query, [time.time(), owner]).fetchone()[0])

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        """Yield a new connection in a transaction, and turn failures into StorageError.

        Each call has its own, so that none crosses a fork or outlives a deleted file. The file and
        its table are created if they are missing.
        """
        try:
            if not self._lock.acquire(timeout=_GIVE_UP_SECONDS):
                raise TimeoutError("it is locked")
            with ExitStack() as stack:
                stack.callback(self._lock.release)
                make_private(self._path)  # it holds users' questions
                address = f"{self._path.as_uri()}?mode=rw"
                db = stack.enter_context(
                    closing(sqlite3.connect(address, timeout=_GIVE_UP_SECONDS, uri=True))
                )
                db.executescript(_TABLES)
                with db:
                    yield db
        except (sqlite3.Error, OSError) as error:
            raise StorageError(
                f"Cannot keep history in {self._path}: {error}. Give --history another file."
            ) from error


class RedisRuns:
    """`SavedRuns` in Redis or Valkey, which may be a cluster."""

    def __init__(self, url: str, seconds: float) -> None:
        """Import redis and prepare the URL. Nothing connects until the first call."""
        with needs_extra("redis"):
            import redis
        self._redis = redis
        self._seconds = seconds
        # Some hosts ask for TLS in the query, which redis-py knows only as a scheme.
        address, _, query = url.partition("?")
        options = dict(parse_qsl(query))
        if (options.pop("ssl", "") or options.pop("tls", "")).lower() in ("true", "1", "yes"):
            address = address.replace("redis://", "rediss://", 1)
        self._url = f"{address}?{urlencode(options)}"

    @lazy
    def _client(self) -> Any:
        """The client, which is a cluster's if the server says that it is part of one."""
        options: dict[str, Any] = {
            "decode_responses": True,
            "socket_timeout": _GIVE_UP_SECONDS,
            "socket_connect_timeout": _GIVE_UP_SECONDS,
        }
        client: Any = self._redis.from_url(self._url, **options)
        with suppress(self._redis.ResponseError):  # INFO may be forbidden
            if client.info("cluster").get("cluster_enabled"):
                client.close()
                return self._redis.RedisCluster.from_url(self._url, **options)
        return client

    def get(self, key: str) -> str | None:
        with self._explained():
            state: str | None = self._client.get(f"iter:run:{key}")
        return state

    def swap(self, key: str, owner: str, old: str | None, new: str) -> bool:
        """Store `new` and list its key under the owner, or return False if `old` is outdated."""
        owner_key = f"iter:owner:{owner}"
        lifetime_ms = int(1000 * self._seconds)
        with self._explained():
            if not self._client.eval(_SWAP, 1, f"iter:run:{key}", old or "", new, lifetime_ms):
                return False
            commands = self._client.pipeline(transaction=False)
            commands.zremrangebyscore(owner_key, 0, time.time())
            commands.zadd(owner_key, {key: time.time() + self._seconds})
            commands.pexpire(owner_key, lifetime_ms).execute()
        return True

    def count(self, owner: str) -> int:
        with self._explained():
            return int(self._client.zcount(f"iter:owner:{owner}", time.time(), "+inf"))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the client's errors into StorageError."""
        try:
            yield
        except (
            self._redis.RedisError,
            self._redis.exceptions.RedisClusterException,
            ValueError,
            TypeError,
        ) as error:
            raise StorageError(
                f"Cannot keep history in Redis: {error} Check the address given as --history."
            ) from error
