"""The vector that a request searches by: the query's, with the main question's blended in."""

from __future__ import annotations

import numpy as np

from iter_plugins.core.vectors import Vectors
from iter_plugins.encoders.base import Encoder
from iter_plugins.sources.base import Request


def query_vectors(request: Request, encoder: Encoder) -> Vectors:
    """Rows: the blend, the query's own vector, and the question's if that counts."""
    if "vectors" not in request.scratch:
        cache, texts = request.cache, [request.encoded_query]
        if request.context_weight and request.encoded_question not in cache:
            query, cache[request.encoded_question] = encoder.encode_queries(
                [*texts, request.encoded_question]
            )
        else:
            [query] = encoder.encode_queries(texts, cache)
        rows = [query, query]
        if request.context_weight:
            question = cache[request.encoded_question]
            rows = [query + request.context_weight * question, query, question]
        request.scratch["vectors"] = np.array(rows, np.float32)
    vectors: Vectors = request.scratch["vectors"]
    return vectors
