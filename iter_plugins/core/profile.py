"""How a model wants its queries and passages written, and how its results are best ranked."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from iter_plugins.core.errors import InputError

PROFILE_VERSION = 1
QueryFormat = Literal[
    "subquery",
    "question",
    "history",
    "history+documents",
    "history+notes",
    "history+documents+notes",
    "reasoning",
    "history+reasoning",
    "history-first",
]
Repeats = Literal["show", "hide-read", "hide"]

# Chosen on the train splits; docs/results.md has the method.
CONTEXT_WEIGHT = 0.35
LEXICAL_WEIGHT = 0.75


class Profile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: int = PROFILE_VERSION
    query_format: QueryFormat = "subquery"
    query_prefix: str = ""
    """Put before every query. `{instruction}` in it stands for the instruction."""
    instruction: str | None = None
    """None takes the query format's own."""
    use_reasoning: bool = True
    passage_prefix: str = ""
    pooling: Literal["mean", "cls", "lasttoken"] | None = None
    """For checkpoints that have no sentence-transformers configuration."""
    query_tokens: int = Field(default=512, ge=1)
    passage_tokens: int = Field(default=512, ge=1)
    repeats: Repeats = "hide"
    context_weight: float = Field(default=CONTEXT_WEIGHT, ge=0)
    lexical_weight: float = Field(default=LEXICAL_WEIGHT, ge=0)
    passage_revision: str | None = None
    """Set on a query-only model: the revision of the passage encoder it was trained against."""

    @property
    def reads_reasoning(self) -> bool:
        return "reasoning" in self.query_format and self.use_reasoning

    @property
    def is_off(self) -> bool:
        """True if a source's own results are passed on as they are."""
        return self.repeats == "show" and not self.context_weight and not self.lexical_weight

    def changed(self, **changes: Any) -> Profile:
        """A checked copy. A change of None keeps the present value."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if changes.get("query_format", self.query_format) != self.query_format:
            changes.setdefault("instruction", None)
            if changes["query_format"] not in ("subquery", "reasoning"):
                # The text now holds the main question, so blending it in would count it twice.
                changes.setdefault("context_weight", 0.0)
        try:
            return Profile(**self.model_dump() | changes)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"{problem['loc'][0]}={problem['input']!r} is not usable. {problem['msg']}."
            ) from None

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Profile:
        if stored.get("version", PROFILE_VERSION) > PROFILE_VERSION:
            raise InputError(
                f"The model's profile has format version {stored['version']}, and this release "
                f"reads up to {PROFILE_VERSION}. Upgrade iter-plugins."
            )
        return cls(**stored)
