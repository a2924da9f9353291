"""What the benchmarks share."""

import argparse
from pathlib import Path

from iter_plugins.cli.index import add_with_progress
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.evaluation.replay import evidence_recall
from iter_plugins.index.index import open_or_create


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="A folder with corpus.jsonl and its queries.")
    arguments.add_argument("--index", type=Path, help="Keep the index here for the next time.")
    return arguments


def index_for(arguments):
    with open_or_create(arguments.index, SMALL_MODEL) as index:
        add_with_progress(index, [arguments.data / "corpus.jsonl"])
    return index


def mean_recall(runs, results):
    recalls = [
        evidence_recall(run.evidence, [i for ids in found for i in ids])
        for run, found in zip(runs, results, strict=True)
    ]
    return sum(recalls) / len(recalls)
