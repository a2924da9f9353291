"""Recall at k=5 for questions with earlier turns, each searched as it was typed."""

import argparse
from itertools import product
from pathlib import Path
from statistics import fmean
from unittest import mock

from common import index_for, langchain_faiss, mean_recall, parser

from iter_plugins import Searcher
from iter_plugins.evaluation.metrics import mean_by_group
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.evaluation.replay import play
from iter_plugins.langchain import IterRetriever
from iter_plugins.ranking import score

options = parser(__doc__)
options.add_argument(
    "--other", type=Path, help="A replay set to put the conversations in front of."
)
options.add_argument("--other-index", type=Path)
arguments = options.parse_args()
index, everything = index_for(arguments), read_runs(arguments.data / "questions.jsonl")
runs = [run for run in everything if run.turns]
groups = [run.group for run in runs]


def recalls(searcher, runs):
    return [mean_recall([run], [play(searcher, run)]) for run in runs]


def after(conversations, runs):
    return [
        run.model_copy(update={"turns": conversations[n % len(conversations)]})
        for n, run in enumerate(runs)
    ]


own = [run.turns for run in runs]
others = own[len(own) // 3 :] + own[: len(own) // 3]
searchers = {
    "Our index": Searcher(index, 5),
    "A wrapped FAISS store": IterRetriever.wrap(langchain_faiss(index, 5)),
    "The same, as if metered": IterRetriever.wrap(langchain_faiss(index, 5), metered=True),
}
for name, searcher in searchers.items():
    alone, steered, misled = (
        mean_by_group(recalls(searcher, after(turns, runs)), groups)
        for turns in ([[]], own, others)
    )
    print(f"{name}: {alone:.3f} alone, {steered:.3f} with its turns, {misled:.3f} with another's")

grid = []
for weight, stands_alone in product((0.4, 0.8, 1.2), (0.5, 0.7, 0.9)):
    with mock.patch.multiple(score, _CONVERSATION_WEIGHT=weight, _STANDS_ALONE=stands_alone):
        grid.append(recalls(searchers["Our index"], runs))
held_out = [
    max(
        grid,
        key=lambda row: sum(one for one, other in zip(row, groups, strict=True) if other != group),
    )[n]
    for n, group in enumerate(groups)
]
print(f"Our index, with two constants chosen on the other conversations: {fmean(held_out):.3f}")

if arguments.other:
    searcher = Searcher(
        index_for(argparse.Namespace(data=arguments.other, index=arguments.other_index)), 3
    )
    recorded = read_runs(arguments.other / "test.jsonl")
    alone, misled = (fmean(recalls(searcher, after(turns, recorded))) for turns in ([[]], own))
    print(f"{arguments.other.name}, k=3: {alone:.3f} alone, {misled:.3f} after unrelated turns")
