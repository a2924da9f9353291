"""The options that `Searcher` and both retrievers share, typed for editors and mypy."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict

from iter_plugins.core.profile import QueryFormat, Repeats
from iter_plugins.core.words import Language

if TYPE_CHECKING:
    from sentence_transformers import CrossEncoder


class SearchOptions(TypedDict, total=False):
    """A ranking option that is left out, or None, comes from the model's profile."""

    repeats: Repeats | None
    """"hide" withholds what the run was given, "hide-read" what it opened, "show" nothing."""
    context_weight: float | None
    """How much the main question counts beside the sub-query. 0 is off."""
    lexical_weight: float | None
    """How much BM25 counts beside the dense score. 0 is off."""
    query_format: QueryFormat | None
    """How history is written for the encoder; see docs/models.md."""
    instruction: str | None
    """Replaces the instruction of a model that takes one."""
    use_reasoning: bool | None
    """False leaves the agent's reasoning out."""
    ranker: str | os.PathLike[str]
    """"auto" ranks by the run's signals, "blend" without them. Or a file from `learn --ranker`."""
    language: Language | None
    """Whose stemmer and stop words BM25 uses. An index keeps the one that it was made with."""
    query_model: str | os.PathLike[str] | None
    """A query encoder trained against this index. By default, the one that `learn` adopted."""
    reranker: str | os.PathLike[str] | CrossEncoder | None
    """A cross-encoder, or its hub id or folder, to reorder the best unseen hits."""
    require_filter: str | Sequence[str] | None
    """Fields such as "tenant". A search or visit without a condition on each raises."""
    log: str | os.PathLike[str] | None
    """A file to which runs are appended."""
