"""The entry point."""

from __future__ import annotations

import os
import sys
import warnings

import typer

from iter_plugins.cli import demo, evaluate, index, mine, replay, report, search, serve, train
from iter_plugins.cli.output import say
from iter_plugins.core.errors import IterError

app = typer.Typer(
    help="The retriever that remembers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    index.index,
    search.search,
    serve.serve,
    replay.replay,
    mine.mine,
    train.train,
    train.learn,
    evaluate.evaluate,
    report.report,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    # The libraries' own bars would draw over ours.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(arguments, prog_name="iter-plugins")
    except (IterError, OSError) as error:
        say(f"Error: {error}", stderr=True)
        sys.exit(1)
