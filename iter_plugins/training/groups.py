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
from iter_plugins.core.passages import Hit, Passage, digest
from iter_plugins.history.records import Search, Turn, Visit
from iter_plugins.system.files import json_lines, replacing

GROUPS_VERSION = 1
TIER_WEIGHTS = {"redundancy": 3.0, "hard": 1.0, "weak": 0.3, "unvisited": 1.0}
"""How much a negative of each tier weighs in the loss."""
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
    "written_query",
    "full_text",
)
"""The fields of a group and of its parts that its record leaves out."""
_FLAG_NAMES = {
    "redundancy": "neg_diversity",
    "hard": "neg_hard",
    "weak": "neg_weak",
    "unvisited": "neg",
}
"""Each tier's column in FlagEmbedding's JSONL."""


@dataclass
class Group:
    """One positive with its negatives. The query is kept in parts, so any format can be trained."""

    question: str
    earlier: list[Turn]
    reasoning: str
    subquery: str
    positive: Passage
    negatives: dict[str, list[Passage]]
    """By tier, as in `TIER_WEIGHTS`."""
    reasoning_tokens: int
    """The length of the reasoning that followed the reading of the positive."""
    weight: float = 1.0
    written_query: str = ""
    """From the papers' JSONL, which has the query in its format and not in parts."""


def instance_weights(lengths: Sequence[int]) -> list[float]:
    """Return each group's weight in the loss, given the length of the reasoning after its visit.

    More reasoning means more weight. The mean weight is 1, and so is that of no reasoning.
    """
    known = [length for length in lengths if length]
    if not known:
        return [1.0] * len(lengths)
    median = statistics.median(known)
    raw = {length: 1 - math.exp(-math.log(2) * length / median) for length in known}
    mean = statistics.fmean(raw[length] for length in known)
    return [raw[length] / mean if length else 1.0 for length in lengths]


def as_record(group: Group) -> dict[str, Any]:
    """Return the group as the JSON of one line in a file of groups."""

    def stored(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in fields if name not in _NOT_STORED}

    return {"version": GROUPS_VERSION, **asdict(group, dict_factory=stored)}


def as_flagembedding(record: dict[str, Any], query: str) -> dict[str, Any]:
    """Return a group's record as a line of the JSONL that both papers' trainers read."""

    def columns(name: str, passages: Iterable[dict[str, Any]]) -> dict[str, list[str]]:
        parsed = [Passage(**passage) for passage in passages]
        return {
            name: [passage.titled_text for passage in parsed],
            f"{name}_id": [passage.id for passage in parsed],
        }

    line: dict[str, Any] = {"query": query, **columns("pos", [record["positive"]])}
    negatives = record["negatives"]
    if "unvisited" in negatives:  # LRAT's file has one kind
        negatives = {"unvisited": negatives.get("hard", []) + negatives["unvisited"]}
    for tier, passages in negatives.items():
        line |= columns(_FLAG_NAMES[tier], passages)
    return line | {"reasoning_len": record["reasoning_tokens"], "reweight_rate": record["weight"]}


def group_of(record: dict[str, Any]) -> Group:
    """Return the group that `as_record` stored."""

    def turn(stored: dict[str, Any]) -> Turn:
        searches = [
            Search(search["query"], [Hit(**hit) for hit in search["hits"]])
            for search in stored["searches"]
        ]
        visits = [Visit(**visit) for visit in stored["visits"]]
        return Turn(stored["id"], None, stored["reasoning"], searches, visits)

    return Group(
        record["question"],
        [turn(stored) for stored in record["earlier"]],
        record["reasoning"],
        record["subquery"],
        Passage(**record["positive"]),
        {
            tier: [Passage(**passage) for passage in found]
            for tier, found in record["negatives"].items()
        },
        record["reasoning_tokens"],
        record["weight"],
    )


def read_groups(path: Path) -> Iterator[Group]:
    """Yield the groups in a file from `mine`, or in FlagEmbedding's JSONL."""
    for place, record in json_lines(path):
        try:
            if "pos" in record:
                yield from _of_flagembedding(record)
                continue
            if record["version"] > GROUPS_VERSION:
                raise InputError(f"{place}: written by a newer release. Upgrade iter-plugins.")
            yield group_of(record)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{place}: not a training group ({error!r}). Make the file with "
                "`iter-plugins mine`, or give FlagEmbedding's JSONL."
            ) from None


def _of_flagembedding(record: dict[str, Any]) -> Iterator[Group]:
    """Yield a group for each positive in a line of FlagEmbedding's JSONL."""

    def passages(name: str) -> list[Passage]:
        texts = record.get(name) or []
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise TypeError(f"{name} is no list of texts")
        ids = record.get(f"{name}_id") or list(map(digest, texts))
        return [Passage(id=str(key), text=text) for key, text in zip(ids, texts, strict=True)]

    negatives = {tier: passages(name) for tier, name in _FLAG_NAMES.items() if name in record}
    if "redundancy" in negatives:  # as in ITER's trainer
        negatives.pop("unvisited", None)
    weight = float(record.get("reweight_rate", 1))
    for positive in passages("pos"):
        yield Group(
            question="",
            earlier=[],
            reasoning="",
            subquery="",
            positive=positive,
            negatives=negatives,
            reasoning_tokens=0,
            weight=weight,
            written_query=str(record["query"]),
        )


def write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """Write the records as JSONL. The file is replaced only once all are written."""
    with replacing(path) as unfinished, unfinished.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
