"""The retriever that remembers."""

from iter_plugins.core.errors import IterError
from iter_plugins.core.passages import Passage
from iter_plugins.encoders.server import EmbeddingServer
from iter_plugins.evaluation.experiment import evaluate
from iter_plugins.index.index import Index
from iter_plugins.runs.log import read_log
from iter_plugins.searcher import Searcher

__all__ = ["EmbeddingServer", "Index", "IterError", "Passage", "Searcher", "evaluate", "read_log"]
