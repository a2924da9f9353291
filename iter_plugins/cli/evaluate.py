"""`iter-plugins evaluate` and `iter-plugins report`."""

from __future__ import annotations

import inspect
import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from iter_plugins.cli import options
from iter_plugins.cli.output import progress, read_reporting, say, say_json, say_table
from iter_plugins.core.errors import InputError, check_choice, needs_extra
from iter_plugins.core.limits import USUAL_K
from iter_plugins.encoders.profiles import LEXICAL_WEIGHT
from iter_plugins.evaluation import experiment
from iter_plugins.evaluation.grep import GREP_TOOLS
from iter_plugins.evaluation.replay import without_history
from iter_plugins.evaluation.scores import Scores
from iter_plugins.index.index import Index
from iter_plugins.searcher import Searcher
from iter_plugins.sources.index import LexicalSource
from iter_plugins.tools.toolset import TOOLS

_BASELINES = ("grep", "bm25", "dense", "hybrid")
_BUILT_IN = (*_BASELINES, "ours")
_OPTIONS = [name for name in inspect.signature(Searcher).parameters if "filter" not in name]
"""What `--retriever NAME:option=value` may set."""
_RETRIES = 8
"""How often a failed request to the agent's model is repeated."""
_FORMATS = {
    "success": ".3f",
    "p_value": ".3g",
    "recall_searched": ".3f",
    "recall_visited": ".3f",
    "searches": ".1f",
    "tokens": ",.0f",
    "characters": ",.0f",
    "repeats": ".0%",
    "citations_hold": ".0%",
    "failed": "",
    "unjudged": "",
}
"""The fields of `Scores` that are printed, in order, each with its format."""


