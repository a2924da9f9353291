"""Arguments have one type each in the schema, as providers demand, and are read as meant."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, create_model

from iter_plugins.core.passages import well_formed

_NOTHING = ("", "null", "None", "undefined", "[]", "{}")
"""What models send for an argument that they mean to leave out."""


def is_blank(value: Any) -> bool:
    """Return whether an argument is empty, or is a word such as "null" that stands for nothing."""
    return str(value).strip() in _NOTHING


def _text_of(value: Any) -> Any:
    """Return a string or a JSON value as well-formed text, and anything else as it is."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int | float | dict | list):
        value = json.dumps(value, ensure_ascii=False)
    return well_formed(value) if isinstance(value, str) else value


def _decoded(value: Any, *openings: str) -> Any:
    """Decode JSON text that starts with one of the openings, as some models send lists so.

    Anything else, invalid JSON included, is returned as it is.
    """
    if isinstance(value, str) and "".join(value[:20].split()).startswith(openings):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _listed(value: Any) -> list[Any]:
    """Return one value or several as a list of texts, without those that are None."""
    values = value if isinstance(value, list | tuple) else [value]
    return [_text_of(item) for item in values if item is not None]


def as_queries(value: Any) -> list[Any]:
    """Return a query, a list of queries or the JSON text of such a list, as a list."""
    return _listed(_decoded(value, '["'))


def _as_ids(value: Any) -> list[Any]:
    """Return an id, a list of ids or the JSON text of such a list, as a list."""
    return _listed(_decoded(value, "["))


def _as_conditions(value: Any) -> list[Any]:
    """Return the conditions as a list of texts, in which {"a": [1, 2]} becomes "a=1|2"."""
    value = _decoded(value, "[", "{", '"')
    items = value if isinstance(value, list | tuple) else [value]
    conditions = []
    for item in items:
        if isinstance(item, dict):
            conditions += [f"{name}={'|'.join(_listed(wanted))}" for name, wanted in item.items()]
        elif not is_blank(item):
            conditions.append(_text_of(item))
    return conditions


def _as_text(value: Any) -> str:
    """Return the value as one text, in which several patterns or words become alternatives."""
    return "|".join(map(str, as_queries(value)))


def _as_number(value: Any) -> Any:
    """Return the value for pydantic to read as a number: a list's only item, and 0 for a blank."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return 0 if is_blank(value) else value


Queries = Annotated[list[str], BeforeValidator(as_queries)]
Ids = Annotated[list[str], BeforeValidator(_as_ids)]
Conditions = Annotated[list[str], BeforeValidator(_as_conditions)]
Text = Annotated[str, BeforeValidator(_as_text)]
Number = Annotated[int, BeforeValidator(_as_number)]


@lru_cache(maxsize=64)
def naming_fields(arguments: type[BaseModel], fields: tuple[str, ...]) -> type[BaseModel]:
    """Return a subclass of the arguments' model whose description of `where` names the fields.

    Their values are not listed, as those depend on the run. A model without `where` is returned as
    it is.
    """
    if "where" not in arguments.model_fields:
        return arguments
    described = Field(
        description='All must hold, as in ["title=*plan*", "FIELD>=2026-03-20"]. = and != take '
        f"globs and a|b. Fields: {', '.join(fields)}."
    )
    where: Any = (Annotated[Conditions, described], [])
    return create_model(arguments.__name__, __base__=arguments, where=where)
