"""The one use of LangGraph's private API. test_checkpoints.py pins it.

After a resume no model call has been seen, and a user's tool has no public way to the messages.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any

from langchain_core.messages import BaseMessage


def message_lists(configurable: Mapping[str, Any]) -> list[list[BaseMessage]]:
    """Every list of messages in the running graph's state, whatever its key."""
    read: Any = configurable.get("__pregel_read")
    try:
        state = read(list(read.args[1]), False) if "checkpoint_ns" in configurable else {}
    except (AttributeError, IndexError, TypeError):
        _warn_once()
        return []
    return [
        value
        for value in state.values()
        if isinstance(value, list) and value and all(isinstance(m, BaseMessage) for m in value)
    ]


@cache
def _warn_once() -> None:
    warnings.warn(
        "This release of LangGraph does not show us a graph's state, so the first search after a "
        "resume has no history. Upgrade iter-plugins, or go back to an earlier LangGraph.",
        stacklevel=2,
    )
