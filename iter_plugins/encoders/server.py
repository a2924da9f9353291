"""Where a remote encoder is."""

from __future__ import annotations

from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class EmbeddingServer:
    """A model on an OpenAI-compatible server such as vLLM, TEI or OpenAI's own.

    Args:
        model: The name that the server knows. A known model gets its built-in profile.
        base_url: By default the `openai` client's: `OPENAI_BASE_URL`, or OpenAI.
        api_key: Never stored. `OPENAI_API_KEY` is sent to the client's default address only.
        batch_size: The most texts in a request. TEI's default limit is 32.
        max_tokens: The server's limit for one text, if it is below the model's.
        tokenizer: A hub id or folder, to cut texts exactly. Without it, tokens are estimated.
        timeout: Seconds to wait for each request.
    """

    model: str
    base_url: str | None = None
    _: KW_ONLY
    api_key: str | None = field(default=None, repr=False)
    batch_size: int | None = None
    max_tokens: int | None = None
    tokenizer: str | None = None
    timeout: float = 30

    def without_key(self) -> dict[str, Any]:
        return asdict(self) | {"api_key": None}
