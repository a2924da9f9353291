"""Sets and rankings of the database's rows, and the rows that pass a filter."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence, Set

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.filters import Combination, Condition, Filter, number_in
from iter_plugins.index.database import Database
from iter_plugins.index.schema import Rows


def among(rows: NDArray[np.integer], ascending: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Which rows are in a sorted array. Unlike np.isin, it does not read all of it."""
    if not len(ascending):
        return np.zeros(len(rows), bool)
    found: NDArray[np.bool_] = ascending.take(ascending.searchsorted(rows), mode="clip") == rows
    return found


def best_rows(ranked: Sequence[int], limit: int, skipped: Set[int]) -> list[int]:
    """The first `limit` rows, and as many more as it takes to have `limit` that are not skipped."""
    first = list(ranked[:limit])
    missing = len(skipped & set(first))
    return first + [row for row in ranked[limit:] if row not in skipped][:missing]


def count_new(rows: Sequence[int], skipped: Set[int]) -> int:
    return len(set(rows) - skipped)


_COMPARISONS = {"$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
# SQLite sorts every number before every text.
_IS_NUMBER, _IS_TEXT = "value < ''", "value >= ''"
_MAY_BE_LOCAL_DATE = (
    "value >= '' AND value GLOB '*[0-9][0-9]*' AND value GLOB '*[ ./-]*' "
    "AND value NOT GLOB '[0-9][0-9][0-9][0-9]-*'"
)


def rows_matching(database: Database, rule: Filter | None, excluding: bool = False) -> Rows:
    """In ascending order. Agrees with `filters.matches`."""
    if rule is None or rule == Combination("$and", ()):
        return database.all_rows()
    if isinstance(rule, Condition):
        return _rows_meeting(database, rule, excluding)
    excluding ^= rule.operator == "$nor"
    parts = [rows_matching(database, part, excluding) for part in rule.parts]
    rows, counts = np.unique(np.concatenate([np.empty(0, np.int64), *parts]), return_counts=True)
    if rule.operator == "$nor":
        return np.setdiff1d(database.all_rows(), rows, assume_unique=True)
    return rows[counts == len(parts)] if rule.operator == "$and" else rows


def _rows_meeting(database: Database, rule: Condition, excluding: bool) -> Rows:
    listed = "value IN (SELECT value FROM json_each(?))"
    if rule.operator == "$in":
        values = [v for v in rule.equals[excluding] if isinstance(v, str) or math.isfinite(v)]
        return database.rows_with(rule.field, listed, json.dumps(values))
    [bound], test = rule.values, f"value {_COMPARISONS[rule.operator]} ?"
    number = number_in(bound) if isinstance(bound, str) else bound
    found = []
    if number is not None:
        found.append(database.rows_with(rule.field, f"{_IS_NUMBER} AND {test}", number))
    elif excluding:
        found.append(database.rows_with(rule.field, _IS_NUMBER))
    if isinstance(bound, str):
        found.append(database.rows_with(rule.field, f"{_IS_TEXT} AND {test}", bound))
    # What SQL cannot judge: numbers written as text, and dates that are not ISO.
    others = database.values_of(
        rule.field, _MAY_BE_LOCAL_DATE if isinstance(bound, str) else _IS_TEXT
    )
    passing = [value for value in others if rule.holds_for(value, excluding)]
    found.append(database.rows_with(rule.field, listed, json.dumps(passing)))
    return np.unique(np.concatenate(found))
