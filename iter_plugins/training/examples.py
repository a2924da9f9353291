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
"""The most negatives that are drawn from the "redundancy" tier, and from the "hard" tier."""
Member = tuple[Passage, float]
"""A passage with its weight in the loss."""


@dataclass(eq=False)
class Examples(TrainerCallback):
    """Makes the trainer's rows. It is a callback, so that it learns when an epoch begins."""

    groups: Sequence[Group]
    numbers: Mapping[str, int]
    """By id, the number that stands for each passage in a row's label."""
    profile: Profile
    tokens: ModelTokens
    settings: Settings
    has_texts: bool
    """False where the passages' vectors are frozen."""

    def __post_init__(self) -> None:
        self.queries = list(map(self._query_of, self.groups))
        self._epoch = 0

    def dataset(self) -> Any:
        """Return a dataset that stores only each group's place, and makes a row when it is read."""
        columns: dict[str, Any] = dict.fromkeys(self._row(0), [""] * len(self.groups))
        columns["label"] = [[float(place)] for place in range(len(self.groups))]
        return Dataset.from_dict(columns).with_transform(self._rows)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Note the epoch, which seeds the drawing of negatives."""
        self._epoch = int(state.epoch or 0)

    def _rows(self, batch: Mapping[str, Any]) -> dict[str, list[Any]]:
        """Return the columns for a batch whose labels hold the places of its groups."""
        rows = [self._row(int(place)) for (place,) in batch.get("label", ())]
        return {name: [row[name] for row in rows] for name in batch} if rows else dict(batch)

    def _row(self, place: int) -> dict[str, Any]:
        """Return a group's row for this epoch: query, label and, if `has_texts`, the passages."""
        group = self.groups[place]
        # Seeded by itself, so that every process and a resumed run draw the same.
        rng = random.Random(f"{self.settings.seed} {self._epoch} {place}")
        members = members_of(group, self.settings.group_size, rng)
        row: dict[str, Any] = {"query": self.queries[place]}
        if self.has_texts:
            most_tokens = self.profile.passage_tokens
            for number, (passage, weight) in enumerate(members):
                text = self.profile.passage_prefix + passage.titled_text if weight else "-"
                row[f"passage_{number}"] = self.tokens.as_truncated(text, most_tokens)
        weights = [weight for _, weight in members]
        numbers = [float(self.numbers[passage.id]) for passage, _ in members]
        return row | {"label": [group.weight, *weights, *numbers]}

    def _query_of(self, group: Group) -> str:
        """Return the group's query as the encoder will read it."""
        if group.written_query:
            text = prefix_of(self.profile) + group.written_query
            return self.tokens.as_truncated(text, self.profile.query_tokens)
        parts = (group.subquery, group.question, group.reasoning, group.earlier)
        return format_query(self.profile, self.tokens, *parts)


def members_of(group: Group, size: int, rng: random.Random) -> list[Member]:
    """Draw `size` passages as ITER does: the positive, then negatives, tier by tier.

    Too few negatives are repeated. With none, the positive pads the group at weight 0.
    """
    negatives: list[Member] = []
    for tier, weight in TIER_WEIGHTS.items():
        found = [(passage, weight) for passage in group.negatives.get(tier, ())]
        room = size - 1 - len(negatives)
        if tier in ("redundancy", "hard"):
            room = min(room, _MOST_OF_A_STRONG_TIER, len(found))
        negatives += _drawn(found, room, rng)
    negatives += _drawn(negatives, size - 1 - len(negatives), rng)
    padding = [(group.positive, 0.0)] * (size - 1 - len(negatives))
    return [(group.positive, 1.0), *negatives, *padding]


def _drawn(pool: list[Member], count: int, rng: random.Random) -> list[Member]:
    """Draw `count` members, repeating some if the pool is too small. An empty pool gives none."""
    return rng.sample(pool * math.ceil(count / len(pool)), count) if pool else []
