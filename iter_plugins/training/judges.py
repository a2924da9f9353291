"""Judges decide whether a passage was of use to the agent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iter_plugins.core.passages import Passage
from iter_plugins.history.run import Run
from iter_plugins.runs.metrics import names_of
from iter_plugins.runs.questions import Labels

_PROMPT = """\
A research agent is working on a question. It {how} the passage below, and then wrote the notes \
that follow.

<question>{question}</question>
<passage>{passage}</passage>
<notes>{notes}</notes>

{task} End with the line "Verdict: yes" or "Verdict: no".\
"""
_IF_OPENED = (
    "Was the passage of any use for the question? Say no only if the notes make it clear that it "
    "was not."
)
_IF_SHOWN = "Do the notes draw on this passage? Say yes only if they use a fact that it gives."
_SHOWN_CHARS = 3_000


@dataclass(frozen=True)
class Case:
    run: Run
    passage: Passage
    afterwards: str
    """What the agent wrote next."""
    opened: bool
    """False in a run without visits, where every returned passage is a case."""


Judge = Callable[[Sequence[Case]], Sequence[bool | None]]
"""One verdict for each case. None leaves it unlabelled."""


def every_visit(cases: Sequence[Case]) -> list[bool | None]:
    return [case.opened for case in cases]


def evidence_judge(labels: Labels) -> Judge:
    def verdict(case: Case) -> bool | None:
        question = labels.of(case.run)
        if question is None or not question.evidence:
            return None
        return any(name in fact for name in names_of([case.passage]) for fact in question.evidence)

    return lambda cases: [verdict(case) for case in cases]


def model_judge(ask: Callable[[Sequence[str]], Sequence[bool | None]]) -> Judge:
    def prompt(case: Case) -> str:
        notes = case.afterwards[:_SHOWN_CHARS]
        if case.run.answer and not (case.opened and notes):
            notes += f"\nFinal answer: {case.run.answer[:_SHOWN_CHARS]}"
        return _PROMPT.format(
            how="opened" if case.opened else "was shown",
            question=case.run.question,
            passage=case.passage.titled_text[:_SHOWN_CHARS],
            notes=notes,
            task=_IF_OPENED if case.opened else _IF_SHOWN,
        )

    return lambda cases: ask([prompt(case) for case in cases])
