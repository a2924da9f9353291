"""`iter-plugins serve`."""

from __future__ import annotations

import atexit
import os
import re
import sys
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from iter_plugins.cli import options
from iter_plugins.cli.output import say, say_json
from iter_plugins.core.errors import InputError, needs_extra
from iter_plugins.core.limits import USUAL_K
from iter_plugins.index.engines import has_index, is_cluster
from iter_plugins.index.index import Index
from iter_plugins.index.opening import cached_index, follow
from iter_plugins.search.access import Access
from iter_plugins.searcher import Searcher
from iter_plugins.system.blocking import in_background
from iter_plugins.system.files import open_text

_INHERITED = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "XDG_CACHE_HOME",
    "SSL_CERT_FILE",
    "OPENSEARCH_CA_CERTS",
)


def serve(
    context: Context,
    index: Annotated[Path, Argument(help="An index, or a folder of files to index in your cache.")],
    print_config: Annotated[
        bool, Option("--print-config", help="For a client; do not serve.")
    ] = False,
    http: Annotated[bool, Option("--http", help="Streamable HTTP instead of stdio.")] = False,
    host: Annotated[str | None, Option(help="Default 127.0.0.1. Others need --tokens.")] = None,
    port: Annotated[int | None, Option(help="Default 8000.", min=0, max=65535)] = None,
    tokens: Annotated[Path | None, Option(help='A JSON file: {"TOKEN": FILTER, ...}.')] = None,
    allow_origin: Annotated[list[str] | None, Option(help="A web page that may call.")] = None,
    history: Annotated[str | None, Option(help="A SQLite file or a redis:// URL.")] = None,
    expiry: Annotated[int, Option(help="Seconds for which an unused handle lives.")] = 3600,
    rate: Annotated[int, Option(help="Calls a minute for each token.")] = 1200,
    k: options.ToolK = None,
    leads: Annotated[int | None, Option(help="Further documents listed by each query.")] = None,
    reply_tokens: options.ReplyTokens = None,
    find: options.Find = True,
    citations: Annotated[bool, Option("--citations", help="Add the tool check_citations.")] = False,
    deep_research: Annotated[
        bool, Option("--deep-research", help="OpenAI's search and fetch.")
    ] = False,
    code: options.Code = False,
    include: options.Include = None,
    exclude: options.Exclude = None,
    encoding: options.Encoding = None,
    ocr: options.Ocr = False,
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
    model: Annotated[
        str | None,
        Option(
            help="For a folder of files: its model, or none. For an index: a copy of its model."
        ),
    ] = None,
    threads: options.Threads = None,
) -> None:
    """Serve an index or a folder to any MCP client."""
    with needs_extra("mcp"):
        from iter_plugins.mcp.server import Service
        from iter_plugins.mcp.web import app_of, is_loopback

    http, host = http or host is not None or port is not None, host or "127.0.0.1"
    if tokens is None and not is_loopback(host):
        raise InputError(f"Anyone who reaches {host} could read the index. Give --tokens FILE.")
    if tokens and not http:
        raise InputError("Over stdio there are no tokens. Add --http, or use --filter.")
    settings: dict[str, Any] = {"history": history, "expiry": expiry, "rate": rate, "find": find}
    settings |= options.given(
        tokens=_read_tokens(tokens) if tokens else None,
        search_description=description,
        origins=allow_origin,
        citations=citations,
        deep_research=deep_research,
        leads=leads,
        reply_tokens=reply_tokens,
        metadata=options.fields_in(field),
    )
    rule, port = options.json_object("--filter", filter), 8000 if port is None else port
    is_plain = index.expanduser().is_dir() and not has_index(index)
    if not is_plain:
        Index.open(index).close()  # a wrong path is refused now
    if print_config:
        say_json(_configuration(context, index, f"http://{host}:{port}/mcp" if http else None))
        return

    def opened() -> Index:
        if not is_plain:
            served = Index.open(index, device=device, model=model, threads=threads)
            if served.model is not None and os.access(served.path, os.W_OK):
                served.encode_in_background()
            return served
        walking = {"code": code, "include": include, "exclude": exclude}
        walking |= options.given(encoding=encoding, ocr=ocr or None)
        chosen = options.model_named(model or "auto")
        served = cached_index(index, chosen, walking, device=device, threads=threads)
        stop = threading.Event()
        following = in_background(follow, served, index, walking, stop)
        atexit.register(_stop_following, stop, following)
        return served

    def make() -> Searcher:
        return Searcher(
            opened(),
            USUAL_K if k is None else k,
            filter=rule,
            require_filter=require_filter,
            log=log,
            **options.given(ranker=ranker, reranker=reranker),
        )

    service = Service(make, **settings)
    service.clients.check(Access.of(rule, require_filter))
    loading = service.start_loading()
    assert loading is not None
    if not http:
        service.run()
        return
    import uvicorn

    say(f"Serving {index} at http://{host}:{port}/mcp", stderr=True)
    server = uvicorn.Server(uvicorn.Config(app_of(service), host, port, log_level="warning"))

    def stop_if_failed(done: Future[None]) -> None:
        """Over stdio, the client shows the fault. Here a supervisor should see it."""
        server.should_exit |= done.exception() is not None

    loading.add_done_callback(stop_if_failed)
    server.run()
    if loading.done():
        loading.result()


def _stop_following(stop: threading.Event, following: Future[None]) -> None:
    """The watcher's native thread must not be running while Python shuts down."""
    stop.set()
    wait([following], timeout=1)


def _configuration(context: Context, folder: Path, url: str | None) -> dict[str, Any]:
    """A desktop client starts us in another folder, without this shell's PATH or variables."""
    location = str(folder if is_cluster(folder) else folder.expanduser().absolute())
    arguments = ["-P", "-m", "iter_plugins", "serve", location]
    for option in context.command.params:
        given = context.params.get(option.name or "")
        if option.name in ("index", "print_config") or given in (option.default, None, ()):
            continue
        if isinstance(given, bool):
            arguments.append((option.opts if given else option.secondary_opts)[0])
            continue
        for value in map(str, given if isinstance(given, list | tuple) else [given]):
            is_path = option.name in ("log", "history") and "://" not in value
            is_path |= option.name in ("model", "ranker", "reranker") and Path(value).exists()
            arguments += [
                option.opts[-1],
                str(Path(value).expanduser().absolute()) if is_path else value,
            ]
    server: dict[str, Any] = {"command": sys.executable, "args": arguments}
    if variables := {name: os.environ[name] for name in _INHERITED if name in os.environ}:
        server["env"] = variables
    if url:
        token = {"headers": {"Authorization": "Bearer TOKEN"}} if context.params["tokens"] else {}
        server = {"type": "http", "url": url, **token}
    return {
        "mcpServers": {
            re.sub(r"[^\w-]", "-", folder.resolve().name.partition("?")[0], flags=re.ASCII)
            or "kb": server
        }
    }


def _read_tokens(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        text = file.read()
    try:
        return options.json_object("--tokens", text)
    except InputError:  # its message would show the tokens
        raise InputError(
            f'{path} is not JSON of the form {{"TOKEN": {{"tenant": "a"}}}}. {{}} is no filter.'
        ) from None
