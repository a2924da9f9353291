"""The trajectory log: one JSON event a line. docs/formats.md describes the events."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from iter_plugins.core.errors import StorageError
from iter_plugins.core.lines import OnProblem, json_lines, refuse
from iter_plugins.core.passages import Hit, Passage
from iter_plugins.history.trajectory import Search, Trajectory, Turn, line_of_turns

LOG_VERSION = 1
_logger = logging.getLogger("iter_plugins")


class LogWriter:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._lock = threading.Lock()
        self._failing = False
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.open("ab").close()
        except OSError as error:
            raise StorageError(
                f"Cannot write the log {self.path}: {error.strerror}. Give log= the path of a file."
            ) from None

    def write(self, run: str, event: str, **fields: Any) -> None:
        record = {"version": LOG_VERSION, "run": run, "event": event, "time": round(time.time(), 3)}
        # ASCII only, so that a line torn by a kill cannot end inside a character.
        line = json.dumps(record | fields).encode() + b"\n"
        try:
            # One unbuffered append is not interleaved with another process's.
            with self._lock, self.path.open("a+b", buffering=0) as file:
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


def read_log(path: str | os.PathLike[str], on_problem: OnProblem = refuse) -> Iterator[Trajectory]:
    """The runs of a log. Only runs that overlap in the file are in memory together."""
    path = Path(path)
    last_place = {event["run"]: place for place, event in _events(path, on_problem)}
    open_runs: dict[str, _Reading] = {}
    for place, event in _events(path, lambda _: None):
        run = event["run"]
        if run not in last_place:  # appended since the first pass
            continue
        reading = open_runs.setdefault(run, _Reading(Trajectory(run, "")))
        try:
            reading.apply(event)
        except (KeyError, TypeError, ValueError) as error:
            if not reading.broken:
                on_problem(f"{place}: run {run} has a broken or missing event ({error!r}).")
            reading.broken = True
        if place == last_place[run]:
            del open_runs[run], last_place[run]
            reading.trajectory.turns = line_of_turns(reading.turns, reading.last)
            if not reading.broken:
                yield reading.trajectory


def _events(path: Path, on_problem: OnProblem) -> Iterator[tuple[str, dict[str, Any]]]:
    # A killed writer leaves a torn line. It is reported, but never makes the log unreadable.
    on_torn = _logger.warning if on_problem is refuse else on_problem
    for place, event in json_lines(path, on_torn):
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


@dataclass
class _Reading:
    trajectory: Trajectory
    turns: dict[str, Turn] = field(default_factory=dict)
    last: str | None = None
    broken: bool = False

    def apply(self, event: dict[str, Any]) -> None:
        if event["event"] == "turn":
            after = event["after"]
            if after is not None and after not in self.turns:
                after = self.last  # the writer had lost the earlier turns to a summary
            self.last = event["turn"]
            self.turns.setdefault(event["turn"], Turn(event["turn"], after, event["reasoning"]))
            self.trajectory.question = event["question"]
            self.trajectory.simulated = event.get("simulated", False)
            self.trajectory.answer = None
        elif event["event"] == "search":
            hits = [Hit(**{"text": ""} | hit) for hit in event["hits"]]
            self.turns[event["turn"]].add_search(
                Search(
                    event["query"],
                    hits,
                    event["already_seen"],
                    event["encoded_query"],
                    event["call"],
                )
            )
        elif event["event"] == "shown":
            self.turns[event["turn"]].narrow(event["call"], event["ids"])
        elif event["event"] == "visit":
            visit = Passage(id=event["id"], title=event["title"], text=event["text"])
            self.turns[event["turn"]].add_visit(visit)
        elif event["event"] == "answer":
            self.trajectory.answer = event["text"]
