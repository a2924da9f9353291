"""`iter-plugins replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from iter_plugins.cli import options
from iter_plugins.cli.index import add_with_progress
from iter_plugins.cli.output import progress, say, say_json, say_table
from iter_plugins.evaluation import replay as replaying
from iter_plugins.index.index import open_or_create
from iter_plugins.runs.recorded import read_runs
from iter_plugins.searcher import Searcher


def replay(
    folder: Annotated[Path, Argument(help="Holds corpus.jsonl, and the runs as SPLIT.jsonl.")],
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
    reranker: options.Reranker = None,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Replay recorded searches, and show what each part of the retriever adds."""
    runs = read_runs(folder / f"{split}.jsonl")
    settings = options.given(
        repeats=repeats,
        context_weight=context_weight,
        lexical_weight=lexical_weight,
        query_format=query_format,
        query_model=query_model,
        reranker=reranker,
    )
    with open_or_create(index, model, device=device) as opened:
        Searcher(opened, k, **settings)  # refuse a bad option before the corpus is encoded
        if not len(opened) or (folder / "corpus.jsonl").exists():
            add_with_progress(opened, [folder / "corpus.jsonl"], split=sections or None)
    if log:
        searcher = Searcher(opened, k, log=log, **settings)
        with progress("Simulating", len(runs)) as advance:
            for run in runs:
                replaying.simulate(searcher, run)
                advance()
        summary = f"Appended {len(runs)} simulated runs to {log}."
        say_json({"runs": len(runs), "log": str(log)}) if as_json else say(summary)
        return
    with progress("Replaying", len(runs)) as advance:
        rows = replaying.replay(opened, runs, k, settings, advance, with_parts=parts)
    if as_json:
        say_json({"runs": len(runs), "k": k, "model": opened.model, "settings": rows})
        return
    say(f"{len(runs)} runs at k={k} with {opened.model}. 95% intervals, bootstrapped by group.\n")
    say_table(
        ["Retriever", "Evidence recall", "Gain over plain", "Repeats"],
        [(r.setting, f"{r.recall:.3f}", f"{r.gain:+.3f}", f"{r.repeats:.0%}") for r in rows],
    )
    say(
        f"\nThe search tool listed {rows[-1].listed:.3f} of the evidence, leads included, in "
        f"{rows[-1].characters:,.0f} characters a search."
    )
