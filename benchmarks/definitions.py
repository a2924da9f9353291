"""Searching a repository for a definition's bare name: is the first hit where it is defined?

Python's own parser and a pattern for Go say where the definitions are.
"""

import argparse
import ast
import random
import re
from collections import defaultdict
from pathlib import Path

from iter_plugins import Index, Searcher
from iter_plugins.encoders.profiles import SMALL_MODEL

GO = re.compile(r"(?:func (?:\([^)]*\) )?|type )(\w+)")


def definitions(path):
    if path.suffix == ".go":
        lines = enumerate(path.read_text().split("\n"), 1)
        return [(found[1], number) for number, line in lines if (found := GO.match(line))]
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    found, waiting = [], [ast.parse(path.read_bytes())]
    while waiting:
        node = waiting.pop()
        found += [(node.name, node.lineno)] if isinstance(node, kinds) else []
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        waiting += [] if is_function else ast.iter_child_nodes(node)  # inner ones are local
    return found


options = argparse.ArgumentParser(description=__doc__)
options.add_argument("repository", type=Path)
options.add_argument("--count", type=int, default=200)
options.add_argument("--index", type=Path, help="A folder in which to keep the index.")
arguments = options.parse_args()
root, kept = arguments.repository.resolve(), arguments.index
index = Index.open(kept) if kept and kept.exists() else Index.create(kept, SMALL_MODEL)
index.add_files(root, code=True, prune=True)
places, right = defaultdict(set), []
for document in index.ls():
    if (path := Path(document["file"])).suffix in (".py", ".go"):
        for name, line in definitions(path):
            places[name].add((document["id"], line))
    for piece in index.show(document["id"]):
        if "line" in piece.metadata and not piece.is_markdown:
            line = path.read_text("utf-8-sig").split("\n")[piece.metadata["line"] - 1]
            own = piece.text[piece.part.repeated :].split("\n")[0]
            right.append(own.replace("...", "").strip()[:20] in line)
names, searcher = random.Random(0).sample(sorted(places), arguments.count), Searcher(index, 1)
missed = []
for name in names:
    [hit] = searcher.search(name).hits
    first = hit.metadata.get("line", 0)
    lines = range(first, first + hit.text.count("\n") + 1)
    missed += [name] * places[name].isdisjoint((hit.document_id, line) for line in lines)
print("Missed:", *missed)
print(
    f"First hit is the definition: {1 - len(missed) / len(names):.1%} of {len(names)}. "
    f"Pieces with the right line: {sum(right) / len(right):.1%} of {len(right):,}."
)
