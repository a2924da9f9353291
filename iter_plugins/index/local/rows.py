"""Sets and rankings of the database's rows, and the rows that pass a filter."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iter_plugins.core.filters import (
    Combination,
    Condition,
    Filter,
    Scalar,
    all_needed,
)
from iter_plugins.core.readings import ISO_DATE
from iter_plugins.core.where import Clause, passes, plain_bounds
from iter_plugins.index.entries import Rows
from iter_plugins.index.local.database import ISO_GLOB, Database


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
_LISTED = "value IN (SELECT value FROM json_each(?))"
_FEW = 2_000
"""So many passages, or values of a field, are quickly checked one by one."""
_NONE: Rows = np.empty(0, np.int64)


def rows_matching(database: Database, rule: Filter | None) -> Rows:
    """In ascending order. Agrees with `where.passes`.

    If one of its conditions is narrow, the work does not grow with the corpus.
    """
    parts = list(all_needed(rule))
    tests: Tests = cache(partial(_tests, database))
    for narrowest in _ways_in(database, parts, tests) if len(parts) > 1 else ():
        if all(database.count_with(*test, most=_FEW) < _FEW for test in narrowest):
            rows = np.concatenate([_NONE, *(database.rows_with(*test) for test in narrowest)])
            outlines = database.outlines_at(rows.tolist())
            return np.array(sorted(row for row, one in outlines if passes(rule, one)), np.int64)
    return _rows(database, Combination("$and", tuple(parts)), tests, False)


Test = tuple[Any, ...]
"""SQL that a value must pass, and its parameters."""
Tests = Callable[[Condition, bool], list[Test]]


def _ways_in(database: Database, parts: Sequence[Filter], tests: Tests) -> Iterator[list[Test]]:
    """Each has tests, with their field in front, of which every passing row meets one."""
    ranges: dict[str, list[Test]] = {}
    for part in parts:
        either = part.parts if isinstance(part, Combination) and part.operator == "$or" else [part]
        conditions = [one for one in either if isinstance(one, Condition)]
        if len(conditions) < len(either):
            continue
        yield (own := [(one.field, *test) for one in conditions for test in tests(one, False)])
        # Two wide ranges may leave a narrow window, if the same value has to be in both.
        if len(conditions) == 1 and database.has_one_value(field := conditions[0].field):
            if other := ranges.get(field):
                yield [(field, _both(a, b), *x, *y) for _, a, *x in own for _, b, *y in other]
            ranges[field] = own


def _both(one: str, other: str) -> str:
    """The plus keeps SQLite from searching by the wide bounds that only tell the type."""
    return re.sub(r"value (?=[<>]=? '')", "+value ", f"{one} AND {other}")


def _rows(database: Database, rule: Filter, tests: Tests, excluding: bool) -> Rows:
    if isinstance(rule, Condition):
        parts = [database.rows_with(rule.field, *test) for test in tests(rule, excluding)]
    else:
        excluding ^= rule.operator == "$nor"
        parts = [_rows(database, part, tests, excluding) for part in rule.parts]
    if rule.operator == "$and" and not parts:
        return database.all_rows()
    counts = np.bincount(np.concatenate([_NONE, *parts]))
    if rule.operator == "$nor":
        return np.setdiff1d(database.all_rows(), counts.nonzero()[0], assume_unique=True)
    return (counts >= (len(parts) if rule.operator == "$and" else 1)).nonzero()[0]


def _tests(database: Database, rule: Condition, excluding: bool) -> list[Test]:
    """A value meets the condition if it passes any of them."""

    def listed(values: Iterable[Scalar]) -> Test:
        return _LISTED, json.dumps([v for v in values if isinstance(v, str) or math.isfinite(v)])

    def checked(values: Iterable[Scalar]) -> Test:
        return listed(value for value in values if rule.holds_for(value, excluding))

    if rule.covers_subsections(excluding):
        return [checked(database.values_of(rule.field, "1"))]
    if rule.operator == "$in":
        return [listed(rule.equals[excluding])]
    if rule.operator not in _COMPARISONS:
        assert isinstance(rule, Clause)
        values = database.few_values(rule.field, -math.inf, _FEW, skips_dates=False)
        return [checked(_resembling(database, rule) if values is None else values)]
    test = f"value {_COMPARISONS[rule.operator]} ?"
    tests: list[Test] = []
    number, date = plain_bounds(rule)
    if number is not None:
        tests.append((f"{test} AND {_IS_NUMBER}", number))
    elif excluding and not isinstance(rule, Clause):
        tests.append((_IS_NUMBER,))
    # SQL can judge ISO dates, but not numbers or other dates that are written as text.
    texts = database.few_values(rule.field, "", _FEW, skips_dates=date is not None)
    texts = database.values_of(rule.field, _IS_TEXT) if texts is None else texts
    if date is not None:
        others = [text for text in texts if not ISO_DATE.match(str(text))]
        is_date = f" AND value GLOB {ISO_GLOB}" if others else ""
        tests.append((f"{test} AND {_IS_TEXT}{is_date}", date))
        texts = list(others)
    return [test for test in (*tests, checked(texts)) if test != listed([])]


def has_unusual_text(database: Database, key: str) -> bool:
    """Whether a field may hold text that is no ISO date. This takes a few look-ups."""
    texts = database.few_values(key, "", _FEW, skips_dates=True)
    return texts is None or not all(ISO_DATE.match(str(text)) for text in texts)


def _resembling(database: Database, rule: Clause) -> list[Scalar]:
    """At least those that fit a glob. LIKE ignores the case of ASCII letters only."""
    if rule.names_a_date:  # which may be written in another way
        return database.values_of(rule.field, "1")
    likes = [re.sub(r"[^\0-\x7f]+|[*?]", "%", glob) for glob in rule.globs]
    return database.values_of(rule.field, " OR ".join(["value LIKE ?"] * len(likes)), *likes)
