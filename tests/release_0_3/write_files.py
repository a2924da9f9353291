"""How `files/` was written. It only makes sense on a checkout of release 0.3 (b194093):

PYTHONPATH=CHECKOUT:CHECKOUT/tests/support python write_files.py /tmp/release-0.3
"""

import asyncio
import os
import sys
from pathlib import Path

from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver
from mcp import Client
from mcp_servers import call as call_server
from mcp_servers import handle_in
from scripted import Scripted, ask, call, search

from iter_plugins import Index, Searcher, add_verdict, evaluate
from iter_plugins.cli.main import app
from iter_plugins.demo.material import passages
from iter_plugins.langchain import IterRetriever
from iter_plugins.mcp.server import Service

QUESTION = "Who made the faulty cables?"
ANSWER = "Tessmark Wire [closure] [m0] [made-up#1]"
A = {"tenant": "a"}
os.chdir(sys.argv[1])
corpus = passages()
Path("docs").mkdir()
sections = (f"## {p['title']}\n\n{p['text']}" for p in corpus[12:])
Path("docs/archive.md").write_text("# Archive\n\n" + "\n\n".join(sections))
Path("docs/hr.md").write_text("# Staff\n\n## Leave\n\nThirty days.\n\n## Secret\n\nLayoffs in May.")
Path("docs/tolls.py").write_text("def toll(axles):\n    return 2 * axles\n")
Path("docs/faq.csv").write_text("id,text\n1,The ferry leaves at noon.\n2,Bicycles go free.\n")
Path("docs/logo.png").write_bytes(b"\0")
Path("theirs.csv").write_text("id,text\n1,The canteen opens at nine.\n")
index = Index.create("kb", "sentence-transformers/all-MiniLM-L6-v2", tenant_field="tenant")
index.add([{**p, **A} for p in corpus[:12]])
index.add_files("docs", metadata=A, section_words=40, code=True)
index.add_files("theirs.csv", metadata={"tenant": "b"})
index.add(
    {"id": f"m{n}", "title": "#tolls", "text": text, "date": f"2026-03-0{n + 1}", **A}
    for n, text in enumerate(["Booth KLM-4312 is stuck.", "I will look.", "KLM-4312 is fixed."])
)


def research(question, log=None):
    """Searches, finds, and opens a hit, a thread and a page that holds many pieces."""
    earlier = [("user", "What closed?"), ("assistant", "The Kestrel Bridge.")]
    session = Searcher(index, 2, log=log).session(question, filter=A, conversation=earlier)
    search, read, find = session.tools(find=True)
    search("Kestrel Bridge closure")
    read("closure")
    find("falcon|stuck")
    read("m0")
    read("docs/archive.md")
    return session


session = research(QUESTION, "runs.jsonl")
Path("session.json").write_text(session.dump())
session.finish(ANSWER)
add_verdict("runs.jsonl", session.id, good=True)
Path("questions.tsv").write_text(f"q1\t{QUESTION}\tTessmark Wire\n")
evaluate("questions.tsv", {"ours": lambda q: research(q) and ANSWER}, "results")
app(["mine", "runs.jsonl", "--index", "kb", "--out", "groups.jsonl"], standalone_mode=False)

retriever = IterRetriever(index, 2, log="stopped.jsonl")
steps = [search("Kestrel Bridge closure"), call("get_document", docid="docs/archive.md")]
model = Scripted(script={QUESTION: [*steps, search(["Kestrel Bridge closure", "canteen"])]})
with SqliteSaver.from_conn_string("checkpoints.sqlite") as saver:
    tools = retriever.get_tools()
    agent = create_agent(model, tools, checkpointer=saver, interrupt_before=["tools"])
    agent.invoke(ask(QUESTION), {"configurable": {"thread_id": "t", "iter_filter": A}})
    agent.invoke(None, {"configurable": {"thread_id": "t"}})
    agent.invoke(None, {"configurable": {"thread_id": "t"}})


async def serve():
    century = 100 * 365 * 86_400
    server = Service(Searcher(index, 2), history="history.sqlite", expiry=century)
    async with Client(server) as client:
        _, note = await call_server(client, query="Kestrel Bridge closure", question=QUESTION)
        await call_server(client, "get_document", docid="docs/archive.md", handle=handle_in(note))
    Path("handle.txt").write_text(handle_in(note))


asyncio.run(serve())

index.close()
