"""Measuring text with a model's own tokenizer."""

from __future__ import annotations

from tokenizers import Tokenizer


class ModelTokens:
    def __init__(self, tokenizer_json: str) -> None:
        # A private copy: transformers changes the truncation of its tokenizer on every call.
        self.tokenizer = Tokenizer.from_str(tokenizer_json)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    def count(self, text: str) -> int:
        return len(self.tokenizer.encode(text))

    def head(self, text: str, limit: int) -> str:
        offsets = self.tokenizer.encode(text, add_special_tokens=False).offsets
        if len(offsets) <= limit:
            return text
        end = offsets[limit][0]
        # Prefer the end of a word, where the script has spaces.
        space = text.rfind(" ", max(end - 20, 1), end + 1)
        return text[: space if space > 0 else end]
