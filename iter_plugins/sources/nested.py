"""Retrievers that keep their number of results inside a request: Bedrock's and Elasticsearch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

_COUNTS = ("numberOfRerankedResults", "numberOfResults", "size", "k")
"""The settings that give a number of results."""
_DEPENDENT = ("num_candidates", "rank_window_size", "window_size")
"""The settings that must grow with the number of results."""
_MOST = 10_000
"""No setting is scaled beyond this."""
_BEDROCK_USUAL = {"vectorSearchConfiguration": {"numberOfResults": 5}}
"""Bedrock's configuration where the user has set none."""
_ELASTIC_USUAL = 10
"""Elasticsearch's number of results where the request sets none."""


def nested_size(retriever: object) -> int | None:
    """Return how many results such a retriever is set to give. None for any other retriever.

    Elasticsearch's `body_func` is called once with a dummy query to find that out.
    """
    if not is_nested(retriever):
        return None
    fields = vars(retriever)
    if "body_func" in fields:
        return _size_of_body(fields["body_func"])
    return min(_counts(_configuration(fields["retrieval_config"])), default=5)


@lru_cache(maxsize=64)
def _size_of_body(make: Callable[[str], Mapping[str, Any]]) -> int:
    """Return the number of results that an Elasticsearch request function asks for.

    It is cached, as the user's function may embed its query.
    """
    body = make("size")
    return int(body.get("size") or min([_ELASTIC_USUAL, *_counts(body.get("knn"))]))


def is_nested(retriever: object) -> bool:
    """Return whether the retriever has the attributes of Elasticsearch's or of Bedrock's."""
    fields = getattr(retriever, "__dict__", {})
    return (
        callable(fields.get("body_func"))
        or {"knowledge_base_id", "retrieval_config"} <= fields.keys()
    )


def nested_changes(retriever: Any, factor: float) -> dict[str, Any]:
    """Return the attributes to set on a copy, so that it gives `factor` times as many results.

    This is for retrievers that keep that number inside a configuration or a request's body. For
    any other, nothing is returned.
    """
    if factor == 1 or not is_nested(retriever):
        return {}
    if "body_func" not in vars(retriever):
        return {"retrieval_config": _scaled(_configuration(retriever.retrieval_config), factor)}

    def wider(query: str) -> dict[str, Any]:
        body = {"size": _ELASTIC_USUAL, **retriever.body_func(query)}
        counts = {name: body[name] for name in ("size", "knn", "rank", "retriever") if name in body}
        return {**body, **_scaled(counts, factor)}

    return {"body_func": wider}


def _configuration(given: Any) -> dict[str, Any]:
    """Return Bedrock's retrieval configuration as a dict, with the default count filled in."""
    if hasattr(given, "model_dump"):
        given = given.model_dump(exclude_none=True, by_alias=True)
    configuration = dict(given or _BEDROCK_USUAL)
    for name, settings in configuration.items():
        if name.endswith("SearchConfiguration"):
            configuration[name] = _BEDROCK_USUAL["vectorSearchConfiguration"] | settings
    return configuration


def _counts(settings: Any) -> Iterator[int]:
    """Yield every number of results in nested settings, outside their filters."""
    if not isinstance(settings, Mapping):
        return
    for name, value in settings.items():
        if name in _COUNTS and type(value) is int:
            yield value
        elif name != "filter":
            yield from _counts(value)


def _scaled(settings: Any, factor: float, name: str = "") -> Any:
    """Return a copy of nested settings with each number of results multiplied by `factor`.

    `name` is the key that they stand under. A filter or a query may have a field named size, and
    stays as it is.
    """
    if type(settings) is int and name in (*_COUNTS, *_DEPENDENT):
        return min(max(1, math.ceil(settings * factor - 1e-9)), _MOST)
    if name in ("filter", "query", "query_vector"):
        return settings
    if isinstance(settings, Mapping):
        return {key: _scaled(value, factor, key) for key, value in settings.items()}
    if isinstance(settings, list):
        return [_scaled(item, factor) for item in settings]
    return settings
