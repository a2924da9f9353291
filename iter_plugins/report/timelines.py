"""Each run as the page draws it. Runs are packed, and the browser unpacks those that are opened."""

from __future__ import annotations

import base64
import gzip
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from iter_plugins.history.run import Run
from iter_plugins.runs.metrics import count_repeats, mark_repeats, results_of

RUNS_PER_PACK = 50
_LABEL_CHARS, _QUESTION_CHARS, _SNIPPET_CHARS = 80, 200, 400


class Timelines:
    def __init__(self) -> None:
        self._packs: list[str] = []
        self._unpacked: list[dict[str, Any]] = []
        self._rows: dict[tuple[str, int], dict[str, Any]] = {}
        self._times_asked = Counter[tuple[str, int]]()

    def add(self, setting: int, run: Run) -> None:
        """Runs of one question share a row, so that settings can be read side by side."""
        question = run.question or f"Run {run.id}"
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
        self._pack()
        return {"rows": list(self._rows.values()), "packs": self._packs, "size": RUNS_PER_PACK}

    def _pack(self) -> None:
        packed = gzip.compress(json.dumps(self._unpacked).encode(), 6, mtime=0)
        self._packs.append(base64.b64encode(packed).decode())
        self._unpacked = []


def _steps(run: Run) -> Iterator[dict[str, Any]]:
    marks, opened = iter(mark_repeats(results_of(run))), {visit.id for visit in run.visits}
    for turn in run.turns:
        if turn.reasoning:
            yield {"kind": "reasoning", "text": turn.reasoning}
        for search in turn.searches:
            shown = [one.text for one in search.snippets] or [hit.text for hit in search.hits]
            hits = [
                [
                    hit.id,
                    hit.title[:_LABEL_CHARS],
                    repeated,
                    hit.id in opened,
                    text[:_SNIPPET_CHARS],
                    hit.signals,
                ]
                for hit, repeated, text in zip(search.hits, next(marks), shown, strict=False)
            ]
            yield {
                "kind": "search",
                "text": search.query,
                "hits": hits,
                "withheld": search.already_seen,
                "leads": [f"{lead.id} {lead.title[:_LABEL_CHARS]}" for lead in search.leads],
                "encoded": search.encoded_query,
            }
        for visit in turn.visits:
            yield {"kind": "visit", "text": f"{visit.id} {visit.titled_text[:_LABEL_CHARS]}"}
    if run.answer is not None:
        yield {"kind": "answer", "text": run.answer}
