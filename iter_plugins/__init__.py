"""The retriever that remembers."""

from iter_plugins.core.errors import (
    FilterError,
    InputError,
    IterError,
    MissingExtraError,
    ModelError,
    StorageError,
)
from iter_plugins.core.passages import Hit, Passage
from iter_plugins.encoders.base import EmbeddingServer
from iter_plugins.evaluation.experiment import evaluate
from iter_plugins.evaluation.metrics import Estimate
from iter_plugins.evaluation.scores import Scores
from iter_plugins.history.citations import Citation
from iter_plugins.history.log import add_verdict, read_log
from iter_plugins.history.records import Search, Turn
from iter_plugins.history.run import Job, Run
from iter_plugins.index.index import Index
from iter_plugins.index.writer import Changes
from iter_plugins.ingest.records import Skipped
from iter_plugins.search.pipeline import SearchResult
from iter_plugins.searcher import Searcher
from iter_plugins.session import Session
from iter_plugins.sources.base import Candidate, Request, Source
from iter_plugins.tools.toolset import ToolOptions

__all__ = [
    "Candidate",
    "Changes",
    "Citation",
    "EmbeddingServer",
    "Estimate",
    "FilterError",
    "Hit",
    "Index",
    "InputError",
    "IterError",
    "Job",
    "MissingExtraError",
    "ModelError",
    "Passage",
    "Request",
    "Run",
    "Scores",
    "Search",
    "SearchResult",
    "Searcher",
    "Session",
    "Skipped",
    "Source",
    "StorageError",
    "ToolOptions",
    "Turn",
    "add_verdict",
    "evaluate",
    "read_log",
]
