"""Small research agents, one for each shape of the public ones in docs/recipes.md.

Each searches the web for QUERIES. It takes `swap`, which is `remember` or does nothing, and returns
the URLs of each search.
"""

import asyncio
import operator
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from scripted import Scripted, ask, call, together
from workflows import Workflow, step
from workflows.events import Event, StartEvent, StopEvent

from iter_plugins import langchain

QUERIES = ["Kestrel Bridge cables", "Kestrel Bridge faulty cables", "cables of the Kestrel Bridge"]
KEY = "tvly-dev-0123456789abcdef"


def urls(response):
    return [result["url"] for result in response["results"]]


def report_on(found):
    return f"It is so [1].\n\n### Sources\n[1] A page: {found[-1][0]}"


class Research(TypedDict):
    research_topic: str
    running_summary: str
    loops: int


async def loop_that_keeps_a_summary(web, swap, question):
    found = []

    def search(state):
        found.append(urls(swap(web.client().search)(QUERIES[len(found)], max_results=4)))
        return {"running_summary": report_on(found), "loops": len(found)}

    graph = StateGraph(Research).add_node(search).add_edge(START, "search")
    graph.add_conditional_edges("search", lambda state: "search" if state["loops"] < 3 else END)
    await graph.compile().ainvoke({"research_topic": question})
    return found


async def supervisor_with_summarising_researchers(web, swap, question):
    found = []

    @tool
    async def web_search(queries: list[str]) -> str:
        """Search."""
        search = swap(web.async_client().search)
        found.extend(map(urls, await asyncio.gather(*(search(q, max_results=4) for q in queries))))
        return "A summary."

    researcher = create_agent(
        Scripted(script={query: [call("web_search", queries=[query])] for query in QUERIES}),
        [web_search],
    )

    @tool
    async def conduct_research(topic: str) -> str:
        """Hand a topic to a researcher."""
        return (await researcher.ainvoke(ask(topic)))["messages"][-1].text

    delegate = together(*(call("conduct_research", topic=query) for query in QUERIES))
    script = {question: [delegate, lambda: report_on(found)]}
    await create_agent(Scripted(script=script), [conduct_research]).ainvoke(ask(question))
    return found


async def tool_that_shows_whole_pages(web, swap, question):
    found = []

    @tool
    def web_search(query: str) -> str:
        """Search."""
        response = swap(web.client().search)(query, max_results=4)
        found.append(urls(response))
        return "\n".join(f"{page['url']}\n{page['raw_content']}" for page in response["results"])

    script = [*(call("web_search", query=query) for query in QUERIES), lambda: report_on(found)]
    await create_agent(Scripted(script={question: script}), [web_search]).ainvoke(ask(question))
    return found


class Pooled(TypedDict):
    question: str
    found: Annotated[list, operator.add]


async def fan_out_in_a_subgraph(web, swap, question):
    def retrieve(state, config):
        def search(query, k=4):
            pages = web.client().search(query, max_results=k)["results"]
            return [Document(page["content"], metadata={"url": page["url"]}) for page in pages]

        return {"found": [[page.metadata["url"] for page in swap(search)(state["query"])]]}

    inner = StateGraph(Pooled).add_node(retrieve)
    inner.add_conditional_edges(START, lambda _: [Send("retrieve", {"query": q}) for q in QUERIES])
    found = []

    async def conduct(state):
        found.extend((await inner.compile().ainvoke({"question": "Step 1 of the plan"}))["found"])
        return {"answer": report_on(found)}

    await (
        StateGraph(dict)
        .add_node(conduct)
        .add_edge(START, "conduct")
        .compile()
        .ainvoke(ask(question))
    )
    return found


async def chain(web, swap, question):
    found = []

    def search_three_times(inputs):
        found.extend(urls(swap(web.client().search)(query, max_results=4)) for query in QUERIES)
        return inputs

    steps = RunnableLambda(search_three_times) | (lambda _: report_on(found))
    await steps.ainvoke({"company": question, "model": "gpt-4o", "tavily_key": KEY})
    return found


async def plain_asyncio(web, swap, question):
    class Retriever:
        @swap
        def search(self, query, max_results=10):
            pages = web.client().search(query, max_results=max_results)["results"]
            return [{"href": page["url"], "body": page["content"]} for page in pages]

    with langchain.research(question) as job:
        searches = [asyncio.to_thread(Retriever().search, query, 4) for query in QUERIES]
        found = [[page["href"] for page in pages] for pages in await asyncio.gather(*searches)]
        job.finish(report_on(found))
    return found


class Again(Event):
    pass


async def workflow_with_a_key_beside_the_question(web, swap, question):
    found = []

    class Corrective(Workflow):
        @step
        async def search(self, ev: StartEvent | Again) -> Again | StopEvent:
            found.append(urls(swap(web.client().search)(QUERIES[len(found)], max_results=4)))
            return Again() if len(found) < 3 else StopEvent(report_on(found))

    await Corrective().run(tavily_ai_apikey=KEY, query_str=question)
    return found


IN_LANGCHAIN = [
    loop_that_keeps_a_summary,
    supervisor_with_summarising_researchers,
    tool_that_shows_whole_pages,
    fan_out_in_a_subgraph,
    chain,
    plain_asyncio,
]
IN_LLAMA_INDEX = [workflow_with_a_key_beside_the_question]
