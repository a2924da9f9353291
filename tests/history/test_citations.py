"""The ways in which models cite and quote, and what is shown verbatim."""

import pytest
from conftest import CORPUS, QUESTION
from hypothesis import given, settings
from hypothesis import strategies as st

from iter_plugins import Passage, Searcher
from iter_plugins.history.citations import check, with_footnotes
from iter_plugins.history.given import Given
from iter_plugins.history.guessing import as_hits
from iter_plugins.ranking.terms import Focus
from iter_plugins.tools.snippets import snippet
from iter_plugins.tools.text import spans_of

TEXT = "The **fee** is $1.50 a day, and isn't due on [Sundays](x.md). It falls by 5% in May."
URL = "https://example.org/fees"
GIVEN = [
    Given(as_hits(["guide.md#7"])[0], TEXT),
    Given(Passage(id="Q3 [draft], v2.md", text=""), "Draft."),
    Given(Passage(id="0", text=""), "Zero."),
    Given(
        Passage(id="12", title="<b>Fees</b>", text="", metadata={"url": URL, "page": 3}), "Fees."
    ),
    Given(Passage(id="20310203-0-9f63a", text=""), "Hello."),
    Given(Passage(id="unknown-text", text=""), ""),
    Given(as_hits(["lead.md#1"])[0], None),
]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Yes [guide.md#7].", "guide.md#7"),
        ("Yes [citation:guide.md#7].", "guide.md#7"),
        ("Yes[guide.md#7][12], [0].", "guide.md#7 12 0"),
        ("Yes [docid: guide.md#7; docid: 12] (docid: 0)", "guide.md#7 12 0"),
        ("Yes [guide.md#7, #8 and lead.md#1]", "guide.md#7 -guide.md#8 -lead.md#1"),
        ("Yes (see guide.md#7, line 4) and `guide.md#9`", "guide.md#7 -guide.md#9"),
        ("Yes \u301012\u2020source\u3011, it closed[12]. [^0] [99]", "12 12 0 -99"),
        ("Yes [Q3 [draft], v2.md]", "Q3 [draft], v2.md"),
        ("Yes [guide.md], docid: made_up.", "guide.md -made_up"),
        (
            f"See {URL}/. Or [the list]({URL}), not <https://example.org/no>",
            "12 12 -https://example.org/no",
        ),
        (
            "Yes (sent in 20310203-0-9f63a, closed in 20310204-1-60507)",
            "20310203-0-9f63a -20310204-1-60507",
        ),
        ("It uses SHA-256 (as UTF-8, since 2031-02-03, e.g. v1.2)", ""),
        ("Sources:\n- guide.md#7\n- other.md#2", "guide.md#7 -other.md#2"),
        ("Use a[0], m[0][12] or `rows[12]` [sic]. In 12 days (or 0).", ""),
        ("[guide.md#7](setup.html) - [x] done [see below]\n```\nx = [12]\n```", ""),
    ],
)
def test_what_is_a_citation(answer, expected):
    found = ["-" * (one.status != "given") + one.id for one in check(answer, GIVEN)]
    assert " ".join(found) == expected


@pytest.mark.parametrize(
    ("answer", "holds"),
    [
        ("\u201cthe fee is $1.50 a day, and isn\u2019t due on Sundays.\u201d [guide.md#7]", True),
        ('[guide.md#7] says: "[t]he fee ... $1.50 a day [sic]"', True),
        ('[guide.md#7] says: "The fee ... falls by 5%"', False),
        ("It says 'the fee is $1.50 a day, and isn't due' [guide.md#7]", True),
        ("It says 'the fee is waived' [guide.md#7]", False),
        ("It says \u2018the fee is waived\u2019 [guide.md#7]", False),
        ("The users' fee isn't the banks' [guide.md#7]", None),
        ('It says "the fee is\nwaived" [guide.md#7]', False),
        ('It says "The fee is waived.\n\nIt falls by 5%." [guide.md#7]', False),
        ("\u201cThe fee is waived.\n\n\u201cIt falls by 5%.\u201d [guide.md#7]", False),
        ('"and isn\'t due on Sundays.\n\nIt falls by 5%" [guide.md#7]', True),
        ('A stray "mark.\n\nIt says "It falls by 5%" [guide.md#7]', True),
        ('A stray "mark (lead.md#1).\n\n"It falls by 5%" (guide.md#7)', None),
        ('A stray "mark [guide.md#7].\n\nThe pipe is 5" wide.', None),
        ('It says "the fee is waived". See [guide.md#7].', False),
        ('"The fee is waived." Source: [guide.md#7]', False),
        ('"It falls by 5%". (See [guide.md#7].)', True),
        ('"Any words at all" [unknown-text]', False),
        ('"The fee is waived", said Dr. Ames of the U.S. Treasury [guide.md#7]', False),
        ('The guide is clear [guide.md#7]. It says: "The fee is waived."', False),
        ('From [guide.md#7]:\n- "It falls by 5%"\n- "The fee is waived"', False),
        ('It is low [guide.md#7]. You asked for "the best price".', None),
        ("  > The fee is waived\n\n[guide.md#7]", False),
        ("> It falls by 5% in May.\n> \u2014 The guide\n\n[guide.md#7]", True),
        ('\u201cThe fee is waived" [guide.md#7]', False),
        ("\u00bbThe fee is waived\u00ab [guide.md#7]", False),
        ('Call `pay("the whole fee")` [guide.md#7]', None),
        ("> It falls by 5%\n> in May.\n\n[guide.md#7]", True),
        ('"The fee is $150 a day" [guide.md#7]', False),
        ('"It falls by 5 in May" [guide.md#7]', False),
        ('"in May ... The fee" [guide.md#7]', False),
        ('"and is due on Sundays" [guide.md#7]', False),
        ('"It falls by 5%" [12]', False),
        ('"It falls by 5%" [12, guide.md#7]', True),
        ('You asked for "the best price". It is low [guide.md#7].', None),
    ],
)
def test_quotations(answer, holds):
    assert check(answer, GIVEN)[0].quote_holds is holds


