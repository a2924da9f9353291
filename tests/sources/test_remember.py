"""`remember` keeps a function's signature, form and return shape, or refuses it."""

import asyncio
import inspect
import json
from collections import namedtuple
from contextlib import nullcontext

import pytest
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, tool
from llama_index.core.tools import FunctionTool
from web import pages_for

from iter_plugins import IterError, langchain, llama_index, read_log

Response = namedtuple("Response", "results took")
FORMS = {
    "list": (lambda pages: pages, lambda output: output),
    "response": (lambda pages: {"results": pages, "took": 1}, lambda output: output["results"]),
    "nested": (lambda pages: {"web": {"results": pages}}, lambda out: out["web"]["results"]),
    "named tuple": (lambda pages: Response(pages, 1), lambda output: output.results),
    "JSON": (json.dumps, json.loads),
    "pairs": (lambda pages: [(p, 0.5) for p in pages], lambda output: [p for p, _ in output]),
}


def find_pages(query: str, max_results: int = 3) -> list:
    """Search the web."""
    return pages_for(query, max_results)


def count_distinct(*searches):
    return len({page["url"] for pages in searches for page in pages})


@pytest.mark.parametrize("adapter", [langchain, llama_index])
@pytest.mark.parametrize("form", FORMS)
def test_only_the_results_differ(adapter, form):
    pack, unpack = FORMS[form]

    def function(query, *, max_results=3, topic="general"):
        assert topic == "news"
        return pack(pages_for(query, max_results))

    search = adapter.remember(function, metered=False)
    assert inspect.signature(search) == inspect.signature(function)
    with adapter.research("Why?"):
        first, second = search("bridge", topic="news"), search(query="bridge", topic="news")
    assert first == function("bridge", topic="news")
    assert type(second) is type(first)
    assert all(page in pages_for("bridge", 24) for page in unpack(second))
    assert count_distinct(unpack(first), unpack(second)) == 6


@pytest.mark.parametrize("is_grouped", [False, True])
async def test_an_async_function_of_several_queries(is_grouped):
    @langchain.remember
    async def search(queries, max_results=3):
        if is_grouped:
            return [{"query": q, "results": pages_for(q, max_results)} for q in queries]
        return [page for query in queries for page in pages_for(query, max_results)]

    assert inspect.iscoroutinefunction(search)
    with langchain.research("Why?"):
        output = await search(["bridge", "the bridge"])
    if is_grouped:
        assert [response["query"] for response in output] == ["bridge", "the bridge"]
        output = [page for response in output for page in response["results"]]
    assert len(output) == 6
    assert count_distinct(output) >= 5


class WebTool(BaseTool):
    name: str = "web"
    description: str = "Search the web."
    max_results: int = 3

    def _run(self, query: str):
        return pages_for(query, self.max_results)


@pytest.mark.parametrize("original", [tool(find_pages), WebTool()])
async def test_a_langchain_tool_stays_that_tool(original):
    remembered = langchain.remember(original, metered=False)
    assert (remembered.name, remembered.args) == (original.name, original.args)
    with langchain.research("Why?"):
        assert count_distinct(*(remembered.invoke("bridge") for _ in range(2))) == 6
    with langchain.research("Why?"):
        assert count_distinct(*[await remembered.ainvoke("bridge") for _ in range(2)]) >= 5
    assert original.invoke("bridge") == find_pages("bridge")


def test_a_llama_index_tool_stays_that_tool():
    remembered = llama_index.remember(FunctionTool.from_defaults(find_pages), metered=False)
    assert remembered.metadata.name == "find_pages"
    with llama_index.research("Why?"):
        assert count_distinct(*(remembered.call("bridge").raw_output for _ in range(2))) == 6


@pytest.mark.parametrize("output", [{"error": "Out of credit"}, "No results found.", []])
def test_the_functions_own_way_of_failing_is_passed_on(output):
    with langchain.research("Why?"):
        assert langchain.remember(lambda query: output)("bridge") == output


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda query: "SOURCE 1: A page.\nSOURCE 2: Another.", "client.search"),
        (lambda: [], "the function inside it"),
        (dict, "function or method"),
        ("tavily", "IterRetriever.wrap"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_remedy(function, remedy):
    with langchain.research("Why?"), pytest.raises(IterError, match=remedy):
        langchain.remember(function)("bridge")


def endless_pages(asked, most=1000):
    def search(query, max_results=5):
        asked.append(max_results)
        if max_results > most:
            raise ValueError(f"max_results must be at most {most}")
        return [
            {"url": f"https://example.org/{n}", "text": f"Page {n}"} for n in range(max_results)
        ]

    return search


def test_however_often_a_search_repeats_it_pays_for_at_most_four_times_k():
    search = langchain.remember(endless_pages(asked := []))
    with langchain.research("Why?"):
        assert all(search(f"pages {n}") for n in range(16))
    assert max(asked) == 20
    assert len(asked) <= 18


async def test_parallel_searches_make_at_most_two_requests_each():
    plain = endless_pages(asked := [])

    @langchain.remember
    async def search(query, max_results=5):
        await asyncio.sleep(0.001)
        return plain(query, max_results)

    async def branch(_):
        return await asyncio.gather(*(search(f"pages {n}") for n in range(12)))

    assert all(await RunnableLambda(branch).ainvoke("Why?"))
    assert len(asked) <= 2 * 12


def test_a_refused_size_is_remembered_by_a_wrapper_that_is_built_anew():
    search = endless_pages(asked := [], most=10)
    with langchain.research("Why?"):
        assert all(langchain.remember(search)(f"pages {n}") for n in range(8))
        assert len(langchain.remember(endless_pages([]))("others", max_results=20)) == 20
    assert sum(size > 10 for size in asked) == 1


@pytest.mark.parametrize("raises", [False, True])
def test_nothing_found_for_a_wider_request_is_not_the_answer(raises):
    @langchain.remember
    def search(query, max_results=3):
        if max_results > 3 and raises:
            raise LookupError("No results found")
        return "No results found" if max_results > 3 else pages_for(query, 3)

    with langchain.research("Why?"):
        assert [type(search("bridge")) for _ in range(2)] == [list, list]


def test_repeats_that_are_returned_are_logged(log):
    retriever = langchain.IterRetriever.wrap(lambda query: pages_for(query, 2), log=log)
    with retriever.session("Why?"), pytest.warns(UserWarning, match="cannot be asked for more"):
        assert retriever.invoke("bridge") == retriever.invoke("bridge")
    [run] = read_log(log)
    assert [(len(made.hits), made.already_seen) for made in run.searches] == [(2, []), (2, [])]


@pytest.mark.parametrize("raises", [False, True])
def test_a_search_that_says_it_found_nothing_is_logged(log, raises):
    message = "No search results found for it."

    @langchain.remember(log=log)
    def search(query):
        if raises:
            raise LookupError(message)
        return message

    with langchain.research("Why?"), pytest.raises(LookupError) if raises else nullcontext():
        assert search("unicorns") == message
    [run] = read_log(log)
    assert [(made.query, made.hits) for made in run.searches] == [("unicorns", [])]
