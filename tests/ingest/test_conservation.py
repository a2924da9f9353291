"""What a person sees in a file is stored as they see it, or a rule says why not."""

import json
import re
import zipfile
from datetime import datetime
from email.message import EmailMessage

import docx
import openpyxl
import pptx
import pytest
from bs4 import BeautifulSoup
from conftest import CORPUS, ids
from docx.oxml import parse_xml
from pdfs import pdf
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from iter_plugins import IterError, Searcher
from iter_plugins.ingest.files import read_document

PROSE = [p["text"] for p in CORPUS]


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        path = tmp_path / name
        if hasattr(content, "save"):
            content.save(path)
        elif isinstance(content, dict):
            with zipfile.ZipFile(path, "w") as file:
                for part in content.items():
                    file.writestr(*part)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_document(path)

    return read


def words(text):
    return set(re.findall(r"[^\W_]+", text))


def rules(document):
    return " ".join(one.rule for one in document.left_out)


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("10<sup>6</sup> litres", "10^6 litres"),
        ("$40<sup>1</sup> on the 3<sup>rd</sup>", "$40^1 on the 3rd"),
        ("<h2><button>Can I cancel?</button></h2><p>Yes.", "## Can I cancel?"),
        ("<details><summary>Can I pause?</summary>No.</details>", "Can I pause?"),
        ("<form><label>Plan<select><option>A<option selected>B</select></form>", "A, B (selected)"),
        ("<math><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", "1/2"),
        ("<ol start=7><li>Seventh</ol>", "7. Seventh"),
        ("<footer>Prices rise by 4% in May.</footer><main>Text</main>", "Prices rise by 4%"),
        ("<table><tr><th>R<th>Q<tr><td rowspan=2>North<td>1<tr><td>2</table>", "| North | 2 |"),
    ],
)
def test_html(read, markup, expected):
    assert expected in read("a.html", f"<p>Start</p>{markup}").text


@pytest.mark.parametrize("tag", ["div", "font", "blockquote"])
def test_html_whose_tags_are_never_closed(read, tag):
    markup = "".join(f"<{tag}>line{n} " for n in range(3_000))
    assert words(read("a.html", markup).text) == words(
        BeautifulSoup(markup, "html.parser").get_text()
    )


def test_xhtml_and_navigation(read):
    page = '<html><head><script src="x.js"/></head><body><nav><a href="/">Home</a></nav>Text</body>'
    document = read("a.xhtml", page)
    assert (document.text, rules(document)) == ("Text", "navigation")


def test_a_pdf_keeps_numbers_that_head_its_pages(read):
    pages = [
        [f"Invoice {1041 + n}", "Harbour dues", f"Total {n}0", f"Page {n + 1}"] for n in range(5)
    ]
    document = read("a.pdf", pdf(*pages))
    assert all(line in document.text for page in pages for line in page[:3])
    assert [one.text for one in document.left_out] == [page[3] for page in pages]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["See flight KLM-", "4312 today"], "KLM-4312"),
        (["It is well-", "known here"], "well-known"),
        (["It is com-", "pletely new"], "completely"),
        (["It holds 10) Tj /F 7 Tf 4 Ts (6) Tj /F 11 Tf 0 Ts ( litres"], "10^6 litres"),
    ],
)
def test_a_pdf_joins_only_what_belongs_together(read, lines, expected):
    assert expected in read("a.pdf", pdf(lines)).text.replace("\n", " ")


def test_a_pdf_in_arabic_with_a_ligature(read):
    names = "<41> <0645> <42> <06440627> <43> <0633>"
    assert read("a.pdf", pdf(["ABC"], names=names)).text == "\u0633\u0644\u0627\u0645"


def book_of(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [
        (5, '0"%"', "5%"),
        (5, r"0\%", "5%"),
        (0.055, "0.0%", "5.5%"),
        (501, "00000", "00501"),
        (1234.5, "[$€-407]#,##0.00", "€1,234.50"),
        (-12, "0;(0)", "(12)"),
        (-12, "0;[Red]0", "-12"),
        (2_500_000, '0.0,,"M"', "2.5M"),
        (5551234, "000-0000", "555-1234"),
        (4, r"\1\.0#", "1.04"),
        (0.1 + 0.2, "General", "0.3"),
        (datetime(2031, 2, 1), "dd/mm/yyyy", "2031-02-01"),
    ],
)
def test_a_cell_is_stored_as_it_is_shown(read, value, code, expected):
    book = book_of(["Item", "Value"], ["Fee", value])
    book.active["B2"].number_format = code
    assert f"| Fee | {expected} |" in read("a.xlsx", book).text


