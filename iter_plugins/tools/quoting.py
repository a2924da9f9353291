"""Documents' text in a tool's output, where it must not pass for one of our headings or notes."""

from __future__ import annotations

import re
import unicodedata

_INVISIBLE = dict.fromkeys([0xAD, *range(0x200B, 0x2010), *range(0x2060, 0x2065), 0xFEFF])
_HEADING = re.compile(r"\[(?=\s*docid\s*:)", re.IGNORECASE)
_NOTE = re.compile(
    r"\W*(?:(?:no )?(?:new )?results for|already seen|leads,|nothing matches|no passage holds"
    r"|\d+ (?:near-)?cop(?:y|ies) |page \d+ of|this is part of|comes (?:before|after) this|error:)",
    re.IGNORECASE,
)


def defused(text: str) -> str:
    """Lines that start like a note of ours are marked as quoted."""
    lines = []
    for line in text.splitlines():
        seen = line if line.isascii() else unicodedata.normalize("NFKC", line).translate(_INVISIBLE)
        if _HEADING.search(seen):
            line = _HEADING.sub("(", seen)
        lines.append(f"> {line}" if _NOTE.match(seen) else line)
    return "\n".join(lines)


def one_line(value: object, most: int = 200) -> str:
    text = " ".join(str(value)[: 4 * most].split())
    return defused(text if len(text) <= most else f"{text[:most]}...")


def shown_id(passage_id: str) -> str:
    return _HEADING.sub("(", " ".join(passage_id.splitlines()))
