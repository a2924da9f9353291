"""The `openai` client, for encoders, judges and agents."""

from __future__ import annotations

import os

import openai


def connect(base_url: str | None, api_key: str | None = None, retries: int = 4) -> openai.OpenAI:
    """An address may come from a stored index, so the environment's key goes only to its own."""
    default = os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1")
    if api_key is None and (base_url or default).rstrip("/") == default.rstrip("/"):
        api_key = os.environ.get("OPENAI_API_KEY")
    return openai.OpenAI(base_url=base_url, api_key=api_key or "none", max_retries=retries)
