"""From a folder or file to the first answers of `search` and `find`, beside pdftotext."""

import argparse
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psutil

from iter_plugins import Index, Searcher
from iter_plugins.encoders.profiles import SMALL_MODEL

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("source", type=Path)
options.add_argument("--split", action="store_true", help="Split records too.")
options.add_argument("--index", type=Path, help="Keep the index in this new folder.")
arguments = options.parse_args()
peak = 0


def watch_memory():
    """Of this process and its helpers together."""
    global peak
    while True:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        try:
            peak = max(peak, sum(process.memory_info().rss for process in family))
        except psutil.Error:
            continue
        time.sleep(0.5)


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def add():
    index.add_files(arguments.source, split=arguments.split or None, encode="later")


def pdftotext():
    for path in sorted(arguments.source.rglob("*.pdf")):
        subprocess.run(["pdftotext", "-layout", path, "-"], capture_output=True, check=False)


with tempfile.TemporaryDirectory() as folder:
    index = Index.create(arguments.index or Path(folder, "kb"), SMALL_MODEL)
    peer = timed(pdftotext)
    threading.Thread(target=watch_memory, daemon=True).start()
    storing = timed(add)
    search, _, find = Searcher(index).session("What was the revenue?").tools(find=True)
    answering = timed(lambda: (search("total revenue"), find("total revenue")))
    total = storing + answering
    print(f"{len(index):,} passages: stored in {storing:.1f} s, answered {answering:.1f} s later")
    if any(arguments.source.rglob("*.pdf")):
        print(f"{total / peer:.2f} times pdftotext's {peer:.1f} s")
    print(f"Peak memory: {peak / 1e6:,.0f} MB")
    again = timed(add)
    print(f"Unchanged: {again:.2f} s, which is 1/{total / again:.0f}")
