"""Metadata as keywords, and filters as queries on them. The queries agree with `where.passes`.

A keyword is a field's name, a letter for the kind of value, and the value. So any number of fields
need one mapping, a field may hold values of several types, and no value is ever parsed as syntax.
"""

from __future__ import annotations

import json
import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from iter_plugins.core.filters import RANGES, Combination, Condition, Filter, Scalar, field_values
from iter_plugins.core.passages import Passage, digest
from iter_plugins.core.places import USUALLY_CITED, fields_of, hidden_keys, keys_of
from iter_plugins.core.readings import ISO_DATE
from iter_plugins.core.where import Clause, as_texts, plain_bounds
from iter_plugins.index.opensearch.client import Json
from iter_plugins.index.writer import batches

NUMBER = "n"
DATE = "d"
TEXT = "t"
LONG_TEXT = "l"
"""Only its digest is in the keyword."""
_LONGEST_KEYWORD = 2_000
"""In characters. Lucene's limit is 32,766 bytes."""
_MOST_TERMS = 60_000
"""In one `terms` query. OpenSearch's limit is 65,536."""
_TIME = re.compile(r"\d{4}-..-..[T ]")
ValuesOf = Callable[[str, str], Iterable[Scalar]]
"""Gives the stored values of a field that are of one kind."""


def any_of(queries: Iterable[Json]) -> Json:
    """Return the query for what meets any of the queries. Without any, it finds nothing."""
    alternatives = list(queries)
    return {"bool": {"should": alternatives}} if alternatives else {"match_none": {}}


def every(*queries: Json) -> Json:
    """Return the query for what meets all the queries. Without any, it finds everything."""
    return {"bool": {"filter": list(queries)}}


def among(field: str, values: Iterable[object]) -> Json:
    """Return the query for what has one of the values in a field of the mapping."""
    return any_of({"terms": {field: batch}} for batch in batches(values, _MOST_TERMS))


def prefix_of(field: str, kind: str = "") -> str:
    """Return the start of a metadata field's keywords, or of those of one kind of value."""
    return json.dumps(field) + kind


def keyword(field: str, value: Scalar) -> str:
    """Return the keyword in `values` for a field's value. A long text gives only its digest."""
    if not isinstance(value, str):
        return prefix_of(field, NUMBER) + _sortable(value)
    if len(value) > _LONGEST_KEYWORD:
        return prefix_of(field, LONG_TEXT) + digest(value)
    return prefix_of(field, DATE if ISO_DATE.match(value) else TEXT) + f":{value}"


def keywords_of(passage: Passage) -> Json:
    """Return the document's fields that index a passage's metadata, id and title.

    `values` is for equality and ranges, `lowered` for globs, `shown` for counting what a model may
    see, and `names_of_fields` lists the metadata's fields.
    """
    values = defaultdict[str, list[Scalar]](list)
    for field, value in field_values(fields_of(passage)):
        if value == value:  # NaN is no value
            values[field].append(value)
    pairs = [(field, value) for field, own in values.items() for value in own]
    return {
        "names_of_fields": [field for field in values if not field.startswith("$")],
        "values": [keyword(field, value) for field, value in pairs],
        "lowered": [
            prefix_of(field) + text.lower()
            for field, value in pairs
            for text in as_texts(value)
            if len(text) <= _LONGEST_KEYWORD
        ],
        "shown": list(set(_shown(passage, values))),
    }


def _shown(passage: Passage, values: dict[str, list[Scalar]]) -> Iterator[str]:
    """Yield the keywords of the values that a model may see, with times cut to their day."""
    hidden = hidden_keys(passage)
    for field in {*values, *USUALLY_CITED, "id", "title"} - {"$id", "$document", "$title"}:
        keys = [key for key in keys_of(field) if key in values and key not in hidden]
        for value in values[keys[0]] if keys else ():
            if isinstance(value, str):
                value = value[: len("2026-03-20") if _TIME.match(value) else _LONGEST_KEYWORD]
            elif math.isfinite(value) and value == int(value):
                value = int(value)
            if value != "":
                yield prefix_of(field) + json.dumps(value)


def _sortable(number: float) -> str:
    """Return text that sorts as the numbers do. It tells apart integers that are one float."""
    nearest = float(number) + 0.0  # no -0.0
    [bits] = struct.unpack(">Q", struct.pack(">d", nearest))
    bits ^= 2**64 - 1 if nearest < 0 else 2**63
    rest = number - int(nearest) if isinstance(number, int) else 0
    return f"{bits:016x}{rest + 0x8000:04x}"


def query_of(rule: Filter, values_of: ValuesOf, *, excluding: bool = False) -> Json:
    """Return the query for a filter, for which `values_of` may be asked for stored values.

    `excluding` is true under a negation, as in `filters.matches`.
    """
    if not isinstance(rule, Combination):
        return any_of(_ways_to_meet(rule, values_of, excluding))
    is_negation = rule.operator == "$nor"
    parts = [query_of(part, values_of, excluding=excluding != is_negation) for part in rule.parts]
    if rule.operator == "$or":
        return any_of(parts)
    return {"bool": {"must_not" if is_negation else "filter": parts}}


def _ways_to_meet(rule: Condition, values_of: ValuesOf, excluding: bool) -> Iterator[Json]:
    """Yield queries of which a passage must match one to meet the condition.

    The cluster compares what it can. Of the other kinds, each distinct value is judged here.
    """
    field = rule.field
    judged_here = [TEXT, DATE, LONG_TEXT]
    if rule.operator == "$in":
        yield among("values", (keyword(field, value) for value in rule.equals[excluding]))
        if not rule.covers_subsections(excluding):
            return
    elif rule.operator in RANGES:
        number, date = plain_bounds(rule)
        if number is not None:
            yield _range(rule, NUMBER, _sortable(number))
        elif excluding and not isinstance(rule, Clause):
            yield {"prefix": {"values": prefix_of(field, NUMBER)}}
        if date is not None:
            yield _range(rule, DATE, f":{date}")
            judged_here.remove(DATE)
    else:
        assert isinstance(rule, Clause)
        name = re.sub(r"[\\*?]", r"\\\g<0>", prefix_of(field))
        for glob in rule.globs:
            yield {"wildcard": {"lowered": name + glob.replace("\\", "\\\\")}}
        judged_here = [TEXT, LONG_TEXT] if rule.names_a_date else [LONG_TEXT]
    values = (value for kind in judged_here for value in values_of(field, kind))
    yield among("values", [keyword(field, v) for v in values if rule.holds_for(v, excluding)])


def _range(rule: Condition, kind: str, bound: str) -> Json:
    """Return the query for the field's values of one kind that are on the right side of `bound`."""
    start = prefix_of(rule.field, kind)
    is_lower_bound = rule.operator.startswith("$g")
    other_end = {"lt": f"{start}~"} if is_lower_bound else {"gt": start}
    return {"range": {"values": {rule.operator[1:]: start + bound, **other_end}}}
