"""`iter-plugins serve`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from iter_plugins.cli import options
from iter_plugins.cli.output import say
from iter_plugins.core.errors import InputError, needs_extra
from iter_plugins.core.limits import USUAL_K
from iter_plugins.index.index import Index
from iter_plugins.searcher import Searcher
from iter_plugins.system.files import open_text


def serve(
    index: Annotated[Path, Argument(help="The index folder.")],
    http: Annotated[bool, Option("--http", help="Streamable HTTP instead of stdio.")] = False,
    host: Annotated[str | None, Option(help="Default 127.0.0.1. Others need --tokens.")] = None,
    port: Annotated[int | None, Option(help="Default 8000.", min=0, max=65535)] = None,
    tokens: Annotated[Path | None, Option(help='A JSON file: {"TOKEN": FILTER, ...}.')] = None,
    history: Annotated[str | None, Option(help="A SQLite file or a redis:// URL.")] = None,
    expiry: Annotated[int, Option(help="Seconds for which an unused handle lives.")] = 3600,
    rate: Annotated[int, Option(help="Calls a minute for each token.")] = 1200,
    k: options.ToolK = None,
    leads: Annotated[int | None, Option(help="Further documents listed by each query.")] = None,
    reply_tokens: options.ReplyTokens = None,
    find: options.Find = True,
    field: options.Fields = None,
    description: Annotated[str | None, Option(help="Tells the model what the index holds.")] = None,
    filter: Annotated[str, Option(help="As JSON, for every client.")] = "{}",
    require_filter: Annotated[
        list[str] | None, Option(help="A field that every token's filter must restrict.")
    ] = None,
    log: Annotated[Path | None, Option(help="Append runs to this log, for learn.")] = None,
    ranker: options.Ranker = None,
    reranker: options.Reranker = None,
    device: options.Device = None,
    model: options.ModelFolder = None,
    threads: options.Threads = None,
) -> None:
    """Serve an index to any MCP client."""
    with needs_extra("mcp"):
        import uvicorn

        from iter_plugins.mcp.server import build_service, create_app, is_loopback

    http, host = http or host is not None or port is not None, host or "127.0.0.1"
    if tokens is None and not is_loopback(host):
        raise InputError(f"Anyone who reaches {host} could read the index. Give --tokens FILE.")
    if tokens and not http:
        raise InputError("Over stdio there are no tokens. Add --http, or use --filter.")
    settings: dict[str, Any] = {"history": history, "expiry": expiry, "rate": rate, "find": find}
    settings |= options.given(
        tokens=_read_tokens(tokens) if tokens else None,
        search_description=description,
        leads=leads,
        reply_tokens=reply_tokens,
        metadata=options.fields_in(field),
    )
    searcher = Searcher(
        Index.open(index, device=device, model=model, threads=threads),
        USUAL_K if k is None else k,
        filter=options.json_object("--filter", filter),
        require_filter=require_filter,
        log=log,
        **options.given(ranker=ranker, reranker=reranker),
    )
    if not http:
        build_service(searcher, **settings).server.run()
        return
    app, port = create_app(searcher, **settings), 8000 if port is None else port
    say(f"Serving {index} at http://{host}:{port}/mcp", stderr=True)
    uvicorn.run(app, host=host, port=port, log_level="warning")


def _read_tokens(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        text = file.read()
    try:
        return options.json_object("--tokens", text)
    except InputError:  # its message would show the tokens
        raise InputError(
            f'{path} is not JSON of the form {{"TOKEN": {{"tenant": "a"}}}}. {{}} is no filter.'
        ) from None
