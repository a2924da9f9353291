"""A whole history-aware search and indexing, against the frameworks' own, in the same run."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

from common import index_for, langchain_faiss, llama_index_store, parser, stored
from sentence_transformers import SentenceTransformer

from iter_plugins import Index, langchain, llama_index
from iter_plugins.runs.recorded import read_runs

arguments = parser(__doc__).parse_args()
index, runs = index_for(arguments), read_runs(arguments.data / "test.jsonl")[:200]
ours, ours_llama = langchain.IterRetriever(index, 3), llama_index.IterRetriever(index, 3)
PAIRS = {
    "LangChain": ((ours.invoke, ours.session), (langchain_faiss(index).invoke, nullcontext)),
    "LlamaIndex": (
        (ours_llama.retrieve, ours_llama.session),
        (llama_index_store(index).retrieve, nullcontext),
    ),
}


def play(search, session, run):
    seconds = []
    with session(run.question):
        for step in run.searches:
            start = time.perf_counter()
            search(step.query)
            seconds.append(time.perf_counter() - start)
    return seconds


def measure(pair, agents, block):
    """For each retriever: the median milliseconds of a search, and searches a second.

    They take turns, `block` runs at a time, so that a busy machine slows both alike.
    """
    seconds, elapsed = ([], []), [0.0, 0.0]
    with ThreadPoolExecutor(agents) as pool:
        for first in range(0, len(runs), block):
            for side, retriever in enumerate(pair):
                play(*retriever, runs[first - 1])  # the other's threads go to sleep meanwhile
                start = time.perf_counter()
                for of_run in pool.map(partial(play, *retriever), runs[first : first + block]):
                    seconds[side].extend(of_run)
                elapsed[side] += time.perf_counter() - start
    return [
        (1000 * statistics.median(times), len(times) / total)
        for times, total in zip(seconds, elapsed, strict=True)
    ]


for name, pair in PAIRS.items():
    (we, _), (they, _) = measure(pair, agents=1, block=20)
    print(f"{name}, one agent: {we:.1f} ms against {they:.1f} ms, {we / they:.2f} of its time")
    (_, we), (_, they) = measure(pair, agents=16, block=100)
    print(f"{name}, 16 agents: {we:.0f}/s against {they:.0f}/s, {we / they:.2f} x", flush=True)

passages, model = stored(index)[0][:600], SentenceTransformer(index.model)
start = time.perf_counter()
Index.create(None, index.model).add(passages)
middle = time.perf_counter()
model.encode([passage.titled_text for passage in passages])
print(f"Indexing: {(time.perf_counter() - middle) / (middle - start):.2f} x bare encode")
