"""The tool `check_citations`, for an MCP client, which cannot call `session.citations`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

from pydantic import BaseModel, Field

from iter_plugins.history.citations import with_footnotes
from iter_plugins.history.given import given_in
from iter_plugins.search.lookup import check_citations
from iter_plugins.system.blocking import off_loop
from iter_plugins.tools.arguments import Text
from iter_plugins.tools.base import Tool, ToolCall, ToolResult


class AnswerArguments(BaseModel):
    answer: Annotated[Text, Field(description="The whole answer, citing as [docid: ...].")]


async def check(call: ToolCall, arguments: AnswerArguments) -> ToolResult:
    """Record the answer, and return it with footnotes and a count of the citations that hold."""
    context = call.context
    answer = arguments.answer
    given = given_in(context.run.searches, context.run.visits)
    found = await off_loop(call.blocking, check_citations, call.pipeline, context, answer, given)
    context.add_answer(answer)
    holding = sum(citation.holds for citation in found)
    verdict = f"{holding} of {len(found)} citations hold."
    artifact = {"citations": list(map(asdict, found))}
    return ToolResult(f"{verdict}\n\n{with_footnotes(answer, found)}", artifact=artifact)


CHECK_CITATIONS = Tool(
    "citations",
    "check_citations",
    "Check your answer's citations and quotations against what you were shown, before you give "
    "it. Returns it with footnotes.",
    AnswerArguments,
    check,
)
