"""Refit the shipped weights on the train splits, and show what each set and signal contributes."""

import argparse
import functools
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from common import index_for

from iter_plugins import Searcher
from iter_plugins.evaluation.metrics import evidence_recall, labels_of
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.evaluation.replay import hits_of
from iter_plugins.ranking.signals import SIGNALS
from iter_plugins.ranking.weights import SHIPPED, Weights, shipped
from iter_plugins.training.ranker import Example, fit, searches_of

SETS = {"agents": 3, "musique": 3, "banking": 5}
START, STIFFNESS = {"blend": 2.0}, 0.0003
options = argparse.ArgumentParser(description=__doc__)
options.add_argument("data", type=Path, help="Holds the three replay sets.")
options.add_argument("indexes", type=Path, help="Keeps an index for each.")
options.add_argument("--write", action="store_true", help="Replace the shipped weights, and stop.")
arguments = options.parse_args()


def searcher_for(name):
    """Queries are encoded once, as they are replayed many times."""
    index = index_for(
        argparse.Namespace(data=arguments.data / name, index=arguments.indexes / name)
    )
    encode = index.encoder.encode_queries
    if not hasattr(encode, "is_cached"):
        one = functools.cache(lambda text: encode([text])[0])
        index.encoder.encode_queries = lambda texts, _=None: np.array(list(map(one, texts)))
        index.encoder.encode_queries.is_cached = True
    return Searcher(index, SETS[name])


def recall(name, weights):
    searcher = searchers[name].with_filter(None)
    searcher.pipeline = replace(searcher.pipeline, weights=Weights(weights=weights))
    return fmean(
        evidence_recall(run.evidence, labels_of(h for hits in hits_of(searcher, run) for h in hits))
        for run in read_runs(arguments.data / name / "test.jsonl")
    )


def fitted_on(names):
    """Real agents' searches count twice: they are what the ranker is for."""
    twice = [examples["agents"]] if "agents" in names else []
    return fit([*(examples[name] for name in names), *twice], START, STIFFNESS)


searchers = {name: searcher_for(name) for name in SETS}
examples = {
    name: [
        Example.of(searches_of(searcher, run), run.evidence, run.group)
        for run in read_runs(arguments.data / name / "train.jsonl")
    ]
    for name, searcher in searchers.items()
}
print(weights := fitted_on(SETS), flush=True)
if arguments.write:
    Weights(weights=weights).write(SHIPPED)
    raise SystemExit
for name in SETS:
    others = fitted_on([other for other in SETS if other != name])
    print(f"{name}, fitted on the other two: {recall(name, others):.3f}", flush=True)
for signal in ["nothing", *SIGNALS]:
    figures = (f"{recall(name, shipped().weights | {signal: 0}):.3f}" for name in SETS)
    print(f"Without {signal}:", *figures, flush=True)
