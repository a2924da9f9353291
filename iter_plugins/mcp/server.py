"""The tools on the official SDK, over stdio or HTTP.

The protocol has no sessions, so a handle names the run.
"""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from inspect import Parameter
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Unpack

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import CallToolResult, TextContent, ToolAnnotations
from pydantic import Field
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from iter_plugins.core.errors import IterError, check_count
from iter_plugins.core.filters import FilterSpec
from iter_plugins.core.limits import MAX_REQUEST_BYTES
from iter_plugins.encoders.loading import cache_folder
from iter_plugins.history.guessing import ERROR_PREFIX
from iter_plugins.history.stores import open_saved_runs
from iter_plugins.mcp.clients import Clients
from iter_plugins.mcp.handles import Handles
from iter_plugins.searcher import Searcher
from iter_plugins.tools.base import Tool
from iter_plugins.tools.toolset import ToolOptions, Toolset, disguised, parameters_of

_RUN_ARGUMENTS = {
    "question": "In the first search: the user's whole question. You get a handle.",
    "handle": "From the first search for this question.",
    "reasoning": "What you have learnt, and what is still missing.",
}
_HOW = " Give `question` in your first search, and the `handle` that it returns in later calls."
_READS_ONLY = ToolAnnotations(read_only_hint=True, open_world_hint=False)


class ServerOptions(ToolOptions, total=False):
    """The options of `create_app`, beside the tools'."""

    tokens: Mapping[str, FilterSpec] | None
    """Each bearer token with its fixed filter. Without any, only this machine is served."""
    history: str | os.PathLike[str] | None
    """A SQLite file or a redis:// URL. By default, a file in the user's cache."""
    expiry: int
    """Seconds for which a handle lives after its last use. Default 3600."""
    rate: int
    """Calls a minute for each token and worker. Default 1200."""


@dataclass(frozen=True)
class Service:
    server: MCPServer
    clients: Clients
    handles: Handles


def build_service(searcher: Searcher, **options: Unpack[ServerOptions]) -> Service:
    rest: dict[str, Any] = dict(options)
    check_count("expiry", expiry := rest.pop("expiry", 3600))
    check_count("rate", rate := rest.pop("rate", 1200))
    # A program of release 0.2 may have given its own tool that name.
    rest.setdefault(
        "find",
        searcher.index is not None
        and "find" not in rest.values()
        and rest.get("interface") != "paper",
    )
    clients = Clients(searcher, rest.pop("tokens", None), rate)
    place: str | Path = rest.pop("history", None) or cache_folder() / "history.sqlite"
    handles = Handles(open_saved_runs(place, expiry))
    server = MCPServer("iter-plugins", version=version("iter-plugins"), log_level="WARNING")

    def add(tool: Tool) -> None:
        async def answer(
            ctx: Context,
            question: str = "",
            handle: str = "",
            reasoning: str = "",
            **arguments: Any,
        ) -> CallToolResult:
            if (client := clients.of(ctx.headers)) is None or not client.may_call():
                return _error(f"The limit is {rate:,} calls a minute. Wait, and call again.")
            tools = Toolset(client.searcher.pipeline, **rest)
            action = partial(tools.run, tool, arguments=arguments, k=searcher.k, blocking=False)
            try:
                result, note = await handles.call(
                    client, handle, question, reasoning[-4000:], action
                )
            except IterError as error:
                return _error(str(error))
            return CallToolResult(
                content=[TextContent(text=text) for text in (result.text, note) if text],
                is_error=result.text.startswith(ERROR_PREFIX),
                _meta={"iter_plugins": dict(result.artifact)},
            )

        further = [
            Parameter(
                name,
                Parameter.KEYWORD_ONLY,
                default="",
                annotation=Annotated[str, Field(description=text)],
            )
            for name, text in _RUN_ARGUMENTS.items()
            if tool.query_argument or name == "handle"
        ]
        context = Parameter("ctx", Parameter.POSITIONAL_OR_KEYWORD, annotation=Context)
        function = disguised(
            answer, tool, [context, *parameters_of(tool), *further], CallToolResult
        )
        description = tool.description + _HOW * bool(tool.query_argument)
        server.add_tool(function, tool.name, None, description, _READS_ONLY)

    for tool in Toolset(searcher.pipeline, **rest):
        add(tool)
    return Service(server, clients, handles)


def _error(text: str) -> CallToolResult:
    return CallToolResult(content=[TextContent(text=ERROR_PREFIX + text)], is_error=True)


def create_app(searcher: Searcher, **options: Unpack[ServerOptions]) -> ASGIApp:
    """An ASGI application for uvicorn or gunicorn, with MCP at /mcp and a check at /health.

    `ServerOptions` describes the options.
    """
    service = build_service(searcher, **options)
    needs_token = service.clients.needs_token
    # Without tokens, the SDK's check of the Host header keeps web pages from calling us.
    unchecked = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    inner = service.server.streamable_http_app(
        json_response=True,
        stateless_http=True,
        max_request_body_size=MAX_REQUEST_BYTES,
        transport_security=unchecked if needs_token else None,
    )

    def health() -> JSONResponse:
        try:
            service.handles.store.get("health")
            searcher.pipeline.source.get("health")
        except IterError as error:
            logging.getLogger("iter_plugins").error("%s", error)
            return JSONResponse({"status": "failing"}, 503)
        return JSONResponse({"status": "ok"})

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        answer: ASGIApp = inner
        if scope["type"] == "lifespan":
            pass
        elif scope["path"] == "/health":
            answer = await asyncio.to_thread(health)
        elif service.clients.of(Headers(scope=scope)) is None:
            refusal = {"error": "Send a known token as 'Authorization: Bearer TOKEN'."}
            answer = JSONResponse(refusal, 401, {"WWW-Authenticate": "Bearer"})
        elif not needs_token and not is_loopback((scope.get("client") or ["localhost"])[0]):
            answer = JSONResponse({"error": "Without tokens, only this machine is served."}, 403)
        await answer(scope, receive, send)

    return app


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
