"""The scripted chat model, for LlamaIndex."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, ToolCallBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM

from iter_plugins.evaluation.questions import RecordedRun


def scripted_llm(runs: Mapping[str, RecordedRun], argument: str = "query") -> Any:
    """Return an LLM that makes the recorded searches of the run it is asked about, then answers.

    `runs` is keyed by the user's message. `argument` names the search tool's query parameter.
    """

    def reply(messages: Sequence[ChatMessage], **_: Any) -> ChatMessage:
        asked = max(n for n, message in enumerate(messages) if message.role == "user")
        run = runs[messages[asked].content or ""]
        done = sum(message.role == "assistant" for message in messages[asked:])
        if done == len(run.searches):
            return ChatMessage(run.answer, role="assistant")
        step = run.searches[done]
        message = ChatMessage(step.reasoning or "", role="assistant")
        message.blocks.append(
            ToolCallBlock(
                tool_call_id=uuid.uuid4().hex,
                tool_name="search",
                tool_kwargs={argument: step.query},
            )
        )
        return message

    return MockFunctionCallingLLM(response_generator=reply, is_chat_model=True)
