"""`iter-plugins serve`."""

from __future__ import annotations

import atexit
import os
import re
import sys
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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

if TYPE_CHECKING:
    from iter_plugins.mcp.server import Service

_INHERITED = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "XDG_CACHE_HOME",
    "SSL_CERT_FILE",
    "OPENSEARCH_CA_CERTS",
)
"""The environment variables that `--print-config` passes on to the server, if they are set."""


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
        from iter_plugins.mcp.web import is_loopback

    http = http or host is not None or port is not None
    host = host or "127.0.0.1"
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
    rule = options.json_object("--filter", filter)
    port = 8000 if port is None else port
    is_folder_of_files = index.expanduser().is_dir() and not has_index(index)
    if not is_folder_of_files:
        Index.open(index).close()  # a wrong path is refused now
    if print_config:
        say_json(_configuration(context, index, _url_of(host, port) if http else None))
        return

    def opened() -> Index:
        if not is_folder_of_files:
            return _open_and_encode(index, model, device, threads)
        walking = {"code": code, "include": include, "exclude": exclude}
        walking |= options.given(encoding=encoding, ocr=ocr or None)
        return _index_and_follow(index, walking, model, device, threads)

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
    if http:
        _serve_http(service, loading, index, host, port)
    else:
        service.run()


def _open_and_encode(
    path: Path, model: str | None, device: str | None, threads: int | None
) -> Index:
    """Open an index and, if it is writable, start encoding the passages that lack vectors."""
    served = Index.open(path, device=device, model=model, threads=threads)
    if served.model is not None and os.access(served.path, os.W_OK):
        served.encode_in_background()
    return served


def _index_and_follow(
    folder: Path,
    walking: dict[str, Any],
    model: str | None,
    device: str | None,
    threads: int | None,
) -> Index:
    """Index a folder of files in the user's cache, and return that index.

    A thread keeps it up to date until exit.
    """
    chosen = options.model_named(model or "auto")
    served = cached_index(folder, chosen, walking, device=device, threads=threads)
    stop = threading.Event()
    following = in_background(follow, served, folder, walking, stop)
    atexit.register(_stop_following, stop, following)
    return served


def _serve_http(service: Service, loading: Future[None], index: Path, host: str, port: int) -> None:
    """Serve until stopped. If the index fails to load, stop and raise that error."""
    import uvicorn

    from iter_plugins.mcp.web import app_of

    say(f"Serving {index} at {_url_of(host, port)}", stderr=True)
    server = uvicorn.Server(uvicorn.Config(app_of(service), host, port, log_level="warning"))

    def stop_if_failed(done: Future[None]) -> None:
        # Over stdio, the client shows the fault. Here a supervisor should see it.
        if done.exception() is not None:
            server.should_exit = True

    loading.add_done_callback(stop_if_failed)
    server.run()
    if loading.done():
        loading.result()


def _url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}/mcp" if ":" in host else f"http://{host}:{port}/mcp"


def _stop_following(stop: threading.Event, following: Future[None]) -> None:
    """Stop the folder's watcher, whose native thread must not run while Python shuts down."""
    stop.set()
    wait([following], timeout=1)


def _configuration(context: Context, folder: Path, url: str | None) -> dict[str, Any]:
    """Return the JSON that tells an MCP client to start this server, or to reach it at `url`.

    A desktop client starts us in another folder, without this shell's PATH or variables.
    """
    location = str(folder if is_cluster(folder) else folder.expanduser().absolute())
    arguments = ["-P", "-m", "iter_plugins", "serve", location, *_given_options(context)]
    server: dict[str, Any]
    if url:
        server = {"type": "http", "url": url}
        if context.params["tokens"]:
            server["headers"] = {"Authorization": "Bearer TOKEN"}
    else:
        server = {"command": sys.executable, "args": arguments}
        variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        if variables:
            server["env"] = variables
    folder_name = folder.resolve().name.partition("?")[0]
    server_name = re.sub(r"[^\w-]", "-", folder_name, flags=re.ASCII) or "kb"
    return {"mcpServers": {server_name: server}}


def _given_options(context: Context) -> list[str]:
    """Return the options that differ from their defaults, as arguments with absolute paths."""
    arguments: list[str] = []
    for option in context.command.params:
        given = context.params.get(option.name or "")
        if option.name in ("index", "print_config") or given in (option.default, None, ()):
            continue
        if isinstance(given, bool):
            flags = option.opts if given else option.secondary_opts
            arguments.append(flags[0])
            continue
        values = given if isinstance(given, list | tuple) else [given]
        for value in map(str, values):
            if _is_path(option.name, value):
                value = str(Path(value).expanduser().absolute())
            arguments += [option.opts[-1], value]
    return arguments


def _is_path(option: str | None, value: str) -> bool:
    """Return whether the option's value is a local path, rather than a URL or a name."""
    if option in ("log", "history"):
        return "://" not in value
    return option in ("model", "ranker", "reranker") and Path(value).exists()


def _read_tokens(path: Path) -> dict[str, Any]:
    """Return each token's filter, from the JSON file of `--tokens`."""
    with open_text(path) as file:
        text = file.read()
    try:
        return options.json_object("--tokens", text)
    except InputError:  # its message would show the tokens
        raise InputError(
            f'{path} is not JSON of the form {{"TOKEN": {{"tenant": "a"}}}}. {{}} is no filter.'
        ) from None
