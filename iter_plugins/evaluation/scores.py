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

    @classmethod
    def of(cls, run: Run, usage: Mapping[str, int | None]) -> RunSummary:
        hits = {hit.id: hit for search in run.searches for hit in search.hits}
        documents = {hit.document_id for hit in hits.values()}
        visited = [label for visit in run.visits for label in visit.labels]
        visited += documents.intersection(name.rpartition("#")[0] for name in visited)
        # A line that `find` showed is a result as much as a hit's snippet is.
        lines = [
            lead for search in run.searches if search.pattern is not None for lead in search.leads
        ]
        tokens, read = usage["total_tokens"], usage.get("characters_read")
        return cls(
            run.answer,
            results_of(run),
            visited,
            tokens,
            read,
            labels_of([*hits.values(), *lines]),
            [one["holds"] for one in run.cited()],
        )


@dataclass(frozen=True)
class Scores:
    """A figure is None where the labels or the agent give no means to measure it."""

    runs: int
    failed: int
    """Runs without an answer. They count as wrong, and their searches count too."""
    unjudged: int
    """Answers on which the judge gave no verdict. They count as wrong."""
    success: Estimate | None
    p_value: float | None
    """McNemar's exact test of success against the first setting."""
    recall_searched: Estimate | None
    recall_visited: Estimate | None
    searches: Estimate
    tokens: Estimate | None
    repeats: Estimate
    characters: Estimate | None = None
    """What the agent read: the length of its tools' replies."""
    citations_hold: Estimate | None = None
    """The share of citations that name a passage which the run was given, and quote it truly."""


def final_answer(response: str) -> str:
    text = split_thinking(response)[1]
    return next(("".join(parts) for parts in reversed(_MARKED.findall(text))), text).strip()


def holds_answer(response: str, right: str) -> bool:
    """As ITER's script counts it: the final answer contains the right one."""
    ours, theirs = normalised(final_answer(response)), normalised(right)
    # Other scripts may have no spaces round a word.
    return f" {theirs} " in f" {ours} " if theirs.isascii() else theirs in ours


def score(
    questions: Sequence[Question], outcomes: Mapping[str, Sequence[RunSummary]], judge: Ask | None
) -> dict[str, Scores]:
    scores, baseline = {}, None
    for name, of_setting in outcomes.items():
        pairs = list(zip(questions, of_setting, strict=True))
        answered = [(question, outcome) for question, outcome in pairs if question.answer]
        verdicts = _verdicts(answered, judge)
        right = [bool(verdict) for verdict in verdicts]
        # An agent that never reached our retriever has an unknown recall, not one of zero.
        known = [(q, o) for q, o in pairs if q.evidence and any(o.searched for o in of_setting)]
        groups = [question.group or question.id for question in questions]
        repeats, results = zip(*(count_repeats(o.searched) for o in of_setting), strict=True)
        scores[name] = Scores(
            runs=len(pairs),
            failed=sum(outcome.answer is None for outcome in of_setting),
            unjudged=verdicts.count(None),
            success=_mean([(q, r) for (q, _), r in zip(answered, right, strict=True)]),
            p_value=mcnemar(baseline, right) if baseline else None,
            recall_searched=_mean([(q, evidence_recall(q.evidence, o.found)) for q, o in known]),
            recall_visited=_mean([(q, evidence_recall(q.evidence, o.visited)) for q, o in known]),
            searches=mean_by_group([len(outcome.searched) for outcome in of_setting], groups),
            tokens=_mean([(q, o.tokens) for q, o in pairs if o.tokens is not None]),
            repeats=mean_by_group(repeats, groups, results),
            characters=_mean([(q, o.characters) for q, o in pairs if o.characters is not None]),
            citations_hold=_mean(
                [(q, holds) for q, o in pairs if o.searched for holds in o.citations]
            ),
        )
        baseline = baseline or right
    return scores


def _verdicts(pairs: Sequence[tuple[Question, RunSummary]], judge: Ask | None) -> list[bool | None]:
    verdicts: list[bool | None] = [
        o.answer is not None and holds_answer(o.answer, q.answer) for q, o in pairs
    ]
    if judge is not None:
        prompts = {
            n: _PROMPT.format(question=q.text, gold=q.answer, response=o.answer[-6_000:])
            for n, (q, o) in enumerate(pairs)
            if o.answer and not verdicts[n]
        }
        for n, verdict in zip(prompts, judge(list(prompts.values())), strict=True):
            verdicts[n] = verdict
    return verdicts


def _mean(values: Sequence[tuple[Question, float]]) -> Estimate | None:
    groups = [question.group or question.id for question, _ in values]
    return mean_by_group([value for _, value in values], groups) if values else None
