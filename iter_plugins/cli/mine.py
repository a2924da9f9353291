"""`iter-plugins mine`, and the options that `learn` shares with it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from iter_plugins.cli import options
from iter_plugins.cli.output import progress, read_reporting, say, say_json
from iter_plugins.core.errors import InputError, check_choice, needs_extra
from iter_plugins.core.profile import Profile
from iter_plugins.core.tokens import EstimatedTokens
from iter_plugins.index.index import Index
from iter_plugins.ingest.files import read_records
from iter_plugins.ranking.formats import format_query
from iter_plugins.runs.questions import Labels, read_questions
from iter_plugins.runs.run_files import read_trajectories
from iter_plugins.training import judges
from iter_plugins.training.groups import as_flagembedding, group_of, write_lines
from iter_plugins.training.mining import RECIPES, Miner

if TYPE_CHECKING:
    from iter_plugins.evaluation.verdicts import Verdicts

Runs = Annotated[list[Path], Argument(help="Logs, run files, or folders of them.")]
Recipe = Annotated[str, Option(help=", ".join(RECIPES))]
Judge = Annotated[str, Option(help="all (every visit is useful), evidence or model.")]
Questions = Annotated[list[Path] | None, Option(help="TSV or replay runs, for the labels.")]
OnlyCorrect = Annotated[bool, Option("--only-correct", help="Drop runs with a wrong answer.")]
JudgeCache = Annotated[Path, Option(help="Where the model judge's verdicts are kept.")]
CACHE = Path("verdicts.sqlite")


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
    if out.resolve() in [path.resolve() for path in runs]:
        raise InputError(f"--out {out} would overwrite the runs. Choose another file.")
    usual = "subquery" if recipe.startswith("lrat") else "history"
    profile = Profile(query_tokens=8192).changed(query_format=query_format or usual)
    labels = Labels(read_questions(questions or [], qrels))
    chosen = make_judge(judge, labels, judge_model, base_url, judge_cache, concurrency)
    miner = Miner(chosen, recipe, labels=labels, only_correct=only_correct)
    if index:
        miner.lookup = Index.open(index).get
    elif corpus:
        named = {
            passage.id
            for run in read_trajectories(runs, lambda _: None)
            for passage in [*run.visits, *(hit for s in run.searches for hit in s.hits)]
        }
        passages = (record.passage for record in read_records([corpus]))
        miner.lookup = {passage.id: passage for passage in passages if passage.id in named}.get

    def written(record: dict[str, Any]) -> dict[str, Any]:
        if format == "groups":
            return record
        group = group_of(record)
        parts = (group.subquery, group.question, group.reasoning, group.earlier)
        return as_flagembedding(record, format_query(profile, EstimatedTokens(), *parts))

    problems: list[str] = []
    with progress("Mining runs") as advance:
        write_lines(out, map(written, miner.records(read_reporting(runs, problems, advance))))
    if as_json:
        say_json({**miner.found, "dropped": dict(miner.dropped), "problems": problems})
        return
    say(
        f"Wrote {out}: " + ", ".join(f"{n:,} {k.replace('_', ' ')}" for k, n in miner.found.items())
    )
    for reason, count in miner.dropped.items():
        say(f"Dropped {count:,} x {reason}")


def make_judge(
    name: str, labels: Labels, model: str | None, url: str | None, cache: Path, concurrency: int
) -> judges.Judge:
    check_choice("judge", name, ("all", "evidence", "model"))
    if name == "all":
        return judges.every_visit
    if name == "evidence":
        if not labels.has_evidence:
            raise InputError(
                "--judge evidence needs --qrels, or a replay set's runs as --questions."
            )
        return judges.evidence_judge(labels)
    if not model:
        raise InputError("--judge model needs --judge-model, and --base-url unless it is OpenAI's.")
    return judges.model_judge(verdicts(model, url, cache, concurrency).ask)


def verdicts(model: str, url: str | None, cache: Path, concurrency: int = 8) -> Verdicts:
    with needs_extra("openai"):
        from iter_plugins.evaluation.verdicts import Verdicts
    return Verdicts(model, cache, url, concurrency=concurrency)
