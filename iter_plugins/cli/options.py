"""Options that several commands share."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from iter_plugins.core.errors import InputError
from iter_plugins.core.places import USUALLY_CITED

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Model = Annotated[str, Option(help="For a new index: a hub id, a folder, or none for words alone.")]
Device = Annotated[str | None, Option(help="cpu, cuda, mps and so on. Default: the best there is.")]
Threads = Annotated[int | None, Option(help="For encoding. Default: the CPUs that it may use.")]
ModelFolder = Annotated[Path | None, Option(help="A folder with the index's model, if offline.")]
K = Annotated[int, Option("-k", help="Hits per search.")]
ToolK = Annotated[int | None, Option("-k", help="Hits for each query. Default: as fit.")]
ReplyTokens = Annotated[int | None, Option(help="The length of one reply of a tool.")]
Find = Annotated[bool, Option(help="Give the model the tool find.")]
Fields = Annotated[
    list[str] | None,
    Option("--field", help="Metadata that the model may see and narrow by."),
]
Code = Annotated[bool, Option("--code", help="Read source code too, and honour .gitignore.")]
Ocr = Annotated[bool, Option("--ocr", help="Read the scanned pages of PDF files.")]
Encoding = Annotated[str | None, Option(help="Of text files, such as cp1252. Default: UTF-8.")]
Include = Annotated[list[str] | None, Option(help="Read only the files that match this glob.")]
Exclude = Annotated[list[str] | None, Option(help="Leave out what matches this glob.")]
Repeats = Annotated[str | None, Option(help="hide, hide-read or show.")]
ContextWeight = Annotated[float | None, Option(help="Weight of the main question; 0 is off.")]
LexicalWeight = Annotated[float | None, Option(help="Weight of BM25; 0 is off.")]
QueryFormat = Annotated[str | None, Option(help="How history is written for the encoder.")]
QueryModel = Annotated[str | None, Option(help="A query encoder trained against this index.")]
Ranker = Annotated[str | None, Option(help="auto, blend, or a file from learn --ranker.")]
Reranker = Annotated[str | None, Option(help="A cross-encoder's hub id or folder.")]
Qrels = Annotated[Path | None, Option(help="Evidence, as TREC qrels.")]
BaseUrl = Annotated[str | None, Option(help="An OpenAI-compatible endpoint.")]
JudgeModel = Annotated[str | None, Option(help="The chat model that judges.")]
Concurrency = Annotated[int, Option(help="Requests at a time.")]


def given(**options: Any) -> dict[str, Any]:
    """Return the options that are not None."""
    return {name: value for name, value in options.items() if value is not None}


def model_named(name: str) -> str | None:
    """Return the model's name, or None for "none", which means an index without vectors."""
    return None if name.lower() == "none" else name


def fields_in(given: list[str] | None) -> list[str] | None:
    """Return the fields that hits show anyway and those of `--field`, or None if it names none."""
    names = [name.strip() for value in given or () for name in value.split(",") if name.strip()]
    return list(dict.fromkeys([*USUALLY_CITED, *names])) if names else None


def json_object(option: str, text: str) -> dict[str, Any]:
    """Parse an option's text as a JSON object. `option` is its name, for the error."""
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise InputError(f'{option} is not JSON of the form {{"name": 1}}: {text}') from None
