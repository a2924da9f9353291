"""Indexing files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from iter_plugins.core.lines import json_lines, located
from iter_plugins.core.passages import Passage, as_passage
from iter_plugins.index.writer import entry_of


def read_passages(paths: Sequence[Path]) -> Iterator[Passage]:
    for path in paths:
        for place, record in json_lines(path):
            with located(place):
                passage = as_passage(record)
                entry_of(passage)
            yield passage
