"""The trajectory log: one JSON event a line. docs/formats.md describes the events."""

from __future__ import annotations

import json
import logging
import mmap
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.limits import MAX_LOG_LINE_CHARS
from iter_plugins.history.records import Json
from iter_plugins.history.run import Run
from iter_plugins.system.files import OnProblem, json_lines, make_private, refuse

LOG_VERSION = 2
_logger = logging.getLogger("iter_plugins")


class LogWriter:
    def __init__(self, path: str | os.PathLike[str]) -> None:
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
    """For `open`, as a log that has been rotated away is made anew."""
    return os.open(path, flags, 0o600)


def add_verdict(log: str | os.PathLike[str], run: str | Sequence[str], good: bool) -> None:
    """Add a user's verdict on an answer to its logged run, from any process. The latest counts.

    Args:
        run: The `id` of a session or a job, or what a retriever's `run_ids` gives.
    """
    path, runs = Path(log).expanduser(), [run] if isinstance(run, str) else list(run)
    if not isinstance(good, bool):
        raise InputError(f"A verdict is True or False, not {good!r}.")
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            logged = [one for one in runs if _is_named_in(data, one)]
    except (OSError, ValueError):
        logged = []
    if not logged:
        raise InputError(
            f"The log {path} has no run {run!r}. Give the log that the retriever wrote."
        )
    writer = LogWriter(path)
    for one in logged:
        if not writer.write(one, {"event": "verdict", "good": good}):
            raise StorageError(f"Cannot write to {path}. Check the free space.")


def _is_named_in(log: mmap.mmap, name: str) -> bool:
    return any(log.rfind(f'"{key}": {json.dumps(name)}'.encode()) >= 0 for key in ("run", "job"))


def read_log(path: str | os.PathLike[str], on_problem: OnProblem = refuse) -> Iterator[Run]:
    """The runs of a log. Only runs that overlap in the file are in memory together."""
    path = Path(path).expanduser()
    last_place: dict[str, str] = {}
    verdicts: dict[str, tuple[int, Any]] = {}  # by run or job, each with its number in the log
    jobs: dict[str, Json] = {}
    for number, (place, event) in enumerate(_events(path, on_problem)):
        if event["event"] == "verdict":  # it may come days later
            verdicts[event["run"]] = (number, event.get("good"))
        elif event["event"] == "job":
            fields = {
                name: event[name] for name in ("question", "answer", "citations") if name in event
            }
            jobs[event["run"]] = jobs.get(event["run"], {}) | fields
        else:
            last_place[event["run"]] = place
    open_runs: dict[str, Run] = {}
    broken: set[str] = set()
    for place, event in _events(path, lambda _: None):
        run_id = event["run"]
        if run_id not in last_place:  # appended since the first pass
            continue
        if run_id not in open_runs:
            open_runs[run_id] = Run(run_id, "")
        try:
            open_runs[run_id].apply(event)
        except (KeyError, TypeError, ValueError) as error:
            if run_id not in broken:
                on_problem(f"{place}: run {run_id} has a broken or missing event ({error!r}).")
            broken.add(run_id)
        if place == last_place[run_id]:
            del last_place[run_id]
            run = open_runs.pop(run_id)
            if run.job is not None:
                run.job = replace(run.job, **jobs.get(run.job.id, {}))
            names = [run_id, run.job.id] if run.job else [run_id]
            if given := [verdicts[name] for name in names if name in verdicts]:
                _, run.verdict = max(given)
            if run_id not in broken:
                yield run


def _events(path: Path, on_problem: OnProblem) -> Iterator[tuple[str, dict[str, Any]]]:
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