@pytest.mark.parametrize("name", ["a.xlsx", "a.xlsm"])
def test_a_sheet_with_two_tables_a_merged_cell_a_formula_and_a_hidden_sheet(read, name):
    header = ["Region", "Quarter", "Sales"]
    book = book_of(
        *(["Sales in 2031"], header, ["North", "Q1", 10], [None, "Q2", 20], [7, 7, 7], []),
        *(["Sales in 2030"], header, ["South", "Q1", "=C3*2"]),
    )
    book.active.merge_cells("A3:A4")
    book.active.merge_cells("A1:C1")
    hidden = book.create_sheet("Old")
    hidden["A1"], hidden.sheet_state = "Stale", "hidden"
    document = read(name, book)
    _, first, second = document.text.split("### ")
    assert first.startswith("Sales in 2031")
    assert "| North | Q2 | 20 |\n| 7 | 7 | 7 |" in first
    assert second.startswith("Sales in 2030")
    assert "| South | Q1 | =C3*2 |" in second
    assert "Stale" not in document.text
    assert re.search("never calculated.*hidden sheet 'Old'", rules(document))


def test_word(read):
    spaces = (
        'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
        'xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math" '
        'xmlns:v="urn:schemas-microsoft-com:vml"'
    )
    file = docx.Document()
    file.sections[0].header.paragraphs[0].text = "DRAFT, superseded"
    for text in ("Mix", "Bake", "A remark between.", "Serve"):
        last = file.add_paragraph(text, None if " " in text else "List Number")
    file.add_comment(last.runs, "Too late?", author="Reviewer")
    power = "<m:sSup><m:e><m:t>r</m:t></m:e><m:sup><m:t>2</m:t></m:sup></m:sSup>"
    box = "<w:txbxContent><w:p><w:r><w:t>Boxed 77</w:t></w:r></w:p></w:txbxContent>"
    file.add_paragraph("Area: ")._p.append(parse_xml(f"<m:oMath {spaces}>{power}</m:oMath>"))
    file.add_paragraph("Beside")._p.append(
        parse_xml(
            f"<w:r {spaces}><w:pict><v:shape><v:textbox>{box}</v:textbox></v:shape></w:pict></w:r>"
        )
    )
    text = read("a.docx", file).text
    for expected in ("DRAFT, superseded", "3. Serve", "Reviewer: Too late?", "r^2", "Boxed 77"):
        assert text.count(expected) == 1, expected


def test_slides_with_a_chart_and_a_hidden_one(read):
    deck, figures = pptx.Presentation(), CategoryChartData()
    figures.categories = ["East", "West"]
    figures.add_series("Orders", (19.5, 21))
    shown, hidden = (deck.slides.add_slide(deck.slide_layouts[5]) for _ in range(2))
    shown.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 0, 100, 100, figures)
    hidden.shapes.title.text = "Backup"
    hidden._element.set("show", "0")
    document = read("a.pptx", deck)
    assert document.text == "|  | Orders |\n| --- | --- |\n| East | 19.5 |\n| West | 21 |"
    assert document.left_out == [("the hidden slide 2", "Backup")]


def test_opendocument(read):
    styles = (
        '<style name="up"><text-properties text-position="super 58%"/></style><list-style name="L">'
        '<list-level-style-number level="1" num-format="a" num-suffix=")"/></list-style>'
        "<master-page><header><p>DRAFT</p></header></master-page>"
    )
    body = (
        '<h outline-level="1">Tanks</h><tracked-changes><p>Deleted</p></tracked-changes>'
        '<list style-name="L"><list-item><p>Fill</p></list-item></list>'
        '<p>10<span style-name="up">6</span><s/>l'
        "<note><note-body><p>At 4 °C</p></note-body></note></p>"
        '<list style-name="L" continue-numbering="true"><list-item><p>Seal</p></list-item></list>'
        '<p><frame><object href="./Object 1"/></frame></p>'
    )
    parts = {"content.xml": f"<a><body>{body}</body></a>", "styles.xml": f"<a>{styles}</a>"}
    parts["Object 1/content.xml"] = "<math><msup><mi>x</mi><mn>2</mn></msup></math>"
    assert read("a.odt", parts).text.split("\n\n") == [
        *("DRAFT", "# Tanks", "a) Fill", "10^6 l (Note: At 4 °C)", "b) Seal", "x^2")
    ]


