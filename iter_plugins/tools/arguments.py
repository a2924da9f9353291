"""The tools' arguments, and the words for a model that gets them wrong."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from iter_plugins.history.guessing import ERROR_PREFIX

Query = Annotated[str | list[str], Field(description="What to search for, or a list of queries.")]
Docid = Annotated[str | int, Field(description="The docid of a search result.")]
Page = Annotated[int | None, Field(description="For a long document. Default: where it matched.")]
JumpQuery = Annotated[str | None, Field(description="Words to jump to, within a long document.")]


class SearchArguments(BaseModel):
    query: Query


class DocumentArguments(BaseModel):
    docid: Docid
    page: Page = None
    query: JumpQuery = None


def argument_error(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f'{ERROR_PREFIX}"{problem["loc"][0]}": {problem["msg"]}. Call the tool again.'
