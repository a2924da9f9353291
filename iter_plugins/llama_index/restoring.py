"""What an agent had done before its `Context` was saved, read from that context's store."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from llama_index.core.base.llms.types import ChatMessage

from iter_plugins.core.blocking import run_blocking
from iter_plugins.history.reasoning import reasoning_in
from iter_plugins.history.transcript import Call, Reply


def restored(context: Any) -> tuple[str, list[Reply]]:
    """The question and the replies since. Hooks cannot wait, and the store in memory never does."""

    def stored(key: str) -> Any:
        return run_blocking(context.store.get(key, None))

    replies = _of_messages(stored("scratchpad") or []) or _of_steps(
        stored("current_reasoning") or []
    )
    return str(stored("user_msg_str") or ""), replies


def reasoning_of(message: ChatMessage, calls_tools: bool) -> str:
    blocks = [{**vars(block), "type": block.block_type} for block in message.blocks]
    return reasoning_in(blocks, message.additional_kwargs, calls_tools=calls_tools)


def _of_messages(messages: Sequence[ChatMessage]) -> list[Reply]:
    replies: list[Reply] = []
    for message in messages:
        if message.role == "assistant":
            blocks: list[Any] = [
                block for block in message.blocks if block.block_type == "tool_call"
            ]
            calls = [
                Call(b.tool_call_id or "", b.tool_name, _arguments(b.tool_kwargs)) for b in blocks
            ]
            reasoning = partial(reasoning_of, message, True)
            replies.append(Reply(str(len(replies) + 1), reasoning, calls, watched=False))
        elif message.role == "tool" and replies:
            answered = message.additional_kwargs.get("tool_call_id")
            for call in [c for c in replies[-1].calls if c.id == answered and c.output is None][:1]:
                call.output = message.content or ""
    return replies


def _of_steps(steps: Sequence[Any]) -> list[Reply]:
    """A ReAct agent's."""
    replies: list[Reply] = []
    for step in steps:
        if hasattr(step, "action"):
            call = Call("", step.action, step.action_input)
            replies.append(Reply(str(len(replies) + 1), step.thought.strip, [call], watched=False))
        elif hasattr(step, "observation") and replies and replies[-1].calls[0].output is None:
            replies[-1].calls[0].output = step.observation
    return replies


def _arguments(given: Any) -> dict[str, Any]:
    """Some models' arguments stay JSON text."""
    with suppress(ValueError):
        given = json.loads(given) if isinstance(given, str) else given
    return given if isinstance(given, dict) else {}
