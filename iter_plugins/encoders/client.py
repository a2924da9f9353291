"""The `openai` client, for encoders, judges and agents."""

from __future__ import annotations

import os

import openai


def connect(base_url: str | None, api_key: str | None = None, retries: int = 4) -> openai.OpenAI:
    api_key = api_key or os.environ.get("OPENAI_API_KEY")
    return openai.OpenAI(base_url=base_url, api_key=api_key or "none", max_retries=retries)


def key_for_stored(base_url: str | None) -> str | None:
    """An address from a stored index is not the user's choice: it does not get their key."""
    default = os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1")
    return None if (base_url or default).rstrip("/") == default.rstrip("/") else "none"
