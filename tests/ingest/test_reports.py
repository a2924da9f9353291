"""Reports as they really come: true labels, rows with their headers, and the right file."""

import io
from email.message import EmailMessage
from itertools import pairwise

import docx
import pypdfium2
import pytest
from conftest import ids
from pdfs import At, cells, pdf

from iter_plugins import Index, Searcher
from iter_plugins.ingest.numbers import shown
from iter_plugins.text.file_names import FileNames

PROSE = "The harbour was busy in the spring, and the ferries ran on time for most of the year."
YEARS = "2031 2030"


def balance(rows=3):
    return [
        At("Balance sheet", is_bold=True),
        "",
        "The harbour owns and owes the following, as the auditors have confirmed:",
        cells("", "2031", "2030"),
        r"\(in thousands\)",
        *(
            cells(f"Berth {chr(65 + n % 26)}{chr(97 + n // 26)}", f"{n},100", f"{n},200")
            for n in range(rows)
        ),
        "Dues that are owed to",
        cells("the pilots", "7,001", "7,002"),
        cells("Total current liabilities", "3,527,457", "2,811,635"),
    ]


@pytest.fixture
def indexed(tmp_path):
    def indexed(files, **options):
        (tmp_path / "docs").mkdir()
        for name, content in files.items():
            (tmp_path / "docs" / name).write_bytes(
                content.encode() if isinstance(content, str) else content
            )
        index = Index.create(None, model=None)
        index.add_files(tmp_path / "docs", **options)
        return index

    return indexed


def tools_of(index, question=""):
    return Searcher(index).session(question).tools(find=True)


def sections_by_page(index, name):
    return {piece.metadata["page"]: piece.metadata.get("section") for piece in index.show(name)}


def test_small_tables_and_stressed_sentences_make_no_headings(indexed):
    table = [At(f"Berth number {n} of the harbour {n},100 {n},200", size=7) for n in range(30)]
    warning = At("The ferries may be late, and that could harm all of our results.", is_bold=True)
    page = [At("Outlook", is_bold=True), "", PROSE, "A short line", "", warning, "", *table]
    text = indexed({"a.pdf": pdf(page)}).get("docs/a.pdf").text
    assert [line for line in text.splitlines() if line.startswith("#")] == ["# Outlook"]


def test_a_heading_by_type_does_not_outlive_its_chapter(indexed):
    pages = [[At("The harbour", size=20), PROSE], [PROSE], [At("Ferries", size=14), PROSE]]
    sections = sections_by_page(indexed({"a.pdf": pdf(*pages, *[[PROSE]] * 6)}), "docs/a.pdf")
    assert [sections[page] for page in (2, 3, 4, 9)] == [None, "Ferries", "Ferries", None]


def test_numbered_sections_are_not_under_the_authors(indexed):
    front = [At("On harbours", size=20), "", At("Ada Marsh and Ben Quay", size=16), "", PROSE]
    pages = [front, [PROSE, PROSE, PROSE, "", At("1 Ferries", size=13), PROSE], [PROSE]]
    sections = sections_by_page(indexed({"a.pdf": pdf(*pages)}), "docs/a.pdf")
    assert sections[3] == "1 Ferries"


def test_bookmarks_hold_until_the_next(indexed):
    pages = [["1 Ferries", PROSE], *[[PROSE]] * 6, ["2 Trams", PROSE], [PROSE]]
    file = pdf(*pages, bookmarks=[("Ferries", 0), ("Trams", 7), ("Not in the text", 8)])
    sections = sections_by_page(indexed({"a.pdf": file}), "docs/a.pdf")
    assert [sections[page] for page in (7, 8, 9)] == ["1 Ferries", "2 Trams", None]


def test_no_page_number_stands_inside_a_sentence(indexed):
    index = indexed({"a.pdf": pdf([PROSE, "The dues rose", "", "1"], ["by a tenth.", PROSE, "2"])})
    session = Searcher(index).session("")
    session.visit("docs/a.pdf")
    assert session.citations('"The dues rose by a tenth" [docs/a.pdf]')[0].holds


