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
    """Return an ASGI application that serves the searcher's tools over MCP.

    Run it with uvicorn or gunicorn. It has MCP at `/mcp`, and a health check at `/health`.

    Args:
        searcher: The searcher to serve, or a function that makes it. The function is called in
            the background in each worker, once that has started. It is called again after a
            failure, and when the index has been replaced.
        **options: The server's options `tokens`, `history`, `expiry`, `rate`, `origins`,
            `citations` and `deep_research`, which `ServerOptions` describes, and the tools'
            options, which `ToolOptions` describes. Here `find` is on by default, unless the
            interface is "paper" or `searcher` is a searcher with no `Index`.

    Raises:
        InputError: If an option has a value that cannot be used, such as too short a token.
    """
    return app_of(Service(searcher, **options))


def app_of(service: Service) -> ASGIApp:
    """Return the service as an ASGI application, behind the checks of who may call.

    `/health` is open to anyone. Loading starts when the application does.
    """
    needs_token = service.clients.needs_token
    # Without tokens, the SDK's check of the Host header keeps web pages from calling us.
    unchecked = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    inner = service.streamable_http_app(
        json_response=True,
        stateless_http=True,
        max_request_body_size=MAX_REQUEST_BYTES,
        transport_security=unchecked if needs_token else None,
    )
    origins = {origin.lower().rstrip("/") for origin in service.origins}

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            service.start_loading()
            return await inner(scope, receive, send)
        answer: ASGIApp
        if scope["path"] == "/health":
            answer = await _health(service)
        else:
            answer = _refusal(scope, service, origins) or inner
        headers = [header for header in scope["headers"] if header[0] != b"origin"]
        # Many clients do not follow the redirect that a final slash would get.
        path = scope["path"].rstrip("/") or "/"
        return await answer({**scope, "path": path, "headers": headers}, receive, send)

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


async def _health(service: Service) -> JSONResponse:
    """Return the response to a health check, with the status 200 or 503."""
    try:
        await service.check_health()
    except IterError:
        return JSONResponse({"status": "failing"}, 503)
    return JSONResponse({"status": "ok"})


def _refusal(scope: Scope, service: Service, origins: set[str]) -> JSONResponse | None:
    """Return the response that refuses a request for its origin, token, address or size, if any."""
    headers = Headers(scope=scope)
    origin = headers.get("origin", "").lower()
    host = re.sub(r"^https?://\[?|\]?(:\d+)?$", "", origin)
    if origin and origin not in origins and not is_loopback(host):
        return JSONResponse({"error": "This Origin may not call. See --allow-origin."}, 403)
    if service.clients.of(headers) is None:
        refusal = {"error": "Send a known token as 'Authorization: Bearer TOKEN'."}
        return JSONResponse(refusal, 401, {"WWW-Authenticate": "Bearer"})
    caller = scope["client"][0] if scope.get("client") else "localhost"
    if not service.clients.needs_token and not is_loopback(caller):
        return JSONResponse({"error": "Without tokens, only this machine is served."}, 403)
    if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        message = f"The request is over the limit of {MAX_REQUEST_BYTES:,} bytes. Shorten it."
        error = {"code": types.INVALID_REQUEST, "message": message}
        return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 413)
    return None


def is_loopback(host: str) -> bool:
    """Return whether the host is "localhost" or a loopback IP address. No name is resolved."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
