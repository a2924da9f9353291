"""What both frameworks' retrievers can say of a run that has ended, from its result alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import all_of
from iter_plugins.history.citations import Citation, check, with_footnotes
from iter_plugins.history.context import CallContext
from iter_plugins.history.given import Given, given_by
from iter_plugins.search.lookup import check_citations
from iter_plugins.searcher import Searcher


@dataclass
class Outcome:
    answer: str | None = None
    given: list[Given] = field(default_factory=list)
    records: list[Mapping[str, Any]] = field(default_factory=list)
    """Those of the latest question."""

    def add_call(self, records: Sequence[Mapping[str, Any]], output: str) -> None:
        self.given += given_by(records, output)
        self.records += records


class ReadsFinishedRuns:
    """`result` is what an agent, a chain or an engine returned, or the conversation's messages."""

    _searcher: Searcher

    def citations(self, result: Any, answer: str | None = None) -> list[Citation]:
        """The citations of the run's answer, or of `answer`, checked against what it was given."""
        outcome, pipeline = self._read(result, answer), self._searcher.pipeline
        own = [one for one in outcome.records if one.get("source") == pipeline.source.name]
        # The run's config is gone, but its records hold the filter that was made of it.
        stored = all_of(*(one.get("filter") for one in own[-1:]))
        if pipeline.access.functions and stored is None:
            return check(outcome.answer or "", outcome.given)
        context = CallContext(from_config=stored)
        return check_citations(pipeline, context, outcome.answer or "", outcome.given)

    def with_footnotes(self, result: Any, answer: str | None = None) -> str:
        """The answer as Markdown, with numbered citations and a list of their sources."""
        return with_footnotes(
            self._read(result, answer).answer or "", self.citations(result, answer)
        )

    def run_ids(self, result: Any) -> list[str]:
        """The logged runs behind the latest answer, with those of sub-agents, for `add_verdict`."""
        return list(
            dict.fromkeys(one["id"] for one in self._outcome(result).records if "id" in one)
        )

    def _outcome(self, result: Any) -> Outcome:
        raise NotImplementedError

    def _read(self, result: Any, answer: str | None) -> Outcome:
        outcome = self._outcome(result)
        outcome.answer = outcome.answer if answer is None else answer
        if outcome.answer is None:
            raise InputError(
                f"There is no answer in this {type(result).__name__}. Give what the agent "
                "returned, or its messages, or pass answer=."
            )
        return outcome