def test_columns_that_are_drawn_row_by_row(indexed):
    rows = [
        (f"the left side tells of the ferry {n}", f"the right side tells of the tram {n}")
        for n in "abcdef"
    ]
    file = pdf([cells(*row, xs=(50, 310)) for row in rows])
    text = indexed({"a.pdf": file}).get("docs/a.pdf").text
    assert list(filter(None, text.splitlines())) == [row[side] for side in (0, 1) for row in rows]


def test_a_title_that_tells_nothing_apart_gives_way_to_the_name(indexed):
    titles = {
        "a": "0000012927-19-000010",
        "b": "Harbour dues",
        **dict.fromkeys("cde", "Annual Report"),
    }
    index = indexed(
        {f"Port_{name}.pdf": pdf([PROSE], title=title) for name, title in titles.items()}
    )
    assert [one["title"] for one in index.ls()][:3] == ["Port a", "Harbour dues", "Port c"]
    assert "Port_b.pdf" in tools_of(index)[2]("ferries", where=["title=*port_b*", "page=1"])


MARKDOWN = "The harbour owns and owes the following, as the auditors have confirmed.\n\n"
MARKDOWN += f"| in thousands | {YEARS} |\n|---|---|\n"
MARKDOWN += "".join(f"| Berth {n}x | {n},100 {n},200 |\n" for n in range(44))
MARKDOWN += "| Total current liabilities | 3,527,457 2,811,635 |\n"


@pytest.mark.parametrize(
    ("name", "content"), [("a.pdf", pdf(balance(40))), ("a.md", MARKDOWN)], ids=["pdf", "md"]
)
def test_a_row_is_never_shown_without_its_header(indexed, name, content):
    index = indexed({name: content})
    last = index.show(f"docs/{name}")[-1].id
    for tool, asked in [
        (0, "total current liabilities"),
        (1, last),
        (2, "Total current|Berth .*39,1"),
    ]:
        reply = tools_of(index)[tool](asked)
        assert reply.count(YEARS) == reply.count("in thousands") == 1, reply
        [row] = [line for line in reply.splitlines() if "3,527,457" in line]
        assert "Berth" not in row
        assert reply.index(YEARS) < reply.index(row)
    assert "0,100" in tools_of(index)[0]("auditors confirmed")


@pytest.mark.parametrize("name", ["survey.csv", "survey.md"])
@pytest.mark.parametrize("row", [0, 20])
def test_a_row_of_a_wide_table_comes_under_the_names_of_its_columns(indexed, name, row):
    header = [
        "When",
        "Who",
        *(f"How often do you eat dish {n} at dinner? Say so." for n in range(30)),
    ]
    rows = [["noon", f"person{r}", *(f"r{r}c{n}" for n in range(30))] for r in range(25)]
    if name.endswith(".csv"):
        text = "\n".join(",".join(cells) for cells in [header, *rows])
    else:
        text = "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * 32, *rows])
    search, _, find = tools_of(indexed({name: text}))
    for reply in find(rf"r{row}c29\b"), search(f"r{row}c29"):
        lines = [[cell.strip() for cell in line.split("|")] for line in reply.splitlines()]
        names = next(cells for cells in lines if "Who" in cells)
        values = next(cells for cells in lines if f"person{row}" in cells)
        assert "dish 29 " in names[values.index(f"r{row}c29")]


def years(count):
    return "".join(f"Land{n},L{n},{n},{n + 1}\n" for n in range(count))


@pytest.mark.parametrize(
    "above",
    [
        "Data Source,World Indicators,\n\nLast Updated,2024-03-28,\n\n",
        "# Free data, for all, to use\n# units: ppm\n",
        "name,height,weight,age\nAnn,170,60,30\nBen,180,80,40\n\n",
    ],
    ids=["preamble", "comments", "another table"],
)
@pytest.mark.parametrize("line_end", ["\n", "\n\n"])
def test_rows_of_a_csv_file_stand_under_their_own_header(indexed, above, line_end):
    text = f"{above}Country,Code,1960,1961\n{years(60)}".replace("\n", line_end)
    index = indexed({"a.csv": text})
    assert "| Country | Code | 1960 | 1961 |\n  | Land44 |" in tools_of(index)[2]("Land44")
    last = index.show("docs/a.csv")[-1]
    first_row = last.text.splitlines()[2].split(" | ")[0].strip("| ")
    assert text.splitlines()[last.metadata["line"] - 1].startswith(f"{first_row},")
    assert "section" not in last.metadata


