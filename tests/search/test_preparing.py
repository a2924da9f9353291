"""The main question is encoded while the model thinks."""

import threading

import pytest
from conftest import QUESTION
from drivers import llama_model
from langchain.agents import create_agent
from langchain_core.utils.function_calling import convert_to_openai_tool
from llama_index.core.agent.workflow import FunctionAgent
from scripted import Scripted, ask, search

from iter_plugins import Searcher, langchain, llama_index


class Bound(Scripted):
    def bind_tools(self, tools, **_):
        return self.bind(tools=list(map(convert_to_openai_tool, tools)))


@pytest.fixture
def encoded(index, monkeypatch):
    texts, encode, done = [], index.encoder.encode_queries, threading.Event()

    def noting(given, *rest):
        texts.extend(given)
        done.set()
        return encode(given, *rest)

    def thinking():
        assert done.wait(30)
        return search("bridge")

    monkeypatch.setattr(index.encoder, "encode_queries", noting)
    return texts, thinking


@pytest.mark.parametrize("kind", ["session", "langchain", "llama_index"])
async def test_the_question_is_encoded_once_before_the_first_search(index, encoded, kind):
    texts, thinking = encoded
    if kind == "session":
        session = Searcher(index).session(QUESTION)
        thinking()
        session.search("bridge")
    elif kind == "langchain":
        tools = langchain.IterRetriever(index).get_tools(search_name="own_name")
        script = iter([lambda: thinking() | {"calls": [("own_name", {"query": "bridge"})]}])
        create_agent(Bound(script=script), tools).invoke(ask(QUESTION))
    else:
        tools = llama_index.IterRetriever(index).to_tool_list(search_name="own_name")
        script = iter([lambda: thinking() | {"calls": [("own_name", {"query": "bridge"})]}])
        await FunctionAgent(tools=tools, llm=llama_model(script)).run(QUESTION)
    assert texts == [QUESTION, "bridge"]


def test_nothing_is_spent_on_agents_that_do_not_search(index, encoded):
    def clock():
        """The time."""

    tools = langchain.IterRetriever(index).get_tools(search_name="unused")
    create_agent(Bound(script=iter([])), [clock]).invoke(ask("Not offered?"))
    for number in range(40):
        create_agent(Bound(script=iter([])), tools).invoke(ask(f"Hello {number}"))
    assert set(encoded[0]) <= {f"Hello {number}" for number in range(16)}
