"""`find` against ripgrep over the same text, and a narrow `where` or filter against none."""

import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import psutil
from common import index_for, parser, stored

from iter_plugins import Searcher
from iter_plugins.encoders.base import unit
from iter_plugins.index.opening import open_or_create

PATTERNS = {
    "a rare word": "reopened",
    "a common word": "customer",
    "an alternation": "reopened|rollback|postponed",
    "no literal": r"[a-z]{4}\W\d{4}",
}
QUESTION = "Which customers reopened a bug about slow searches?"

options = parser(__doc__)
options.add_argument("--large", type=Path, required=True, help="Keeps an index of copies.")
options.add_argument("--passages", type=int, default=300_000)
arguments = options.parse_args()
small, folder = index_for(arguments, split=True), tempfile.TemporaryDirectory()


def copies(passages):
    """With a thousand tenants, and a time of its own for each."""
    for n in range(arguments.passages):
        date = datetime(2020, 1, 1) + timedelta(minutes=10 * n)
        fields = {"tenant": f"team-{n % 1000}-x", "date": date.isoformat(), "kind": "a", "n": n}
        yield replace(passages[n % len(passages)], id=f"p{n}", metadata=fields, part=None)


with open_or_create(arguments.large, small.model) as large:
    if not len(large):
        passages, vectors = stored(small)
        vectors = vectors[np.arange(arguments.passages) % len(vectors)]
        vectors += np.random.default_rng(0).standard_normal(vectors.shape, np.float32) / 100
        large.add(copies(passages), vectors=unit(vectors))


def milliseconds(work, *values, **named):
    start = time.perf_counter()
    work(*values, **named)
    return 1000 * (time.perf_counter() - start)


def megabytes():
    processes = [psutil.Process(), *psutil.Process().children()]
    return sum(one.memory_info().rss for one in processes) / 1e6


for index in (small, large):
    text = Path(folder.name, "lines.txt")
    with index.backend.snapshot() as database, text.open("w") as file:
        file.writelines(f"{p.id} {p.title} {p.text}\n" for _, p in database.passages_after(0))
    find = Searcher(index).session(QUESTION).tools(find=True)[2]
    print(f"{len(index):,} passages. The first call takes {milliseconds(find, 'bug'):.0f} ms.")
    for name, pattern in PATTERNS.items():
        command = ["rg", "--ignore-case", "--line-number", pattern, text]
        times = [
            (
                milliseconds(find, pattern),
                milliseconds(subprocess.run, command, capture_output=True),
            )
            for _ in range(11)
        ]
        we, they = map(statistics.median, zip(*times, strict=True))
        total = find(pattern).split(":")[0]
        print(
            f"  {name}, {total}: {we:.1f} ms against {they:.1f} ms, {we / they:.2f} x", flush=True
        )
    before = megabytes()
    print(f"  {find('e').split(':')[0]} add {megabytes() - before:.0f} MB to {before:.0f} MB")

NARROW = {
    "where, a value": lambda n: {"where": f"tenant=team-{n}-x"},
    "where, a glob and a broad value": lambda n: {"where": ["kind=a", f"tenant=*-{n}-*"]},
    "where, two days": lambda n: {"where": [f"date>=2022-{n:02}-10", f"date<=2022-{n:02}-11"]},
    "where, a glob on ids": lambda n: {"where": f"id=p*{n:03}"},
    "filter, a value": lambda n: {"filter": {"tenant": f"team-{n + 20}-x"}},
    "filter, with an exclusion": lambda n: {
        "filter": {"tenant": f"team-{n}-x", "kind": {"$ne": "b"}}
    },
    "filter, a range": lambda n: {"filter": {"n": {"$gte": n * 20_000, "$lt": n * 20_000 + 300}}},
}


def search(n, where=(), filter=None):
    tool = (
        Searcher(large)
        .session(QUESTION, filter=filter)
        .tools(metadata=["tenant", "date", "kind"])[0]
    )
    return milliseconds(tool, f"slow search results in release {n}", where)


search(0)
for name, narrowing in NARROW.items():
    times = [(search(n, **narrowing(n)), search(n)) for n in range(1, 12)]
    we, plain = map(statistics.median, zip(*times, strict=True))
    print(
        f"{name}, each for the first time: {we:.1f} ms against {plain:.1f} ms, {we / plain:.2f} x"
    )
