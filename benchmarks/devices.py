"""Encoding and exact search on one device, against plain sentence-transformers and FAISS."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import common  # noqa: F401
import faiss
import numpy as np
from random_qwen import ITER_SHAPE, TINY, save_random_qwen
from sentence_transformers import SentenceTransformer

from iter_plugins import Index
from iter_plugins.demo.material import passages
from iter_plugins.encoders.base import unit
from iter_plugins.index.backend import Query
from iter_plugins.index.local.dense import gpu_named

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("--device", default="cuda")
options.add_argument(
    "--model", help="Default: a random one of ITER's shape, or a tiny one on a CPU."
)
options.add_argument("--vectors", type=int, default=200_000)
arguments = options.parse_args()
device, folder = arguments.device, tempfile.TemporaryDirectory()
shape = TINY if device == "cpu" else ITER_SHAPE
model = str(arguments.model or save_random_qwen(Path(folder.name), shape))
index, plain = Index.create(None, model, device=device), SentenceTransformer(model, device=device)
texts = [passage["text"] for passage in passages()] * 20


def compare(name, ours, theirs, inputs):
    seconds = [], []
    for one in [inputs[0], *inputs]:
        for work, times in zip((ours, theirs), seconds, strict=True):
            start = time.perf_counter()
            work(one)
            times.append(time.perf_counter() - start)
    we, they = (1000 * statistics.median(times[1:]) for times in seconds)
    print(f"{name}: {we:.1f} ms against {they:.1f} ms, {we / they:.2f} of its time", flush=True)


compare(f"Encoding {len(texts)} passages", index.encoder.encode_passages, plain.encode, [texts] * 3)
compare("Encoding a query", index.encoder.encode_queries, plain.encode, [[t] for t in texts[:24]])

vectors = np.random.default_rng(0).standard_normal((arguments.vectors, index.encoder.dimension))
index.add(({"id": n, "text": "-"} for n in range(len(vectors))), vectors=(vectors := unit(vectors)))
flat = faiss.IndexFlatIP(vectors.shape[1])
if (gpu := gpu_named(device)) is not None:
    flat = faiss.index_cpu_to_gpus_list(flat, gpus=[gpu])
flat.add(vectors)
compare(
    f"Searching {len(vectors):,} vectors and reading the passages, against FAISS's ids alone",
    lambda query: index.backend.search(Query(vectors=[query]), 10),
    lambda query: flat.search(query[None], 10),
    vectors[:50],
)
