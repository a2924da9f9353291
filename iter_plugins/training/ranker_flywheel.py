"""Fit the ranker on logged runs, and adopt the weights only if they are better on held-out ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean

from iter_plugins.core.errors import InputError
from iter_plugins.evaluation.usefulness import cited_in_answer, facts_of
from iter_plugins.history.run import Run
from iter_plugins.index.index import Index
from iter_plugins.ranking.weights import Weights, shipped
from iter_plugins.runs.recorded import RecordedRun
from iter_plugins.runs.statistics import mean_by_group
from iter_plugins.searcher import Searcher
from iter_plugins.training.fitting import Example, fit, searches_of
from iter_plugins.training.flywheel import FOLDS, Comparison, fold_of, group_of_run
from iter_plugins.training.judges import every_visit
from iter_plugins.training.mining import Miner

_PRIOR_RUNS = 1.0
"""The shipped weights hold against the data as firmly as this, divided by its number of runs."""


def learn(
    path: Path, runs: Iterable[Run], miner: Miner, index: Index | None, k: int, min_questions: int
) -> Comparison:
    """Fitting is quick, so every question is held out once. `path` gets the adopted weights."""
    current = Weights.read(path) if path.exists() else shipped()
    examples = [one for one in _examples(runs, miner, index, k) if one.facts]
    groups = [one.group for one in examples]
    if len(set(groups)) < min_questions:
        raise InputError(
            f"Only {len(set(groups))} questions have a useful passage among their candidates, and "
            f"a comparison needs {min_questions}. {_remedy(miner, index)}"
        )

    def fitted_on(some: list[Example]) -> dict[str, float]:
        return fit([some], shipped().weights, _PRIOR_RUNS / max(len(some), 1))

    without = [fitted_on([e for e in examples if fold_of(e.group) != n]) for n in range(FOLDS)]
    old = [one.reciprocal_rank(current.weights) for one in examples]
    new = [one.reciprocal_rank(without[fold_of(one.group)]) for one in examples]
    gain = mean_by_group([after - before for before, after in zip(old, new, strict=True)], groups)
    if adopted := gain.low is not None and gain.low > 0:
        Weights(weights=fitted_on(examples), previous=current).write(path)
    elif index is None and not path.exists():
        current.write(path)  # so that a program can name the file either way
    return Comparison(
        "reciprocal rank", len(examples), fmean(old), fmean(new), gain, str(path), adopted
    )


def roll_back(path: Path, *, is_in_index: bool) -> None:
    previous = Weights.read(path).previous if path.exists() else None
    if previous is None:
        raise InputError(f"{path} holds no learnt weights: there is nothing to roll back.")
    if is_in_index and previous.previous is None:
        path.unlink()  # the shipped weights may have improved since
    else:
        previous.write(path)


def _examples(runs: Iterable[Run], miner: Miner, index: Index | None, k: int) -> Iterator[Example]:
    """A log that lacks the candidates, such as one of release 0.1, is played again on the index."""
    searcher = None
    for run, visits in miner.judged(runs):
        useful = [visit.case.passage for visit in visits if visit.useful]
        facts = facts_of(run, useful + (cited_in_answer(run) if miner.judge is every_visit else []))
        question = miner.labels.of(run)
        if question and question.evidence and miner.judge is not every_visit:
            facts = question.evidence
        miner.found["with_useful"] += bool(facts)
        searches = run.searches
        if facts and index is not None and not any(search.considered for search in searches):
            searcher = searcher or Searcher(index, k)
            searches = searches_of(searcher, RecordedRun.of(run, facts))
        yield Example.of(searches, facts, group_of_run(run, miner.labels))


def _remedy(miner: Miner, index: Index | None) -> str:
    if not miner.found["with_useful"]:
        return "No run opened or cited a passage: give --judge model, or --judge evidence."
    if index is None:
        return "Log more runs. The ranker must be on while they are logged, with a lexical_weight."
    return "Log more runs."
