"""Filters, structures, damage and concurrency, on vectors that are given instead of encoded."""

import random
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import as_a_script, ids
from hypothesis import given, settings
from hypothesis import strategies as st

from iter_plugins import Index, IterError
from iter_plugins.core.filters import all_of, matches
from iter_plugins.encoders.base import unit
from iter_plugins.index.backend import Query

VECTORS = unit(np.random.default_rng(0).standard_normal((6000, 384)))


def add(index, numbers, **extra):
    passages = [{"id": n, "text": f"word{n}", "n": n, **extra} for n in numbers]
    return index.add(passages, vectors=VECTORS[list(numbers)])


def find(index, n, limit=1, rule=None, words=""):
    """By the words if there are any, and then by the vector."""
    terms = dict.fromkeys(index.backend.analyzer.terms(words), 1.0)
    found = index.backend.search(Query(terms, [VECTORS[n]], all_of(rule)), limit)
    found.sort(
        key=lambda match: (match.passage.text not in words.split(), -match.vectors[0] @ VECTORS[n])
    )
    return [match.passage for match in found[:limit]]


@pytest.mark.parametrize("structure", ["exact", "compressed", "ivf"])
def test_filtering_and_deleting_stay_right_in_each_structure(tmp_path, index, structure):
    ours = Index.create(tmp_path / "kb", index.model, structure=structure)
    add(ours, range(6000))
    assert structure in next(ours.path.glob("*.faiss")).name
    order = np.argsort(-(VECTORS @ VECTORS[7])).tolist()
    assert ids(find(ours, 7, 3)) == [str(n) for n in order[:3]]
    last = {"n": {"$in": order[-5:]}}
    assert ids(find(ours, 7, 5, last)) == [str(n) for n in order[-5:]]
    wide, by_word = {"n": {"$in": order[1:3001]}}, order[3000]
    assert ids(find(ours, 7, 1, wide, f"word7 word{by_word}")) == [str(by_word)]
    ours.delete(order[:500])
    assert len(found := find(Index.open(ours.path), 7, 10)) == 10
    assert set(ids(found)) <= {str(n) for n in order[500:700]}


VALUES = [0, 1, 2.5, True, "1", "2.50", "true", "a", "b'", None, ["a", 1], {"x": 1}]
SCALARS = st.sampled_from(VALUES[:9])
FIELDS = st.sampled_from(["f", "g", "f.x", "missing"])
COMPARISONS = st.sampled_from(["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"])
FILTERS = st.recursive(
    st.dictionaries(
        FIELDS,
        SCALARS
        | st.dictionaries(COMPARISONS, SCALARS, min_size=1)
        | st.dictionaries(st.sampled_from(["$in", "$nin"]), st.lists(SCALARS), min_size=1),
        max_size=2,
    ),
    lambda inner: st.dictionaries(
        st.sampled_from(["$and", "$or", "$nor"]), st.lists(inner, max_size=3)
    ),
    max_leaves=4,
)


def test_the_database_and_plain_python_agree_on_every_filter(empty_index):
    rows = [{"f": f, "g": g} for f in VALUES for g in VALUES[:4]]
    passages = [{"id": n, "text": "x", "metadata": row} for n, row in enumerate(rows)]
    empty_index.add(passages, vectors=VECTORS[: len(rows)])
    assert len(find(empty_index, 0, 99, {"f": {"$gte": 1, "$lt": 3}, "g": 0})) == 6

    @settings(derandomize=True, deadline=None, max_examples=300)
    @given(FILTERS)
    def agree(rule):
        expected = {str(n) for n, row in enumerate(rows) if matches(all_of(rule), row)}
        assert set(ids(find(empty_index, 0, 99, rule))) == expected

    agree()


