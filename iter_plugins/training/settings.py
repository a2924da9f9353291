"""What can be chosen about a training run, and what follows from the base model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from iter_plugins.core.errors import InputError, check_choice, check_count
from iter_plugins.encoders.profiles import RANKS_ALONE, Profile
from iter_plugins.ranking.formats import format_of
from iter_plugins.training.groups import Group

PRESETS: dict[str, dict[str, Any]] = {
    "small": {"epochs": 3, "learning_rate": 3e-5, "most_uses": 2},
    "paper": {"epochs": 2, "learning_rate": 1e-6, "most_uses": 0},
}


@dataclass(frozen=True)
class Settings:
    """The choices for a training run. What is None follows from the preset and the base model."""

    preset: str = "auto"
    """A key of `PRESETS`, or "auto", which is "paper" for a large model and else "small"."""
    query_format: str | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    batch_size: int = 32
    """Groups in a step, over all processes together."""
    group_size: int = 10
    """Passages for each query: the positive and its negatives."""
    mini_batch_size: int | None = None
    """Texts encoded with gradients at a time. None goes by their length in tokens."""
    most_uses: int | None = None
    """How often one passage may be a positive, or 0. Many uses teach a small model the passage."""
    bf16: bool | None = None
    """None uses it where the hardware has it."""
    save_steps: int = 200
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("preset", self.preset, ["auto", *PRESETS])
        for name in ("epochs", "batch_size", "group_size", "mini_batch_size", "save_steps"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.learning_rate is not None and not self.learning_rate > 0:
            raise InputError(f"The learning rate must be above 0, not {self.learning_rate}.")

    def filled_in(self, *, is_large: bool) -> Settings:
        """Return these settings with the preset's figures in place of None."""
        by_size = "paper" if is_large else "small"
        preset = PRESETS[by_size if self.preset == "auto" else self.preset]
        missing = {name: value for name, value in preset.items() if getattr(self, name) is None}
        return replace(self, **missing)

    def profile_from(self, base: Profile, groups: Sequence[Group]) -> Profile:
        """Return the profile of the model that this training makes: `base` with its query format.

        The preset "paper", if chosen by name, also sets the papers' prefix and `RANKS_ALONE`.
        """
        profile = base.changed(query_format=self.query_format or self._format_for(base, groups))
        if self.preset != "paper":
            return profile
        # ITER's trainer puts a space after "Query:", and LRAT's does not.
        has_history = profile.query_format not in ("subquery", "reasoning")
        if has_history and profile.query_prefix.endswith("Query:"):
            profile = profile.changed(query_prefix=f"{profile.query_prefix} ")
        return profile.changed(**RANKS_ALONE)

    def _format_for(self, base: Profile, groups: Sequence[Group]) -> str:
        """Return the query format to train when the user has chosen none."""
        if written := [group.written_query for group in groups if group.written_query]:
            return format_of(written)
        if base.query_format != "subquery" or base.finds_identifiers:  # it was trained for agents
            return base.query_format
        if any("unvisited" in group.negatives for group in groups):  # mined by LRAT's recipe
            return "subquery"
        return "history+reasoning" if self.preset == "paper" else "history"


def settings_of(**chosen: Any) -> Settings:
    """Return the settings with the chosen values. None leaves a setting at its default."""
    return Settings(**{name: value for name, value in chosen.items() if value is not None})
