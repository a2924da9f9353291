"""The program that matches patterns for `lines.py`, with the regular expressions of ripgrep.

Polars carries that engine. It runs in a process of its own, as a match cannot be interrupted and
Polars does not survive a fork. So this file imports nothing of the package.
"""

from __future__ import annotations

import io
import os
import pickle
import signal
import sys
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import regex
from numpy.typing import NDArray

COLUMNS = ["row", "id", "document", "title", "section", "is_message", "text"]
"""The fields of a passage, as in `lines.Matchable`.

`section` is the row of the section's first piece. A document's texts add up to the whole document.
"""
OUT_OF_TIME = 3
"""The exit code when a match has taken too long, which `lines.py` knows too."""
_INDEXES_KEPT = 8
"""How many indexes' segments stay in memory."""
_TALLIED_AT_ONCE = 20_000
"""From how many lines `tally` extracts the matches at once."""

Flags = NDArray[np.bool_]
Numbers = NDArray[np.int64]
Branches = Sequence[tuple[Sequence[str], Sequence[str]]]
"""For each alternative of a pattern, its wanted and its unwanted expressions."""


@dataclass
class Segment:
    """Some documents, as passages and as lines. A line may run through several passages."""

    passages: pl.DataFrame
    """The passages, each with its `start`: its offset in the segment's text, in bytes."""
    lines: pl.DataFrame
    """The lines that are not blank, each with its `text` and its `start`."""

    @classmethod
    def of(cls, columns: Sequence[tuple[Any, ...]]) -> Segment:
        """Build a segment from passages, each a tuple in the order of `COLUMNS`."""
        types = [pl.Int64, pl.String, pl.String, pl.String, pl.Int64, pl.Boolean, pl.String]
        frame = pl.DataFrame(columns, dict(zip(COLUMNS, types, strict=True)), orient="row")
        text = pl.col("text")
        size = text.str.len_bytes().cast(pl.Int64)
        document = pl.col("document").hash()
        group = pl.when("is_message").then(pl.col("title").hash(1)).otherwise(document)
        passages = frame.select(
            "row", "id", "title", "section", document, group=group, start=size.cum_sum() - size
        )
        whole = "".join(frame["text"])
        lines = pl.DataFrame({"text": whole.split("\n")}, {"text": pl.String})
        lines = lines.select(text.str.strip_chars_end("\r"), start=(size + 1).cum_sum() - size - 1)
        return cls(passages, lines.filter(text.str.contains(r"\S")))

    def only(self, rows: Numbers) -> Segment:
        """Return a segment of only these rows. A line that runs into others is cut to fit."""
        is_kept = np.isin(self.rows, rows, kind="table")
        if is_kept.all():
            return self
        hidden_before = np.concatenate([[0], (~is_kept).cumsum()])
        hidden = hidden_before[self.last_owners + 1] - hidden_before[self.owners]
        lines = self.lines.filter(hidden == 0)
        is_cut = (hidden > 0) & (hidden <= self.last_owners - self.owners)
        parts = [part for line in is_cut.nonzero()[0] for part in self._kept_parts(line, is_kept)]
        if parts:
            cut_lines = pl.DataFrame(parts, lines.schema, orient="row")
            lines = pl.concat([lines, cut_lines]).sort("start")
        return Segment(self.passages.filter(is_kept), lines)

    def _kept_parts(self, line: int, is_kept: Flags) -> Iterator[tuple[str, int]]:
        """Yield the text and the start of each part of a line that lies in kept passages."""
        text, start = self.lines.row(line)
        data = text.encode()
        first = self.owners[line]
        last = self.last_owners[line]
        cuts = [0, *(self.starts[first + 1 : last + 1] - start).tolist(), len(data)]
        # Where the passages change from hidden to kept, and back.
        edges = np.diff([False, *is_kept[first : last + 1], False]).nonzero()[0]
        for begin, end in edges.reshape(-1, 2):
            yield data[cuts[begin] : cuts[end]].decode(), start + cuts[begin]

    def owners_of(self, offsets: Any) -> Numbers:
        """Return, for each byte offset, the position of the passage that it lies in."""
        return np.asarray(self.starts.searchsorted(offsets, "right") - 1)

    @cached_property
    def rows(self) -> Numbers:
        """Each passage's row in the index."""
        return self.passages["row"].to_numpy()

    @cached_property
    def starts(self) -> Numbers:
        """Each passage's offset in the segment's text, in bytes."""
        return self.passages["start"].to_numpy()

    @cached_property
    def texts(self) -> pl.Series:
        """Each line's text."""
        return self.lines["text"]

    @cached_property
    def owners(self) -> Numbers:
        """For each line, the position of the passage in which it starts."""
        return self.owners_of(self.lines["start"].to_numpy())

    @cached_property
    def last_owners(self) -> Numbers:
        """For each line, the position of the passage in which it ends."""
        return self.owners_of((self.lines["start"] + self.texts.str.len_bytes() - 1).to_numpy())

    @cached_property
    def sections(self) -> Numbers:
        """For each passage, the number of its section, counted from 0."""
        return self.passages["section"].rle_id().to_numpy().astype(np.int64)

    @cached_property
    def titles(self) -> tuple[pl.Series, Numbers]:
        """Each run of equal titles once, and each passage's place among those."""
        title = self.passages["title"]
        is_new = title.ne_missing(title.shift())
        return title.filter(is_new), is_new.to_numpy().cumsum() - 1

    def scan(self, branches: Branches) -> tuple[Flags, Flags, Flags]:
        """Return three masks: passages that match by name, those by title, and lines to show.

        A branch is judged by whole sections, with their ids and titles. The first mask has only the
        passages that match by id or title, or by a branch that wants nothing: one that matches in
        its lines alone shows only in the third.
        """
        titles, title_of = self.titles
        is_match, is_titled = np.zeros((2, len(self.rows)), bool)
        is_shown = np.zeros(len(self.lines), bool)
        for wanted, unwanted in branches:
            passes = np.ones(len(self.rows), bool)
            in_all_titles = np.ones(len(self.rows), bool)
            in_any_name = np.full(len(self.rows), not wanted)
            in_any_line = np.zeros(len(self.lines), bool)
            conditions = [(pattern, True) for pattern in wanted]
            conditions += [(pattern, False) for pattern in unwanted]
            for pattern, is_wanted in conditions:
                in_line = _holding(self.texts, pattern)
                in_title = _holding(titles, pattern)[title_of]
                in_name = in_title | _holding(self.passages["id"], pattern)
                holds = np.zeros(len(self.rows), bool)
                holds[self.sections[in_name]] = True
                holds[self.sections[self.owners[in_line]]] = True
                passes &= holds[self.sections] == is_wanted
                if is_wanted:
                    in_any_line |= in_line
                    in_any_name |= in_name
                    in_all_titles &= in_title
            is_shown |= in_any_line & passes[self.owners]
            is_match |= in_any_name & passes
            is_titled |= in_all_titles & passes
        return is_match, is_titled, is_shown

    def places_of(self, at: Numbers, pattern: str) -> Numbers:
        """Return the position of the passage in which each line's first match starts.

        `at` has the positions of the lines.
        """
        places = self.owners[at]
        is_split = self.last_owners[at] > places
        if is_split.any():
            lines = self.lines[at[is_split]]
            places[is_split] = self.owners_of(
                lines["start"].to_numpy() + _first_offsets(lines["text"], pattern)
            )
        return places


