"""Training groups, their weights, and their files."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from iter_plugins.core.errors import InputError
from iter_plugins.core.passages import Hit, Passage
from iter_plugins.history.records import Search, Turn, Visit
from iter_plugins.system.files import json_lines, replacing

GROUPS_VERSION = 1
TIER_WEIGHTS = {"redundancy": 3.0, "hard": 1.0, "weak": 0.3, "unvisited": 1.0}
_NOT_STORED = (
    "text_digest",
    "original",
    "part",
    "signals",
    "leads",
    "copies",
    "snippets",
    "considered",
    "pattern",
    "where",
    "covers",
    "listed",
)
_FLAG_NAMES = {
    "redundancy": "neg_diversity",
    "hard": "neg_hard",
    "weak": "neg_weak",
    "unvisited": "neg",
}


@dataclass
class Group:
    """One positive with its negatives. The query is kept in parts, so any format can be trained."""

    question: str
    earlier: list[Turn]
    reasoning: str
    subquery: str
    positive: Passage
    negatives: dict[str, list[Passage]]
    reasoning_tokens: int
    weight: float = 1.0


def instance_weights(lengths: Sequence[int]) -> list[float]:
    """More reasoning after a visit means more weight. The mean is 1, and so is no reasoning."""
    known = [length for length in lengths if length]
    if not known:
        return [1.0] * len(lengths)
    median = statistics.median(known)
    raw = {length: 1 - math.exp(-math.log(2) * length / median) for length in known}
    mean = statistics.fmean(raw[length] for length in known)
    return [raw[length] / mean if length else 1.0 for length in lengths]


def as_record(group: Group) -> dict[str, Any]:
    def stored(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in fields if name not in _NOT_STORED}

    return {"version": GROUPS_VERSION, **asdict(group, dict_factory=stored)}


def as_flagembedding(record: dict[str, Any], query: str) -> dict[str, Any]:
    """The JSONL that both papers' trainers read."""

    def columns(name: str, passages: Iterable[dict[str, Any]]) -> dict[str, list[str]]:
        parsed = [Passage(**passage) for passage in passages]
        return {name: [p.titled_text for p in parsed], f"{name}_id": [p.id for p in parsed]}

    line: dict[str, Any] = {"query": query, **columns("pos", [record["positive"]])}
    negatives = record["negatives"]
    if "unvisited" in negatives:  # LRAT's file has one kind
        negatives = {"unvisited": negatives.get("hard", []) + negatives["unvisited"]}
    for tier, passages in negatives.items():
        line |= columns(_FLAG_NAMES[tier], passages)
    return line | {"reasoning_len": record["reasoning_tokens"], "reweight_rate": record["weight"]}


def group_of(record: dict[str, Any]) -> Group:
    def turn(stored: dict[str, Any]) -> Turn:
        searches = [Search(s["query"], [Hit(**h) for h in s["hits"]]) for s in stored["searches"]]
        visits = [Visit(**visit) for visit in stored["visits"]]
        return Turn(stored["id"], None, stored["reasoning"], searches, visits)

    return Group(
        record["question"],
        [turn(stored) for stored in record["earlier"]],
        record["reasoning"],
        record["subquery"],
        Passage(**record["positive"]),
        {tier: [Passage(**p) for p in found] for tier, found in record["negatives"].items()},
        record["reasoning_tokens"],
        record["weight"],
    )


def read_groups(path: Path) -> Iterator[Group]:
    for place, record in json_lines(path):
        try:
            if record["version"] > GROUPS_VERSION:
                raise InputError(f"{place}: written by a newer release. Upgrade iter-plugins.")
            yield group_of(record)
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{place}: not a training group ({error!r}). Make the file with "
                "`iter-plugins mine`, in its default format."
            ) from None


def write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with replacing(path) as unfinished, unfinished.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
