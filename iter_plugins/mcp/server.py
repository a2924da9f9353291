"""The tools on the official SDK. The protocol has no sessions, so a handle names the run."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from importlib.metadata import version
from typing import Any, Unpack

from mcp import types
from mcp.server.mcpserver import MCPServer

from iter_plugins.core.errors import IterError, StorageError, check_count
from iter_plugins.core.filters import FilterSpec
from iter_plugins.core.limits import MAX_REPLY_CHARS, MAX_REQUEST_BYTES
from iter_plugins.encoders.loading import cache_folder
from iter_plugins.history.context import CallContext
from iter_plugins.history.guessing import ERROR_PREFIX
from iter_plugins.history.stores import open_saved_runs
from iter_plugins.index.backend import Backend
from iter_plugins.mcp.clients import Clients
from iter_plugins.mcp.handles import HandleCall, Handles
from iter_plugins.searcher import Searcher
from iter_plugins.system.blocking import in_background
from iter_plugins.tools.arguments import is_blank
from iter_plugins.tools.base import Tool, ToolResult
from iter_plugins.tools.citations import CHECK_CITATIONS
from iter_plugins.tools.deep_research import DEEP_RESEARCH
from iter_plugins.tools.toolset import TOOLS, ToolOptions, Toolset, configured

_RUN_ARGUMENTS = {
    "question": "In the first search for it: the user's whole question. You get a handle.",
    "handle": "The latest that you got. With a new question, it marks that as a follow-up.",
    "reasoning": "What you have learnt, and what is still missing.",
}
_HOW = " Give `question` in your first search, and the `handle` that it returns in later calls."
_READS_ONLY = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
_HEAD_START, _LONGEST_WAIT = 0.3, 45
"""Loading holds Python's lock for long stretches, and most clients give a call 60 seconds."""
_logger = logging.getLogger("iter_plugins")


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
    origins: Sequence[str]
    """Web pages that may call, such as "https://app.example", beside this machine's."""
    citations: bool
    """True adds the tool `check_citations`."""
    deep_research: bool
    """True gives only `search` and `fetch`, as OpenAI's deep research needs. It has no history."""


