"""What can be chosen about a training run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from iter_plugins.core.errors import InputError, check_choice, check_count


@dataclass(frozen=True)
class Settings:
    query_format: str = "history"
    epochs: int = 3
    learning_rate: float = 3e-5
    batch_size: int = 32
    """Over all processes together."""
    group_size: int = 10
    mini_batch_size: int | None = None
    """Texts encoded with gradients at a time. None goes by the length of the queries."""
    most_uses: int | None = 2
    """How often one passage may be a positive. More teaches a small model the passage itself."""
    bf16: bool | None = None
    """None uses it where the hardware has it."""
    save_steps: int = 200
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "group_size", "save_steps"):
            check_count(name, getattr(self, name))
        if not self.learning_rate > 0:
            raise InputError(f"The learning rate must be above 0, not {self.learning_rate}.")


PRESETS = {
    "small": Settings(),
    "paper": Settings(epochs=2, learning_rate=1e-6, most_uses=None),
}


def settings_of(preset: str, **changes: Any) -> Settings:
    check_choice("preset", preset, PRESETS)
    return replace(PRESETS[preset], **{k: v for k, v in changes.items() if v is not None})
