"""Printing: results go to standard output, progress and errors to standard error."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from iter_plugins.evaluation.run_files import read_trajectories
from iter_plugins.history.run import Run

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""Control characters other than tab and newline. They are printed as spaces."""
_WIDTH_WITHOUT_TERMINAL = 160
"""In columns, for a table that goes to a file or a pipe."""


def _console(stderr: bool = False) -> Console:
    # Users' text is never markup.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str = "", style: str | None = None, *, stderr: bool = False) -> None:
    """Print the text in a Rich style, without wrapping it and without control characters."""
    _console(stderr).print(_CONTROL.sub(" ", text), style=style, soft_wrap=True)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=asdict))


def say_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(_CONTROL.sub(" ", str(cell)) for cell in row))
    console = _console()
    console.width = console.width if console.is_terminal else _WIDTH_WITHOUT_TERMINAL
    console.print(table)


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Show a bar, and yield a function that advances it by one or sets its count and total."""
    console = _console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done=None, total=None: bar.update(task, advance=1, completed=done, total=total)


def read_reporting(
    paths: Sequence[Path], problems: list[str], advance: Callable[[], object] = lambda: None
) -> Iterator[Run]:
    """Yield the runs that can be read. Print each new problem, and add it to `problems`."""

    def report(problem: str) -> None:
        if problem not in problems:
            problems.append(problem)
            say(f"Skipped {problem}", stderr=True)

    for run in read_trajectories(paths, report):
        yield run
        advance()
