"""Vector search by size, on seeded synthetic clusters, against IndexFlatIP in the same run."""

import argparse
import multiprocessing
import statistics
import time
from pathlib import Path

import faiss
import numpy as np
import psutil
from common import stored

from iter_plugins import Index
from iter_plugins.encoders.base import unit
from iter_plugins.index.backend import Query
from iter_plugins.index.local.database import Database
from iter_plugins.system.files import DATABASE, checksum

QUERIES = 200


def clustered(count, dimension, seed):
    centres = np.random.default_rng(0).standard_normal((1000, dimension), np.float32)
    chance = np.random.default_rng(seed)
    noise = chance.standard_normal((count, dimension), np.float32)
    return unit(centres[chance.integers(1000, size=count)] + noise)


def build(folder, blocks, dimension, structure="auto"):
    """An index whose model is never loaded. Passage n has the id n."""
    if not folder.exists():
        folder.mkdir(parents=True)
        settings = {
            "id": "benchmark",
            "model": "unused",
            "dimension": dimension,
            "structure": structure,
        }
        Database.create(folder / DATABASE, settings)
        vectors = np.concatenate(blocks)
        Index.open(folder).add(
            ({"id": n, "text": "-"} for n in range(len(vectors))), vectors=vectors
        )


def timed(search, queries):
    results, seconds = [], []
    for query in queries:
        start = time.perf_counter()
        results.append(search(query))
        seconds.append(time.perf_counter() - start)
    return results, 1000 * statistics.median(seconds)


def ours(folder, queries):
    """Run in a new process, so that its memory is the index's alone."""
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    reader = Index.open(folder).backend
    reader.search(Query(vectors=[queries[0]]), 10)
    opening = time.perf_counter() - start
    found, ms = timed(
        lambda q: [int(match[0].id) for match in reader.search(Query(vectors=[q]), 10)], queries
    )
    return found, ms, opening, psutil.Process().memory_info().rss - before


def compare(name, folder, blocks, queries, structure="auto"):
    dimension = queries.shape[1]
    build(folder, blocks, dimension, structure)
    flat = faiss.IndexFlatIP(dimension)
    for block in blocks:
        flat.add(block)
    _, flat_ms = timed(lambda query: flat.search(query[None], 10), queries[:30])
    checksum(folder / DATABASE)  # brings the file into the system's cache, as use would
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found, ms, opening, memory = pool.apply(ours, (folder, queries))
    tenth = flat.search(queries, 10)[0][:, -1]
    # By score, so that a tie between duplicates is no miss.
    hits = [
        flat.reconstruct_batch(np.array(ids)) @ query >= least - 1e-6
        for ids, query, least in zip(found, queries, tenth, strict=True)
    ]
    print(
        f"{name}: {ms:.2f} ms, {flat_ms / ms:.1f} x flat ({flat_ms:.1f} ms), recall@10 "
        f"{np.mean(hits):.4f}, opens in {opening:.2f} s, adds {memory / 1e6:.0f} MB = "
        f"{memory / (flat.ntotal * dimension * 4):.2f} of float32",
        flush=True,
    )


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--work", type=Path, required=True, help="Keeps the indexes: 3 GB.")
    options.add_argument("--real", type=Path, nargs="*", help="Indexes whose vectors to pool.")
    options.add_argument("--queries", type=Path, help="Replay runs, to query the real vectors.")
    options.add_argument("--block", type=int, default=50_000, help="Half the smallest size.")
    arguments = options.parse_args()
    if arguments.real:
        from iter_plugins.evaluation.questions import read_runs

        indexes = [Index.open(path) for path in arguments.real]
        texts = [s.query for run in read_runs(arguments.queries) for s in run.searches]
        real = indexes[0].encoder.encode_queries(texts), [stored(index)[1] for index in indexes]
        for structure in ("compressed", "ivf"):
            compare(f"real, {structure}", arguments.work / structure, *real[::-1], structure)
    for count, dimension in [(2, 1024), (2, 384), (20, 384)]:
        blocks = [clustered(arguments.block, dimension, seed + 2) for seed in range(count)]
        name = f"{count * arguments.block}x{dimension}"
        compare(
            f"synthetic {name}", arguments.work / name, blocks, clustered(QUERIES, dimension, 1)
        )
