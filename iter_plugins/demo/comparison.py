"""The same agent twice: with LangChain's own in-memory retriever, and with ours."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.messages import ToolMessage
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import create_retriever_tool
from langchain_core.vectorstores import InMemoryVectorStore

from iter_plugins.demo.material import passages, script
from iter_plugins.demo.scripted import ScriptedChatModel
from iter_plugins.evaluation.questions import RecordedRun
from iter_plugins.langchain import IterRetriever
from iter_plugins.langchain.embeddings import IterEmbeddings

_K = 2
"""The number of hits that each search returns."""


@dataclass(frozen=True)
class Returned:
    title: str
    status: str
    """One of "evidence", "repeat" and "new"."""


@dataclass(frozen=True)
class DemoResults:
    question: str
    queries: list[str]
    facts: int
    """The number of facts that the question needs."""
    results: dict[str, list[list[Returned]]]
    """By the retriever's name, the hits of each search."""
    tool_text: str
    """What our own search tool says to the run's second search."""
    other_tools: dict[str, str]
    """By the call, what `find` and `get_document` say."""


def compare(model: str) -> DemoResults:
    """Run the first scripted question with both retrievers, which encode with `model`."""
    run = next(iter(script().values()))
    records = passages()
    ours = IterRetriever.from_documents(
        [
            Document(record["text"], id=record["id"], metadata={"title": record["title"]})
            for record in records
        ],
        model=model,
        k=_K,
    )
    store = InMemoryVectorStore(IterEmbeddings(model))
    store.add_texts(
        [f"{record['title']}\n{record['text']}" for record in records],
        [{"title": record["title"]} for record in records],
        ids=[record["id"] for record in records],
    )
    plain = store.as_retriever(search_kwargs={"k": _K})
    return DemoResults(
        run.question,
        [search.query for search in run.searches],
        len(run.evidence),
        {
            "Plain retriever": list(_searches(plain, run)),
            "IterRetriever": list(_searches(ours, run)),
        },
        _tool_text(ours, run),
        _other_tools(ours, run),
    )


def _other_tools(retriever: IterRetriever, run: RecordedRun) -> dict[str, str]:
    """Return the output of a sample call of `find` and of `get_document`, by the call's text."""
    _, get_document, find = retriever.session(run.question).tools(find=True)
    return {
        'find("Halvard")': find("Halvard"),
        'get_document(["inquiry", "halvard"])': get_document(["inquiry", "halvard"]),
    }


def _tool_text(retriever: IterRetriever, run: RecordedRun) -> str:
    """Run the agent with our own tools, and return what it reads after its second search."""
    agent = create_agent(ScriptedChatModel(runs={run.question: run}), retriever.get_tools(leads=3))
    state = agent.invoke({"messages": [{"role": "user", "content": run.question}]})
    return [str(message.text) for message in state["messages"] if isinstance(message, ToolMessage)][
        1
    ]


def _searches(retriever: BaseRetriever, run: RecordedRun) -> Iterator[list[Returned]]:
    """Run the agent with the retriever, and yield the title and status of each search's hits."""
    tool = create_retriever_tool(
        retriever, "search", "Search the archive.", response_format="content_and_artifact"
    )
    agent = create_agent(ScriptedChatModel(runs={run.question: run}), [tool])
    state = agent.invoke({"messages": [{"role": "user", "content": run.question}]})
    status = {passage_id: "evidence" for fact in run.evidence for passage_id in fact}
    for message in state["messages"]:
        if isinstance(message, ToolMessage):
            yield [
                Returned(document.metadata["title"], status.get(document.id, "new"))
                for document in message.artifact
            ]
            status |= {document.id: "repeat" for document in message.artifact}