@lru_cache(maxsize=64)
def _backtracking(pattern: str) -> Any:
    """Return the pattern compiled by `regex` if Polars cannot run it, and else None.

    That is so for look-arounds, for example. An invalid pattern raises.
    """
    try:
        pl.Series([""]).str.contains(pattern)
    except pl.exceptions.ComputeError as error:
        if not any(cause in str(error) for cause in ("not supported", "size limit")):
            raise
        return regex.compile(pattern, regex.V0)
    return None


def _holding(texts: pl.Series, pattern: str) -> Flags:
    """Return a mask of the texts that hold a match."""
    if slow := _backtracking(pattern):
        return np.fromiter(map(bool, map(slow.search, texts)), bool, len(texts))
    return np.asarray(texts.str.contains(pattern).to_numpy(), bool)


def _matches_in(texts: pl.Series, pattern: str) -> pl.Series:
    """Return the list of all matches in each text."""
    if slow := _backtracking(pattern):
        found = [[match[0] for match in slow.finditer(text)] for text in texts]
        return pl.Series("text", found, pl.List(pl.String))
    return texts.str.extract_all(pattern)


def _first_offsets(texts: pl.Series, pattern: str) -> Numbers:
    """Return the byte offset of the first match in each text. Every text must match."""
    if slow := _backtracking(pattern):
        return np.array([len(text[: slow.search(text).start()].encode()) for text in texts])
    return texts.str.find(pattern).to_numpy().astype(np.int64)


