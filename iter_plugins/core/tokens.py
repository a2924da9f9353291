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

    def __init__(self, bytes_each: int = 4) -> None:
        self._bytes_each = bytes_each

    def count(self, text: str) -> int:
        return -(-len(text.encode()) // self._bytes_each)

    def head(self, text: str, limit: int) -> str:
        size = limit * self._bytes_each
        return text[:size].encode()[:size].decode(errors="ignore")
