"""A program that follows what the docs of release 0.3 added to those of 0.2."""

from itertools import chain

import pytest
from conftest import CORPUS, QUESTION, SMALL_MODEL, ids
from langchain.agents import create_agent
from scripted import Scripted, ask, call
from typer.main import get_command

from iter_plugins import Candidate, Index, Passage, Searcher, Source, add_verdict, read_log
from iter_plugins.cli.main import app
from iter_plugins.langchain import IterRetriever

FLAGS = {
    "index": "--code --include --exclude --tenant-field",
    "delete": "--path --filter --json",
    "evaluate": "--find --field",
    "verdict": "--bad",
    "serve": "--print-config --description --field --no-find --citations --deep-research "
    "--allow-origin --code --include --exclude",
}


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    parameters = get_command(app).commands[command].params
    known = set(chain.from_iterable([*p.opts, *p.secondary_opts] for p in parameters))
    assert set(FLAGS[command].split()) <= known


def test_looking_after_an_index(tmp_path):
    (docs := tmp_path / "docs").mkdir()
    for name in ("a.py", "b.md", "c.png"):
        (docs / name).write_text("toll = 2")
    index = Index.create(tmp_path / "kb", SMALL_MODEL, tenant_field="tenant")
    options = {"code": True, "include": ["*.py", "*.md"], "exclude": ["b.*"], "prune": True}
    changes = index.add_files(docs, metadata={"tenant": "a"}, **options)
    assert changes.skipped + changes.left_out == []
    assert index.info()["passages"] == len(index.ls(path=docs, filter={"tenant": "a"})) == 1
    assert ids(index.show("docs/a.py")) == ["docs/a.py"]
    assert index.delete(path=docs) == 1


def test_an_agent_with_find_its_citations_and_a_verdict(index, log):
    retriever = IterRetriever(index=index, log=log)
    tools = retriever.get_tools(find=True, metadata=["n"], reply_tokens=500, find_name="grep")
    steps = [call("grep", pattern="falcon", where=["n>3"]), 'It is a "small falcon" [bird].']
    result = create_agent(Scripted(script={QUESTION: steps}), tools).invoke(ask(QUESTION))
    [citation] = retriever.citations(result)
    assert (citation.id, citation.status, citation.quote_holds) == ("bird", "given", True)
    assert (citation.holds, citation.text) == (True, CORPUS[14]["text"])
    assert "Sources:" in retriever.with_footnotes(result)
    add_verdict(log, retriever.run_ids(result), good=True)
    assert [run.verdict for run in read_log(log)] == [True]


def test_a_source_of_the_users_own_in_a_conversation():
    class Tickets(Source):
        name, is_metered = "tickets", True

        async def asearch(self, request):
            raise NotImplementedError

        def search(self, request):
            passage = Passage(id="t1", text=request.question)
            return [Candidate(passage, {"bm25": 1.0}, original=7)][: request.limit]

    session = Searcher(Tickets()).session("And?", conversation=[{"role": "user", "content": "A"}])
    [hit] = session.search("ticket").hits
    assert (hit.text, hit.original) == ("And?", 7)
    assert session.with_footnotes("So [t1].").startswith("So [1].")
