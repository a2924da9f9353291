"""Groups as the rows that the trainer reads. Their negatives are drawn anew in each epoch."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback

from iter_plugins.core.passages import Passage
from iter_plugins.encoders.profiles import Profile
from iter_plugins.ranking.formats import format_query, prefix_of
from iter_plugins.text.tokens import ModelTokens
from iter_plugins.training.groups import TIER_WEIGHTS, Group
from iter_plugins.training.settings import Settings

_MOST_OF_A_STRONG_TIER = 3
Member = tuple[Passage, float]
"""A passage with its weight in the loss."""


@dataclass(eq=False)
class Examples(TrainerCallback):
    groups: Sequence[Group]
    numbers: Mapping[str, int]
    """For each passage, by id."""
    profile: Profile
    tokens: ModelTokens
    settings: Settings
    has_texts: bool
    """False where the passages' vectors are frozen."""

    def __post_init__(self) -> None:
        self.queries = list(map(self._query_of, self.groups))
        self._epoch = 0

    def dataset(self) -> Any:
        """Stores only each group's place, as its label. The rest is made when it is read."""
        columns: dict[str, Any] = dict.fromkeys(self._row(0), [""] * len(self.groups))
        columns["label"] = [[float(place)] for place in range(len(self.groups))]
        return Dataset.from_dict(columns).with_transform(self._rows)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch = int(state.epoch or 0)

    def _rows(self, batch: Mapping[str, Any]) -> dict[str, list[Any]]:
        rows = [self._row(int(place)) for (place,) in batch.get("label", ())]
        return {name: [row[name] for row in rows] for name in batch} if rows else dict(batch)

    def _row(self, place: int) -> dict[str, Any]:
        group = self.groups[place]
        # Seeded by itself, so that every process and a resumed run draw the same.
        chance = random.Random(f"{self.settings.seed} {self._epoch} {place}")
        members = members_of(group, self.settings.group_size, chance)
        row: dict[str, Any] = {"query": self.queries[place]}
        for number, (passage, weight) in enumerate(members if self.has_texts else []):
            text = self.profile.passage_prefix + passage.titled_text if weight else "-"
            row[f"passage_{number}"] = self.tokens.as_truncated(text, self.profile.passage_tokens)
        weights = [weight for _, weight in members]
        numbers = [float(self.numbers[passage.id]) for passage, _ in members]
        return row | {"label": [group.weight, *weights, *numbers]}

    def _query_of(self, group: Group) -> str:
        if group.written_query:
            text = prefix_of(self.profile) + group.written_query
            return self.tokens.as_truncated(text, self.profile.query_tokens)
        parts = (group.subquery, group.question, group.reasoning, group.earlier)
        return format_query(self.profile, self.tokens, *parts)


def members_of(group: Group, size: int, chance: random.Random) -> list[Member]:
    """As ITER draws them: the positive, up to three of each strong tier, and the rest repeated."""
    negatives: list[Member] = []
    for tier, weight in TIER_WEIGHTS.items():
        found = [(passage, weight) for passage in group.negatives.get(tier, ())]
        room = size - 1 - len(negatives)
        if tier in ("redundancy", "hard"):
            room = min(room, _MOST_OF_A_STRONG_TIER, len(found))
        negatives += _drawn(found, room, chance)
    negatives += _drawn(negatives, size - 1 - len(negatives), chance)
    padding = [(group.positive, 0.0)] * (size - 1 - len(negatives))
    return [(group.positive, 1.0), *negatives, *padding]


def _drawn(pool: list[Member], count: int, chance: random.Random) -> list[Member]:
    """So many, of which none comes more often than it must. None from an empty pool."""
    return chance.sample(pool * math.ceil(count / len(pool)), count) if pool else []
