"""Fitting the ranker's weights on logged runs. It takes seconds, and needs no torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.errors import InputError
from iter_plugins.evaluation.metrics import mean_by_group
from iter_plugins.evaluation.questions import RecordedRun
from iter_plugins.evaluation.usefulness import Facts, cited_in_answer, every_visit, facts_of
from iter_plugins.history.records import Search
from iter_plugins.history.run import Run
from iter_plugins.index.index import Index
from iter_plugins.ranking.signals import SIGNALS
from iter_plugins.ranking.terms import Floats
from iter_plugins.ranking.weights import Weights, shipped
from iter_plugins.searcher import Searcher
from iter_plugins.training.flywheel import FOLDS, Comparison, fold_of, group_of_run
from iter_plugins.training.minimising import minimum_of
from iter_plugins.training.mining import Miner

NAMES = ("blend", *SIGNALS)
"""The names of the weights, in the order of the columns of an example's signals."""
_OTHER = -1
"""Stands in place of a fact's number for a candidate that supplies no missing fact."""
_MOST_CAUGHT_UP = 0.9
"""The largest weight of `link_from_best`, as a share of the blend's weight."""
_HOPELESS = 0.003
"""A fact with less chance than this stops pulling at the weights: its label may be wrong."""


@dataclass(frozen=True)
class Example:
    """One run: the candidates of those searches that had a fact still to find."""

    signals: list[Floats]
    facts: list[NDArray[np.int64]]
    """For each search and candidate, the number of the fact that it supplies, or -1."""
    fact_count: int
    group: str

    @classmethod
    def of(cls, searches: Iterable[Search], facts: Facts, group: str) -> Self:
        """Return a run's example, from its searches with both useful and other candidates.

        Once a search has returned a fact, its passages count as other candidates in later ones.
        """
        example = cls([], [], len(facts), group)
        missing = {name: number for number, fact in enumerate(facts) for name in fact}
        for search in searches:
            pool = search.considered
            if pool is None:
                continue
            supplies = np.array(
                [
                    missing.get(passage_id, missing.get(document_id, _OTHER))
                    for passage_id, document_id in zip(pool.ids, pool.documents, strict=True)
                ]
            )
            if len(supplies) and supplies.min() == _OTHER and supplies.max() > _OTHER:
                columns = dict(zip(pool.signals, pool.values.T, strict=True))
                absent = np.zeros(len(supplies))
                example.signals.append(np.array([columns.get(name, absent) for name in NAMES]).T)
                example.facts.append(supplies)
            found = {missing.get(name) for hit in search.hits for name in (hit.id, hit.document_id)}
            missing = {name: number for name, number in missing.items() if number not in found}
        return example

    def reciprocal_rank(self, weights: Mapping[str, float]) -> float:
        """Return the mean over facts of the best reciprocal rank in any search.

        A useful candidate is ranked only against the candidates that supply no fact.
        """
        best = np.zeros(self.fact_count)
        vector = _vector(weights)
        for signals, facts in zip(self.signals, self.facts, strict=True):
            scores = signals @ vector
            is_useful = facts != _OTHER
            ranks = 1 + (scores[is_useful, None] <= scores[~is_useful]).sum(1)
            np.maximum.at(best, facts[is_useful], 1 / ranks)
        return float(best.mean())


def searches_of(searcher: Searcher, run: RecordedRun) -> list[Search]:
    """Replay the run, and return its searches with the candidates that they considered."""
    with searcher.session(run.question, conversation=run.turns) as session:
        session.next_call().run.keeps_details = True
        for step in run.searches:
            session.search(step.query, reasoning=step.reasoning or "")
    return session.trajectory.searches


def fit(
    sets: Sequence[Sequence[Example]], start: Mapping[str, float], stiffness: float
) -> dict[str, float]:
    """Return the weights under which each fact most likely beats the others in some search.

    Each set counts alike. `stiffness` holds all weights but the blend's near `start`. They stay
    from 0 (the blend's from 1) to 20. Without any search, `start` is returned.
    """
    searches: list[tuple[Floats, NDArray[np.int64]]] = []
    shares: list[float] = []  # each fact's share of the loss, with facts numbered across examples
    for examples in sets:
        for example in examples:
            numbered = [
                np.where(supplies == _OTHER, _OTHER, supplies + len(shares))
                for supplies in example.facts
            ]
            searches += zip(example.signals, numbered, strict=True)
            shares += [1 / example.fact_count / len(examples) / len(sets)] * example.fact_count
    if not searches:
        return dict(start)
    signals, facts = (np.concatenate(column) for column in zip(*searches, strict=True))
    search_of = np.repeat(np.arange(len(searches)), [len(facts) for _, facts in searches])
    is_useful = facts != _OTHER
    useful = signals[is_useful]
    others = signals[~is_useful]
    fact_of_useful = facts[is_useful]
    search_of_useful = search_of[is_useful]
    search_of_others = search_of[~is_useful]
    share = np.array(shares)
    prior = _vector(start)
    pull = np.full(len(NAMES), stiffness)
    pull[0] = 0  # the blend sets the scale, and is free

    def loss(weights: Floats) -> tuple[float, Floats]:
        """Return the facts' negative log likelihood plus the L2 penalty, and its gradient."""
        rivals = np.exp(np.clip(others @ weights, -200, 200))
        rival_sums = np.bincount(search_of_others, rivals)
        odds = np.exp(np.clip(useful @ weights, -200, 100)) / rival_sums[search_of_useful]
        total = np.bincount(fact_of_useful, odds, len(share))
        chance = total / (1 + total) + _HOPELESS
        slope = -(share / chance / (1 + total) / (1 + total))[fact_of_useful] * odds
        against = (np.bincount(search_of_useful, slope) / rival_sums)[search_of_others] * rivals
        gradient = slope @ useful - against @ others + 2 * pull * (weights - prior)
        return float(pull @ (weights - prior) ** 2 - share @ np.log(chance)), gradient

    lowest = _vector({NAMES[0]: 1})
    fitted = minimum_of(loss, prior, lowest, np.full(len(NAMES), 20.0))
    # The loss does not mind which of two useful passages is first, but the reader does.
    at = NAMES.index("link_from_best")
    fitted[at] = min(fitted[at], _MOST_CAUGHT_UP * fitted[0])
    return dict(zip(NAMES, fitted.round(3).tolist(), strict=True))


