"""What a coding agent has, as a baseline: grep, with no ranking, fields or history."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, Field

from iter_plugins.core.filters import Combination, Filter, all_of
from iter_plugins.core.passages import Hit
from iter_plugins.core.where import ALWAYS_EXPOSED, Where
from iter_plugins.history.context import History
from iter_plugins.history.records import Search
from iter_plugins.index.patterns import Pattern
from iter_plugins.tools.arguments import Number, Text
from iter_plugins.tools.base import Tool, ToolCall, ToolResult
from iter_plugins.tools.document import GET_DOCUMENT

_MOST_CHARACTERS = 6_000
"""No further line is added to a reply that is longer than this."""
_LONGEST_LINE = 500
"""In characters. A longer line is cut."""
_MOST_LINES = 300
"""The most matching lines in one reply."""


class GrepArguments(BaseModel):
    pattern: Annotated[Text, Field(description="A regular expression; case is ignored.")]
    path: Annotated[Text, Field(description="A glob on the id or the title.")] = ""
    offset: Annotated[Number, Field(description="The matches to skip.", ge=0)] = 0


async def grep(call: ToolCall, asked: GrepArguments) -> ToolResult:
    """Return one page of the lines that match the pattern, and record it as a search."""
    pattern = Pattern.of(asked.pattern or ".")
    paths = Where.parse([f"{name}={asked.path}*" for name in ("id", "title")], ALWAYS_EXPOSED)
    within = Combination("$or", tuple(path.rule for path in paths)) if asked.path else None

    async def work(
        history: History, rule: Filter | None, blocking: bool
    ) -> tuple[ToolResult, list[Search]]:
        backend = call.pipeline.source.backend
        assert backend is not None
        lines: list[str] = []
        shown: dict[int, Hit] = {}
        previous_title = ""
        with backend.scan(pattern, all_of(rule, within)) as scan:
            search = scan.lines
            found = search.scan()
            rows = found.rows[found.lines > 0][: asked.offset + _MOST_LINES].tolist()
            matches = search.read(rows, asked.offset, _MOST_LINES) if rows else []
            passages = scan.records.passages_at([row for row, *_ in matches])
        for row, line, _match in matches:
            if sum(map(len, lines)) > _MOST_CHARACTERS:
                break
            passage = Hit(**vars(passages[row]))
            shown[row] = passage
            heading = "" if passage.title in ("", previous_title) else f"{passage.title}\n"
            previous_title = passage.title
            lines.append(f"{heading}{passage.id}: {line[:_LONGEST_LINE]}")
        left = int(found.lines.sum()) - asked.offset - len(lines)
        if left > 0:
            lines.append(f"({left:,} more lines: offset={asked.offset + len(lines)})")
        logged = Search(
            asked.pattern, list(shown.values()), call=call.context.position, pattern=asked.pattern
        )
        return ToolResult("\n".join(lines) or "No matches.", [logged]), [logged]

    return await call.pipeline.record(call.context, work, blocking=call.blocking)


GREP_TOOLS = (
    Tool("grep", "grep", "Search the lines of all documents.", GrepArguments, grep, "pattern"),
    GET_DOCUMENT,
)