@pytest.mark.parametrize(
    ("source", "true", "false"),
    [
        (
            "Keep the dose < 5 mg daily",
            "dose <5 mg",
            "dose > 5 mg|dose 5 mg|5 mg daily|dose ... mg",
        ),
        ("It came to -$500 in all", "to \u2212$500", "$500|500 in all|to $500|to +$500"),
        ("Sales moved \u22125% then", "moved -5%", "5%|moved 5%|moved -5"),
        ("Net loss $(1,200) here", "loss $(1,200)", "loss $1,200|1,200 here"),
        ("It is not safe to use", "It ... not safe", "is ... safe|safe to use|is [...] safe"),
        ("It is safe and cheap", "is \u2026 cheap", "is [very] safe|is [not] safe"),
        ("It isn\u2019t due. No. Fees rise.", "Fees rise", "It ... due"),
        ("From 5\u201310 to 10\u00b2 or .5", "From 5-10", "to 102|or 5|5.10"),
        ("A non-toxic \ufb01lm, three of them", "non-toxic film", "toxic film|film ... of them"),
        ("It is not\n  safe to use", "not safe to use", "safe to use"),
        ("A loss of -USD 500 or ($1.2 million)", "of -USD 500", "USD 500|500 or|$1.2 million"),
        ("Add 1\u00bd cups to 1 500 ml", "Add 1\u00bd cups to 1 500", "Add 1|500 ml|Add 11"),
        ("See your [[Plans and limits|Sync plan]] now", "your Sync plan now", "your plan now"),
        ("In the :attr:`~flask.Flask.config` dict", "the config dict", "the Flask dict"),
        ("Read :ref:`the guide <intro>` first", "Read the guide first", "Read the intro"),
        ("It is rated AA- today", "rated AA-", "rated AA|rated AA+"),
        ("Fees[3] rose at AT&amp;T in Septem-\nber", "Fees rose at AT&T in September", "Fees fell"),
        ("Well... yes, x[0] != y", "Well... yes, x[0] != y", "x[0] = y"),
    ],
)
def test_a_quotation_says_what_the_source_says(source, true, false):
    given = [Given(Passage(id="doc-1", text=source), source)]
    assert check(f'"{true}" [doc-1]', given)[0].holds
    for quote in false.split("|"):
        assert not check(f'"{quote}" [doc-1]', given)[0].holds, quote


@pytest.mark.parametrize("mark", ["(d/Sync plans.md)", "[plans](d/Sync%20plans.md)"])
def test_an_id_with_a_space_is_cited_without_brackets(mark):
    given = Given(Passage(id="d/Sync plans.md", text=""), "The limit is 5 MB.")
    [cited] = check(f'"The limit is 9 MB" {mark}', [given])
    assert (cited.id, cited.quote_holds) == ("d/Sync plans.md", False)


def test_a_passage_is_looked_up_and_read_once_however_often_it_is_cited():
    looked_up = []
    passage = Passage(id="doc-1", text=TEXT)

    def lookup(_, name):
        looked_up.append(name)
        return passage

    found = check('So "it falls by 5%" [doc-1]. ' * 2_000, [Given(passage, TEXT)], lookup)
    assert [one.holds for one in found] == [True] * 2_000
    assert len(looked_up) <= 2


@pytest.mark.parametrize(
    ("metadata", "page"),
    [
        ({"page": 0, "page_label": "1", "total_pages": 9}, 1),
        ({"page": 3, "total_pages": 9}, 4),
        ({"page": 0}, 1),
        ({"page": 3}, 3),
        ({"page_label": "3"}, "3"),
    ],
)
def test_tools_citations_and_footnotes_name_the_same_page(metadata, page):
    results = [{"id": "doc-1", "text": "Fees rise.", "metadata": metadata}]
    searcher = Searcher.wrap(lambda query: results)
    session = searcher.session("Fees?")
    assert f"(page: {page})" in session.tools()[0]("fees")
    for one in (session, searcher.resume(session.dump())):
        assert one.citations("[doc-1]")[0].page == page
        assert one.with_footnotes("[doc-1]").endswith(f"page {page}")


