"""A whole history-aware search and indexing, against the frameworks' own, in the same run."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from common import index_for, langchain_faiss, llama_index_store, parser, stored
from sentence_transformers import SentenceTransformer

from iter_plugins import Index, langchain, llama_index
from iter_plugins.evaluation.replay import read_runs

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


def measure(search, session, agents):
    """The median milliseconds of a search, and searches a second."""

    def play(run):
        seconds = []
        with session(run.question):
            for step in run.searches:
                start = time.perf_counter()
                search(step.query)
                seconds.append(time.perf_counter() - start)
        return seconds

    play(runs[0])
    start = time.perf_counter()
    with ThreadPoolExecutor(agents) as pool:
        seconds = [one for of_run in pool.map(play, runs) for one in of_run]
    return 1000 * statistics.median(seconds), len(seconds) / (time.perf_counter() - start)


for name, pair in PAIRS.items():
    (we, _), (they, _) = (measure(*one, agents=1) for one in pair)
    print(f"{name}, one agent: {we:.1f} ms against {they:.1f} ms, {we / they:.2f} of its time")
    (_, we), (_, they) = (measure(*one, agents=16) for one in pair)
    print(f"{name}, 16 agents: {we:.0f}/s against {they:.0f}/s, {we / they:.2f} x", flush=True)

passages, model = stored(index)[0][:600], SentenceTransformer(index.model)
start = time.perf_counter()
Index.create(None, index.model).add(passages)
middle = time.perf_counter()
model.encode([passage.titled_text for passage in passages])
print(f"Indexing: {(time.perf_counter() - middle) / (middle - start):.2f} x bare encode")
