"""The entry point, and `iter-plugins demo`."""

from __future__ import annotations

import os
import sys
import textwrap
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from iter_plugins.cli import evaluate, index, options, replay, search, serve, train
from iter_plugins.cli.output import progress, say, say_json, say_table
from iter_plugins.core.errors import IterError, needs_extra
from iter_plugins.encoders.profiles import SMALL_MODEL

_SCRIPTED = (
    "The chat model is scripted: it makes the same searches whatever comes back. The agent loop, "
    "the encoder and both retrievers are real, and the corpus is invented."
)


def demo(model: options.Model = SMALL_MODEL, as_json: options.AsJson = False) -> None:
    """Run one LangChain agent with a plain retriever and with ours. Needs no key and no data."""
    with needs_extra("langchain"):
        from iter_plugins.demo.comparison import compare

    with progress("Loading the encoder and running the agent"):
        outcome = compare(model)
    if as_json:
        say_json({"note": _SCRIPTED, **vars(outcome)})
        return
    say(_SCRIPTED, "dim")
    say(f"\nQuestion: {outcome.question}", "bold")
    for number, query in enumerate(outcome.queries):
        say(f"\nSearch {number + 1}: {query}", "bold")
        columns = [
            [f"{hit.status:8}  {hit.title}" for hit in searches[number]]
            for searches in outcome.results.values()
        ]
        say_table([name.ljust(42) for name in outcome.results], zip(*columns, strict=False))
    say("\nWith our own tools, the agent reads this for search 2:\n", "bold")
    say(textwrap.indent(outcome.tool_text, "    ") + "\n")
    for call, text in outcome.other_tools.items():
        say(f"And for {call}:\n", "bold")
        say(textwrap.indent(text, "    ") + "\n")
    for name, searches in outcome.results.items():
        statuses = [hit.status for hits in searches for hit in hits]
        say(
            f"{name}: {statuses.count('evidence')} of {outcome.facts} facts found, "
            f"{statuses.count('repeat')} of {len(statuses)} results were repeats."
        )


app = typer.Typer(
    help="The retriever that remembers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    """Print the version and exit, if it is asked for."""
    if is_asked:
        say(f"iter-plugins {version('iter-plugins')}")
        raise typer.Exit


@app.callback()
def _options_of_all_commands(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


for command in (
    demo,
    index.index,
    index.encode,
    index.copy,
    index.info,
    index.ls,
    index.show,
    index.delete,
    search.search,
    serve.serve,
    replay.replay,
    train.verdict,
    train.mine,
    train.train,
    train.learn,
    evaluate.evaluate,
    evaluate.report,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. On an `IterError` or `OSError`, print its message and exit with 1."""
    # The libraries' own bars would draw over ours.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(arguments, prog_name="iter-plugins")
    except (IterError, OSError) as error:
        say(f"Error: {error}", stderr=True)
        sys.exit(1)
