"""The rows that pass a filter, found through the store's table of fields."""

from __future__ import annotations

import json
import math

import numpy as np

from iter_plugins.core.filters import Combination, Condition, Filter
from iter_plugins.core.values import number_in
from iter_plugins.index.rows import Rows
from iter_plugins.index.store import Store

_COMPARISONS = {"$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
# SQLite sorts every number before every text.
_IS_NUMBER, _IS_TEXT = "value < ''", "value >= ''"
_MAY_BE_LOCAL_DATE = (
    "value >= '' AND value GLOB '*[0-9][0-9]*' AND value GLOB '*[ ./-]*' "
    "AND value NOT GLOB '[0-9][0-9][0-9][0-9]-*'"
)


def rows_matching(store: Store, rule: Filter | None, excluding: bool = False) -> Rows:
    """In ascending order. Agrees with `filters.matches`."""
    if rule is None or rule == Combination("$and", ()):
        return store.all_rows()
    if isinstance(rule, Condition):
        return _rows_meeting(store, rule, excluding)
    excluding ^= rule.operator == "$nor"
    parts = [rows_matching(store, part, excluding) for part in rule.parts]
    rows, counts = np.unique(np.concatenate([np.empty(0, np.int64), *parts]), return_counts=True)
    if rule.operator == "$nor":
        return np.setdiff1d(store.all_rows(), rows, assume_unique=True)
    return rows[counts == len(parts)] if rule.operator == "$and" else rows


def _rows_meeting(store: Store, rule: Condition, excluding: bool) -> Rows:
    listed = "value IN (SELECT value FROM json_each(?))"
    if rule.operator == "$in":
        values = [v for v in rule.equals[excluding] if isinstance(v, str) or math.isfinite(v)]
        return store.rows_with(rule.field, listed, json.dumps(values))
    [bound], test = rule.values, f"value {_COMPARISONS[rule.operator]} ?"
    number = number_in(bound) if isinstance(bound, str) else bound
    found = []
    if number is not None:
        found.append(store.rows_with(rule.field, f"{_IS_NUMBER} AND {test}", number))
    elif excluding:
        found.append(store.rows_with(rule.field, _IS_NUMBER))
    if isinstance(bound, str):
        found.append(store.rows_with(rule.field, f"{_IS_TEXT} AND {test}", bound))
    # What SQL cannot judge: numbers written as text, and dates that are not ISO.
    others = store.values_of(rule.field, _MAY_BE_LOCAL_DATE if isinstance(bound, str) else _IS_TEXT)
    passing = [value for value in others if rule.holds_for(value, excluding)]
    found.append(store.rows_with(rule.field, listed, json.dumps(passing)))
    return np.unique(np.concatenate(found))
