"""`iter-plugins index`, and the commands that look after an index."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from iter_plugins.cli import options
from iter_plugins.cli.output import progress, say, say_json, say_table
from iter_plugins.core.passages import DOCUMENT_KEY, START_KEY
from iter_plugins.encoders.base import EmbeddingServer
from iter_plugins.index.copying import copy_index
from iter_plugins.index.engines import is_cluster
from iter_plugins.index.index import Index
from iter_plugins.index.opening import open_or_create
from iter_plugins.index.writer import Changes
from iter_plugins.ingest.walk import SECRET, SOURCE_CODE

_Folder = Annotated[Path, Argument(metavar="INDEX", help="The index folder.")]
_Filter = Annotated[str, Option(help='On metadata, as JSON: {"year": 2024}.')]
_NAMED = 10
"""How many skipped files are named for each cause. Those with secrets are all named."""


def index(
    sources: Annotated[list[Path], Argument(help="Files and folders.")],
    out: Annotated[Path, Option("--index", help="The index folder, new or existing.")],
    model: options.Model = "auto",
    base_url: Annotated[str | None, Option(help="A server that runs the model.")] = None,
    id_field: Annotated[str | None, Option(help="Default: id, _id or docid.")] = None,
    text_field: Annotated[
        str | None, Option(help="Default: text, content(s), page_content.")
    ] = None,
    title_field: Annotated[str | None, Option(help="Default: title.")] = None,
    split: Annotated[bool | None, Option(help="Default: all but records with an id.")] = None,
    prune: Annotated[bool, Option("--prune", help="Drop what is gone from the sources.")] = False,
    replace: Annotated[
        bool, Option("--replace", help="Replace other files' records of the same id.")
    ] = False,
    encoding: options.Encoding = None,
    ocr: options.Ocr = False,
    vectors: Annotated[
        Path | None, Option(help="A .npy file with a row for each record, or ITER's index.faiss.")
    ] = None,
    structure: Annotated[
        str, Option(help="auto, exact, compressed or ivf, for a new index.")
    ] = "auto",
    metadata: Annotated[str, Option(help='JSON to add to every passage: {"team": "a"}.')] = "{}",
    on_error: Annotated[
        str | None, Option(help="raise or skip. Default: skip only a folder's documents.")
    ] = None,
    code: options.Code = False,
    include: options.Include = None,
    exclude: options.Exclude = None,
    tenant_field: Annotated[str | None, Option(help="Keeps tenants' imports apart.")] = None,
    section_words: Annotated[int | None, Option(help="The most words in a section.")] = None,
    language: Annotated[str | None, Option(help="BM25's stemmer, for a new index.")] = None,
    encode: Annotated[bool, Option(help="Go on to the vectors, or leave them to encode.")] = True,
    device: options.Device = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Add files to an index. Only new and changed text is encoded."""
    encoder = EmbeddingServer(model, base_url) if base_url else options.model_named(model)
    with open_or_create(
        out,
        encoder,
        device=device,
        structure=structure,
        language=language,
        threads=threads,
        tenant_field=tenant_field,
    ) as opened:
        changes = asdict(
            add_with_progress(
                opened,
                sources,
                encode=encode,
                id_field=id_field,
                text_field=text_field,
                title_field=title_field,
                split=split,
                prune=prune,
                replace=replace,
                encoding=encoding,
                ocr=ocr,
                vectors=vectors,
                metadata=options.json_object("--metadata", metadata),
                on_error=on_error,
                section_words=section_words,
                code=code,
                include=include,
                exclude=exclude,
            )
        )
    if as_json:
        say_json({"index": str(out), "model": opened.model, "passages": len(opened), **changes})
    else:
        names = ("added", "replaced", "unchanged", "removed", "encoded")
        counts = ", ".join(f"{changes[name]:,} {name}" for name in names)
        shown = opened.path if is_cluster(out) else out
        say(f"{shown} holds {len(opened):,} passages: {counts}.")
        if changes["gone"]:
            say(f"{changes['gone']:,} stored files are gone from disk. --prune removes them.")
        _say_missed(changes)


def encode(
    folder: _Folder,
    model: Annotated[
        str | None, Option(help="For an index that has none: auto, a hub id or a folder.")
    ] = None,
    device: options.Device = None,
    threads: options.Threads = None,
) -> None:
    """Give their vectors to the passages that lack them."""
    opened = Index.open(folder, device=device, threads=threads)
    with progress("Encoding") as advance:
        count = opened.encode(model=model, progress=advance)
    say(f"Encoded {count:,} texts. All {len(opened):,} passages have their vectors.")


def copy(
    folder: _Folder,
    target: Annotated[str, Argument(help="opensearch+https://host:9200/name, or a new folder.")],
) -> None:
    """Copy an index with its vectors, as into a cluster."""
    with progress("Copying") as advance:
        count = copy_index(Index.open(folder), target, advance)
    say(f"Copied {count:,} passages to {target}.")


