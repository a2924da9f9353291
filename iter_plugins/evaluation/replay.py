"""Replay: send recorded searches to a retriever and count the evidence that comes back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from iter_plugins.core.errors import InputError
from iter_plugins.core.passages import Hit
from iter_plugins.encoders.profiles import CONTEXT_WEIGHT, LEXICAL_WEIGHT
from iter_plugins.evaluation.metrics import (
    Estimate,
    Results,
    count_repeats,
    evidence_recall,
    labels_of,
    mean_by_group,
)
from iter_plugins.evaluation.questions import RecordedRun
from iter_plugins.evaluation.scores import Ask
from iter_plugins.evaluation.usefulness import judged_facts
from iter_plugins.index.index import Index
from iter_plugins.searcher import Searcher
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.search import COPIES_NAMED, SEARCH
from iter_plugins.tools.toolset import Toolset


@dataclass(frozen=True)
class Replayed:
    setting: str
    recall: Estimate
    gain: Estimate
    """In recall, over the first row, on the same runs."""
    repeats: Estimate
    earliness: Estimate
    """The mean of 1/n, for a fact that search n brought first. A missed one counts 0."""
    listed: Estimate | None = None
    """The share of the evidence that the search tool showed, or named as a lead or a copy."""
    characters: float | None = None
    """Of the search tool's text, for each search."""


def play(searcher: Searcher, run: RecordedRun) -> Results:
    return [[hit.id for hit in hits] for hits in hits_of(searcher, run)]


def hits_of(searcher: Searcher, run: RecordedRun) -> list[list[Hit]]:
    with searcher.session(run.question, conversation=run.turns) as session:
        return [session.search(s.query, reasoning=s.reasoning or "").hits for s in run.searches]


def play_with_tool(searcher: Searcher, run: RecordedRun) -> tuple[list[Hit], list[str]]:
    """What the search tool listed, and its texts."""
    tools, texts = Toolset(searcher.pipeline), []
    with searcher.session(run.question, conversation=run.turns) as session:
        for step in run.searches:
            context, arguments = session.next_call(step.reasoning or ""), {"query": step.query}
            call = tools.run(SEARCH, context, arguments, searcher.k, blocking=True)
            texts.append(run_blocking(call).text)
    searches = session.trajectory.searches
    return [hit for s in searches for hit in (*s.hits, *s.leads, *s.copies[:COPIES_NAMED])], texts


def simulate(searcher: Searcher, run: RecordedRun) -> None:
    """Log a run in which a reader opens, after each search, the best evidence not yet read."""
    unread, shown = list(run.evidence), list[str]()
    with searcher.session(run.question, conversation=run.turns) as session:
        session.next_call().run.simulated = True
        for step in run.searches:
            result = session.search(step.query, reasoning=step.reasoning or "")
            ranked = sorted([*result.hits, *result.already_seen], key=lambda hit: -hit.score)
            shown = [*labels_of(ranked), *shown]
            if best := next((i for i in shown if any(i in fact for fact in unread)), None):
                session.visit(best)
                unread = [fact for fact in unread if best not in fact]
        session.finish("" if unread else run.answer)


def score(
    runs: Sequence[RecordedRun], results: Mapping[str, Sequence[list[list[Hit]]]]
) -> list[Replayed]:
    groups = [run.group for run in runs]
    rows, baseline = [], None
    for setting, played in results.items():
        recalls = [
            evidence_recall(run.evidence, labels_of(hit for hits in found for hit in hits))
            for run, found in zip(runs, played, strict=True)
        ]
        baseline = baseline or recalls
        gains = [ours - theirs for ours, theirs in zip(recalls, baseline, strict=True)]
        returned = [[[hit.id for hit in hits] for hits in found] for found in played]
        repeats, totals = zip(*map(count_repeats, returned), strict=True)
        rows.append(
            Replayed(
                setting,
                mean_by_group(recalls, groups),
                mean_by_group(gains, groups),
                mean_by_group(repeats, groups, totals),
                mean_by_group(list(map(_earliness, runs, played)), groups),
            )
        )
    return rows


def _earliness(run: RecordedRun, found: list[list[Hit]]) -> float:
    returned = [set(labels_of(hits)) for hits in found]
    return fmean(
        next((1 / n for n, ids in enumerate(returned, 1) if not ids.isdisjoint(fact)), 0)
        for fact in run.evidence
    )


def without_history(index: Index) -> dict[str, Any]:
    """The options that leave plain dense search."""
    off = {"repeats": "show", "context_weight": 0, "lexical_weight": 0}
    return off | {"query_format": "subquery", "query_model": index.model, "ranker": "blend"}


def replay(
    index: Index,
    runs: Sequence[RecordedRun],
    k: int,
    options: Mapping[str, Any] | None = None,
    advance: Callable[[], object] = lambda: None,
    with_parts: bool = True,
    judge: Ask | None = None,
) -> list[Replayed]:
    """Plain dense search, each part alone, and the default with `options` applied.

    With a judge, the evidence is what it accepts of all that the settings returned.
    """
    options = dict(options or {})
    default = Searcher(index, k, **options)
    profile = default.pipeline.profile
    plain = without_history(index)
    hidden = {"repeats": "hide"}
    question = {"context_weight": profile.context_weight or CONTEXT_WEIGHT}
    parts: dict[str, dict[str, Any]] = {
        "plain dense": {},
        "+ repeats hidden": hidden,
        "+ main question": question,
        "+ history (both)": hidden | question,
        "+ lexical, no history": {"lexical_weight": profile.lexical_weight or LEXICAL_WEIGHT},
    }
    lexical = parts["+ lexical, no history"]
    parts["blend (all three)"] = hidden | question | lexical
    parts["ranker, no history"] = lexical | {"ranker": options.get("ranker", "auto")}
    if profile.query_format != "subquery" or "query_model" in options:
        trained = {"query_format": profile.query_format, "query_model": options.get("query_model")}
        parts["+ history text or trained model"] = trained
    if not with_parts:
        parts = {"plain dense": {}}
    searchers = {name: Searcher(index, k, **plain | part) for name, part in parts.items()}
    searchers["with your options" if options else "default"] = default
    results: dict[str, list[list[list[Hit]]]] = {name: [] for name in searchers}
    listed, sizes = [], list[int]()
    for run in runs:
        for name, searcher in searchers.items():
            results[name].append(hits_of(searcher, run))
        hits, texts = play_with_tool(default, run)
        listed.append(labels_of(hits))
        sizes += map(len, texts)
        advance()
    facts = judged_facts(runs, results, judge) if judge else [run.evidence for run in runs]
    if not (kept := [n for n, evidence in enumerate(facts) if evidence]):
        raise InputError("The judge found no useful passage. Check its model and its replies.")
    runs = [runs[n].model_copy(update={"evidence": facts[n]}) for n in kept]
    *rows, last = score(runs, {name: [found[n] for n in kept] for name, found in results.items()})
    shares = [evidence_recall(facts[n], listed[n]) for n in kept]
    of_tool = mean_by_group(shares, [run.group for run in runs])
    return [*rows, replace(last, listed=of_tool, characters=fmean(sizes))]
