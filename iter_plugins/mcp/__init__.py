"""The tools as an MCP server."""

from iter_plugins.core.errors import needs_extra

with needs_extra("mcp"):
    from iter_plugins.mcp.web import create_app

__all__ = ["create_app"]