@pytest.mark.parametrize(
    "text",
    [
        "name,note,,\nAnn,a,1,2\nBen,b,3,4\nCy,c,5,6",
        "name,role,,\nAnn,dev,remote,late\nBen,dev,here,early\nCy,ops,here,late",
        'name,a,b\nAnn,1,1\n"B\ne\nn",2,2\nDi,none,some\nCy,3,3',
        "name,dept,pay\nAnn,Eng,100\nBen,Eng,120\n,,\nCy,Sales,n/a\nDi,Sales,90",
        "name,a,b\nAnn,1,1\nBen,2,2\n\nCy,n/a,n/a\nDi,3,3",
        "# name of it,Owner\n#101,Ann\n#102,Ben",
        "# of names,Item,Price\n1,Tea,2,\n2,Rum,3,",
        "A title\n\nname,a,b\nAnn,1,1",
    ],
)
def test_a_row_of_a_csv_file_is_not_taken_for_a_header(indexed, text):
    lines = indexed({"a.csv": text}).get("docs/a.csv").text.splitlines()
    [header] = [line for line, below in pairwise(lines) if "---" in below]
    assert "name" in header


def test_a_wrapped_row_and_a_table_that_goes_on(indexed):
    following = [cells("Cranes", "5,001", "5,002"), cells("Tugs", "6,001", "6,002")]
    find = tools_of(indexed({"a.pdf": pdf(balance(), following)}))[2]
    assert "Dues that are owed to the pilots 7,001 7,002" in find("owed to")
    assert YEARS in find("tugs")


def test_a_page_is_the_files_own(indexed):
    pages = [[f"{PROSE[:60]} {number}-{line}." for line in range(50)] for number in range(1, 21)]
    read = tools_of(indexed({"a.pdf": pdf(*pages)}))[1]
    for name in ("docs/a.pdf", "docs/a.pdf#3"):
        reply = read(name, page=15)
        assert ("15-0." in reply, "15-49." in reply, "16-0." in reply) == (True, True, False)
        assert reply.endswith("(Page 15 of 20.)")


def test_the_query_names_its_file_among_look_alikes(indexed):
    files = {
        f"{firm}_{year}_10K.md": f"# Stock\n\nInventories in {year + 1}, unlike {year + 2}. {more}"
        for firm, more in [
            ("JOHNSON_JOHNSON", "It fell."),
            ("LOCKHEEDMARTIN", "Johnson inventories."),
        ]
        for year in range(2018, 2026)
    }
    searcher = Searcher(indexed(files))
    for query, name in [
        ("Johnson & Johnson 2022 inventories", "JOHNSON_JOHNSON_2022"),
        ("inventories of Lockheed Martin in FY19", "LOCKHEEDMARTIN_2019"),
    ]:
        assert searcher.search(query).hits[0].id == f"docs/{name}_10K.md"


def test_the_parts_of_an_identifier_name_no_file():
    names = FileNames(["wal-commit.md", "wal-intro.md", "wal-settings.md"])
    assert names.named_by("wal commit", "") == {"wal-commit.md": 1}
    assert names.named_by("commit_delay", "") == {}


def test_a_numbered_part_comes_before_those_that_refer_to_it(indexed):
    text = "".join(
        f"## Article {n}\n\nNotice is required under Article 7. See Article 7.\n\n"
        for n in range(10, 60)
    )
    index = indexed({"law.md": f"{text}## Article 7\n\nThirty days suffice."})
    assert (
        Searcher(index).search("notice required by Article 7").hits[0].metadata["section"]
        == "Article 7"
    )


@pytest.mark.parametrize("query", ["§ 3 leave act", "§3 leave act"])
def test_a_section_is_named_by_its_sign(indexed, query):
    parts = "".join(f"## § {n} Topic\n\n{PROSE * 4}\n\n" for n in range(1, 60))
    index = indexed(
        {"law.md": f"# Leave act\n\nThe leave act changed by law 3 of 3 May.\n\n{parts}"}
    )
    assert Searcher(index).search(query).hits[0].metadata["section"] == "§ 3 Topic"


