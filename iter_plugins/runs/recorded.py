"""The runs of a replay set: recorded searches, with the evidence that the question needs."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from iter_plugins.core.errors import InputError
from iter_plugins.core.lines import json_lines, located
from iter_plugins.core.passages import checked_query


class RecordedSearch(BaseModel):
    query: str
    reasoning: str | None = ""


class RecordedRun(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str
    group: str = ""
    question: str
    answer: str = ""
    searches: list[RecordedSearch] = Field(min_length=1)
    evidence: list[list[str]] = Field(min_length=1)
    """One list for each fact that the question needs; any of its ids supplies the fact."""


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
