"""The tools' arguments, and the words for a model that gets them wrong."""

from __future__ import annotations

from pydantic import BaseModel, Field, ValidationError

from iter_plugins.history.guessing import ERROR_PREFIX


class SearchArguments(BaseModel):
    query: str | list[str] = Field(description="What to search for, or a list of such queries.")


class DocumentArguments(BaseModel):
    docid: str | int = Field(description="The docid of a search result.")
    page: int | None = Field(None, description="For a long document. Default: where it matched.")
    query: str | None = Field(None, description="Words to jump to, within a long document.")


def argument_error(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f'{ERROR_PREFIX}"{problem["loc"][0]}": {problem["msg"]}. Call the tool again.'
