"""The runs of a replay set: recorded searches, with the evidence that the question needs."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_LOG_LINE_CHARS
from iter_plugins.core.lines import json_lines, located
from iter_plugins.core.passages import Passage, checked_query
from iter_plugins.history.records import Search, Turn
from iter_plugins.history.run import Run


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
    searches: list[RecordedSearch] = Field(min_length=1)
    evidence: list[list[str]] = Field(min_length=1)
    """One list for each fact that the question needs; any of its ids supplies the fact."""

    @classmethod
    def of(cls, run: Run, evidence: list[list[str]], group: str = "") -> RecordedRun:
        """A logged run, to be played again. It may lack evidence."""
        searches = [
            RecordedSearch(query=search.query, reasoning=turn.reasoning)
            for turn in run.turns
            for search in turn.searches
        ]
        return cls.model_construct(
            id=run.id, group=group, question=run.question, searches=searches, evidence=evidence
        )

    def as_run(self) -> Run:
        """Without its evidence: only what a log would show."""
        turns: list[Turn] = []
        for step in self.searches:
            turns.append(
                Turn(str(len(turns)), None, step.reasoning or "", [Search(step.query, [])])
            )
            if step.opened:
                visits = [Passage(id=str(name), text="") for name in step.opened]
                turns.append(Turn(str(len(turns)), visits=visits))
        return Run(self.id, self.question, turns)


def holds_recorded_runs(path: Path) -> bool:
    with closing(json_lines(path, lambda _: None, MAX_LOG_LINE_CHARS)) as lines:  # type: ignore[type-var]
        first = next((record for _, record in lines), None)
    return isinstance(first, dict) and "searches" in first and "event" not in first


def read_runs(path: Path) -> list[RecordedRun]:
    runs = []
    for place, record in json_lines(path):
        with located(place):
            try:
                run = RecordedRun.model_validate(record)
            except ValidationError as error:
                problem = error.errors()[0]
                raise InputError(
                    f"{'.'.join(map(str, problem['loc'])) or 'the line'}: {problem['msg']}. "
                    "A run needs an id, a question, searches and evidence."
                ) from None
            for search in run.searches:
                checked_query(search.query)
        run.group = run.group or run.id
        runs.append(run)
    if not runs:
        raise InputError(f"{path} holds no runs. Give a file with one recorded run a line.")
    return runs
