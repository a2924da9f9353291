"""Retrievers that keep their number of results inside a request: Bedrock's and Elasticsearch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

_COUNTS = ("numberOfRerankedResults", "numberOfResults", "size", "k")
_DEPENDENT = ("num_candidates", "rank_window_size", "window_size")
_MOST = 10_000
_BEDROCK_USUAL = {"vectorSearchConfiguration": {"numberOfResults": 5}}
_ELASTIC_USUAL = 10


def nested_size(retriever: object) -> int | None:
    if not is_nested(retriever):
        return None
    fields = vars(retriever)
    if "body_func" in fields:
        return _size_of_body(fields["body_func"])
    return min(_counts(_configuration(fields["retrieval_config"])), default=5)


@lru_cache(maxsize=64)
def _size_of_body(make: Callable[[str], Mapping[str, Any]]) -> int:
    """Asked once, as the user's function may embed its query."""
    body = make("size")
    return int(body.get("size") or min([_ELASTIC_USUAL, *_counts(body.get("knn"))]))


def is_nested(retriever: object) -> bool:
    fields = getattr(retriever, "__dict__", {})
    return (
        callable(fields.get("body_func"))
        or {"knowledge_base_id", "retrieval_config"} <= fields.keys()
    )


def nested_changes(retriever: Any, factor: float) -> dict[str, Any]:
    """The attributes of a copy that gives `factor` times its results."""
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
    plain = (
        given.model_dump(exclude_none=True, by_alias=True)
        if hasattr(given, "model_dump")
        else given
    )
    return {
        name: _BEDROCK_USUAL["vectorSearchConfiguration"] | one
        if name.endswith("SearchConfiguration")
        else one
        for name, one in (plain or _BEDROCK_USUAL).items()
    }


def _counts(settings: Any) -> Iterator[int]:
    for name, value in settings.items() if isinstance(settings, Mapping) else ():
        if name in _COUNTS and type(value) is int:
            yield value
        elif name != "filter":
            yield from _counts(value)


def _scaled(settings: Any, factor: float, name: str = "") -> Any:
    """A filter or a query may have a field named size, and stays as it is."""
    if type(settings) is int and name in (*_COUNTS, *_DEPENDENT):
        return min(max(1, math.ceil(settings * factor - 1e-9)), _MOST)
    if name in ("filter", "query", "query_vector"):
        return settings
    if isinstance(settings, Mapping):
        return {key: _scaled(value, factor, key) for key, value in settings.items()}
    return [_scaled(one, factor) for one in settings] if isinstance(settings, list) else settings
