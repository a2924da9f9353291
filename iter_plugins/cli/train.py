"""`iter-plugins mine`, `train`, and `learn`, which does both."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from iter_plugins.cli import options
from iter_plugins.cli.output import progress, read_reporting, say, say_json
from iter_plugins.core.errors import InputError, check_choice, needs_extra
from iter_plugins.core.passages import Passage
from iter_plugins.encoders.profiles import Profile
from iter_plugins.evaluation import usefulness
from iter_plugins.evaluation.questions import Labels, read_questions
from iter_plugins.evaluation.run_files import read_trajectories
from iter_plugins.history.log import add_verdict
from iter_plugins.index.index import Index
from iter_plugins.ingest.files import read_records
from iter_plugins.ranking.formats import format_query
from iter_plugins.ranking.weights import LEARNT_FILE
from iter_plugins.text.tokens import EstimatedTokens
from iter_plugins.training import flywheel
from iter_plugins.training import ranker as ranker_flywheel
from iter_plugins.training.groups import as_flagembedding, group_of, read_groups, write_lines
from iter_plugins.training.mining import RECIPES, Miner
from iter_plugins.training.settings import settings_of

if TYPE_CHECKING:
    from iter_plugins.evaluation.verdicts import Verdicts


Runs = Annotated[list[Path], Argument(help="Logs, run files, or folders of them.")]
Recipe = Annotated[str, Option(help=", ".join(RECIPES))]
Judge = Annotated[str, Option(help="all (every visit and citation), evidence or model.")]
Questions = Annotated[list[Path] | None, Option(help="TSV or replay runs, for the labels.")]
OnlyCorrect = Annotated[bool, Option("--only-correct", help="Drop runs with a wrong answer.")]
JudgeCache = Annotated[Path, Option(help="Where the model judge's verdicts are kept.")]
CACHE = Path("verdicts.sqlite")
"""The default of `--judge-cache`."""


def mine(
    runs: Runs,
    out: Annotated[Path, Option(help="The JSONL file of groups to write.")],
    recipe: Recipe = "iter",
    judge: Judge = "all",
    index: Annotated[Path | None, Option(help="Take passage text from this index.")] = None,
    corpus: Annotated[Path | None, Option(help="Take passage text from this file.")] = None,
    questions: Questions = None,
    qrels: options.Qrels = None,
    only_correct: OnlyCorrect = False,
    format: Annotated[str, Option(help="groups (for train) or flagembedding.")] = "groups",
    query_format: options.QueryFormat = None,
    judge_model: options.JudgeModel = None,
    base_url: options.BaseUrl = None,
    judge_cache: JudgeCache = CACHE,
    concurrency: options.Concurrency = 8,
    as_json: options.AsJson = False,
) -> None:
    """Turn logged runs into training groups."""
    check_choice("format", format, ("groups", "flagembedding"))
    if out.exists() and any(out.resolve().is_relative_to(path.resolve()) for path in runs):
        raise InputError(f"--out {out} would overwrite the runs. Choose another file.")
    usual = "subquery" if recipe.startswith("lrat") else "history"
    profile = Profile(query_tokens=8192).changed(query_format=query_format or usual)
    labels = Labels(read_questions(questions or [], qrels))
    chosen = make_judge(judge, labels, judge_model, base_url, judge_cache, concurrency)
    miner = Miner(
        chosen, recipe, labels=labels, only_correct=only_correct, query_format=query_format
    )
    if index:
        miner.lookup = Index.open(index).get
    elif corpus:
        miner.lookup = _passages_named(runs, corpus).get

    def written(record: dict[str, Any]) -> dict[str, Any]:
        if format == "groups":
            return record
        group = group_of(record)
        parts = (group.subquery, group.question, group.reasoning, group.earlier)
        return as_flagembedding(record, format_query(profile, EstimatedTokens(), *parts))

    problems: list[str] = []
    with progress("Mining runs") as advance:
        write_lines(out, map(written, miner.records(read_reporting(runs, problems, advance))))
    for name in miner.without_question:
        problems.append(f"run {name}: it has no main question.")
        say(f"Skipped {problems[-1]}", stderr=True)
    if as_json:
        say_json({**miner.found, "dropped": dict(miner.dropped), "problems": problems})
        return
    counts = [f"{count:,} {name.replace('_', ' ')}" for name, count in miner.found.items()]
    say(f"Wrote {out}: {', '.join(counts)}")
    for reason, count in miner.dropped.items():
        say(f"Dropped {count:,} x {reason}")


def _passages_named(runs: list[Path], corpus: Path) -> dict[str, Passage]:
    """Return, by id, the corpus's passages that the runs opened or were shown."""
    named: set[str] = set()
    for run in read_trajectories(runs, lambda _: None):
        named.update(visit.id for visit in run.visits)
        named.update(hit.id for search in run.searches for hit in search.openable)
    passages = (record.passage for record in read_records([corpus]))
    return {passage.id: passage for passage in passages if passage.id in named}


