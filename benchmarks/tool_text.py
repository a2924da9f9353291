"""The search tool at k=5: its snippets, and the time for its text."""

import statistics
import time

from common import index_for, parser

from iter_plugins import Searcher
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.history.guessing import blocks_in
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.search import SEARCH
from iter_plugins.tools.toolset import Toolset

options = parser(__doc__)
options.add_argument("--split", default="test")
arguments = options.parse_args()
searcher = Searcher(index_for(arguments), 5)
own = read_runs(arguments.data / f"{arguments.split}.jsonl")


def searches(run, tools):
    with searcher.session(run.question) as session:
        for step in run.searches:
            given = (SEARCH, session.next_call(step.reasoning or ""), {"query": step.query}, 5)
            start, ranking = time.perf_counter(), len(ranking_seconds)
            result = run_blocking(tools.run(*given, blocking=True))
            yield result, time.perf_counter() - start - sum(ranking_seconds[ranking:])


async def timed_rank(*values, **named):
    start = time.perf_counter()
    result = await rank(*values, **named)
    ranking_seconds.append(time.perf_counter() - start)
    return result


rank, ranking_seconds, Pipeline.rank = Pipeline.rank, [], timed_rank
seconds, shown = {"snippets": [], "paper": []}, {}
for run in own:
    answer = run.answer.lower()
    for interface in ("snippets", "paper"):
        for result, elapsed in searches(run, Toolset(searcher.pipeline, interface=interface)):
            seconds[interface].append(elapsed)
            blocks = {hit.id: text.lower() for hit, _, text in blocks_in(result.text)}
            for hit in result.hits:
                if answer not in ("", "yes", "no") and answer in hit.text.lower():
                    shown.setdefault(interface, []).append(answer in blocks[hit.id])
for interface, verdicts in shown.items():
    print(f"{interface}: {statistics.fmean(verdicts):.3f} of the hits with the answer show it")
print(f"Making the text takes {1000 * statistics.median(seconds['snippets']):.2f} ms")
