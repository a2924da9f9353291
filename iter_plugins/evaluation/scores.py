"""From the runs of each setting to figures that can be compared."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from iter_plugins.evaluation.metrics import (
    Estimate,
    Results,
    count_repeats,
    evidence_recall,
    labels_of,
    mcnemar,
    mean_by_group,
    results_of,
)
from iter_plugins.evaluation.questions import Question, normalised
from iter_plugins.history.run import Run
from iter_plugins.history.transcript import split_thinking

Ask = Callable[[Sequence[str]], Sequence[bool | None]]
"""Gives a model's yes or no for each prompt, or None where it gave neither."""
_JUDGED_CHARS = 6_000
"""How much of the end of a response the judge is shown."""
_MARKED = re.compile(r"<answer>(.*?)(?:</answer>|\Z)|exact answer\W*:\**([^\n]*)", re.I | re.S)
_PROMPT = """\
<question>{question}</question>
<correct_answer>{gold}</correct_answer>
<response>{response}</response>

Does the response's final answer mean the same as the correct answer? Do not solve the question \
yourself. End with the line "Verdict: yes" or "Verdict: no".\
"""


@dataclass(frozen=True)
class RunSummary:
    """What the scores need of a run."""

    answer: str | None
    searched: Results
    visited: list[str]
    tokens: int | None
    characters: int | None
    found: list[str]
    """The hits, and the documents that they are pieces of."""
    citations: list[bool]
    """For each citation, whether it holds."""

    @classmethod
    def of(cls, run: Run, usage: Mapping[str, int | None]) -> RunSummary:
        """Return the run's summary. `usage` is the field of that name in its run file."""
        hits = {hit.id: hit for search in run.searches for hit in search.hits}
        documents = {hit.document_id for hit in hits.values()}
        visited = [label for visit in run.visits for label in visit.labels]
        visited += documents.intersection(name.rpartition("#")[0] for name in visited)
        # A line that `find` showed is a result as much as a hit's snippet is.
        lines = [
            lead for search in run.searches if search.pattern is not None for lead in search.leads
        ]
        return cls(
            answer=run.answer,
            searched=results_of(run),
            visited=visited,
            tokens=usage["total_tokens"],
            characters=usage.get("characters_read"),
            found=labels_of([*hits.values(), *lines]),
            citations=[citation["holds"] for citation in run.cited()],
        )


@dataclass(frozen=True)
class Scores:
    """One agent's figures from `evaluate`.

    A figure is None where the labels or the agent give no means to measure it.
    """

    runs: int
    """The number of runs: one for each question."""
    failed: int
    """The number of runs without an answer. They count as wrong, and their searches count too."""
    unjudged: int
    """The number of answers on which the judge gave no verdict. They count as wrong."""
    success: Estimate | None
    """The share of right answers, over the questions whose right answer is known."""
    p_value: float | None
    """McNemar's exact test of `success` against the first agent, for which it is None."""
    recall_searched: Estimate | None
    """The mean share of a question's evidence that the run's searches returned."""
    recall_visited: Estimate | None
    """The mean share of a question's evidence that the agent opened."""
    searches: Estimate
    """The mean number of searches in a run."""
    tokens: Estimate | None
    """The mean number of tokens, in and out, that the chat model reported for a run."""
    repeats: Estimate
    """The share of the hits after a run's first search that an earlier search had returned."""
    characters: Estimate | None = None
    """The mean number of characters that the agent read in a run: its tools' replies."""
    citations_hold: Estimate | None = None
    """The share of citations that name a passage which the run was given, and quote it truly."""


def final_answer(response: str) -> str:
    """Return the last answer that the response marks as such, or else all but its thinking."""
    text = split_thinking(response)[1]
    marked = _MARKED.findall(text)
    return "".join(marked[-1]).strip() if marked else text.strip()


def holds_answer(response: str, right: str) -> bool:
    """Return whether the final answer contains the right one, as ITER's script counts it.

    Both are normalised, and a right answer in ASCII must match as whole words.
    """
    given = normalised(final_answer(response))
    expected = normalised(right)
    # Other scripts may have no spaces round a word.
    return f" {expected} " in f" {given} " if expected.isascii() else expected in given


def score(
    questions: Sequence[Question], outcomes: Mapping[str, Sequence[RunSummary]], judge: Ask | None
) -> dict[str, Scores]:
    """Return each setting's scores, given its runs in the order of `questions`."""
    scores: dict[str, Scores] = {}
    baseline: list[bool] = []
    groups = [question.group or question.id for question in questions]
    for name, runs in outcomes.items():
        pairs = list(zip(questions, runs, strict=True))
        answered = [(question, run) for question, run in pairs if question.answer]
        verdicts = _verdicts(answered, judge)
        right = [bool(verdict) for verdict in verdicts]
        successes = [
            (question, is_right) for (question, _), is_right in zip(answered, right, strict=True)
        ]
        repeats, results = zip(*(count_repeats(run.searched) for run in runs), strict=True)
        citations = [
            (question, holds) for question, run in pairs if run.searched for holds in run.citations
        ]
        scores[name] = Scores(
            runs=len(pairs),
            failed=sum(run.answer is None for run in runs),
            unjudged=verdicts.count(None),
            success=_mean(successes),
            p_value=mcnemar(baseline, right) if baseline else None,
            recall_searched=_recall(pairs, lambda run: run.found),
            recall_visited=_recall(pairs, lambda run: run.visited),
            searches=mean_by_group([len(run.searched) for run in runs], groups),
            tokens=_mean([(question, run.tokens) for question, run in pairs]),
            repeats=mean_by_group(repeats, groups, results),
            characters=_mean([(question, run.characters) for question, run in pairs]),
            citations_hold=_mean(citations),
        )
        baseline = baseline or right
    return scores


def _recall(
    pairs: Sequence[tuple[Question, RunSummary]], ids_of: Callable[[RunSummary], list[str]]
) -> Estimate | None:
    """Return the mean share of each question's evidence that is among `ids_of` its run.

    It is None if no run searched, or no question has evidence.
    """
    # An agent that never reached our retriever has an unknown recall, not one of zero.
    if not any(run.searched for _, run in pairs):
        return None
    recalls = [
        (question, evidence_recall(question.evidence, ids_of(run)))
        for question, run in pairs
        if question.evidence
    ]
    return _mean(recalls)


def _verdicts(pairs: Sequence[tuple[Question, RunSummary]], judge: Ask | None) -> list[bool | None]:
    """Return whether each answer is right. The judge decides those that do not match as text.

    None means that the judge gave no verdict. Without a judge, those answers are wrong.
    """
    verdicts: list[bool | None] = [
        run.answer is not None and holds_answer(run.answer, question.answer)
        for question, run in pairs
    ]
    if judge is None:
        return verdicts
    prompts: dict[int, str] = {}
    for position, (question, run) in enumerate(pairs):
        if run.answer and not verdicts[position]:
            prompts[position] = _PROMPT.format(
                question=question.text, gold=question.answer, response=run.answer[-_JUDGED_CHARS:]
            )
    for position, verdict in zip(prompts, judge(list(prompts.values())), strict=True):
        verdicts[position] = verdict
    return verdicts


def _mean(values: Sequence[tuple[Question, float | None]]) -> Estimate | None:
    """Return the mean of the values that are not None, or None if there are none."""
    known = [(question, value) for question, value in values if value is not None]
    if not known:
        return None
    groups = [question.group or question.id for question, _ in known]
    return mean_by_group([value for _, value in known], groups)
