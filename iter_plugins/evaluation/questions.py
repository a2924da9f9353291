"""Questions with their answers and evidence and, in a replay set, their recorded searches."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_LOG_LINE_CHARS
from iter_plugins.core.passages import checked_query
from iter_plugins.history.conversation import conversation_of
from iter_plugins.history.records import Search, Turn, Visit
from iter_plugins.history.run import Run
from iter_plugins.system.files import bounded_lines, json_lines, located, open_text


class RecordedSearch(BaseModel):
    query: str
    reasoning: str | None = ""
    opened: list[str | int] = []
    """What the agent opened before its next search, if that was recorded."""


class RecordedRun(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str
    group: str = ""
    question: str
    answer: str = ""
    turns: list[dict[str, Any]] = []
    """The conversation before the question."""
    searches: list[RecordedSearch] = []
    """Without any, the question is searched as it was typed."""
    evidence: list[list[str]] = Field(min_length=1)
    """One list for each fact that the question needs; any of its ids supplies the fact."""

    @classmethod
    def of(cls, run: Run, evidence: list[list[str]], group: str = "") -> RecordedRun:
        """Return a logged run in the form that can be replayed, without its visits and answer.

        Nothing is validated, so `evidence` may be empty.
        """
        searches = [
            RecordedSearch(query=search.query, reasoning=turn.reasoning)
            for turn in run.turns
            for search in turn.searches
        ]
        return cls.model_construct(
            id=run.id,
            group=group,
            question=run.question,
            turns=list(run.conversation),
            searches=searches,
            evidence=evidence,
        )

    def as_run(self) -> Run:
        """Return the run as a log would show it: its queries and visits, without its evidence."""
        turns: list[Turn] = []
        for step in self.searches:
            searches = [Search(step.query, [])]
            turns.append(Turn(str(len(turns)), reasoning=step.reasoning or "", searches=searches))
            if step.opened:
                visits = [Visit(id=str(name), text="") for name in step.opened]
                turns.append(Turn(str(len(turns)), visits=visits))
        return Run(self.id, self.question, turns, conversation=conversation_of(self.turns))


def holds_recorded_runs(path: Path) -> bool:
    """Return whether a JSONL file is a replay set rather than a log, by its first record."""
    with closing(json_lines(path, lambda _: None, MAX_LOG_LINE_CHARS)) as lines:  # type: ignore[type-var]
        first = next((record for _, record in lines), None)
    return isinstance(first, dict) and "searches" in first and "event" not in first


def read_runs(path: Path) -> list[RecordedRun]:
    """Read and validate the runs of a replay set, and raise if it has none.

    A run without a group is its own group, and one without searches gets its question as one.
    """
    runs = []
    for place, record in json_lines(path):
        with located(place):
            try:
                run = RecordedRun.model_validate(record)
            except ValidationError as error:
                problem = error.errors()[0]
                raise InputError(
                    f"{'.'.join(map(str, problem['loc'])) or 'the line'}: {problem['msg']}. "
                    "A run needs an id, a question and evidence."
                ) from None
            run.searches = run.searches or [RecordedSearch(query=run.question)]
            conversation_of(run.turns)
            for search in run.searches:
                checked_query(search.query)
        run.group = run.group or run.id
        runs.append(run)
    if not runs:
        raise InputError(f"{path} holds no runs. Give a file with one recorded run a line.")
    return runs


_HEADINGS = ("question", "query")
"""A row of a TSV file with one of these in its second column is a header."""


@dataclass
class Question:
    """A question, with its right answer and its evidence where those are known."""

    id: str
    text: str = ""
    answer: str = ""
    evidence: list[list[str]] = field(default_factory=list)
    group: str = ""


class Labels:
    """Finds a run's question by its id or, as our logs have ids of their own, by its text."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.has_evidence = any(question.evidence for question in questions)
        self._by_id = {question.id: question for question in questions}
        self._by_text = {question.text.strip(): question for question in questions if question.text}

    def of(self, run: Run) -> Question | None:
        """Return the question that the run was asked, or None if it is not among the labels."""
        return self._by_id.get(run.id) or self._by_text.get(run.question.strip())


def read_questions(paths: Sequence[Path], qrels: Path | None = None) -> list[Question]:
    """Read questions from TSV files (id, question, optionally answer) or replay sets.

    TREC qrels add to their evidence. Without `paths`, each id in the qrels becomes a question.
    """
    questions: dict[str, Question] = {}
    for path in paths:
        for question in _from_runs(path) if path.suffix == ".jsonl" else _from_table(path):
            if questions.setdefault(question.id, question) is not question:
                raise InputError(
                    f"{path}: the id {question.id!r} appears twice. Give each its own."
                )
    for question_id, passage_id in _relevant(qrels) if qrels else ():
        if not paths:
            questions.setdefault(question_id, Question(question_id))
        if question_id in questions:
            questions[question_id].evidence.append([passage_id])
    return list(questions.values())


def normalised(answer: str) -> str:
    """Return the text without case, punctuation and articles, as exact match compares it.

    A text of nothing but articles keeps them.
    """
    words = re.sub(r"[^\w\s]", "", unicodedata.normalize("NFKC", answer).casefold()).split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words)


def _from_runs(path: Path) -> Iterator[Question]:
    """Yield the question of each run in a replay set."""
    for run in read_runs(path):
        yield Question(run.id, run.question, run.answer, run.evidence, run.group)


def _from_table(path: Path) -> Iterator[Question]:
    """Yield the questions of a TSV file, skipping its headers and any title above the first."""
    rows = [
        (number, [_unquoted(cell.strip()) for cell in line.rstrip().split("\t")])
        for number, line in _lines(path)
    ]
    headers = [number for number, cells in rows if len(cells) > 1 and cells[1].lower() in _HEADINGS]
    for number, cells in rows:
        is_title = bool(headers) and number < headers[0] and len(cells) == 1
        if number in headers or is_title:
            continue
        if len(cells) not in (2, 3) or not all(cells[:2]):
            raise InputError(
                f"{path}, line {number}: expected an id, a question and optionally an answer, "
                "separated by tabs."
            )
        answer = cells[2] if len(cells) == 3 else ""
        yield Question(cells[0], cells[1], answer)


def _unquoted(cell: str) -> str:
    """Remove the quoting that spreadsheets give a cell with quotes. The papers' files have none."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _relevant(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the question id and the passage id of each relevant pair in a qrels file."""
    for number, line in _lines(path):
        cells = line.split()
        if len(cells) in (3, 4) and re.fullmatch(r"-?\d+(\.\d+)?", cells[-1]):
            if float(cells[-1]) > 0:
                yield cells[0], cells[-2]
        elif number > 1:  # BEIR's files have a header
            raise InputError(f"{path}, line {number}: expected `question Q0 passage relevance`.")


def _lines(path: Path) -> list[tuple[int, str]]:
    """Return the file's lines that are not blank, each with its line number."""
    with open_text(path) as file:
        return [(n, line) for n, line in enumerate(bounded_lines(file, path), 1) if line.strip()]
