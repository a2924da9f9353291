"""`iter-plugins replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from iter_plugins.cli import options, train
from iter_plugins.cli.index import add_with_progress
from iter_plugins.cli.output import progress, read_reporting, say, say_json, say_table
from iter_plugins.core.errors import InputError
from iter_plugins.evaluation import replay as replaying
from iter_plugins.evaluation.questions import RecordedRun, normalised, read_runs
from iter_plugins.evaluation.usefulness import cited_in_answer, facts_of
from iter_plugins.index.engines import has_index
from iter_plugins.index.opening import open_or_create
from iter_plugins.searcher import Searcher

_FROM_LOG = (
    "Evidence here is what the agent opened or cited. It could only do that with what the log's "
    "own retriever showed it, so that setting is favoured: another's finds count for nothing."
)
_JUDGED = (
    "Evidence here is what the judge accepted of all that any setting returned. The queries are "
    "still those that the agent wrote after the results of the log's own retriever."
)


def replay(
    folder: Annotated[
        Path, Argument(help="Holds corpus.jsonl and SPLIT.jsonl. Or a log of yours.")
    ],
    split: Annotated[str, Option(help="Which runs to replay.")] = "test",
    index: Annotated[Path | None, Option(help="Keep the index here for the next time.")] = None,
    model: options.Model = "auto",
    k: options.K = 3,
    repeats: options.Repeats = None,
    context_weight: options.ContextWeight = None,
    lexical_weight: options.LexicalWeight = None,
    query_format: options.QueryFormat = None,
    query_model: options.QueryModel = None,
    parts: Annotated[bool, Option(help="Also replay each part alone.")] = True,
    sections: Annotated[bool, Option("--sections", help="Split the corpus's records.")] = False,
    log: Annotated[Path | None, Option(help="Log runs of a simulated reader instead.")] = None,
    ranker: options.Ranker = None,
    reranker: options.Reranker = None,
    judge_model: options.JudgeModel = None,
    base_url: options.BaseUrl = None,
    judge_cache: train.JudgeCache = train.CACHE,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Replay recorded searches, and show what each part of the retriever adds."""
    judge = train.verdicts(judge_model, base_url, judge_cache).ask if judge_model else None
    is_log = folder.is_file()
    if is_log:
        if index is None or not has_index(index):
            raise InputError("To replay a log, give the index that it searched with --index.")
        runs = _logged_runs(folder, needs_useful=judge is None)
    else:
        runs = read_runs(_split_file(folder, split))
    settings = options.given(
        repeats=repeats,
        context_weight=context_weight,
        lexical_weight=lexical_weight,
        query_format=query_format,
        query_model=query_model,
        ranker=ranker,
        reranker=reranker,
    )
    with open_or_create(index, options.model_named(model), device=device) as opened:
        Searcher(opened, k, **settings)  # refuse a bad option before the corpus is encoded
        if (not is_log and not len(opened)) or (folder / "corpus.jsonl").exists():
            add_with_progress(
                opened, [folder / "corpus.jsonl"], split=sections or None, replace=True
            )
    if log:
        _simulate(Searcher(opened, k, log=log, **settings), runs, log, as_json=as_json)
        return
    with progress("Replaying", len(runs)) as advance:
        rows = replaying.replay(opened, runs, k, settings, advance, parts, judge)
    note = ""
    if judge:
        note = _JUDGED
    elif is_log:
        note = _FROM_LOG
    if as_json:
        say_json({"runs": len(runs), "k": k, "model": opened.model, "settings": rows, "note": note})
        return
    model = opened.model or "words alone"
    say(f"{len(runs)} runs at k={k} with {model}. 95% intervals, bootstrapped by group.\n")
    _say_figures(rows)
    if note:
        say(note)


def _split_file(folder: Path, split: str) -> Path:
    """Return the file of the split's runs. For "test", questions.jsonl may stand in."""
    named = folder / f"{split}.jsonl"
    fallback = folder / "questions.jsonl"
    if split == "test" and not named.is_file() and fallback.is_file():
        return fallback
    return named


def _simulate(searcher: Searcher, runs: list[RecordedRun], log: Path, *, as_json: bool) -> None:
    """Play the runs with a simulated reader, on a searcher that writes to `log`, and say so."""
    with progress("Simulating", len(runs)) as advance:
        for run in runs:
            replaying.simulate(searcher, run)
            advance()
    if as_json:
        say_json({"runs": len(runs), "log": str(log)})
    else:
        say(f"Appended {len(runs)} simulated runs to {log}.")


def _say_figures(rows: list[replaying.Replayed]) -> None:
    """Print the table of settings, and what the search tool listed with the last of them."""
    say_table(
        ["Retriever", "Evidence recall", "Gain over plain", "Repeats", "Earliness"],
        [
            (
                row.setting,
                f"{row.recall:.3f}",
                f"{row.gain:+.3f}",
                f"{row.repeats:.0%}",
                f"{row.earliness:.3f}",
            )
            for row in rows
        ],
    )
    say(
        f"\nThe search tool listed {rows[-1].listed:.3f} of the evidence, leads included, in "
        f"{rows[-1].characters:,.0f} characters a search."
    )


def _logged_runs(log: Path, *, needs_useful: bool) -> list[RecordedRun]:
    """Return the log's runs that searched, with what was opened or cited as evidence.

    Runs with a bad verdict are left out, and with `needs_useful` so are those with no evidence.
    Raises `InputError` if none is left.
    """
    runs: list[RecordedRun] = []
    for run in read_reporting([log], []):
        if run.verdict is False:
            continue
        evidence = facts_of(run, [*run.visits, *cited_in_answer(run)])
        recorded = RecordedRun.of(run, evidence, normalised(run.question))
        if recorded.searches and (evidence or not needs_useful):
            runs.append(recorded)
    if runs:
        return runs
    raise InputError(
        f"No run of {log} searched and then opened or cited a passage. Give --judge-model, to have "
        "a model say what is useful."
    )
