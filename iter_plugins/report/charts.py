"""The report's charts, as SVG images that the page embeds."""

from __future__ import annotations

import base64
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from iter_plugins.report.diagnostics import OVERLAP_BINS, Diagnostics

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_SEARCHES_SHOWN = 30
"""The chart of new results ends at this search number."""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    image: str | None
    """A data URL. None where the runs hold nothing to draw."""


def charts(settings: Sequence[Diagnostics]) -> Iterator[Chart]:
    """Yield the report's charts. Each shows all settings, in the order of `COLOURS`."""
    ranks = [*map(str, range(1, 11)), "11+"]
    yield Chart(
        "New results by search number",
        f"The share of results that the run had not been given, up to search {_SEARCHES_SHOWN}.",
        _new_results(settings),
    )
    yield Chart(
        "Opened passages coming back",
        "How often a passage that the agent had already opened was returned again, by its rank.",
        _bars([setting.comeback_ranks for setting in settings], 1, ranks, "Rank", as_shares=False),
    )
    yield Chart(
        "Similarity of neighbouring sub-queries",
        "The words that two searches in a row have in common, of all their words.",
        _bars(
            [setting.overlaps for setting in settings],
            0,
            [f"{100 * n // OVERLAP_BINS}" for n in range(OVERLAP_BINS)],
            "Word overlap, from %",
        ),
    )
    yield Chart(
        "Delayed visits",
        "How many turns of searching lay between a passage's latest return and its first visit.",
        _bars(
            [setting.delays for setting in settings],
            0,
            ["0", "1", "2", "3", "4", "5+"],
            "Searches between",
        ),
    )
    yield Chart(
        "Visits per search",
        "How many of a search's results the agent went on to open.",
        _bars(
            [setting.visits_per_search for setting in settings], 0, ["0", "1", "2", "3+"], "Visits"
        ),
    )
    yield Chart(
        "Rank of opened passages",
        "Where a passage stood in the search that led to its first visit.",
        _bars([setting.visited_ranks for setting in settings], 1, ranks, "Rank"),
    )


def _new_results(settings: Sequence[Diagnostics]) -> str | None:
    """Return a line chart of the share of new results by search number, as a data URL.

    It is None without data.
    """
    axes = _axes("Search number", as_shares=True)
    for setting, colour in zip(settings, COLOURS, strict=False):
        numbers = sorted(n for n in setting.results_by_search if n <= _SEARCHES_SHOWN)
        shares = [setting.new_by_search[n] / setting.results_by_search[n] for n in numbers]
        axes.plot(numbers, shares, color=colour, marker="o", markersize=3.5)
    axes.set_ylim(0, 1.05)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _image(axes) if any(setting.results_by_search for setting in settings) else None


def _bars(
    counts: Sequence[Counter[int]],
    first: int,
    labels: Sequence[str],
    name: str,
    as_shares: bool = True,
) -> str | None:
    """Return a bar chart of each setting's counts as a data URL, or None without data.

    There is a bar for each value from `first` on. The last takes all larger values too.
    """
    if not any(counts):
        return None
    axes = _axes(name, as_shares)
    width = 0.8 / len(counts)
    for number, (count, colour) in enumerate(zip(counts, COLOURS, strict=False)):
        heights = np.zeros(len(labels))
        total = count.total() if as_shares else 1
        for value, times in count.items():
            heights[min(value - first, len(labels) - 1)] += times / total
        centres = np.arange(len(labels)) - 0.4 + (number + 0.5) * width
        axes.bar(centres, heights, width, color=colour)
    axes.set_xticks(range(len(labels)), labels)
    return _image(axes)


def _axes(name: str, as_shares: bool) -> Axes:
    """Return the axes of a new figure, with `name` along x, and shares or counts along y."""
    axes = Figure(figsize=(4.4, 2.4), layout="constrained").subplots()
    axes.set_xlabel(name)
    axes.spines[["top", "right"]].set_visible(False)
    if as_shares:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return axes


def _image(axes: Axes) -> str:
    """Return the axes' figure as the data URL of an SVG image."""
    figure = axes.get_figure(root=True)
    svg = io.BytesIO()
    assert figure is not None
    with rc_context({"svg.hashsalt": "iter_plugins"}):  # the same runs give the same file
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
