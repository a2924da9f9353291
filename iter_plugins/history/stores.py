"""Where runs wait between a client's calls: SQLite, or Redis for several machines."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from iter_plugins.core.errors import StorageError, needs_extra


class SavedRuns(Protocol):
    """Texts by key. Each lives for a time after its last change."""

    def get(self, key: str) -> str | None: ...

    def swap(self, key: str, owner: str, old: str | None, new: str) -> bool:
        """Store `new` unless another call has changed the text since it was `old`."""

    def count(self, owner: str) -> int: ...


def open_saved_runs(place: str | Path, seconds: float) -> SavedRuns:
    scheme, is_url, rest = str(place).partition("://")
    if is_url:
        return RedisRuns(f"{scheme.replace('valkey', 'redis')}://{rest}", seconds)
    return SqliteRuns(Path(place).expanduser(), seconds)


class SqliteRuns:
    def __init__(self, path: Path, seconds: float) -> None:
        self._path, self._seconds = path, seconds
        with self._connected(is_first=True) as db:
            db.execute("CREATE TABLE IF NOT EXISTS runs (key PRIMARY KEY, owner, expires, state)")
            db.execute("CREATE INDEX IF NOT EXISTS by_expiry ON runs (expires, owner)")

    def get(self, key: str) -> str | None:
        with self._connected() as db:
            query = "SELECT state FROM runs WHERE key = ? AND expires > ?"
            return next((str(state) for (state,) in db.execute(query, [key, time.time()])), None)

    def swap(self, key: str, owner: str, old: str | None, new: str) -> bool:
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
    def _connected(self, is_first: bool = False) -> Iterator[sqlite3.Connection]:
        """A connection for each call, so that none crosses a fork."""
        try:
            if is_first:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch(0o600)  # it holds users' questions
            with closing(sqlite3.connect(self._path, timeout=30)) as db, db:
                yield db
        except (sqlite3.Error, OSError) as error:
            raise StorageError(
                f"Cannot keep history in {self._path}: {error}. Give --history another file."
            ) from error


class RedisRuns:
    def __init__(self, url: str, seconds: float) -> None:
        with needs_extra("redis"):
            import redis
        self._redis, self._seconds = redis, seconds
        with self._explained():
            self._client: Any = redis.from_url(url, decode_responses=True, socket_timeout=5)
            self._client.ping()

    def get(self, key: str) -> str | None:
        with self._explained():
            state: str | None = self._client.get(f"iter:run:{key}")
        return state

    def swap(self, key: str, owner: str, old: str | None, new: str) -> bool:
        name, owned, lifetime = f"iter:run:{key}", f"iter:owner:{owner}", int(1000 * self._seconds)
        with self._explained(), self._client.pipeline() as commands:
            commands.watch(name)
            if commands.get(name) != old:
                return False
            commands.multi()
            commands.set(name, new, px=lifetime)
            commands.zremrangebyscore(owned, 0, time.time())
            commands.zadd(owned, {key: time.time() + self._seconds}).pexpire(owned, lifetime)
            try:
                return bool(commands.execute())
            except self._redis.WatchError:
                return False

    def count(self, owner: str) -> int:
        with self._explained():
            return int(self._client.zcount(f"iter:owner:{owner}", time.time(), "+inf"))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (self._redis.RedisError, ValueError) as error:
            raise StorageError(
                f"Cannot keep history in Redis: {error} Check the address given as --history."
            ) from error