def _any_wanted(branches: Branches) -> str:
    """Return one expression that matches whatever any branch wants."""
    patterns = list(dict.fromkeys(pattern for wanted, _ in branches for pattern in wanted))
    if len(patterns) == 1:
        return patterns[0]
    return "|".join(f"(?:{pattern})" for pattern in patterns)


def scan(segments: Sequence[Segment], branches: Branches) -> list[Any]:
    """Return the columns of `lines.Matches` for the passages that match, ordered by row."""
    parts = []
    for segment in segments:
        is_match, is_titled, is_shown = segment.scan(branches)
        places = segment.places_of(is_shown.nonzero()[0], _any_wanted(branches))
        counts = np.bincount(places, minlength=len(segment.rows))
        documents = segment.passages["document"].to_numpy()
        groups = segment.passages["group"].to_numpy()
        at = (is_match | (counts > 0)).nonzero()[0]
        parts.append(
            [column[at] for column in (segment.rows, counts, documents, groups, is_titled)]
        )
    columns = list(map(np.concatenate, zip(*parts, strict=True)))
    order = columns[0].argsort(kind="stable")
    return [column[order] for column in columns]


def read(
    segments: Sequence[Segment], branches: Branches, rows: Sequence[int], skip: int, most: int
) -> list[tuple[int, str, str]]:
    """Return the row, the line and the first match for the matching lines of these rows.

    The lines are in the order of `rows`. The first `skip` are left out, and at most `most` are
    returned.
    """
    pattern = _any_wanted(branches)
    rank_of = {row: rank for rank, row in enumerate(rows)}
    found: list[tuple[int, str]] = []
    for whole in segments:
        sections = whole.sections[np.isin(whole.rows, rows, kind="table")]
        if not len(sections):
            continue
        segment = whole.only(whole.rows[np.isin(whole.sections, sections, kind="table")])
        _, _, is_shown = segment.scan(branches)
        shown = is_shown.nonzero()[0]
        owners = segment.rows[segment.places_of(shown, pattern)].tolist()
        lines = zip(owners, segment.texts.gather(shown), strict=True)
        found += [(row, line) for row, line in lines if row in rank_of]
    found.sort(key=lambda pair: rank_of[pair[0]])
    page = found[skip : skip + most]
    matches = _matches_in(pl.Series([line for _, line in page], dtype=pl.String), pattern)
    return [
        (row, line, match) for (row, line), match in zip(page, matches.list.first(), strict=True)
    ]


def tally(segments: Sequence[Segment], branches: Branches, most: int) -> tuple[int, list[Any]]:
    """Return how many different texts match, and the `most` commonest with their counts.

    Texts that differ only in case count as one, and matches in titles count too.
    """
    pattern = _any_wanted(branches)
    texts = _matching_texts(segments, branches)
    text = pl.col("text")

    def summed(frame: pl.DataFrame) -> pl.DataFrame:
        """Add up the counts of texts that differ only in case."""
        groups = frame.group_by(key=text.str.to_lowercase())
        return groups.agg(text.min(), pl.col("count").sum()).drop("key")

    parts = []
    for start in range(0, max(len(texts), 1), _TALLIED_AT_ONCE):
        found = _matches_in(texts.slice(start, _TALLIED_AT_ONCE), pattern).explode()
        parts.append(summed(found.to_frame().filter(text != "").with_columns(count=1)))
    counts = summed(pl.concat(parts)).sort(-pl.col("count"), text)
    return len(counts), counts.head(most).rows()


def _matching_texts(segments: Sequence[Segment], branches: Branches) -> pl.Series:
    """Return the lines that match, and then the titles that do.

    A title appears once, and not at all where it is also a heading among those lines.
    """
    lines: list[pl.Series] = []
    titles: list[pl.Series] = []
    for segment in segments:
        _, is_titled, is_shown = segment.scan(branches)
        lines.append(segment.texts.filter(is_shown))
        titles.append(segment.passages["title"].filter(is_titled).unique(maintain_order=True))
    shown = pl.concat(lines)
    names = pl.concat(titles).unique(maintain_order=True).alias("text")
    if len(names):
        headings = shown.str.strip_chars("#* ")
        repeated = headings.filter(headings.is_in(names.implode()))
        names = names.filter(~names.is_in(repeated.implode()))
    return pl.concat([shown, names])