def _vector(weights: Mapping[str, float]) -> Floats:
    """Return the weights in the order of `NAMES`, with 0 for those that are missing."""
    return np.array([weights.get(name, 0) for name in NAMES], float)


_PRIOR_RUNS = 1.0
"""The shipped weights hold against the data as firmly as this, divided by its number of runs."""


def learn(
    path: Path, runs: Iterable[Run], miner: Miner, index: Index | None, k: int, min_questions: int
) -> Comparison:
    """Fit the ranker, and write its weights to `path` if their gain is surely above zero.

    Otherwise, without an index, a missing `path` gets the shipped weights. Too few questions raise.
    Fitting is quick, so the gain is cross-validated: every question is held out once.
    """
    current = Weights.read(path) if path.exists() else shipped()
    examples = [example for example in _examples(runs, miner, index, k) if example.facts]
    groups = [example.group for example in examples]
    if len(set(groups)) < min_questions:
        raise InputError(
            f"Only {len(set(groups))} questions have a useful passage among their candidates, and "
            f"a comparison needs {min_questions}. {_remedy(miner, index)}"
        )

    def fitted_on(some: list[Example]) -> dict[str, float]:
        return fit([some], shipped().weights, _PRIOR_RUNS / max(len(some), 1))

    without_fold = [
        fitted_on([example for example in examples if fold_of(example.group) != fold])
        for fold in range(FOLDS)
    ]
    old = [example.reciprocal_rank(current.weights) for example in examples]
    new = [example.reciprocal_rank(without_fold[fold_of(example.group)]) for example in examples]
    gain = mean_by_group([after - before for before, after in zip(old, new, strict=True)], groups)
    adopted = gain.low is not None and gain.low > 0
    if adopted:
        Weights(weights=fitted_on(examples), previous=current).write(path)
    elif index is None and not path.exists():
        current.write(path)  # so that a program can name the file either way
    return Comparison(
        "reciprocal rank", len(examples), fmean(old), fmean(new), gain, str(path), adopted
    )


def roll_back(path: Path, *, is_in_index: bool) -> None:
    """Restore the weights that were in use before the last adoption, or raise if there was none.

    In an index, undoing the first adoption deletes the file, so that the shipped weights apply.
    """
    previous = Weights.read(path).previous if path.exists() else None
    if previous is None:
        raise InputError(f"{path} holds no learnt weights: there is nothing to roll back.")
    if is_in_index and previous.previous is None:
        path.unlink()  # the shipped weights may have improved since
    else:
        previous.write(path)


def _examples(runs: Iterable[Run], miner: Miner, index: Index | None, k: int) -> Iterator[Example]:
    """Yield an example for each wanted run, an empty one if nothing in it was useful.

    A run that lacks the candidates, such as one of release 0.1, is played again on the index, if
    there is one.
    """
    searcher = None
    for run, visits in miner.judged(runs):
        useful = [visit.case.visit or visit.case.passage for visit in visits if visit.useful]
        if miner.judge is every_visit:
            useful += cited_in_answer(run)
        facts = facts_of(run, useful)
        question = miner.labels.of(run)
        if question and question.evidence and miner.judge is not every_visit:
            facts = question.evidence
        miner.found["with_useful"] += 1 if facts else 0
        searches = run.searches
        if facts and index is not None and not any(search.considered for search in searches):
            searcher = searcher or Searcher(index, k)
            searches = searches_of(searcher, RecordedRun.of(run, facts))
        yield Example.of(searches, facts, group_of_run(run, miner.labels))


def _remedy(miner: Miner, index: Index | None) -> str:
    """Return the advice for a user whose runs gave too few examples."""
    if not miner.found["with_useful"]:
        return "No run opened or cited a passage: give --judge model, or --judge evidence."
    if index is None:
        return "Log more runs. The ranker must be on while they are logged, with a lexical_weight."
    return "Log more runs."
