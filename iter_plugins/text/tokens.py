"""Measuring text in tokens."""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import islice
from typing import Protocol


class Tokens(Protocol):
    """Counts and cuts text in the tokens of an encoder."""

    def count(self, text: str) -> int:
        """Return how many tokens the encoder would read, its special tokens included."""

    def head(self, text: str, limit: int) -> str:
        """Return the start of the text, up to `limit` tokens, not counting special tokens."""


class EstimatedTokens:
    """Takes four bytes of UTF-8 as one token, for sources whose tokenizer we cannot see."""

    def count(self, text: str) -> int:
        return -(-len(text.encode()) // 4)

    def head(self, text: str, limit: int) -> str:
        size = limit * 4
        return text[:size].encode()[:size].decode(errors="ignore")


class CautiousTokens:
    """Counts high, for a server that refuses a long text: digits and marks are a token each."""

    _TOKEN = re.compile(r"[A-Z]?[a-z]{1,3}|\n|\S")
    _SPECIAL = 2
    """The special tokens that a model is taken to add."""

    def count(self, text: str) -> int:
        return len(self._TOKEN.findall(text)) + self._SPECIAL

    def head(self, text: str, limit: int) -> str:
        beyond = next(islice(self._TOKEN.finditer(text), limit, None), None)
        return text[: beyond.start()] if beyond else text


class ModelTokens:
    """Counts exactly, with the model's own tokenizer."""

    def __init__(self, tokenizer_json: str) -> None:
        from tokenizers import Tokenizer

        # A private copy: transformers changes the truncation of its tokenizer on every call.
        self.tokenizer = Tokenizer.from_str(tokenizer_json)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    def count(self, text: str) -> int:
        return len(self.tokenizer.encode(text))

    def as_truncated(self, text: str, limit: int) -> str:
        """Return what a model with this limit reads of the text, which may end within a word."""
        room = limit - self.count("")
        offsets = self.tokenizer.encode(text, add_special_tokens=False).offsets
        return text if len(offsets) <= room else text[: offsets[room][0]]

    def head(self, text: str, limit: int) -> str:
        """Return the start of the text within `limit` tokens, cut at a word's end if near one."""
        offsets = self.tokenizer.encode(text, add_special_tokens=False).offsets
        if len(offsets) <= limit:
            return text
        end = offsets[limit][0]
        # Prefer the end of a word, where the script has spaces.
        space = text.rfind(" ", max(end - 20, 1), end + 1)
        return text[: space if space > 0 else end]


class WordwiseTokens:
    """Counts each distinct word once, which is many times faster for a corpus.

    That is exact for WordPiece, and for other tokenizers lacks only what whitespace adds.
    """

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._special = tokens.count("")
        self._count_of = lru_cache(maxsize=2**17)(self._count_alone)

    def __reduce__(self) -> tuple[object, ...]:
        return WordwiseTokens, (self._tokens,)

    def count(self, text: str) -> int:
        return self._special + sum(map(self._count_of, text.split()))

    def head(self, text: str, limit: int) -> str:
        return self._tokens.head(text, limit)

    def _count_alone(self, word: str) -> int:
        """Return the tokens of a word after a space, without the special tokens."""
        return self._tokens.count(f" {word}") - self._special