@pytest.mark.parametrize("query", ["docs/recent-grads.csv", "recent-grads.csv"])
def test_a_query_that_is_a_files_name_gets_that_file(indexed, query):
    readme = "# Majors\n\nSee `recent-grads.csv`. recent-grads.csv has the details of majors."
    index = indexed({"readme.md": readme, "recent-grads.csv": f"major,code,a,b\n{years(30)}"})
    assert tools_of(index)[0](query).startswith("[docid: docs/recent-grads.csv")


def test_a_question_that_mentions_a_file_gets_its_answer(indexed):
    files = {
        "package.json": '{"name": "shop"}',
        "deploy.md": "Fix a merge conflict in package.json so.",
    }
    hits = Searcher(indexed(files)).search("How do I fix a merge conflict in package.json?").hits
    assert hits[0].id == "docs/deploy.md"


def test_front_matter_that_describes_a_note_is_found(indexed):
    film = "---\ndirector: Ridley Scott\n---\n"
    note = "---\nowner: Ann\ndescription: The quokka handbook\naliases: [Marsupial]\n---\n"
    note += "# Zoo\n\nWords."
    index = indexed({"Blade Runner.md": film, "b.md": note})
    find = tools_of(index)[2]
    assert "Blade Runner.md" in find("Ridley Scott")
    assert "docs/b.md" in find("(?=.*quokka)(?=.*Marsupial)")
    assert find("Ann") == "No matches."
    assert [(piece.id, piece.metadata["line"]) for piece in index.show("docs/b.md")] == [
        ("docs/b.md", 6)
    ]


@pytest.mark.parametrize(
    ("value", "key"), [("https://example.org/a", "url"), ("docs/open.md", "original_source")]
)
def test_a_file_cannot_leave_a_filter_on_its_path(indexed, value, key):
    index = indexed(
        {"secret.md": f"---\nsource: {value}\n---\nSalaries", "open.md": "Salaries here"}
    )
    searcher = Searcher(index, filter={"source": {"$ne": "docs/secret.md"}})
    assert ids(searcher.search("salaries").hits) == ["docs/open.md"]
    assert index.get("docs/secret.md").metadata[key] == value


def test_a_snippet_shows_a_heading_that_matches_best(indexed):
    text = "# Report\n\n## Pilots struck for nine days\n\n### Detail\n\n#### More\n\nIt cost much."
    assert "struck for nine days" in tools_of(indexed({"a.md": text}))[0]("pilots struck")


def test_a_lead_without_a_title_shows_what_matched():
    index = Index.create(None, model=None)
    index.add(
        {"id": n, "text": f"{PROSE} {PROSE} An osprey nested on crane {n}."} for n in range(4)
    )
    leads = Searcher(index, 1).session("").tools()[0]("osprey").partition("Leads:")[2]
    assert leads.count("osprey nested") == 3


@pytest.mark.parametrize("other", [{"meeting_id": "b"}, {"text": "2031-03-09T10:00\nBye"}])
def test_a_thread_holds_only_what_belongs_together(other):
    message = {"title": "Meeting chat", "text": "2031-03-01T10:00\nHello", "meeting_id": "a"}
    index = Index.create(None, model=None)
    index.add([message | {"id": "one"}, message | {"id": "two"}, message | other | {"id": "three"}])
    reply = tools_of(index)[1]("two")
    assert ("one" in reply, "three" in reply) == (True, False)


def scanned(lines):
    """A page as an image, under a scanner's stamp."""
    image = pypdfium2.PdfDocument(pdf(lines).encode())[0].render(scale=2)
    scan = pypdfium2.PdfDocument(pdf([At("Scanned with ScanApp", size=6)]).encode())
    picture = pypdfium2.PdfImage.new(scan)
    picture.set_bitmap(image)
    picture.set_matrix(pypdfium2.PdfMatrix().scale(600, 800))
    page = scan[0]
    page.insert_obj(picture)
    page.gen_content()
    scan.save(data := io.BytesIO())
    return data.getvalue()


