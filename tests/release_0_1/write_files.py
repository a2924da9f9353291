"""How `files/` was written. It only makes sense on a checkout of release 0.1 (a8d24c7):

PYTHONPATH=CHECKOUT:CHECKOUT/tests python write_files.py EMPTY_FOLDER
"""

import os
import shutil
import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.tools import create_retriever_tool
from langgraph.checkpoint.sqlite import SqliteSaver
from scripted import Scripted, ask, call, search

from iter_plugins import Index, Searcher, evaluate
from iter_plugins.cli.main import app
from iter_plugins.demo.material import passages
from iter_plugins.langchain import IterRetriever

QUESTION = "Who made the faulty cables?"
os.chdir(sys.argv[1])
corpus = passages()
Path("docs").mkdir()
Path("docs/archive.md").write_text("# Archive\n\n" + "\n\n".join(p["text"] for p in corpus[12:]))
Path("docs/note.txt").write_text("Ticket KLM-4312 is about the toll booths.")
index = Index.create("kb", "sentence-transformers/all-MiniLM-L6-v2")
index.add([{**p, "tenant": "ab"[n % 2]} for n, p in enumerate(corpus[:12])])
index.add([{"id": "Q3 [draft] v2.md", "text": "Kestrel Bridge closure: a draft.", "tenant": "a"}])
index.add_files("docs")
Path("staff.csv").write_text(
    "id,text,floor,grade,active\nada,Ada keeps the archive.,42,1.10,true\n"
)
index.add_files("staff.csv")


def research(question, log=None):
    with Searcher(index, 3, log=log).session(question) as session:
        first = session.search("bridge closure", reasoning="Why did it close?")
        session.narrow([hit.id for hit in first.hits[:2]])
        session.visit(first.hits[0].id)
        session.visit(session.search("cable supplier").hits[0].id)
        session.finish("Tessmark Wire", reasoning="That settles it.")
    return "Tessmark Wire"


research(QUESTION, "runs.jsonl")
Path("questions.tsv").write_text(f"q1\t{QUESTION}\tTessmark Wire\n")
evaluate("questions.tsv", {"ours": research}, "results")
for command in (
    "mine runs.jsonl --index kb --out groups.jsonl",
    "train groups.jsonl --index kb --out model --epochs 1",
):
    app(command.split(), standalone_mode=False)
shutil.move("model/iter_profile.json", "iter_profile.json")
shutil.rmtree("model")

retriever = IterRetriever(index, 2, log="stopped.jsonl")
opening = [search("Kestrel Bridge closure"), call("get_document", docid="inquiry")]
with SqliteSaver.from_conn_string("checkpoints.sqlite") as saver:
    for thread, tools, steps in [
        ("ours", retriever.get_tools(), opening),
        ("theirs", [create_retriever_tool(retriever, "search", "Search.")], opening[:1]),
    ]:
        model = Scripted(script={QUESTION: [*steps, search("Kestrel Bridge closure")]})
        agent = create_agent(model, tools, checkpointer=saver, interrupt_before=["tools"])
        for given in [ask(QUESTION), *[None] * len(steps)]:
            agent.invoke(given, {"configurable": {"thread_id": thread}})
index.close()
