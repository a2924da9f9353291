"""What an agent opens through our own tools reaches training intact."""

import json
from pathlib import Path

import pytest
from conftest import CORPUS, QUESTION, ids
from drivers import LangChain, LlamaIndex, Plain
from scripted import call, search

from iter_plugins import Searcher, evaluate, read_log
from iter_plugins.system.blocking import run_blocking
from iter_plugins.tools.document import GET_DOCUMENT
from iter_plugins.tools.toolset import Toolset

MANUAL = "\n\n".join(f"## {p['title']}\n\n{p['text']}" for p in CORPUS[12:])


@pytest.fixture
def kb(empty_index):
    empty_index.add(CORPUS[:12])
    empty_index.add([{"id": "manual", "text": MANUAL}], split=True, section_words=40)
    return empty_index


@pytest.fixture
def mine(cli, tmp_path):
    def run(runs, *options):
        report = cli("mine", runs, "--out", tmp_path / "groups.out", "--json", *options)
        groups = list(map(json.loads, (tmp_path / "groups.out").read_text().splitlines()))
        return report, groups

    return run


def pairs(groups):
    return [(group["subquery"], group["positive"]["id"]) for group in groups]


@pytest.mark.parametrize("recipe", ["iter", "lrat"])
@pytest.mark.parametrize("driver", [Plain, LangChain, LlamaIndex])
async def test_an_opened_lead_is_a_positive_of_the_query_that_listed_it(
    index, log, mine, driver, recipe
):
    queries = ["small falcon", "tramway"]
    rehearsal = Searcher(index, 1).session(QUESTION)
    rehearsal.tools(leads=1)[0](queries)
    lead = rehearsal.trajectory.searches[0].leads[0].id
    steps = [search(queries), call("get_document", docid=lead)]
    await driver(index, k=1, log=log, tools={"leads": 1}).play(QUESTION, steps)
    report, groups = mine(log, "--recipe", recipe)
    assert (pairs(groups), report["dropped"]) == ([("small falcon", lead)], {})
    assert groups[0]["positive"]["text"] == index.get(lead).text


@pytest.mark.parametrize("opens", ["the piece", "the document", "by hand"])
def test_a_page_of_many_pieces_is_one_visit_and_one_positive(kb, log, mine, opens):
    session = Searcher(kb, 2, log=log).session(QUESTION)
    search_tool, read = session.tools()
    search_tool("small falcon")
    hit, other = session.trajectory.searches[0].hits
    session.visit("manual") if opens == "by hand" else read(
        hit.id if "piece" in opens else "manual"
    )
    [visit] = next(read_log(log)).visits
    assert len(visit.covers) > 8
    report, groups = mine(log, "--index", kb.path)
    assert (report["visits"], report["dropped"]) == (1, {})
    assert pairs(groups) == [("small falcon", hit.id)]
    assert groups[0]["positive"]["text"] == hit.indexed_text
    assert [p["id"] for p in groups[0]["negatives"]["weak"]] == [other.id]


def test_two_pages_in_one_turn_both_count_as_read(kb):
    session = Searcher(kb, 30).session(QUESTION)
    tools, context = Toolset(session._pipeline, page_tokens=100), session.next_call()
    for page in (1, 2):
        run_blocking(
            tools.run(GET_DOCUMENT, context, {"docid": "manual", "page": page}, 1, blocking=True)
        )
    first, second = session.trajectory.visits
    assert set(ids(session.search("anything").already_seen)) == {
        *dict(first.covers),
        *dict(second.covers),
    }


def test_a_copy_and_a_neighbour_belong_to_the_search_that_led_to_them(empty_index, log, mine):
    chat = [
        {"id": f"m{n}", "title": "#ops", "text": p["text"]} for n, p in enumerate(CORPUS[14:16])
    ]
    empty_index.add([*chat, {**chat[0], "id": "copy"}, *CORPUS[:5]])
    session = Searcher(empty_index, 1, log=log).session(QUESTION)
    search_tool, read = session.tools(leads=0)
    search_tool("small falcon")
    search_tool("small falcon")
    assert ids(session.trajectory.searches[1].copies) == ["copy"]
    read("copy")
    search_tool("cables")
    assert pairs(mine(log, "--recipe", "lrat")[1]) == [("small falcon", "copy")]

    session = Searcher(empty_index, 1, log=(log := log.with_name("other.jsonl"))).session(QUESTION)
    session.search("small falcon")
    assert "m1" in session.tools()[1]("m0")
    session.visit("m1")
    assert pairs(mine(log)[1]) == [("small falcon", "m0"), ("small falcon", "m1")]


def test_run_files_keep_leads_and_pages(kb, mine, tmp_path):
    def agent(question):
        search_tool, read = (session := Searcher(kb, 1).session(question)).tools()
        search_tool("tramway")
        read(next(lead.id for lead in session.trajectory.searches[0].leads if not lead.part))
        return read("manual")

    (tmp_path / "q.tsv").write_text("1\tWhy?\n")
    evaluate(tmp_path / "q.tsv", {"ours": agent}, tmp_path / "out")
    report, _ = mine(tmp_path / "out")
    assert (report["visits"], report["positives"]) == (2, 2)


@pytest.mark.parametrize("runs", ["runs.jsonl", "results"])
def test_what_release_0_2_wrote_gives_one_visit_for_each_read(mine, cli, tmp_path, runs):
    files = Path(__file__).parents[1] / "release_0_2" / "files"
    [run] = read_log(files / "runs.jsonl")
    report, groups = mine(files / runs)
    assert (len(run.visits), report["visits"]) == (14, 3)
    assert pairs(groups)[-1] == ("small falcon", run.searches[1].hits[0].id)
    # Its run files have no leads.
    assert report["positives"] == (3 if runs == "runs.jsonl" else 2)
    assert cli("report", files / runs, "--out", tmp_path / "r.html", "--json")["visits"] == 3


@pytest.mark.parametrize("driver", [Plain, LangChain, LlamaIndex])
async def test_what_find_shows_is_logged_reported_withheld_and_mined(index, log, mine, cli, driver):
    steps = [
        call("find", pattern=r"small\sfalcon", where="title=*"),
        search("falcon"),
        call("get_document", docid="bird"),
    ]
    texts = await driver(index, k=1, log=log, tools={"find": True}).play(QUESTION, steps)
    found, searched = next(read_log(log)).searches
    assert (found.pattern, found.where, searched.pattern) == (r"small\sfalcon", ["title=*"], None)
    assert "Already seen: bird" in texts[1]
    assert pairs(mine(log, "--recipe", "lrat")[1]) == [("small falcon", "bird")]
    assert cli("report", log, "--out", log.with_suffix(".html"), "--json")["searches"] == 2
