"""The program that matches patterns for `lines.py`, with the regular expressions of ripgrep.

Polars carries that engine. It runs in a process of its own, as a match cannot be interrupted and
Polars does not survive a fork. So this file imports nothing of the package.
"""

from __future__ import annotations

import pickle
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl
import regex
from numpy.typing import NDArray

_TALLIED_AT_ONCE = 20_000
Flags = NDArray[np.bool_]


def write(path: str, passages: Sequence[tuple[Any, ...]], message_chars: int) -> None:
    columns = ["row", "id", "document", "title", "text"]
    frame = pl.DataFrame(passages, columns, orient="row")
    row, key, document, title, text = map(pl.col, columns)
    is_message = (key == document) & (title != "") & (text.str.len_chars() <= message_chars)
    group = pl.when(is_message).then(title.hash(1)).otherwise(document.hash())
    names = frame.select(row, key, title.str.normalize(), document.hash(), group=group)
    names.write_ipc(f"{path}.names")
    lines = frame.select(row, text.str.normalize().str.split("\n")).explode("text")
    lines = lines.with_columns(text.str.strip_chars_end("\r")).filter(text.str.contains(r"\S"))
    lines.write_ipc(f"{path}.lines")


@dataclass
class Table:
    names: pl.DataFrame
    """A line for each passage."""
    lines: pl.Series
    owners: NDArray[np.int64]
    """For each line, its passage's place among the names."""

    def __post_init__(self) -> None:
        self.rows, self.documents, self.groups = (
            self.names[name].to_numpy() for name in ("row", "document", "group")
        )
        title = self.names["title"]
        is_new = title.ne_missing(title.shift())
        self.titles, self.title_of = title.filter(is_new), is_new.to_numpy().cumsum() - 1

    def only(self, kept: Flags) -> Table:
        is_line = kept[self.owners]
        places = (kept.cumsum() - 1)[self.owners[is_line]]
        return Table(self.names.filter(kept), self.lines.filter(is_line), places)


@lru_cache(maxsize=8)
def _table(paths: tuple[str, ...]) -> Table:
    names, lines = (
        pl.concat([pl.read_ipc(f"{path}.{kind}") for path in paths], rechunk=False)
        for kind in ("names", "lines")
    )
    return Table(names, lines["text"], names["row"].to_numpy().searchsorted(lines["row"]))


def _within(paths: tuple[str, ...], rows: NDArray[np.int64] | None) -> Table:
    table = _table(paths)
    return table if rows is None else table.only(np.isin(table.rows, rows, kind="table"))


@lru_cache(maxsize=64)
def _backtracking(pattern: str) -> Any:
    """For what the fast engine cannot do, such as looking around. None if it can."""
    try:
        pl.Series([""]).str.contains(pattern)
    except pl.exceptions.ComputeError as error:
        if not any(cause in str(error) for cause in ("not supported", "size limit")):
            raise
        return regex.compile(pattern, regex.V0)
    return None


def _holding(texts: pl.Series, pattern: str) -> Flags:
    if slow := _backtracking(pattern):
        return np.fromiter(map(bool, map(slow.search, texts)), bool, len(texts))
    return np.asarray(texts.str.contains(pattern).to_numpy(), bool)


def _matches_in(texts: pl.Series, pattern: str) -> pl.Series:
    if slow := _backtracking(pattern):
        found = [[match[0] for match in slow.finditer(text)] for text in texts]
        return pl.Series("text", found, pl.List(pl.String))
    return texts.str.extract_all(pattern)


def scan(
    paths: tuple[str, ...], rows: Any, wanted: Sequence[str], unwanted: Sequence[str]
) -> list[Any]:
    """The columns of `lines.Matches`."""
    table = _within(paths, rows)
    is_match, is_titled = np.ones((2, len(table.rows)), bool)
    is_shown = np.zeros(len(table.lines), bool)
    for pattern in (*wanted, *unwanted):
        in_line = _holding(table.lines, pattern)
        in_title = _holding(table.titles, pattern)[table.title_of]
        holds = in_title | _holding(table.names["id"], pattern)
        holds[table.owners[in_line]] = True
        is_match &= holds == (pattern in wanted)
        if pattern in wanted:
            is_shown |= in_line
            is_titled &= in_title
    counts = np.bincount(table.owners[is_shown], minlength=len(table.rows))
    at = is_match.nonzero()[0]
    return [column[at] for column in (table.rows, counts, table.documents, table.groups, is_titled)]


def read(
    paths: tuple[str, ...], rows: Sequence[int], pattern: str, skip: int, most: int
) -> list[tuple[int, str, str]]:
    """The matching lines of these passages, in their order: the row, the line and the match."""
    table = _table(paths)
    places = table.rows.searchsorted(rows)
    ends = table.owners.searchsorted(places), table.owners.searchsorted(places, "right")
    at = np.concatenate(list(map(np.arange, *ends)))
    lines = table.lines.gather(at)
    found = zip(
        table.rows[table.owners[at]].tolist(),
        lines,
        _matches_in(lines, pattern).list.first(),
        strict=True,
    )
    return [one for one in found if one[2] is not None][skip : skip + most]


def tally(paths: tuple[str, ...], rows: Any, pattern: str, most: int) -> tuple[int, list[Any]]:
    """How many different texts match, and the commonest with their counts. A title counts once."""
    table, text = _within(paths, rows), pl.col("text")
    texts = pl.concat([table.lines, table.titles.unique(maintain_order=True).alias("text")])

    def summed(frame: pl.DataFrame) -> pl.DataFrame:
        groups = frame.group_by(key=text.str.to_lowercase())
        return groups.agg(text.min(), pl.col("count").sum()).drop("key")

    parts = []
    for start in range(0, len(texts), _TALLIED_AT_ONCE):
        found = _matches_in(texts.slice(start, _TALLIED_AT_ONCE), pattern).explode()
        parts.append(summed(found.to_frame().filter(text != "").with_columns(count=1)))
    counts = summed(pl.concat(parts)).sort(-pl.col("count"), text)
    return len(counts), counts.head(most).rows()


def check(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        _backtracking(pattern)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its input does
    jobs: dict[str, Any] = {job.__name__: job for job in (write, scan, read, tally, check)}
    with suppress(EOFError, BrokenPipeError):
        while True:
            name, *arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = jobs[name](*arguments)
            except (pl.exceptions.ComputeError, regex.error) as error:
                answer = ValueError(str(error))
            except OSError as error:
                answer = OSError(str(error))
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
