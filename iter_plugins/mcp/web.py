"""The server over HTTP: who may call, and the health check."""

from __future__ import annotations

import re
from collections.abc import Callable
from ipaddress import ip_address
from typing import Unpack

from mcp import types
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from iter_plugins.core.errors import IterError
from iter_plugins.core.limits import MAX_REQUEST_BYTES
from iter_plugins.mcp.server import ServerOptions, Service
from iter_plugins.searcher import Searcher


def create_app(
    searcher: Searcher | Callable[[], Searcher], **options: Unpack[ServerOptions]
) -> ASGIApp:
    """An ASGI application for uvicorn or gunicorn, with MCP at /mcp and a check at /health.

    A function that makes the searcher is called in each worker, once that has started.
    `ServerOptions` describes the options.
    """
    return app_of(Service(searcher, **options))


def app_of(service: Service) -> ASGIApp:
    needs_token = service.clients.needs_token
    # Without tokens, the SDK's check of the Host header keeps web pages from calling us.
    unchecked = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    inner = service.streamable_http_app(
        json_response=True,
        stateless_http=True,
        max_request_body_size=MAX_REQUEST_BYTES,
        transport_security=unchecked if needs_token else None,
    )
    origins = {one.lower().rstrip("/") for one in service.origins}

    async def health() -> JSONResponse:
        try:
            await service.check_health()
        except IterError:
            return JSONResponse({"status": "failing"}, 503)
        return JSONResponse({"status": "ok"})

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            service.start_loading()
            return await inner(scope, receive, send)
        answer: ASGIApp = inner
        headers = Headers(scope=scope)
        origin = headers.get("origin", "").lower()
        host = re.sub(r"^https?://\[?|\]?(:\d+)?$", "", origin)
        if scope["path"] == "/health":
            answer = await health()
        elif origin and origin not in origins and not is_loopback(host):
            answer = JSONResponse({"error": "This Origin may not call. See --allow-origin."}, 403)
        elif service.clients.of(headers) is None:
            refusal = {"error": "Send a known token as 'Authorization: Bearer TOKEN'."}
            answer = JSONResponse(refusal, 401, {"WWW-Authenticate": "Bearer"})
        elif not needs_token and not is_loopback((scope.get("client") or ["localhost"])[0]):
            answer = JSONResponse({"error": "Without tokens, only this machine is served."}, 403)
        elif int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            message = f"The request is over the limit of {MAX_REQUEST_BYTES:,} bytes. Shorten it."
            error = {"code": types.INVALID_REQUEST, "message": message}
            answer = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 413)
        checked = [header for header in scope["headers"] if header[0] != b"origin"]
        # Many clients do not follow the redirect that a final slash would get.
        return await answer(
            {**scope, "path": scope["path"].rstrip("/") or "/", "headers": checked}, receive, send
        )

    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=sorted(origins),
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["WWW-Authenticate"],
        allow_private_network=True,
    )


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
