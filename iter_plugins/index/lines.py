"""Every line of an index, for `find`. A temporary copy of them is matched by `matcher.py`."""

from __future__ import annotations

import pickle
import re
import subprocess
import sys
import threading
import unicodedata
import uuid
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.limits import MAX_PATTERN_CHARS, MAX_PATTERN_SECONDS
from iter_plugins.core.passages import MESSAGE_CHARS, well_formed
from iter_plugins.index.database import Database, Version
from iter_plugins.index.schema import Rows
from iter_plugins.system.processes import in_forked_child, scratch_folder

_PASSAGES_A_FILE = 16_384
_MOST_MATCHERS = 4
_GROUP = r"(?:[^()\\]|\\.|\((?:[^()\\]|\\.|\((?:[^()\\]|\\.)*+\))*+\))*+"
_LOOKAHEAD = re.compile(rf"\(\?([=!])(?:\.|\[\\s\\S\])\*\??({_GROUP})\)")
_OPENING, _ANYTHING = re.compile(r"(?:\(\?[ims]+\))?\^?"), re.compile(r"(?:\.[*+])?\$?")


@dataclass(frozen=True)
class Pattern:
    """What a passage must hold, and must not. Models write that as `(?=.*a)(?!.*b)`."""

    wanted: Sequence[str]
    unwanted: Sequence[str] = ()

    @classmethod
    def of(cls, text: str) -> Self:
        if len(text) > MAX_PATTERN_CHARS:
            raise InputError(f"The pattern is longer than {MAX_PATTERN_CHARS:,} characters.")
        text = unicodedata.normalize("NFC", well_formed(text))
        parts: dict[str, list[str]] = {"=": [], "!": []}
        rest = _OPENING.sub("", text, 1)
        while ahead := _LOOKAHEAD.match(rest):
            parts[ahead[1]].append(ahead[2])
            rest = rest[ahead.end() :]
        if not any(parts.values()):
            rest = text
        parts["="] += [rest] * (not _ANYTHING.fullmatch(rest))
        return cls(*([f"(?im){one}" for one in parts[kind]] for kind in "=!"))

    @property
    def any_wanted(self) -> str:
        return "|".join(f"(?:{one})" for one in self.wanted)


class Matches(NamedTuple):
    """For each passage that matches, in the order of the index."""

    rows: Rows
    lines: NDArray[np.int64]
    """How many of its lines match. 0 if only its id or title does."""
    documents: NDArray[np.uint64]
    groups: NDArray[np.uint64]
    """The same for the pieces of a document, and for the messages under one title."""
    by_title: NDArray[np.bool_]

    def at(self, places: Any) -> Matches:
        return Matches(*(column[places] for column in self))


class Lines:
    """Safe across threads and forks."""

    def __init__(self) -> None:
        self._start()
        in_forked_child(self, Lines._start)

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._folder: Path | None = None
        self._full: tuple[str, ...] = ()
        self._last_full = 0
        self._state: tuple[Version, tuple[str, ...], Rows] = (Version(), (), np.zeros(0, np.int64))

    def scan(self, database: Database, pattern: Pattern, allowed: Rows | None) -> Matches:
        _ask("check", [*pattern.wanted, *pattern.unwanted])  # before the lines are copied
        paths, removed = self._caught_up(database)
        if not paths:
            return Matches(*np.zeros((5, 0), np.int64))
        found = Matches(*_ask("scan", paths, allowed, pattern.wanted, pattern.unwanted))
        is_current = (found.rows <= database.version().rows) & ~np.isin(found.rows, removed)
        return found.at(is_current)

    def read(self, rows: Sequence[int], pattern: Pattern, skip: int, most: int) -> list[Any]:
        """Matching lines of passages that `scan` gave: the row, the line and the match."""
        return list(_ask("read", self._state[1], rows, pattern.any_wanted, skip, most))

    def tally(self, rows: Rows, pattern: Pattern, most: int) -> tuple[int, list[tuple[str, int]]]:
        count, commonest = _ask("tally", self._state[1], rows, pattern.any_wanted, most)
        return count, commonest

    def _caught_up(self, database: Database) -> tuple[tuple[str, ...], Rows]:
        """The files, and the rows in them that are gone."""
        version = database.version()
        with self._lock:
            known, paths, removed = self._state
            if known < version:
                removed = database.removed_after(0)
                if known.rows < version.rows:
                    paths = self._extended(database, paths)
                self._state = version, paths, removed
        return paths, removed if known <= version else database.removed_after(0)

    def _extended(self, database: Database, paths: tuple[str, ...]) -> tuple[str, ...]:
        """The last file is written again unless it is full."""
        self._folder = self._folder or scratch_folder(self)
        # A running call may still need the file that is replaced now, but none before that.
        for file in self._folder.iterdir():
            with suppress(OSError):
                file.unlink() if str(file.with_suffix("")) not in paths else None
        written = list(self._full)
        while passages := database.texts_after(self._last_full, _PASSAGES_A_FILE):
            written.append(str(self._folder / uuid.uuid4().hex))
            _ask("write", written[-1], passages, MESSAGE_CHARS, seconds=3600)
            if len(passages) < _PASSAGES_A_FILE:
                break
            self._full, self._last_full = tuple(written), passages[-1][0]
        return tuple(written)


class Matcher:
    """One process of `matcher.py`. It ends with this object, or with our process."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("matcher.py"))]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.close = weakref.finalize(self, _close, self._process)
        self.ask(["check", []], seconds=120)  # the time that it takes to start is no pattern's

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, job: Sequence[object], seconds: float) -> Any:
        (alarm := threading.Timer(seconds, self._process.kill)).start()
        try:
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            raise InputError(
                f"The pattern takes more than {seconds:g} seconds. Give it a plain word or fewer "
                "repetitions, or narrow it with where."
            ) from None
        finally:
            alarm.cancel()


def _close(process: Any) -> None:
    """In a forked child the process is not ours, and `poll` takes it for ended."""
    if process.poll() is None:
        process.kill()
    with suppress(OSError), process:
        pass


class _Pool:
    def __init__(self) -> None:
        self.start()
        in_forked_child(self, _Pool.start)

    def start(self) -> None:
        self.idle, self.places = list[Matcher](), threading.Semaphore(_MOST_MATCHERS)


_pool = _Pool()


def _ask(*job: object, seconds: float = MAX_PATTERN_SECONDS) -> Any:
    with _pool.places:
        try:
            matcher = _pool.idle.pop()
        except IndexError:
            matcher = Matcher()
        matcher = matcher if matcher.is_alive else Matcher()
        answer = matcher.ask(job, seconds)
        _pool.idle.append(matcher)
    if isinstance(answer, OSError):
        raise StorageError(f"Cannot keep the lines for find: {answer}. Check the room in TMPDIR.")
    if isinstance(answer, ValueError):
        cause = str(answer).partition("\nerror: ")[2].partition("\n")[0] or answer
        raise InputError(
            f"The pattern cannot be used: {cause}. Put a backslash before each of ()[]{{}}*+?|.^$ "
            "that is meant as itself."
        )
    return answer
