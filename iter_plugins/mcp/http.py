"""The server as an ASGI application: streamable HTTP at /mcp, and a health check at /health."""

from __future__ import annotations

import asyncio
import logging
from ipaddress import ip_address
from typing import Unpack

from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from iter_plugins.core.errors import IterError
from iter_plugins.core.limits import MAX_REQUEST_BYTES
from iter_plugins.mcp.server import ServerOptions, build_service
from iter_plugins.searcher import Searcher


def create_app(searcher: Searcher, **options: Unpack[ServerOptions]) -> ASGIApp:
    """An ASGI application for uvicorn or gunicorn. `ServerOptions` describes the options."""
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
