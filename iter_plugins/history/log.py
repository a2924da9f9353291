"""The trajectory log: one JSON event a line. docs/formats.md describes the events."""

from __future__ import annotations

import json
import logging
import mmap
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.limits import MAX_LOG_LINE_CHARS
from iter_plugins.history.records import Json
from iter_plugins.history.run import Run
from iter_plugins.system.files import OnProblem, json_lines, make_private, refuse

LOG_VERSION = 2
"""The version of the format that is written, and the newest that is read."""
_JOB_FIELDS = ("question", "answer", "citations")
_logger = logging.getLogger("iter_plugins")


class LogWriter:
    """Appends events to a log, which threads and processes may share."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Create the file and its folders, or make it private. Raise StorageError if unwritable."""
        self.path = Path(path).expanduser().absolute()
        self._lock = threading.Lock()
        self._failing = False
        try:
            make_private(self.path)
            self.path.open("ab").close()
        except OSError as error:
            raise StorageError(
                f"Cannot write the log {self.path}: {error.strerror}. Give log= the path of a file."
            ) from None

    def write(self, run: str, event: Json) -> bool:
        """Append an event of the run with this id, and return whether that succeeded."""
        record = {"version": LOG_VERSION, "run": run, "time": round(time.time(), 3)}
        # ASCII only, so that a line torn by a kill cannot end inside a character.
        line = json.dumps(record | event).encode() + b"\n"
        try:
            # One unbuffered append is not interleaved with another process's.
            with self._lock, open(self.path, "a+b", 0, opener=_privately) as file:
                if file.seek(0, os.SEEK_END):
                    file.seek(-1, os.SEEK_END)
                    if file.read(1) != b"\n":
                        line = b"\n" + line
                file.write(line)
            self._failing = False
        except OSError as error:
            # A full disk must not end the agent's run.
            if not self._failing:
                _logger.error("Events are missing from the log %s: %s", self.path, error)
            self._failing = True
        return not self._failing


def _privately(path: str, flags: int) -> int:
    """Open a file that, if new, only its owner can read: a log may have been rotated away."""
    return os.open(path, flags, 0o600)


def add_verdict(log: str | os.PathLike[str], run: str | Sequence[str], good: bool) -> None:
    """Add a user's verdict on an answer to its logged run, from any process. The latest counts.

    Args:
        log: The path of the log that the retriever wrote.
        run: The `id` of a session or a job, or the list that a retriever's `run_ids` gives. Ids
            that are not in the log are passed over.
        good: Whether the answer was good. `read_log` gives it as the run's `verdict`.

    Raises:
        InputError: `good` is not a boolean, or the log has none of the runs.
        StorageError: The log cannot be written.
    """
    path = Path(log).expanduser()
    runs = [run] if isinstance(run, str) else list(run)
    if not isinstance(good, bool):
        raise InputError(f"A verdict is True or False, not {good!r}.")
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            logged = [run_id for run_id in runs if _is_named_in(data, run_id)]
    except (OSError, ValueError):
        logged = []
    if not logged:
        raise InputError(
            f"The log {path} has no run {run!r}. Give the log that the retriever wrote."
        )
    writer = LogWriter(path)
    for run_id in logged:
        if not writer.write(run_id, {"event": "verdict", "good": good}):
            raise StorageError(f"Cannot write to {path}. Check the free space.")


def _is_named_in(log: mmap.mmap, name: str) -> bool:
    """Return whether the log has an event of the run or job with this id."""
    return any(log.rfind(f'"{key}": {json.dumps(name)}'.encode()) >= 0 for key in ("run", "job"))


def read_log(path: str | os.PathLike[str], on_problem: OnProblem = refuse) -> Iterator[Run]:
    """Read the runs of a log. Only runs that overlap in the file are in memory together.

    Args:
        path: The file that was given as `log=`. It may be gzipped, with a name ending in `.gz`.
        on_problem: Is called with a message for each line that is no event, and for each run with a
            broken or missing event. If it returns, that line or run is skipped. By default
            `InputError` is raised, except for a line that is not JSON, as a killed writer leaves
            one: that is logged as a warning.

    Yields:
        Each run with its job and its latest verdict, in the order in which the runs end.

    Raises:
        InputError: The file cannot be read, or has a problem and there is no `on_problem`.
        StorageError: A newer release wrote the log.
    """
    path = Path(path).expanduser()
    overview = _Overview.of(path, on_problem)
    open_runs: dict[str, Run] = {}
    broken: set[str] = set()
    for place, event in _events(path, lambda _: None):
        run_id = event["run"]
        if run_id not in overview.last_places:  # appended since the first pass
            continue
        if run_id not in open_runs:
            open_runs[run_id] = Run(run_id, "")
        try:
            open_runs[run_id].apply(event)
        except (KeyError, TypeError, ValueError) as error:
            if run_id not in broken:
                on_problem(f"{place}: run {run_id} has a broken or missing event ({error!r}).")
            broken.add(run_id)
        if place == overview.last_places[run_id]:
            del overview.last_places[run_id]
            run = open_runs.pop(run_id)
            overview.complete(run)
            if run_id not in broken:
                yield run


@dataclass
class _Overview:
    """What a first pass over a log finds, so that the second can yield each run as it ends."""

    last_places: dict[str, str] = field(default_factory=dict)
    """The place of each run's last event."""
    verdicts: dict[str, tuple[int, Any]] = field(default_factory=dict)
    """The latest verdict on each run or job, after its event's number in the log."""
    jobs: dict[str, Json] = field(default_factory=dict)
    """The fields of each job."""

    @classmethod
    def of(cls, path: Path, on_problem: OnProblem) -> Self:
        """Read the whole log once, and pass its bad lines to `on_problem`."""
        overview = cls()
        for number, (place, event) in enumerate(_events(path, on_problem)):
            run_id = event["run"]
            if event["event"] == "verdict":  # it may come days later
                overview.verdicts[run_id] = (number, event.get("good"))
            elif event["event"] == "job":
                fields = {name: event[name] for name in _JOB_FIELDS if name in event}
                overview.jobs.setdefault(run_id, {}).update(fields)
            else:
                overview.last_places[run_id] = place
        return overview

    def complete(self, run: Run) -> None:
        """Give the run its job's fields, and the latest verdict on it or on its job."""
        ids = [run.id]
        if run.job is not None:
            run.job = replace(run.job, **self.jobs.get(run.job.id, {}))
            ids.append(run.job.id)
        if verdicts := [self.verdicts[name] for name in ids if name in self.verdicts]:
            _, run.verdict = max(verdicts)


def _events(path: Path, on_problem: OnProblem) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each event of the log with its place, such as "file, line 3".

    Other lines go to `on_problem`, but under `refuse` one that is not JSON is only logged. A newer
    format raises StorageError.
    """
    # A killed writer leaves a torn line. It is reported, but never makes the log unreadable.
    on_torn = _logger.warning if on_problem is refuse else on_problem
    for place, event in json_lines(path, on_torn, MAX_LOG_LINE_CHARS):
        match event:
            case {"version": int(version)} if version > LOG_VERSION:
                raise StorageError(
                    f"{place}: log format version {version}, and this release reads up to "
                    f"{LOG_VERSION}. Upgrade iter-plugins."
                )
            case {"version": int(), "run": str(), "event": str()}:
                yield place, event
            case _:
                on_problem(f"{place}: not an event of a trajectory log.")
