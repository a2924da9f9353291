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
FOLDS = 5
_RANKS_COUNTED = 100
Measure = Callable[[Searcher], float]


@dataclass(frozen=True)
class Comparison:
    measure: str
    held_out_runs: int
    current: float
    trained: float
    gain: Estimate
    model: str
    adopted: bool


def group_of_run(run: Run, labels: Labels) -> str:
    question = labels.of(run)
    return (question and question.group) or normalised(run.question)


def fold_of(group: str) -> int:
    """By a hash, so that no later round trains on a question that an earlier one held out."""
    return int(digest(group), 16) % FOLDS


def learn(
    index: Index,
    runs: Callable[[], Iterable[Run]],
    miner: Miner,
    settings: Settings,
    k: int = 3,
    min_questions: int = MIN_QUESTIONS,
) -> Comparison:
    """`runs` is called twice, so that the logs need not fit in memory."""
    from iter_plugins.training.trainer import train

    folder = index.learning_folder() / "models" / f"{date.today()}-{uuid.uuid4().hex[:6]}"

    def group(run: Run) -> str:
        return group_of_run(run, miner.labels)

    def is_held_out(run: Run) -> bool:
        return fold_of(group(run)) == 0

    held_out = list(miner.judged(filter(is_held_out, runs())))
    name = "evidence recall"
    measures = [
        (group(run), _recall(run, question.evidence, k))
        for run, _ in held_out
        if (question := miner.labels.of(run)) and question.evidence
    ]
    if not measures:
        name = "reciprocal rank"
        useful = [(run, [r for r in visits if r.useful]) for run, visits in held_out]
        measures = [(group(run), _reciprocal_rank(run, found)) for run, found in useful if found]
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
    current, trained = (
        [measure(searcher) for _, measure in measures]
        for searcher in (Searcher(index), Searcher(index, query_model=folder))
    )
    gain = mean_by_group([new - old for new, old in zip(trained, current, strict=True)], groups)
    if adopted := gain.low is not None and gain.low > 0:
        index.set_query_models([*index.query_models(), folder])
    return Comparison(
        name, len(measures), fmean(current), fmean(trained), gain, str(folder), adopted
    )


def roll_back(index: Index) -> Path | None:
    """Return to the query model before the present one. None is the index's own encoder."""
    adopted = index.query_models()
    if not adopted:
        raise InputError("This index uses its own encoder: there is nothing to roll back.")
    index.set_query_models(adopted[:-1])
    return adopted[-2] if len(adopted) > 1 else None


def _recall(run: Run, evidence: list[list[str]], k: int) -> Measure:
    def measure(searcher: Searcher) -> float:
        with searcher.session(run.question) as session:
            results = [
                session.search(search.query, reasoning=turn.reasoning, k=k)
                for turn in run.turns
                for search in turn.searches
            ]
        return evidence_recall(
            evidence, labels_of(hit for result in results for hit in result.hits)
        )

    return measure


def _reciprocal_rank(run: Run, useful: Sequence[JudgedVisit]) -> Measure:
    """For each search, of the best useful passage that was still unread."""

    def measure(searcher: Searcher) -> float:
        ranks = []
        for at, turn in enumerate(run.turns):
            unread = {r.case.passage.id for r in useful if r.turn > at}
            read = {r.case.passage.id for r in useful} - unread
            history = History(
                run.question, turn.reasoning, run.turns[:at], Seen(read={(i, "") for i in read})
            )
            for search in turn.searches if unread else []:
                rank = searcher.pipeline.rank(
                    search.query, history, None, Selector(_RANKS_COUNTED), blocking=True
                )
                hits = run_blocking(rank)[0].hits
                ranks.append(next((1 / n for n, h in enumerate(hits, 1) if h.id in unread), 0.0))
        return fmean(ranks or [0.0])

    return measure
