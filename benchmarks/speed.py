"""A whole history-aware search and indexing, against the frameworks' own, in the same run."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

os.environ["LANCEDB_LOG"] = "error"  # or it spends time on two warnings a search

import lancedb
from common import index_for, langchain_faiss, llama_index_store, parser, stored
from sentence_transformers import SentenceTransformer

from iter_plugins import Index, langchain, llama_index
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.system.processes import usable_cpus

K = 10
ALONE = """
import sys, time
from iter_plugins import Index
index = Index.open(sys.argv[1], threads=1)
with index.backend.snapshot() as database:
    texts = [passage.indexed_text for _, passage in database.passages_after(0)][: int(sys.argv[2])]
index.encoder.encode_passages(texts[:2])
print(flush=True), input()
start = time.perf_counter()
index.encoder.encode_passages(texts)
print(len(texts) / (time.perf_counter() - start))
"""
options = parser(__doc__)
options.add_argument("--only", help="Part of one peer's name.")
options.add_argument("--pause", type=float, default=0.05, help="Seconds before a first search.")
options.add_argument("--apart", action="store_true", help="Give each side runs of its own.")
arguments = options.parse_args()
index = index_for(arguments)
all_runs = read_runs(arguments.data / "test.jsonl")
runs_by_side = (all_runs[:120], all_runs[-120:] if arguments.apart else all_runs[:120])
passages, vectors = stored(index)
INDEXED = min(len(passages), 1_000)
folder = tempfile.TemporaryDirectory()


def lancedb_hybrid():
    """With our own ONNX encoder, its full-text index, and its default fusion by rank."""
    rows = [{"text": p.titled_text, "vector": v} for p, v in zip(passages, vectors, strict=True)]
    table = lancedb.connect(folder.name).create_table("passages", rows)
    table.create_fts_index("text")
    table.create_index(metric="cosine", index_type="IVF_HNSW_SQ")

    def search(query):
        [vector] = index.encoder.encode_queries([query])
        found = table.search(query_type="hybrid").vector(vector).text(query).limit(K)
        return found.select(["text"]).to_list()

    return search


ours, ours_llama = langchain.IterRetriever(index, K), llama_index.IterRetriever(index, K)
blend = langchain.IterRetriever(index, K, ranker="blend")
in_torch = langchain.IterRetriever(Index.open(index.path, runtime="torch"), K)
OURS, THEIRS = (ours.invoke, ours.session), (langchain_faiss(index, K).invoke, nullcontext)
PAIRS = {
    "LangChain": (OURS, THEIRS),
    "LangChain, both in torch": ((in_torch.invoke, in_torch.session), THEIRS),
    "LlamaIndex": (
        (ours_llama.retrieve, ours_llama.session),
        (llama_index_store(index, K).retrieve, nullcontext),
    ),
    "LanceDB's hybrid search": (OURS, (lancedb_hybrid(), nullcontext)),
    "The blend without the ranker": (OURS, (blend.invoke, blend.session)),
    "Encoding the query alone": (OURS, (lambda q: index.encoder.encode_queries([q]), nullcontext)),
}


def play(search, session, run):
    seconds = []
    with session(run.question):
        time.sleep(arguments.pause)
        for step in run.searches:
            start = time.perf_counter()
            search(step.query)
            seconds.append(time.perf_counter() - start)
    return seconds


def measure(pair, agents, block):
    """For each retriever: milliseconds a search (median, and of processor time), and their rate.

    They take turns, `block` runs at a time, so that a busy machine slows both alike.
    """
    seconds, elapsed, busy = ([], []), [0.0, 0.0], [0.0, 0.0]
    with ThreadPoolExecutor(agents) as pool:
        for first in range(0, len(runs_by_side[0]), block):
            for side, (retriever, runs) in enumerate(zip(pair, runs_by_side, strict=True)):
                play(*retriever, runs[first - 1])  # the other's threads go to sleep meanwhile
                start, used = time.perf_counter(), time.process_time()
                for of_run in pool.map(partial(play, *retriever), runs[first : first + block]):
                    seconds[side].extend(of_run)
                elapsed[side] += time.perf_counter() - start
                busy[side] += time.process_time() - used
    return [
        (1000 * statistics.median(times), 1000 * used / len(times), len(times) / total)
        for times, total, used in zip(seconds, elapsed, busy, strict=True)
    ]


for name, pair in PAIRS.items():
    if (arguments.only or "") not in name:
        continue
    (we, our_work, _), (they, their_work, _) = measure(pair, agents=1, block=20)
    print(f"{name}, one agent: {we:.1f} ms against {they:.1f} ms, {we / they:.2f} of its time")
    print(
        f"{name}, processor: {our_work:.1f} against {their_work:.1f}, {our_work / their_work:.2f}"
    )
    (*_, we), (*_, they) = measure(pair, agents=16, block=60)
    print(f"{name}, 16 agents: {we:.0f}/s against {they:.0f}/s, {we / they:.2f} x", flush=True)
if arguments.only:
    sys.exit()


def rate(work):
    time.sleep(1)  # the threads of whatever ran before go to sleep
    start = time.perf_counter()
    work()
    return INDEXED / (time.perf_counter() - start)


model, empty = SentenceTransformer(index.model), Index.create(None, index.model)
model.encode(["warm"]), empty.add([{"text": "warm"}])
we = rate(lambda: empty.add(passages[:INDEXED]))
bare = rate(lambda: model.encode([passage.titled_text for passage in passages[:INDEXED]]))
command = [sys.executable, "-c", ALONE, index.path, str(INDEXED)]
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
processes = [subprocess.Popen(command, **pipes) for _ in range(usable_cpus())]
for process in processes:
    process.stdout.readline()
for process in processes:
    print(file=process.stdin, flush=True)
ceiling = sum(float(process.communicate()[0]) for process in processes)
print(f"Indexing: {we:.0f}/s, {we / bare:.2f} x bare encode, {we / ceiling:.2f} x a process a core")
