"""The whole loop: log the train runs through the tools, learn, and replay the test runs."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import index_for, parser

from iter_plugins import Index, Searcher
from iter_plugins.evaluation.metrics import labels_of
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.evaluation.replay import hits_of, score

options = parser(__doc__)
options.add_argument("--min-questions", default=2, help="For `learn`, whose own default is 30.")
arguments = options.parse_args()
folder = tempfile.TemporaryDirectory()
work = Path(folder.name)
index = index_for(arguments, split=True)
shutil.copytree(index.path, work / "kb")
index = Index.open(work / "kb")


def command(*words):
    line = [sys.executable, "-m", "iter_plugins", *map(str, words), "--index", "kb", "--json"]
    figures = json.loads(subprocess.check_output(line, cwd=work))
    print(*words, figures, flush=True)
    return figures


def log_through_tools(run):
    """The recorded agent had other results. It opens the same documents, where it is given them."""
    session = Searcher(index, 5, log=work / "runs.jsonl").session(run.question)
    search, get_document = session.tools()
    for step in run.searches:
        search(step.query)
        given = labels_of(hit for one in session.trajectory.searches for hit in one.openable)
        for name in step.opened:
            if str(name) in given:
                get_document(name)


for run in read_runs(arguments.data / "train.jsonl"):
    log_through_tools(run)
searchers = {"before": Searcher(index, 5)}
command("mine", "runs.jsonl", "--out", "groups.jsonl")
command("train", "groups.jsonl", "--out", "trained")
searchers["train"] = Searcher(index, 5, query_model=work / "trained")
gate = ("runs.jsonl", "-k", 5, "--min-questions", arguments.min_questions)
command("learn", *gate, "--ranker", "--out", "ranker.json")
has_learnt = (work / "ranker.json").exists()
searchers["learn --ranker"] = Searcher(
    index, 5, ranker=work / "ranker.json" if has_learnt else "auto"
)
candidate = command("learn", *gate)["model"]
searchers["learn"] = Searcher(Index.open(work / "kb"), 5)
searchers["learn's model, adopted or not"] = Searcher(index, 5, query_model=candidate)

runs = read_runs(arguments.data / "test.jsonl")
for row in score(runs, {name: [hits_of(s, run) for run in runs] for name, s in searchers.items()}):
    print(f"{row.setting}: recall {row.recall:.3f}, gain {row.gain:+.3f}")
