import json
from dataclasses import replace

import pytest
from conftest import DEMO, ids
from loopback import serving

from iter_plugins import IterError, read_log
from iter_plugins.core.passages import Hit
from iter_plugins.evaluation.verdicts import Verdicts, verdict_in
from iter_plugins.history.records import Search, Turn, Visit
from iter_plugins.history.run import Run
from iter_plugins.training.groups import as_flagembedding, as_record, group_of, instance_weights
from iter_plugins.training.mining import Miner


def searched(query, found, reasoning=""):
    return Turn(query, None, reasoning, [Search(query, [Hit(id=i, text=i) for i in found])])


def opened(passage, reasoning=""):
    return Turn(passage, None, reasoning, visits=[Visit(id=passage, text=passage)])


RUN = Run(
    "r",
    "Q",
    [
        searched("one", "abcd"),
        opened("a"),
        opened("b", "x" * 40),
        searched("two", "aefg"),
        opened("c"),
        opened("e", "x" * 400),
        opened("a", "x" * 1600),
    ],
    answer="It is Nyrsund.",
)


def mined(run=RUN, useless="b", unclear="", **options):
    def judge(cases):
        return [None if c.passage.id in unclear else c.passage.id not in useless for c in cases]

    miner = Miner(judge, **options)
    groups = list(map(group_of, miner.records([run])))
    summary = [
        (g.subquery, g.positive.id, *("".join(ids(found)) for found in g.negatives.values()))
        for g in groups
    ]
    return summary, groups, miner


def test_iter_labels_and_weights():
    summary, groups, miner = mined()
    assert summary == [
        ("one", "a", "", "", "d"),
        ("two", "c", "a", "b", "fg"),
        ("two", "e", "a", "b", "fg"),
    ]
    assert [g.weight for g in groups] == pytest.approx([0.1335, 0.9970, 1.8694], abs=1e-4)
    assert miner.found["delayed"] == 1
    assert miner.dropped == {"useless visit": 1, "repeated visit": 1}


def test_lrat_and_its_ablations():
    summary, groups, _ = mined(recipe="lrat-no-weights")
    assert summary == [("one", "a", "b", "d"), ("one", "c", "", "d"), ("two", "e", "", "fg")]
    assert {g.weight for g in groups} == {1}
    assert len(mined(recipe="lrat-no-judge")[0]) == 4


def test_an_unclear_verdict_gives_no_label():
    summary, _, miner = mined(unclear="b")
    assert summary[1] == ("two", "c", "a", "", "fg")
    assert miner.dropped["failed or unclear verdict"] == 1


def test_without_a_visit_tool_the_judge_says_what_was_used():
    run = Run("r", "Q", [searched("one", "abc"), searched("two", "ade")])
    summary, _, _ = mined(run, useless="be", unclear="c")
    assert summary == [("one", "a", "", "", "b"), ("two", "d", "a", "", "e")]


def test_only_correct_runs():
    right, wrong = (replace(RUN, gold=gold) for gold in ("nyrsund", "Port Avel"))
    assert len(mined(right, only_correct=True)[0]) == 3
    with pytest.raises(IterError, match="wrong answer"):
        mined(wrong, only_correct=True)


def test_no_reasoning_weighs_one():
    assert instance_weights([0, 10, 100, 400])[:2] == pytest.approx([1, 0.1335], abs=1e-4)


def test_the_papers_run_files_with_a_broken_one(cli, tmp_path):
    def tool(name, arguments, output):
        return {"type": "tool_call", "tool_name": name, "arguments": arguments, "output": output}

    hits = "Found:\n\nDocID:1\n[One]\nOne\nFirst.\n\nDocID:2\n[Two]\nTwo\nSecond."
    result = [
        tool("search", '{"query": ["run", "not run"]}', hits),
        tool("search", "{broken", "Error"),
        tool("visit", '{"docid": 1}', "Document 1:\n{'docid': '1', 'text': 'One\\nIn full.'}"),
        {"type": "output_text", "output": "A"},
    ]
    (tmp_path / "1.json").write_text(json.dumps({"query_id": 1, "query": "Q", "result": result}))
    (tmp_path / "2.json").write_text("{")
    out = tmp_path / "groups.out"
    report = cli("mine", tmp_path, "--format", "flagembedding", "--out", out, "--json")
    assert "2.json" in report["problems"][0]
    assert json.loads(out.read_text()) == {
        "query": "Main Question: Q\nCurrent Subquery: run\nPrevious Interactions: <empty>",
        **{"pos": ["One\nIn full."], "pos_id": ["1"]},
        **{"neg_diversity": [], "neg_diversity_id": [], "neg_hard": [], "neg_hard_id": []},
        **{"neg_weak": ["Two\nSecond."], "neg_weak_id": ["2"]},
        **{"reasoning_len": 0, "reweight_rate": 1.0},
    }


def test_simulated_runs_are_marked_and_mined_with_evidence(cli, index, log, tmp_path):
    arguments = ("--judge", "evidence", "--questions", DEMO / "test.jsonl", "--out", tmp_path / "g")
    cli("replay", DEMO, "--model", index.model, "--log", log)
    assert all(run.simulated for run in read_log(log))
    report = cli("mine", log, *arguments, "--corpus", DEMO / "corpus.jsonl", "--json")
    assert report["positives"] == report["visits"] == 10


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("<think>Verdict: no?</think>**Verdict:** Yes", True),
        ("No.", False),
        ("No doubt it helped", None),
        ("<think>Verdict: no", None),
        ("Verdict: yes or Verdict: no", None),
    ],
)
def test_reading_a_verdict(reply, verdict):
    assert verdict_in(reply) is verdict


def test_the_model_judge_resumes_from_its_cache(tmp_path):
    asked = []

    def answer(body, headers):
        asked.append(prompt := body["messages"][0]["content"])
        return (
            (400, {})
            if prompt == "fail"
            else (200, {"choices": [{"message": {"content": prompt}}]})
        )

    with serving(answer) as url:
        judge = Verdicts("m", tmp_path / "cache", url)
        assert judge.ask(["yes", "no", "maybe", "fail"]) == [True, False, None, None]
    with pytest.raises(IterError, match="not answering"):
        judge.ask(["yes", "new"])
    assert judge.ask(["no", "yes"]) == [False, True]
    assert len(asked) == 4


def test_lrat_takes_useless_visits_as_negatives_until_something_was_of_use():
    steps = [searched("one", "ab"), opened("a"), searched("two", "cdx"), opened("d"), opened("c")]
    run = Run("r", "Q", [*steps, searched("three", "ef"), opened("e")])
    summary, groups, _ = mined(run, useless="ac", recipe="lrat")
    assert summary == [("two", "d", "ac", "x"), ("three", "e", "", "f")]
    assert as_flagembedding(as_record(groups[0]), "two")["neg_id"] == ["a", "c", "x"]


def test_a_log_in_a_folder_of_runs_is_not_overwritten(cli, log):
    log.write_text("{}\n")
    assert "would overwrite" in cli("mine", log.parent, "--out", log, fails=True)
    assert log.read_text() == "{}\n"
