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
_HEAD_START = 0.3
"""The seconds before the first loading starts, as that holds Python's lock for long stretches."""
_LONGEST_WAIT = 45
"""The seconds for which a call waits for loading. Most clients give a call 60."""
_REASONING_CHARACTERS = 4_000
"""How much of the end of a call's `reasoning` is kept."""
_logger = logging.getLogger("iter_plugins")


class ServerOptions(ToolOptions, total=False):
    """The keyword options of `create_app`, beside those of the tools. Each may be left out."""

    tokens: Mapping[str, FilterSpec] | None
    """The bearer tokens that may call, each with the filter for all its calls, or None for none.

    A token has at least 16 ASCII characters and no spaces. Without this option, only this machine
    is served.
    """
    history: str | os.PathLike[str] | None
    """Where the runs behind handles are kept: a SQLite file or a redis:// URL.

    By default, it is a file in the user's cache. All workers must have the same.
    """
    expiry: int
    """The seconds for which a handle lives after its last use. The default is 3600."""
    rate: int
    """The most calls a minute for each token, counted in each worker. The default is 1200."""
    origins: Sequence[str]
    """The origins of web pages that may call beside this machine's, as in "https://app.example"."""
    citations: bool
    """True adds the tool `check_citations`, with which a model checks its answer."""
    deep_research: bool
    """True serves only `search` and `fetch`, with no history, as OpenAI's deep research needs."""


