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


@dataclass(frozen=True)
class Returned:
    title: str
    status: str
    """"evidence", "repeat" or "new"."""


@dataclass(frozen=True)
class DemoResults:
    question: str
    queries: list[str]
    facts: int
    results: dict[str, list[list[Returned]]]
    tool_text: str
    """What our own search tool says to the run's second search."""
    other_tools: dict[str, str]
    """By the call, what `find` and `get_document` say."""


def compare(model: str) -> DemoResults:
    run, records = next(iter(script().values())), passages()
    ours = IterRetriever.from_documents(
        [Document(r["text"], id=r["id"], metadata={"title": r["title"]}) for r in records],
        model=model,
        k=_K,
    )
    store = InMemoryVectorStore(IterEmbeddings(model))
    store.add_texts(
        [f"{r['title']}\n{r['text']}" for r in records],
        [{"title": r["title"]} for r in records],
        ids=[r["id"] for r in records],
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
    _, get_document, find = retriever.session(run.question).tools(find=True)
    return {
        'find("Halvard")': find("Halvard"),
        'get_document(["inquiry", "halvard"])': get_document(["inquiry", "halvard"]),
    }


def _tool_text(retriever: IterRetriever, run: RecordedRun) -> str:
    agent = create_agent(ScriptedChatModel(runs={run.question: run}), retriever.get_tools(leads=3))
    state = agent.invoke({"messages": [{"role": "user", "content": run.question}]})
    return [str(m.text) for m in state["messages"] if isinstance(m, ToolMessage)][1]


def _searches(retriever: BaseRetriever, run: RecordedRun) -> Iterator[list[Returned]]:
    tool = create_retriever_tool(
        retriever, "search", "Search the archive.", response_format="content_and_artifact"
    )
    agent = create_agent(ScriptedChatModel(runs={run.question: run}), [tool])
    state = agent.invoke({"messages": [{"role": "user", "content": run.question}]})
    status = {passage_id: "evidence" for fact in run.evidence for passage_id in fact}
    for message in state["messages"]:
        if isinstance(message, ToolMessage):
            yield [Returned(d.metadata["title"], status.get(d.id, "new")) for d in message.artifact]
            status |= {document.id: "repeat" for document in message.artifact}
