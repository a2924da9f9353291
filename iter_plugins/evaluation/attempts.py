"""One agent's attempt at one question, whichever framework the agent is built with."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from iter_plugins.core.errors import InputError, IterError
from iter_plugins.history.records import Turn
from iter_plugins.searcher import runs_started


@dataclass
class Attempt:
    turns: list[Turn] = field(default_factory=list)
    answer: str | None = None
    tokens: int | None = None
    error: str | None = None

    def count_tokens(self, tokens: int | None) -> None:
        if tokens is not None:
            self.tokens = (self.tokens or 0) + tokens


def check_agent(name: str, agent: object) -> None:
    if not (callable(agent) or any(hasattr(agent, m) for m in ("research", "invoke", "run"))):
        raise InputError(
            f"{name!r} is a {type(agent).__name__}. Give a LangChain agent, a LlamaIndex agent, "
            "or a function from the question to the answer."
        )


def attempt(agent: Any, question: str, loop: asyncio.AbstractEventLoop) -> Attempt:
    """Our own errors would meet every question, so only the others count as a failed attempt."""
    result = Attempt()
    with runs_started() as runs:
        try:
            _ask(agent, question, result, loop)
        except IterError as error:
            if not isinstance(error, InputError):
                raise
            result.error = str(error)
        except Exception as error:
            result.error = f"{type(error).__name__}: {error}"
    result.turns = [turn for run in runs for turn in run.turns]
    return result


@contextmanager
def background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """One loop for all attempts, as async clients are bound to the first that they run in."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _ask(agent: Any, question: str, result: Attempt, loop: asyncio.AbstractEventLoop) -> None:
    if hasattr(agent, "research"):
        agent.research(question, result)
    elif hasattr(agent, "invoke"):
        messages = agent.invoke({"messages": [{"role": "user", "content": question}]})["messages"]
        for message in messages:
            usage = getattr(message, "usage_metadata", None) or {}
            result.count_tokens(usage.get("total_tokens"))
        result.answer = str(messages[-1].text)
    elif hasattr(agent, "run"):
        asyncio.run_coroutine_threadsafe(_ask_workflow(agent, question, result), loop).result()
    else:
        answer = agent(question)
        if inspect.iscoroutine(answer):
            answer = asyncio.run_coroutine_threadsafe(answer, loop).result()
        result.answer = None if answer is None else str(answer)


async def _ask_workflow(agent: Any, question: str, result: Attempt) -> None:
    running = agent.run(user_msg=question)
    async for event in running.stream_events():
        raw = getattr(event, "raw", None)
        if type(event).__name__ == "AgentOutput" and isinstance(raw, Mapping):
            result.count_tokens((raw.get("usage") or {}).get("total_tokens"))
    result.answer = str(await running)
