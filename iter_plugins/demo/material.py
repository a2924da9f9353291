"""The invented corpus, and three recorded runs on it."""

from __future__ import annotations

from pathlib import Path

from iter_plugins.evaluation.questions import RecordedRun, read_runs
from iter_plugins.system.files import json_lines

CORPUS = Path(__file__).with_name("corpus.jsonl")
QUESTIONS = Path(__file__).with_name("test.jsonl")


def passages() -> list[dict[str, str]]:
    """Return the records of the corpus, each with an id, a title and a text."""
    return [record for _, record in json_lines(CORPUS)]


def script(questions: Path = QUESTIONS) -> dict[str, RecordedRun]:
    """Return the recorded runs by their question, as the scripted models take them."""
    return {run.question: run for run in read_runs(questions)}
