"""An index in a server's process: forks, read-only folders, quotas, leftovers of a kill."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import faiss
import pytest
from conftest import CORPUS, ids

from iter_plugins import Index, IterError, Searcher
from iter_plugins.encoders.checkpoints import find_checkpoint
from iter_plugins.system.processes import usable_cpus

FORKING = """
import os, sys, numpy
from iter_plugins import Index, Searcher
index = Index.create(None, sys.argv[1], runtime=sys.argv[2], structure="compressed")
def add(start):
    vectors = numpy.random.default_rng(start).standard_normal((1500, 384))
    index.add([{"id": start + n, "text": f"n{n}"} for n in range(1500)], vectors=vectors)
    index.add([{"id": f"bird{start}", "text": f"falcon {start}"}, {"id": "t", "text": "tram"}])
    print(Searcher(index).search(f"falcon {start}").hits[0].id, flush=True)
add(1000)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    add(90000)
else:
    for start in (3000, 5000, 7000, 9000):
        add(start)
"""


@pytest.mark.parametrize("runtime", ["auto", "torch"])
@pytest.mark.slow
def test_a_forked_child_writes_searches_and_exits(index, runtime):
    command = [sys.executable, "-c", FORKING, index.model, runtime]
    printed = subprocess.check_output(command, text=True, timeout=200)
    assert printed.split() == [f"bird{n}" for n in (1000, 3000, 5000, 7000, 9000, 90000)]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_read_only_index_is_searched_and_left_alone(empty_index, tmp_path, monkeypatch, is_old):
    empty_index.add(CORPUS)
    empty_index.close()
    source = Path(__file__).parents[1] / "release_0_1/files/kb" if is_old else empty_index.path
    folder = shutil.copytree(source, tmp_path / "mounted")
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    # Permissions do not bind root, who runs the tests in many containers.
    access = os.access
    monkeypatch.setattr(os, "access", lambda p, m: "mounted" not in str(p) and access(p, m))
    assert ids(Searcher(Index.open(folder), 1).search("Tessmark Wire").hits) == ["tessmark"]
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_a_killed_deletes_leftovers_end_in_a_rebuild(empty_index):
    empty_index.add(CORPUS)
    lexical = empty_index.path / "lexical"
    for segment in {path.name.partition(".")[0] for path in lexical.glob("*.idx")}:
        for stamp in range(200):
            (lexical / f"{segment}.{stamp}.del").touch()
    empty_index.delete(["bird"])
    assert "falcon" not in Searcher(Index.open(empty_index.path)).search("falcon").hits[0].text


def test_a_search_does_not_wait_for_another(index):
    found = []
    with index.backend.snapshot() as store, index.backend._derived.vectors(store):
        other = threading.Thread(target=lambda: found.extend(Searcher(index).search("a").hits))
        other.start()
        other.join(60)
        assert found


def test_the_model_can_come_from_a_folder(index, tiny_qwen):
    folder = find_checkpoint(index.model).folder
    assert ids(Searcher(Index.open(index.path, model=folder), 1).search("falcon").hits) == ["bird"]
    with pytest.raises(IterError, match="does not give the vectors"):
        Searcher(Index.open(index.path, model=tiny_qwen))


def test_a_gpu_that_faiss_cannot_use_and_a_path_that_it_cannot_open(tmp_path, index, monkeypatch):
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    ours = Index.create(tmp_path / "索引", index.model)
    ours.add(CORPUS[:3])
    assert list(ours.path.glob("*.faiss"))


@pytest.mark.parametrize(("quota", "most"), [("50000 100000", 1), ("max 100000", 10**6)])
def test_threads_follow_a_containers_quota(tmp_path, quota, most):
    (tmp_path / "cpu.max").write_text(quota)
    assert usable_cpus(tmp_path) == min(most, len(os.sched_getaffinity(0)))


def test_huge_filters_work_or_are_refused(index):
    assert len(Searcher(index, filter={"n": {"$in": list(range(260_000))}}).search("a").hits) == 10
    rule = {"n": 1}
    for _ in range(2000):
        rule = {"$and": [rule]}
    with pytest.raises(IterError, match="nested deeper"):
        Searcher(index, filter=rule)


def test_kills_during_any_kind_of_write_lose_nothing(empty_index):
    empty_index.close()
    command = [
        sys.executable,
        Path(__file__).parents[1] / "support" / "killing.py",
        empty_index.path.parent,
        "15",
    ]
    assert subprocess.check_output(command, text=True) == "15\n"
