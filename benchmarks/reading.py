"""Reading and splitting a file of ten times the size, as a multiple of the time. 10 is linear."""

import argparse
import json
import tempfile
import time
import zipfile
from html import escape
from pathlib import Path

import docx
import nbformat
import openpyxl

from iter_plugins import Passage
from iter_plugins.demo.material import passages
from iter_plugins.encoders.loading import load_encoder
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.ingest.files import read_document
from iter_plugins.ingest.splitting import Capacity, Splitter

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("--paragraphs", type=int, default=800, help="In the smaller file.")
size = options.parse_args().paragraphs
encoder, prose = load_encoder(SMALL_MODEL), [p["text"] for p in passages()]


def text(opening, each):
    def write(path, texts):
        path.write_text(opening + "".join(each.format(n=n, text=t) for n, t in enumerate(texts)))

    return write


def word(path, texts):
    document = docx.Document()
    last = document.add_paragraph()
    for one in texts:
        last.insert_paragraph_before(one)
    document.save(path)


def excel(path, texts):
    book = openpyxl.Workbook()
    for row in enumerate(texts):
        book.active.append(row)
    book.save(path)


def notebook(path, texts):
    cells = [nbformat.v4.new_markdown_cell(one) for one in texts]
    path.write_text(json.dumps(nbformat.v4.new_notebook() | {"cells": cells}))


def zipped(name, opening, each, ending, others):
    def write(path, texts):
        with zipfile.ZipFile(path, "w") as file:
            file.writestr(name, opening + "".join(each.format(escape(t)) for t in texts) + ending)
            for other in others.items():
                file.writestr(*other)

    return write


BOOK = {
    "META-INF/container.xml": '<container><rootfile full-path="a.opf"/></container>',
    "a.opf": '<package><item id="a" href="a.xhtml"/><itemref idref="a"/></package>',
}
WRITERS = {
    "paragraphs.html": text("", "<p>{text}</p>"),
    "terms.html": text("<dl>", "<dt id=t{n}>term {n}<dd><p>{text}"),
    "table.html": text("<table><tr><th>Row<th>Text", "<tr><td>{n}<td>{text}"),
    "links.html": text("", "<div><h2>{n}</h2><p>{text} <a href=#{n}>More</a></div>"),
    "sections.md": text("", "## Part {n}\n\n{text}\n\n"),
    "list.md": text("", "- {text}\n"),
    "one line.txt": text("", "{text} "),
    "a.docx": word,
    "a.xlsx": excel,
    "a.xlsm": excel,
    "a.rst": text("", "Part {n}\n==========\n\n{text}\n\n.. note::\n\n   # {n}\n\n"),
    "a.ipynb": notebook,
    "a.eml": text("Subject: All\nContent-Type: text/html\n\n", "<p>{text}</p>\n"),
    "a.epub": zipped("a.xhtml", "<html><body>", "<p>{}</p>", "</body></html>", BOOK),
    "a.odt": zipped("content.xml", "<a><body>", "<p>{}</p>", "</body></a>", {}),
    "a.py": text("class A:\n", '    def f{n}(self):\n        return """{text} """\n\n'),
    "a.go": text("package a\n", "// {text}\nfunc F{n}() int {{\n\treturn {n}\n}}\n\n"),
    "a.sql": text("", "-- {text}\nSELECT {n};\n"),
    "settings.json": text("{", '"{n}": "{text}",\n'),
    "prices.csv": text("sku\tnote\n", "{n}\t{text}\n"),
}
with tempfile.TemporaryDirectory() as folder:
    for name, write in WRITERS.items():
        seconds = []
        for count in (10, size, 10 * size):
            write(path := Path(folder, name), [prose[n % len(prose)] for n in range(count)])
            start = time.process_time()
            document = read_document(path)
            passage = Passage(id=name, text=document.text)
            Splitter(lambda: Capacity.of(encoder)).split(passage, document.marks, document.syntax)
            seconds.append(time.process_time() - start)
        print(f"{name}: {seconds[1]:.2f} s, then {seconds[2] / seconds[1]:.1f} x", flush=True)
