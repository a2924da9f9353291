import base64
import gzip
import json

import pytest
from bs4 import BeautifulSoup

from iter_plugins import Searcher
from iter_plugins.core.passages import Hit
from iter_plugins.evaluation.run_files import run_file_of
from iter_plugins.history.records import Search, Turn, Visit
from iter_plugins.history.run import Run
from iter_plugins.report.diagnostics import Diagnostics

MARKUP = "</script><img src=x onerror=alert(1)> {{ 7 * 7 }} $x^$"


def searched(query, ids):
    return Turn("", searches=[Search(query, [Hit(id=one, text=one) for one in ids])])


def opened(one):
    return Turn("", visits=[Visit(id=one, text=one)])


RUN = Run(
    "1",
    "question",
    [searched("a b", "pqr"), opened("q"), searched("b c", "sqp"), opened("r"), opened("q")],
    "answer",
)


def data_of(path):
    page = BeautifulSoup(path.read_text(), "html.parser")
    data = json.loads(page.find(id="data").string)
    runs = [run for p in data["packs"] for run in json.loads(gzip.decompress(base64.b64decode(p)))]
    return page, data["rows"], runs


def test_the_diagnostics_by_hand():
    found = Diagnostics()
    found.add(RUN)
    assert found.figures() == {
        "runs": 1,
        "simulated_runs": 0,
        "searches": 2,
        "visits": 3,
        "repeat_rate": 0.6667,
        "visited_came_back": 0.5,
        "query_overlap": 0.3333,
        "delayed_visits": 0.5,
        "visits_per_search": 1.5,
        "citations_hold": None,
    }
    assert found.new_by_search == {1: 3, 2: 1}
    assert (found.comeback_ranks, found.visited_ranks) == ({2: 1}, {2: 1, 3: 1})
    assert (found.delays, found.visits_per_search) == ({0: 1, 1: 1}, {2: 1, 0: 1})


def test_two_logs_stand_side_by_side_and_their_text_stays_text(cli, index, tmp_path):
    logs = {"show": tmp_path / "<b>$plain^$.jsonl", "hide": tmp_path / "ours.jsonl"}
    for repeats, log in logs.items():
        with Searcher(index, 2, repeats=repeats, log=log).session(MARKUP) as session:
            session.visit(session.search(MARKUP).hits[0].id)
            session.search(MARKUP, reasoning=MARKUP)
    figures = cli("report", *logs.values(), "--out", tmp_path / "r.html", "--json")
    assert {name: one["repeat_rate"] for name, one in figures["settings"].items()} == {
        "<b>$plain^$": 1,
        "ours": 0,
    }
    page, [row], [plain, _] = data_of(tmp_path / "r.html")
    assert (row["question"], list(row["runs"])) == (MARKUP, ["0", "1"])
    assert page.select_one(".name").text == "<b>$plain^$"
    assert [tag["src"][:5] for tag in page.select("[src]")] == ["data:"] * 6
    assert not page.select("[href]")
    first, second = (step for step in plain["steps"] if step["kind"] == "search")
    assert [hit[2:4] for hit in first["hits"]] == [[False, True], [False, False]]
    assert [hit[2] for hit in second["hits"]] == [True, True]
    assert second["encoded"] == MARKUP


def test_each_folder_of_an_evaluation_is_a_setting_and_a_broken_run_is_named(cli, tmp_path):
    for name, count in [("dense", 60), ("ours", 1)]:
        (tmp_path / "out" / name).mkdir(parents=True)
        for n in range(count):
            run = Run(str(n), f"question {n}", RUN.turns, f"answer {n}")
            (tmp_path / "out" / name / f"{n}.json").write_text(
                json.dumps(run_file_of(run, 1, None, None))
            )
    (tmp_path / "out" / "ours" / "torn.json").write_text("{")
    figures = cli("report", tmp_path / "out", "--out", tmp_path / "r.html", "--json")
    assert [one["runs"] for one in figures["settings"].values()] == [60, 1]
    assert "torn.json" in figures["problems"][0]
    _, rows, runs = data_of(tmp_path / "r.html")
    assert [runs[row["runs"]["0"][0]]["question"] for row in rows] == [r["question"] for r in rows]


@pytest.mark.parametrize(("out", "message"), [("r.html", "no runs"), ("runs.jsonl", ".html")])
def test_nothing_is_written_without_runs_or_over_a_log(cli, log, out, message):
    log.touch()
    assert message in cli("report", log, "--out", log.parent / out, fails=True)
    assert [path.stat().st_size for path in log.parent.iterdir()] == [0]
