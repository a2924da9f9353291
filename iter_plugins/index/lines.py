"""Matching an index's lines for `find`, in helper processes that run `matcher.py`.

A helper keeps the lines in segments. It reads those from a backend's files where there are any,
and gets the rest from the caller, so a reply never depends on a writer.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.limits import MAX_PATTERN_SECONDS
from iter_plugins.core.passages import MESSAGE_CHARS
from iter_plugins.index.entries import PieceText, Rows
from iter_plugins.index.patterns import Pattern, folded
from iter_plugins.system.blocking import in_background
from iter_plugins.system.processes import in_forked_child

_MOST_MATCHERS = 4
"""How many helper processes may work at once."""
_OUT_OF_TIME = 3
"""The exit code of `matcher.py` when a match has taken too long."""
_PASSAGES_IN_THE_LIMIT = 100_000
"""Up to so many passages, a pattern gets `MAX_PATTERN_SECONDS`. Beyond, more in proportion."""


class Matches(NamedTuple):
    """Aligned arrays with an item for each passage that matches, in the order of the index."""

    rows: Rows
    lines: NDArray[np.int64]
    """How many lines have their first match in it. 0 if only its id or title matches."""
    documents: NDArray[np.uint64]
    """A hash of its document's id."""
    groups: NDArray[np.uint64]
    """A hash that is the same for the pieces of a document, and for messages under one title."""
    by_title: NDArray[np.bool_]
    """Whether its title holds every wanted expression of a branch that matches."""

    def at(self, places: Any) -> Matches:
        """Return the matches at these positions, given as a NumPy index, mask or slice."""
        return Matches(*(column[places] for column in self))


class Matchable(NamedTuple):
    """A passage as the matcher takes it, in the order of `matcher.COLUMNS`."""

    row: int
    id: str
    document: str
    title: str
    section: int
    """The row of its section's first piece."""
    is_message: bool
    """Whether it is a short record with a title, such as a message in a channel."""
    text: str

    @classmethod
    def of(cls, piece: PieceText, section: int) -> Matchable:
        """Return a piece with its title and text folded. `section` is its section's first row.

        The text of a section's first piece gets a newline in front.
        """
        is_record = piece.id == piece.document
        is_message = is_record and bool(piece.title) and len(piece.text) <= MESSAGE_CHARS
        # A line goes on into the next piece, but never into another section.
        opening = "\n" if section == piece.row else ""
        text = opening + folded(piece.text)
        return cls(
            piece.row, piece.id, piece.document, folded(piece.title), section, is_message, text
        )


@dataclass(frozen=True)
class Segments:
    """An index's text in parts, each of which has a name that changes with what it holds."""

    folder: str | None
    """The folder of the segments' files. None if the backend keeps none."""
    sizes: dict[str, int]
    """The number of passages in each segment, by name."""
    passages_of: Callable[[str], Iterable[Matchable]]
    """Returns the passages of the named segment, with each section's pieces in order."""

    def load_into(self, matcher: Matcher) -> None:
        """Have a helper load these segments, and send it those that have no file."""
        for name in matcher.ask("lacking", self.folder, list(self.sizes)):
            matcher.ask("put", self.folder, name, self._columns(name))

    def preload(self) -> None:
        """Load the segments into a helper now, so that a later match need not wait for it."""
        with_matcher(self.load_into)

    def save(self, name: str) -> None:
        """Have a helper write the named segment's files."""
        columns = self._columns(name)
        with_matcher(lambda matcher: matcher.ask("save", self.folder, name, columns))

    def _columns(self, name: str) -> list[tuple[Any, ...]]:
        """Return a segment's passages as plain tuples, as the helper cannot import our classes."""
        return list(map(tuple, self.passages_of(name)))


