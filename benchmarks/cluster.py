"""An index on OpenSearch beside one in a folder: speed, recall, and the loss of a node."""

import argparse
import random
import re
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from common import mean_recall
from real_servers import address_on, cluster

from iter_plugins import Index, IterError, Searcher
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.evaluation.replay import hits_of
from iter_plugins.ingest.files import read_records

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("job", choices=["speed", "faults"], help="On one node, or on three.")
options.add_argument("data", type=Path, help="A folder with corpus.jsonl, and test.jsonl.")
arguments = options.parse_args()
corpus = arguments.data / "corpus.jsonl"


def seconds(work, *values, **named):
    start = time.perf_counter()
    work(*values, **named)
    return time.perf_counter() - start


def speed(node, folder):
    """The titles of random passages are the queries, and their longest words the patterns."""
    for place in (folder, address_on([node], "kb")):
        index = Index.create(place, None)
        rate = 1 / seconds(index.add_files, corpus, split=True) * len(index)
        if place == folder:
            chosen = random.Random(0).choices(index.backend.listing(None), k=100)
        times = {"search": [], "get_document": [], "find": []}
        refused = 0
        for passage in chosen:
            search, get_document, find = Searcher(index).session(passage.title).tools(find=True)
            word = max(re.findall(r"\w+", passage.title), key=len, default="none")
            times["search"].append(seconds(search, passage.title))
            times["get_document"].append(seconds(get_document, passage.id))
            start = time.perf_counter()
            if "would have to be read" in find(word):
                refused += 1
            times["find"].append(time.perf_counter() - start)
        medians = ", ".join(f"{name} {1000 * median(own):.0f} ms" for name, own in times.items())
        print(f"{place}: {rate:,.0f} passages a second, {index.backend.size() / 1e6:,.0f} MB")
        print(f"    {medians}; {refused} patterns were too broad", flush=True)
    words = (" ".join(map(str, index.backend.analyzer.terms(one.title))) for one in chosen)
    bodies = [{"query": {"match": {"words": own}}} for own in words]
    bare = median(seconds(node.client.search, index="kb", body=body) for body in bodies)
    print(f"A bare query for the best ten: {1000 * bare:.0f} ms")


def results_of(index, run):
    return [[hit.id for hit in hits] for hits in hits_of(Searcher(index, 3), run)]


def import_with_a_kill(index, node, passages):
    """Returns the ids whose writes were acknowledged."""
    acknowledged = []
    batches = [passages[start : start + 500] for start in range(0, len(passages), 500)]
    killing = threading.Timer(0.2, node.kill)
    for number, batch in enumerate(batches):
        if number == len(batches) // 2:
            killing.start()
        index.add(batch, split=False)
        acknowledged += [passage.id for passage in batch]
    killing.join()
    return acknowledged


def holder_of_the_state(nodes):
    """The node whose loss hurts most."""
    shards = nodes[0].client.cat.shards(index="kb.state", format="json")
    return nodes[int(next(shard["node"] for shard in shards if shard["prirep"] == "p")[-1])]


def faults(nodes, folder):
    passages = [record.passage for record in read_records([corpus])]
    runs = read_runs(arguments.data / "test.jsonl")
    local = Index.create(folder, None)
    local.add(passages, split=False)
    index = Index.create(address_on(nodes, "kb?shards=3&replicas=1"), None)
    nodes[0].wait_for(3)
    victim = holder_of_the_state(nodes)
    acknowledged = import_with_a_kill(index, victim, passages)
    stored = Counter(passage.id for passage in index.backend.listing(None))
    lost = sum(stored[name] != 1 for name in acknowledged)
    print(f"A node killed in an import: {lost} of {len(acknowledged):,} writes lost or doubled")
    victim.start()
    victim.wait_for(3)

    usual = [results_of(index, run) for run in runs]
    in_folder = mean_recall(runs, [results_of(local, run) for run in runs])
    print(f"Recall {mean_recall(runs, usual):.3f}, and {in_folder:.3f} in a folder", flush=True)

    def outcome(run, expected):
        try:
            return "same" if results_of(index, run) == expected else "different"
        except IterError:
            return "raised"

    with ThreadPoolExecutor(16) as agents:
        outcomes = agents.map(outcome, runs[:160], usual)
        time.sleep(1)
        holder_of_the_state(nodes).kill()
        print(f"A node killed under 16 agents: {dict(Counter(outcomes))}")


with tempfile.TemporaryDirectory() as scratch:
    if arguments.job == "speed":
        with cluster(1, "4g") as [only]:
            speed(only, Path(scratch, "kb"))
    else:
        with cluster(3) as three:
            faults(three, Path(scratch, "kb"))
