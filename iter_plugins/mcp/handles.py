"""Runs behind handles. Any worker can take the next call, as all history is in a shared store."""

from __future__ import annotations

import hashlib
import logging
import re
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from iter_plugins.core.errors import StorageError
from iter_plugins.core.limits import MAX_CALLS_A_HANDLE, MAX_OPEN_HANDLES
from iter_plugins.history.context import CallContext
from iter_plugins.history.conversation import Conversation
from iter_plugins.history.records import Json
from iter_plugins.history.run import RunCache
from iter_plugins.history.stores import SavedRuns
from iter_plugins.mcp.clients import Client
from iter_plugins.session import Session, read_dump
from iter_plugins.system.blocking import off_loop
from iter_plugins.tools.base import ToolResult

Action = Callable[[CallContext], Awaitable[ToolResult]]
_CACHES_KEPT = 256
_START = "To have repeats left out, pass the main question as `question`."


@dataclass
class Handles:
    store: SavedRuns
    _caches: OrderedDict[str, RunCache] = field(default_factory=OrderedDict)

    async def call(
        self, client: Client, handle: str, question: str, reasoning: str, action: Action
    ) -> tuple[ToolResult, str]:
        """The result, and a note on the handle if the model needs one."""
        try:
            cause, earlier = "No handle was given", None
            if handle:
                cause = "The handle is unknown, expired or used up"
                earlier = await self._followed_up(client, handle, question)
                if not earlier and (result := await self._go_on(client, handle, reasoning, action)):
                    return result, ""
            if (
                question.strip()
                and await off_loop(False, self.store.count, client.name) < MAX_OPEN_HANDLES
            ):
                new = secrets.token_urlsafe(16)
                session = client.searcher.session(question, conversation=earlier)
                result = await self._step(client, new, session, None, reasoning, action)
                assert result is not None
                opening = f"{cause}, so the history starts anew. " * bool(handle and not earlier)
                return (
                    result,
                    f"{opening}Pass this to every later call for this question. handle: {new}",
                )
            advice = "Too many handles are open." if question.strip() else _START
        except StorageError as error:
            logging.getLogger("iter_plugins").error("%s", error)
            cause, advice = "The server cannot reach its history", "Keep passing the handle."
        return await action(CallContext()), f"{cause}, so this call had no history. {advice}"

    async def _followed_up(self, client: Client, handle: str, question: str) -> Conversation | None:
        """The turns so far, if the question is new. What was read stands in for the answer."""
        if not (
            question.strip()
            and (state := await off_loop(False, self.store.get, _key(client, handle)))
        ):
            return None
        run, _ = read_dump(state)
        if re.findall(r"\w+", question.lower()[:200]) == re.findall(
            r"\w+", run.question.lower()[:200]
        ):
            return None
        read = [visit.text for visit in run.visits[-1:]] + [
            one.text for s in run.searches for one in s.snippets[:1]
        ]
        said = {"user": run.question, "assistant": run.answer or " ".join(read)}
        return [
            *run.conversation,
            *({"role": role, "content": text} for role, text in said.items()),
        ]

    async def _go_on(
        self, client: Client, handle: str, reasoning: str, action: Action
    ) -> ToolResult | None:
        """If a parallel call changes the run first, this one is made again after it."""
        while state := await off_loop(False, self.store.get, _key(client, handle)):
            session = client.searcher.resume(state)
            if len(session.next_call().run.turns) >= MAX_CALLS_A_HANDLE:
                return None
            if result := await self._step(client, handle, session, state, reasoning, action):
                return result
        return None

    async def _step(
        self,
        client: Client,
        handle: str,
        session: Session,
        state: str | None,
        reasoning: str,
        action: Action,
    ) -> ToolResult | None:
        key, context, events = _key(client, handle), session.next_call(reasoning), list[Json]()
        run, log = context.run, context.run.on_event
        run.cache = self._caches[key] = self._caches.pop(key, {})
        if len(self._caches) > _CACHES_KEPT:
            self._caches.popitem(last=False)
        run.on_event = events.append if log else None  # only the call that counts is logged
        result = await action(context)
        if not await off_loop(False, self.store.swap, key, client.name, state, session.dump()):
            return None
        if log:
            for event in events:
                log(event)
        return result


def _key(client: Client, handle: str) -> str:
    """Another token's handle, or another index's, is simply unknown."""
    parts = f"{client.name} {client.searcher.pipeline.source.name} {handle.strip()}"
    return hashlib.sha256(parts.encode(errors="replace")).hexdigest()
