"""Query-side training on the train splits of replay sets, measured on their test splits."""

import argparse
from pathlib import Path
from types import SimpleNamespace

from common import index_for, stored

from iter_plugins import Index, Searcher, read_log
from iter_plugins.evaluation.replay import play, read_runs, score, simulate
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
options.add_argument("--rows", nargs="+", default=["untrained", *ROWS])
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
    searcher = Searcher(index, 10, log=log, repeats="show")
    for run in [] if simulated else read_runs(data / "train.jsonl"):
        simulate(searcher, run)

DENSE = {"repeats": "show", "lexical_weight": 0, "context_weight": 0}


def measure(name, dense, default):
    for data, index in indexes.items():
        runs = read_runs(data / "test.jsonl")
        searchers = {
            "untrained default k=1": Searcher(index, 1),
            "default k=1": Searcher(index, 1, **default),
            "dense only k=3": Searcher(index, 3, **dense | DENSE),
        }
        for label, searcher in searchers.items():
            if (data, label) not in played or label != "untrained default k=1":
                played[data, label] = [play(searcher, run) for run in runs]
        _, at_one, at_three = score(runs, {label: played[data, label] for label in searchers})
        print(
            f"RESULT {name}, {data.name}: dense only k=3 {at_three.recall:.3f}; default k=1 "
            f"{at_one.recall:.3f}, gain over untrained {at_one.gain:+.3f}",
            flush=True,
        )


played = {}
for row in arguments.rows:
    model = work / row
    if row == "untrained":
        measure(row, {"query_format": "history"}, {})
        continue
    recipe, query_format = ROWS[row]
    if not (model / "config.json").exists():
        groups = map(group_of, Miner(recipe=recipe, lookup=pooled.get).records(read_log(log)))
        settings = Settings(query_format=query_format)
        print("RESULT", row, train(groups, model, pooled, settings, resume=True), flush=True)
    measure(row, {"query_model": model}, {"query_model": model})
