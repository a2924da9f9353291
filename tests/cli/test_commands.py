import json

import pytest
from conftest import DEMO

from iter_plugins import Index
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.evaluation.metrics import count_repeats, evidence_recall, mean_by_group


def test_index_then_search(cli, tmp_path):
    arguments = ("index", DEMO / "corpus.jsonl", "--index", tmp_path / "kb", "--json")
    assert cli(*arguments, "--model", SMALL_MODEL)["encoded"] == 24
    assert cli(*arguments)["encoded"] == 0
    first, second = cli("search", tmp_path / "kb", "falcon", "falcon", "-k", 1, "--json")[
        "searches"
    ]
    assert first["hits"][0]["id"] == second["already_seen"][0]["id"] == "bird"


def test_a_malformed_line_is_named_and_changes_nothing(cli, empty_index, tmp_path):
    source = tmp_path / "corpus.jsonl"
    source.write_text("".join(f'{{"text": "n{n}"}}\n' for n in range(600)) + "{oops\n")
    error = cli("index", source, "--index", empty_index.path, fails=True)
    assert "corpus.jsonl, line 601" in error
    assert len(Index.open(empty_index.path)) == 0
    cli("index", source, "--index", tmp_path / "new", "--model", SMALL_MODEL, fails=True)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "empty"),
        (["x", "-k", "0"], "at least 1"),
        (["x", "--repeats", "no"], "hide-read"),
        (["x", "--filter", "a=b"], "not JSON"),
    ],
)
def test_bad_search_arguments(cli, index, arguments, message):
    assert message in cli("search", index.path, *arguments, fails=True)


def test_passages_are_printed_as_text(cli, empty_index):
    empty_index.add([{"title": "[/bold] :smile:", "text": "a \x1b[2J b"}])
    printed = cli("search", empty_index.path, "[red]x")
    assert "[/bold] :smile:" in printed
    assert "[red]x" in printed
    assert "\x1b" not in printed


def test_replay_separates_the_parts(cli):
    report = cli("replay", DEMO, "--model", SMALL_MODEL, "-k", 2, "--json")
    rows = {row["setting"]: row for row in report["settings"]}
    assert rows["plain dense"]["repeats"]["value"] > 0
    assert rows["+ lexical, no history"]["repeats"]["value"] > 0
    assert rows["default"]["repeats"]["value"] == 0
    assert rows["default"]["gain"]["value"] > 0


def test_replay_names_a_broken_run(cli, tmp_path):
    (tmp_path / "test.jsonl").write_text(json.dumps({"id": 1, "question": "q"}))
    assert "line 1: evidence" in cli("replay", tmp_path, fails=True)


def test_the_measures_by_hand():
    assert evidence_recall([["a", "b"], ["c"], ["d"]], ["b", "d", "x"]) == pytest.approx(2 / 3)
    assert count_repeats([["a", "b"], ["b", "c"], ["a", "c"]]) == (3, 4)
    values = [0] * 50 + [1] * 50
    apart = mean_by_group(values, [str(n) for n in range(100)])
    together = mean_by_group(values, [str(n // 25) for n in range(100)])
    assert apart.value == together.value == 0.5
    assert together.low < 0.3 < apart.low


def test_the_demo_says_what_is_scripted_and_shows_no_repeats_of_ours(cli):
    printed = cli("demo")
    assert "scripted" in printed
    assert "IterRetriever: 4 of 4 facts found, 0 of 10" in printed
    assert "repeat  " in printed
