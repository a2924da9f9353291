import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import CORPUS, DEMO, ids
from safetensors.torch import load_file

from iter_plugins import Index, IterError, Searcher
from iter_plugins.core.passages import as_passage
from iter_plugins.encoders.checkpoints import find_checkpoint
from iter_plugins.encoders.local import load_sentence_transformer
from iter_plugins.encoders.profiles import Profile
from iter_plugins.training.examples import members_of
from iter_plugins.training.groups import Group, as_record, write_lines
from iter_plugins.training.loss import TrajectoryLoss, weighted_loss
from iter_plugins.training.settings import Settings
from iter_plugins.training.trainer import train

PASSAGES = [as_passage(p) for p in CORPUS]
FAST = ("--learning-rate", 3e-3, "--batch-size", 8, "--no-bf16")


@pytest.fixture
def groups(tmp_path):
    found = [
        Group("Q", [], "", p.title, p, {"hard": PASSAGES[n + 1 : n + 1 + n % 3]}, 0, 0.5 + n % 2)
        for n, p in enumerate(PASSAGES[:8])
    ]
    write_lines(tmp_path / "groups.jsonl", map(as_record, found))
    return tmp_path / "groups.jsonl"


@pytest.mark.parametrize(
    ("weights", "expected"), [([1, 0], 2.217703), ([0, 1], 0.492465), ([1.5, 0.5], 1.786394)]
)
def test_the_loss_worked_by_hand(weights, expected):
    scores = torch.tensor([[60, 62, 50, 55, 10, 20, 15, 5], [12, 8, 30, 2, 40, 38, 41, 35]]) / 100
    tiers = torch.tensor([[1, 3, 1, 0.3, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0.3, 0.3, 0.3]])
    loss = weighted_loss(scores, tiers, torch.tensor([0, 4]), torch.tensor(weights).float(), 0.02)
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_copies_of_the_positive_and_padding_are_no_negatives():
    same = torch.tensor([[1.0, 0], [1, 0]])
    labels = torch.tensor([[1.0, 1, 0, 7, 8], [1, 1, 0, 7, 9]])
    assert TrajectoryLoss(None).calculate_loss([[same], [same], [same]], labels).item() == 0


def test_gradient_caching_changes_no_gradient(tiny_qwen):
    model = load_sentence_transformer(find_checkpoint(tiny_qwen), Profile(), "cpu", torch.float32)
    columns = [[p.text for p in PASSAGES[n : n + 4]] for n in (0, 4, 8)]
    labels = torch.tensor([[1.0 + n, 1, 3, n, 10 + n] for n in range(4)])
    loss = TrajectoryLoss(model, mini_batch_size=1)
    whole = [[model(model.preprocess(texts))["sentence_embedding"]] for texts in columns]
    expected = torch.autograd.grad(loss.calculate_loss(whole, labels), list(model.parameters()))
    loss([model.preprocess(texts) for texts in columns], labels).backward()
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(parameter.grad, gradient, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_two_towers_learn_and_the_folder_just_works(cli, groups, tiny_qwen, tmp_path):
    def found_by(model):
        index = Index.create(None, model)
        index.add(PASSAGES[:8])
        searcher = Searcher(index, 1, query_format="subquery")
        return sum(ids(searcher.session("Q").search(p.title).hits) == [p.id] for p in PASSAGES[:8])

    cli(
        "train",
        groups,
        "--model",
        tiny_qwen,
        "--out",
        tmp_path / "m",
        "--epochs",
        40,
        "--query-format",
        "subquery",
        *FAST,
    )
    assert found_by(tmp_path / "m") >= 7 > found_by(tiny_qwen)
    assert json.loads((tmp_path / "m/iter_profile.json").read_text())["query_format"] == "subquery"
    error = cli("train", groups, "--model", tiny_qwen, "--out", tmp_path / "m", fails=True)
    assert "already holds" in error


def assert_same_weights(one, other, start):
    weights = [load_file(folder / "model.safetensors") for folder in (one, other, start)]
    first, second, before = (
        torch.cat([w[k].float().flatten() for k in weights[0]]) for w in weights
    )
    assert (first - second).norm() < 0.02 * (first - before).norm()


@pytest.mark.slow
def test_two_processes_and_a_resumed_run_agree_with_one(cli, groups, tiny_qwen, tmp_path):
    arguments = ["train", groups, "--model", tiny_qwen, "--epochs", 4, "--save-steps", 1, *FAST]
    cli(*arguments, "--out", tmp_path / "one")
    shutil.copytree(
        tmp_path / "one/checkpoints/checkpoint-3", tmp_path / "resumed/checkpoints/checkpoint-3"
    )
    cli(*arguments, "--out", tmp_path / "resumed", "--resume")
    assert_same_weights(tmp_path / "one", tmp_path / "resumed", tiny_qwen)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*torchrun, "-m", "iter_plugins", *arguments, "--out", tmp_path / "two"]
    subprocess.run(list(map(str, command)), check=True, timeout=300)
    assert_same_weights(tmp_path / "one", tmp_path / "two", tiny_qwen)


@pytest.fixture
def untrained(tiny_qwen, tmp_path, log):
    """An index with a random encoder, and runs that always open the same passage for a topic."""
    index = Index.create(tmp_path / "kb", tiny_qwen)
    index.add(PASSAGES[:8])
    for n in range(160):
        with Searcher(index, 8, log=log).session(f"Question {n}") as session:
            session.search(PASSAGES[n % 4].title)
            session.visit(PASSAGES[n % 4].id)
    return index


