"""How a model wants its queries and passages written, and how its results are best ranked."""

from __future__ import annotations

import json
import re
from pathlib import Path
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
"""Which earlier passages a search withholds: none, the opened ones, or also those given as hits."""

# Chosen on the train splits; docs/results.md has the method.
CONTEXT_WEIGHT = 0.35
"""The default weight of the main question beside the query."""
LEXICAL_WEIGHT = 0.75
"""The default weight of BM25 beside the source's own relevance."""


class Profile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: int = PROFILE_VERSION
    query_format: QueryFormat = "subquery"
    query_prefix: str = ""
    """Put before every query. `{instruction}` in it stands for the instruction."""
    instruction: str | None = None
    """None takes the query format's own."""
    use_reasoning: bool = True
    """False keeps the agent's reasoning out of a format that has a place for it."""
    passage_prefix: str = ""
    pooling: Literal["mean", "cls", "lasttoken"] | None = None
    """For checkpoints that have no sentence-transformers configuration."""
    query_tokens: int = Field(default=512, ge=1)
    passage_tokens: int = Field(default=512, ge=1)
    repeats: Repeats = "hide"
    context_weight: float = Field(default=CONTEXT_WEIGHT, ge=0)
    lexical_weight: float = Field(default=LEXICAL_WEIGHT, ge=0)
    finds_identifiers: bool = False
    """For a model that ranks alone: whether a query's codes are matched exactly all the same."""
    passage_revision: str | None = None
    """Set on a query-only model: the revision of the passage encoder it was trained against."""

    @property
    def reads_reasoning(self) -> bool:
        """True if the encoder gets the agent's reasoning with each query."""
        return "reasoning" in self.query_format and self.use_reasoning

    @property
    def is_off(self) -> bool:
        """True if a source's own results are passed on as they are."""
        return self.repeats == "show" and not self.context_weight and not self.lexical_weight

    def changed(self, **changes: Any) -> Profile:
        """Return a validated copy with these changes. A change of None keeps the present value.

        Unless they are given too, a lexical weight turns `finds_identifiers` off, and a new query
        format resets the instruction and, if it holds the main question, the context weight.
        """
        changes = {name: value for name, value in changes.items() if value is not None}
        if "lexical_weight" in changes:
            changes.setdefault("finds_identifiers", False)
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
        """Return the profile of a stored dict. Raises InputError if a newer release wrote it."""
        if stored.get("version", PROFILE_VERSION) > PROFILE_VERSION:
            raise InputError(
                f"The model's profile has format version {stored['version']}, and this release "
                f"reads up to {PROFILE_VERSION}. Upgrade iter-plugins."
            )
        return cls(**stored)


_LONGEST_DEFAULT = 8192
"""The most tokens of a text, for a model whose sentence-transformers settings give no limit."""

PROFILE_FILE = "iter_profile.json"
"""In a model's folder: its own profile."""
SMALL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ITER_MODEL = "ielabgroup/ITER-Qwen3-Embedding-0.6B"

_INSTRUCT = "Instruct: {instruction}\nQuery:"
_QWEN = Profile(query_prefix=_INSTRUCT, pooling="lasttoken", query_tokens=8192)
RANKS_ALONE = {
    "repeats": "hide",
    "context_weight": 0.0,
    "lexical_weight": 0.0,
    "finds_identifiers": True,
}
"""For the papers' models: there is no evidence for blending them with BM25, and some against."""

_PACKAGING = re.compile(r"(?:[-.](?:gguf|latest|b?fp?(?:16|32)|i?q\d\w*))+$", re.IGNORECASE)
"""Matches the endings that a server adds to a model's name, such as its quantisation."""

# Matched against the last part of the name, so that a local copy or a mirror is recognised.
_BUILT_IN = {
    r"ITER-Qwen3-Embedding-[\d.]+B": _QWEN.changed(
        query_format="history+reasoning", query_prefix=_INSTRUCT + " ", **RANKS_ALONE
    ),
    r"AgentIR-[\d.]+B": _QWEN.changed(query_format="reasoning", passage_tokens=4096, **RANKS_ALONE),
    r"LRAT-Qwen3-Embedding-[\d.]+B": _QWEN.changed(query_tokens=512, **RANKS_ALONE),
    r"Qwen3-Embedding(-[\d.]+B)?": _QWEN,
    r"LRAT-multilingual-e5-large-instruct": Profile(
        query_prefix=_INSTRUCT + " ", pooling="mean"
    ).changed(**RANKS_ALONE),
    r"multilingual-e5-large-instruct": Profile(query_prefix=_INSTRUCT + " ", pooling="mean"),
    r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?": Profile(
        query_prefix="query: ", passage_prefix="passage: ", pooling="mean"
    ),
}


def built_in_profile(name: str) -> Profile | None:
    """Return the profile of a known model by its hub id, folder or server name, or else None."""
    cached = re.search(r"models--.+?--([^/\\]+)[/\\]snapshots", name)
    last_part = cached[1] if cached else Path(name).name
    # Ollama writes qwen3-embedding:0.6b-q8_0, and llama.cpp Qwen3-Embedding-0.6B-Q8_0.gguf.
    bare = _PACKAGING.sub("", last_part.replace(":", "-"))
    for pattern, profile in _BUILT_IN.items():
        if re.fullmatch(pattern, bare, re.IGNORECASE):
            return profile
    return None


def stored_profile(name: str, stored: dict[str, Any]) -> Profile:
    """Return the profile that an index has stored, with the present ranking for a paper's model.

    How those models rank is not the index's to keep, as no vector depends on that.
    """
    profile = Profile.from_stored(stored)
    built_in = built_in_profile(name)
    return profile.changed(**RANKS_ALONE) if built_in and built_in.finds_identifiers else profile


def profile_of(name: str, folder: Path) -> Profile:
    """Return the model's own profile, else a built-in one, else one made from its settings."""
    if stored := read_config(folder, PROFILE_FILE):
        return Profile.from_stored(stored)
    if profile := built_in_profile(name):
        return profile
    prompts = read_config(folder, "config_sentence_transformers.json").get("prompts") or {}
    length = _token_limit(folder)
    return Profile(
        query_prefix=prompts.get("query") or "",
        passage_prefix=prompts.get("document") or prompts.get("passage") or "",
        query_tokens=length,
        passage_tokens=length,
    )


def _token_limit(folder: Path) -> int:
    """Return the most tokens of a text, as the model's settings give it."""
    limit: int | None = read_config(folder, "sentence_bert_config.json").get("max_seq_length")
    if limit:
        return limit
    of_tokenizer = read_config(folder, "tokenizer_config.json").get("model_max_length")
    of_model = read_config(folder, "config.json").get("max_position_embeddings")
    return min(of_tokenizer or _LONGEST_DEFAULT, of_model or _LONGEST_DEFAULT, _LONGEST_DEFAULT)


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """Return the contents of a JSON file in a model's folder, or an empty dict without it."""
    path = folder / name
    return json.loads(path.read_bytes()) if path.is_file() else {}
