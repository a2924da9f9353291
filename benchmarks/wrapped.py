"""Evidence recall at k=3 of a store alone and wrapped. `--opensearch` needs `make test-servers`."""

import json

from common import index_for, langchain_faiss, llama_index_store, mean_recall, parser

from iter_plugins import langchain, llama_index
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.evaluation.replay import play

options = parser(__doc__)
options.add_argument("--split", default="test")
options.add_argument("--opensearch", action="store_true")
arguments = options.parse_args()
runs = read_runs(arguments.data / f"{arguments.split}.jsonl")


def compare(name, alone, wrapped):
    before = mean_recall(runs, [[alone(s.query) for s in run.searches] for run in runs])
    after = mean_recall(runs, [play(wrapped, run) for run in runs])
    print(f"{name}: alone {before:.3f}, wrapped {after:.3f}", flush=True)


def compare_langchain(name, retriever):
    wrapped = langchain.IterRetriever.wrap(retriever)
    compare(name, lambda query: [d.id for d in retriever.invoke(query)], wrapped)


if arguments.opensearch:
    from real_servers import opensearch

    with (arguments.data / "corpus.jsonl").open() as lines, opensearch(map(json.loads, lines)) as r:
        compare_langchain("OpenSearch", r)
else:
    index = index_for(arguments)
    compare_langchain("LangChain FAISS", langchain_faiss(index))
    theirs = llama_index_store(index)
    compare(
        "LlamaIndex FAISS",
        lambda query: [node.node_id for node in theirs.retrieve(query)],
        llama_index.IterRetriever.wrap(theirs),
    )
