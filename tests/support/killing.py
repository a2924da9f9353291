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
from types import SimpleNamespace

import numpy as np

from iter_plugins import Index
from iter_plugins.encoders.base import unit
from iter_plugins.encoders.profiles import Profile
from iter_plugins.index.backend import Query
from iter_plugins.index.encoding import encode_missing
from iter_plugins.text.tokens import EstimatedTokens

KINDS = ("add", "replace", "delete", "add", "prune")


def vectors_of(words):
    return unit([np.random.default_rng(int(word[1:])).standard_normal(384) for word in words])


# It takes no time, so that kills fall on the storing of vectors.
ENCODER = SimpleNamespace(encode_passages=vectors_of, profile=Profile(), tokens=EstimatedTokens())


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
        given = vectors_of(after.values()) if step % 2 else None
        index.add_files(folder / "all.jsonl", vectors=given, prune=kind == "prune", encode="later")
        encode_missing(index.backend, lambda: ENCODER)
    return after


def checked_contents(folder):
    with Index.open(folder / "kb") as index:
        with index.backend.snapshot() as store:
            state = {passage.id: passage.text for _, passage in store.passages_after(0)}
        terms = {
            term: 1.0 for word in state.values() for term in index.backend.analyzer.terms(word)
        }
        by_word = index.backend.search(Query(terms), len(state) + 1)
        assert sorted(match.passage.id for match in by_word) == sorted(state)
        encode_missing(index.backend, lambda: ENCODER)
        assert index.info()["encoded"] == len(state)
        for name in [*state][:3] + [*state][-3:]:
            [nearest] = index.backend.search(Query(vectors=list(vectors_of([state[name]]))), 1)
            assert nearest.passage.id == name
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
