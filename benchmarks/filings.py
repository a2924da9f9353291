"""Companies' reports in PDF: whether rows come with their years, and hits are in the right file."""

import json
import re
from pathlib import Path
from statistics import fmean

import pypdfium2
from common import parser

from iter_plugins import Searcher
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.index.opening import open_or_create

ROWS = [
    "Total assets",
    "Total current liabilities",
    "Net income",
    "Cash and cash equivalents",
    "Net cash provided by operating activities",
    "Depreciation and amortization",
]
STATEMENT = re.compile(r"(?i).{0,45}(?:statements? of|balance sheets?)\b[^.\d]{0,70}")
options = parser(__doc__)
options.add_argument("--vectors", action="store_true", help="Wait for them, which takes hours.")
arguments = options.parse_args()
with open_or_create(arguments.index, SMALL_MODEL) as index:
    index.add_files(arguments.data / "filings", encode="now" if arguments.vectors else "later")
searcher = Searcher(index, 5)


def statement_pages(path):
    """The pages that open with a statement's title, as PDFium alone reads them."""
    for number, page in enumerate(pypdfium2.PdfDocument(arguments.data / path), 1):
        opening = page.get_textpage().get_text_range().splitlines()[:5]
        if any(map(STATEMENT.fullmatch, opening)):
            yield number


def rows_have_years(name, *conditions):
    """For each row that a reply shows, whether the last header above it names a year."""
    find = searcher.session("").tools(find=True)[2]
    header = ""
    for line in find(rf"^{name}\D*\d\S* +\W*\d", where=list(conditions)).splitlines():
        if line.lstrip().startswith("|"):
            header = line
        elif re.search(rf"(?i){name}\D*\d[\d,.]+\W+\d\S*(?:\W+\d\S*)*\W*$", line):
            yield line.startswith("  ") and bool(re.search(r"(?:19|20)\d\d", header))


in_statements, in_any_table = [], []
for path in (document["id"] for document in index.ls()):
    pages = list(statement_pages(path))
    for name in ROWS:
        in_any_table += rows_have_years(name, f"source={path}")
        for page in pages:
            in_statements += rows_have_years(name, f"source={path}", f"page={page}")
for kind, rows in ("financial statements", in_statements), ("any table", in_any_table):
    print(f"{fmean(rows):.1%} of {len(rows):,} rows of {kind} come with their years")

in_right_file, on_evidence_page = [], []
for line in (arguments.data / "questions.jsonl").read_text().splitlines():
    asked = json.loads(line)
    hits = searcher.session(asked["question"]).search(asked["question"]).hits
    places = [[Path(hit.document_id).stem, hit.metadata["page"]] for hit in hits]
    in_right_file.append(places[0][0] in [name for name, _ in asked["evidence"]])
    on_evidence_page.append(any(place in asked["evidence"] for place in places))
print(f"The first hit is in the right file for {fmean(in_right_file):.2f} of the questions")
print(f"An evidence page is among the best five for {fmean(on_evidence_page):.2f}")
