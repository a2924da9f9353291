"""Our filters in the forms that other stores' own queries take.

Stores disagree on missing fields, lists and types. So only equalities and ranges are passed on,
and the whole filter is checked on the results as well.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, TypeVar

import numpy as np

from iter_plugins.core.filters import RANGES, Combination, Condition, Filter, Scalar, number_in
from iter_plugins.core.filters import spellings as spellings_of
from iter_plugins.core.passages import Passage
from iter_plugins.core.where import Clause, is_in_doubt, passes

_Form = TypeVar("_Form")
# Some stores write a field's name into SQL or a JSON path as it is.
_PLAIN_FIELD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_MOST_VALUES = 1_000
"""A condition with more values than this is not passed on to a store."""
_SIGNS = {"$eq": "==", "$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}


@dataclass(frozen=True)
class Narrowing:
    """What a store is asked to keep to."""

    whole: Filter
    portable: Filter | None
    """The part that any store can express: `$in` and ranges of numbers, under `$and` and `$or`."""

    def accepts(self, key: object, metadata: Mapping[str, Any]) -> bool:
        """Return whether a record passes the whole filter, or has a value that `where` doubts.

        It is for a store in this process.
        """
        title = metadata.get("title")
        title = title if isinstance(title, str) else ""
        passage = Passage(id=str(key), title=title, text="", metadata={**metadata})
        # The tool must see a value that `where` cannot judge, to say so.
        return passes(self.whole, passage) or is_in_doubt(self.whole, passage)


def portable(rule: Filter | None, *, guesses: bool) -> Filter | None:
    """Return the part of a filter that can be passed on to a store, or None if no part can.

    Without `guesses`, it passes every passage that the whole filter does. With them, it may miss
    a number that is stored as text, or a value of `where` in unusual capitals.
    """
    if isinstance(rule, Combination):
        parts = [portable(part, guesses=guesses) for part in rule.parts]
        known = tuple(part for part in parts if part is not None)
        if not known or rule.operator == "$nor" or (rule.operator == "$or" and None in parts):
            return None
        return known[0] if len(known) == 1 else Combination(rule.operator, known)
    if rule is None:
        return None
    field = "title" if rule.field == "$title" else rule.field
    is_guess = isinstance(rule, Clause) or rule.operator in RANGES
    if not _PLAIN_FIELD.fullmatch(field) or (is_guess and not guesses):
        return None
    if rule.operator in RANGES:
        [bound] = rule.values
        number = number_in(bound) if isinstance(bound, str) else bound
        return None if number is None else Condition(field, rule.operator, (number,))
    values = _spellings(rule)
    is_finite = all(isinstance(value, str) or math.isfinite(value) for value in values)
    if is_finite and 0 < len(values) <= _MOST_VALUES:
        return Condition(field, "$in", values)
    return None


def _spellings(rule: Condition) -> tuple[Scalar, ...]:
    """Return the values that meet an equality, as stores compare types and capitals strictly.

    A clause with a wildcard has none.
    """
    values: Iterable[Scalar] = rule.values
    if isinstance(rule, Clause):
        texts = [text.strip() for text in str(rule.values[0]).split("|")]
        if any(sign in text for text in texts for sign in "*?"):
            return ()
        truths = [text.lower() == "true" for text in texts if text.lower() in ("true", "false")]
        cases: list[str] = []
        for text in texts:
            cases += [text, text.lower(), text.upper(), text.title()]
        values = [*cases, *truths]
    return tuple(dict.fromkeys(form for value in values for form in spellings_of(value, False)))


def translated(
    rule: Filter,
    compare: Callable[[str, str, Scalar], _Form],
    combine: Callable[[str, list[_Form]], _Form],
) -> _Form:
    """Return a portable filter in another store's form.

    Args:
        rule: The filter, as `portable` returns it.
        compare: Makes a condition of a field, `$eq` or a range's operator, and one value.
        combine: Makes a combination of `$and` or `$or`, and two or more parts.
    """
    if isinstance(rule, Combination):
        return combine(rule.operator, [translated(part, compare, combine) for part in rule.parts])
    operator = "$eq" if rule.operator == "$in" else rule.operator
    parts = [compare(rule.field, operator, value) for value in rule.values]
    return parts[0] if len(parts) == 1 else combine("$or", parts)


def with_dollars(rule: Filter, theirs: Any) -> dict[str, Any]:
    """Return the filter as pgvector and Pinecone take it, joined with the user's own."""

    def compare(field: str, operator: str, value: Scalar) -> dict[str, Any]:
        return {field: {operator: value}}

    ours = translated(rule, compare, _under)
    return _under("$and", [theirs, ours]) if theirs else ours