@dataclass(frozen=True)
class LineSearch:
    """The search for one pattern in the lines of one state of an index."""

    segments: Segments
    pattern: Pattern
    allowed: Rows | None
    """The rows within the filter. None if there is no filter."""

    def scan(self) -> Matches:
        """Return the passages that match. Raise InputError if the pattern is invalid or slow."""
        if not self.segments.sizes:
            with_matcher(lambda matcher: matcher.ask("check", self._branches))
            return Matches(*np.zeros((5, 0), np.int64))
        return Matches(*self._match("scan"))

    def read(self, rows: Sequence[int], skip: int, most: int) -> list[tuple[int, str, str]]:
        """Return the row, the line and the first match for the matching lines of these rows.

        The lines are in the order of `rows`. The first `skip` are left out, and at most `most`
        are returned.
        """
        return list(self._match("read", rows, skip, most))

    def tally(self, most: int) -> tuple[int, list[tuple[str, int]]]:
        """Return how many different texts match, and the `most` commonest with their counts.

        Texts that differ only in case count as one.
        """
        count, commonest = self._match("tally", most)
        return count, commonest

    @property
    def _branches(self) -> list[tuple[Sequence[str], Sequence[str]]]:
        return [(branch.wanted, branch.unwanted) for branch in self.pattern.branches]

    def _match(self, job: str, *arguments: object) -> Any:
        """Run the job "scan", "read" or "tally" in a helper with a time limit, for its result.

        Raise InputError if the time runs out or the pattern is invalid.
        """
        folder = self.segments.folder
        size = sum(self.segments.sizes.values())
        seconds = MAX_PATTERN_SECONDS * max(1, size / _PASSAGES_IN_THE_LIMIT)

        def work(matcher: Matcher) -> Any:
            self.segments.load_into(matcher)
            return matcher.ask(
                "match", job, folder, self.allowed, seconds, self._branches, *arguments
            )

        if _pool.preparing is not None:
            wait([_pool.preparing])
        try:
            return with_matcher(work)
        except TimeoutError:
            raise InputError(
                f"The pattern takes more than {seconds:.2g} seconds. Give it a plain word or fewer "
                "repetitions, or narrow it with where."
            ) from None


def matchables(texts: Iterable[PieceText]) -> Iterator[Matchable]:
    """Yield each piece with its section. `texts` has whole documents, their pieces in order."""
    for _, pieces in groupby(texts, attrgetter("document")):
        headings = None
        section = 0
        for piece in pieces:
            if piece.headings != headings or _opens_section(piece):
                section = piece.row
            headings = piece.headings
            yield Matchable.of(piece, section)


def _opens_section(piece: PieceText) -> bool:
    """Return whether a piece starts with its own heading.

    This tells apart two neighbouring sections of the same name.
    """
    name = piece.headings.rpartition(',"')[2].strip('["]')
    opening = piece.text.lstrip().partition("\n")[0]
    return bool(name) and opening.startswith("#") and opening.endswith(name)


class Matcher:
    """One process of `matcher.py`. It ends with this object, or with our process."""

    def __init__(self) -> None:
        """Start the process."""
        command = [sys.executable, "-P", str(Path(__file__).with_name("matcher.py"))]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.close = weakref.finalize(self, _close, self._process)

    def ask(self, *job: object) -> Any:
        """Send a job's name and arguments to the process, and return its answer.

        Raises:
            TimeoutError: The match took too long.
            ChildProcessError: The process died.
            InputError: The pattern is invalid.
        """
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
            detail = str(answer).partition("\nerror: ")[2]
            cause = detail.partition("\n")[0] or answer
            raise InputError(
                f"The pattern cannot be used: {cause}. Put a backslash before each of "
                "()[]{}*+?|.^$ that is meant as itself."
            )
        if isinstance(answer, OSError):
            raise answer
        return answer


def _close(process: Any) -> None:
    """Kill a helper process and close its pipes.

    In a forked child the process is not ours. `poll` takes it for ended, so it is not killed.
    """
    if process.poll() is None:
        process.kill()
    with suppress(OSError), process:
        pass


class _Pool:
    """The helper processes of this process. A forked child starts with none."""

    def __init__(self) -> None:
        self.start()
        in_forked_child(self, _Pool.start)

    def start(self) -> None:
        """Reset the pool to empty. No process is started or ended."""
        self.idle: list[Matcher] = []
        self.preparing: Future[None] | None = None
        self.places = threading.Semaphore(_MOST_MATCHERS)


_pool = _Pool()


def prepare_in_background(preload: Callable[[], None]) -> None:
    """Run `preload` in a thread. A match meanwhile waits for it instead of starting a helper."""
    _pool.preparing = in_background(preload)


def with_matcher(work: Callable[[Matcher], Any]) -> Any:
    """Return the result of `work` on an idle helper, or on a new one if none is idle or alive.

    If the helper dies, `work` runs again on a new one. A second death raises StorageError.
    """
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