def make_judge(
    name: str, labels: Labels, model: str | None, url: str | None, cache: Path, concurrency: int
) -> usefulness.Judge:
    """Return the judge that `--judge` names, or raise if an option that it needs is missing."""
    check_choice("judge", name, ("all", "evidence", "model"))
    if name == "all":
        return usefulness.every_visit
    if name == "evidence":
        if not labels.has_evidence:
            raise InputError(
                "--judge evidence needs --qrels, or a replay set's runs as --questions."
            )
        return usefulness.evidence_judge(labels)
    if not model:
        raise InputError("--judge model needs --judge-model, and --base-url unless it is OpenAI's.")
    return usefulness.model_judge(verdicts(model, url, cache, concurrency).ask)


def verdicts(model: str, url: str | None, cache: Path, concurrency: int = 8) -> Verdicts:
    """Return the chat model as a judge whose verdicts are kept in the file `cache`.

    It needs the openai extra.
    """
    with needs_extra("openai"):
        from iter_plugins.evaluation.verdicts import Verdicts
    return Verdicts(model, cache, url, concurrency=concurrency)


def verdict(
    log: Annotated[Path, Argument(help="The log that holds the run.")],
    run: Annotated[str, Argument(help="The run's id.")],
    good: Annotated[bool, Option("--good/--bad", help="What the user made of the answer.")],
    as_json: options.AsJson = False,
) -> None:
    """Add a user's verdict to a logged run."""
    add_verdict(log, run, good)
    if as_json:
        say_json({"run": run, "good": good})
    else:
        say(f"Added to {log}.")


Preset = Annotated[str, Option(help="auto (by the model's size), small or paper.")]
Epochs = Annotated[int | None, Option(help="Passes over the groups.")]
LearningRate = Annotated[float | None, Option(help="The peak, after 10% of warm-up.")]
BatchSize = Annotated[int | None, Option(help="Groups per step, over all processes.")]
MiniBatchSize = Annotated[int | None, Option(help="Lower it if memory runs out.")]
MostUses = Annotated[
    int | None, Option(help="How often a passage may be a positive; 0 is no limit.")
]


def train(
    groups: Annotated[list[Path], Argument(help="Files from `mine`, or FlagEmbedding's JSONL.")],
    out: Annotated[Path, Option(help="A new folder for the model.")],
    index: Annotated[Path | None, Option(help="Train the query side against this index.")] = None,
    model: Annotated[str | None, Option(help="Train both towers of this model.")] = None,
    preset: Preset = "auto",
    query_format: options.QueryFormat = None,
    epochs: Epochs = None,
    learning_rate: LearningRate = None,
    batch_size: BatchSize = None,
    most_uses: MostUses = None,
    mini_batch_size: MiniBatchSize = None,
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
        preset=preset,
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
    recipe: Recipe = "iter",
    judge: Judge = "all",
    questions: Questions = None,
    qrels: options.Qrels = None,
    only_correct: OnlyCorrect = False,
    judge_model: options.JudgeModel = None,
    base_url: options.BaseUrl = None,
    judge_cache: JudgeCache = CACHE,
    concurrency: options.Concurrency = 8,
    preset: Preset = "auto",
    query_format: options.QueryFormat = None,
    epochs: Epochs = None,
    learning_rate: LearningRate = None,
    batch_size: BatchSize = None,
    most_uses: MostUses = None,
    mini_batch_size: MiniBatchSize = None,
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
    if out:
        weights = out
    else:
        assert opened is not None
        weights = opened.learning_folder() / LEARNT_FILE
    if rollback and ranker:
        ranker_flywheel.roll_back(weights, is_in_index=out is None)
        _say_rolled_back(str(weights), "The earlier weights are back.", as_json=as_json)
        return
    if rollback and opened is not None:
        model = str(flywheel.roll_back(opened) or opened.model)
        _say_rolled_back(model, f"New searchers now use {model}.", as_json=as_json)
        return
    if not runs:
        raise InputError("Give the logs to learn from, or --rollback.")
    labels = Labels(read_questions(questions or [], qrels))
    chosen = make_judge(judge, labels, judge_model, base_url, judge_cache, concurrency)
    settings = settings_of(
        preset=preset,
        query_format=query_format or ("subquery" if recipe.startswith("lrat") else None),
        epochs=epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        most_uses=most_uses,
        mini_batch_size=mini_batch_size,
    )
    miner = Miner(
        chosen, recipe, labels=labels, only_correct=only_correct, query_format=query_format
    )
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
    else:
        _say_comparison(outcome, out, is_ranker=ranker)


def _say_rolled_back(model: str, message: str, *, as_json: bool) -> None:
    """Print the model that is now in use as JSON, or else the message."""
    if as_json:
        say_json({"model": model})
    else:
        say(message)


def _say_comparison(outcome: flywheel.Comparison, out: Path | None, *, is_ranker: bool) -> None:
    """Print the held-out figures, and whether the new model or ranker was adopted."""
    say(
        f"{outcome.measure.capitalize()} on {outcome.held_out_runs} held-out runs: "
        f"{outcome.current:.3f} now, {outcome.trained:.3f} trained, gain {outcome.gain:+.3f}."
    )
    if outcome.adopted:
        use = f'Pass ranker="{out}".' if out else "New searchers use it."
        undo = "--rollback --ranker" if is_ranker else "--rollback"
        say(f"Adopted {outcome.model}. {use} Undo with {undo}.")
    else:
        kept = "" if is_ranker else f" It is kept in {outcome.model}."
        say(f"Not adopted, as the interval is not above zero.{kept}")
