"""Finding the final answer in what a graph, chain or workflow returned."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_ANSWERING = [
    re.compile(name)
    for name in ("final", "answer", "report", "generation|response|output|result", "summary")
]
"""The patterns of keys that hold an answer, best first."""


def answer_among(values: Mapping[str, Any]) -> str | None:
    """Return the text whose key says best that it is the answer, or None if no key does."""
    texts = {
        str(key).lower(): value for key, value in values.items() if value and isinstance(value, str)
    }
    for name in _ANSWERING:
        for key, text in texts.items():
            if name.search(key):
                return text
    return None
