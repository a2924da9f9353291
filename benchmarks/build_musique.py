"""Build a replay set from MuSiQue (Trivedi et al., CC BY 4.0).

Its files are linked from github.com/StonyBrookNLP/musique. The corpus is every paragraph of the
chosen questions, and a run's searches are its sub-questions with the earlier answers filled in.
"""

import argparse
import re
from pathlib import Path

from iter_plugins.core.passages import digest
from iter_plugins.system.files import json_lines
from iter_plugins.training.groups import write_lines

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("train", type=Path, help="musique_ans_v1.0_train.jsonl")
options.add_argument("test", type=Path, help="musique_ans_v1.0_dev.jsonl")
options.add_argument("--out", type=Path, required=True)
options.add_argument("--questions", type=int, default=500, help="The most for each split.")
arguments = options.parse_args()
corpus = {}


def run_of(item):
    ids = {}
    for paragraph in item["paragraphs"]:
        title, text = paragraph["title"], paragraph["paragraph_text"]
        ids[paragraph["idx"]] = key = digest(title, text)
        corpus[key] = {"id": key, "title": title, "text": text}
    steps = item["question_decomposition"]
    answers = {f"#{number}": step["answer"] for number, step in enumerate(steps, 1)}
    queries = [re.sub(r"#\d", lambda m: answers.get(m[0], m[0]), s["question"]) for s in steps]
    evidence = [[ids[step["paragraph_support_idx"]]] for step in steps]
    return {
        "id": item["id"],
        "group": evidence[0][0],
        "question": item["question"],
        "answer": item["answer"],
        "searches": [{"query": query.replace(" >> ", " ")} for query in queries],
        "evidence": evidence,
    }


arguments.out.mkdir(parents=True, exist_ok=True)
for split in ("train", "test"):
    items = [item for _, item in json_lines(getattr(arguments, split))]
    # The files are sorted by the number of hops.
    chosen = items[:: max(1, len(items) // arguments.questions)][: arguments.questions]
    write_lines(arguments.out / f"{split}.jsonl", map(run_of, chosen))
write_lines(arguments.out / "corpus.jsonl", corpus.values())
print(f"{len(corpus):,} passages. Next: iter-plugins replay {arguments.out} -k 3")