class Service(MCPServer):
    """`searcher` may be a function that makes one. The tools are listed while that runs."""

    def __init__(
        self, searcher: Searcher | Callable[[], Searcher], **options: Unpack[ServerOptions]
    ) -> None:
        super().__init__("iter-plugins", version=version("iter-plugins"), log_level="WARNING")
        rest: dict[str, Any] = dict(options)
        check_count("expiry", expiry := rest.pop("expiry", 3600))
        check_count("rate", rate := rest.pop("rate", 1200))
        self.clients, self.origins = (
            Clients(rest.pop("tokens", None), rate),
            rest.pop("origins", ()),
        )
        self._rate = rate
        place = rest.pop("history", None) or cache_folder() / "history.sqlite"
        self._table: Sequence[Tool] = (*TOOLS, *[CHECK_CITATIONS] * rest.pop("citations", False))
        self._has_history = not rest.pop("deep_research", False)
        self._table = self._table if self._has_history else DEEP_RESEARCH
        has_index = callable(searcher) or searcher.index is not None
        rest.setdefault("find", has_index and rest.get("interface") != "paper")
        self._options, self._tools = rest, configured(self._table, rest)[0]
        self._make = searcher if callable(searcher) else None
        self._loading: Future[None] | None = None
        self._searchers: dict[str, Searcher] = {}
        self._made_from: Backend | None = None
        if not callable(searcher):
            self._adopt(searcher)
        self.handles = Handles(open_saved_runs(place, expiry))

    def start_loading(self) -> Future[None] | None:
        """Also after a failure, and when the index's folder has been replaced."""
        is_idle = self._loading is None or self._loading.done()
        if self._make and is_idle and (not self._searchers or self._is_replaced()):
            self._loading = in_background(self._load, self._make)
        return self._loading

    async def check_health(self) -> None:
        self.start_loading()
        if not self._searchers:
            raise StorageError("The index is not loaded yet.")
        await self.handles.store.get("health")
        await asyncio.to_thread(next(iter(self._searchers.values())).pipeline.source.get, "health")

    async def list_tools(self) -> list[types.Tool]:
        def listed(tool: Tool) -> types.Tool:
            schema = tool.arguments.model_json_schema()
            schema["properties"] |= {
                name: {"type": "string", "default": "", "description": text}
                for name, text in _RUN_ARGUMENTS.items()
                if self._has_history and (tool.query_argument or name == "handle")
            }
            description = tool.description + _HOW * bool(tool.query_argument)
            return types.Tool(
                name=tool.name,
                description=description,
                input_schema=schema,
                annotations=_READS_ONLY,
            )

        return list(map(listed, self._tools))

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Any = None
    ) -> types.CallToolResult:
        """In place of the SDK's, which decodes text that looks like JSON and refuses null."""
        try:
            result, note = await self._answer(name, arguments, context and context.headers)
        except IterError as error:
            result, note = ToolResult(f"{ERROR_PREFIX}{error}"), ""
        is_error = result.text.startswith(ERROR_PREFIX)
        # One block, as some clients show only the first.
        text = f"{result.text}\n\n{note}\n" if note else result.text
        return types.CallToolResult(
            content=[types.TextContent(text=text)],
            structured_content=None if self._has_history or is_error else json.loads(result.text),
            is_error=is_error,
            _meta={"iter_plugins": dict(result.artifact)},
        )

    async def _answer(
        self, name: str, arguments: dict[str, Any], headers: Mapping[str, str] | None
    ) -> tuple[ToolResult, str]:
        if (client := self.clients.of(headers)) is None or not client.may_call():
            raise IterError(f"The limit is {self._rate:,} calls a minute. Wait, and call again.")
        if (
            len(json.dumps(arguments, ensure_ascii=False).encode(errors="replace"))
            > MAX_REQUEST_BYTES
        ):
            raise IterError(
                f"The arguments are over the limit of {MAX_REQUEST_BYTES:,} bytes. Shorten them."
            )
        if (tool := next((one for one in self._tools if one.name == name), None)) is None:
            raise IterError(
                f"There is no tool {name[:80]!r}. Use {', '.join(one.name for one in self._tools)}."
            )
        searcher = await self._searcher_of(client.name)
        tools = Toolset(searcher.pipeline, self._table, **self._options)
        question, handle, reasoning = (
            "" if is_blank(value) else str(value).strip()
            for value in map(arguments.get, _RUN_ARGUMENTS)
        )

        async def action(context: CallContext) -> ToolResult:
            most = MAX_REPLY_CHARS if self._has_history else None  # JSON cannot be cut
            result = await tools.run(
                tool, context, arguments, searcher.k, blocking=False, most_characters=most
            )
            is_too_large = len(json.dumps(result.artifact)) > 2 * MAX_REPLY_CHARS
            return replace(result, artifact={}) if is_too_large else result

        if not self._has_history:
            return await action(CallContext()), ""
        question *= bool(tool.query_argument)
        return await self.handles.call(
            HandleCall(client.name, searcher, handle, question, reasoning[-4000:], action)
        )

    async def _searcher_of(self, client: str) -> Searcher:
        if (loading := self.start_loading()) and (not loading.done() or not self._searchers):
            await asyncio.wait([waiting := asyncio.wrap_future(loading)], timeout=_LONGEST_WAIT)
            problem = (
                waiting.exception() if waiting.done() else "It is still being prepared. Call again."
            )
            if not self._searchers:
                raise IterError(f"The knowledge base is not ready. {problem}")
        return self._searchers[client]

    def _load(self, make: Callable[[], Searcher]) -> None:
        time.sleep(_HEAD_START * (not self._searchers))
        try:
            self._adopt(searcher := make())
            if searcher.index is not None:  # so that the first call need not open its files
                next(iter(self._searchers.values())).search("ready")
        except Exception as error:
            _logger.error("%s", error)
            raise

    def _adopt(self, searcher: Searcher) -> None:
        Toolset(searcher.pipeline, self._table, **self._options)  # refuses find on another source
        self.clients.check(searcher.pipeline.access)
        self._made_from = searcher.pipeline.source.backend
        self._searchers = {
            client.name: searcher.with_filter(client.rule) for client in self.clients
        }

    def _is_replaced(self) -> bool:
        return self._made_from is not None and self._made_from.is_replaced()
