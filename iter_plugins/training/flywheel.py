"""Mine, train, compare on held-out runs, and adopt the new model only if it is better."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from statistics import fmean

from iter_plugins.core.errors import InputError
from iter_plugins.core.passages import digest
from iter_plugins.evaluation.metrics import Estimate, evidence_recall, labels_of, mean_by_group
from iter_plugins.evaluation.questions import Labels, normalised
from iter_plugins.evaluation.usefulness import every_visit
from iter_plugins.history.context import History, Seen
from iter_plugins.history.run import Run
from iter_plugins.index.index import Index
from iter_plugins.search.select import Selector
from iter_plugins.searcher import Searcher
from iter_plugins.system.blocking import run_blocking
from iter_plugins.training.groups import group_of
from iter_plugins.training.mining import JudgedVisit, Miner
from iter_plugins.training.settings import Settings

MIN_QUESTIONS = 30
"""The fewest held-out questions on which a comparison is made, by default."""
FOLDS = 5
"""Questions are split into so many folds, of which one is held out at a time."""
_RANKS_COUNTED = 100
"""A useful passage below this rank has a reciprocal rank of 0."""
Measure = Callable[[Searcher], float]
"""Scores a searcher on one held-out run. Higher is better."""


@dataclass(frozen=True)
class Comparison:
    """How the trained model or ranker did against the current one, on held-out runs."""

    measure: str
    held_out_runs: int
    current: float
    trained: float
    gain: Estimate
    model: str
    adopted: bool


def group_of_run(run: Run, labels: Labels) -> str:
    """Return the key that keeps related runs together: the labelled group, or the question."""
    question = labels.of(run)
    return (question and question.group) or normalised(run.question)


def fold_of(group: str) -> int:
    """Return the group's fold, from 0 to `FOLDS` - 1.

    It goes by a hash, so that no later round trains on a question that an earlier one held out.
    """
    return int(digest(group), 16) % FOLDS


def learn(
    index: Index,
    runs: Callable[[], Iterable[Run]],
    miner: Miner,
    settings: Settings,
    k: int = 3,
    min_questions: int = MIN_QUESTIONS,
) -> Comparison:
    """Train a query encoder, and adopt it if its gain on held-out runs is surely above zero.

    The model stays in the index's learning folder either way. Too few held-out questions raise
    before training. `runs` is called twice, so that the logs need not fit in memory.
    """
    from iter_plugins.training.trainer import train

    folder = index.learning_folder() / "models" / f"{date.today()}-{uuid.uuid4().hex[:6]}"

    def is_held_out(run: Run) -> bool:
        return fold_of(group_of_run(run, miner.labels)) == 0

    held_out = list(miner.judged(filter(is_held_out, runs())))
    name, measures = _measures(held_out, miner.labels, k)
    groups = [key for key, _ in measures]
    if len(set(groups)) < min_questions:
        remedy = f"One question in {FOLDS} is held out: log more runs."
        if miner.found["runs"] and not miner.found["visits"] and miner.judge is every_visit:
            remedy = "The runs have no visits: give --judge model or --judge evidence, or --ranker."
        raise InputError(
            f"Only {len(set(groups))} held-out questions have a useful passage, and a comparison "
            f"needs {min_questions}. {remedy}"
        )
    records = miner.records(run for run in runs() if not is_held_out(run))
    train(map(group_of, records), folder, index, settings)
    current_searcher = Searcher(index)
    trained_searcher = Searcher(index, query_model=folder)
    current = [measure(current_searcher) for _, measure in measures]
    trained = [measure(trained_searcher) for _, measure in measures]
    gain = mean_by_group([new - old for new, old in zip(trained, current, strict=True)], groups)
    adopted = gain.low is not None and gain.low > 0
    if adopted:
        index.set_query_models([*index.query_models(), folder])
    return Comparison(
        name, len(measures), fmean(current), fmean(trained), gain, str(folder), adopted
    )


def roll_back(index: Index) -> Path | None:
    """Undo the last adoption, and return the query model now in use.

    None means the index's own encoder.
    """
    adopted = index.query_models()
    if not adopted:
        raise InputError("This index uses its own encoder: there is nothing to roll back.")
    index.set_query_models(adopted[:-1])
    return adopted[-2] if len(adopted) > 1 else None


def _measures(
    held_out: Sequence[tuple[Run, list[JudgedVisit]]], labels: Labels, k: int
) -> tuple[str, list[tuple[str, Measure]]]:
    """Return the metric's name, and the group and the measure of each run that it can score.

    The metric is evidence recall if any run has labelled evidence, and else reciprocal rank.
    """
    measures: list[tuple[str, Measure]] = []
    for run, _ in held_out:
        question = labels.of(run)
        if question and question.evidence:
            measures.append((group_of_run(run, labels), _recall(run, question.evidence, k)))
    if measures:
        return "evidence recall", measures
    for run, visits in held_out:
        useful = [visit for visit in visits if visit.useful]
        if useful:
            measures.append((group_of_run(run, labels), _reciprocal_rank(run, useful)))
    return "reciprocal rank", measures


def _recall(run: Run, evidence: list[list[str]], k: int) -> Measure:
    """Return a measure that replays the run, and gives the share of the evidence it finds."""

    def measure(searcher: Searcher) -> float:
        with searcher.session(run.question, conversation=list(run.conversation)) as session:
            results = [
                session.search(search.query, reasoning=turn.reasoning, k=k)
                for turn in run.turns
                for search in turn.searches
                if search.pattern is None
            ]
        return evidence_recall(
            evidence, labels_of(hit for result in results for hit in result.hits)
        )

    return measure


def _reciprocal_rank(run: Run, useful: Sequence[JudgedVisit]) -> Measure:
    """Return a measure: the mean reciprocal rank of each search's best unread useful passage."""

    def measure(searcher: Searcher) -> float:
        reciprocal_ranks: list[float] = []
        for at, turn in enumerate(run.turns):
            unread = {visit.case.passage.id for visit in useful if visit.turn > at}
            if not unread:
                continue
            read = {visit.case.passage.id for visit in useful} - unread
            seen = Seen(read={(passage_id, "") for passage_id in read})
            history = History(run.question, turn.reasoning, run.turns[:at], seen)
            for search in turn.searches:
                ranking = searcher.pipeline.rank(
                    search.query, history, None, Selector(_RANKS_COUNTED), blocking=True
                )
                hits = run_blocking(ranking)[0].hits
                ranks = [rank for rank, hit in enumerate(hits, 1) if hit.id in unread]
                reciprocal_ranks.append(1 / ranks[0] if ranks else 0.0)
        return fmean(reciprocal_ranks or [0.0])

    return measure
