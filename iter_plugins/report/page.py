"""Putting the report together."""

from __future__ import annotations

import base64
import gzip
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from iter_plugins.core.errors import InputError
from iter_plugins.evaluation.metrics import count_repeats, mark_repeats, results_of
from iter_plugins.evaluation.run_files import RUN_SUFFIXES
from iter_plugins.history.records import Search
from iter_plugins.history.run import Run
from iter_plugins.report.charts import COLOURS, charts
from iter_plugins.report.diagnostics import Diagnostics


def write_report(
    paths: Sequence[Path], out: Path, read: Callable[[Sequence[Path]], Iterable[Run]]
) -> dict[str, Any]:
    """Write the page to `out`, and return all runs' figures, with each setting's in "settings".

    `read` gives the runs in one setting's paths. A setting without runs raises.
    """
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page: give {out} a name that ends in .html.")
    sources = _settings_in(paths)
    if len(sources) > len(COLOURS):
        raise InputError(
            f"A report compares up to {len(COLOURS)} settings, not {len(sources)}. Put the logs "
            "of one setting in one folder, and give the folder."
        )
    settings = {name: Diagnostics() for name in sources}
    together = Diagnostics()
    timelines = Timelines()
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
    """Return the paths of each setting, by its name, or by its path where names clash.

    A log or a folder is a setting, and so are the run files given from one folder. A folder with
    subfolders but no runs of its own, as `evaluate` writes, gives a setting for each subfolder.
    """
    found: dict[Path, list[Path]] = {}
    for path in paths:
        inside = sorted(path.iterdir()) if path.is_dir() else []
        folders = [entry for entry in inside if entry.is_dir() and not entry.name.startswith(".")]
        if folders and not any(entry.name.endswith(RUN_SUFFIXES) for entry in inside):
            found |= {folder: [folder] for folder in folders}
        else:
            found.setdefault(path.parent if path.suffix == ".json" else path, []).append(path)
    names = [path.resolve().name.partition(".jsonl")[0] for path in found]
    return {
        name if names.count(name) == 1 else str(path): files
        for name, (path, files) in zip(names, found.items(), strict=True)
    }


RUNS_PER_PACK = 50
"""So many runs are compressed together in the page."""
_LABEL_CHARS = 80
"""How much is shown of a title, of a visited text, or of a job's question."""
_QUESTION_CHARS = 200
"""How much of a question the list of runs shows."""
_SNIPPET_CHARS = 400
"""How much of a hit's text is shown."""


class Timelines:
    """Collects the page's list of runs, and the steps of each run in compressed packs."""

    def __init__(self) -> None:
        self._packs: list[str] = []
        self._unpacked: list[dict[str, Any]] = []
        self._rows: dict[tuple[str, int], dict[str, Any]] = {}
        self._times_asked: Counter[tuple[str, int]] = Counter()

    def add(self, setting: int, run: Run) -> None:
        """Add a run. Those of one question share a row, so that settings stand side by side."""
        question = run.question or f"Run {run.id}"
        if run.job and run.job.question not in ("", run.question):
            question = f"{run.job.question[:_LABEL_CHARS]} > {question}"
        self._times_asked[question, setting] += 1
        row = self._rows.setdefault(
            (question, self._times_asked[question, setting]),
            {"question": question[:_QUESTION_CHARS], "runs": {}},
        )
        repeats, _ = count_repeats(results_of(run))
        number = len(self._packs) * RUNS_PER_PACK + len(self._unpacked)
        row["runs"][setting] = [number, len(run.searches), repeats, len(run.visits)]
        self._unpacked.append({"question": question, "steps": list(_steps(run))})
        if len(self._unpacked) == RUNS_PER_PACK:
            self._pack()

    def finished(self) -> dict[str, Any]:
        """Pack the remaining runs, and return the data for the page's script."""
        self._pack()
        return {"rows": list(self._rows.values()), "packs": self._packs, "size": RUNS_PER_PACK}

    def _pack(self) -> None:
        """Compress the waiting runs into one more pack: gzipped JSON in base64."""
        packed = gzip.compress(json.dumps(self._unpacked).encode(), 6, mtime=0)
        self._packs.append(base64.b64encode(packed).decode())
        self._unpacked = []


def _steps(run: Run) -> Iterator[dict[str, Any]]:
    """Yield the run's reasoning, searches, visits and answers, as the page's script reads them."""
    marks = iter(mark_repeats(results_of(run)))
    opened = {label for visit in run.visits for label in visit.labels}
    for turn in run.turns:
        if turn.reasoning:
            yield {"kind": "reasoning", "text": turn.reasoning}
        for search in turn.searches:
            yield _search_step(search, next(marks), opened)
        for visit in turn.visits:
            yield {"kind": "visit", "text": f"{visit.id} {visit.titled_text[:_LABEL_CHARS]}"}
    if run.answer is not None:
        yield {"kind": "answer", "text": run.answer}
    if run.job and run.job.answer not in (None, run.answer):
        yield {"kind": "answer", "text": run.job.answer}


def _search_step(search: Search, repeats: Sequence[bool], opened: set[str]) -> dict[str, Any]:
    """Return a search's step. `repeats` says, for each hit, whether it was returned before."""
    shown = [snippet.text for snippet in search.snippets] or [hit.text for hit in search.hits]
    hits = [
        [
            hit.id,
            hit.title[:_LABEL_CHARS],
            repeated,
            hit.id in opened,
            text[:_SNIPPET_CHARS],
            hit.signals,
        ]
        for hit, repeated, text in zip(search.hits, repeats, shown, strict=False)
    ]
    asked = search.query if search.pattern is None else search.pattern
    return {
        "kind": "search" if search.pattern is None else "find",
        "text": " where ".join([asked, *search.where]),
        "hits": hits,
        "withheld": search.already_seen,
        "leads": [f"{lead.id} {lead.title[:_LABEL_CHARS]}" for lead in search.leads],
        "encoded": search.encoded_query,
    }
