"""Citations and run ids of a finished run, which both retrievers read from its result alone."""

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
    """What a finished run's result says about its answer and its searches."""

    answer: str | None = None
    """The final answer, or None if the result holds none."""
    given: list[Given] = field(default_factory=list)
    """The passages that the model was given."""
    records: list[Mapping[str, Any]] = field(default_factory=list)
    """The records of the tool calls that were made for the latest question."""

    def add_call(self, records: Sequence[Mapping[str, Any]], output: str) -> None:
        """Take in a tool call's records, and the passages that its output showed."""
        self.given += given_by(records, output)
        self.records += records


class ReadsFinishedRuns:
    """The methods of both retrievers that read the result of a finished run."""

    _searcher: Searcher

    def citations(self, result: Any, answer: str | None = None) -> list[Citation]:
        """Return the answer's citations, each checked against what the run was given.

        Passages are looked up again under the filter of the run's latest record. Nothing is looked
        up if the retriever has a filter function and that record holds no filter.

        Args:
            result: What an agent, a chain or an engine returned, or the conversation's messages.
            answer: The text to check. By default, the answer in `result`.

        Raises:
            InputError: If `result` holds no answer and `answer` is None.
        """
        outcome = self._outcome_with_answer(result, answer)
        pipeline = self._searcher.pipeline
        own = [record for record in outcome.records if record.get("source") == pipeline.source.name]
        # The run's config is gone, but its records hold the filter that was made of it.
        stored_filter = all_of(own[-1].get("filter")) if own else None
        if pipeline.access.functions and stored_filter is None:
            return check(outcome.answer or "", outcome.given)
        context = CallContext(from_config=stored_filter)
        return check_citations(pipeline, context, outcome.answer or "", outcome.given)

    def with_footnotes(self, result: Any, answer: str | None = None) -> str:
        """Return the answer as Markdown, with numbered citations and a list of their sources.

        Args:
            result: What an agent, a chain or an engine returned, or the conversation's messages.
            answer: The text to format. By default, the answer in `result`.

        Raises:
            InputError: If `result` holds no answer and `answer` is None.
        """
        outcome = self._outcome_with_answer(result, answer)
        return with_footnotes(outcome.answer or "", self.citations(result, answer))

    def run_ids(self, result: Any) -> list[str]:
        """Return the ids of the logged runs behind the latest answer, for `add_verdict`.

        The runs of sub-agents are included.

        Args:
            result: What an agent, a chain or an engine returned, or the conversation's messages.
        """
        records = self._outcome(result).records
        return list(dict.fromkeys(record["id"] for record in records if "id" in record))

    def _outcome(self, result: Any) -> Outcome:
        """Read the answer and the searches from the framework's own kind of result."""
        raise NotImplementedError

    def _outcome_with_answer(self, result: Any, answer: str | None) -> Outcome:
        """Return the outcome, with `answer` in place of its own if given. Raise if it has none."""
        outcome = self._outcome(result)
        if answer is not None:
            outcome.answer = answer
        if outcome.answer is None:
            raise InputError(
                f"There is no answer in this {type(result).__name__}. Give what the agent "
                "returned, or its messages, or pass answer=."
            )
        return outcome
