"""The vector that a request searches by: the query's, with the main question's blended in."""

from __future__ import annotations

import numpy as np

from iter_plugins.core.vectors import Vectors
from iter_plugins.encoders.base import Encoder
from iter_plugins.sources.base import Request


def query_vector(request: Request, encoder: Encoder) -> Vectors:
    cache, texts = request.cache, [request.encoded_query]
    if request.context_weight and request.encoded_question not in cache:
        query, cache[request.encoded_question] = encoder.encode_queries(
            [*texts, request.encoded_question]
        )
    else:
        [query] = encoder.encode_queries(texts, cache)
    if request.context_weight:
        query = query + request.context_weight * cache[request.encoded_question]
    return np.asarray(query, np.float32)
