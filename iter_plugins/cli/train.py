"""`iter-plugins train` and `iter-plugins learn`."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from iter_plugins.cli import mine, options
from iter_plugins.cli.output import read_reporting, say, say_json
from iter_plugins.core.errors import InputError, needs_extra
from iter_plugins.index.index import Index
from iter_plugins.ranking.weights import LEARNT_FILE
from iter_plugins.runs.questions import Labels, read_questions
from iter_plugins.training import flywheel, ranker_flywheel
from iter_plugins.training.groups import read_groups
from iter_plugins.training.mining import Miner
from iter_plugins.training.settings import settings_of

Preset = Annotated[str, Option(help="small (for models of MiniLM's size) or paper.")]
Epochs = Annotated[int | None, Option(help="Passes over the groups.")]
LearningRate = Annotated[float | None, Option(help="The peak, after 10% of warm-up.")]
BatchSize = Annotated[int | None, Option(help="Groups per step, over all processes.")]
MostUses = Annotated[
    int | None, Option(help="How often a passage may be a positive; 0 is no limit.")
]


def train(
    groups: Annotated[list[Path], Argument(help="Files from `mine`.")],
    out: Annotated[Path, Option(help="A new folder for the model.")],
    index: Annotated[Path | None, Option(help="Train the query side against this index.")] = None,
    model: Annotated[str | None, Option(help="Train both towers of this model.")] = None,
    preset: Preset = "small",
    query_format: options.QueryFormat = None,
    epochs: Epochs = None,
    learning_rate: LearningRate = None,
    batch_size: BatchSize = None,
    most_uses: MostUses = None,
    mini_batch_size: Annotated[int | None, Option(help="Lower it if memory runs out.")] = None,
    bf16: Annotated[bool | None, Option(help="Default: where the hardware has it.")] = None,
    save_steps: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    seed: int = 0,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Train an encoder. For several GPUs: torchrun --nproc-per-node N -m iter_plugins train."""
    if (index is None) == (model is None):
        raise InputError("Give --index to train the query side, or --model to train both towers.")
    settings = settings_of(
        preset,
        query_format=query_format,
        epochs=epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        most_uses=most_uses,
        mini_batch_size=mini_batch_size,
        bf16=bf16,
        save_steps=save_steps,
        seed=seed,
    )
    base = Index.open(index) if index else str(model)
    found = [group for path in groups for group in read_groups(path)]
    with needs_extra("train"):
        from iter_plugins.training import trainer
    with redirect_stdout(sys.stderr):
        figures = trainer.train(found, out, base, settings, resume=resume)
    if as_json:
        say_json({"model": str(out), **figures})
    else:
        use = "Searcher(index, query_model=...)" if index else "Index.create(path, model=...)"
        say(f"Trained on {figures['groups']:,} groups. Give {out} to {use}.")


def learn(
    index: Annotated[Path | None, Option(help="The index that should learn.")] = None,
    runs: Annotated[list[Path] | None, Argument(help="Logs, run files or folders.")] = None,
    rollback: Annotated[bool, Option("--rollback", help="Undo the last adoption.")] = False,
    ranker: Annotated[bool, Option("--ranker", help="Fit the ranker, not the encoder.")] = False,
    out: Annotated[
        Path | None, Option(help="With --ranker: the file, for a wrapped store.")
    ] = None,
    recipe: mine.Recipe = "iter",
    judge: mine.Judge = "all",
    questions: mine.Questions = None,
    qrels: options.Qrels = None,
    only_correct: mine.OnlyCorrect = False,
    judge_model: options.JudgeModel = None,
    base_url: options.BaseUrl = None,
    judge_cache: mine.JudgeCache = mine.CACHE,
    concurrency: options.Concurrency = 8,
    preset: Preset = "small",
    query_format: options.QueryFormat = None,
    epochs: Epochs = None,
    learning_rate: LearningRate = None,
    batch_size: BatchSize = None,
    most_uses: MostUses = None,
    k: options.K = 3,
    min_questions: Annotated[
        int, Option(help="Held-out questions needed.")
    ] = flywheel.MIN_QUESTIONS,
    as_json: options.AsJson = False,
) -> None:
    """Train the query encoder or fit the ranker from logs, and adopt it if it is better."""
    if (out and not ranker) or not (index or out):
        raise InputError("Give --index or, to fit a wrapped store's ranker, --ranker --out FILE.")
    opened = Index.open(index) if index else None
    weights = out or Path(index or "", LEARNT_FILE)
    if rollback and ranker:
        ranker_flywheel.roll_back(weights, is_in_index=out is None)
        say_json({"model": str(weights)}) if as_json else say("The earlier weights are back.")
        return
    if rollback and opened is not None:
        model = str(flywheel.roll_back(opened) or opened.model)
        say_json({"model": model}) if as_json else say(f"New searchers now use {model}.")
        return
    if not runs:
        raise InputError("Give the logs to learn from, or --rollback.")
    labels = Labels(read_questions(questions or [], qrels))
    chosen = mine.make_judge(judge, labels, judge_model, base_url, judge_cache, concurrency)
    settings = settings_of(
        preset,
        query_format=query_format or ("subquery" if recipe.startswith("lrat") else None),
        epochs=epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        most_uses=most_uses,
    )
    miner = Miner(chosen, recipe, labels=labels, only_correct=only_correct)
    if opened is not None:
        miner.lookup = opened.get
    problems: list[str] = []
    read = partial(read_reporting, runs, problems)
    if ranker or opened is None:
        outcome = ranker_flywheel.learn(weights, read(), miner, opened, k, min_questions)
    else:
        with needs_extra("train"), redirect_stdout(sys.stderr):
            outcome = flywheel.learn(opened, read, miner, settings, k, min_questions)
    if as_json:
        say_json(outcome)
        return
    say(
        f"{outcome.measure.capitalize()} on {outcome.held_out_runs} held-out runs: "
        f"{outcome.current:.3f} now, {outcome.trained:.3f} trained, gain {outcome.gain:+.3f}."
    )
    if outcome.adopted:
        use = f'Pass ranker="{out}".' if out else "New searchers use it."
        say(f"Adopted {outcome.model}. {use} Undo with --rollback{' --ranker' * ranker}.")
    else:
        kept = "" if ranker else f" It is kept in {outcome.model}."
        say(f"Not adopted, as the interval is not above zero.{kept}")
