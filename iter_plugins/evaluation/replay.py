"""Replay: send recorded searches to a retriever and count the evidence that comes back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from iter_plugins.core.errors import InputError
from iter_plugins.core.passages import Hit
from iter_plugins.encoders.profiles import CONTEXT_WEIGHT, LEXICAL_WEIGHT, Profile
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
    """The figures of one setting, averaged over the replayed runs."""

    setting: str
    recall: Estimate
    gain: Estimate
    """The recall minus that of the first setting, on the same runs."""
    repeats: Estimate
    earliness: Estimate
    """The mean of 1/n, for a fact that search n brought first. A missed one counts 0."""
    listed: Estimate | None = None
    """The share of the evidence that the search tool showed, or named as a lead or a copy."""
    characters: float | None = None
    """The mean length of the search tool's text for one search."""


def play(searcher: Searcher, run: RecordedRun) -> Results:
    """Replay the run, and return the ids that each search found."""
    return [[hit.id for hit in hits] for hits in hits_of(searcher, run)]


def hits_of(searcher: Searcher, run: RecordedRun) -> list[list[Hit]]:
    """Replay the run, and return the hits of each search."""
    with searcher.session(run.question, conversation=run.turns) as session:
        return [
            session.search(step.query, reasoning=step.reasoning or "").hits for step in run.searches
        ]


def play_with_tool(searcher: Searcher, run: RecordedRun) -> tuple[list[Hit], list[str]]:
    """Replay the run through the search tool, and return the passages it listed and its texts.

    The passages are the hits, the leads and the named copies of all searches, in one list.
    """
    tools = Toolset(searcher.pipeline)
    texts: list[str] = []
    with searcher.session(run.question, conversation=run.turns) as session:
        for step in run.searches:
            context = session.next_call(step.reasoning or "")
            call = tools.run(SEARCH, context, {"query": step.query}, searcher.k, blocking=True)
            texts.append(run_blocking(call).text)
    listed: list[Hit] = []
    for search in session.trajectory.searches:
        listed += [*search.hits, *search.leads, *search.copies[:COPIES_NAMED]]
    return listed, texts


def simulate(searcher: Searcher, run: RecordedRun) -> None:
    """Log a run in which a reader opens, after each search, the best evidence not yet read.

    Only evidence that a search has listed is opened. The answer is "" if a fact stays unread.
    """
    unread = list(run.evidence)
    shown: list[str] = []
    with searcher.session(run.question, conversation=run.turns) as session:
        session.next_call().run.simulated = True
        for step in run.searches:
            result = session.search(step.query, reasoning=step.reasoning or "")
            ranked = sorted([*result.hits, *result.already_seen], key=lambda hit: -hit.score)
            shown = [*labels_of(ranked), *shown]
            useful = (label for label in shown if any(label in fact for fact in unread))
            if best := next(useful, None):
                session.visit(best)
                unread = [fact for fact in unread if best not in fact]
        session.finish("" if unread else run.answer)


def score(
    runs: Sequence[RecordedRun], results: Mapping[str, Sequence[list[list[Hit]]]]
) -> list[Replayed]:
    """Return each setting's figures, given its hits by run and by search.

    Gains are against the first setting. `listed` and `characters` stay None.
    """
    groups = [run.group for run in runs]
    rows: list[Replayed] = []
    baseline: list[float] = []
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
    """Return the mean over facts of 1/n, where search n first found the fact. A miss counts 0."""
    returned = [set(labels_of(hits)) for hits in found]

    def of_fact(fact: list[str]) -> float:
        for number, ids in enumerate(returned, 1):
            if not ids.isdisjoint(fact):
                return 1 / number
        return 0

    return fmean(map(of_fact, run.evidence))


def without_history(index: Index) -> dict[str, Any]:
    """Return the `Searcher` options that turn off everything but plain dense search."""
    return {
        "repeats": "show",
        "context_weight": 0,
        "lexical_weight": 0,
        "query_format": "subquery",
        "query_model": index.model,
        "ranker": "blend",
    }


def _ablations(profile: Profile, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return, by row name, the options that add one or more parts to plain dense search."""
    hidden = {"repeats": "hide"}
    question = {"context_weight": profile.context_weight or CONTEXT_WEIGHT}
    lexical: dict[str, Any] = {"lexical_weight": profile.lexical_weight or LEXICAL_WEIGHT}
    parts: dict[str, dict[str, Any]] = {
        "+ repeats hidden": hidden,
        "+ main question": question,
        "+ history (both)": hidden | question,
        "+ lexical, no history": lexical,
        "blend (all three)": hidden | question | lexical,
        "ranker, no history": lexical | {"ranker": options.get("ranker", "auto")},
    }
    if profile.query_format != "subquery" or "query_model" in options:
        trained = {"query_format": profile.query_format, "query_model": options.get("query_model")}
        parts["+ history text or trained model"] = trained
    return parts


def replay(
    index: Index,
    runs: Sequence[RecordedRun],
    k: int,
    options: Mapping[str, Any] | None = None,
    advance: Callable[[], object] = lambda: None,
    with_parts: bool = True,
    judge: Ask | None = None,
) -> list[Replayed]:
    """Return the figures of plain dense search, of its additions if `with_parts`, and the default.

    The default comes last, has `options` applied, and alone has the search tool's figures.
    `advance` is called after each run. With a judge, the evidence is what it accepts of all that
    the settings returned, and runs of which it accepts nothing are left out.
    """
    options = dict(options or {})
    default = Searcher(index, k, **options)
    plain = without_history(index)
    parts: dict[str, dict[str, Any]] = {"plain dense": {}}
    if with_parts:
        parts |= _ablations(default.pipeline.profile, options)
    searchers = {name: Searcher(index, k, **plain | part) for name, part in parts.items()}
    searchers["with your options" if options else "default"] = default

    results: dict[str, list[list[list[Hit]]]] = {name: [] for name in searchers}
    listed: list[list[str]] = []
    text_lengths: list[int] = []
    for run in runs:
        for name, searcher in searchers.items():
            results[name].append(hits_of(searcher, run))
        hits, texts = play_with_tool(default, run)
        listed.append(labels_of(hits))
        text_lengths += map(len, texts)
        advance()

    facts = judged_facts(runs, results, judge) if judge else [run.evidence for run in runs]
    kept = [n for n, evidence in enumerate(facts) if evidence]
    if not kept:
        raise InputError("The judge found no useful passage. Check its model and its replies.")
    kept_runs = [runs[n].model_copy(update={"evidence": facts[n]}) for n in kept]
    kept_results = {name: [found[n] for n in kept] for name, found in results.items()}
    *rows, default_row = score(kept_runs, kept_results)
    shares = [evidence_recall(facts[n], listed[n]) for n in kept]
    tool_recall = mean_by_group(shares, [run.group for run in kept_runs])
    return [*rows, replace(default_row, listed=tool_recall, characters=fmean(text_lengths))]
