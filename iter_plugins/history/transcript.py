"""An agent's transcript, as adapters hand it over, free of any framework's types."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

QUESTION_KEY = "iter_question"
FILTER_KEY = "iter_filter"
QUESTION_FIELDS = ("question", "main_question", "input", "query", "task", "topic")
"""Where a graph's or workflow's input usually holds the question."""


@dataclass
class Call:
    id: str
    name: str
    arguments: Mapping[str, Any]
    output: str | None = None
    """What the model sees as its result. None while it runs, and if it failed."""

    def argument(self, name: str | None) -> Any:
        """The named argument, or else the first that can be a query or an id."""
        if name is not None and name in self.arguments:
            return self.arguments[name]
        values = list(self.arguments.values())
        texts = [value for value in values if isinstance(value, str | list)]
        return next(iter(texts or values), None)

    def argument_holding(self, query: str) -> str | None:
        for name, value in self.arguments.items():
            values = value if isinstance(value, list) else [value]
            if any(isinstance(v, str) and v.strip() == query.strip() for v in values):
                return name
        return None


@dataclass
class Step:
    """One reply of the model."""

    id: str
    reasoning: str
    calls: Sequence[Call] = ()
    watched: bool = True
    """False if it was made before this process or invocation took the run over."""


@dataclass
class Transcript:
    steps: Sequence[Step]
    """What the model sees since the question, ending with the reply that it has just made."""
    shows_question: bool = True
    """False once trimming or a summary has removed the question."""
    earlier_outputs: Sequence[str] = ()
    """What tools returned for earlier questions of the same conversation."""


def belongs_elsewhere(query: str, own: Iterable[Call], running: Iterable[Call]) -> bool:
    """A long-lived worker keeps the context of the run that started it, whoever it serves."""

    def holds(call: Call) -> bool:
        return call.argument_holding(query) is not None

    return not any(map(holds, own)) and any(map(holds, running))
