"""Which passages of a run were of use to the agent: by its visits, by labels, or by a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from iter_plugins.core.passages import Hit, Passage, locations_in
from iter_plugins.evaluation.metrics import labels_of
from iter_plugins.evaluation.questions import Labels, RecordedRun
from iter_plugins.evaluation.scores import Ask
from iter_plugins.history.guessing import passages_shown
from iter_plugins.history.records import Visit
from iter_plugins.history.run import Run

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
"""How much a judge is shown of a passage, of the notes and of the answer."""


@dataclass(frozen=True)
class Case:
    """A passage of a run, to be judged useful or not."""

    run: Run
    passage: Passage
    afterwards: str
    """What the agent wrote next."""
    visit: Visit | None
    """None for a passage that was only shown. In a run without visits, each such is a case."""
    is_cited: bool = False
    """Whether the answer cites this passage, which the agent did not open."""

    @property
    def opened(self) -> bool:
        return self.visit is not None


Judge = Callable[[Sequence[Case]], Sequence[bool | None]]
"""One verdict for each case. None leaves it unlabelled."""


def every_visit(cases: Sequence[Case]) -> list[bool | None]:
    """Judge a passage useful if the agent opened or cited it."""
    return [case.opened or case.is_cited for case in cases]


def evidence_judge(labels: Labels) -> Judge:
    """Return a judge that finds a passage useful if it is evidence for the run's question.

    Its verdict is None where the question is not among the labels, or has no evidence.
    """

    def verdict(case: Case) -> bool | None:
        question = labels.of(case.run)
        if question is None or not question.evidence:
            return None
        names = labels_of([case.passage]) + (case.visit.labels if case.visit else [])
        return any(name in fact for name in names for fact in question.evidence)

    return lambda cases: [verdict(case) for case in cases]


def model_judge(ask: Callable[[Sequence[str]], Sequence[bool | None]]) -> Judge:
    """Return a judge that asks a model whether the agent's notes show a passage to be useful.

    An opened passage passes unless the notes reject it. One only shown must be used in them or in
    the answer.
    """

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


Facts = list[list[str]]
"""As a replay set's evidence: any id of an inner list supplies that fact."""
_POOL_PROMPT = """\
<question>{question}</question>
<passage>{passage}</passage>

Does the passage give a fact that is needed to answer the question? End with the line \
"Verdict: yes" or "Verdict: no".\
"""


def cited_in_answer(run: Run) -> list[Passage]:
    """Return `cited_by_id`, then the hits whose id, URL, title or opening words are in the answer.

    A passage may be listed more than once. A run without an answer gives none.
    """
    hits = list({hit.id: hit for search in run.searches for hit in search.hits}.values())
    if not run.answer:
        return []
    by_title = [replace(hit, text="") for hit in hits if len(hit.title.split()) > 1]
    return [
        *cited_by_id(run),
        *passages_shown(run.answer, hits),
        *passages_shown(run.answer, by_title),
    ]


def cited_by_id(run: Run) -> list[Hit]:
    """Return the hits and the leads shown by `find` that have a citation which holds.

    It may name the passage, its document or its location, in the run's answer or in its job's.
    """
    citations = [*run.cited(), *run.for_the_user().cited()]
    cited = {citation["id"] for citation in citations if citation["holds"]}
    shown: list[Hit] = []
    for search in run.searches:
        shown += search.hits
        shown += [lead for lead in search.leads if lead.id in search.excerpts]
    return [
        hit
        for hit in shown
        if not cited.isdisjoint([hit.id, hit.document_id, *locations_in(hit.metadata)])
    ]


def facts_of(run: Run, useful: Iterable[Passage]) -> Facts:
    """Return the ids of the useful passages as facts. The pieces of one document are one fact."""
    documents = {hit.id: hit.document_id for search in run.searches for hit in search.openable}
    known = set(documents.values())
    facts: dict[str, dict[str, None]] = {}  # the inner dicts are ordered sets
    for passage in useful:
        whole = passage.id.rpartition("#")[0]
        name = documents.get(passage.id, whole if whole in known else passage.id)
        on_page = dict(passage.covers) if isinstance(passage, Visit) else {}
        facts.setdefault(name, {}).update(dict.fromkeys([passage.id, *on_page]))
    return [list(ids) for ids in facts.values()]


def judged_facts(
    runs: Sequence[RecordedRun], results: Mapping[str, Sequence[list[list[Hit]]]], ask: Ask
) -> list[Facts]:
    """Return, for each run, the passages that a model finds useful, each as a fact of its own.

    The hits of all settings are pooled, so a passage is judged once for each run.
    """
    pools = [
        {hit.id: hit for played in results.values() for hits in played[n] for hit in hits}
        for n in range(len(runs))
    ]
    prompts = [
        _POOL_PROMPT.format(question=run.question, passage=hit.titled_text[:_SHOWN_CHARS])
        for run, pool in zip(runs, pools, strict=True)
        for hit in pool.values()
    ]
    verdicts = iter(ask(prompts))
    return [[[name] for name in pool if next(verdicts)] for pool in pools]
