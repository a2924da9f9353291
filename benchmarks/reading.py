"""Reading and splitting a file of ten times the size, as a multiple of the time. 10 is linear."""

import argparse
import tempfile
import time
from pathlib import Path

import docx
import openpyxl

from iter_plugins.demo.material import passages
from iter_plugins.encoders.loading import load_encoder
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.ingest.files import read_records
from iter_plugins.ingest.splitting import Splitter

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
}
with tempfile.TemporaryDirectory() as folder:
    for name, write in WRITERS.items():
        seconds = []
        for count in (10, size, 10 * size):
            write(path := Path(folder, name), [prose[n % len(prose)] for n in range(count)])
            start = time.process_time()
            for record in read_records([path]):
                Splitter(lambda: encoder).split(record.passage, record.marks)
            seconds.append(time.process_time() - start)
        print(f"{name}: {seconds[1]:.2f} s, then {seconds[2] / seconds[1]:.1f} x", flush=True)
