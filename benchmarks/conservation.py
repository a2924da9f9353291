"""How many of the words and numbers that an independent reader shows are in what we store.

It needs pdftotext, LibreOffice and pandoc, as far as the folder has their kinds of file.
"""

import argparse
import email.policy
import re
import subprocess
import tempfile
import unicodedata
import warnings
from collections import Counter
from pathlib import Path

from bs4 import BeautifulSoup

from iter_plugins import IterError
from iter_plugins.ingest.files import read_document


def output(*command):
    return subprocess.run(command, capture_output=True, check=True).stdout.decode(errors="replace")


def pdftotext(path):
    return output("pdftotext", path, "-")


def converted(path, kind):
    with tempfile.TemporaryDirectory() as folder:
        output("soffice", "--headless", "--convert-to", kind, "--outdir", folder, path)
        made = sorted(Path(folder).iterdir())
        return "\n".join(pdftotext(one) if kind == "pdf" else one.read_text() for one in made)


def printed(path):
    return converted(path, "pdf")


def as_cells_are_shown(path):
    return converted(
        path, "csv:Text - txt - csv (StarCalc):9,34,76,1,,0,false,true,true,false,false,-1"
    )


def pandoc(path):
    return visible(output("pandoc", path, "--to", "html", "--quiet"))


def visible(markup):
    with warnings.catch_warnings(action="ignore"):  # that XHTML is XML
        page = BeautifulSoup(markup, "lxml")
    for unseen in page.select("head, script, style, template, annotation, [hidden]"):
        unseen.decompose()
    for block in page.select(":not(a, b, i, u, s, em, strong, span, font, code, small, mark, ins)"):
        block.insert_before(" ")
        block.insert_after(" ")
    return page.get_text()


def mail(path):
    message = email.message_from_bytes(path.read_bytes(), policy=email.policy.default)
    body = message.get_body(("html", "plain"))
    text = body.get_content() if body else ""
    is_html = body and body.get_content_subtype() == "html"
    return f"{message['subject'] or ''}\n{visible(text) if is_html else text}"


READERS = {
    ".pdf": pdftotext,
    **dict.fromkeys([".docx", ".pptx", ".odt"], printed),
    **dict.fromkeys([".xlsx", ".xlsm"], as_cells_are_shown),
    **dict.fromkeys([".epub", ".ipynb", ".rst"], pandoc),
    **dict.fromkeys([".html", ".xhtml"], lambda path: visible(path.read_bytes())),
    ".eml": mail,
}


def tokens(text):
    """Words, and numbers with their inner marks. Scripts without spaces go by the character."""
    text = unicodedata.normalize(
        "NFKC", re.sub(r"[\xad\u200b-\u200f\u202a-\u202e]|\*\*|\\", "", text)
    )
    spaceless = "\u0e00-\u0e7f\u2e80-\u9fff"
    return Counter(
        re.findall(rf"\d+(?:[.,]\d+)*|[{spaceless}]|[^\W\d_{spaceless}]+", text.casefold())
    )


def compare(path, shown):
    """For words and for numbers: all, those that we have nowhere, and those we have too seldom."""
    document = read_document(path)
    ours = tokens(
        "\n".join([document.title, document.text, *(one.text for one in document.left_out)])
    )
    theirs = tokens(shown)
    for is_number in (False, True):
        wanted = Counter({one: n for one, n in theirs.items() if one[0].isdigit() == is_number})
        yield (
            wanted,
            Counter({one: n for one, n in wanted.items() if one not in ours}),
            wanted - ours,
        )


options = argparse.ArgumentParser(description=__doc__)
options.add_argument("folder", type=Path)
options.add_argument("--worst", type=int, default=5, help="How many files to list.")
options.add_argument("--cache", type=Path, help="A folder for the independent readers' text.")
arguments = options.parse_args()
totals, losses = {}, []
for path in sorted(one for one in arguments.folder.rglob("*") if one.suffix.lower() in READERS):
    kept = arguments.cache and arguments.cache / f"{path.name}.txt"
    try:
        shown = kept.read_text() if kept and kept.exists() else READERS[path.suffix.lower()](path)
        if kept:
            kept.write_text(shown)
        words, numbers = compare(path, shown)
    except (IterError, subprocess.CalledProcessError, LookupError) as error:
        print(f"Not compared: {error}")
        continue
    counts = Counter(dict(enumerate([*(one.total() for one in (*words, *numbers)), 1])))
    for kind in (path.suffix.lower(), "all"):
        totals.setdefault(kind, Counter()).update(counts)
    lost = words[1] + numbers[1]
    losses.append((lost.total() / (counts[0] + counts[3] + 50), path.name, lost))
for _, name, lost in sorted(losses, key=lambda one: -one[0])[: arguments.worst]:
    print(f"{name} lacks {lost.total()}: {' '.join(one for one, _ in lost.most_common(25))}")
for kind, counts in sorted(totals.items()):
    shares = [
        f"{1 - counts[at + 1] / max(counts[at], 1):.2%} of {counts[at]:,} {name} "
        f"({1 - counts[at + 2] / max(counts[at], 1):.2%} as often as shown)"
        for name, at in (("words", 0), ("numbers", 3))
    ]
    print(f"{kind}, {counts[6]} files: {', '.join(shares)}")
