"""Companies' reports in PDF: whether rows come with their years, and hits are in the right file."""

import json
import re
from pathlib import Path
from statistics import fmean

from common import parser

from iter_plugins import Searcher
from iter_plugins.index.opening import open_or_create

ROWS = [
    "Total assets",
    "Total current liabilities",
    "Net income",
    "Cash and cash equivalents",
    "Net cash provided by operating activities",
    "Depreciation and amortization",
]
options = parser(__doc__)
options.add_argument("--model", help="Default: words alone.")
arguments = options.parse_args()
with open_or_create(arguments.index, arguments.model) as index:
    index.add_files(arguments.data / "filings")
searcher = Searcher(index, 5)


def rows_have_years(path, name):
    """For each row that a reply shows, whether the last header above it names a year."""
    find = searcher.session("").tools(find=True)[2]
    header = ""
    for line in find(rf"^{name}.*\d\S* +\W*\d", where=[f"source={path}"]).splitlines():
        if line.lstrip().startswith("|"):
            header = line
        elif re.search(rf"(?i){name}\D*\d[\d,.]+\W+\d", line):
            yield line.startswith("  ") and bool(re.search(r"(?:19|20)\d\d", header))


rows = [held for one in index.ls() for name in ROWS for held in rows_have_years(one["id"], name)]
print(f"{fmean(rows):.1%} of {len(rows):,} rows come with their years")

in_right_file, on_evidence_page = [], []
for line in (arguments.data / "questions.jsonl").read_text().splitlines():
    asked = json.loads(line)
    hits = searcher.session(asked["question"]).search(asked["question"]).hits
    places = [[Path(hit.document_id).stem, hit.metadata["page"]] for hit in hits]
    in_right_file.append(places[0][0] in [name for name, _ in asked["evidence"]])
    on_evidence_page.append(any(place in asked["evidence"] for place in places))
print(f"The first hit is in the right file for {fmean(in_right_file):.2f} of the questions")
print(f"An evidence page is among the best five for {fmean(on_evidence_page):.2f}")