def for_chroma(rule: Filter, theirs: Any) -> dict[str, Any]:
    """Return the filter as Chroma's `where`, joined with the user's own."""
    has_lists = tuple(map(int, version("chromadb").split(".")[:2])) >= (1, 5)

    def compare(field: str, operator: str, value: Scalar) -> dict[str, Any]:
        plain = {field: {operator: value}}
        if operator == "$eq" and has_lists:
            return _under("$or", [plain, {field: {"$contains": value}}])
        return plain

    ours = translated(rule, compare, _under)
    return _under("$and", [theirs, ours]) if theirs else ours


def for_qdrant(rule: Filter, theirs: Any, prefix: str = "") -> Any:
    """Return a Qdrant filter, joined with the user's own. `prefix` goes before each field."""
    from qdrant_client import models

    def compare(field: str, operator: str, value: Any) -> Any:
        if operator == "$eq" and isinstance(value, str | bool):
            return models.FieldCondition(key=prefix + field, match=models.MatchValue(value=value))
        bounds = ["gte", "lte"] if operator == "$eq" else [operator.removeprefix("$")]
        within = models.Range(**dict.fromkeys(bounds, value))
        return models.FieldCondition(key=prefix + field, range=within)

    def combine(operator: str, parts: list[Any]) -> Any:
        return models.Filter(must=parts) if operator == "$and" else models.Filter(should=parts)

    ours = translated(rule, compare, combine)
    return models.Filter(must=[theirs, ours] if theirs else [ours])


def for_milvus(rule: Filter, theirs: str | None) -> str:
    """Return the filter as a Milvus expression, joined with the user's own.

    Of each condition's values, only those of the first one's type are kept.
    """

    def compare(field: str, operator: str, value: Scalar) -> str:
        return f"{field} {_SIGNS[operator]} {json.dumps(value, ensure_ascii=False)}"

    def combine(operator: str, parts: list[str]) -> str:
        return f" {operator.removeprefix('$')} ".join(f"({part})" for part in parts)

    ours = translated(_of_one_type(rule), compare, combine)
    return combine("$and", [theirs, ours]) if theirs else ours


def for_search_engine(rule: Filter) -> dict[str, Any]:
    """Return a clause of OpenSearch's and Elasticsearch's DSL, for keyword and text fields."""

    def compare(field: str, operator: str, value: Scalar) -> dict[str, Any]:
        if operator != "$eq":
            return {"range": {f"metadata.{field}": {operator.removeprefix("$"): value}}}
        options = {"type": "phrase", "lenient": True, "zero_terms_query": "all"}
        return {"multi_match": {"query": value, "fields": [f"metadata.{field}"], **options}}

    def combine(operator: str, parts: list[Any]) -> dict[str, Any]:
        return {"bool": {"filter" if operator == "$and" else "should": parts}}

    return translated(rule, compare, combine)


def for_postgres(rule: Filter, column: Any) -> Any:
    """Return an SQLAlchemy condition on a JSON column, with every value as a bound parameter."""
    from sqlalchemy import and_, cast, func, or_
    from sqlalchemy.dialects.postgresql import JSONB, JSONPATH

    def compare(field: str, operator: str, value: Scalar) -> Any:
        path = cast(f"$.{field} {_SIGNS[operator]} $value", JSONPATH)
        return func.jsonb_path_match(cast(column, JSONB), path, cast({"value": value}, JSONB))

    def combine(operator: str, parts: list[Any]) -> Any:
        return and_(*parts) if operator == "$and" else or_(*parts)

    return translated(rule, compare, combine)


class FilteredFaiss:
    """Stands in for a FAISS index, which knows no metadata, and finds only accepted positions."""

    def __init__(self, index: Any, accepts: Callable[[int], bool]) -> None:
        self._index = index
        self._accepts = accepts

    def __getattr__(self, name: str) -> Any:
        return getattr(self._index, name)

    def search(self, query: Any, count: int) -> tuple[Any, Any]:
        """Return the scores and positions of the best `count` for one query, as FAISS does."""
        depth = count
        while True:
            scores, positions = self._index.search(query, depth)
            is_kept = np.array([at >= 0 and self._accepts(at) for at in positions[0].tolist()])
            if is_kept.sum() >= count or depth >= self._index.ntotal:
                return scores[:, is_kept][:, :count], positions[:, is_kept][:, :count]
            depth = min(16 * depth, self._index.ntotal)


def _under(operator: str, parts: list[Any]) -> dict[str, Any]:
    return {operator: parts}


def _of_one_type(rule: Filter) -> Filter:
    """Return the filter with only those values of each condition that have its first one's type.

    A store with a schema refuses to compare a column with another type.
    """
    if isinstance(rule, Combination):
        return Combination(rule.operator, tuple(map(_of_one_type, rule.parts)))
    values = tuple(value for value in rule.values if type(value) is type(rule.values[0]))
    return Condition(rule.field, rule.operator, values)
