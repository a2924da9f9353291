"""Measuring text in tokens."""

from __future__ import annotations

from typing import Protocol


class Tokens(Protocol):
    def count(self, text: str) -> int:
        """How many tokens the encoder would read, its special tokens included."""

    def head(self, text: str, limit: int) -> str:
        """The start of the text, up to `limit` tokens."""


class EstimatedTokens:
    """For sources whose tokenizer we cannot see: four bytes of UTF-8 are about one token."""

    def count(self, text: str) -> int:
        return -(-len(text.encode()) // 4)

    def head(self, text: str, limit: int) -> str:
        return text[: limit * 4].encode()[: limit * 4].decode(errors="ignore")


def pages(text: str, tokens: Tokens, size: int) -> list[str]:
    """Cut text into pieces of `size` tokens that add up to the whole."""
    pieces, start = [], 0
    while start < len(text):
        window = text[start : start + size * 32]
        pieces.append(tokens.head(window, size) or window)
        start += len(pieces[-1])
    return pieces or [""]
