"""A search's time late in a run against early in it, at k=10: in a session and in an agent."""

import statistics
import time
from functools import wraps

from common import index_for, parser
from langchain.agents import create_agent

from iter_plugins import Searcher
from iter_plugins.demo.scripted import ScriptedChatModel
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.langchain import IterRetriever

SEARCHES = 102
arguments = parser(__doc__).parse_args()
index, recorded = index_for(arguments), read_runs(arguments.data / "test.jsonl")
steps = [step for run in recorded for step in run.searches]
steps *= -(-95 // len(steps))
# Each run has the same queries at its start and its end, so that only the history differs.
runs = [
    recorded[n].model_copy(update={"searches": (steps[n * 95 : n * 95 + 95] * 2)[:SEARCHES]})
    for n in range(len(steps) // 95)
]


def timed(function, seconds):
    def call(*values, **named):
        start = time.perf_counter()
        result = function(*values, **named)
        seconds.append(time.perf_counter() - start)
        return result

    return call


def in_a_session(run, seconds):
    with Searcher(index).session(run.question) as session:
        for step in run.searches:
            timed(session.search, seconds)(step.query, reasoning=step.reasoning or "")


def in_an_agent(run, seconds):
    """Our share is the tool's own function, which finds the run and reads its transcript."""
    tool = IterRetriever(index).get_tools()[0]
    tool.func = wraps(tool.func)(timed(tool.func, seconds))
    agent = create_agent(ScriptedChatModel(runs={run.question: run}), [tool])
    agent.invoke({"messages": [run.question]}, {"recursion_limit": 1000})


for play in (in_a_session, in_an_agent):
    early, late = [], []
    for run in runs:
        play(run, seconds := [])
        early += seconds[2:7]
        late += seconds[97:102]
    first, last = 1000 * statistics.median(early), 1000 * statistics.median(late)
    print(
        f"{play.__name__}: search 5 {first:.1f} ms, search 100 {last:.1f} ms, {last / first:.2f} x"
    )
