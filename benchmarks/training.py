"""Query-side training on the train splits of replay sets, measured on their test splits."""

import argparse
from pathlib import Path
from types import SimpleNamespace

from common import index_for, stored

from iter_plugins import Index, Searcher, read_log
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.evaluation.replay import hits_of, score, simulate
from iter_plugins.training.groups import group_of
from iter_plugins.training.mining import Miner
from iter_plugins.training.settings import Settings
from iter_plugins.training.trainer import train

ROWS = {
    "iter": ("iter", "history"),
    "lrat": ("lrat", "subquery"),
    "iter-no-redundancy": ("iter-no-redundancy", "history"),
    "history-first": ("iter", "history-first"),
}
options = argparse.ArgumentParser(description=__doc__)
options.add_argument("sets", type=Path, nargs="+")
options.add_argument("--work", type=Path, required=True, help="Keeps indexes, logs and models.")
options.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
arguments = options.parse_args()
work = arguments.work
indexes = {
    data: index_for(SimpleNamespace(data=data, index=work / f"{data.name}.kb"))
    for data in arguments.sets
}
log, pooled = work / "simulated.jsonl", Index.create(None, indexes[arguments.sets[0]].model)
simulated = log.exists()
for data, index in indexes.items():
    passages, vectors = stored(index)
    pooled.add(passages, vectors=vectors)
    searcher = Searcher(index, 10, log=log, repeats="show", ranker="blend")
    for run in [] if simulated else read_runs(data / "train.jsonl"):
        simulate(searcher, run)

DENSE = {"repeats": "show", "lexical_weight": 0, "context_weight": 0}
# The best weights for the ITER row on a held-out quarter of the train splits.
TUNED = {"context_weight": 0.15, "lexical_weight": 1.1}
test_runs = {data: read_runs(data / "test.jsonl") for data in indexes}
baselines = {}


def measure(name, k, **options):
    """Prints recall, and the paired gain over the first setting that was measured at this k."""
    for data, runs in test_runs.items():
        searcher = Searcher(indexes[data], k, ranker="blend", **options)
        played = {name: [hits_of(searcher, run) for run in runs]}
        rows = score(runs, baselines.setdefault((data, k), played) | played)
        print(
            f"RESULT {name}, {data.name}, k={k}: {rows[-1].recall:.3f}; "
            f"over {rows[0].setting} {rows[-1].gain:+.3f}",
            flush=True,
        )


measure("untrained default", 1)
for row in arguments.rows:
    model = work / row
    recipe, query_format = ROWS[row]
    if not (model / "config.json").exists():
        groups = map(group_of, Miner(recipe=recipe, lookup=pooled.get).records(read_log(log)))
        settings = Settings(query_format=query_format)
        print("RESULT", row, train(groups, model, pooled, settings, resume=True), flush=True)
    measure(row, 3, query_model=model, **DENSE)
    measure(row, 1, query_model=model)
    if row == "iter":
        measure("iter, tuned weights", 1, query_model=model, **TUNED)
for query_format in ("subquery", "history"):
    measure(f"untrained {query_format}", 3, query_format=query_format, **DENSE)