class Service(MCPServer):
    """The MCP server for one searcher.

    `searcher` may be a function that makes one. The tools are listed while that runs.
    """

    def __init__(
        self, searcher: Searcher | Callable[[], Searcher], **options: Unpack[ServerOptions]
    ) -> None:
        """Check the options and open the store of histories, by default in the user's cache.

        A function that makes the searcher is not called until `start_loading`.
        """
        super().__init__("iter-plugins", version=version("iter-plugins"), log_level="WARNING")
        rest: dict[str, Any] = dict(options)
        expiry = rest.pop("expiry", 3600)
        check_count("expiry", expiry)
        self._rate = rest.pop("rate", 1200)
        check_count("rate", self._rate)
        self.clients = Clients(rest.pop("tokens", None), self._rate)
        self.origins = rest.pop("origins", ())
        place = rest.pop("history", None) or cache_folder() / "history.sqlite"
        self._table: Sequence[Tool] = TOOLS
        if rest.pop("citations", False):
            self._table = (*TOOLS, CHECK_CITATIONS)
        self._has_history = not rest.pop("deep_research", False)
        if not self._has_history:
            self._table = DEEP_RESEARCH
        has_index = callable(searcher) or searcher.index is not None
        rest.setdefault("find", has_index and rest.get("interface") != "paper")
        self._options = rest
        self._tools, _ = configured(self._table, rest)
        self._make = searcher if callable(searcher) else None
        self._loading: Future[None] | None = None
        self._searchers: dict[str, Searcher] = {}
        self._made_from: Backend | None = None
        if not callable(searcher):
            self._adopt(searcher)
        self.handles = Handles(open_saved_runs(place, expiry))

    def start_loading(self) -> Future[None] | None:
        """Start making the searcher in the background if due, and return the last attempt.

        It is due at first, after a failure, and when the index's folder has been replaced. The
        result is None if the service was given a finished searcher.
        """
        is_idle = self._loading is None or self._loading.done()
        if self._make and is_idle and (not self._searchers or self._is_replaced()):
            self._loading = in_background(self._load, self._make)
        return self._loading

    async def check_health(self) -> None:
        """Raise an `IterError` unless the index is loaded, and it and the history can be read.

        It also starts loading if that is due, without waiting for it.
        """
        self.start_loading()
        if not self._searchers:
            raise StorageError("The index is not loaded yet.")
        await self.handles.store.get("health")
        await asyncio.to_thread(self._any_searcher().pipeline.source.get, "health")

    async def list_tools(self) -> list[types.Tool]:
        """Return the tools, with the arguments that name a run added if history is kept."""

        def listed(tool: Tool) -> types.Tool:
            schema = tool.arguments.model_json_schema()
            schema["properties"] |= {
                name: {"type": "string", "default": "", "description": text}
                for name, text in _RUN_ARGUMENTS.items()
                if self._has_history and (tool.query_argument or name == "handle")
            }
            description = tool.description + _HOW if tool.query_argument else tool.description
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
        """Answer a call, in place of the SDK, which decodes JSON-like text and refuses null.

        An `IterError` is not raised, but becomes a result that is marked as an error.
        """
        try:
            result, note = await self._answer(name, arguments, context and context.headers)
        except IterError as error:
            result = ToolResult(f"{ERROR_PREFIX}{error}")
            note = ""
        is_error = result.text.startswith(ERROR_PREFIX)
        # One block, as some clients show only the first.
        text = f"{result.text}\n\n{note}\n" if note else result.text
        return types.CallToolResult(
            content=[types.TextContent(text=text)],
            structured_content=None if self._has_history or is_error else json.loads(result.text),
            is_error=is_error,
            _meta={"iter_plugins": _for_clients(result.artifact)},
        )

    async def _answer(
        self, name: str, arguments: dict[str, Any], headers: Mapping[str, str] | None
    ) -> tuple[ToolResult, str]:
        """Check a call against the limits, run it, and return its result and any note.

        Raises `IterError` if it is refused. An unknown token gets the rate limit's message.
        """
        client = self.clients.of(headers)
        if client is None or not client.may_call():
            raise IterError(f"The limit is {self._rate:,} calls a minute. Wait, and call again.")
        size = len(json.dumps(arguments, ensure_ascii=False).encode(errors="replace"))
        if size > MAX_REQUEST_BYTES:
            raise IterError(
                f"The arguments are over the limit of {MAX_REQUEST_BYTES:,} bytes. Shorten them."
            )
        tool = self._tool_named(name)
        searcher = await self._searcher_of(client.name)
        tools = Toolset(searcher.pipeline, self._table, **self._options)

        async def action(context: CallContext) -> ToolResult:
            most = MAX_REPLY_CHARS if self._has_history else None  # JSON cannot be cut
            result = await tools.run(
                tool, context, arguments, searcher.k, blocking=False, most_characters=most
            )
            is_too_large = len(json.dumps(result.artifact)) > 2 * MAX_REPLY_CHARS
            return replace(result, artifact={}) if is_too_large else result

        if not self._has_history:
            return await action(CallContext()), ""
        question = _text_argument(arguments, "question") if tool.query_argument else ""
        handle = _text_argument(arguments, "handle")
        reasoning = _text_argument(arguments, "reasoning")[-_REASONING_CHARACTERS:]
        return await self.handles.call(
            HandleCall(client.name, searcher, handle, question, reasoning, action)
        )

    def _tool_named(self, name: str) -> Tool:
        for tool in self._tools:
            if tool.name == name:
                return tool
        names = ", ".join(tool.name for tool in self._tools)
        raise IterError(f"There is no tool {name[:80]!r}. Use {names}.")

    def _any_searcher(self) -> Searcher:
        return next(iter(self._searchers.values()))

    async def _searcher_of(self, client: str) -> Searcher:
        """Return the searcher with this client's filter, waiting a while if it is being made.

        Loading is started if due. Raises `IterError` if there is still no searcher after the wait.
        """
        loading = self.start_loading()
        if loading and (not loading.done() or not self._searchers):
            waiting = asyncio.wrap_future(loading)
            await asyncio.wait([waiting], timeout=_LONGEST_WAIT)
            problem = (
                waiting.exception() if waiting.done() else "It is still being prepared. Call again."
            )
            if not self._searchers:
                raise IterError(f"The knowledge base is not ready. {problem}")
        return self._searchers[client]

    def _load(self, make: Callable[[], Searcher]) -> None:
        """Make the searcher and start serving it. A failure is logged and raised."""
        if not self._searchers:
            time.sleep(_HEAD_START)
        try:
            searcher = make()
            self._adopt(searcher)
            if searcher.index is not None:  # so that the first call need not open its files
                self._any_searcher().search("ready")
        except Exception as error:
            _logger.error("%s", error)
            raise

    def _adopt(self, searcher: Searcher) -> None:
        """Check the searcher against the options and tokens, and serve it from now on."""
        Toolset(searcher.pipeline, self._table, **self._options)  # refuses find on another source
        self.clients.check(searcher.pipeline.access)
        self._made_from = searcher.pipeline.source.backend
        self._searchers = {
            client.name: searcher.with_filter(client.rule) for client in self.clients
        }

    def _is_replaced(self) -> bool:
        """Return whether another index has taken the place of the one that is served."""
        return self._made_from is not None and self._made_from.is_replaced()


def _text_argument(arguments: Mapping[str, Any], name: str) -> str:
    """Return an argument as stripped text, which is empty if it is missing or blank."""
    value = arguments.get(name)
    return "" if is_blank(value) else str(value).strip()


def _for_clients(artifact: Mapping[str, Any]) -> dict[str, Any]:
    """Return the artifact without the hits' metadata, of which a client may see only some."""
    if "hits" not in artifact:
        return dict(artifact)
    hits = [{key: hit[key] for key in hit if key != "metadata"} for hit in artifact["hits"]]
    return {**artifact, "hits": hits}
