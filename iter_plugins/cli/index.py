"""`iter-plugins index`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from iter_plugins.cli import options
from iter_plugins.cli.output import progress, say, say_json
from iter_plugins.core.passages import Passage
from iter_plugins.encoders.server import EmbeddingServer
from iter_plugins.index.files import read_passages
from iter_plugins.index.index import Index, open_or_create
from iter_plugins.index.writer import Changes


def index(
    sources: Annotated[list[Path], Argument(help="JSONL files.")],
    out: Annotated[Path, Option("--index", "--out", help="The index folder, new or existing.")],
    model: options.Model = "auto",
    base_url: Annotated[str | None, Option(help="A server that runs the model.")] = None,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Add files to an index. Only new and changed text is encoded."""
    encoder = EmbeddingServer(model, base_url) if base_url else model
    with open_or_create(out, encoder, device=device) as opened:
        changes = asdict(add_with_progress(opened, sources))
    if as_json:
        say_json({"index": str(out), "model": opened.model, "passages": len(opened), **changes})
    else:
        counts = ", ".join(f"{count:,} {name}" for name, count in changes.items())
        say(f"{out} holds {len(opened):,} passages: {counts}.")


def add_with_progress(index: Index, sources: Sequence[Path]) -> Changes:
    with progress("Indexing", sum(1 for _ in read_passages(sources))) as advance:

        def counted() -> Iterator[Passage]:
            for passage in read_passages(sources):
                yield passage
                advance()

        return index.add(counted())
