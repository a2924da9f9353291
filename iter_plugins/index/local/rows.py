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
    """Return a mask of the rows that are in a sorted array, without reading all of that array."""
    if not len(ascending):
        return np.zeros(len(rows), bool)
    found: NDArray[np.bool_] = ascending.take(ascending.searchsorted(rows), mode="clip") == rows
    return found


def best_rows(ranked: Sequence[int], limit: int, skipped: Set[int]) -> list[int]:
    """Return the first `limit` rows, including any that are in `skipped`.

    For each skipped one among them, the next row that is not skipped is appended.
    """
    first = list(ranked[:limit])
    missing = len(skipped & set(first))
    return first + [row for row in ranked[limit:] if row not in skipped][:missing]


def count_new(rows: Sequence[int], skipped: Set[int]) -> int:
    """Return how many different rows are not skipped."""
    return len(set(rows) - skipped)


_COMPARISONS = {"$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
_IS_NUMBER = "value < ''"
"""The SQL test for a number. SQLite sorts every number before every text."""
_IS_TEXT = "value >= ''"
"""The SQL test for a text."""
_LISTED = "value IN (SELECT value FROM json_each(?))"
"""The SQL test for membership in a list, which is given as one JSON parameter."""
_FEW = 2_000
"""So many passages, or values of a field, are quickly checked one by one."""
_NONE: Rows = np.empty(0, np.int64)


def rows_matching(database: Database, rule: Filter | None) -> Rows:
    """Return the rows that pass a filter, in ascending order. It agrees with `where.passes`.

    If one of the filter's conditions is narrow, the work does not grow with the corpus.
    """
    parts = list(all_needed(rule))
    tests: Tests = cache(partial(_tests, database))
    if len(parts) > 1:
        for way_in in _ways_in(database, parts, tests):
            if all(database.count_with(*test, most=_FEW) < _FEW for test in way_in):
                rows = np.concatenate([_NONE, *(database.rows_with(*test) for test in way_in)])
                outlines = database.outlines_at(rows.tolist())
                passing = [row for row, outline in outlines if passes(rule, outline)]
                return np.array(sorted(passing), np.int64)
    return _rows(database, Combination("$and", tuple(parts)), tests, False)


Test = tuple[Any, ...]
"""SQL that a value must pass, and its parameters."""
Tests = Callable[[Condition, bool], list[Test]]
"""`_tests` for one database: from a condition, and whether it excludes, to its SQL tests."""


def _ways_in(database: Database, parts: Sequence[Filter], tests: Tests) -> Iterator[list[Test]]:
    """Yield lists of tests by which the candidates for a filter could be looked up.

    A row that passes all `parts` meets at least one test of each list. Each test starts with its
    field.
    """
    ranges: dict[str, list[Test]] = {}
    for part in parts:
        either = part.parts if isinstance(part, Combination) and part.operator == "$or" else [part]
        conditions = [option for option in either if isinstance(option, Condition)]
        if len(conditions) < len(either):
            continue
        own = [
            (condition.field, *test) for condition in conditions for test in tests(condition, False)
        ]
        yield own
        # Two wide ranges may leave a narrow window, if the same value has to be in both.
        if len(conditions) == 1 and database.has_one_value(conditions[0].field):
            field = conditions[0].field
            if earlier := ranges.get(field):
                yield [_both(first, second) for first in own for second in earlier]
            ranges[field] = own


def _both(first: Test, second: Test) -> Test:
    """Return the test that a value passes two tests of one field. All start with the field."""
    field, first_sql, *first_values = first
    _, second_sql, *second_values = second
    # The plus keeps SQLite from searching by the wide bounds that only tell the type.
    sql = re.sub(r"value (?=[<>]=? '')", "+value ", f"{first_sql} AND {second_sql}")
    return (field, sql, *first_values, *second_values)


def _rows(database: Database, rule: Filter, tests: Tests, excluding: bool) -> Rows:
    """Return the rows that pass a filter, by combining the rows of each of its conditions.

    `excluding` says that the filter is negated, so that a doubtful value counts as a match.
    """
    if isinstance(rule, Condition):
        parts = [database.rows_with(rule.field, *test) for test in tests(rule, excluding)]
    else:
        if rule.operator == "$nor":
            excluding = not excluding
        parts = [_rows(database, part, tests, excluding) for part in rule.parts]
    if rule.operator == "$and" and not parts:
        return database.all_rows()
    counts = np.bincount(np.concatenate([_NONE, *parts]))
    if rule.operator == "$nor":
        return np.setdiff1d(database.all_rows(), counts.nonzero()[0], assume_unique=True)
    needed = len(parts) if rule.operator == "$and" else 1
    return (counts >= needed).nonzero()[0]


def _tests(database: Database, rule: Condition, excluding: bool) -> list[Test]:
    """Return SQL tests for a condition. A value meets it if it passes any of them."""

    def listed(values: Iterable[Scalar]) -> Test:
        """Return the test for being one of these values."""
        finite = [value for value in values if isinstance(value, str) or math.isfinite(value)]
        return _LISTED, json.dumps(finite)

    def checked(values: Iterable[Scalar]) -> Test:
        """Return the test for being one of those values that meet the condition."""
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
    if texts is None:
        texts = database.values_of(rule.field, _IS_TEXT)
    if date is not None:
        others = [text for text in texts if not ISO_DATE.match(str(text))]
        is_date = f" AND value GLOB {ISO_GLOB}" if others else ""
        tests.append((f"{test} AND {_IS_TEXT}{is_date}", date))
        texts = list(others)
    return [test for test in (*tests, checked(texts)) if test != listed([])]


def has_unusual_text(database: Database, key: str) -> bool:
    """Return whether a field may hold text that is not an ISO date. This takes a few look-ups.

    A field with too many values to check gives True.
    """
    texts = database.few_values(key, "", _FEW, skips_dates=True)
    return texts is None or not all(ISO_DATE.match(str(text)) for text in texts)


def _resembling(database: Database, rule: Clause) -> list[Scalar]:
    """Return values of the field that include all those that fit one of the clause's globs.

    LIKE ignores the case of ASCII letters only, so other characters become wildcards.
    """
    if rule.names_a_date:  # which may be written in another way
        return database.values_of(rule.field, "1")
    likes = [re.sub(r"[^\0-\x7f]+|[*?]", "%", glob) for glob in rule.globs]
    test = " OR ".join("value LIKE ?" for _ in likes)
    return database.values_of(rule.field, test, *likes)
