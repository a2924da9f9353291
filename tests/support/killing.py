"""Killing a writer again and again. The state after each step is known, so any loss shows."""

import json
import os
import random
import signal
import sys
import time
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np

from iter_plugins import Index
from iter_plugins.encoders.base import unit

KINDS = ("add", "replace", "delete", "add", "prune")


def vectors_of(words):
    return unit([np.random.default_rng(int(word[1:])).standard_normal(384) for word in words])


def states_of(step, state):
    """The ids with their one word after a step. All are in one file."""
    kind, chance = KINDS[step % len(KINDS)], random.Random(step)
    some = chance.sample(sorted(state), min(len(state), 8 + len(state) // 10))
    if kind in ("add", "replace"):
        names = some if kind == "replace" else [f"{step}-{n}" for n in range(20)]
        return kind, state | {name: f"w{step * 1000 + n}" for n, name in enumerate(names)}
    return kind, {name: word for name, word in state.items() if name not in some}


def write(index, folder, step, state):
    kind, after = states_of(step, state)
    if kind == "delete":
        index.delete(state.keys() - after.keys())
    else:
        lines = [json.dumps({"id": name, "text": word}) for name, word in after.items()]
        (folder / "all.jsonl").write_text("\n".join(lines))
        index.add_files(
            folder / "all.jsonl", vectors=vectors_of(after.values()), prune=kind == "prune"
        )
    return after


def checked_contents(folder):
    with Index.open(folder / "kb") as index:
        with index.reader.snapshot() as store:
            state = {passage.id: passage.text for _, passage in store.passages_after(0)}
        terms = {term: 1.0 for word in state.values() for term in index.reader.analyzer.terms(word)}
        by_word = index.reader.search(None, terms or {0: 1.0}, len(state) + 1)
        assert sorted(match.passage.id for match in by_word) == sorted(state)
        for name in [*state][:3] + [*state][-3:]:
            assert index.reader.search(vectors_of([state[name]])[0], {}, 1)[0].passage.id == name
    return state


def kill_writers(folder, kills):
    """Counts the kills by what the writer was doing."""
    chance, step, state, interrupted = random.Random(0), 0, {}, Counter()
    for _ in range(kills):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                index = Index.open(folder / "kb")
                for number in count(step):
                    state = write(index, folder, number, state)
                    os.write(writing, b".")
            finally:
                os._exit(1)
        os.close(writing)
        time.sleep(chance.random() / 5)
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL, "the writer failed by itself"
        with os.fdopen(reading, "rb") as finished:
            for _ in finished.read():
                state, step = states_of(step, state)[1], step + 1
        kind, after = states_of(step, state)
        found = checked_contents(folder)
        assert found in (state, after)
        interrupted[kind] += 1
        state, step = found, step + (found == after)
    return interrupted


if __name__ == "__main__":
    print(kill_writers(Path(sys.argv[1]), int(sys.argv[2])).total())
