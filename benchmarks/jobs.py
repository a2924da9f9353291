"""Search functions and sub-agents: `remember` beside `wrap`, and a job beside separate runs."""

import operator
from typing import Annotated, TypedDict

import bm25s
from common import index_for, mean_recall, parser
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.graph import END, START, StateGraph

from iter_plugins import Searcher
from iter_plugins.evaluation.metrics import evidence_recall, mean_by_group
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.evaluation.replay import play
from iter_plugins.ingest.files import read_records
from iter_plugins.langchain import IterRetriever, remember, research

SUB_AGENTS = 3
options = parser(__doc__)
options.add_argument("--split", default="test")
arguments = options.parse_args()
runs = read_runs(arguments.data / f"{arguments.split}.jsonl")
passages = [record.passage for record in read_records([arguments.data / "corpus.jsonl"])]
engine = bm25s.BM25()
engine.index(
    bm25s.tokenize([p.titled_text for p in passages], show_progress=False), show_progress=False
)


def bm25(query, k=3):
    terms = bm25s.tokenize(query, show_progress=False)
    [best], _ = engine.retrieve(terms, k=min(k, len(passages)), show_progress=False)
    return [
        {"id": passages[at].id, "title": passages[at].title, "text": passages[at].text}
        for at in best
    ]


class State(TypedDict):
    question: str
    found: Annotated[list, operator.add]


def in_a_graph(search, question, queries):
    """The ids of each query's results, where one node makes one search after another."""

    def node(state):
        return {"found": [search(queries[len(state["found"])])]}

    graph = StateGraph(State).add_node(node).add_edge(START, "node")
    graph.add_conditional_edges(
        "node", lambda s: END if len(s["found"]) == len(queries) else "node"
    )
    return graph.compile().invoke({"question": question}, {"recursion_limit": 1_000})["found"]


def queries_of(run):
    return [step.query for step in run.searches]


def compare_remember(metered):
    remembered = remember(bm25, metered=metered)
    wrapped = Searcher.wrap(bm25, metered=metered)

    def search(query):
        return [result["id"] for result in remembered(query)]

    in_nodes = [in_a_graph(search, run.question, queries_of(run)) for run in runs]
    in_sessions = [play(wrapped, run) for run in runs]
    print(
        f"BM25 at k=3, metered={metered}: remember in a node {mean_recall(runs, in_nodes):.3f}, "
        f"wrap in a session {mean_recall(runs, in_sessions):.3f}",
        flush=True,
    )


def with_sub_agents(retriever, question, shares, is_one_job):
    """For each sub-agent, the ids of each of its searches. They run in parallel threads."""

    def search(query):
        return [document.id for document in retriever.invoke(query)]

    @tool
    def sub_agent(queries: list[str]) -> list:
        """Research."""
        if is_one_job:
            return in_a_graph(search, question, queries)
        with research(question):
            return in_a_graph(search, question, queries)

    supervisor = RunnableLambda(lambda _: sub_agent.batch([{"queries": one} for one in shares]))
    return supervisor.invoke({"question": question})


def all_ids(found):
    return [name for searches in found for hits in searches for name in hits]


def compare_jobs(retriever):
    gains, recalls, lost_first_hits = [], [], 0
    for run in runs:
        shares = [queries_of(run)[n::SUB_AGENTS] for n in range(SUB_AGENTS)]
        shares = list(filter(None, shares))
        apart = with_sub_agents(retriever, run.question, shares, is_one_job=False)
        together = with_sub_agents(retriever, run.question, shares, is_one_job=True)
        recalls.append(evidence_recall(run.evidence, all_ids(together)))
        gains.append(recalls[-1] - evidence_recall(run.evidence, all_ids(apart)))
        for alone, in_job in zip(apart, together, strict=True):
            lost_first_hits += len({hits[0] for hits in alone} - set(all_ids([in_job])))
    groups = [run.group for run in runs]
    print(
        f"Dealt out at k=5: recall {mean_by_group(recalls, groups):.3f}, gain over separate "
        f"histories {mean_by_group(gains, groups):+.3f}, {lost_first_hits} first hits lost",
        flush=True,
    )
    for name, is_one_job in (("separate histories", False), ("one job", True)):
        distinct, total = 0, 0
        for run in runs:
            shares = [queries_of(run)[:1]] * SUB_AGENTS
            found = all_ids(with_sub_agents(retriever, run.question, shares, is_one_job))
            distinct += len(set(found))
            total += len(found)
        print(f"Three that ask alike, {name}: {distinct / total:.0%} distinct")


alone = [[[result["id"] for result in bm25(query)] for query in queries_of(run)] for run in runs]
print(f"BM25 at k=3, alone: {mean_recall(runs, alone):.3f}")
compare_remember(metered=True)
compare_remember(metered=False)
compare_jobs(IterRetriever(index_for(arguments), 5))