def test_footnotes():
    answer = (
        f'Low [12, guide.md#7], as [listed]({URL}). "Free for all" [guide.md#7] or not [x.md#1]'
    )
    assert with_footnotes(answer, check(answer, GIVEN)).split("\n") == [
        'Low [1][2], as listed [1]. "Free for all" [3] or not [4]',
        *("", "Sources:", ""),
        f"1. \\<b>Fees\\</b>, {URL}, page 3",
        "2. guide.md",
        "3. guide.md (does not hold the quotation)",
        "4. x.md#1 (not among what was read)",
    ]


REPORT = [
    Given(Passage(id="docs/a/report.pdf#14", title="Annual report", text=""), "Sales rose."),
    Given(Passage(id="docs/Pay Scales (2025).md", text=""), "Pay."),
    Given(Passage(id="x/notes.md#1", text=""), "One."),
    Given(Passage(id="y/notes.md#1", text=""), "Two."),
    Given(Passage(id="https://example.org/Kestrel_(bird)", title="A bird", text=""), "It hovers."),
]
BIRD = "https://example.org/Kestrel_(bird)"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Yes [report.pdf#14], a/report.pdf#14", ["docs/a/report.pdf#14"] * 2),
        ("Yes [notes.md#1]", ["-notes.md#1"]),
        ("Yes [source:docs/Pay Scales (2025).md]", ["docs/Pay Scales (2025).md"]),
        (f"[It hovers]({BIRD}) high ({BIRD}) as in {BIRD}.", [BIRD] * 3),
        ("* A bird : http://www.example.org/Kestrel_(bird)/?utm_source=x", [BIRD]),
        (f"It hovers[1].\n\n### Sources\n[1] A bird: {BIRD}", [BIRD]),
        (f"Yes [2]. No [3].\n\n**Sources**\n\n2. A bird ({BIRD})", [BIRD, "-3"]),
        (f"Yes [1].\n\nSources:\n- [1] A bird\n  {BIRD}\n- [2] Else", [BIRD, "-Else"]),
        ("Yes [1].\n\n[1] A bird: https://example.org/no", ["-https://example.org/no"]),
        (
            "Yes [1-2].\n\n[1] Annual report\n[2] Pay: docs/Pay Scales (2025).md",
            ["docs/a/report.pdf#14", "docs/Pay Scales (2025).md"],
        ),
        ("Yes[^1].\n\n[^1]: report.pdf#14", ["docs/a/report.pdf#14"]),
        (f'"It dives down" [1]\n\n[1] "A bird of prey": {BIRD}', ["-" + BIRD]),
        ("Do this:\n\n1. Open it\n2. Read x[1]", []),
    ],
)
def test_the_styles_of_reports(answer, expected):
    assert [c.id if c.holds else f"-{c.id}" for c in check(answer, REPORT)] == expected


def test_footnotes_replace_the_reports_own_list():
    answer = f"Up [7], down [2].\n\n## Sources\n[2] Lost\n[7] {BIRD}\n[9] report.pdf#14\n\nBye."
    text, sources = with_footnotes(answer, check(answer, REPORT)).split("\n\nSources:\n\n")
    assert text.split() == ["Up", "[1],", "down", "[2].", "Bye."]
    assert sources.splitlines() == [
        "1. A bird, https://example.org/Kestrel\\_(bird)",
        "2. Lost (not among what was read)",
        "3. Annual report, docs/a/report.pdf#14",
    ]


def test_footnotes_replace_a_list_without_numbers():
    answer = f"It hovers.\n\n### Sources:\n* A bird : {BIRD}"
    assert with_footnotes(answer, check(answer, REPORT)).count("A bird") == 1


def test_leads_lines_and_hidden_passages(index):
    session = Searcher(index, 1, filter={"tenant": "a"}).session(QUESTION)
    search, get_document, find = session.tools(find=True)
    search("bridge")
    lead = session.trajectory.searches[0].leads[0].id
    hidden, missing = (
        session.citations(f"[docid: {name}]")[0]
        for name in (CORPUS[1]["id"], "x" * len(CORPUS[1]["id"]))
    )
    assert vars(hidden) | {"id": ""} == vars(missing) | {"id": ""}
    assert session.citations(f"[{lead}]")[0].status == "not given"
    get_document(lead)
    find("falcon")
    assert [one.status for one in session.citations(f"[{lead}] [bird]")] == ["given"] * 2


LINES = [
    TEXT,
    "## Fees",
    "- an item, `code`",
    "```",
    "a  =  1",
    "",
    "| A | B |",
    "|---|---|",
    "| fee | 2 |",
    "one<br>two",
    "-------",
]


@given(st.lists(st.sampled_from(LINES), min_size=1, max_size=14), st.integers(8, 90))
@settings(derandomize=True, max_examples=300, deadline=None)
def test_snippets_are_verbatim_between_their_marks(lines, tokens):
    text = "\n".join(lines)
    shown = snippet(Passage(text=text), Focus(), tokens).text
    highlighted = "".join(text[start:end] for start, end in spans_of(shown, text))
    assert "".join(highlighted.split()) == "".join(shown.replace("...", "").split())
