"""Runs behind handles. Any worker can take the next call, as all history is in a shared store."""

from __future__ import annotations

import asyncio
import hashlib
import re
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache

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
"""How many sessions a worker keeps in memory between their calls."""
_START = "To have repeats left out, pass the main question as `question`."
_OUT_OF_REACH = "The server cannot reach its history, so this call {}. Keep passing the handle."


@dataclass(frozen=True)
class HandleCall:
    """One call of a tool, with the arguments that say which run it belongs to."""

    owner: str
    """The name of the client that calls."""
    searcher: Searcher
    handle: str
    question: str
    reasoning: str
    action: Callable[[CallContext], Awaitable[ToolResult]]
    """Runs the tool. It runs again if another worker has changed the run meanwhile."""

    def key(self, handle: str) -> str:
        """Return the handle's key in the store, which differs for another token or index."""
        parts = f"{self.owner} {self.searcher.pipeline.source.name} {handle}"
        return hashlib.sha256(parts.encode(errors="replace")).hexdigest()


class _KeptSession(NamedTuple):
    searcher: Searcher
    state: str
    """What the session was saved as. While the store has the same, it need not be read again."""
    session: Session


@dataclass
class Handles:
    """Runs each call in the session that its handle names, and saves that session."""

    store: GuardedRuns
    _sessions: LRUCache[str, _KeptSession] = field(default_factory=lambda: LRUCache(_SESSIONS_KEPT))
    _locks: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    async def call(self, call: HandleCall) -> tuple[ToolResult, str]:
        """Run the call, and return its result with a note on the handle, which may be empty.

        A new question starts a session with a new handle. The call runs with no history if it has
        no usable handle and can start no session, or if the store is out of reach.
        """
        cause = "No handle was given"
        earlier: Conversation | None = None
        try:
            if call.handle:
                done, earlier = await self._continue(call)
                if done:
                    return done
                cause = "The handle is unknown, expired or used up"
            if call.question and await self.store.count(call.owner) < MAX_OPEN_HANDLES:
                return await self._start(call, earlier, cause)
            advice = "Too many handles are open." if call.question else _START
            note = f"{cause}, so this call had no history. {advice}"
        except StorageError:
            note = _OUT_OF_REACH.format("had no history")
        return await call.action(CallContext()), note

    async def _continue(
        self, call: HandleCall
    ) -> tuple[tuple[ToolResult, str] | None, Conversation | None]:
        """Run the call in its handle's session.

        Returns:
            The result with its note, or None if the handle is unknown or used up or the question
            is new. Second, for a new question, the conversation that it follows up.
        """
        key = call.key(call.handle)
        earlier = None
        # Calls on one handle take turns here, so only another worker's can force a retry.
        async with self._locks.setdefault(key, asyncio.Lock()):
            while (saved := await self._saved(call, key)) and not earlier:
                state, session = saved
                run = session.next_call().run
                earlier = _followed_up(run, call.question)
                if earlier:
                    continue
                if len(run.turns) >= MAX_CALLS_A_HANDLE:
                    break
                if done := await self._step(call, key, state, session):
                    return done, None
        return None, earlier

    async def _start(
        self, call: HandleCall, earlier: Conversation | None, cause: str
    ) -> tuple[ToolResult, str]:
        """Run the call in a new session, and return its result with a note that gives the handle.

        `cause` says why the call's own handle, if it had one, could not be used. If the session
        cannot be saved, the note says so instead.
        """
        handle = secrets.token_urlsafe(16)
        session = call.searcher.session(call.question, conversation=earlier)
        done = await self._step(call, call.key(handle), None, session)
        assert done is not None
        result, problem = done
        if problem:
            return result, problem
        note = f"Pass this to every later call for this question. handle: {handle}"
        if call.handle and not earlier:
            note = f"{cause}, so the history starts anew. {note}"
        return result, note

    async def _saved(self, call: HandleCall, key: str) -> tuple[str, Session] | None:
        """Return the state stored under the key and its session, or None if there is none.

        The session is taken out of this worker's cache, to which `_step` returns it.
        """
        state = await self.store.get(key)
        if not state:
            return None
        kept = self._sessions.pop(key, None)
        if kept and kept.searcher == call.searcher and kept.state == state:
            return state, kept.session
        return state, call.searcher.resume(state)

    async def _step(
        self, call: HandleCall, key: str, state: str | None, session: Session
    ) -> tuple[ToolResult, str] | None:
        """Run the call in the session, and save that in place of `state`.

        Returns:
            The result, with a note if it could not be saved. None if another worker has changed
            the run meanwhile.
        """
        context = session.next_call(call.reasoning)
        run = context.run
        log = run.on_event
        events: list[Json] = []
        run.on_event = events.append if log else None  # only the call that counts is logged
        result = await call.action(context)
        run.on_event = log
        note = ""
        try:
            new_state = session.dump()
            if not await self.store.swap(key, call.owner, state, new_state):
                return None
            self._sessions[key] = _KeptSession(call.searcher, new_state, session)
        except StorageError:
            note = _OUT_OF_REACH.format("is not remembered")
        if log:
            for event in events:
                log(event)
        return result, note


def _followed_up(run: Run, question: str) -> Conversation | None:
    """Return the conversation so far if a question is given and is not the run's, or else None.

    What was read stands in for an answer that is not known.
    """
    if not question or _words_of(question) == _words_of(run.question):
        return None
    read = [visit.text for visit in run.visits[-1:]]
    read += [search.snippets[0].text for search in run.searches if search.snippets]
    return [
        *run.conversation,
        {"role": "user", "content": run.question},
        {"role": "assistant", "content": run.answer or " ".join(read)},
    ]


def _words_of(question: str) -> list[str]:
    """Return the words at the start of a question in lower case, to compare it by."""
    return re.findall(r"\w+", question[:1_000].lower())
