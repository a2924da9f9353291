"""A scripted LangChain chat model, and ways to read what an agent did with it."""

import uuid
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from iter_plugins.history.guessing import ids_in


def call(name, thought="", /, **arguments):
    return {"content": thought, "calls": [(name, arguments)]}


def search(query, thought=""):
    return call("search", thought, query=query)


def together(*steps):
    return {"content": "", "calls": [one for step in steps for one in step["calls"]]}


def reply_for(step):
    if isinstance(step, str):
        return AIMessage(step)
    calls = [{"name": n, "args": a, "id": uuid.uuid4().hex} for n, a in step["calls"]]
    return AIMessage(step["content"], tool_calls=calls, additional_kwargs=step.get("extra", {}))


class Scripted(BaseChatModel):
    """Follows a script for each question, or one iterator of steps whatever it is shown."""

    script: Any

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        if isinstance(self.script, dict):
            asked = max(n for n, m in enumerate(messages) if isinstance(m, HumanMessage))
            done = sum(isinstance(m, AIMessage) for m in messages[asked:])
            step = [*self.script[messages[asked].text], "done"][done]
        else:
            step = next(self.script, "done")
        step = step() if callable(step) else step
        return ChatResult(generations=[ChatGeneration(message=reply_for(step))])


def ask(question):
    return {"messages": [{"role": "user", "content": question}]}


def outputs(state):
    return [m.text for m in state["messages"] if isinstance(m, ToolMessage)]


def shown(state):
    return [ids_in(output) for output in outputs(state)]
