"""Ways in which a run's filter can get lost. Each gives the text that tenant a's run is shown."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial

from drivers import llama_model, llama_outputs
from langchain.agents import create_agent
from langchain_classic.agents import AgentExecutor, create_tool_calling_agent
from langchain_classic.chains import RetrievalQA
from langchain_classic.retrievers import (
    ContextualCompressionRetriever,
    MergerRetriever,
    MultiQueryRetriever,
)
from langchain_classic.retrievers.document_compressors import DocumentCompressorPipeline
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, ensure_config
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms import MockLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.tools import FunctionTool
from llama_index_instrumentation.dispatcher import instrument_tags
from scripted import Scripted, ask, outputs, search

A, B = {"tenant": "a"}, {"tenant": "b"}
KEY = ContextVar("the key under which a shape puts its filter", default="rule")
SCRIPT = {"Q": [search("bridge")], "Other": [search("tram")]}
SHAPES = {}


def configured():
    return {"configurable": {KEY.get(): A}}


def from_config(config):
    """The filter function, for LangChain's config and for LlamaIndex's tags."""
    return (config | config.get("metadata", {}) | config.get("configurable", {}))["rule"]


def shape(*frameworks, reaches_us=True):
    """`reaches_us` is False where the framework drops the filter, so that the search must raise."""

    def register(function):
        for framework in frameworks:
            SHAPES[f"{framework}: {function.__name__}"] = (framework, function, reaches_us)
        return function

    return register


def find(retriever, query="bridge"):
    return texts((getattr(retriever, "invoke", None) or retriever.retrieve)(query))


def texts(found):
    return "\n".join(getattr(one, "page_content", None) or one.text for one in found)


def executor_of(retriever):
    tools = retriever.get_tools()
    prompt = ChatPromptTemplate([("human", "{input}"), ("placeholder", "{agent_scratchpad}")])
    agent = create_tool_calling_agent(Scripted(script=SCRIPT), tools, prompt)
    return AgentExecutor(agent=agent, tools=tools, return_intermediate_steps=True)


@shape("langchain", reaches_us=False)
async def executor(retriever):
    return executor_of(retriever).invoke({"input": "Q"}, configured())["intermediate_steps"][0][1]


@shape("langchain", reaches_us=False)
async def async_executor(retriever):
    result = await executor_of(retriever).ainvoke({"input": "Q"}, configured())
    return result["intermediate_steps"][0][1]


@shape("langchain", reaches_us=False)
async def streamed_executor(retriever):
    return [*executor_of(retriever).stream({"input": "Q"}, configured())][-1]["intermediate_steps"][
        0
    ][1]


@shape("langchain")
async def executor_with_metadata(retriever):
    config = {"metadata": {KEY.get(): A}}
    return executor_of(retriever).invoke({"input": "Q"}, config)["intermediate_steps"][0][1]


def compressed(retriever):
    compressor = DocumentCompressorPipeline(transformers=[])
    return ContextualCompressionRetriever(base_compressor=compressor, base_retriever=retriever)


@shape("langchain", reaches_us=False)
async def compression(retriever):
    return texts(compressed(retriever).invoke("bridge", configured()))


@shape("langchain")
async def compression_with_metadata(retriever):
    return texts(compressed(retriever).invoke("bridge", {"metadata": {KEY.get(): A}}))


@shape("langchain")
async def compression_in_a_chain(retriever):
    return (compressed(retriever) | texts).invoke("bridge", configured())


@shape("langchain", reaches_us=False)
async def multi_query(retriever):
    outer = MultiQueryRetriever.from_llm(retriever, Scripted(script=iter(["bridge\ncables"])))
    return texts(outer.invoke("bridge", configured()))


@shape("langchain", reaches_us=False)
async def merger(retriever):
    return texts(await MergerRetriever(retrievers=[retriever]).ainvoke("bridge", configured()))


@shape("langchain", reaches_us=False)
async def retrieval_qa(retriever):
    chain = RetrievalQA.from_llm(
        Scripted(script=iter(())), retriever=retriever, return_source_documents=True
    )
    return texts(chain.invoke("bridge", configured())["source_documents"])


@shape("langchain")
async def top_level_key(retriever):
    return texts(retriever.invoke("bridge", {KEY.get(): A}))


async def in_a_tool(work):
    @tool("search")
    def outer(query: str) -> str:
        """Search."""
        return work(query)

    return outputs(
        await create_agent(Scripted(script=SCRIPT), [outer]).ainvoke(ask("Q"), configured())
    )[0]


@shape("langchain", reaches_us=False)
async def sub_agent_with_its_own_thread(retriever):
    inner = create_agent(
        Scripted(script=SCRIPT), retriever.get_tools(), checkpointer=InMemorySaver()
    )
    config = {"configurable": {"thread_id": "inner"}}
    return await in_a_tool(lambda _: outputs(inner.invoke(ask("Q"), config))[0])


@shape("langchain", reaches_us=False)
async def chain_with_its_own_configurable(retriever):
    chain = retriever | RunnableLambda(texts)
    return await in_a_tool(lambda query: chain.invoke(query, {"configurable": {"other": 1}}))


@shape("langchain", reaches_us=False)
async def resumed_with_only_a_thread_id(retriever):
    agent = create_agent(
        Scripted(script={"Q": [search("tram"), search("bridge")]}),
        retriever.get_tools(),
        checkpointer=InMemorySaver(),
        interrupt_before=["tools"],
    )
    agent.invoke(ask("Q"), {"configurable": {"thread_id": "t", KEY.get(): A}})
    agent.invoke(None, {"configurable": {"thread_id": "t"}})
    return "\n".join(outputs(agent.invoke(None, {"configurable": {"thread_id": "t"}})))


async def llama_run(work, rule=A, question="Q"):
    async def search(query: str) -> str:
        return await work(query)

    agent = FunctionAgent(tools=[FunctionTool.from_defaults(search)], llm=llama_model(SCRIPT))
    with instrument_tags({KEY.get(): rule}):
        return (await llama_outputs(agent, question))[0]


async def langchain_run(work, rule=A, question="Q"):
    @tool
    async def search(query: str) -> str:
        """Search."""
        return await work(query)

    agent = create_agent(Scripted(script=SCRIPT), [search])
    return outputs(await agent.ainvoke(ask(question), {"configurable": {KEY.get(): rule}}))[0]


def run_of(retriever):
    return langchain_run if hasattr(retriever, "invoke") else llama_run


@shape("llama_index", reaches_us=False)
async def inner_tags(retriever):
    async def work(query):
        with instrument_tags({"step": 1}):
            return texts(await retriever.aretrieve(query))

    return await llama_run(work)


@shape("llama_index", reaches_us=False)
async def inner_tags_outside_any_span(retriever):
    with instrument_tags({KEY.get(): A}), instrument_tags({"step": 1}):
        return find(retriever)


@shape("llama_index")
async def query_engine(retriever):
    with instrument_tags({KEY.get(): A}):
        engine = RetrieverQueryEngine.from_args(retriever, llm=MockLLM())
        return texts(engine.query("bridge").source_nodes)


@shape("langchain", "llama_index", reaches_us=False)
async def thread_pool_in_a_tool(retriever):
    async def work(query):
        with ThreadPoolExecutor() as pool:
            return pool.submit(find, retriever, query).result()

    return await run_of(retriever)(work)


@shape("langchain")
async def thread_pool_that_is_given_the_config(retriever):
    async def work(query):
        with ThreadPoolExecutor() as pool:
            return texts(pool.submit(retriever.invoke, query, ensure_config()).result())

    return await langchain_run(work)


@shape("langchain", "llama_index")
async def agent_with_a_tool_of_the_users(retriever):
    return await run_of(retriever)(partial(asyncio.to_thread, find, retriever))


@shape("langchain", "llama_index", reaches_us=False)
async def worker_started_by_another_tenant(retriever):
    queue, workers = asyncio.Queue(), []

    async def serve():
        while True:
            query, result = await queue.get()
            try:
                result.set_result(await asyncio.to_thread(find, retriever, query))
            except Exception as error:
                result.set_exception(error)

    async def work(query):
        workers[:] = workers or [asyncio.create_task(serve())]
        queue.put_nowait((query, result := asyncio.Future()))
        return await result

    try:
        await run_of(retriever)(work, B)
        return await run_of(retriever)(work, A)
    finally:
        workers[0].cancel()


@shape("langchain", "llama_index")
async def nested_session(retriever):
    with retriever.session("Q", filter=A), retriever.session("Inner"):
        return find(retriever)


@shape("langchain", "llama_index")
async def session_object_in_a_thread_pool(retriever):
    with retriever.session("Q", filter=A) as session, ThreadPoolExecutor() as pool:
        return texts(pool.submit(session.search, "bridge").result().hits)


@shape("langchain", "llama_index", reaches_us=False)
async def session_block_and_a_thread_pool(retriever):
    with retriever.session("Q", filter=A), ThreadPoolExecutor() as pool:
        return pool.submit(find, retriever).result()


@shape("langchain", reaches_us=False)
async def stream_read_after_the_block(retriever):
    with retriever.session("Q", filter=A):
        stream = (retriever | texts).stream("bridge")
    return "".join(stream)


@shape("langchain", "llama_index", reaches_us=False)
async def stream_read_after_a_block_that_searched(retriever):
    with retriever.session("Q", filter=A):
        find(retriever)
        stream = (find(retriever) for _ in range(2))
    return "".join(stream)


@shape("langchain", "llama_index", reaches_us=False)
async def task_that_outlives_the_block(retriever):
    with retriever.session("Q", filter=A):
        task = asyncio.create_task(asyncio.to_thread(find, retriever))
    return await task