def test_a_book_is_read_in_the_order_of_its_spine(read):
    items = '<item id="a" href="a%20b.xhtml"/><item id="z" href="z.xhtml"/>'
    spine = '<itemref idref="z"/><itemref idref="a"/>'
    parts = {
        "META-INF/container.xml": '<container><rootfile full-path="b/a.opf"/></container>',
        "b/a.opf": f"<package><title>Tides</title>{items}{spine}</package>",
        "b/z.xhtml": "<html><head><title/></head><body><h1>Ebb</h1>Café</body></html>",
        "b/a b.xhtml": "<html><body><h1>Flow</h1></body></html>",
    }
    document = read("a.epub", parts)
    assert (document.title, document.text) == ("Tides", "# Ebb\n\nCafé\n\n# Flow")


def test_mail(read):
    message = EmailMessage()
    message["Subject"], message["From"] = "Größe", "a@example.org"
    message["Date"] = "Mon, 03 Feb 2031 10:00:00 +0100"
    message.set_content("It costs 5 £.", charset="iso-8859-1")
    message.add_attachment("Row 7", filename="a.txt")
    message.add_attachment(bytes(3_000), "image", "png", filename="scan.png")
    document = read("a.eml", bytes(message))
    assert (document.title, document.metadata["date"]) == ("Größe", "2031-02-03T10:00:00+01:00")
    assert document.text.endswith(
        "It costs 5 £.\n\n\nAttachment: a.txt\n\nRow 7\n\n\nAttachment: scan.png"
    )
    assert rules(document) == "the attachment 'scan.png'"


def test_a_notebook(read):
    outputs = [
        {"output_type": "stream", "name": "stdout", "text": ["loss 0.25\n"]},
        {"output_type": "display_data", "metadata": {}, "data": {"image/png": "A" * 900}},
    ]
    cells = [
        {"cell_type": "markdown", "metadata": {}, "source": ["# Run"]},
        {"cell_type": "code", "metadata": {}, "source": ["# fit\n", "  go()"], "outputs": outputs},
    ]
    file = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}
    document = read("a.ipynb", json.dumps(file))
    assert document.text == "# Run\n\n```\n# fit\n  go()\n```\n\n```\nloss 0.25\n```"
    assert rules(document) == "an image in an output"


@pytest.mark.parametrize("kind", ["pdf", "docx", "pptx", "xlsm", "odt", "epub", "ipynb"])
def test_a_damaged_file_is_named(read, kind):
    with pytest.raises(IterError, match=f"a.{kind} is not a readable"):
        read(f"a.{kind}", "PK nothing")


def test_markdown(empty_index, tmp_path):
    keywords, image = " ".join(f"tag{n}" for n in range(900)), "iVBORw0K" * 1_900
    (path := tmp_path / "a.md").write_text(
        f"---\nteam: ops\nabout: {keywords}\n---\n## Pemba\n\n{PROSE[0]}\n\n## Zanzibar\n\n"
        f"## Mafia\n\n{PROSE[1]}\n\n[i]: <data:image/png;base64,{image}>\n"
    )
    changes, pieces = empty_index.add_files(path), empty_index.show("a.md")
    assert "embedded data" in changes.left_out[0].cause
    assert not any("iVBOR" in piece.text or "about" in piece.metadata for piece in pieces)
    assert pieces[-1].metadata["team"] == "ops"
    assert words(keywords) <= words(empty_index.get("a.md").text)
    lines = path.read_text().split("\n")
    assert all(piece.text.split("\n")[0] in lines[piece.metadata["line"] - 1] for piece in pieces)
    search, _ = Searcher(empty_index).session("").tools()
    assert "No passage holds" not in search("Zanzibar")


def test_the_exact_release_comes_first_however_long_it_is(empty_index):
    versions = ["3.1.2", "3.2.1", "2.1.3", "1.3.2"]
    texts = [
        f"Release {one} fixes a fault." + " ".join(PROSE[:6]) * (not n)
        for n, one in enumerate(versions)
    ]
    empty_index.add([{"id": one, "text": text} for one, text in zip(versions, texts, strict=True)])
    assert ids(Searcher(empty_index).search("release 3.1.2").hits)[0] == "3.1.2"
