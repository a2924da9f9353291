"""Arguments have one type each in the schema, as providers demand, and are read as meant."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, create_model

from iter_plugins.core.passages import well_formed

_NOTHING = ("", "null", "None", "undefined", "[]", "{}")


def is_blank(value: Any) -> bool:
    return str(value).strip() in _NOTHING


def _text_of(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_json = isinstance(value, int | float | dict | list)
    value = json.dumps(value, ensure_ascii=False) if is_json else value
    return well_formed(value) if isinstance(value, str) else value


def _decoded(value: Any, *openings: str) -> Any:
    """Some models and clients send a list as JSON text."""
    if isinstance(value, str) and "".join(value[:20].split()).startswith(openings):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _listed(value: Any) -> list[Any]:
    values = value if isinstance(value, list | tuple) else [value]
    return [_text_of(one) for one in values if one is not None]


def as_queries(value: Any) -> list[Any]:
    return _listed(_decoded(value, '["'))


def _as_ids(value: Any) -> list[Any]:
    return _listed(_decoded(value, "["))


def _as_conditions(value: Any) -> list[Any]:
    value = _decoded(value, "[", "{", '"')
    conditions = []
    for one in value if isinstance(value, list | tuple) else [value]:
        if isinstance(one, dict):
            conditions += [f"{name}={'|'.join(_listed(wanted))}" for name, wanted in one.items()]
        elif not is_blank(one):
            conditions.append(_text_of(one))
    return conditions


def _as_text(value: Any) -> str:
    """Several patterns, or words, are alternatives."""
    return "|".join(map(str, as_queries(value)))


def _as_number(value: Any) -> Any:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return 0 if is_blank(value) else value


Queries = Annotated[list[str], BeforeValidator(as_queries)]
Ids = Annotated[list[str], BeforeValidator(_as_ids)]
Conditions = Annotated[list[str], BeforeValidator(_as_conditions)]
Text = Annotated[str, BeforeValidator(_as_text)]
Number = Annotated[int, BeforeValidator(_as_number)]


@lru_cache(maxsize=64)
def naming_fields(arguments: type[BaseModel], fields: tuple[str, ...]) -> type[BaseModel]:
    """The same, with the fields in the description of `where`. Their values depend on the run."""
    if "where" not in arguments.model_fields:
        return arguments
    described = Field(
        description='All must hold, as in ["title=*plan*", "FIELD>=2026-03-20"]. = and != take '
        f"globs and a|b. Fields: {', '.join(fields)}."
    )
    where: Any = (Annotated[Conditions, described], [])
    return create_model(arguments.__name__, __base__=arguments, where=where)
