"""The one use of LangGraph's private API. test_checkpoints.py pins it.

After a resume no model call has been seen, and a user's tool has no public way to the messages.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage


def message_lists(configurable: Mapping[str, Any]) -> list[list[BaseMessage]]:
    """Every list of messages in the running graph's state, whatever its key."""
    read = configurable.get("__pregel_read")
    try:
        state = read(list(read.args[1]), False) if read else {}
    except (AttributeError, IndexError, TypeError):  # LangGraph has changed: go without history
        return []
    return [
        value
        for value in state.values()
        if isinstance(value, list) and value and all(isinstance(m, BaseMessage) for m in value)
    ]
