"""The invented corpus, and three recorded runs on it."""

from __future__ import annotations

from pathlib import Path

from iter_plugins.core.lines import json_lines
from iter_plugins.runs.recorded import RecordedRun, read_runs

CORPUS = Path(__file__).with_name("corpus.jsonl")
QUESTIONS = Path(__file__).with_name("test.jsonl")


def passages() -> list[dict[str, str]]:
    return [record for _, record in json_lines(CORPUS)]


def script(questions: Path = QUESTIONS) -> dict[str, RecordedRun]:
    """Recorded runs by their question, as the scripted models take them."""
    return {run.question: run for run in read_runs(questions)}
