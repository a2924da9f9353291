"""Putting the report together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from iter_plugins.core.errors import InputError
from iter_plugins.history.run import Run
from iter_plugins.report.charts import COLOURS, charts
from iter_plugins.report.diagnostics import Diagnostics
from iter_plugins.report.timelines import Timelines
from iter_plugins.runs.run_files import RUN_SUFFIXES


def write_report(
    paths: Sequence[Path], out: Path, read: Callable[[Sequence[Path]], Iterable[Run]]
) -> dict[str, Any]:
    """Write the page, and return its figures: of all runs together, and of each setting."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page: give {out} a name that ends in .html.")
    sources = _settings_in(paths)
    if len(sources) > len(COLOURS):
        raise InputError(
            f"A report compares up to {len(COLOURS)} settings, not {len(sources)}. Put the logs "
            "of one setting in one folder, and give the folder."
        )
    settings = {name: Diagnostics() for name in sources}
    together, timelines = Diagnostics(), Timelines()
    for number, (name, files) in enumerate(sources.items()):
        for run in read(files):
            settings[name].add(run)
            together.add(run)
            timelines.add(number, run)
        if not settings[name].totals["runs"]:
            raise InputError(f"{files[0]} holds no runs. Give a log, or a folder of run files.")
    figures = {name: diagnostics.figures() for name, diagnostics in settings.items()}
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template("page.html").render(
        settings=figures,
        colours=COLOURS,
        charts=list(charts(list(settings.values()))),
        data=timelines.finished() | {"settings": list(settings)},
    )
    out.write_text(page, "utf-8", errors="replace")
    return together.figures() | {"settings": figures}


def _settings_in(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """A log or a folder is a setting, and so is each folder in the output of `evaluate`."""
    found: dict[Path, list[Path]] = {}
    for path in paths:
        inside = sorted(path.iterdir()) if path.is_dir() else []
        folders = [one for one in inside if one.is_dir() and not one.name.startswith(".")]
        if folders and not any(one.name.endswith(RUN_SUFFIXES) for one in inside):
            found |= {folder: [folder] for folder in folders}
        else:
            found.setdefault(path.parent if path.suffix == ".json" else path, []).append(path)
    names = [path.resolve().name.partition(".jsonl")[0] for path in found]
    return {
        name if names.count(name) == 1 else str(path): files
        for name, (path, files) in zip(names, found.items(), strict=True)
    }
