"""What `train`, `learn` and `learn --ranker` gain on the test split, by the number of runs."""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import index_for, parser

from iter_plugins import Index, Searcher
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.evaluation.replay import hits_of, score, simulate

K = 3
options = parser(__doc__)
options.add_argument("--runs", type=int, nargs="+", default=[200, 600, 1_240])
options.add_argument("--min-questions", default=30, help="For `learn`.")
arguments = options.parse_args()
index = index_for(arguments)
train_runs = read_runs(arguments.data / "train.jsonl")
random.Random(0).shuffle(train_runs)
test_runs = read_runs(arguments.data / "test.jsonl")


def played(**options):
    searcher = Searcher(index, K, **options)
    return [hits_of(searcher, run) for run in test_runs]


def print_gain(name, **options):
    before, after = score(test_runs, {"before": untrained, name: played(**options)})
    print(f"{name}: recall {after.recall:.3f}, gain {after.gain:+.3f} on {before.recall:.3f}")
    sys.stdout.flush()


def command(work, *words):
    line = [sys.executable, "-m", "iter_plugins", *map(str, words), "--index", "kb", "--json"]
    return json.loads(subprocess.check_output(line, cwd=work))


def measure(count, work):
    shutil.copytree(index.path, work / "kb")
    logging = Searcher(Index.open(work / "kb"), 5, log=work / "runs.jsonl")
    for run in train_runs[:count]:
        simulate(logging, run)
    gate = ("runs.jsonl", "-k", K, "--min-questions", arguments.min_questions)

    outcome = command(work, "learn", *gate, "--ranker", "--out", "ranker.json")
    ranker = work / "ranker.json" if outcome["adopted"] else "auto"
    print_gain(f"{count} runs, learn --ranker, adopted: {outcome['adopted']}", ranker=ranker)

    command(work, "mine", "runs.jsonl", "--out", "groups.jsonl")
    groups = command(work, "train", "groups.jsonl", "--out", "trained")["groups"]
    print_gain(f"{count} runs, train on {groups} groups", query_model=work / "trained")

    outcome = command(work, "learn", *gate)
    name = f"{count} runs, learn's model, adopted: {outcome['adopted']}"
    print_gain(name, query_model=work / outcome["model"])


untrained = played()
print_gain("Untrained, with history in the query's text", query_format="history")
for count in arguments.runs:
    with tempfile.TemporaryDirectory() as folder:
        measure(count, Path(folder))
