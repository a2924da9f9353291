"""`iter-plugins index`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from iter_plugins.cli import options
from iter_plugins.cli.output import progress, say, say_json
from iter_plugins.encoders.base import EmbeddingServer
from iter_plugins.index.index import Index
from iter_plugins.index.opening import open_or_create
from iter_plugins.index.writer import Changes


def index(
    sources: Annotated[list[Path], Argument(help="Files and folders.")],
    out: Annotated[Path, Option("--index", "--out", help="The index folder, new or existing.")],
    model: options.Model = "auto",
    base_url: Annotated[str | None, Option(help="A server that runs the model.")] = None,
    id_field: Annotated[str | None, Option(help="Default: id, _id or docid.")] = None,
    text_field: Annotated[
        str | None, Option(help="Default: text, content(s), page_content.")
    ] = None,
    title_field: Annotated[str | None, Option(help="Default: title.")] = None,
    split: Annotated[bool | None, Option(help="Default: all but records with an id.")] = None,
    prune: Annotated[bool, Option("--prune", help="Drop what is gone from the sources.")] = False,
    vectors: Annotated[Path | None, Option(help="A .npy file with a row for each record.")] = None,
    structure: Annotated[
        str, Option(help="auto, exact, compressed or ivf, for a new index.")
    ] = "auto",
    metadata: Annotated[str, Option(help='JSON to add to every passage: {"team": "a"}.')] = "{}",
    on_error: Annotated[str, Option(help="raise, or skip bad files and records.")] = "raise",
    section_words: Annotated[int | None, Option(help="The most words in a section.")] = None,
    language: Annotated[str | None, Option(help="BM25's stemmer, for a new index.")] = None,
    device: options.Device = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Add files to an index. Only new and changed text is encoded."""
    encoder = EmbeddingServer(model, base_url) if base_url else model
    with open_or_create(
        out, encoder, device=device, structure=structure, language=language, threads=threads
    ) as opened:
        changes = asdict(
            add_with_progress(
                opened,
                sources,
                id_field=id_field,
                text_field=text_field,
                title_field=title_field,
                split=split,
                prune=prune,
                vectors=vectors,
                metadata=options.json_object("--metadata", metadata),
                on_error=on_error,
                section_words=section_words,
            )
        )
    if as_json:
        say_json({"index": str(out), "model": opened.model, "passages": len(opened), **changes})
    else:
        skipped = changes.pop("skipped")
        counts = ", ".join(f"{count:,} {name}" for name, count in changes.items())
        say(f"{out} holds {len(opened):,} passages: {counts}.")
        for one in skipped:
            path, cause = one["path"], one["cause"]
            say(f"Skipped {cause}" if cause.startswith(path) else f"Skipped {path}: {cause}")


def add_with_progress(index: Index, sources: Sequence[Path], **options: Any) -> Changes:
    with progress("Indexing") as advance:
        return index.add_files(*sources, **options, progress=advance)
