"""`iter-plugins demo`."""

from __future__ import annotations

import textwrap

from iter_plugins.cli import options
from iter_plugins.cli.output import progress, say, say_json, say_table
from iter_plugins.core.errors import needs_extra
from iter_plugins.encoders.profiles import SMALL_MODEL

_SCRIPTED = (
    "The chat model is scripted: it makes the same searches whatever comes back. The agent loop, "
    "the encoder and both retrievers are real, and the corpus is invented."
)


def demo(model: options.Model = SMALL_MODEL, as_json: options.AsJson = False) -> None:
    """Run one LangChain agent with a plain retriever and with ours. Needs no key and no data."""
    with needs_extra("langchain"):
        from iter_plugins.demo.comparison import compare

    with progress("Loading the encoder and running the agent"):
        outcome = compare(model)
    if as_json:
        say_json({"note": _SCRIPTED, **vars(outcome)})
        return
    say(_SCRIPTED, "dim")
    say(f"\nQuestion: {outcome.question}", "bold")
    for number, query in enumerate(outcome.queries):
        say(f"\nSearch {number + 1}: {query}", "bold")
        columns = [
            [f"{hit.status:8}  {hit.title}" for hit in searches[number]]
            for searches in outcome.results.values()
        ]
        say_table([name.ljust(42) for name in outcome.results], zip(*columns, strict=False))
    say("\nWith our own tools, the agent reads this for search 2:\n", "bold")
    say(textwrap.indent(outcome.tool_text, "    ") + "\n")
    for name, searches in outcome.results.items():
        statuses = [hit.status for hits in searches for hit in hits]
        say(
            f"{name}: {statuses.count('evidence')} of {outcome.facts} facts found, "
            f"{statuses.count('repeat')} of {len(statuses)} results were repeats."
        )
