"""A chat's messages in OpenAI's Responses API, where its newest models take tools and reasoning."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import openai

Message = dict[str, Any]
REASONING_ITEMS = "reasoning_items"
"""The field of an assistant's message that keeps its reasoning, which is sent back encrypted."""


def respond(
    client: openai.OpenAI, model: str, messages: Sequence[Message], body: Mapping[str, Any]
) -> tuple[Message, Mapping[str, int]]:
    """Send the messages, and return the reply and its usage in the Chat Completions format.

    The usage has only `total_tokens`. A response with the status "failed" raises.
    """
    items: Any = [item for message in messages for item in _items_of(message)]
    response = client.responses.create(
        model=model,
        input=items,
        store=False,
        include=["reasoning.encrypted_content"],
        extra_body=_fields_of(body),
    ).model_dump(warnings=False, exclude_none=True)
    if response.get("status") == "failed":
        raise openai.OpenAIError(f"The response failed: {response.get('error')}")
    output = response.get("output") or []
    reasoning = [item for item in output if item["type"] == "reasoning"]
    thoughts = [
        part["text"]
        for item in reasoning
        for part in item.get("content") or item.get("summary") or ()
    ]
    parts = [part for item in output if item["type"] == "message" for part in item["content"]]
    reply = {
        "content": "".join(part.get("text", "") for part in parts),
        "tool_calls": [
            {"id": item["call_id"], "function": item}
            for item in output
            if item["type"] == "function_call"
        ],
        "reasoning": "\n".join(thoughts) or None,
        REASONING_ITEMS: reasoning,
        "finish_reason": "length" if response.get("status") == "incomplete" else "stop",
    }
    return reply, {"total_tokens": response.get("usage", {}).get("total_tokens", 0)}


def _items_of(message: Message) -> Iterator[Message]:
    """Yield the Responses API's input items for one chat message."""
    if message["role"] == "tool":
        yield {
            "type": "function_call_output",
            "call_id": message["tool_call_id"],
            "output": message["content"],
        }
        return
    calls = message.get("tool_calls", ())
    if message["content"] or calls:  # reasoning is refused without what it led to
        yield from message.get(REASONING_ITEMS, ())
    if message["content"]:
        yield {"role": message["role"], "content": message["content"]}
    for call in calls:
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _fields_of(body: Mapping[str, Any]) -> dict[str, Any]:
    """Return a chat request's further fields under the Responses API's names."""
    fields = dict(body)
    if "tools" in fields:
        fields["tools"] = [
            {"type": "function", **tool["function"], "strict": False} for tool in fields["tools"]
        ]
    if "reasoning_effort" in fields:
        fields["reasoning"] = {
            "effort": fields.pop("reasoning_effort"),
            **fields.get("reasoning", {}),
        }
    for name in ("max_tokens", "max_completion_tokens"):
        if name in fields:
            fields["max_output_tokens"] = fields.pop(name)
    return fields
