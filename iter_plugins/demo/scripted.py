"""A chat model that follows a script, so that real agent loops run without a key."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Self

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from iter_plugins.evaluation.questions import RecordedRun


class ScriptedChatModel(BaseChatModel):
    """Makes the recorded searches of whichever run it is asked about, then gives its answer."""

    runs: Mapping[str, RecordedRun]
    """By the text of the user's message."""
    tool_name: str = "search"

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Self:
        """Return this model unchanged: the script calls `tool_name`, whatever is offered."""
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        """Return the next recorded search for the last user message, or else the run's answer."""
        asked = max(n for n, message in enumerate(messages) if isinstance(message, HumanMessage))
        run = self.runs[messages[asked].text]
        done = sum(isinstance(message, AIMessage) for message in messages[asked:])
        if done >= len(run.searches):
            reply = AIMessage(run.answer)
        else:
            step = run.searches[done]
            call = {"name": self.tool_name, "args": {"query": step.query}, "id": uuid.uuid4().hex}
            reply = AIMessage(step.reasoning or "", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])
