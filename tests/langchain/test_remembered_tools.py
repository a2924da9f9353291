"""`remember` as a decorator with options, and on tools that return more than their content."""

import json

import pytest
from langchain_core.tools import tool

from iter_plugins import IterError
from iter_plugins.langchain import remember, research

PAGES = [{"id": str(n), "text": f"Ferry page {n}", "team": "ab"[n % 2]} for n in range(8)]


def artifact_of(remembered):
    call = {"type": "tool_call", "id": "1", "name": "search", "args": {"query": "ferry"}}
    message = remembered.invoke(call)
    return [page["id"] for page in json.loads(message.content)], message.artifact


def searching(artifact_for):
    @tool(response_format="content_and_artifact")
    def search(query: str, k: int = 2):
        """Search."""
        return json.dumps(PAGES[:k]), artifact_for(PAGES[:k])

    return search


def test_an_artifact_has_the_same_results_as_the_content():
    remembered = remember(searching(list), filter={"team": "b"}, metered=False)
    shown, artifact = artifact_of(remembered)
    assert shown == [page["id"] for page in artifact] == ["1", "3"]


def test_an_artifact_that_a_filter_cannot_hold_for_is_refused():
    with pytest.raises(IterError, match="artifact"):
        artifact_of(remember(searching(lambda pages: {"raw": str(pages)}), filter={"team": "b"}))


@pytest.mark.parametrize("queries", [["ferry", "none"], ["none", "ferry"]])
def test_a_query_without_results_leaves_the_others(queries, log):
    @remember(log=log)
    def search(queries, k=2):
        return "No results found." if queries == ["none"] else json.dumps(PAGES[:k])

    with research("Which ferry?"):
        assert len(json.loads(search(queries))) == 2
    assert log.read_text()
