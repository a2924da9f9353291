"""Matching an index's lines for `find`, in helper processes that run `matcher.py`.

The writer keeps the lines as files in the index's folder. What a helper lacks of them, it gets
from the caller's own state of the database, so a reply never depends on a writer.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.limits import MAX_PATTERN_SECONDS
from iter_plugins.index.database import Database
from iter_plugins.index.patterns import Pattern
from iter_plugins.index.schema import Rows
from iter_plugins.index.segments import SEGMENT_ROWS, segment_columns, segment_folder, segment_names
from iter_plugins.system.processes import in_forked_child

_MOST_MATCHERS = 4
_OUT_OF_TIME = 3
"""The exit code of `matcher.py`."""
_PASSAGES_IN_THE_LIMIT = 100_000
"""A larger index gives a pattern more time, in proportion."""
_FEWEST_SAVED = 1_000
"""Fewer rows than this are read from the database about as fast as from a file."""


class Matches(NamedTuple):
    """For each passage that matches, in the order of the index."""

    rows: Rows
    lines: NDArray[np.int64]
    """How many lines have their first match in it. 0 if only its id or title matches."""
    documents: NDArray[np.uint64]
    groups: NDArray[np.uint64]
    """The same for the pieces of a document, and for the messages under one title."""
    by_title: NDArray[np.bool_]

    def at(self, places: Any) -> Matches:
        return Matches(*(column[places] for column in self))


@dataclass(frozen=True)
class LineSearch:
    """One pattern on one state of the database."""

    database: Database
    segments: dict[str, int]
    """As `segment_names` gives them."""
    pattern: Pattern
    allowed: Rows | None

    def scan(self) -> Matches:
        if not self.segments:
            _with_matcher(lambda matcher: matcher.ask("check", self._branches))
            return Matches(*np.zeros((5, 0), np.int64))
        return Matches(*self._match("scan"))

    def read(self, rows: Sequence[int], skip: int, most: int) -> list[tuple[int, str, str]]:
        """Matching lines of passages that `scan` gave: the row, the line and the match."""
        return list(self._match("read", rows, skip, most))

    def tally(self, most: int) -> tuple[int, list[tuple[str, int]]]:
        """How many different texts match, and the commonest with their counts."""
        count, commonest = self._match("tally", most)
        return count, commonest

    @property
    def _branches(self) -> list[tuple[Sequence[str], Sequence[str]]]:
        return [(branch.wanted, branch.unwanted) for branch in self.pattern.branches]

    def _match(self, job: str, *arguments: object) -> Any:
        folder = str(segment_folder(self.database))
        size = sum(self.segments.values())
        seconds = MAX_PATTERN_SECONDS * max(1, size / _PASSAGES_IN_THE_LIMIT)

        def work(matcher: Matcher) -> Any:
            for name in matcher.ask("lacking", folder, list(self.segments)):
                matcher.ask("put", folder, name, segment_columns(self.database, name))
            return matcher.ask(
                "match", job, folder, self.allowed, seconds, self._branches, *arguments
            )

        try:
            return _with_matcher(work)
        except TimeoutError:
            raise InputError(
                f"The pattern takes more than {seconds:.2g} seconds. Give it a plain word or fewer "
                "repetitions, or narrow it with where."
            ) from None


def save_lines(database: Database, index_id: str, changed_rows: int) -> None:
    """Bring the files up to date, so that no deleted text stays in them. Needs the write lock."""
    folder = segment_folder(database)
    segments = segment_names(database, index_id)
    saved = []
    for file in folder.glob("*"):
        name = file.name.rsplit(".", 2)[0]
        if name in segments:
            saved.append(name)
        else:
            with suppress(PermissionError):  # on Windows, a reader may still have it open
                file.unlink()
    growing = str(database.version().rows // SEGMENT_ROWS)
    for name, count in segments.items():
        # Small writes would otherwise write the last segment again and again.
        is_due = changed_rows >= _FEWEST_SAVED or name.split("-")[1] != growing
        if is_due and count >= _FEWEST_SAVED and saved.count(name) < 2:
            folder.mkdir(exist_ok=True)
            job = ("save", str(folder), name, segment_columns(database, name))
            _with_matcher(lambda matcher, job=job: matcher.ask(*job))  # type: ignore[misc]


class Matcher:
    """One process of `matcher.py`. It ends with this object, or with our process."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("matcher.py"))]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.close = weakref.finalize(self, _close, self._process)

    def ask(self, *job: object) -> Any:
        """Raises TimeoutError if the match took too long, and ChildProcessError if it died."""
        try:
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            is_out_of_time = self._process.returncode == _OUT_OF_TIME
            self.close()
            raise TimeoutError if is_out_of_time else ChildProcessError from None
        if isinstance(answer, ValueError):
            cause = str(answer).partition("\nerror: ")[2].partition("\n")[0] or answer
            raise InputError(
                f"The pattern cannot be used: {cause}. Put a backslash before each of "
                "()[]{}*+?|.^$ that is meant as itself."
            )
        if isinstance(answer, OSError):
            raise answer
        return answer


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
        self.idle: list[Matcher] = []
        self.places = threading.Semaphore(_MOST_MATCHERS)


_pool = _Pool()


def _with_matcher(work: Callable[[Matcher], Any]) -> Any:
    """Do the work with an idle helper or, if there is none or it has been killed, a new one."""
    with _pool.places:
        for may_be_old in (True, False):
            try:
                matcher = _pool.idle.pop() if may_be_old else Matcher()
            except IndexError:
                matcher = Matcher()
            try:
                answer = work(matcher)
            except ChildProcessError:
                continue
            except InputError:
                _pool.idle.append(matcher)
                raise
            _pool.idle.append(matcher)
            return answer
    raise StorageError(
        "The process that matches patterns was stopped twice. Check the free memory."
    )
