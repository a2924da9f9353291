"""Documents keep their headings, tables, pages and links on their way into pieces."""

import gzip

import docx
import openpyxl
import pptx
import pytest
from conftest import CORPUS
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_text_splitters import RecursiveCharacterTextSplitter
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from iter_plugins import Passage, Searcher
from iter_plugins.ingest.splitting import Capacity, Splitter, joined

PROSE = [p["text"] for p in CORPUS]
TERMS = "".join(
    f'<dt id="S{n}"><code>setting_{n}</code></dt><dd><p>{PROSE[n]} {PROSE[n + 8]}</p></dd>'
    for n in range(6)
)
PAGE = f"""<title>Settings</title>
<div class="navheader"><a href="a.html">Prev</a> Chapter 20. Settings <a href="b.html">Up</a></div>
<h1>Settings</h1><h2 id="memory">Memory</h2><p>{PROSE[20]} See <a href="../b.html#x">B</a>.</p>
<p><b>All of them</b></p><dl>{TERMS}</dl>
<h2>Locks</h2><pre>if a:
    b()</pre><table><tr><th>Mode<th>Read<th>Write<tr><td>SHARE<td><td>X</table>
<footer><a href="/">Imprint</a></footer>"""


def pieces_of(index, path, **options):
    index.add_files(path, **options)
    return index.show(path.name)


@pytest.mark.parametrize("name", ["page.html", "page.html.gz"])
def test_html_keeps_terms_with_their_bodies_and_drops_navigation(empty_index, tmp_path, name):
    data = PAGE.encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    pieces = pieces_of(empty_index, tmp_path / name)
    for n in range(6):
        [piece] = [piece for piece in pieces if f"setting_{n}" in piece.text]
        assert PROSE[n] in piece.text
        assert piece.metadata["section"] == f"Memory > setting_{n}"
        assert (piece.metadata["anchor"], piece.metadata["source"]) == (f"S{n}", name)
    assert pieces[0].text.endswith("(../b.html#x).")
    assert pieces[0].metadata["links"] == ["../b.html#x"]
    assert "| SHARE |  | X |" in pieces[-1].text
    assert "```\nif a:\n    b()\n```" in pieces[-1].text
    assert not any("Prev" in piece.text or "Imprint" in piece.text for piece in pieces)


def test_a_long_table_repeats_its_header(empty_index, tmp_path):
    rows = "".join(f"| Card {n} | {n} dollars a year |\n" for n in range(80))
    (tmp_path / "a.md").write_text(text := f"## Fees\n\n| Card | Fee |\n|---|---|\n{rows}")
    pieces = pieces_of(empty_index, tmp_path / "a.md")
    assert len(pieces) > 3
    assert all("| Card | Fee |\n|---|---|\n| Card " in piece.text for piece in pieces)
    assert empty_index.get("a.md").text == text


def test_front_matter_is_metadata(empty_index, tmp_path):
    (tmp_path / "a.md").write_text("---\ntitle: On call\nteam: ops\n---\nRing twice.")
    empty_index.add_files(tmp_path / "a.md")
    [hit] = Searcher(empty_index, filter={"team": "ops"}).search("ring").hits
    assert (hit.title, hit.text) == ("On call", "Ring twice.")


def test_a_pdf_gives_pages_and_mends_broken_words(empty_index, tmp_path):
    pages = [["Falcons hover."], ["Trams run."], ["We are con-", "firming the order."]]
    with PdfPages(tmp_path / "a.pdf") as pdf:
        for lines in pages:
            figure = Figure()
            for n, line in enumerate(lines):
                figure.text(0.1, 0.8 - n / 28, line)
            pdf.savefig(figure)
    empty_index.add_files(tmp_path / "a.pdf")
    hit = Searcher(empty_index).search("confirming").hits[0]
    assert (hit.metadata["page"], hit.text) == (3, "We are confirming the order.")


def test_word_powerpoint_and_excel(empty_index, tmp_path):
    word = docx.Document()
    word.add_heading("Leave", 1)
    word.add_paragraph("Ask a week ahead.")
    word.save(tmp_path / "a.docx")
    assert pieces_of(empty_index, tmp_path / "a.docx")[0].text == "# Leave\n\nAsk a week ahead."

    deck = pptx.Presentation()
    for title, body in [("Plan", "Build it."), ("Risks", "Rain.")]:
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = title, body
    deck.save(tmp_path / "a.pptx")
    last = pieces_of(empty_index, tmp_path / "a.pptx")[-1]
    assert (last.text, last.metadata["page"]) == ("## Risks\n\nRain.", 2)

    book = openpyxl.Workbook()
    for row in [["Item", "Note", "Price"], ["Bolt", None, 1.5]]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert "| Bolt |  | 1.5 |" in pieces_of(empty_index, tmp_path / "a.xlsx")[0].text


@pytest.mark.parametrize(
    "options",
    [
        {"section_words": 20},
        {"splitter": lambda text: text.split("\n\n")},
        {"splitter": RecursiveCharacterTextSplitter(chunk_size=150, chunk_overlap=40)},
    ],
)
def test_the_size_and_the_splitter_can_be_chosen(empty_index, options):
    text = "\n\n".join(PROSE[:8])
    empty_index.add([{"id": "a", "text": text}], split=True, **options)
    assert len(empty_index) >= 8
    assert empty_index.get("a").text == text


def test_the_users_metadata_survives_splitting(empty_index):
    theirs = {"document_id": "secret", "section": "mine", "start_index": -1}
    empty_index.add([{"id": "a", "text": "\n\n".join(PROSE), "metadata": theirs}], split=True)
    assert all(piece.metadata == theirs for piece in empty_index.show("a"))
    assert not Searcher(empty_index, filter={"document_id": {"$nin": ["secret"]}}).search("a").hits
    assert empty_index.get("a").metadata == theirs


LINES = ["# A", "### B", "", "", "- item", "| a | b |", "|---|---|", "```", "**Bold**", *PROSE[:3]]


def test_pieces_always_add_up_to_the_document(encoder):
    @settings(derandomize=True, deadline=None, max_examples=150)
    @given(st.lists(st.sampled_from(LINES), min_size=1, max_size=40), st.sampled_from([5, 30]))
    def check(lines, words):
        text = "\n".join(lines)
        pieces = Splitter(lambda: Capacity.of(encoder), words).split(Passage(id="a", text=text))
        assert joined(pieces).text == text

    check()
