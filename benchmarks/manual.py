"""Structure and exact words on PostgreSQL's manual (Debian's postgresql-doc-15, its html/)."""

import re

from common import parser

from iter_plugins import Searcher
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.history.guessing import blocks_in
from iter_plugins.index.opening import open_or_create

PAGES = "runtime-config* explicit-locking* transaction-iso* mvcc* errcodes* wal* indexes* ddl* "
PAGES += "routine-* backup* auth-* datatype-* queries*"
QUESTION = "How does serializable isolation detect conflicts between concurrent transactions?"
arguments = parser(__doc__).parse_args()
files = sorted({path for pattern in PAGES.split() for path in arguments.data.glob(pattern)})
with open_or_create(arguments.index, SMALL_MODEL) as index:
    index.add_files(*files)
with index.backend.snapshot() as store:
    passages = [passage for _, passage in store.passages_after(0)]
bare = [p.id for p in passages if p.text.splitlines()[-1].startswith("#")]
bars = [p.id for p in passages if re.search(r"\[(Prev|Home)\]", p.text)]
print(f"{len(files)} pages, {len(passages)} passages")
print(f"Ending on a heading or term: {bare}. With the navigation bar: {bars}")

settings = {
    name: path.name
    for path in arguments.data.glob("runtime-config-*.html")
    for name in re.findall(
        r'<dt id="GUC-[^>]*><span class="term"><code class="varname">(\w+)<', path.read_text()
    )
}
searcher = Searcher(index, 5)
for label, question in [("alone", ""), ("within an unrelated run", QUESTION)]:
    missed = []
    for name, page in settings.items():
        first = searcher.session(question).search(name).hits[0]
        own = first.metadata.get("section", "").rpartition(" > ")[2]
        if first.document_id != page or not re.search(rf"\b{name} \(", own):
            missed.append(name)
    share = 1 - len(missed) / len(settings)
    print(
        f"First hit is the setting's description, {label}: {share:.3f} of {len(settings)}", missed
    )

shown = []
for name in settings:
    text = (session := searcher.session("")).tools()[0](name)
    if name in session.trajectory.searches[0].hits[0].text:
        shown.append(name in blocks_in(text)[0][2])
print(f"The first hit's snippet shows the setting: {sum(shown) / len(shown):.3f} of {len(shown)}")
