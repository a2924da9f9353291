"""How `files/` was written. It only makes sense on a checkout of release 0.2 (204e632):

PYTHONPATH=CHECKOUT:CHECKOUT/tests python write_files.py EMPTY_FOLDER
"""

import asyncio
import os
import random
import sys
from pathlib import Path

from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver
from mcp import Client
from mcp_servers import call as call_server
from mcp_servers import handle_in
from scripted import Scripted, ask, call, search

from iter_plugins import Index, Searcher, evaluate
from iter_plugins.cli.main import app
from iter_plugins.demo.material import passages
from iter_plugins.langchain import IterRetriever
from iter_plugins.mcp.server import build_service

QUESTION = "Who made the faulty cables?"
os.chdir(sys.argv[1])
corpus = passages()
Path("docs").mkdir()
sections = (f"## {p['title']}\n\n{p['text']}" for p in corpus[12:])
Path("docs/archive.md").write_text("# Archive\n\n" + "\n\n".join(sections))
index = Index.create("kb", "sentence-transformers/all-MiniLM-L6-v2")
index.add([{**p, "tenant": "ab"[n % 2]} for n, p in enumerate(corpus[:12])])
index.add_files("docs", metadata={"tenant": "a"}, section_words=40)
index.add(
    {"id": f"m{n}", "title": "#tolls", "text": text, "tenant": "a", "date": f"2026-03-0{n + 1}"}
    for n, text in enumerate(["Booth KLM-4312 is stuck.", "I will look.", "KLM-4312 is fixed."])
)


def research(question, log=None):
    """Opens a lead, a hit, and then a page that holds many pieces."""
    session = Searcher(index, 2, log=log).session(question, filter={"tenant": {"$in": ["a", "b"]}})
    find, read = session.tools()
    find("Kestrel Bridge closure")
    [first] = session.trajectory.searches
    read(next(lead.id for lead in first.leads if not lead.part))
    read(first.hits[0].id)
    find("small falcon")
    read("docs/archive.md")
    return session


session = research(QUESTION, "runs.jsonl")
Path("session.json").write_text(session.dump())
session.finish("Tessmark Wire")
Path("questions.tsv").write_text(f"q1\t{QUESTION}\tTessmark Wire\n")
evaluate("questions.tsv", {"ours": lambda q: research(q) and "Tessmark Wire"}, "results")
app(["mine", "runs.jsonl", "--index", "kb", "--out", "groups.jsonl"], standalone_mode=False)

retriever = IterRetriever(index, 2, log="stopped.jsonl")
steps = [search("Kestrel Bridge closure"), call("get_document", docid="docs/archive.md")]
model = Scripted(script={QUESTION: [*steps, search(["Kestrel Bridge closure", "small falcon"])]})
with SqliteSaver.from_conn_string("checkpoints.sqlite") as saver:
    tools = retriever.get_tools()
    agent = create_agent(model, tools, checkpointer=saver, interrupt_before=["tools"])
    agent.invoke(
        ask(QUESTION), {"configurable": {"thread_id": "t", "iter_filter": {"tenant": "a"}}}
    )
    agent.invoke(None, {"configurable": {"thread_id": "t"}})
    agent.invoke(None, {"configurable": {"thread_id": "t"}})


async def serve():
    century = 100 * 365 * 86_400
    server = build_service(Searcher(index, 2), history="history.sqlite", expiry=century).server
    async with Client(server) as client:
        _, note = await call_server(client, query="Kestrel Bridge closure", question=QUESTION)
        await call_server(client, "get_document", docid="docs/archive.md", handle=handle_in(note))
    Path("handle.txt").write_text(handle_in(note))


asyncio.run(serve())

chance, searcher = random.Random(0), Searcher(index, 3, log="fitting.jsonl")
for number in range(40):
    wanted = chance.choice(corpus[:12])
    with searcher.session(f"Question {number}") as session:
        session.search("bridge", reasoning=wanted["text"])
        session.visit(wanted["id"])
app(["learn", "fitting.jsonl", "--index", "kb", "--ranker"], standalone_mode=False)
Path("fitting.jsonl").unlink()
index.close()