@pytest.mark.slow
def test_any_sequence_of_changes_agrees_with_a_dict(empty_index):
    chance, model, index = random.Random(0), {}, empty_index
    unused = iter(chance.sample(range(6000), 6000))
    for _ in range(120):
        keys = [str(key) for key in chance.sample(range(25), 3)]
        action = chance.choice(["add", "add", "delete", "reopen"])
        if action == "add":
            numbers = [next(unused) for _ in keys]
            passages = [{"id": k, "text": f"word{n}"} for k, n in zip(keys, numbers, strict=True)]
            index.add(passages, vectors=VECTORS[numbers])
            model |= zip(keys, numbers, strict=True)
        elif action == "delete":
            assert index.delete(keys) == sum(model.pop(key, None) is not None for key in keys)
        else:
            index = Index.open(index.path)
        assert len(index) == len(model)
        expected = sorted(model, key=lambda key: -VECTORS[model[key]] @ VECTORS[0])[:5]
        assert [(h.id, h.text) for h in find(index, 0, 5)] == [
            (k, f"word{model[k]}") for k in expected
        ]
        for key in list(model)[-1:]:
            assert ids(find(index, 0, words=f"word{model[key]}")) == [key]


def overwrite_middle(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) // 2] = b"\xff" * (len(data) // 2 - len(data) // 3)
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [overwrite_middle, lambda path: path.unlink()])
@pytest.mark.parametrize("files", ["*.faiss", "lexical/*.idx", "lexical/meta.json", "lexical.json"])
def test_damaged_search_files_are_rebuilt(empty_index, files, damage):
    add(empty_index, range(100))
    damage(next(empty_index.path.glob(files)))
    reopened = Index.open(empty_index.path)
    assert [ids(find(reopened, n)) for n in range(100)] == [[str(n)] for n in range(100)]
    assert ids(find(reopened, 0, words="word40")) == ["40"]


def test_a_damaged_database_is_refused(empty_index):
    add(empty_index, range(100))
    empty_index.close()
    (empty_index.path / "passages.sqlite").write_bytes(b"not a database" * 99)
    with pytest.raises(IterError, match="damaged"):
        Index.open(empty_index.path)


def test_threads_search_while_one_writes(empty_index):
    done = threading.Event()

    def search():
        hits = []
        while not done.wait(0.005):
            hits += find(empty_index, 0, 5, words="word3")
        return hits

    with ThreadPoolExecutor(4) as pool:
        searches = [pool.submit(search) for _ in range(4)]
        for start in range(0, 300, 20):
            add(empty_index, range(start, start + 30), round=start)
        done.set()
    assert {hit.text == f"word{hit.id}" for s in searches for hit in s.result()} == {True}


def test_a_second_writer_is_told(empty_index):
    with empty_index._writing(), pytest.raises(IterError, match="Another writer"):
        add(Index.open(empty_index.path, wait=0.05), [1])


def write_until_stopped(path, *limit):
    command = [*as_a_script(__file__), path, *limit]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def assert_whole(path, finished):
    index = Index.open(path)
    assert len(index) >= finished
    assert len(index) % 20 == 0
    last = len(index) - 1
    assert ids(find(index, last)) == ids(find(index, 0, words=f"word{last}")) == [str(last)]


@pytest.mark.slow
def test_a_killed_writer_loses_no_finished_batch(empty_index, request):
    chance = random.Random(0)
    for _ in range(request.config.getoption("--kills")):
        writer = write_until_stopped(empty_index.path)
        first = int(writer.stdout.readline())
        assert ids(find(empty_index, first - 1)) == [str(first - 1)]
        time.sleep(chance.random() / 10)
        writer.kill()
        assert_whole(empty_index.path, max([first, *map(int, writer.communicate()[0].split())]))


@pytest.mark.parametrize("limit", ["500000", "1000000"])
def test_a_full_disk_loses_no_finished_batch(empty_index, limit):
    empty_index.close()
    output, error = write_until_stopped(empty_index.path, limit).communicate()
    assert "free space" in error
    assert_whole(empty_index.path, int(output.split()[-1]))


if __name__ == "__main__":
    for size in map(int, sys.argv[2:]):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    target = Index.open(sys.argv[1])
    while True:
        add(target, range(len(target), len(target) + 20))
        print(len(target), flush=True)
