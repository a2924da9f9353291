"""`iter-plugins report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from iter_plugins.cli import options
from iter_plugins.cli.output import progress, read_reporting, say, say_json
from iter_plugins.core.errors import needs_extra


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
    for name, one in figures["settings"].items():
        counts = ", ".join(f"{one[key]:,} {key}" for key in ("runs", "searches", "visits"))
        say(f"{name}: {counts}, {one['repeat_rate'] or 0:.1%} repeats")
    say(f"Wrote {out}.")
