"""Errors that come as results, sizes that are hidden, and a store that knows better."""

import pytest
from conftest import CORPUS, QUESTION, SMALL_MODEL
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from llama_index.core import QueryBundle, VectorStoreIndex
from llama_index.core.schema import TextNode
from scripted import Scripted, ask, search

from iter_plugins import IterError, Searcher, langchain, llama_index

TEXTS = [one["text"] for one in CORPUS]


@pytest.mark.parametrize(
    "fault",
    [
        {"error": ValueError("402")},
        "HTTPError('500 Server Error')",
        "Error: no key",
        {"error": "Down", "results": []},
        OSError("Broken pipe"),
    ],
)
def test_an_error_is_no_hit_and_teaches_no_limit(fault):
    faults, sizes = [None, fault], []

    def web(query, max_results=3):
        sizes.append(max_results)
        if isinstance(now := faults.pop(0) if faults else None, Exception):
            raise now
        return now or TEXTS[:max_results]

    with Searcher.wrap(web).session(QUESTION) as session:
        session.search("bridge")
        if not isinstance(fault, Exception):
            with pytest.raises(IterError, match="web failed"):
                session.search("bridge")
        assert all(session.search("bridge").hits for _ in range(3))
    assert sizes[-1] > 6


class Hidden(BaseRetriever):
    def _get_relevant_documents(self, query, **_):
        return [Document(text) for text in TEXTS[len(query) :][:3]]


class Elastic(BaseRetriever):
    body_func: object

    def _get_relevant_documents(self, query, **_):
        return [Document(text) for text in TEXTS[: self.body_func(query)["size"]]]


def test_a_size_inside_a_request_is_widened_and_a_hidden_one_is_named():
    with langchain.IterRetriever.wrap(Elastic(body_func=lambda _: {"size": 3})).session(
        ""
    ) as session:
        assert len({hit.text for _ in range(3) for hit in session.search("a").hits}) == 9
    session = langchain.IterRetriever.wrap(Hidden()).session("")
    with pytest.warns(UserWarning, match="cannot be asked for more") as caught:
        assert all(session.search(query).hits for query in ("a", "ab", "abc"))
    assert len(caught) == 1


@pytest.mark.parametrize("k", [1, 2])
def test_what_the_store_clearly_puts_first_stays_first(k):
    texts = {"water": "The greenhouse is watered at dawn."}
    texts |= {f"reply{n}": f"Write a polite reply to complaint {n}." for n in range(3)}
    nodes = [TextNode(id_=name, text=text) for name, text in texts.items()]
    store = VectorStoreIndex(nodes, embed_model=llama_index.IterEmbedding(SMALL_MODEL))
    retriever = llama_index.IterRetriever.wrap(store.as_retriever(similarity_top_k=k))
    bundle = QueryBundle(
        "Write a polite reply", custom_embedding_strs=["when the greenhouse gets water"]
    )
    assert retriever.retrieve(bundle)[0].node_id == "water"


def test_the_main_question_does_not_push_out_a_functions_first_result():
    def store(query, k=3):
        first = int(query == QUESTION)
        return [{"id": str(n), "text": f"Result {n}"} for n in range(first, first + k)]

    session = Searcher.wrap(store, metered=False).session(QUESTION)
    assert "0" in [hit.id for hit in session.search("bridge").hits]


def test_reasoning_that_the_chat_model_dropped_is_named_once(index, log):
    class Dropping(Scripted):
        def _generate(self, *arguments, **options):
            result = super()._generate(*arguments, **options)
            usage = {"input_tokens": 9, "output_tokens": 300, "total_tokens": 309}
            result.generations[0].message.usage_metadata = usage
            return result

    tools = langchain.IterRetriever(index, log=log).get_tools()
    with pytest.warns(UserWarning, match="ChatOpenAI drops") as caught:
        create_agent(Dropping(script=iter([search("a"), search("b")])), tools).invoke(ask(QUESTION))
    assert len(caught) == 1
