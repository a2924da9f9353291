"""Runs behind handles. Any worker can take the next call, as all history is in a shared store."""

from __future__ import annotations

import asyncio
import hashlib
import re
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from iter_plugins.core.errors import StorageError
from iter_plugins.core.limits import MAX_CALLS_A_HANDLE, MAX_OPEN_HANDLES
from iter_plugins.history.context import CallContext
from iter_plugins.history.conversation import Conversation
from iter_plugins.history.records import Json
from iter_plugins.history.run import Run
from iter_plugins.history.stores import GuardedRuns
from iter_plugins.searcher import Searcher
from iter_plugins.session import Session
from iter_plugins.tools.base import ToolResult

_SESSIONS_KEPT = 256
_START = "To have repeats left out, pass the main question as `question`."
_OUT_OF_REACH = "The server cannot reach its history, so this call {}. Keep passing the handle."


@dataclass(frozen=True)
class HandleCall:
    owner: str
    searcher: Searcher
    handle: str
    question: str
    reasoning: str
    action: Callable[[CallContext], Awaitable[ToolResult]]

    def key(self, handle: str) -> str:
        """Another token's handle, or another index's, is simply unknown."""
        parts = f"{self.owner} {self.searcher.pipeline.source.name} {handle}"
        return hashlib.sha256(parts.encode(errors="replace")).hexdigest()


@dataclass
class Handles:
    store: GuardedRuns
    _sessions: OrderedDict[str, tuple[Searcher, str, Session]] = field(default_factory=OrderedDict)
    """With the state that each was saved as, to spare reading that again."""
    _turns: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    async def call(self, call: HandleCall) -> tuple[ToolResult, str]:
        """The result, and a note on the handle if the model needs one."""
        cause, earlier = "No handle was given", None
        try:
            if call.handle:
                # Calls on one handle take turns here, so only another worker's can force a retry.
                async with self._turns.setdefault(key := call.key(call.handle), asyncio.Lock()):
                    while (saved := await self._saved(call, key)) and not earlier:
                        run = saved[1].next_call().run
                        earlier = _followed_up(run, call.question)
                        if not earlier and len(run.turns) >= MAX_CALLS_A_HANDLE:
                            break
                        if not earlier and (done := await self._step(call, key, *saved)):
                            return done
                cause = "The handle is unknown, expired or used up"
            if call.question and await self.store.count(call.owner) < MAX_OPEN_HANDLES:
                return await self._start(call, earlier, f"{cause}, so the history starts anew. ")
            advice = "Too many handles are open." if call.question else _START
            note = f"{cause}, so this call had no history. {advice}"
        except StorageError:
            note = _OUT_OF_REACH.format("had no history")
        return await call.action(CallContext()), note

    async def _start(
        self, call: HandleCall, earlier: Conversation | None, loss: str
    ) -> tuple[ToolResult, str]:
        new, session = (
            secrets.token_urlsafe(16),
            call.searcher.session(call.question, conversation=earlier),
        )
        done = await self._step(call, call.key(new), None, session)
        assert done is not None
        opening = loss * bool(call.handle and not earlier)
        return done[0], done[
            1
        ] or f"{opening}Pass this to every later call for this question. handle: {new}"

    async def _saved(self, call: HandleCall, key: str) -> tuple[str, Session] | None:
        if not (state := await self.store.get(key)):
            return None
        kept = self._sessions.pop(key, None)
        is_same = kept and kept[:2] == (call.searcher, state)
        return state, kept[2] if kept and is_same else call.searcher.resume(state)

    async def _step(
        self, call: HandleCall, key: str, state: str | None, session: Session
    ) -> tuple[ToolResult, str] | None:
        """None if another worker has changed the run meanwhile."""
        context, events, note = session.next_call(call.reasoning), list[Json](), ""
        run, log = context.run, context.run.on_event
        run.on_event = events.append if log else None  # only the call that counts is logged
        result = await call.action(context)
        run.on_event = log
        try:
            if not await self.store.swap(key, call.owner, state, saved := session.dump()):
                return None
            self._sessions[key] = (call.searcher, saved, session)
        except StorageError:
            note = _OUT_OF_REACH.format("is not remembered")
        if len(self._sessions) > _SESSIONS_KEPT:
            self._sessions.popitem(last=False)
        if log:
            for event in events:
                log(event)
        return result, note


def _followed_up(run: Run, question: str) -> Conversation | None:
    """The turns so far, if the question is new. What was read stands in for an unknown answer."""
    asked, before = (re.findall(r"\w+", one[:1_000].lower()) for one in (question, run.question))
    if not question or asked == before:
        return None
    read = [visit.text for visit in run.visits[-1:]]
    read += [one.text for search in run.searches for one in search.snippets[:1]]
    said = {"user": run.question, "assistant": run.answer or " ".join(read)}
    return [*run.conversation, *({"role": role, "content": text} for role, text in said.items())]