class Shelf:
    """The segments in memory, for the indexes that were last searched."""

    def __init__(self) -> None:
        self._by_folder: dict[str, dict[str, Segment]] = {}

    def lacking(self, folder: str, names: Sequence[str]) -> list[str]:
        """Load these segments in place of the folder's others, and return the names of the rest.

        The rest are neither in memory nor in a sound file, so the caller has to `put` them.
        """
        known = self._by_folder.pop(folder, {})
        loaded = {name: known.get(name) or _loaded(folder, name) for name in names}
        self._by_folder[folder] = {name: segment for name, segment in loaded.items() if segment}
        for oldest in list(self._by_folder)[:-_INDEXES_KEPT]:
            del self._by_folder[oldest]
        return [name for name in names if not loaded[name]]

    def put(self, folder: str, name: str, columns: Sequence[tuple[Any, ...]]) -> None:
        """Build a segment from the caller's passages, and keep it."""
        self._by_folder[folder][name] = Segment.of(columns)

    def within(self, folder: str, rows: Numbers | None) -> list[Segment]:
        """Return the folder's segments, narrowed to these rows unless they are None.

        If no row is left, one empty segment is returned.
        """
        segments = list(self._by_folder[folder].values())
        if rows is None:
            return segments
        narrowed = [segment.only(rows) for segment in segments]
        return [segment for segment in narrowed if len(segment.rows)] or narrowed[:1]


def save(folder: str, name: str, columns: Sequence[tuple[Any, ...]]) -> None:
    """Write a segment's two tables, each under a name that ends in its checksum."""
    segment = Segment.of(columns)
    for kind, table in (("passages", segment.passages), ("lines", segment.lines)):
        data = io.BytesIO()
        table.write_ipc(data)
        unfinished = Path(folder, "unfinished")
        unfinished.write_bytes(data.getbuffer())
        unfinished.replace(Path(folder, f"{name}.{kind}.{zlib.crc32(data.getbuffer())}"))


def _loaded(folder: str | None, name: str) -> Segment | None:
    """Read a segment from its files. Return None if one is missing, damaged or just replaced.

    A file with a wrong checksum is deleted.
    """
    if folder is None:
        return None
    tables = []
    for kind in ("passages", "lines"):
        for path in list(Path(folder).glob(f"{name}.{kind}.*"))[:1]:
            with suppress(OSError, pl.exceptions.PolarsError):
                data = path.read_bytes()
                if path.suffix == f".{zlib.crc32(data)}":
                    tables.append(pl.read_ipc(data))
                else:
                    path.unlink()  # so that the next write makes it again
    return Segment(*tables) if len(tables) == 2 else None


class Clock:
    """Ends the process when a match has used too much processor time, however busy the machine."""

    def __init__(self) -> None:
        """Start the thread that watches the time."""
        self._deadline = 0.0
        self._is_running = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        """End the process if the block uses more than so many seconds of processor time."""
        self._deadline = time.process_time() + seconds
        self._is_running.set()
        try:
            yield
        finally:
            self._is_running.clear()

    def _watch(self) -> None:
        """Poll for ever, and end the process once a limited block is past its deadline."""
        while self._is_running.wait():
            time.sleep(0.05)
            if self._is_running.is_set() and time.process_time() > self._deadline:
                os._exit(OUT_OF_TIME)


def main() -> None:
    """Answer pickled jobs from standard input on standard output, until the input ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its input does
    shelf = Shelf()
    clock = Clock()

    def match(name: str, folder: str, rows: Any, seconds: float, *arguments: Any) -> Any:
        """Return the result of the job `name` on a folder's loaded segments, with a time limit."""
        work: Any = {"scan": scan, "read": read, "tally": tally}[name]
        segments = shelf.within(folder, rows)
        with clock.limit(seconds):
            return work(segments, *arguments)

    def check(branches: Branches) -> None:
        """Raise if any expression of the branches is invalid."""
        for wanted, unwanted in branches:
            for pattern in (*wanted, *unwanted):
                _backtracking(pattern)

    jobs: Mapping[str, Any] = {
        job.__name__: job for job in (match, check, save, shelf.lacking, shelf.put)
    }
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
