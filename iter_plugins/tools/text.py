"""What the tools say."""

from __future__ import annotations

import json
import re

from iter_plugins.core.passages import Hit, Passage
from iter_plugins.core.tokens import Tokens
from iter_plugins.ranking.select import SearchResult


def describe(
    query: str, result: SearchResult, tokens: Tokens, snippet_tokens: int, document_name: str
) -> str:
    quoted, blocks = json.dumps(query, ensure_ascii=False), []
    if result.hits:
        blocks.append(f"Results for {quoted}:")
        blocks.extend(_snippet(hit, tokens, snippet_tokens) for hit in result.hits)
    elif result.already_seen:
        blocks.append(f"No new results for {quoted}: you have seen all that there is.")
    else:
        blocks.append(f"No results for {quoted}.")
    if result.already_seen:
        listed = (f"- {hit.id}: {_label(hit, tokens)}" for hit in result.already_seen)
        blocks.append(
            "\n".join([f"Already seen, and still readable with {document_name}:", *listed])
        )
    return "\n\n".join(blocks)


def heading(passage: Passage) -> str:
    return f"[docid: {passage.id}] {defused(' '.join(passage.title.split()))}".rstrip()


def defused(text: str) -> str:
    """Document text that cannot pose as a heading."""
    return re.sub(r"\[(?=\s*docid\s*:)", "(", text, flags=re.IGNORECASE)


def _snippet(hit: Hit, tokens: Tokens, size: int) -> str:
    text = " ".join(hit.text[: size * 32].split())
    start = tokens.head(text, size)
    return f"{heading(hit)}\n{defused(start)}{' ...' if len(start) < len(text) else ''}"


def _label(hit: Hit, tokens: Tokens) -> str:
    return defused(" ".join((hit.title or tokens.head(hit.text[:400], 12)).split()))