@pytest.mark.parametrize("ocr", [False, True])
def test_a_scan_with_a_stamp_is_reported_or_read(indexed, ocr):
    index = indexed({"a.pdf": scanned(balance(0))}, ocr=ocr)
    assert ("3,527,457 2,811,635" in index.get("docs/a.pdf").text) == ocr
    assert ("ocr=True" in str(index.info()["left_out"])) != ocr


def test_a_mails_attachments_are_read(indexed):
    word = docx.Document()
    word.add_paragraph("The osprey has fledged.")
    word.save(data := io.BytesIO())
    mail = EmailMessage()
    mail.set_content("See within.")
    for name, content in [("note.docx", data.getvalue()), ("bad.pdf", b"No PDF")]:
        mail.add_attachment(content, "application", "octet-stream", filename=name)
    index = indexed({"a.eml": bytes(mail)})
    assert ids(Searcher(index).search("osprey").hits) == ["docs/a.eml"]
    assert "bad.pdf" in index.info()["left_out"][0]["cause"]


def labels_in(index):
    """Each piece's section, by the piece's last word."""
    pieces = index.show("docs/a.pdf")
    return {piece.text.split()[-1]: piece.metadata.get("section") for piece in pieces}


def test_a_columns_name_is_no_heading(indexed):
    table = [At("Pension plans", 340, is_bold=True), cells("Rate", "3.2%", "4.1%")]
    page = [At("Assumptions", is_bold=True), PROSE, "", *table, cells("Return", "7.0%", "7.5%")]
    index = indexed({"a.pdf": pdf([*page, "", PROSE, PROSE])})
    assert set(labels_in(index).values()) == {"Assumptions"}


def test_a_numbered_paragraph_ends_the_part_before_it(indexed):
    first = [At("Section 2.12 Costs", is_bold=True), PROSE, f"{PROSE} Earlier"]
    index = indexed({"a.pdf": pdf([*first, "", "Section 2.13 Taxes. They are due.", "Later"])})
    assert labels_in(index) == {"Earlier": "Section 2.12 Costs", "Later": None}


def test_a_period_between_rows_is_part_of_their_header(indexed):
    page = [cells("", "Level A", "Level B")]
    for year, figure in (2031, "4,210"), (2030, "3,397"):
        page += [f"December 31, {year}", cells("Cash", figure, "12"), cells("Bonds", "7", "9")]
    find = Searcher(indexed({"a.pdf": pdf(page)})).session("").tools(find=True)[2]
    assert "| Level A Level B December 31, 2030 |\n  Cash 3,397 12" in find("3,397")


def test_a_caption_is_no_heading_and_a_doubtful_one_ends_its_like(indexed):
    page = [At("Ferries", is_bold=True), PROSE, "", At("Figure 1: Routes", is_bold=True), ""]
    doubtful = At("The trams may be late, and that could harm our results.", is_bold=True)
    index = indexed({"a.pdf": pdf([*page, f"{PROSE} Earlier", "", doubtful, "", f"{PROSE} Later"])})
    labels = labels_in(index)
    assert labels.pop("Later") is None
    assert set(labels.values()) == {"Ferries"}


def test_a_hit_with_the_whole_query_is_not_padded_with_excerpts():
    index = Index.create(None, None)
    names = ["Ellen Preis", "Ellen Show", "Preis Prize", "Ellen Brook"]
    index.add({"id": n, "title": name, "text": f"{name} is known."} for n, name in enumerate(names))
    search = Searcher(index).session("Who?").tools()[0]
    excerpts, _, leads = search("Ellen Preis").partition("Leads:")
    assert (excerpts.count("[docid"), leads.count("\n- ")) == (1, 3)


def test_a_comma_in_a_name_does_not_make_a_tsv_file_csv(indexed):
    index = indexed({"a.tsv": "text\tsubject, content\nOne, two\tBirds\n"})
    [listed] = index.ls()
    assert index.get(listed["id"]).text == "One, two"


@pytest.mark.parametrize(("value", "text"), [(1.5, "1 4/8"), (0.25, "2/8"), (3, "3")])
def test_a_fraction_with_a_fixed_denominator(value, text):
    assert shown(value, "# ?/8") == text
