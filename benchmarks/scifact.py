"""Dense-only nDCG@10 on a BEIR folder: the index must lose nothing against exact search."""

import csv
import json
import math
from collections import defaultdict

from common import index_for, parser

from iter_plugins import Searcher

arguments = parser(__doc__).parse_args()
searcher = Searcher(index_for(arguments), 10, lexical_weight=0, repeats="show")
with (arguments.data / "queries.jsonl").open() as lines:
    queries = {query["_id"]: query["text"] for query in map(json.loads, lines)}
labels = defaultdict(dict)
with (arguments.data / "qrels" / "test.tsv").open() as lines:
    for row in csv.DictReader(lines, delimiter="\t"):
        labels[row["query-id"]][row["corpus-id"]] = int(row["score"])


def dcg(gains):
    return sum(gain / math.log2(rank + 2) for rank, gain in enumerate(gains[:10]))


scores = [
    dcg([gains.get(hit.id, 0) for hit in searcher.search(queries[query]).hits])
    / dcg(sorted(gains.values(), reverse=True))
    for query, gains in labels.items()
]
print(f"nDCG@10 {sum(scores) / len(scores):.4f} on {len(scores)} queries")