@pytest.mark.slow
def test_learn_refuses_then_adopts_then_goes_back(cli, untrained, log, index):
    def in_use():
        return Searcher(Index.open(untrained.path)).pipeline.source.encoder.name

    learn = ("learn", log, "--index", untrained.path, "--most-uses", 0, "--json")
    assert "log more runs" in cli(*learn, "--min-questions", 99, fails=True)
    learn += ("--min-questions", 20)
    idle = cli(
        *learn, "--learning-rate", 1e-12, "--epochs", 1, "--query-format", "history+reasoning"
    )
    assert (idle["adopted"], in_use()) == (False, untrained.model)
    better = cli(*learn, "--learning-rate", 1e-2, "--epochs", 12, "--query-format", "subquery")
    assert (better["adopted"], in_use()) == (True, better["model"])
    with pytest.raises(IterError, match="not trained against"):
        Searcher(index, query_model=better["model"])
    with pytest.raises(IterError, match="queries only"):
        Index.create(None, better["model"])
    cli("learn", "--index", untrained.path, "--rollback")
    assert in_use() == untrained.model
    assert "nothing to roll back" in cli(
        "learn", "--index", untrained.path, "--rollback", fails=True
    )


def test_a_file_of_other_records_is_named(cli, index, tmp_path):
    arguments = ("train", DEMO / "corpus.jsonl", "--index", index.path, "--out", tmp_path / "m")
    assert "line 1: not a training group" in cli(*arguments, fails=True)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_first_steps_loss_by_hand_with_every_weight_in_play(tiny_qwen, tmp_path, is_frozen):
    index = Index.create(None, tiny_qwen, device="cpu")
    # A negative with the text of its positive has the same odds, so its weight shows in full.
    texts = [0, 0, 0, 0, 1, 1, 2]
    index.add(passages := [replace(PASSAGES[at], id=str(n)) for n, at in enumerate(texts)])
    a, b, c, d, e, f, g = passages
    mined = [
        Group("Q", [], "", a.title, a, {"redundancy": [b], "hard": [c], "weak": [d]}, 0, 1.5),
        Group("Q", [], "", e.title, e, {"weak": [f, g]}, 0, 0.5),
    ]
    settings = Settings(query_format="subquery", epochs=1, group_size=5, bf16=False)
    figures = train(mined, tmp_path / "m", index if is_frozen else str(tiny_qwen), settings)

    searcher = Searcher(index, query_format="subquery")
    queries = [searcher.search(one.subquery).encoded_query for one in mined]
    vectors = index.encoder.encode_passages([p.titled_text for p in passages])
    odds = np.exp((index.encoder.encode_queries(queries) @ vectors.T).astype(float) / 0.02)
    others = 1 if is_frozen else 2  # weak negatives are drawn twice, to fill their groups
    first = np.log(odds[0] @ [1, 3, 1, 0.6, 1, others, others] / odds[0, 0])
    second = np.log(odds[1] @ [1, 1, 1, others, 1, 0.6, 0.6] / odds[1, 4])
    assert figures["loss"] == pytest.approx((1.5 * first + 0.5 * second) / 2, abs=1e-4)


def test_a_group_has_three_of_each_strong_tier_and_weak_ones_for_the_rest():
    tiers = {"redundancy": PASSAGES[1:7], "hard": PASSAGES[7:13], "weak": PASSAGES[13:]}
    group = Group("Q", [], "", "q", PASSAGES[0], tiers, 0)
    members = members_of(group, Settings().group_size, random.Random(0))
    assert [weight for _, weight in members] == [1, 3, 3, 3, 1, 1, 1, 0.3, 0.3, 0.3]


@pytest.mark.parametrize(
    ("preset", "used", "steps", "rate"), [("small", 2, 3, 3e-5), ("paper", 33, 4, 1e-6)]
)
@pytest.mark.slow
def test_the_presets(cli, tiny_qwen, tmp_path, preset, used, steps, rate):
    one = Group("Q", [], "", "falcon", PASSAGES[0], {"weak": PASSAGES[1:3]}, 0)
    write_lines(tmp_path / "g.jsonl", [as_record(one)] * 33)
    options = ("--model", tiny_qwen, "--preset", preset, "--no-bf16", "--json")
    figures = cli("train", tmp_path / "g.jsonl", "--out", tmp_path / "m", *options)
    assert (figures["groups"], figures["steps"]) == (used, steps)
    # Adam moves a weight by the step's rate. So few have no warm-up, and the rates fall evenly.
    before, after = (
        load_file(folder / "model.safetensors") for folder in (tiny_qwen, tmp_path / "m")
    )
    moved = max((after[name] - before[name].float()).abs().max().item() for name in after)
    assert moved == pytest.approx(rate * (steps + 1) / 2, rel=0.15)


@pytest.mark.slow
def test_learn_never_trains_on_the_questions_that_it_compares_on(cli, untrained, log, monkeypatch):
    from iter_plugins.training import flywheel, trainer

    trained_on, train = [], trainer.train

    def noting(groups, *rest):
        trained_on.extend(groups)
        return train(trained_on, *rest)

    monkeypatch.setattr(trainer, "train", noting)
    outcome = cli("learn", log, "--index", untrained.path, "--min-questions", 20, "--json")
    assert len(trained_on) + outcome["held_out_runs"] == 160
    assert all(flywheel.fold_of(group.question.lower()) for group in trained_on)
