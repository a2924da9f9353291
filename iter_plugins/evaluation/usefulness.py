"""Which passages of a logged run proved useful, for users who have no labels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from iter_plugins.core.passages import Hit, Passage
from iter_plugins.evaluation.scores import Ask
from iter_plugins.history.guessing import passages_shown
from iter_plugins.history.run import Run
from iter_plugins.runs.recorded import RecordedRun

Facts = list[list[str]]
"""As a replay set's evidence: any id of an inner list supplies that fact."""
_PROMPT = """\
<question>{question}</question>
<passage>{passage}</passage>

Does the passage give a fact that is needed to answer the question? End with the line \
"Verdict: yes" or "Verdict: no".\
"""
_SHOWN_CHARS = 3_000


def cited_in_answer(run: Run) -> list[Passage]:
    """The hits whose id, URL, title or opening words are in the answer."""
    hits = list({hit.id: hit for search in run.searches for hit in search.hits}.values())
    if not run.answer:
        return []
    by_title = [replace(hit, text="") for hit in hits if len(hit.title.split()) > 1]
    return passages_shown(run.answer, hits) + passages_shown(run.answer, by_title)


def facts_of(run: Run, useful: Iterable[Passage]) -> Facts:
    """The pieces of one document are one fact."""
    documents = {hit.id: hit.document_id for search in run.searches for hit in search.openable}
    known, facts = set(documents.values()), dict[str, dict[str, None]]()
    for passage in useful:
        whole = passage.id.rpartition("#")[0]
        name = documents.get(passage.id, whole if whole in known else passage.id)
        facts.setdefault(name, {})[passage.id] = None
    return [list(ids) for ids in facts.values()]


def judged_facts(
    runs: Sequence[RecordedRun], results: Mapping[str, Sequence[list[list[Hit]]]], ask: Ask
) -> list[Facts]:
    """Of all that any setting returned, what a model finds useful. Each is judged once."""
    pools = [
        {hit.id: hit for played in results.values() for hits in played[n] for hit in hits}
        for n in range(len(runs))
    ]
    prompts = [
        _PROMPT.format(question=run.question, passage=hit.titled_text[:_SHOWN_CHARS])
        for run, pool in zip(runs, pools, strict=True)
        for hit in pool.values()
    ]
    verdicts = iter(ask(prompts))
    return [[[name] for name in pool if next(verdicts)] for pool in pools]
