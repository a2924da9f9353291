"""Ways to play one script of tool calls: by hand, and in each framework's real agent loop."""

import uuid

from conftest import CORPUS
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import VectorStoreIndex
from llama_index.core.agent.workflow import FunctionAgent, ToolCallResult
from llama_index.core.base.llms.types import ChatMessage, ToolCallBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.schema import TextNode
from llama_index_instrumentation.dispatcher import instrument_tags
from scripted import Scripted, ask, outputs

from iter_plugins import Searcher, langchain, llama_index
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.tools.toolset import Toolset

METADATA = [{"title": p["title"], "tenant": "ab"[n % 2], "n": n} for n, p in enumerate(CORPUS)]
DOCUMENTS = [
    Document(p["text"], id=p["id"], metadata=m) for p, m in zip(CORPUS, METADATA, strict=True)
]


def langchain_store(model=SMALL_MODEL):
    return InMemoryVectorStore.from_documents(DOCUMENTS, langchain.IterEmbeddings(model))


def llama_store(model=SMALL_MODEL):
    nodes = [TextNode(id_=d.id, text=d.page_content, metadata=d.metadata) for d in DOCUMENTS]
    return VectorStoreIndex(nodes, embed_model=llama_index.IterEmbedding(model))


def llama_model(script):
    """Follows a script for each question, or one iterator of steps whatever it is shown."""

    def reply(messages, **_):
        if isinstance(script, dict):
            asked = max(n for n, m in enumerate(messages) if m.role == "user")
            done = sum(m.role == "assistant" for m in messages[asked:])
            step = [*script[messages[asked].content], "done"][done]
        else:
            step = next(script, "done")
        step = step() if callable(step) else step
        if isinstance(step, str):
            return ChatMessage(step, role="assistant")
        message = ChatMessage(step["content"], role="assistant")
        message.blocks += [
            ToolCallBlock(tool_call_id=uuid.uuid4().hex, tool_name=name, tool_kwargs=arguments)
            for name, arguments in step["calls"]
        ]
        return message

    return MockFunctionCallingLLM(response_generator=reply, is_chat_model=True)


async def llama_outputs(agent, question, **options):
    handler = agent.run(question, max_iterations=50, **options)
    events = [event async for event in handler.stream_events()]
    await handler
    return [e.tool_output.content for e in events if isinstance(e, ToolCallResult)]


class Plain:
    def __init__(self, index, tools=None, **options):
        self.tools = tools or {}
        self.retriever = Searcher(index, **options)

    async def play(self, question, steps, rule=None):
        texts, tools = [], Toolset(self.retriever.pipeline, **self.tools)
        with self.retriever.session(question, filter=rule) as session:
            for step in steps:
                [(name, arguments)] = step["calls"]
                [tool] = [one for one in tools if one.name == name]
                given = (tool, session.next_call(step["content"]), arguments, self.retriever.k)
                result = await tools.run(*given, blocking=False)
                texts.append(result.text)
            session.finish("done")
        return texts


class LangChain:
    def __init__(self, index, wrapped=False, tools=None, **options):
        self.tools = tools or {}
        make = langchain.IterRetriever
        self.retriever = (
            make.wrap(langchain_store(), **options) if wrapped else make(index, **options)
        )

    async def play(self, question, steps, rule=None):
        retriever = self.retriever.with_filter(rule and (lambda c: c["configurable"]["rule"]))
        agent = create_agent(Scripted(script={question: steps}), retriever.get_tools(**self.tools))
        return outputs(await agent.ainvoke(ask(question), {"configurable": {"rule": rule}}))


class LlamaIndex:
    def __init__(self, index, wrapped=False, tools=None, **options):
        self.tools = tools or {}
        make = llama_index.IterRetriever
        self.retriever = make.wrap(llama_store(), **options) if wrapped else make(index, **options)

    async def play(self, question, steps, rule=None):
        retriever = self.retriever.with_filter(rule and (lambda tags: tags["rule"]))
        agent = FunctionAgent(
            tools=retriever.to_tool_list(**self.tools), llm=llama_model({question: steps})
        )
        with instrument_tags({"rule": rule}):
            return await llama_outputs(agent, question)
