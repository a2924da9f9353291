"""What every reader of documents gives: Markdown, with marks for what Markdown cannot say."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Mark(NamedTuple):
    """From this offset on: a page or anchor, or so many definitions deep."""

    offset: int
    kind: Literal["page", "anchor", "depth"]
    value: int | str


@dataclass(frozen=True)
class StructuredText:
    text: str
    title: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    marks: Sequence[Mark] = ()


def of_pages(pages: Sequence[str], title: str = "") -> StructuredText:
    texts, marks, offset = [], [], 0
    for number, page in enumerate(pages, 1):
        if page := page.strip():
            marks.append(Mark(offset, "page", number))
            texts.append(page)
            offset += len(page) + 2
    return StructuredText("\n\n".join(texts), title, marks=marks)
