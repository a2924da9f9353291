"""Schemas that every provider takes, and arguments as models and clients really send them."""

import json

import pytest
from conftest import CORPUS
from drivers import LangChain, LlamaIndex, Plain, llama_model, llama_outputs
from langchain_core.utils.function_calling import convert_to_openai_tool
from llama_index.core import VectorStoreIndex
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.schema import TextNode
from pydantic import TypeAdapter
from scripted import call, search

from iter_plugins import IterError, Searcher, langchain, llama_index
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.mcp.server import Service


async def test_no_schema_has_two_types_and_all_name_the_fields(index, tmp_path):
    options = {"find": True, "metadata": ["tenant"]}
    server = Service(Searcher(index), history=tmp_path / "h", **options)
    strict = [
        convert_to_openai_tool(t, strict=True)
        for t in langchain.IterRetriever(index).get_tools(**options)
    ]
    for schemas in (
        [tool["function"]["parameters"] for tool in strict],
        [
            t.metadata.get_parameters_dict()
            for t in llama_index.IterRetriever(index).to_tool_list(**options)
        ],
        [TypeAdapter(f).json_schema() for f in Searcher(index).session("").tools(**options)],
        [tool.input_schema for tool in await server.list_tools()],
    ):
        assert all(
            one["type"] in ("string", "integer", "array")
            for s in schemas
            for one in s["properties"].values()
        )
        assert json.dumps(schemas).count("Fields: tenant, id") == 2
        assert "anyOf" not in json.dumps(schemas)
    assert all(
        {*t["function"]["parameters"]["required"]} == {*t["function"]["parameters"]["properties"]}
        for t in strict
    )


def test_google_genai_declares_and_calls_the_tools(index):
    types = pytest.importorskip("google.genai.types")
    from google.genai._extra_utils import invoke_function_from_dict_args

    calls = [
        {"query": ["falcon"], "where": []},
        {"docid": ["bird"], "page": 0},
        {"pattern": "falcon"},
    ]
    for tool, arguments in zip(Searcher(index).session("").tools(find=True), calls, strict=True):
        declared = types.FunctionDeclaration.from_callable_with_api_option(callable=tool)
        assert arguments.keys() <= declared.parameters.properties.keys()
        assert "small falcon" in invoke_function_from_dict_args(arguments, tool)


@pytest.mark.parametrize("driver", [Plain, LangChain, LlamaIndex])
async def test_blank_null_and_encoded_arguments_mean_what_was_meant(index, driver):
    steps = [
        call("search", query='["falcon"]', where=None),
        call("search", query={"bird": "falcon"}, where=""),
        call("search", query="falcon", where='["n=14"]'),
        call("search", query=["falcon", ""], where={"n": [14, 15]}),
        call("get_document", docid='["bird"]', page="", query=None),
        call("get_document", docid="bird", page="1", query=["falcon"]),
        call("find", pattern=["falcon", "walrus"], where="null", show=None, offset=None),
        call("find", pattern=None, where="n = '14' AND title=common*", show="", offset=""),
    ]
    player = driver(index, k=1, repeats="show", tools={"find": True, "metadata": ["n"]})
    assert [CORPUS[14]["text"][:40] in text for text in await player.play("Birds?", steps)] == [
        True
    ] * 8


async def test_two_tools_of_one_name_are_an_error(index):
    one, other = langchain.IterRetriever(index), llama_index.IterRetriever(index)
    with pytest.raises(IterError, match="Two tools are named 'find'"):
        one.get_tools(find=True, search_name="find")
    with pytest.raises(IterError, match="search_name="):
        one.get_tools() + one.get_tools()
    assert len(one.get_tools() + one.get_tools(search_name="a", document_name="b")) == 4
    agent = FunctionAgent(
        tools=[*other.to_tool_list(), *other.to_tool_list()],
        llm=llama_model({"Why?": [search("bird")]}),
    )
    assert "Two tools" in (await llama_outputs(agent, "Why?"))[0]


@pytest.mark.parametrize("wrapped", [False, True])
def test_what_a_node_keeps_from_its_model_is_not_shown(wrapped):
    nodes = [
        TextNode(
            id_="a",
            text="A falcon.",
            metadata={"file_name": "secret.txt"},
            excluded_llm_metadata_keys=["file_name"],
        )
    ]
    if wrapped:
        store = VectorStoreIndex(nodes, embed_model=llama_index.IterEmbedding(SMALL_MODEL))
        retriever = llama_index.IterRetriever.wrap(store)
    else:
        retriever = llama_index.IterRetriever.from_nodes(nodes, model=SMALL_MODEL)
    search, read, *find = retriever.to_tool_list(find=not wrapped)
    with retriever.session("Birds?"):
        replies = [search.call("falcon"), read.call("a"), search.call("falcon", "source=x")]
        replies += [tool.call(show="source") for tool in find]
    assert "falcon" in replies[1].content
    assert not any("secret" in reply.content for reply in replies)