def info(folder: _Folder, as_json: options.AsJson = False) -> None:
    """Show an index's model, counts, size, fields and skipped files."""
    facts = Index.open(folder).info()
    if as_json:
        say_json(facts)
        return
    say(
        f"{facts['passages']:,} passages of {facts['documents']:,} documents, "
        f"from {facts['files']:,} files, in {facts['bytes'] / 1e6:,.1f} MB"
    )
    if facts["model"]:
        say(f"vectors: {facts['encoded']:,} of {facts['passages']:,}")
    for name in ("model", "language", "tenant_field"):
        say(f"{name}: {facts[name] or 'none'}")
    rows = [
        (name, f"{field['values']:,}", ", ".join(str(value)[:40] for value in field["typical"]))
        for name, field in facts["fields"].items()
    ]
    if rows:
        say_table(["field", "values", "commonest"], rows)
    _say_missed(facts)


def ls(
    folder: _Folder,
    path: Annotated[Path | None, Argument(help="Only what came from this file or folder.")] = None,
    filter: _Filter = "{}",
    as_json: options.AsJson = False,
) -> None:
    """List an index's documents and records."""
    listed = Index.open(folder).ls(path=path, filter=options.json_object("--filter", filter))
    if as_json:
        say_json(listed)
    else:
        say_table(
            ["id", "passages", "title"],
            ((document["id"], document["passages"], document["title"]) for document in listed),
        )


def show(
    folder: _Folder,
    id: Annotated[str, Argument(help="As ls lists it.")],
    as_json: options.AsJson = False,
) -> None:
    """Show a document as it was stored and split."""
    pieces = Index.open(folder).show(id)
    if as_json:
        names = ("id", "title", "text", "metadata")
        say_json([{name: getattr(piece, name) for name in names} for piece in pieces])
        return
    for piece in pieces:
        fields = {
            name: value
            for name, value in piece.metadata.items()
            if name not in (DOCUMENT_KEY, START_KEY)
        }
        say(f"{piece.id}  {piece.title}  {json.dumps(fields, ensure_ascii=False)}", "bold")
        say(f"{piece.text}\n")


def delete(
    folder: _Folder,
    ids: Annotated[list[str] | None, Argument(help="Documents and records.")] = None,
    path: Annotated[Path | None, Option(help="What came from this file or folder.")] = None,
    filter: _Filter = "{}",
    as_json: options.AsJson = False,
) -> None:
    """Remove the documents that meet all that is given, and list them."""
    opened = Index.open(folder)
    rule = options.json_object("--filter", filter)
    listed = opened.ls(ids or None, path=path, filter=rule)
    removed = opened.delete(ids or None, path=path, filter=rule)
    if as_json:
        say_json({"removed": removed, "documents": listed})
        return
    for document in listed:
        say(f"Removed {document['id']} ({document['passages']:,})")
    hint = "" if removed else " ls lists what is there."
    say(f"{removed:,} passages went, and {len(opened):,} are left.{hint}")


def _say_missed(result: Mapping[str, Any]) -> None:
    """Print the files that were skipped, by cause, and the parts of files that were left out."""
    paths: defaultdict[str, list[str]] = defaultdict(list)
    for skipped in result["skipped"]:
        paths[skipped["cause"]].append(skipped["path"])
    if sources := paths.pop(SOURCE_CODE, None):
        noun = "files" if len(sources) > 1 else "file"
        say(
            f"Passed over {len(sources):,} source {noun}, "
            f"such as {sources[0]}. Add --code to index source code."
        )
    for cause, named in paths.items():
        if cause.startswith(named[0]):
            say(f"Skipped {cause}")
            continue
        shown = len(named) if cause == SECRET else _NAMED
        more = f" and {len(named) - shown:,} more (see --json)" if len(named) > shown else ""
        say(f"Skipped {', '.join(named[:shown])}{more}: {cause}")
    for path, parts in groupby(result["left_out"], itemgetter("path")):
        say(f"Left out of {path}: {'; '.join(part['cause'] for part in parts)}")


def add_with_progress(
    index: Index, sources: Sequence[Path], *, encode: bool = True, **options: Any
) -> Changes:
    """Add the files, then encode them if asked, with a bar for each step. Return the changes.

    Encoding covers every passage that lacks a vector, and is skipped if the index has no model.
    """
    with progress("Reading") as advance:
        changes = index.add_files(*sources, **options, progress=advance, encode="later")
    if index.model is not None and encode:
        if changes.added or changes.replaced:
            say(
                f"Searching can start: {index.path} has all the words. Vectors follow.", stderr=True
            )
        with progress("Encoding") as advance:
            changes.encoded = index.encode(progress=advance)
    return changes
