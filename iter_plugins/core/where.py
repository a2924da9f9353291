"""`where`: the conditions that a model may add to its run's filter, such as "channel=bug-*"."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import translate
from typing import Any

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import (
    RANGES,
    Combination,
    Condition,
    Filter,
    Scalar,
    field_values,
    matches,
    number_in,
)
from iter_plugins.core.limits import MAX_CLAUSE_CHARS, MAX_CLAUSES
from iter_plugins.core.passages import LOCATION_FIELDS, Passage
from iter_plugins.system.processes import lazy

ALWAYS_EXPOSED = ("id", "title", "source", "section")
_USUAL_KEYS = {
    # No filter of a developer's can name a field that starts with a dollar sign.
    "id": ("$id", "$document"),
    "title": ("$title",),
    "source": ("source", *LOCATION_FIELDS[:-1], "file_name", "filename", "file_path"),
    "section": ("section", "header_path", "heading"),
    # LangChain's PDF loaders count `page` from 0, and give the printed number as the label.
    "page": ("page_label", "page_number", "page"),
}
ISO_DATE = re.compile(r"\d{4}-\d\d(?:-\d\d)?", re.ASCII)
_OPERATORS = {">=": "$gte", "<=": "$lte", ">": "$gt", "<": "$lt"}
_CLAUSE = re.compile(r"\s*([^<>=!:]+?)\s*(!=|==|[<>]=?|[=:])\s*(.+?)\s*", re.DOTALL)


def keys_of(field: str) -> Sequence[str]:
    """Where a field that the model knows may be stored, by us or by common loaders."""
    return _USUAL_KEYS.get(field, (field,))


@dataclass(frozen=True)
class Clause(Condition):
    """A glob or a range. Unlike a filter's condition, it passes over what it cannot compare."""

    def holds_for(self, value: Scalar, excluding: bool) -> bool:
        bound = str(self.values[0])
        if self.operator not in RANGES:
            return any(self._glob.match(one.lower()) for one in _as_texts(value))
        left, right = number_in(value) if isinstance(value, str) else value, number_in(bound)
        if left is not None and right is not None:
            return bool(RANGES[self.operator](left, right))
        if not isinstance(value, str):
            return False
        if ISO_DATE.match(value):  # "<=2026-03" takes in all of March
            return bool(RANGES[self.operator](value[: len(bound)], bound))
        is_text = left is None and right is None and not ISO_DATE.match(bound)
        return is_text and bool(RANGES[self.operator](value.lower(), bound.lower()))

    @lazy
    def globs(self) -> list[str]:
        """A day or a month stands for every time in it."""
        whole = str(self.values[0]).lower()
        globs = dict.fromkeys([whole, *filter(None, map(str.strip, whole.split("|")))])
        times = (f"{one}*" for one in globs if ISO_DATE.fullmatch(one))
        return [*globs, *times, *(f"{one}-??*" for one in globs if re.fullmatch(r"\d{4}", one))]

    @lazy
    def _glob(self) -> re.Pattern[str]:
        return re.compile("|".join(translate(one.replace("[", "[[]")) for one in self.globs))


def _as_texts(value: Scalar) -> list[str]:
    """SQLite has no booleans, and JSON's 2.0 is 2."""
    if isinstance(value, str):
        return [value]
    return [str(value), f"{value:.15g}", *["false"] * (value == 0), *["true"] * (value == 1)]


@dataclass(frozen=True)
class Where:
    """One condition as the model wrote it, and as a filter."""

    text: str
    field: str
    value: str
    rule: Filter

    @classmethod
    def parse(cls, texts: Sequence[str], exposed: Collection[str]) -> list[Where]:
        if len(texts) > MAX_CLAUSES or any(len(text) > MAX_CLAUSE_CHARS for text in texts):
            raise InputError(
                f"where takes up to {MAX_CLAUSES} conditions of {MAX_CLAUSE_CHARS:,} characters."
            )
        names = "|".join(map(re.escape, exposed))
        joiner = re.compile(rf"(?:,|;|&&|\sand\s)\s*(?=(?:{names})\s*[!<>=])", re.IGNORECASE)
        return [cls._of(part, exposed) for text in texts for part in joiner.split(text)]

    @classmethod
    def _of(cls, text: str, exposed: Collection[str]) -> Where:
        if not (parts := _CLAUSE.fullmatch(text)):
            raise InputError(
                f'{text!r} is no condition. Write "title=*report*" or "FIELD>=VALUE". The fields '
                f"are: {', '.join(exposed)}."
            )
        field, sign = field_named(parts[1], exposed), parts[2]
        value = re.sub(r"""^(["'])(.*)\1$""", r"\2", parts[3])
        operator = _OPERATORS.get(sign, "$glob")
        clauses = tuple(Clause(key, operator, (value,)) for key in keys_of(field))
        rule = Combination("$nor" if sign == "!=" else "$or", clauses)
        return cls(text.strip(), field, value, rule)


def field_named(name: str, exposed: Collection[str]) -> str:
    spelt = {field.lower(): field for field in exposed}
    if (name := name.strip("\"' ").lower()) in spelt or name == "docid":
        return spelt.get(name, "id")
    near = "".join(f" Did you mean {spelt[one]}?" for one in get_close_matches(name, spelt, 1))
    raise InputError(f"There is no field {name!r}.{near} The fields are: {', '.join(exposed)}.")


def fields_of(passage: Passage) -> Mapping[str, Any]:
    own = {"$id": passage.id, "$document": passage.document_id, "$title": passage.title}
    return passage.metadata | own


def passes(rule: Filter | None, passage: Passage) -> bool:
    """As `matches`, for a filter that may hold `where`."""
    return rule is None or matches(rule, fields_of(passage))


def values_in(passage: Passage, field: str) -> list[Scalar]:
    """Those that a model may see, under the first key that has any."""
    fields, hidden = fields_of(passage), hidden_keys(passage)
    for key in keys_of(field):
        named = {name: value for name, value in fields.items() if key.startswith(str(name))}
        values = [value for name, value in field_values(named) if name == key and value != ""]
        if values and key not in hidden:
            return values
    return []


NODE_KEY = "_llama_index"
"""The metadata field that keeps what a node has beyond its text and metadata."""


def hidden_keys(passage: Passage) -> Collection[str]:
    """What a LlamaIndex node keeps from its model."""
    original = getattr(passage, "original", None)
    stored = passage.metadata.get(NODE_KEY)
    return getattr(getattr(original, "node", original), "excluded_llm_metadata_keys", None) or (
        stored.get("hidden", ()) if isinstance(stored, dict) else ()
    )