def evaluate(
    questions: Annotated[Path, Argument(help="TSV (id, question, answer), or replay runs.")],
    index: Annotated[Path, Option(help="The index to search.")],
    model: Annotated[str, Option(help="The chat model of the agent.")],
    out: Annotated[Path, Option(help="Gets a folder of runs for each retriever.")],
    base_url: options.BaseUrl = None,
    retriever: Annotated[
        list[str] | None,
        Option(
            help="Once for each to compare: grep, bm25, dense, hybrid, ours, or "
            "NAME:option=value,... Default: dense and ours."
        ),
    ] = None,
    qrels: options.Qrels = None,
    k: options.ToolK = None,
    find: Annotated[bool, Option(help="Give all but the baselines the tool find.")] = False,
    field: options.Fields = None,
    reply_tokens: options.ReplyTokens = None,
    limit: Annotated[int | None, Option(help="Only the first so many questions.")] = None,
    max_turns: Annotated[int, Option(help="Model replies in a run.")] = 50,
    request: Annotated[str, Option(help='More request fields: {"temperature": 0.6}.')] = "{}",
    api: Annotated[
        str, Option(help="chat, responses, or auto: chat unless it is refused.")
    ] = "auto",
    concurrency: options.Concurrency = 8,
    judge_model: options.JudgeModel = None,
    judge_url: Annotated[str | None, Option(help="Default: --base-url.")] = None,
    interface: Annotated[
        str, Option(help="snippets, or paper: each hit's first 64 tokens, and no leads.")
    ] = "snippets",
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a research agent with each retriever, and compare. Run it again to resume."""
    with needs_extra("openai"):
        from iter_plugins.encoders.remote import connect
        from iter_plugins.evaluation.research_agent import ResearchAgent

    fields = options.json_object("--request", request)
    client = connect(base_url, retries=_RETRIES)
    open_index = cache(Index.open)
    agents: dict[str, ResearchAgent] = {}
    settings: dict[str, dict[str, Any]] = {}
    style = options.given(reply_tokens=reply_tokens, metadata=options.fields_in(field))
    if interface != "snippets":
        style["interface"] = interface
    for text in retriever or ["dense", "ours"]:
        name, chosen = _parsed(text)
        if name in agents:
            raise InputError(f"Two retrievers are named {name!r}. Give each its own name.")
        source = open_index(chosen.pop("index", index), device=device)
        chosen = {"k": USUAL_K if k is None else k} | chosen
        if interface == "paper" and name not in _BASELINES:
            chosen = _as_published(source) | chosen
        searcher = _searcher(name, source, chosen)
        tools: Any = dict(style)
        if find and name not in _BASELINES:
            tools["find"] = True
        table = GREP_TOOLS if name == "grep" else TOOLS
        agents[name] = ResearchAgent(searcher, client, model, max_turns, fields, tools, table, api)
        settings[name] = {"model": model, "max_turns": max_turns, "request": fields} | chosen
        settings[name] |= {"index": searcher.pipeline.source.name, "encoder": source.model}
        settings[name] |= tools
    with progress("Researching") as advance:
        scores = experiment.evaluate(
            questions,
            agents,
            out,
            qrels=qrels,
            limit=limit,
            concurrency=concurrency,
            judge_model=judge_model,
            judge_url=judge_url or base_url,
            settings=settings,
            progress=advance,
        )
    if as_json:
        say_json({"out": str(out), "settings": scores})
    else:
        _print(scores, out)


def _parsed(text: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the options in a `--retriever` value: NAME or NAME:option=value,...

    Raises `InputError` for an unknown option, or for a bare name that is not built in.
    """
    name, _, listed = text.partition(":")
    if not listed:
        check_choice("retriever", name, [*_BUILT_IN, "NAME:option=value,..."])
    chosen: dict[str, Any] = {}
    for part in filter(None, listed.split(",")):
        key, _, value = part.partition("=")
        key = key.strip().replace("-", "_")
        check_choice("retriever option", key, ["index", "k"] if name == "bm25" else _OPTIONS)
        chosen[key] = value.strip()
        if key in ("k", "context_weight", "lexical_weight", "use_reasoning"):
            with suppress(ValueError):
                chosen[key] = json.loads(value.lower())
    return name, chosen


def _as_published(index: Index) -> dict[str, Any]:
    """Return the options with which the papers evaluate their models, or none for other models.

    The papers show repeats, and rank by vectors alone.
    """
    ranks_alone = index.model is not None and index.encoder.profile.finds_identifiers
    return {"repeats": "show", "lexical_weight": 0} if ranks_alone else {}


def _searcher(name: str, index: Index, chosen: dict[str, Any]) -> Searcher:
    """Return the named retriever's searcher, with the chosen options on top of its own."""
    if name == "bm25":
        return Searcher(LexicalSource(index), **chosen)
    plain = without_history(index)
    base = {"dense": plain, "hybrid": plain | {"lexical_weight": LEXICAL_WEIGHT}}.get(name, {})
    return Searcher(index, **base | chosen)


def _print(scores: dict[str, Scores], out: Path) -> None:
    """Print the table of each retriever's scores, and the command that reports on `out`."""
    first = next(iter(scores))
    say(f"{scores[first].runs} questions. 95% intervals; McNemar's p is against {first}.\n")
    rows = []
    for figure, spec in _FORMATS.items():
        values = [getattr(of_setting, figure) for of_setting in scores.values()]
        cells = ["-" if value is None else f"{value:{spec}}" for value in values]
        rows.append([figure.replace("_", " "), *cells])
    say_table(["", *scores], rows)
    say(f"\nTo see the runs: iter-plugins report {out} --out report.html")


def report(
    runs: Annotated[list[Path], Argument(help="A log or a folder of runs for each setting.")],
    out: Annotated[Path, Option(help="The HTML file to write.")] = Path("report.html"),
    as_json: options.AsJson = False,
) -> None:
    """Show logged runs as one web page that works offline."""
    with needs_extra("report"):
        from iter_plugins.report.page import write_report

    problems: list[str] = []
    with progress("Reading runs") as advance:
        figures = write_report(runs, out, lambda paths: read_reporting(paths, problems, advance))
    if as_json:
        say_json({"report": str(out), **figures, "problems": problems})
        return
    for name, setting in figures["settings"].items():
        counts = ", ".join(f"{setting[key]:,} {key}" for key in ("runs", "searches", "visits"))
        say(f"{name}: {counts}, {setting['repeat_rate'] or 0:.1%} repeats")
    say(f"Wrote {out}.")
